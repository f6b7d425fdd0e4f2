"""Awkward moments, each put at every bytecode of the package's calls in turn."""

import sys

import pytest

from support import run_script

pytestmark = pytest.mark.host_only
pytest.importorskip("torch", reason="torch is not installed")

# `work` uses every kind of handle. `at_each_bytecode` runs it again and again, with `event` one step later each time.
RIG = """
import itertools, torch
PACKAGE, theirs = os.path.dirname(monarch_rdma.__file__), RDMABuffer.from_bytes(HANDLE)
exposed, local, grid = torch.ones(16), torch.zeros(300_000, dtype=torch.uint8), torch.zeros(4, 4)
weights, kept = StateDictBuffer({"w": torch.ones(4, 4)}), RDMAAction().read_remote(local, theirs)
made = []

def work():
    made.append(RDMABuffer(exposed))
    made.pop().drop().get()
    theirs.read_into(local).get()
    RDMAAction().read_remote(bytearray(8), theirs[:8]).submit().get()
    kept.submit().get()
    weights["w"].read_into(grid).get()
    with weights.updating(timeout=PATIENCE):
        pass
    weights.read_into({"w": grid}).get()

def works():
    local.zero_(), grid.zero_()
    work()
    return bytes(local[-9:].tolist()) == EXPECTED and bool(grid.all())

def at_each_bytecode(event, every=1):
    for target in itertools.count(0, every):
        steps = itertools.count()
        def trace(frame, what, _):
            if not frame.f_code.co_filename.startswith(PACKAGE):
                return None
            frame.f_trace_opcodes = True
            if what == "opcode" and next(steps) == target:
                event()
            return trace
        sys.settrace(trace)
        try:
            work()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        if next(steps) <= target:
            return
        yield target

EXPECTED = pattern(300_000)[-9:]
assert works()
"""


def run_rig(owner, route, source):
    handle = owner.expose(300_000).to_bytes()
    done = run_script(f"HANDLE = {handle!r}\n{RIG}{source}", route)
    return done.stdout


def test_ctrl_c_at_any_bytecode_leaves_no_lock_held_and_no_gate_shut(route, owner):
    source = """
import concurrent.futures
sys.unraisablehook = lambda _: None  # for those that land in a finalizer
def interrupt():
    raise KeyboardInterrupt
with concurrent.futures.ThreadPoolExecutor(1) as other:
    count = 0
    for target in at_each_bytecode(interrupt, every=1 if ROUTE == "memory" else 3):
        assert other.submit(works).result(PATIENCE), target
        count += 1
print(count > 500)
def is_free():  # nothing goes on guarding what the interrupted transfers used
    gc.collect()
    return "resize_" not in vars(local.untyped_storage()) | vars(grid.untyped_storage())
eventually(is_free)
"""
    assert run_rig(owner, route, source.replace("ROUTE", repr(route))) == "True\n"


def test_ctrl_c_at_any_bytecode_leaves_a_replica_usable_and_its_version_true(spawn):
    source = """
sys.unraisablehook = lambda _: None
def interrupt():
    raise KeyboardInterrupt
source = torch.zeros(4, 4)
weights = StateDictBuffer({"w": source}, snapshots=2)
replica = Replica(weights, {"w": grid})
def work():
    replica.fetch().get(), replica.apply()
count = 0
for target in at_each_bytecode(interrupt, every=2):
    version = replica.pull(timeout=PATIENCE / 2).get()
    assert version == replica.version == count and bool((grid == count).all()), target
    with weights.updating():
        source += 1
    count += 1
print(count > 300)
"""
    assert run_rig(spawn("memory"), "memory", source) == "True\n"


def test_finalizer_may_call_in_at_any_bytecode(owner, route):
    source = """
def call_in():
    with RDMABuffer(torch.ones(2)) as own:
        seen.add((read(own) == bytes(torch.ones(2).view(torch.uint8).tolist()), read(theirs[:8]) == pattern(8)))
    RDMABuffer(exposed).drop().get()
seen = set()
print(len(list(at_each_bytecode(call_in, every=3))) > 300, seen, works())
print(vars(exposed.untyped_storage()))
"""
    assert run_rig(owner, route, source) == "True {(True, True)} True\n{}\n"


def test_fork_from_another_thread_at_any_point_gives_a_child_that_works(spawn):
    source = """
torch.set_num_threads(1)
def child():  # every so often it loads the library too, which is slow
    return len(results) % 8 or (read(theirs[:8]) == pattern(8) and read(RDMABuffer(exposed))[2:4] == b"\\x80?")
def fork():
    thread = threading.Thread(target=lambda: results.append(in_fork(child)))
    thread.start()
    thread.join()
results = []
print(len(list(at_each_bytecode(fork, every=17))) > 50, set(results), works())
"""
    assert run_rig(spawn("memory"), "memory", source) == "True {True} True\n"


def test_nothing_is_imported_after_the_first_use_and_a_finalizer_at_exit_can_do_anything(owner, route):
    source = f"""
        import numpy as np
        theirs = RDMABuffer.from_bytes({owner.expose(300_000).to_bytes()!r})
        class Counter:
            count = 0
            def state_dict(self): return {{"count": self.count, "w": np.ones(2)}}
            def load_state_dict(self, state): self.count = state["count"]
        def everything(trainer=Counter(), generator=Counter()):
            with StateDictBuffer(trainer) as weights, TensorBuffer(np.arange(6)) as tensor, RDMASignal() as counter:
                with weights.updating():
                    trainer.count += 1
                weights.read_into(generator, timeout=np.float32(60)).get()
                action = RDMAAction().read_remote(local := bytearray(300_000), theirs).signal(counter)
                action.read_remote(picked := np.zeros(2, int), tensor, src_index=[5, 1]).submit().get()
                configure(rdma_max_chunk_size_mb=1), stats(), shared_bytes(8), repr(weights)
                found = generator.count, local == expected, picked.tolist(), counter.wait(1).get()
                return *found, tensor[2:].read().get().tolist(), weights.read().get()[0]
        expected, before = pattern(300_000), set(sys.modules)
        print(everything(), set(sys.modules) - before, flush=True)
        class Last:
            def __del__(self):
                os.write(1, repr((sys.is_finalizing(), everything())).encode())
        last = Last()
    """
    done = run_script(source, route)
    result = "({0}, True, [5, 1], 1, [2, 3, 4, 5], 1)"
    assert (done.stdout, done.stderr) == (f"{result.format(1)} set()\n(True, {result.format(2)})", "")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the module for subinterpreters is Python 3.11's")
@pytest.mark.parametrize("first", ["main", "sub"])
def test_subinterpreter_is_refused_and_harms_nothing(spawn, first):
    owner = spawn("tcp")
    handle = owner.expose(300_000).to_bytes()
    owner.freeze()
    source = f"""
        import _xxsubinterpreters as interpreters
        def use_a_subinterpreter():
            sub = interpreters.create(isolated=False)
            try:
                interpreters.run_string(sub, "import monarch_rdma; monarch_rdma.RDMABuffer(bytearray(8))")
            except interpreters.RunFailedError as error:
                print("ImportError" in str(error) and "subinterpreter" in str(error))
        if {first == "sub"}:
            use_a_subinterpreter()
        import os, signal, monarch_rdma, support
        reading = monarch_rdma.RDMABuffer.from_bytes({handle!r}).read_into(local := bytearray(300_000))
        if {first == "main"}:
            use_a_subinterpreter()
        print(reading.done())
        os.kill({owner.pid}, signal.SIGCONT)
        print(reading.get() is None and local == support.pattern(300_000))
    """
    done = run_script(source, "tcp", prelude="")
    assert (done.stdout, done.stderr) == ("True\nFalse\nTrue\n", "")
