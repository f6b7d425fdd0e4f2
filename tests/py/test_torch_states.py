"""Random states of torch's objects and tensors, against what `load_state_dict` and `copy_` do."""

import copy
import random
from collections.abc import Mapping

import pytest

from states import one_route, picture, problems

pytestmark = pytest.mark.host_only
torch = pytest.importorskip("torch", reason="torch is not installed")
nn, optim, schedulers = torch.nn, torch.optim, torch.optim.lr_scheduler

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
NAMES = ["a", "b.c", "é", 0, 17, -1, 2.5, None, True, (1, "x"), b"k"]
VALUES = [None, True, 0, 0.0, -0.0, 2**70, float("nan"), 1j, "", "text", b"\0", [], [1, [2.0]], (3, None)]
LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.LayerNorm(4, bias=False),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    nn.Tanh,
]
OPTIMIZERS = [
    lambda p: optim.SGD(p, 0.01),
    lambda p: optim.SGD(p, 0.01, momentum=0.9),
    lambda p: optim.AdamW([{"params": p[:1], "lr": 0.1}, {"params": p[1:]}], amsgrad=True),
    lambda p: optim.Adam(p, torch.tensor(0.01)),
    lambda p: optim.LBFGS(p, 0.01, max_iter=3),
    optim.Adagrad,
    optim.NAdam,
    optim.RMSprop,
]
SCHEDULERS = [
    lambda o: schedulers.MultiStepLR(o, [1, 3]),
    lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.CosineAnnealingLR(o, 5)], [1]),
]


class Maker:
    """One `form` gives states that fit each other, and `content` says what is in them."""

    def __init__(self, form, content):
        self.form, self.content, self.tensors = random.Random(form), random.Random(content), []
        torch.manual_seed(content)
        self.state = self.container(3, dict)

    def anything(self, depth):
        kinds = [self.tensor, self.tensor, self.view, self.value, self.training]
        if depth and self.form.random() < 0.4:
            return self.container(depth - 1, self.form.choice([dict, list, tuple]))
        return self.form.choice(kinds)()

    def container(self, depth, kind):
        items = [self.anything(depth) for _ in range(self.form.randint(0, 3))] + [self.tensor()]
        return dict(zip(self.form.sample(NAMES, len(items)), items, strict=True)) if kind is dict else kind(items)

    def tensor(self):
        shape = [self.form.choice([0, 1, 2, 3, 3, 5, 5]) for _ in range(self.form.randint(0, 3))]
        tensor = (torch.rand(shape) * 100).to(self.form.choice(DTYPES))
        order = self.content.sample(range(len(shape)), len(shape))  # the two sides' strides differ
        self.tensors.append(torch.empty_permuted(shape, order, dtype=tensor.dtype).copy_(tensor))
        return self.tensors[-1]

    def view(self):
        base = self.form.choice(self.tensors or [self.tensor()])
        views = [base, base[None], *([base[1:], base[..., ::2], base.transpose(0, -1)] if base.ndim else [])]
        view = self.form.choice(views)
        return view if self.content.random() < 0.7 else (torch.rand(view.shape) * 100).to(view.dtype)

    def value(self):
        return copy.deepcopy(self.content.choice(VALUES))

    def training(self):
        model = nn.Sequential(nn.Linear(4, 4), *(make() for make in self.form.sample(LAYERS, 2)), nn.Linear(4, 4))
        if self.form.random() < 0.5:
            model[-1].weight = model[0].weight
        optimizer = self.form.choice(OPTIMIZERS)(list(model.parameters()))
        scheduler = self.form.choice(SCHEDULERS)(optimizer)

        def loss(batch):
            optimizer.zero_grad()
            (value := model(batch).square().mean()).backward()
            return value

        for batch in torch.randn(self.content.randint(0, 2), 5, 4):
            optimizer.step(lambda batch=batch: loss(batch))
            scheduler.step()
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def items(container):
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def is_plain(node):
    if isinstance(node, (dict, list, tuple)):
        return all(is_plain(child) for _, child in items(node))
    return not isinstance(node, torch.Tensor) and not hasattr(node, "state_dict")


def loaded(ours, theirs):
    """What a program would do by hand."""
    if hasattr(ours, "load_state_dict"):
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
        return ours
    if isinstance(ours, torch.Tensor):
        return ours.copy_(theirs)
    if is_plain(ours):
        return theirs
    filled = {name: loaded(child, theirs[name]) for name, child in items(ours)}
    return filled if isinstance(ours, dict) else type(ours)(filled.values())


def slots(node, prefix=""):
    """Each place in a dict or list that has a tensor or a module, and its key."""
    for name, child in items(node):
        if isinstance(child, (torch.Tensor, nn.Module)) and not isinstance(node, tuple):
            yield node, name, f"{prefix}{name}"
        elif isinstance(child, (dict, list, tuple)):
            yield from slots(child, f"{prefix}{name}.")


def spoil(state, rng):
    """Makes one thing in a state differ from the owner's, and returns its key."""
    container, name, key = rng.choice(list(slots(state)))
    if isinstance(node := container[name], nn.Module):
        node[-1].bias = rng.choice([None, nn.Parameter(torch.zeros(5)), nn.Parameter(torch.zeros(4, device="meta"))])
        return f"{key}.3.bias"
    container[name] = rng.choice([node[None], node.to(torch.float64 if not node.is_complex() else torch.bool), 3, {1}])
    return key


@pytest.fixture
def owner(owner):
    owner("from test_torch_states import *")
    return owner


@pytest.mark.filterwarnings("ignore:tensors that differ in the owner share")
def test_random_states_are_loaded_as_torch_loads_them(route, owner):
    for seed in range(60):
        form = f"{route} {seed}"
        weights = owner("state = Maker(form, seed).state; StateDictBuffer(state)", form=form, seed=seed)
        theirs, ours = Maker(form, seed).state, Maker(form, seed + 1000).state
        with weights:
            assert picture(weights.read().get()[1]) == owner("picture(state)") == picture(theirs), form
            weights.read_into(ours).get()
        assert picture(ours) == picture(loaded(Maker(form, seed + 1000).state, theirs)), form


@one_route
def test_random_state_that_does_not_fit_is_refused_by_key_with_nothing_moved(owner):
    for seed in range(60):
        ours = Maker(seed, seed + 1000).state
        key = spoil(ours, random.Random(seed))
        before = picture(ours)
        with owner("StateDictBuffer(Maker(seed, seed).state)", seed=seed) as weights:
            refused = problems(weights.read_into, ours)
        assert key in refused or key.replace("é", r"\u00e9") in refused, seed
        assert picture(ours) == before, seed
