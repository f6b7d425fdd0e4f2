"""A replica with a loader holds what that loader would make of the owner's tensors, however they are sharded."""

import pytest

from monarch_rdma import Replica, StateDictBuffer

pytestmark = pytest.mark.host_only
torch = pytest.importorskip("torch", reason="torch is not installed")

from loaders import ACTIONS, Case, Engine, Trainer, loader_with, same_bits, two_weights  # noqa: E402


@pytest.mark.parametrize("traceable", [True, False], ids=["traceable", "any"])
def test_random_loaders_leave_the_same_bits_through_a_replica(owner, traceable):
    owner("from loaders import *")
    for seed in range(2000, 2024):
        case, real = Case(seed, traceable), []
        state, expected = case.state(), case.state()

        def loader(weights, load=case.loader(state), real=real):  # noqa: B008
            real += [key for key, tensor in weights if type(tensor) is torch.Tensor]
            load(weights)

        source = "case = Case(seed, traceable); trainer = Trainer(case.weights, seed); trainer.ranks"
        weights = StateDictBuffer.merge(owner(source, seed=seed, traceable=traceable))
        with Replica(weights, state, loader=loader, strict=False) as replica:
            for version in (1, 2):
                owner("trainer.update(version)", version=version)
                if seed % 4 < 2:
                    assert replica.pull(version).get() == version
                else:
                    assert replica.fetch(version).get() == replica.apply() == version
                case.loader(expected)(list(case.weights(version).items()))
                assert all(map(same_bits, state.values(), expected.values())), seed
        assert not (traceable and real), seed
        owner("trainer.close()")


@pytest.mark.parametrize("name", ACTIONS)
def test_a_module_ends_as_its_loader_would_leave_it(name):
    engine, expected = Engine(), Engine()
    trainer = Trainer(two_weights, len(name))
    with Replica(StateDictBuffer.merge(trainer.ranks), engine, loader=loader_with(ACTIONS[name][0], engine)) as replica:
        for version in (1, 2, 3):
            trainer.update(version)
            if version == 3:
                replica.fetch(version).get()
                assert engine.equals(expected)
                replica.apply()
            assert replica.pull(version).get() == version
            loader_with(ACTIONS[name][0], expected)(list(two_weights(version).items()))
            assert engine.equals(expected)
    trainer.close()
