"""The mistakes that succeed with a warning."""

import os
import warnings

import numpy as np
import pytest

from monarch_rdma import RDMAError, StateDictBuffer
from support import MIB

MODEL = """
import numpy as np
class Model(dict):
    def state_dict(self): return dict(self)
    def load_state_dict(self, state): self.update({key: state[key] for key in self if key in state})
"""
exec(MODEL, scope := {})
# A dict of tensors is read in one call, and an object in steps.
each_destination = pytest.mark.parametrize("kind", [dict, scope["Model"]])


def heard(start, *arguments, **options):
    """What has been warned of by the time that the result is there."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start(*arguments, **options).get()
    return [str(warning.message) for warning in caught]


def expose(peer, **values):
    source = "model = Model({key: np.full(4, float(n)) for key, n in values.items()}); weights = StateDictBuffer(model)"
    return peer(f"{MODEL}{source}; weights", values=values)


def move(peer):
    """Begins a new generation."""
    peer("with weights.updating(): model.update({key: array.copy() for key, array in model.items()})")


@each_destination
def test_partial_read_that_matches_nothing_warns_once_a_generation(owner, kind):
    weights, ours = expose(owner, theirs=1), kind(ours=np.zeros(4))
    for _ in range(2):
        (message,) = heard(weights.read_into, ours, strict=False)
        assert all(word in message for word in ("matches no key", "ours", "theirs"))
        assert heard(weights.read_into, ours, strict=False) == []
        move(owner)


@pytest.mark.parametrize("key", ["module.1.w", "1._orig_mod.w", "1.base_layer.w"])
@pytest.mark.parametrize("method", ["read_into", "write_from"])
def test_key_that_differs_only_by_a_wrapper_warns_though_others_match(owner, method, key):
    for theirs, ours in (key, "1.w"), ("1.w", key):
        weights = owner("import numpy as np; StateDictBuffer({'0.w': np.ones(4), key: np.ones(4)})", key=theirs)
        with pytest.warns(UserWarning, match=f"{ours}: the owner calls it {theirs}") as caught:
            getattr(weights, method)({"0.w": np.zeros(4), ours: np.zeros(4)}, strict=False).get()
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.host_only
def test_module_warns_of_a_layer_that_a_wrapper_leaves_stale():
    nn = pytest.importorskip("torch.nn", reason="torch is not installed")
    theirs = nn.Sequential(nn.Embedding(4, 4), nn.ModuleDict({"base_layer": nn.Linear(4, 4)}))
    ours = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    with StateDictBuffer(theirs) as weights:
        (message,) = heard(weights.read_into, ours, strict=False)
    assert "1.weight: the owner calls it 1.base_layer.weight" in message
    assert ours[0].weight.equal(theirs[0].weight)


def test_partial_write_that_matches_nothing_warns(owner):
    (message,) = heard(expose(owner, theirs=1).write_from, {"ours": np.zeros(4)}, strict=False)
    assert "matches no key, so nothing is written" in message


def test_filter_that_makes_it_an_error_stops_each_such_read(owner):
    weights = expose(owner, theirs=1)
    for _ in range(2):
        with warnings.catch_warnings(), pytest.raises(UserWarning, match="matches no key"):
            warnings.simplefilter("error")
            weights.read_into({"ours": np.zeros(4)}, strict=False).get()


@each_destination
def test_ranks_that_differ_warn_once_a_generation_and_give_the_first_ranks_values(route, owner, spawn, kind):
    ranks = owner, spawn(route)
    weights = StateDictBuffer.merge(expose(rank, same=5, split=n) for n, rank in enumerate(ranks, 1))
    for _ in range(2):
        ours = kind(same=np.zeros(4), split=np.zeros(4))
        (message,) = heard(weights.read_into, ours)
        assert ("TensorShard" in message, "split" in message, "same:" in message) == (True, True, False)
        assert (ours["same"].tolist(), ours["split"].tolist()) == ([5] * 4, [1] * 4)
        assert heard(weights.read_into, ours) == heard(weights.read) == []
        for rank in ranks:
            move(rank)


def test_ranks_whose_plain_values_differ_warn_once(owner):
    weights = StateDictBuffer.merge(owner("StateDictBuffer({'seed': n, 'step': 3})", n=n) for n in (1, 2))
    ours = {"seed": 0, "step": 0}
    (message,) = heard(weights.read_into, ours)
    assert (message.split("\n  ")[1:], ours) == (["seed"], {"seed": 1, "step": 3})
    assert heard(weights.read_into, ours) == []


def test_untied_tensors_read_into_a_tied_one_warn_only_if_they_differ(owner):
    ours = dict.fromkeys(["embed", "head"], np.zeros(4))
    assert heard(expose(owner, embed=1, head=1).read_into, ours) == []
    weights = expose(owner, embed=1, head=2)
    for _ in range(2):
        (message,) = heard(weights.read_into, ours)
        assert ("embed" in message, "head" in message, ours["embed"].tolist()) == (True, True, [2] * 4)
        assert heard(weights.read_into, ours) == []
        move(owner)


@pytest.mark.host_only
def test_warning_found_by_a_read_that_fails_comes_with_the_next_that_succeeds(owner, tmp_path):
    expose(owner, embed=1, head=2)
    source = "StateDictBuffer(model | {'gone': np.frombuffer(mmap.mmap(os.open(path, os.O_RDWR), MIB))})"
    (path := tmp_path / "gone").write_bytes(bytes(MIB))
    weights, ours = owner(source, path=path), dict.fromkeys(["embed", "head"], np.zeros(4))
    os.truncate(path, 0)
    with pytest.raises(RDMAError):
        weights.read_into(ours | {"gone": np.zeros(MIB // 8)}).get()
    (message,) = heard(weights.read_into, ours, strict=False)
    assert "head" in message
    assert heard(weights.read_into, ours, strict=False) == []


def test_reads_that_are_no_mistake_are_silent(owner):
    weights = StateDictBuffer.merge([expose(owner, a=1, b=2), expose(owner, a=1)])
    assert heard(weights.read_into, {"a": np.zeros(4), "ours": np.zeros(4)}, strict=False) == []
    assert heard(weights.read) == []
