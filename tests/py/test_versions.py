"""Versions, as a trainer in Python sees them. tests/go has the gate's own races."""

import os
import threading

import numpy as np
import pytest

from monarch_rdma import BufferDroppedError, RDMAError, RDMATimeoutError, StateDictBuffer
from support import MIB, PATIENCE, in_fork, run_script

RANK = """
import numpy as np
state = {key: np.zeros(4)}
weights = StateDictBuffer(state)

def step(value, fail=False, **options):
    try:
        with weights.updating(**options):
            state[key][:] = value
            if fail:
                raise OSError
    except OSError:
        pass

weights
"""


@pytest.fixture
def two_ranks(route, owner, spawn):
    ranks = owner, spawn(route)
    with StateDictBuffer.merge(rank(RANK, key=key) for rank, key in zip(ranks, "ab", strict=True)) as weights:
        yield *ranks, weights


def values(weights, **options):
    version, state = weights.read(**options).get()
    return version, [array[0] for array in state.values()]


def test_versions_are_the_trainers_own_numbers(owner):
    owner(RANK, key="a")
    weights = owner("weights = StateDictBuffer(state, version=100); weights")
    waiting = weights.wait(150)
    assert (weights.version, values(weights)) == (100, (100, [0]))
    owner("step(1, version=np.int64(200))")
    assert (waiting.get(), values(weights)) == (200, (200, [1]))
    owner("step(2)")
    assert (weights.version, weights.write_from({"a": np.ones(4)}).get()) == (201, 202)
    owner("step(3, fail=True, version=300); step(4, version=300)")  # a step that failed is tried again
    assert values(weights) == (300, [4])


@pytest.mark.parametrize("version", [5, 4, 0, -1, 6.0, "6", True, 2**62])
def test_version_that_does_not_rise_is_refused_before_the_body_runs(version):
    with StateDictBuffer({"a": np.zeros(1)}, version=5) as weights:
        with pytest.raises(ValueError, match="version"), weights.updating(version=version):
            pytest.fail("the body ran")
        assert values(weights) == (5, [0])
        with weights.updating():
            pass
        assert weights.version == 6


@pytest.mark.parametrize("version", [-1, 1.0, None, True, 2**62])
def test_first_version_has_to_be_a_count(version):
    with pytest.raises(ValueError, match="a version is an integer"):
        StateDictBuffer({"a": np.zeros(1)}, version=version)


@pytest.mark.parametrize("numbered", [False, True])
def test_ranks_agree_again_after_a_step_that_raised_on_one(two_ranks, numbered):
    a, b, weights = two_ranks
    step = "step(n, fail, version=10 * n)" if numbered else "step(n, fail)"
    a(step, n=1, fail=False), b(step, n=1, fail=True)
    with pytest.raises(RDMATimeoutError):
        values(weights, timeout=0.2)
    waiting = weights.read()
    a(step, n=2, fail=False), b(step, n=2, fail=False)
    version, state = waiting.get()
    assert (version, state["a"][0], state["b"][0]) == (20 if numbered else 2, 2, 2)
    assert weights.version == version


@pytest.mark.host_only
def test_ranks_that_cannot_agree_are_named_with_their_versions(two_ranks):
    a, b, weights = two_ranks
    a("step(1, version=700)"), b("step(1, version=900)")
    assert weights.version == 700
    for start in (weights.read(timeout=1), weights.read_into({"a": np.ones(4), "b": np.ones(4)}, timeout=1)):
        with pytest.raises(RDMATimeoutError) as caught:
            start.get()
        for rank, version in (a, 700), (b, 900):
            assert f"({rank('weights.owner')}) at version {version}" in str(caught.value)
    a("step(1, version=900)")
    assert values(weights) == (900, [1, 1])


def test_updating_decorates_a_function():
    with StateDictBuffer(state := {"a": np.zeros(1)}) as weights:

        @weights.updating()
        def step(by):
            state["a"] += 1 / by
            return by

        assert (step(1), step(1), values(weights)) == (1, 1, (2, [2]))
        with pytest.raises(ZeroDivisionError):
            step(0)
        assert (step(1), values(weights)[1]) == (1, [3])


def test_updating_refuses_to_decorate_a_function_that_returns_before_its_body_has_run():
    async def coroutine():
        pass

    def generator():
        yield

    with StateDictBuffer({"a": np.zeros(1)}) as weights:
        for function in (coroutine, generator):
            with pytest.raises(TypeError, match="inside it"):
                weights.updating()(function)


def test_block_entered_twice_is_refused_and_its_update_still_counts():
    with StateDictBuffer(state := {"a": np.zeros(1)}) as weights:
        with (block := weights.updating()):
            with pytest.raises(RDMAError, match="call it again"), block:
                pass
            state["a"] += 1
        assert values(weights, timeout=10) == (1, [1])


def test_block_that_is_never_left_opens_the_gate_when_it_is_collected():
    with StateDictBuffer({"a": np.zeros(1)}) as weights:
        weights.updating().__enter__()
        with weights.updating(timeout=10):
            pass
        assert values(weights)[1] == [0]


@pytest.mark.host_only
def test_threads_take_turns_to_update():
    def count():
        for _ in range(200):
            with weights.updating():
                before = state["a"][0]
                os.sched_yield()
                state["a"][0] = before + 1

    with StateDictBuffer(state := {"a": np.zeros(1)}) as weights:
        threads = [threading.Thread(target=count) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert values(weights) == (600, [600])


def test_only_the_owner_of_a_live_model_updates_it(owner):
    theirs, ours = owner(RANK, key="a"), StateDictBuffer({"b": np.zeros(1)})
    for handle in (theirs, StateDictBuffer.merge([ours, theirs])):
        with pytest.raises(ValueError, match="for the owner"), handle.updating():
            pass
    with StateDictBuffer.from_bytes(ours.to_bytes()).updating():
        pass
    assert ours.version == 1
    ours.drop().get()
    with pytest.raises(BufferDroppedError), ours.updating():
        pass


def test_child_forked_inside_the_block_leaves_the_update_to_its_parent():
    def child():
        block.__exit__(None, None, None)
        with pytest.raises(RDMATimeoutError):
            values(weights, timeout=0.2)
        with pytest.raises(ValueError, match="for the owner"), weights.updating():
            pass
        return True

    with StateDictBuffer(state := {"a": np.zeros(1)}) as weights:
        with (block := weights.updating()):
            assert in_fork(child)
            state["a"] += 1
        assert in_fork(lambda: values(weights) == (1, [1]))


INTERRUPTS = """
import itertools, numpy as np

class Mover:
    def __init__(self): self.a = np.zeros(1)
    def state_dict(self): return {"a": self.a, "count": int(self.a[0])}
    def load_state_dict(self, state): pass

def interrupt_at(count):
    '''Raises before one of the package's bytecodes, of which each counts only when it is first run.'''
    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("monarch_rdma") or frame.f_globals["__name__"] in pure:
            return None
        frame.f_trace_opcodes = True
        seen.add((frame.f_code, frame.f_lasti))
        if len(seen) > count:
            raise KeyboardInterrupt
        return trace
    seen, pure = set(), ("monarch_rdma._model.state", "monarch_rdma._model.outline", "monarch_rdma._local.kinds")
    sys.settrace(trace)

def step():
    with weights.updating(timeout=10):
        if followed:
            state.a = state.a + 1
        else:
            state["a"] += 1

sys.unraisablehook = id  # of an interrupt inside __del__
for at in itertools.count():
    state = Mover() if followed else {"a": np.zeros(1)}
    with StateDictBuffer(state) as weights:
        interrupt_at(at)
        try:
            step()
            break
        except KeyboardInterrupt as error:
            kept = error  # with its frames, as a REPL keeps it
        finally:
            sys.settrace(None)
        step()
        expected = state.state_dict() if followed else state
        assert weights.read(timeout=10).get() == (weights.version, expected), at
        assert followed or weights["a"].read().get() == state["a"], at
print(at)
"""


@pytest.mark.host_only
@pytest.mark.parametrize("followed", [False, True])
def test_ctrl_c_at_any_bytecode_of_an_update_leaves_the_next_one_to_succeed(followed):
    assert int(run_script(f"followed = {followed}\n{INTERRUPTS}").stdout) > 300


SIZE = 64 * MIB


@pytest.mark.host_only
def test_frozen_reader_holds_the_trainer_up_only_until_its_own_timeout(spawn):
    reader = spawn("tcp")
    with StateDictBuffer(state := {"w": np.ones(SIZE, np.uint8)}) as weights:
        reader("import numpy as np; got = np.zeros(size, np.uint8); weights.transport", weights=weights, size=SIZE)
        reader.start("""
            reading = weights.read_into({"w": got}, timeout=2)
            while not (got[0] or reading.done()): pass
            os.kill(os.getpid(), signal.SIGSTOP)
            reading.exception() or (reading.get(), got.min(), got.max())
        """)
        os.waitid(os.P_PID, reader.pid, os.WSTOPPED)
        with weights.updating(timeout=10 * PATIENCE):  # longer than the test may take
            state["w"][:] = 2
        reader.resume()
        outcome = reader.finish()
        assert isinstance(outcome, RDMATimeoutError) or outcome == (0, 1, 1)
        assert reader("weights.read_into({'w': got}).get(), got.min()") == (1, 2)


@pytest.mark.host_only
def test_frozen_writer_is_put_out_and_none_of_its_bytes_land_later(spawn):
    writer = spawn("tcp")
    with StateDictBuffer(state := {"w": np.zeros(SIZE, np.uint8)}) as weights:
        writer("import numpy as np; ones = np.ones(size, np.uint8); weights.transport", weights=weights, size=SIZE)
        writer.start("weights.write_from({'w': ones}, timeout=3).exception()")
        while not state["w"][0]:
            pass
        writer.freeze()
        with weights.updating(timeout=10 * PATIENCE):
            state["w"][:] = 2
        writer.resume()
        writer.finish()
        assert (state["w"].min(), values(weights)[1]) == (2, [2])
