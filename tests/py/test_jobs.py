"""Each job's example, with a transfer stopped in its middle: nothing torn is ever used, and the job goes on."""

import math

import pytest

from engines import needs
from support import ROOT, eventually

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(600)]

NEAR, FAR = "198.51.100.1", "198.51.100.2"

PRELUDE = f"""
import importlib.util, json, queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

def load(name):
    spec = importlib.util.spec_from_file_location(name, {str(ROOT / "examples")!r} + f"/{{name}}.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

background = ThreadPoolExecutor(4).submit
"""


class Network:
    """Two hosts. What the near one sends to an owner on the far one, and gets back, passes through a Delay."""

    def __init__(self, spawn, hosts):
        self._spawn, (self._near, self._far) = spawn, hosts
        self._far.run("echo 4096 16384 65536 | tee /proc/sys/net/ipv4/tcp_[rw]mem >/dev/null")  # sockets hold little
        self.delay = spawn(wrapper=self._far.wrapper)
        self.delay("from delay import Delay; delay = Delay((host, 8000), 7000)", host=FAR)

    def _start(self, host, **settings):
        peer = self._spawn(wrapper=host.wrapper, rdma_disable_ibverbs=True, **settings)
        peer(PRELUDE)
        return peer

    def near(self):
        return self._start(self._near, rdma_host=NEAR)

    def far(self):
        return self._start(self._far)

    def far_owner(self):
        return self._start(self._far, rdma_port=7000, rdma_advertise_host=f"{FAR}:8000")

    def hold(self, direction, after):
        self.delay("delay.hold(direction, after)", direction=direction, after=after)

    def is_holding(self):
        return self.delay("delay.is_holding()")

    def release(self):
        self.delay("delay.release()")

    def kill(self, owner):
        """The bytes that were held die with it."""
        owner.kill()
        self.delay.kill()


@pytest.fixture
def network(spawn, two_hosts):
    return Network(spawn, two_hosts)


def run_in_all(peers, source):
    for peer in peers:
        peer.start(source)
    for peer in peers:
        peer.finish()


ROWS, SIZE = 8, 32 << 10


@pytest.mark.parametrize("fate", ["is killed", "is frozen", "times out"])
def test_replay_buffer_gives_only_whole_rows_when_an_actor_stops_mid_write_and_the_rest_lands_late(network, fate):
    learner, healthy, victim = peers = network.far_owner(), network.far(), network.near()
    run_in_all(peers, "example = load('replay_buffer')")
    writer = "example.Writer(*handles)"
    handles = learner(f"buffer = example.ReplayBuffer({ROWS}, {SIZE}); buffer.writer.ring, buffer.writer.cursor")
    for actor in (healthy, victim):
        actor(f"add = lambda value, timeout=PATIENCE: {writer}.add(bytes([value]) * {SIZE}, timeout)", handles=handles)

    def lap(start):
        healthy("for value in values: add(value)", values=range(start, start + ROWS))
        return {frozenset([value]) for value in range(start, start + ROWS)}

    def sample():
        """The values in each row. So many draws miss a row once in 10^17 times."""
        batch = learner("buffer.sample(300)")
        assert len(batch) == 300
        return {frozenset(row) for row in set(batch)}

    def torn():
        return learner("[set(row) for row in map(bytes, buffer.ring[:, example.HASH :]) if len(set(row)) > 1]")

    assert learner("buffer.sample(1)") == []
    victim("add(100)")
    written = lap(10)
    assert sample() == written

    network.hold("to owner", SIZE // 2)
    if fate == "times out":
        timed_out = "isinstance(background(add, 200, 1).exception(), RDMATimeoutError)"
        eventually(lambda: victim(timed_out) and network.is_holding())  # on a busy machine, one may send nothing
    else:
        victim.start("add(200)")
        eventually(network.is_holding)
        {"is killed": victim.kill, "is frozen": victim.freeze}[fate]()
    eventually(torn)
    ((old,),) = [values - {200} for values in torn()]
    assert sample() <= written - {frozenset([old])}

    lap(20)
    written = lap(30)
    assert sample() == written

    network.release()
    eventually(torn)
    ((new,),) = [values - {200} for values in torn()]
    assert sample() == written - {frozenset([new])}
    written = lap(40)
    assert sample() == written


def test_replay_buffer_passes_over_a_whole_row_from_an_earlier_lap(spawn):
    learner = spawn()
    learner(PRELUDE + "buffer = load('replay_buffer').ReplayBuffer(2, 1)")
    learner("buffer.writer.add(b'a'); late = buffer.ring[0].copy()")
    learner("buffer.writer.add(b'b'); buffer.writer.add(b'c')")
    assert learner("set(buffer.sample(100))") == {b"b", b"c"}
    learner("buffer.writer.ring[0].write_from(late).get()")
    assert learner("set(buffer.sample(100))") == {b"b"}


def test_decoder_uses_only_whole_pages_when_a_worker_dies_mid_pull(network):
    decoder, doomed, healthy = peers = network.near(), network.far_owner(), network.near()
    run_in_all(peers, "example = load('kv_cache')")
    work = "sent = queue.Queue(); background(example.work, inbox, SimpleNamespace(send=sent.put)); sent.get()"
    inbox = decoder("inbox = RDMAInbox(); inbox")
    doomed("example.WEIGHTS = -example.WEIGHTS")  # so that any byte of its pages would show
    handles = [worker(work, inbox=inbox) for worker in (doomed, healthy)]
    network.hold("from owner", 12 << 10)  # half of a request's pages
    decoder(
        """
        import asyncio
        example.Worker.__init__ = lambda self, _: setattr(self, "pipe", SimpleNamespace(recv=lambda: handles.pop(0)))
        example.decode = lambda cache, pages, first: cache[:, :, pages].tobytes()
        decoders = queue.Queue()

        async def serve():
            decoders.put(decoder := example.Decoder(inbox))
            listening = asyncio.create_task(decoder.listen())
            return await decoder.generate(0)

        decoded = background(asyncio.run, serve())
        decoder = decoders.get()
        eventually(decoder.cache.any)
        """,
        handles=handles,
    )
    assert not decoder("decoded.done()")
    network.kill(doomed)
    assert decoder("decoded.result() == example.in_one_process(example.PROMPTS[0])")
    assert decoder("decoder.retried")


@needs("torch")
def test_heal_leaves_nothing_of_a_source_that_died_halfway(network):
    doomed, newcomer = peers = network.far_owner(), network.near()
    train = """
        example = load("healing")
        source = example.build()
        weights = StateDictBuffer(source, readonly=True)
        for _ in range(3):
            example.apply(source, weights, example.gradients(source))
    """
    run_in_all(peers, train)  # to different states, so that any byte of the first would show
    network.hold("from owner", 700 << 10)  # of 775 KiB, so some of the model's weights land
    newcomer(
        """
        state = example.build()
        fresh = example.fingerprint(state)
        healed = background(example.heal, state, [doomed, weights], 3)
        eventually(lambda: example.fingerprint(state) != fresh)
        """,
        doomed=doomed("weights"),
    )
    eventually(network.is_holding)
    assert not newcomer("healed.done()")
    network.kill(doomed)
    assert newcomer("healed.result(); example.fingerprint(state) == example.fingerprint(source)")
    with pytest.raises(RuntimeError, match="no worker is left"):
        newcomer("example.heal(state, [doomed], 3)")


# The example's programs, with a small GPT-2, and with queues for their input and output.
PROGRAMS = """
def start(name, *arguments, **changes):
    program, lines, answers = load("weight_sync/" + name), queue.Queue(), queue.Queue()
    changes["sys"] = SimpleNamespace(stdin=map(json.dumps, iter(lines.get, None)))
    changes["print"] = lambda line, flush: answers.put(json.loads(line))
    vars(program).update(changes)
    background(program.main, *arguments).add_done_callback(lambda ended: answers.put(ended.exception()))
    return SimpleNamespace(send=lines.put, answer=answers.get)

def small_gpt2():
    import torch, transformers
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2))
    for weight in model.parameters():  # so that each step changes all of them enough to show in the output
        weight.register_hook(lambda gradient: torch.randn_like(gradient) * 100)
    return model, str

start_trainer = lambda: start("trainer", path, load=small_gpt2)
start_engine = lambda fetch: start("engine", path, fetch, LAYERS=2, WIDTH=16, HEADS=2)
"""


@needs("transformers")
def test_engines_answer_from_one_version_when_the_trainer_steps_or_dies_mid_pull(network, tmp_path):
    trainer, host = peers = network.far_owner(), network.near()
    for peer in peers:
        peer(PROGRAMS, path=str(tmp_path / "weights"))
    trainer.start("trainer = start_trainer(); trainer.answer()")
    host("engines = [start_engine(fetch) for fetch in (False, True)]")
    versions = [trainer.finish()]

    def learn():
        versions.append(trainer("trainer.send(5811); trainer.answer()"))

    def begin_pulls():
        network.hold("from owner", 64 << 10)  # of 3 MiB
        host("for engine in engines: engine.send(prompt)", prompt=versions[0]["prompt"])
        eventually(network.is_holding)

    def check_answers():
        for got in host("[engine.answer() for engine in engines]"):
            alike = [each["version"] for each in versions if math.dist(got["logits"], each["logits"]) < 1e-4]
            assert alike == [got["version"]]

    begin_pulls()
    for _ in range(3):  # more steps than it has snapshots
        learn()
    network.release()
    check_answers()

    learn()
    begin_pulls()
    network.kill(trainer)
    versions[:] = [host("start_trainer().answer()")]
    check_answers()
