"""Tensor subclasses that are made of other tensors, such as torchao's."""

import pytest

from monarch_rdma import StateDictBuffer
from states import one_route, picture, problems

pytestmark = [pytest.mark.host_only, one_route]
torch = pytest.importorskip("torch", reason="torch is not installed")
quantization = pytest.importorskip("torchao.quantization", reason="torchao is not installed")

CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig,
    "float8": quantization.Float8WeightOnlyConfig,
    "intx": quantization.IntxWeightOnlyConfig,
}


def network(config=None):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32))
    if config:
        quantization.quantize_(model, CONFIGS[config]())
    return model


@pytest.fixture
def owner(owner):
    owner("from test_torch_subclasses import *")
    return owner


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("as_dict", [True, False])
def test_quantized_weights_move_whole(owner, config, as_dict):
    source = "model = network(config); weights = StateDictBuffer(model.state_dict() if as_dict else model); weights"
    weights, ours, batch = owner(source, config=config, as_dict=as_dict), network(config), torch.eye(32)
    owner("with weights.updating(): model.load_state_dict(network(config).state_dict())")
    weights.read_into(ours.state_dict() if as_dict else ours).get()
    assert (picture(ours), picture(ours(batch))) == owner("picture(model), picture(model(torch.eye(32)))")
    ours = network(config)
    weights.write_from(ours.state_dict() if as_dict else ours).get()
    assert picture(ours) == owner("picture(model)")


def test_module_with_a_load_hook_is_given_a_subclass_of_its_own(owner):
    weights, ours, seen = owner("model = network('int8'); StateDictBuffer(model)"), network("int8"), []
    ours.register_load_state_dict_pre_hook(lambda module, *_: seen.append(picture(module)))
    before = picture(ours)
    weights.read_into(ours).get()
    assert (seen, picture(ours)) == ([before], owner("picture(model)"))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("theirs", "config"), [("int8", "int8 activations"), ("int8", "float8"), ("int8", None), (None, "int8")]
)
def test_weights_of_another_kind_are_refused_by_key(owner, theirs, config, strict):
    weights, ours = owner("StateDictBuffer(network(config))", config=theirs), network(config)
    before = picture(ours)
    for state in (ours, ours.state_dict()):
        assert "0.weight" in problems(weights.read_into, state, strict=strict)
        assert "0.weight" in problems(weights.write_from, state, strict=strict)
    assert (picture(ours), weights.version) == (before, 0)


def optimizer(steps):
    from torchao.optim import AdamW8bit

    model = torch.nn.Linear(64, 64)
    optimizer = AdamW8bit(model.parameters())
    with torch.compiler.set_stance("force_eager"):
        for batch in torch.randn(steps, 64):
            model(batch).sum().backward()
            optimizer.step()
    return optimizer


def test_quantized_optimizer_is_filled_once_it_has_a_state_of_that_kind(owner):
    weights, ours = owner("theirs = optimizer(2); StateDictBuffer(theirs)"), optimizer(1)
    assert "state.0.exp_avg" in problems(weights.read_into, optimizer(0))
    weights.read_into(ours).get()
    assert picture(ours) == owner("picture(theirs)")


def test_subclass_is_neither_converted_nor_made_from_nothing(route):
    model = network("int8")
    for dtype, key in [(torch.bfloat16, "0.weight"), ({"0.weight.scale": torch.bfloat16}, "0.weight.scale")]:
        assert list(problems(StateDictBuffer, model, dtype=dtype)) == [key]
    with StateDictBuffer(model, dtype={"0.bias": torch.bfloat16}) as weights:
        assert list(problems(weights.read)) == ["0.weight"]


@pytest.mark.parametrize("meaning", [object(), torch.tensor(0.123456)], ids=type)
def test_subclass_whose_meaning_cannot_be_compared_is_refused(route, meaning):
    class Scaled(torch.Tensor):
        def __tensor_flatten__(self):
            return ["inner"], {"scale": meaning}

    tensor = torch.ones(2).as_subclass(Scaled)
    tensor.inner = torch.ones(2)
    assert "neither moved nor compared" in problems(StateDictBuffer, {"w": tensor})["w"]
