"""The engine alone, with its workers as tasks in one process: odd weights, memory, and mistakes."""

import asyncio
import pickle
import weakref

import pytest
import torch
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.workers.rollout.sglang_rollout.utils import get_named_tensor_buckets
from verl_update import fingerprint

import monarch_rdma.verl  # noqa: F401
from monarch_rdma import BufferDroppedError, RDMAError, RDMATimeoutError, configured, stats

BUCKET = 1 << 16


def connect(engines):
    """As CheckpointEngineManager does, for one trainer."""
    metadata = pickle.loads(pickle.dumps([engine.prepare() for engine in engines]))
    trainer, rollouts = type(engines[0]).build_topology(1, len(engines) - 1, metadata)
    engines[0].init_process_group(**{key: values[0] for key, values in trainer.items()})
    for rank, engine in enumerate(engines[1:]):
        engine.init_process_group(**{key: values[rank] for key, values in rollouts.items()})
    return engines


@pytest.fixture(params=["memory", "tcp"])
def chain(request):
    engines = []

    def make(rollouts, bucket_size=BUCKET, timeout=3600):
        for _ in range(1 + rollouts):
            engines.append(CheckpointEngineRegistry.new("monarch_rdma", bucket_size=bucket_size, timeout=timeout))
        return connect(engines)

    with configured(rdma_disable_memory_transport=request.param == "tcp"):
        yield make
        for engine in engines:
            engine.finalize()
    assert stats()["buffers"] == 0


def together(*coroutines):
    async def gather():
        return await asyncio.wait_for(asyncio.gather(*coroutines, return_exceptions=True), 120)

    return asyncio.run(gather())


async def load(engine, step=None, pause=0):
    loaded = []
    async for name, weight in engine.receive_weights(global_steps=step):
        await asyncio.sleep(pause)  # the others run meanwhile, and must leave this weight alone
        loaded.append((name, fingerprint(weight)))
    return loaded


def fingerprints(weights):
    return [(name, fingerprint(weight.new_empty(weight.shape).copy_(weight))) for name, weight in weights]


def layers(count=20):
    return [(f"layer.{number}", torch.randn(BUCKET // 6)) for number in range(count)]


def odd_weights():
    weights = {
        "bytes": torch.randint(256, (3,), dtype=torch.uint8),
        "doubles after them": torch.randn(5, dtype=torch.float64),
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "transposed": torch.randn(30, 40).T,
        "one of many": torch.randn(9)[4::9],
        "conjugate": torch.randn(3, dtype=torch.cfloat).conj(),
        "float8": torch.randn(77).to(torch.float8_e4m3fn),
        "bool": torch.randn(9) > 0,
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "a bucket": torch.randn(BUCKET // 4),
        "empty after it": torch.ones(0),
        "a little more": torch.randn(BUCKET // 4 + 1),
        "five buckets": torch.randn(5, BUCKET // 2).bfloat16(),
        'é\n"\ud800': torch.randn(2),
    }
    return [*weights.items(), ("scalar", torch.tensor(8))]


def long_names():
    return [(f"{number:0200}", torch.randn(1)) for number in range(2000)]  # tables fill before buckets do


@pytest.mark.parametrize("make", [odd_weights, long_names, list])
def test_every_worker_gets_every_weight_in_order(chain, make):
    (trainer, *rollouts), weights = chain(3), make()
    assert together(trainer.send_weights(weights), *map(load, rollouts)) == [None, *[fingerprints(weights)] * 3]


@pytest.mark.parametrize("slow", range(3))
def test_slow_worker_is_not_overtaken(chain, slow):
    (trainer, *rollouts), weights = chain(3), layers()
    loads = [load(rollout, pause=0.02 * (rank == slow)) for rank, rollout in enumerate(rollouts)]
    assert together(trainer.send_weights(weights), *loads)[1:] == [fingerprints(weights)] * 3


def test_weights_that_verl_holds_back_for_sglang_stay_right(chain):
    (trainer, rollout), weights = chain(1), layers() + odd_weights()

    async def hold():
        return [named async for held in get_named_tensor_buckets(rollout.receive_weights(), 1 << 30) for named in held]

    assert fingerprints(together(trainer.send_weights(weights), hold())[1]) == fingerprints(weights)


def test_memory_is_bounded_however_long_the_stream(chain):
    trainer, rollout = chain(1, bucket_size=2048 << 20)
    made, sizes = [], []

    def stream():
        for number in range(64):
            assert sum(storage() is not None for storage in made) <= 2
            assert number - len(sizes) <= 10  # four buckets of two, and the next
            weight = torch.full((4 << 20,), float(number))
            made.append(weakref.ref(weight.untyped_storage()))
            yield str(number), weight

    async def watch():
        async for name, weight in rollout.receive_weights():
            assert weight.eq(int(name)).all()
            sizes.append(weight.untyped_storage().nbytes())
            await asyncio.sleep(0.02)

    assert together(trainer.send_weights(stream()), watch()) == [None, None]
    assert sizes == [64 << 20] * 64


def test_trainer_that_fails_midway_fails_every_worker_and_the_next_update_is_whole(chain):
    trainer, *rollouts = engines = chain(3)

    def stream():
        yield from layers()
        raise MemoryError

    own, *others = together(trainer.send_weights(stream()), *map(load, rollouts))
    assert isinstance(own, MemoryError) and all(isinstance(error, BufferDroppedError) for error in others)
    connect(engines)
    weights = layers()
    assert together(trainer.send_weights(weights), *map(load, rollouts))[1:] == [fingerprints(weights)] * 3


def test_server_that_fails_midway_fails_its_neighbours(chain):
    trainer, first, middle, last = chain(3)

    async def fail():
        weights = middle.receive_weights()
        await anext(weights)
        raise MemoryError

    errors = together(trainer.send_weights(layers()), load(first), fail(), load(last))
    assert [*map(type, errors)] == [BufferDroppedError, BufferDroppedError, MemoryError, BufferDroppedError]


def test_another_step_is_refused_and_the_trainer_still_runs_its_collectives(chain):
    (trainer, rollout), stream = chain(1), iter(layers())
    sent, got = together(trainer.send_weights(stream, global_steps=4), load(rollout, 5))
    assert isinstance(got, RDMAError) and "step 5, but the trainer sends those of 4" in str(got)
    assert isinstance(sent, BufferDroppedError) and next(stream, None) is None


def test_update_cannot_be_received_twice(chain):
    trainer, rollout = chain(1)
    together(trainer.send_weights(layers(1)), load(rollout))
    for error in together(trainer.send_weights(layers(1)), load(rollout)):
        assert "each update needs its own process group" in str(error)


def test_silent_trainer_is_a_timeout(chain):
    assert isinstance(together(load(chain(1, timeout=0.5)[1]))[0], RDMATimeoutError)


def test_bad_input_is_named(chain):
    with pytest.raises(ValueError, match="update_weights_bucket_megabytes"):
        chain(1, bucket_size=0)
    with pytest.raises(ValueError, match="timeout"):
        chain(1, timeout=0)
    trainer, rollout = chain(1)
    sent, got = together(trainer.send_weights([("w" * 70000, torch.ones(1))]), load(rollout))
    assert "is too long" in str(sent) and isinstance(got, BufferDroppedError)
    with pytest.raises(ValueError, match="differ in size"):
        chain(0, bucket_size=2 * BUCKET)


def test_worker_of_another_format_is_refused(chain):
    engines = chain(1)
    trainer, rollout = (engine.prepare() for engine in engines)
    with pytest.raises(ValueError, match=r"format 1, and the workers' have \[1, 2\]"):
        type(engines[0]).build_topology(1, 1, [trainer, rollout | {"format": 2}])


def test_bucket_of_format_1_is_golden(chain):
    trainer, rollout = engines = chain(1)
    offer, taker = metadata = [engine.prepare() for engine in engines]
    sides = type(trainer).build_topology(1, 1, metadata)
    for engine, side in zip(engines, sides, strict=True):
        engine.init_process_group(**{key: values[0] for key, values in side.items()})
    weights = [("a", torch.tensor([[1, 2, 3]], dtype=torch.uint8)), ("b", torch.tensor(-2.0, dtype=torch.bfloat16))]
    assert together(trainer.send_weights(weights, global_steps=7), load(rollout))[1] == fingerprints(weights)

    for worker in offer, taker:
        tables, buckets, _ = worker["peer"]
        table, bucket = bytearray(1 << 16), bytearray(66)
        tables[: len(table)].read_into(table).get()
        buckets[: len(bucket)].read_into(bucket).get()
        assert worker["format"] == 1 and (bucket[:3], bucket[64:]) == (b"\1\2\3", b"\0\xc0")
        assert table.rstrip(b" ") == (
            b'{"step": 7, "last": true, "pieces": [["a", "uint8", [1, 3], 0, 3, 0], ["b", "bfloat16", [], 0, 2, 64]]}'
        )
