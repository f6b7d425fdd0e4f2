"""A traced loader leaves the bits that the loader itself would, and tracing changes nothing."""

import pytest

pytestmark = pytest.mark.host_only
torch = pytest.importorskip("torch", reason="torch is not installed")

from loaders import Case, same_bits  # noqa: E402
from monarch_rdma._tracing import Source, trace  # noqa: E402


def sources_of(weights):
    return {key: Source(tuple(t.shape), str(t.dtype).removeprefix("torch.")) for key, t in weights.items()}


def elements(write, targets):
    target = targets[write.target]
    offset = target.storage_offset() * target.itemsize + write.offset
    view = torch.empty(0, dtype=getattr(torch, write.dtype), device=target.device)
    strides = [stride // write.itemsize for stride in write.strides]
    return view.set_(target.untyped_storage(), offset // write.itemsize, write.shape, strides)


def pull(traced, weights, targets):
    """Does what a replica does with a trace, and returns the trace that it ends with."""
    for _ in range(3):
        for load in traced.loads:
            picked = weights[load.key].as_strided(load.to.shape, load.strides, load.offset)
            elements(load.to, targets).copy_(picked.to(getattr(torch, load.via)))
        cautious = traced.finish({key: weights[key].clone() for key in traced.whole}, targets)
        if cautious is None:
            assert traced.writes is not None
            return traced
        traced = cautious
    raise AssertionError("the most cautious trace did not finish")


@pytest.mark.parametrize("inference", [False, True], ids=["normal", "inference"])
@pytest.mark.parametrize("traceable", [True, False], ids=["traceable", "any"])
def test_random_loaders_leave_the_same_bits_when_traced(traceable, inference):
    for seed in range(1000, 1050) if inference else range(200):
        case = Case(seed, traceable)
        with torch.inference_mode(inference):
            state = case.state()
        expected, targets = case.state(), list(state.values())
        traced = trace(case.loader(state), sources_of(case.weights(0)), targets)
        assert all(map(same_bits, targets, expected.values())), seed
        for version in range(2):
            traced = pull(traced, case.weights(version), targets)
            case.loader(expected)(list(case.weights(version).items()))
            assert all(map(same_bits, targets, expected.values())), seed
        assert not (traceable and traced.whole), seed
