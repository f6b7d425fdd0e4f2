"""Snapshots of torch's tensors and objects, in one process."""

import os
import pickle
import signal
from pathlib import Path

import pytest

from monarch_rdma import BufferDroppedError, RDMAError, StateDictBuffer, TensorShard
from support import MIB, eventually, in_fork

pytestmark = pytest.mark.host_only
torch = pytest.importorskip("torch", reason="torch is not installed")


def segments():
    """The sizes of this process's shared memory, by inode."""
    sizes = {}
    for path in Path("/proc/self/fd").iterdir():
        try:
            if "monarch_rdma shared" in os.readlink(path):
                sizes[path.stat().st_ino] = path.stat().st_blocks * 512
        except FileNotFoundError:
            pass
    return sizes


def values(weights):
    version, state = weights.read().get()
    return version, {value for tensor in state.values() for value in tensor.unique().tolist()}


@pytest.mark.parametrize("count", [True, -1, 9, 2**70, 1.0, "2", None])
def test_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="snapshots is a number of copies from 0 to 8"):
        StateDictBuffer({"w": torch.zeros(1)}, snapshots=count)


def test_memory_is_at_most_n_copies_and_a_drop_frees_it_and_the_tensors():
    before, state = segments(), {"w": torch.zeros(MIB, dtype=torch.uint8)}
    state["tied"] = state["w"]

    def ours():
        return [size for inode, size in segments().items() if inode not in before]

    with StateDictBuffer(state, snapshots=3) as weights:
        for step in range(1, 9):
            with weights.updating():
                state["w"].fill_(step)
            if step > 3:
                assert values(weights) == (step, {step})
            assert ours() == [MIB] * min(max(step - 3, 1), 3), "a copy that nobody has read is used again"
        with pytest.raises(RuntimeError, match="monarch_rdma"):
            state["w"].resize_(2 * MIB)
    assert ours() == []
    state["w"].resize_(2 * MIB)


def test_live_tensors_are_never_exposed_and_one_tensors_handle_is_never_stale():
    state, got = {"w": torch.ones(4)}, torch.empty(4)
    with StateDictBuffer(state, snapshots=2) as weights:
        with weights.updating():
            state["w"].fill_(2)
            weights["w"].read_into(got).get()
        assert got.tolist() == [1] * 4
        with pytest.raises(BufferDroppedError):
            weights["w"].read_into(got).get()
        for handle in (pickle.loads(pickle.dumps(weights)), StateDictBuffer.from_bytes(weights.to_bytes())):
            assert values(handle) == (1, {2})
        assert weights.__getstate__() == (2,), "which releases that know no snapshots refuse"


def test_followed_state_may_move_be_freed_and_grow():
    def trainer():
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    ours, theirs = trainer(), trainer()
    with StateDictBuffer(ours, snapshots=2) as weights:
        for step in range(1, 5):
            with weights.updating():
                ours["model"](torch.randn(5, 3)).square().sum().backward()
                ours["optimizer"].step()
                ours["optimizer"].param_groups[0]["lr"] = step
                weight = ours["model"][0].weight
                old, weight.data = weight.data, weight.data.clone()
                old.untyped_storage().resize_(0)
            assert weights.read_into(theirs).get() == step
            assert theirs["optimizer"].param_groups[0]["lr"] == step
            torch.testing.assert_close(theirs["model"].state_dict(), ours["model"].state_dict(), rtol=0, atol=0)
            moments = [state["optimizer"].state_dict()["state"] for state in (theirs, ours)]
            torch.testing.assert_close(*moments, rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="monarch_rdma"):
            weight.untyped_storage().resize_(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn])
def test_dtype_gives_what_torch_would(dtype):
    state = {"w": torch.empty(33, 7).t(), "double": torch.empty(5, dtype=torch.float64), "n": torch.arange(3)}
    with StateDictBuffer(state, dtype=dtype, snapshots=1) as weights:
        for _ in range(3):
            with weights.updating():
                state["w"].normal_()
                state["double"].normal_()
            for key, got in weights.read().get()[1].items():
                want = (state[key] if key == "n" else state[key].to(dtype)).contiguous()
                assert got.dtype == want.dtype
                assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))


@pytest.mark.filterwarnings("error:the merged ranks")
def test_merged_ranks_give_one_step_and_are_compared_by_their_copies():
    parts = [{"w": TensorShard(torch.zeros(2), (4,), (2 * rank,)), "b": torch.zeros(1)} for rank in range(2)]
    ahead, behind = (StateDictBuffer(part, snapshots=n) for part, n in zip(parts, (2, 0), strict=True))
    with StateDictBuffer.merge([ahead, behind]) as weights:
        with ahead.updating():
            parts[0]["w"].local.fill_(1)
            parts[0]["b"].fill_(1)
        reading = weights.read()
        with behind.updating():
            parts[1]["w"].local.fill_(1)
            parts[1]["b"].fill_(1)
        assert reading.get()[0] == 1
        with ahead.updating():
            parts[0]["b"].fill_(2)  # and a comparison of the live tensors would warn
            assert values(pickle.loads(pickle.dumps(weights))) == (1, {1})


def test_state_with_no_bytes_is_served():
    with StateDictBuffer({"step": 1, "empty": (empty := torch.empty(0, 2))}, snapshots=1) as weights:
        with weights.updating({"step": 2, "empty": empty}):
            pass
        version, state = weights.read().get()
        assert (version, state["step"], state["empty"].shape) == (1, 2, (0, 2))


def test_forked_child_reads():
    with StateDictBuffer({"w": torch.ones(4)}, snapshots=1) as weights:
        assert in_fork(lambda: weights.read().get()[1]["w"].tolist() == [1] * 4)


def test_update_of_a_model_that_is_dropped_meanwhile_raises():
    weights = StateDictBuffer({"w": torch.ones(4)}, snapshots=1)
    with pytest.raises(RDMAError, match="dropped"), weights.updating():
        weights.drop().get()


def test_interrupted_first_copy_leaves_nothing():
    def interrupt(*_):
        if segments().keys() - before.keys():
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    before, state = segments(), {"w": torch.zeros(1, dtype=torch.uint8).expand(128 * MIB)}
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
        with pytest.raises(KeyboardInterrupt):
            StateDictBuffer(state, snapshots=1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    eventually(lambda: segments().keys() <= before.keys())
