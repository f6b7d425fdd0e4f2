"""TensorBuffer, StateDictBuffer and shared_empty on torch."""

import random

import pytest

from layouts import random_key, random_view
from monarch_rdma import RDMAAction, StateDictBuffer, TensorBuffer, shared_empty

pytestmark = pytest.mark.host_only
torch = pytest.importorskip("torch", reason="torch is not installed")


@pytest.fixture
def owner(owner):
    owner("import torch, random; from layouts import *")
    return owner


def fetch(owner, name):
    """By way of numpy, since pickling a tensor for a pipe would move it to shared memory."""
    return torch.from_numpy(owner(f"{name}.clone().numpy()"))


def test_random_layouts_agree_with_torchs_indexing_and_copy(owner):
    for seed in range(300):
        remote = owner("base, view = random_view(torch, random.Random(seed)); TensorBuffer(view)", seed=seed)
        base, view = random_view(torch, rng := random.Random(seed))
        key, state = random_key(rng, view.shape), rng.getstate()
        local_base, local = random_view(torch, rng, like=view[key])
        rng.setstate(state)
        expected_base, expected = random_view(torch, rng, like=view[key])
        assert (remote[key].shape, remote.dtype, remote.nbytes) == (view[key].shape, view.dtype, view.nbytes)
        remote[key].read_into(local).get()
        expected.copy_(view[key])
        assert torch.equal(local_base, expected_base), seed
        if 0 not in view.stride():
            remote[key].write_from(local.add_(1)).get()
            view[key].copy_(local)
            assert torch.equal(fetch(owner, "base"), base), seed


def test_channels_last_bfloat16_and_numpy_destination(owner):
    make = "torch.arange(2 * 3 * 40 * 40).reshape(2, 3, 40, 40).to(torch.{}, memory_format=torch.channels_last)"
    half, single = (owner(f"TensorBuffer({make.format(name)})") for name in ("bfloat16", "float32"))
    assert torch.equal(half.read().get(), eval(make.format("bfloat16")))
    local = torch.zeros(2, 3, 40, 40)
    single.read_into(local.numpy()).get()
    assert torch.equal(local, eval(make.format("float32")))


def test_tensor_indexes_and_zero_dimensional_atomics(owner):
    remote, local, old = owner("TensorBuffer(torch.arange(12).view(4, 3))"), torch.zeros(2, 3).long(), torch.tensor(0)
    action = RDMAAction().read_remote(local, remote, src_index=torch.tensor([3, 0])).fetch_add(remote[1, 2], old, 1)
    action.submit().get()
    assert (local.tolist(), old) == ([[9, 10, 11], [0, 1, 2]], 5)


def test_shared_empty_is_an_ordinary_tensor(owner):
    assert (shared_empty((2, 3)).shape, shared_empty(0, 2).numel(), shared_empty().dtype) == ((2, 3), 0, torch.float32)
    tensor = shared_empty(300, 400, dtype=torch.bfloat16).fill_(3).requires_grad_()
    with TensorBuffer(tensor.T) as remote:
        assert owner("remote.read().get().eq(3).all().item()", remote=remote)
    with pytest.raises(ValueError, match="shape"):
        shared_empty(-1)


NETWORK = """
def network():
    model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 50))
    model[2].weight = model[0].weight
    return model
"""


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_generator_follows_a_training_model(owner, dtype):
    owner(NETWORK + "model = network(); optimizer = torch.optim.SGD(model.parameters(), 0.1)")
    weights = owner("weights = StateDictBuffer(model.state_dict(), dtype=dtype); weights", dtype=dtype)
    exec(NETWORK, scope := {"torch": torch})
    ours = scope["network"]().to(dtype or torch.float32)
    for version in (1, 2):
        owner("""
            with weights.updating(model.state_dict()):
                model(torch.arange(8)).square().mean().backward()
                optimizer.step()
        """)
        assert weights.read_into(ours.state_dict()).get() == version
        for key, tensor in ours.state_dict().items():
            assert torch.equal(tensor, fetch(owner, f"model.state_dict()[{key!r}]").to(tensor.dtype))
    assert (ours[1].num_batches_tracked, ours[2].weight is ours[0].weight) == (2, True)
    if dtype:
        with pytest.raises(ValueError, match="converted copy"):
            weights.write_from(ours.state_dict())


def test_updating_notices_tensors_that_have_moved():
    model = torch.nn.Linear(2, 2)
    with StateDictBuffer(model.state_dict()) as weights:
        model.load_state_dict({"bias": torch.ones(2)}, strict=False, assign=True)
        with pytest.raises(ValueError, match="bias: is no longer"), weights.updating(model.state_dict()):
            pass
        assert weights.version == 0
