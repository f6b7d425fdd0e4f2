"""A traced loader leaves the bits that the loader itself would, and tracing changes nothing."""

import gc
import itertools
import random
import weakref

import pytest

from support import run_script

pytestmark = pytest.mark.host_only
torch = pytest.importorskip("torch", reason="torch is not installed")

from loaders import ACTIONS, FLOATS, Case, Engine, loader_with, random_view, same_bits, two_weights  # noqa: E402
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
    for _ in range(4):
        for load in traced.loads:
            picked = weights[load.key].as_strided(load.to.shape, load.strides, load.offset)
            elements(load.to, targets).copy_(picked.to(getattr(torch, load.via)))
        whole = {key: weights[key].clone() for key in traced.whole}
        cautious = traced.finish(whole, targets)
        for key, tensor in whole.items():
            assert same_bits(tensor, weights[key])
            tensor.zero_()  # as the next fetch would overwrite it
        if cautious is None:
            assert traced.writes is not None
            return traced
        traced = cautious
    raise AssertionError("the most cautious trace did not finish")


@pytest.mark.parametrize("inference", [False, True], ids=["normal", "inference"])
@pytest.mark.parametrize("traceable", [True, False], ids=["traceable", "any"])
def test_random_loaders_leave_the_same_bits_when_traced(traceable, inference):
    for seed in range(1000, 1030) if inference else range(150):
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


def covered(writes, targets):
    marks = [torch.zeros_like(target) for target in targets]
    for write in writes:
        elements(write, marks).fill_(1)
    return [bool(mark.all()) for mark in marks]


def check(make_loader, whole, keep_vars=True, versions=3):
    engine, expected = Engine(), Engine()
    targets = list(engine.state_dict(keep_vars=keep_vars).values())
    counters = [target._version for target in targets]
    traced = trace(make_loader(engine), sources_of(two_weights(0)), targets)
    assert engine.equals(expected)
    assert [target._version for target in targets] == counters
    for version in range(versions):
        traced = pull(traced, two_weights(version), list(engine.state_dict(keep_vars=keep_vars).values()))
        make_loader(expected)(list(two_weights(version).items()))
        assert engine.equals(expected)
    assert "".join(traced.whole) == whole
    assert covered(traced.writes + [load.to for load in traced.loads], targets) == [True, True]


@pytest.mark.parametrize("name", ACTIONS)
def test_only_what_cannot_be_traced_is_whole(name):
    action, whole = ACTIONS[name]
    for keep_vars in (True, False):
        check(lambda engine: loader_with(action, engine), whole, keep_vars=keep_vars)


@pytest.mark.parametrize(("scatter_from", "whole"), [(None, ""), (0, "ab")])
def test_a_loader_may_copy_into_a_dtensor(scatter_from, whole, tmp_path, monkeypatch):
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    def action(engine, w):
        sharded = distribute_tensor(w, mesh, [Shard(0)], src_data_rank=scatter_from)
        DTensor.from_local(engine.b.data, mesh, [Shard(0)]).copy_(sharded)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        check(lambda engine: loader_with(action, engine), whole)
    finally:
        torch.distributed.destroy_process_group()


def test_load_state_dict_is_traced():
    check(lambda engine: lambda weights: engine.load_state_dict(dict(weights)), "")


def test_a_loader_that_needs_the_other_keys_is_given_blanks_for_them():
    def by_name(engine):
        return lambda weights: engine.load_state_dict(dict(weights) | {"b": dict(weights)["b"] * 2})

    def by_position(engine):
        def load(weights):
            for parameter, (key, w) in zip(engine.parameters(), weights, strict=False):
                parameter.data.copy_(w if key == "a" else w * 2)

        return load

    def by_count(engine):
        def load(weights):
            for key, w in weights:
                getattr(engine, key).data.copy_(w if key == "a" else w * torch.tensor(len(weights)))

        return load

    for make_loader in (by_name, by_position, by_count):
        check(make_loader, "b")


def test_copies_that_depend_on_a_value_are_checked_at_each_pull():
    def make_loader(engine):
        def load(weights):
            given = dict(weights)
            engine.b.data.copy_(given["b"])
            engine.a.data.copy_(given["a"] if given["b"][0, 0] > 0.5 else given["a"][0])

        return load

    check(make_loader, "b", versions=2)
    check(make_loader, "ab", versions=3)


def test_a_loader_is_traced_again_when_its_map_of_experts_changes():
    state, places, weights = torch.zeros(4, 6), torch.arange(4), two_weights(0)

    def load(given):
        for expert, w in enumerate(dict(given)["a"]):
            state[places[expert].item()] = w

    traced = trace(load, sources_of(weights), [state])
    assert traced.writes == []
    for order in ([0, 1, 2, 3], [3, 0, 1, 2], [1, 0, 2, 3]):
        places.copy_(torch.tensor(order))
        traced = pull(traced, weights, [state])
        assert same_bits(state[order], weights["a"])
        assert not traced.whole


def test_a_write_that_the_trace_did_not_foresee_is_stopped_before_it_lands():
    engine, stray = Engine(), []
    loader = loader_with(lambda e, w: (e.b.copy_(w * 2), stray and e.a.zero_()), engine)
    targets, weights = list(engine.parameters()), two_weights(0)
    traced = pull(trace(loader, sources_of(weights), targets), weights, targets)
    stray.append(True)
    cautious = traced.finish({"b": weights["b"]}, targets)
    assert same_bits(engine.a, weights["a"])
    assert pull(cautious, weights, targets).whole == ["a", "b"]
    assert not engine.a.any()


def test_the_real_loader_runs_only_for_whole_keys_and_is_given_only_those():
    for forced, later in (([], []), (["b"], [["b"]])):
        engine, calls = Engine(), []

        def load(weights, engine=engine, calls=calls):
            calls.append([key for key, _ in weights])
            engine.load_state_dict(dict(weights), strict=False)

        targets = list(engine.parameters())
        traced = trace(load, sources_of(two_weights(0)), targets, forced)
        assert calls == [["a", "b"]]
        pull(traced, two_weights(0), targets)
        calls.clear()
        pull(traced, two_weights(1), targets)
        assert calls == later
        assert all(map(same_bits, targets, two_weights(1).values()))


@pytest.mark.parametrize(
    "action",
    [
        lambda e, w: e.state_dict()["missing"],
        lambda e, w: e.b.copy_(w.t()),
        lambda e, w: e.b.copy_(w[None]),
        lambda e, w: e.b.copy_(w.t().view(4, 6)),
        lambda e, w: e.b.copy_(w.narrow(0, 2, 4)),
        lambda e, w: e.b.copy_(torch.cat([w, w.t()])),
        lambda e, w: (setattr(e, "b", None), w + w.t()),
    ],
)
def test_a_loaders_own_error_is_raised_by_tracing(action):
    engine = Engine()
    with pytest.raises((KeyError, RuntimeError)) as real:
        loader_with(action, Engine())(two_weights(0).items())
    with pytest.raises(real.type) as traced:
        trace(loader_with(action, engine), sources_of(two_weights(0)), list(engine.parameters()))
    assert str(traced.value) == str(real.value)
    assert engine.equals(Engine())


def test_an_error_that_only_real_values_cause_is_raised_by_the_most_cautious_trace():
    engine = Engine()
    loader = loader_with(lambda e, w: e.b.copy_(w) if (w > 0).all() else 1 / 0, engine)
    traced = trace(loader, sources_of(two_weights(0)), list(engine.parameters()))
    with pytest.raises(ZeroDivisionError):
        pull(traced, two_weights(0), list(engine.parameters()))


def test_a_trace_holds_no_target_and_follows_those_that_move():
    state = {"p": torch.ones(6, 6), "q": torch.ones(4, 6)}

    def load(weights):
        for key, w in weights:
            (state["p"][:4].copy_(w), state["p"][4:].zero_()) if key == "a" else state["q"].copy_(w * 2)

    weights = two_weights(0)
    traced = trace(load, sources_of(weights), list(state.values()))
    for _ in range(2):
        old = [weakref.ref(tensor.untyped_storage()) for tensor in state.values()]
        state.update(p=torch.ones(6, 6), q=torch.ones(4, 6))
        gc.collect()
        assert [ref() for ref in old] == [None, None]
        assert pull(traced, weights, list(state.values())) is traced
        assert same_bits(state["p"], torch.cat([weights["a"], torch.zeros(2, 6)]))
        assert same_bits(state["q"], weights["b"] * 2)


def test_a_copy_to_a_buffer_is_shared_out_among_the_targets_that_are_its_views():
    fused, weights = torch.zeros(8, 6), two_weights(0)
    targets = [fused[:3], fused[3:], fused[4:5]]
    traced = trace(lambda given: fused.copy_(torch.cat([w for _, w in given])), sources_of(weights), targets)
    assert not pull(traced, weights, targets).whole
    assert same_bits(fused, torch.cat(list(weights.values())))
    assert {load.to.target for load in traced.loads} == {0, 1}


def test_a_constant_makes_a_key_whole_exactly_if_they_overlap():
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        state, views = torch.arange(120.0).view(4, 5, 6), []
        for _ in range(2):
            views.append(state)
            for _ in range(4):
                views[-1] = random_view(rng, views[-1])(views[-1])
        loaded, filled = views
        overlap = bool(torch.isin(loaded.flatten(), filled.flatten()).any())
        load = lambda weights: (loaded.copy_(weights[0][1]), filled.zero_())  # noqa: B023, E731
        assert bool(trace(load, sources_of({"w": loaded}), [state]).whole) == overlap
        outcomes.add(overlap)
    assert outcomes == {True, False}


def test_chains_of_casts_round_as_torch_does():
    values = torch.randn(2000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    values = torch.cat([values * 1e-6, values, values * 4e4, torch.tensor([65504, 65520, -0.0, 1e39, torch.inf])])
    for first, one, other, last in itertools.product(FLOATS, repeat=4):
        weights, state = {"w": values.to(first)}, torch.zeros(len(values), dtype=last)
        traced = trace(lambda given: state.copy_(given[0][1].to(one).to(other)), sources_of(weights), [state])  # noqa: B023
        pull(traced, weights, [state])
        assert same_bits(state, weights["w"].to(one).to(other).to(last))
        assert not traced.whole or torch.float64 not in (one, other)


def test_a_slice_of_a_permuted_copy_takes_few_loads_and_no_memory():
    """As Llama's rotary weights are permuted. The source would fill 64 GiB."""
    heads, rows, columns = 1 << 13, 128, 1 << 14
    state = torch.empty(1000, 8)

    def load(weights):
        permuted = weights[0][1].view(heads, rows // 2, 2, columns).transpose(1, 2).reshape(heads * rows, columns)
        state.copy_(permuted[77:1077, :8])

    traced = trace(load, {"w": Source((heads * rows, columns), "float32")}, [state])
    assert not traced.whole
    assert len(traced.loads) <= 6
    assert covered([load.to for load in traced.loads], [state]) == [True]


def test_tracing_does_not_import_torchs_compiler():
    script = """
        import sys, torch
        from monarch_rdma._tracing import Source, trace
        state = torch.zeros(4, 2)
        def load(weights):
            (_, a), (_, b) = weights
            state[:2] = torch.stack(a.t().half().unbind()).contiguous()
            state[2:] = b.exp() + torch.empty_like(b.t())
        assert trace(load, dict.fromkeys("ab", Source((2, 2), "float32")), [state]).whole == ["b"]
        assert not {"torch._dynamo", "sympy"} & sys.modules.keys()
    """
    run_script(script)
