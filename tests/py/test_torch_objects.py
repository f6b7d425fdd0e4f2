"""Modules and optimizers are followed, on both sides, whatever they do with their tensors."""

import gc
import warnings
import weakref

import pytest

from monarch_rdma import BufferDroppedError, StateDictBuffer, stats
from states import one_route, picture, problems

pytestmark = pytest.mark.host_only
torch = pytest.importorskip("torch", reason="torch is not installed")
nn = torch.nn


class Fused(nn.Module):
    """Its hooks split a weight into copies, and join them again."""

    def __init__(self):
        super().__init__()
        self.qk = nn.Parameter(torch.randn(4, 2, 3))
        self.register_state_dict_post_hook(Fused.split)
        self.register_load_state_dict_pre_hook(Fused.join)

    def split(self, state, prefix, *_):
        state[prefix + "q"], state[prefix + "k"] = (half.flatten() for half in state.pop(prefix + "qk").unbind(1))

    def join(self, state, prefix, *_):
        state[prefix + "qk"] = torch.stack([state.pop(prefix + name).view(4, 3) for name in "qk"], 1)


class Extra(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def fused():
    return nn.Sequential(nn.Linear(3, 3), Fused())


def quantization_aware():
    from torch.ao.quantization import get_default_qat_qconfig, prepare_qat

    model = nn.Sequential(nn.Linear(4, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls all this deprecated
        model.qconfig = get_default_qat_qconfig("x86")
        return prepare_qat(model.train())


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


@pytest.fixture
def owner(owner):
    owner("from test_torch_objects import *")
    return owner


def expose(owner, source, **options):
    """The peer knows the state as `model`, and the handle as `weights`."""
    return owner(f"model = {source}; weights = StateDictBuffer(model, **options); weights", options=options)


def update(owner, *lines):
    owner("with weights.updating(), torch.no_grad():\n " + "\n ".join(lines))


def test_offloaded_model_is_served_where_it_now_lies(owner):
    before = owner("stats()['buffers']")
    weights, ours = expose(owner, "nn.Linear(300, 300)"), nn.Linear(300, 300)
    address = ours.weight.data_ptr()
    for version in (1, 2):
        owner("model.to(torch.float64).to(torch.float32); None")
        update(owner, "model.weight.add_(1)")
        assert (weights.read_into(ours).get(), picture(ours)) == (version, owner("picture(model)"))
    assert ours.weight.data_ptr() == address
    assert isinstance(weights["weight"].read().exception(), BufferDroppedError)

    ours.to(torch.float64).to(torch.float32).reset_parameters()
    assert (weights.write_from(ours).get(), owner("picture(model)")) == (3, picture(ours))
    assert owner("stats()['buffers']") == before + 3
    weights.drop().get()
    assert owner("stats()['buffers']") == before


def test_storages_may_be_freed_or_resized_only_inside_an_update(owner):
    weights, ours = expose(owner, "nn.Linear(300, 300)"), nn.Linear(300, 300)
    before, free = owner("stats()['buffers']"), "model.weight.untyped_storage().resize_(0)"
    restore = "model.weight.untyped_storage().resize_(360_000); model.weight.normal_()"
    with pytest.raises(RuntimeError, match="cannot resize"):
        owner(free)
    update(owner, free, restore, "model.bias.data.resize_(900)")
    assert (weights.read_into(ours).get(), picture(ours)) == (1, owner("picture(model)"))
    assert isinstance(weights["weight"].read().exception(), BufferDroppedError)

    assert list(problems(update, owner, free)) == ["weight"]
    assert isinstance(weights.read_into(ours, timeout=0.05).exception(), TimeoutError)
    update(owner, restore)
    weights.read_into(ours).get()
    assert (picture(ours), before) == owner("picture(model), stats()['buffers']")
    with pytest.raises(RuntimeError, match="cannot resize"):
        owner(free)


def test_dropped_model_lets_go_of_its_objects_and_their_memory():
    before, model = stats()["buffers"], fused()
    with StateDictBuffer(model) as weights:
        with pytest.raises(ZeroDivisionError), weights.updating():
            model.double()
            raise ZeroDivisionError
        with weights.updating():
            pass
        assert stats()["buffers"] == before + 5
    assert stats()["buffers"] == before
    model[0].weight.untyped_storage().resize_(0)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_dict_given_to_updating_still_has_to_be_what_is_served():
    model = nn.Linear(2, 2)
    with StateDictBuffer(model) as weights:
        with weights.updating(model.state_dict()):
            pass
        model.double().float()
        assert problems(weights.updating(model.state_dict()).__enter__).keys() == {"weight", "bias"}
        with weights.updating():
            pass
        with weights.updating(model.state_dict()):
            pass
        assert weights.version == 3


@one_route
def test_hooks_that_make_copies_are_run_on_both_sides(owner):
    weights, ours = expose(owner, "fused()"), fused()
    for _ in range(2):
        update(owner, "model[1].qk.add_(1)")
        weights.read_into(ours).get()
        assert picture(ours[1].qk) == owner("picture(model[1].qk)") and picture(ours) == owner("picture(model)")
    before = owner("picture(model)")
    with pytest.raises(ValueError, match="cannot write"):
        weights.write_from(fused()).get()
    assert (owner("picture(model)"), weights.read_into(ours).get()) == (before, 2)


@one_route
def test_load_hooks_see_the_old_weights_and_the_new(owner):
    weights, ours, seen = expose(owner, "nn.Sequential(nn.Linear(2, 2))"), nn.Sequential(nn.Linear(2, 2)), []

    def average(module, state, prefix, *_):
        state[prefix + "weight"] = (state[prefix + "weight"] + module.weight) / 2

    ours[0].register_load_state_dict_pre_hook(average)
    ours.register_load_state_dict_post_hook(lambda module, _: seen.append(picture(module[0].weight)))
    expected = picture((weights["0.weight"].read().get() + ours[0].weight) / 2)
    weights.read_into(ours).get()
    assert seen == [expected] == [picture(ours[0].weight)]


@one_route
def test_error_of_load_state_dict_ends_the_read(owner):
    ours = nn.Linear(2, 2)
    ours.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    assert isinstance(expose(owner, "nn.Linear(2, 2)").read_into(ours).exception(), ZeroDivisionError)


@one_route
def test_module_with_hooks_in_one_place_is_still_checked_in_the_others(owner):
    weights, ours = expose(owner, "fused().append(nn.Linear(1, 1, bias=False))"), fused()
    before = picture(ours)
    assert problems(weights.read_into, ours) == {"2.weight": "missing here"}
    assert picture(ours) == before
    weights.read_into(ours, strict=False).get()
    assert picture(ours) == owner("picture(model[:2])")


@one_route
def test_quantization_aware_buffers_grow_on_both_sides(owner):
    weights, ours = expose(owner, "quantization_aware()"), quantization_aware()
    before = picture(ours)
    update(owner, "model(torch.randn(3, 4))")
    weights.read_into(ours).get()
    assert picture(ours) == owner("picture(model)")
    assert ours[0].weight_fake_quant.scale.shape == (4,) and picture(ours) != before


class Trainer:
    """An object of the user's own around a module."""

    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])


@one_route
def test_module_within_an_object_does_not_take_its_state_for_an_old_format(owner):
    weights, ours = expose(owner, "Trainer(quantization_aware())"), Trainer(quantization_aware())
    update(owner, "model.model[0].weight_fake_quant.activation_post_process.eps.fill_(0.5)")  # old formats lack it
    weights.read_into(ours).get()
    assert picture(ours) == owner("picture(model)")


@one_route
def test_extra_state_is_restored_whatever_form_it_takes(owner):
    weights, ours = expose(owner, "nn.Sequential(Extra())"), nn.Sequential(Extra(torch.zeros(1)))
    for extra in ["None", "torch.rand(3)", "{'a': [torch.rand(2), 1], 4: {}}", "[1, 2]", "{}", "torch.rand(1)"]:
        update(owner, f"model[0].extra = {extra}")
        weights.read_into(ours).get()
        assert picture(ours) == owner("picture(model)")
    assert list(problems(weights.write_from, ours)) == ["0._extra_state"]
    assert list(problems(weights.read_into, ours.state_dict())) == ["0._extra_state"]


@one_route
@pytest.mark.parametrize("extra", ["3", "torch.ones(1)", "{'a': 1}"])
def test_extra_state_on_one_side_only_is_refused_before_a_byte_moves(owner, extra):
    for theirs, ours in [(f"Extra({extra})", nn.Linear(2, 2)), ("nn.Linear(2, 2)", Extra(eval(extra)))]:
        weights, before = expose(owner, theirs), picture(ours)
        assert list(problems(weights.read_into, ours)) == ["_extra_state"]
        assert picture(ours) == before
        weights.read_into(ours, strict=False).get()
        assert picture(ours.weight) == owner("picture(model.weight)")


@one_route
def test_lazy_module_is_filled_but_cannot_be_served(owner):
    ours = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    assert "lazy" in problems(StateDictBuffer, ours)["0.weight"]
    expose(owner, "nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))").read_into(ours).get()
    assert picture(ours) == owner("picture(model)")


@one_route
def test_module_of_another_dtype_is_cast_as_load_state_dict_casts(owner):
    ours = tied().bfloat16()
    expose(owner, "tied()").read_into(ours).get()
    assert picture(ours) == owner("picture(model.bfloat16())")
    with pytest.warns(UserWarning, match="0.weight: is tied here"):
        expose(owner, "nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))").read_into(ours).get()
    assert picture(ours[0].weight) == owner("picture(model[1].weight.bfloat16())")
    assert "meta" in problems(expose(owner, "tied()").read_into, ours.to("meta"))["0.weight"]


@one_route
def test_wrapped_modules_are_loaded_by_their_own_keys(owner):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    ours = nn.Sequential(checkpoint_wrapper(nn.Linear(3, 3)), nn.Linear(3, 3))
    expose(owner, "tied()").read_into(ours).get()
    assert picture(ours) == owner("picture(model)")
    expose(owner, "{'_orig_mod': tied()}").read_into(torch.compile(ours)).get()
    assert picture(ours) == owner("picture(model['_orig_mod'])")


@one_route
def test_object_is_loaded_under_the_callers_no_grad(owner):
    class Average:
        weight = nn.Parameter(torch.zeros(2))

        def state_dict(self):
            return {"weight": self.weight}

        def load_state_dict(self, state):
            self.weight.copy_(state["weight"])

    with torch.no_grad():
        expose(owner, "{'weight': torch.ones(2)}").read_into(Average()).get()
    assert Average.weight.tolist() == [1, 1]


OPTIMIZER = """
model = nn.Linear(2, 2); optimizer = torch.optim.Adam(model.parameters())
weights = StateDictBuffer(optimizer)
def step():
    with weights.updating():
        model(torch.randn(2)).sum().backward()
        optimizer.step()
weights
"""


@one_route
def test_optimizer_gets_its_state_and_then_keeps_those_tensors(owner):
    weights, model = owner(OPTIMIZER), nn.Linear(2, 2)
    ours, addresses = torch.optim.Adam(model.parameters(), lr=5), set()
    for _ in range(2):
        owner("step()")
        with torch.inference_mode():
            weights.read_into(ours).get()
        assert picture(ours) == owner("picture(optimizer)")
        addresses.add(ours.state[model.weight]["exp_avg"].data_ptr())
    assert len(addresses) == 1
    model(torch.ones(2)).sum().backward()
    ours.step()  # which could not change tensors made in inference mode
    assert list(problems(weights.read_into, torch.optim.Adam([model.weight]))) == ["param_groups"]
    assert "state.0.exp_avg" in problems(weights.write_from, torch.optim.Adam(model.parameters()))
    weights.write_from(ours).get()
    assert picture(ours) == owner("picture(optimizer)")


@one_route
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("reads_in_the_mode", [True, False])
def test_inference_mode_on_either_side(owner, dtype, reads_in_the_mode):
    owner("with torch.inference_mode(): model = tied(); weights = StateDictBuffer(model, dtype=dtype)", dtype=dtype)
    weights = owner("weights")
    owner("with weights.updating(), torch.inference_mode(): model[0].weight.add_(1)")
    expected = owner("picture({key: t.to(dtype) for key, t in model.state_dict().items()})")
    with torch.inference_mode():
        states = [tied().to(dtype), tied().to(dtype).state_dict()]
    for ours in (*states, tied().to(dtype)):
        with torch.inference_mode(reads_in_the_mode):
            weights.read_into(ours).get()
        assert picture(ours) == expected


@one_route
def test_dtype_by_key_converts_only_those_and_follows_them(owner):
    weights = expose(owner, "tied()", dtype={"0.weight": torch.bfloat16, "1.bias": torch.float8_e4m3fn})
    update(owner, "model.double().float()", "model[0].weight.add_(1)")
    converted = "{'0.weight': model[0].weight.bfloat16(), '1.bias': model[1].bias.to(torch.float8_e4m3fn)}"
    assert picture(weights.read().get()[1]) == owner(f"picture(model.state_dict() | {converted})")


def test_one_dtype_leaves_integers_of_any_library_and_refuses_floats_of_another():
    state = {"w": torch.ones(2), "seeds": torch.arange(2).numpy()}
    with StateDictBuffer(state, dtype=torch.float16) as weights:
        assert picture(weights.read().get()[1]) == picture(state | {"w": torch.ones(2).half()})
    assert list(problems(StateDictBuffer, state | {"f": torch.ones(2).numpy()}, dtype=torch.float16)) == ["f"]
    assert list(problems(StateDictBuffer, state, dtype="float16")) == ["w"]


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_are_more_than_their_bytes_are_refused_by_key():
    plain = torch.ones(2, 2)
    state = {
        "sparse": plain.to_sparse(),
        "csr": plain.to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(plain, 0.1, 0, torch.qint8),
        "masked": torch.masked.masked_tensor(plain, plain > 0),
        "nested": torch.nested.nested_tensor([plain[0], plain[1, 1:]]),
        "jagged": torch.nested.nested_tensor([plain[0], plain[1, 1:]], layout=torch.jagged),
        "conjugated": plain.cfloat().conj(),
    }
    assert problems(StateDictBuffer, state | {"plain": plain}).keys() == state.keys()
    module = nn.Module()
    for key, tensor in state.items():
        module.register_buffer(key, tensor)
    with StateDictBuffer({key: torch.zeros(2, 2) for key in state}) as weights:
        for ours in (state, module):
            assert problems(weights.read_into, ours, strict=False).keys() == state.keys()
            assert problems(weights.write_from, ours).keys() == state.keys()
