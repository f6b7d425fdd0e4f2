"""Replicas of torch's modules and tensors, by key and through a loader."""

import copy
import io
import weakref

import pytest

from monarch_rdma import RDMATimeoutError, Replica, StateDictBuffer, TensorShard, configured, stats
from states import picture, problems
from support import PATIENCE, settings_for

pytestmark = pytest.mark.host_only
torch = pytest.importorskip("torch", reason="torch is not installed")
nn = torch.nn

from loaders import Case  # noqa: E402
from test_torch_objects import Extra, fused, quantization_aware, tied  # noqa: E402


class Trainer:
    def __init__(self, state, **options):
        self.state, self.weights = state, StateDictBuffer(state, **options)

    def step(self):
        tensors = self.state.values() if isinstance(self.state, dict) else self.state.parameters()
        with self.weights.updating(), torch.no_grad():
            for tensor in tensors:
                tensor.add_(1)

    def set(self, tensors):
        with self.weights.updating():
            for key, tensor in tensors.items():
                self.state[key].copy_(tensor)


@pytest.fixture(params=[0, 2], ids=["live", "snapshots"])
def train(request):
    """One with snapshots is read over TCP, where replicas serve each other and take deltas."""
    trainers = []

    def start(state, **options):
        trainers.append(Trainer(state, snapshots=request.param, **options))
        return trainers[-1]

    with configured(**settings_for("tcp" if request.param else "memory")):
        yield start
    for trainer in trainers:
        trainer.weights.drop().get()


live_only = pytest.mark.parametrize("train", [0], indirect=True)
snapshots_only = pytest.mark.parametrize("train", [2], indirect=True)


def payload(function):
    """What a call moves, and would have moved with no deltas."""
    before = sum(stats()["replicas"].values())
    function()
    return sum(stats()["replicas"].values()) - before


def pull(replica):
    return payload(lambda: replica.pull().get())


def fetch_and_apply(replica):
    return payload(lambda: (replica.fetch().get(), replica.apply()))


either_way = pytest.mark.parametrize("sync", [pull, fetch_and_apply])


def convolution():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    model(torch.randn(2, 3, 5, 5))
    return model


def in_inference_mode(make):
    with torch.inference_mode():
        return make()


MODULES = {
    "batch norm, channels last": (convolution, lambda: convolution().to(memory_format=torch.channels_last)),
    "tied": (tied, tied),
    "made in inference mode": (tied, lambda: in_inference_mode(tied)),
    "extra state": (lambda: Extra({"scale": torch.rand(2), "n": 3}), Extra),
    "lazy": (lambda: nn.Linear(5, 3), lambda: nn.LazyLinear(3)),
    "own way to load": (quantization_aware, quantization_aware),
    "hooks that copy": (fused, fused),
}


@either_way
@pytest.mark.parametrize("kind", MODULES)
def test_module_is_left_as_load_state_dict_leaves_it(train, kind, sync):
    trainer, ours = train(MODULES[kind][0]()), MODULES[kind][1]()
    with Replica(trainer.weights, ours) as replica:
        for version in range(3):
            assert sync(replica) > 0
            assert (replica.version, picture(ours)) == (version, picture(trainer.state))
            assert (replica.unread, replica.unwritten) == ([], [])
            if kind != "hooks that copy":  # whose tensors are new at each look
                assert (sync(replica), replica.version) == (0, version)
            trainer.step()


@live_only
def test_transformer_in_a_narrower_dtype_gives_the_trainers_output(train):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.LlamaConfig(**sizes, vocab_size=40, tie_word_embeddings=True)
    theirs, ours = transformers.LlamaForCausalLM(config), transformers.LlamaForCausalLM(config).bfloat16()
    # The names are those of DistributedDataParallel there, and of torch.compile here.
    trainer, batch = train(nn.ModuleDict({"module": theirs})), torch.arange(6)[None]
    with Replica(
        trainer.weights, torch.compile(ours), rename=lambda key: key.replace("module", "_orig_mod")
    ) as replica:
        for sync in (pull, fetch_and_apply):
            trainer.step()
            assert sync(replica) == sum(parameter.nbytes for parameter in theirs.parameters())
            assert picture(ours(batch).logits) == picture(copy.deepcopy(theirs).bfloat16()(batch).logits)


@either_way
def test_optimizer_scheduler_and_step_follow_with_the_model(train, sync):
    def worker(rate):
        model = nn.Linear(3, 3)
        optimizer = torch.optim.Adam(model.parameters(), rate)
        return {"model": model, "adam": optimizer, "rate": torch.optim.lr_scheduler.StepLR(optimizer, 1), "step": 0}

    theirs, ours = worker(0.1), worker(5)
    trainer = train(theirs)
    with Replica(trainer.weights, ours) as replica:
        for _ in range(3):
            sync(replica)
            assert (picture(ours), replica.unread, sync(replica)) == (picture(theirs), [], 0)
            with trainer.weights.updating():
                theirs["model"](torch.randn(3)).sum().backward()
                theirs["adam"].step(), theirs["rate"].step()
                theirs["step"] += 1
        with trainer.weights.updating():
            del theirs["step"]
        with pytest.raises(ValueError, match="step: missing in the owner"):
            sync(replica)
        assert replica.version is None or picture(ours["model"]) != picture(theirs["model"])


@either_way
def test_quantized_weights_are_filled_and_mended(train, sync):
    pytest.importorskip("torchao.quantization", reason="torchao is not installed")
    from test_torch_subclasses import network

    trainer, ours = train(network("int8")), network("int8")
    with Replica(trainer.weights, ours) as replica:
        for _ in range(2):
            sync(replica)
            assert (picture(ours), sync(replica)) == (picture(trainer.state), 0)
            ours.load_state_dict(network("int8").state_dict())
    assert "0.weight" in problems(Replica, trainer.weights, network())


@either_way
def test_module_that_fsdp2_has_sharded_is_filled_and_mended(train, sync, process_group):
    from torch.distributed.fsdp import fully_shard

    trainer, ours = train(linear()), fully_shard(linear(), mesh=process_group)
    with Replica(trainer.weights, ours) as replica:
        for _ in range(2):
            sync(replica)
            whole = {key: tensor.to_local() for key, tensor in ours.state_dict().items()}
            assert (picture(whole), sync(replica)) == (picture(trainer.state), 0)
            with torch.no_grad():
                ours.weight.zero_()


@pytest.fixture(scope="module")
def process_group():
    """A mesh of one rank."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@either_way
@pytest.mark.parametrize("as_module", [False, True])
def test_every_cast_gives_the_bits_of_copy(train, sync, as_module):
    edges = torch.tensor([0.0, -0.0, 1e-40, 6e-8, 449.0, 65520.0, 3.4e38, torch.inf], dtype=torch.float64)
    values = torch.cat([edges, torch.randn(56, dtype=torch.float64) * 3]).view(8, 8)
    pairs = {f"{i}_{j}": (a, b) for i, a in enumerate(FLOATS) for j, b in enumerate(FLOATS)}
    theirs = {key: values.to(a, copy=True) for key, (a, _) in pairs.items()}
    ours, module = {key: torch.zeros(8, 8, dtype=b).t() for key, (_, b) in pairs.items()}, nn.Module()
    for key, tensor in ours.items():
        module.register_buffer(key, tensor)

    def bits(tensors):  # a NaN's payload is no part of its value
        return {key: picture(tensor.double().nan_to_num(123, 456, 789)) for key, tensor in tensors.items()}

    with Replica(train(theirs).weights, module if as_module else ours) as replica:
        sync(replica)
        assert bits(ours) == bits({key: torch.empty_like(ours[key]).copy_(theirs[key]) for key in ours})
        assert sync(replica) == 0


@live_only
def test_tensor_tied_to_one_that_torch_casts_counts_as_written(train):
    weight, trainer = torch.zeros(4, dtype=torch.float8_e4m3fn), train({"embedding": torch.randn(4)})
    with Replica(trainer.weights, {"embedding": weight, "head": weight}) as replica:
        assert (pull(replica), picture(weight)) == (16, picture(trainer.state["embedding"].to(weight.dtype)))


@either_way
def test_shard_is_filled_from_merged_ranks_that_are_cut_the_other_way(train, sync):
    whole, ours = torch.randn(6, 8), torch.zeros(6, 3, dtype=torch.float64)
    ranks = [train({"w": TensorShard(whole[at : at + 2], (6, 8), (at, 0))}).weights for at in (0, 2, 4)]
    with Replica(StateDictBuffer.merge(ranks), {"w": TensorShard(ours, (6, 8), (0, 4))}) as replica:
        for version in range(2):
            assert (sync(replica), replica.version) == (whole[:, 4:7].nbytes, version)
            assert picture(ours) == picture(whole[:, 4:7].double())
            with ranks[0].updating(), ranks[1].updating(), ranks[2].updating():
                whole.add_(1)


def free_and_restore(model):
    storage = model.weight.untyped_storage()
    address, size = storage.data_ptr(), storage.nbytes()
    for _ in range(20):  # until it has its old address again, if the allocator will
        storage.resize_(0), storage.resize_(size)
        if storage.data_ptr() == address:
            break
    storage.fill_(0)


CHANGES = {
    "in place": lambda model: model.weight.detach().zero_(),
    "data": lambda model: setattr(model.weight, "data", torch.zeros_like(model.weight)),
    "parameter": lambda model: setattr(model, "weight", nn.Parameter(torch.zeros_like(model.weight))),
    "freed and restored": free_and_restore,
    "transposed": lambda model: setattr(model.weight, "data", model.weight.data.t()),
    "dtype": lambda model: model.half(),
    "dtype and back": lambda model: model.half().float(),
}
each_change = pytest.mark.parametrize("change", CHANGES)


def linear():
    return nn.Linear(64, 64)


def matches(ours, trainer):
    return picture(ours) == picture(copy.deepcopy(trainer.state).to(ours.weight.dtype))


@each_change
@either_way
def test_change_is_mended_though_nothing_is_new(train, change, sync):
    trainer, ours = train(linear()), linear()
    with Replica(trainer.weights, ours) as replica:
        pull(replica)
        CHANGES[change](ours)
        moved = sync(replica)
        assert (replica.version, matches(ours, trainer), sync(replica)) == (0, True, 0)
        if sync is pull and change in ("in place", "data", "parameter", "freed and restored"):
            assert moved == ours.weight.nbytes


@each_change
@pytest.mark.parametrize("call", ["pull", "fetch"])
def test_state_is_free_to_change_while_a_version_is_waited_for(train, change, call):
    trainer, ours = train(linear()), linear()
    with Replica(trainer.weights, ours) as replica:
        pull(replica)
        waiting = getattr(replica, call)(1)
        with pytest.raises(TimeoutError):
            waiting.get(0.005)
        CHANGES[change](ours)
        trainer.step()
        assert waiting.get() == 1
        assert (call == "pull" or replica.apply() == 1) and matches(ours, trainer)


@each_change
@pytest.mark.parametrize("is_new", [True, False])
def test_change_between_fetch_and_apply_is_overwritten(train, change, is_new):
    trainer, ours = train(linear()), linear()
    with Replica(trainer.weights, ours) as replica:
        pull(replica)
        if is_new:
            trainer.step()
        replica.fetch().get()
        CHANGES[change](ours)
        assert (replica.apply(), replica.version, matches(ours, trainer)) == (is_new, is_new, True)


@live_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_tensor_that_is_replaced_while_a_pull_runs_is_filled_too(train, dtype):
    trainer, ours = train({"w": torch.randn(8)}), {"w": torch.zeros(8, dtype=dtype)}
    with Replica(trainer.weights, ours) as replica:
        with trainer.weights.updating():  # which holds the pull up once it has its addresses
            pulling = started(replica, ours["w"])
            ours["w"] = torch.zeros(8, dtype=dtype)
        assert (pulling.get(), picture(ours["w"])) == (1, picture(trainer.state["w"].to(dtype)))


def started(replica, tensor):
    before, pulling = tensor._version, replica.pull()
    for _ in range(PATIENCE * 1000):
        if tensor._version != before:
            break
        with pytest.raises(TimeoutError):
            pulling.get(0.001)
    with pytest.raises(TimeoutError):
        pulling.get(0.02)
    return pulling


@live_only
def test_write_while_a_pull_runs_is_not_taken_for_the_pulls_own(train):
    trainer, ours = train({"w": torch.randn(8)}), {"w": torch.zeros(8)}
    with Replica(trainer.weights, ours) as replica:
        with trainer.weights.updating():
            pulling = started(replica, ours["w"])
            ours["w"].add_(1)
            with pytest.raises(RuntimeError, match="cannot resize"):
                ours["w"].untyped_storage().resize_(0)
        assert (pulling.get(), pull(replica), pull(replica)) == (1, 32, 0)


@either_way
def test_freed_tensor_is_refused_by_key_until_it_is_back(train, sync):
    trainer, ours = train(linear()), linear()
    with Replica(trainer.weights, ours) as replica:
        pull(replica)
        ours.weight.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="weight: cannot transfer a Tensor without storage"):
            sync(replica)
        assert sync is not pull or replica.version is None
        ours.weight.untyped_storage().resize_(ours.weight.nbytes).fill_(0)
        sync(replica)
        assert (replica.version, matches(ours, trainer)) == (0, True)


@live_only
@either_way
def test_hook_that_changes_the_weights_is_never_run_on_its_own_result(train, sync):
    trainer, ours = train(linear()), linear()
    with Replica(trainer.weights, ours) as replica:
        sync(replica)
        ours.register_load_state_dict_post_hook(lambda module, _: module.weight.data.mul_(2).size and None)
        trainer.step()
        for _ in range(3):
            sync(replica)
            assert sync(replica) == 0
            assert picture([ours.weight, ours.bias]) == picture([trainer.state.weight * 2, trainer.state.bias])
            ours.bias.detach().zero_()


@live_only
def test_hook_that_raises_leaves_no_version(train):
    trainer, ours = train(linear()), linear()
    with Replica(trainer.weights, ours) as replica:
        pull(replica), trainer.step()
        with ours.register_load_state_dict_post_hook(lambda *_: 1 / 0):
            assert (type(replica.pull().exception()), replica.version) == (ZeroDivisionError, None)
        assert (replica.pull().get(), matches(ours, trainer)) == (1, True)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("loads", [False, True], ids=["by key", "by loader"])
def test_moved_tensor_is_kept_only_while_it_is_served(train, request, share, loads):
    trainer, ours = train(linear()), linear()
    loader = (lambda pairs: ours.load_state_dict(dict(pairs))) if loads else None
    serves = share and request.node.callspec.params["train"] > 0
    with Replica(trainer.weights, ours, share=share, loader=loader) as replica:
        pull(replica)
        old = weakref.ref(ours.weight.untyped_storage())
        CHANGES["data"](ours)
        assert (old() is not None) == serves
        pull(replica)
        last = weakref.ref(ours.weight.untyped_storage())
    CHANGES["data"](ours)
    assert (old(), last()) == (None, None)


@snapshots_only
def test_served_model_can_be_saved_copied_and_resized(train):
    trainer, ours = train(linear()), linear()
    with Replica(trainer.weights, ours) as replica:
        pull(replica)
        torch.save(ours, saved := io.BytesIO())
        saved.seek(0)
        assert matches(copy.deepcopy(ours), trainer) and matches(torch.load(saved, weights_only=False), trainer)
        ours.bias.data.resize_(1000)
        assert (ours.bias.untyped_storage().nbytes(), pull(replica)) == (4000, 256)


@live_only
def test_autograd_is_told_of_what_is_written_and_of_nothing_else(train):
    trainer, ours = train({"weight": torch.ones(64, 64)}), linear()
    with Replica(trainer.weights, ours, strict=False) as replica:
        stale, sound = ours.weight.square().sum(), ours.bias.square().sum()
        assert (pull(replica), replica.unwritten) == (ours.weight.nbytes, ["bias"])
        sound.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        sound = ours.weight.square().sum()
        pull(replica), fetch_and_apply(replica)
        sound.backward()


class Engine(nn.Module):
    """The second of two tensor-parallel ranks, with a fused weight."""

    def __init__(self):
        super().__init__()
        self.qk, self.norm = nn.Parameter(torch.zeros(8, 6, dtype=torch.bfloat16)), nn.Parameter(torch.zeros(6))
        self.real_calls = 0

    def load_weights(self, weights):
        for key, tensor in weights:
            if key in ("q", "k"):
                self.qk.data.chunk(2)["qk".index(key)].copy_(tensor[4:])
            elif key == "norm":
                self.norm.data.copy_(self.prepare(tensor))

    def prepare(self, norm):
        return norm


class Computing(Engine):
    def prepare(self, norm):
        return norm.data.add_(1)  # in place, and out of sight of the version counter


def attention():
    q, k = (torch.randn(8, 6).bfloat16() for _ in range(2))
    return {"q": q, "k": k, "norm": torch.randn(6), "rotary": torch.randn(2)}


def loaded(kind, state):
    engine = kind()
    engine.load_weights(copy.deepcopy(state).items())
    return picture(engine)


@either_way
@pytest.mark.parametrize("kind", [Engine, Computing])
def test_loader_moves_only_its_own_bytes_and_is_given_the_rest(train, sync, kind, caplog):
    theirs, ours = attention(), kind()
    trainer = train({f"model.{key}": tensor for key, tensor in theirs.items()})
    with Replica(trainer.weights, ours, loader=ours.load_weights, rename=lambda key: key[6:]) as replica:
        assert (replica.unread, replica.unwritten, ours.qk.any()) == (["model.rotary"], [], False)
        for version in range(3):
            assert sync(replica) == ours.qk.nbytes + ours.norm.nbytes
            assert (replica.version, picture(ours), sync(replica)) == (version, loaded(kind, theirs), 0)
            for change in (lambda: ours.qk.detach().zero_(), lambda: setattr(ours.qk, "data", ours.qk * 2)):
                change()
                sync(replica)
                assert picture(ours) == loaded(kind, theirs)
            trainer.step()
    assert [line.split("\n  ")[1:] for line in caplog.messages if "whole" in line] == [["norm"]] * (kind is Computing)


@live_only
def test_loader_that_leaves_a_part_unwritten_is_refused_before_a_byte_moves(train):
    ours, theirs = Engine(), attention() | {"step": 0}
    del theirs["k"], theirs["norm"]
    trainer = train(theirs)
    assert problems(Replica, trainer.weights, ours, loader=ours.load_weights) == {
        "qk": "only part of it would be written",
        "norm": "nothing in the owner fills it",
    }
    assert picture(ours) == picture(Engine())
    with Replica(trainer.weights, ours, loader=ours.load_weights, strict=False) as replica:
        assert (pull(replica), replica.unwritten) == (ours.qk.nbytes // 2, ["qk", "norm"])
        with trainer.weights.updating():
            theirs.update(attention())
        assert (replica.pull().get(), replica.unwritten, picture(ours)) == (1, [], loaded(Engine, theirs))


@live_only
@either_way
def test_loaders_own_error_is_raised_and_leaves_no_version(train, sync):
    class Checking(Engine):
        def prepare(self, norm):
            if norm.isnan().any():
                raise ArithmeticError
            return norm

    trainer, ours = train(attention()), Checking()
    with pytest.raises(KeyError, match="rotary"):
        Replica(trainer.weights, ours, loader=lambda pairs: [{"q": 0, "k": 0, "norm": 0}[key] for key, _ in pairs])
    with Replica(trainer.weights, ours, loader=ours.load_weights) as replica:
        for version, value in enumerate([1, torch.nan, 2], 1):
            with trainer.weights.updating():
                trainer.state["norm"].fill_(value)
            if version == 2:
                with pytest.raises(ArithmeticError):
                    sync(replica)
                assert replica.version is None
            else:
                sync(replica)
                assert (replica.version, picture(ours)) == (version, loaded(Engine, trainer.state))


@pytest.mark.parametrize("traceable", [True, False])
def test_random_loaders_give_what_they_would_with_real_tensors(train, traceable):
    for seed in range(12):
        case = Case(seed, traceable)
        trainer, ours, expected = train(case.weights(0)), case.state(), case.state()
        with Replica(trainer.weights, ours, loader=case.loader(ours), strict=False) as replica:
            for version, sync in enumerate([pull, fetch_and_apply, pull]):
                sync(replica)
                case.loader(expected)(list(case.weights(version).items()))
                assert picture(ours) == picture(expected), seed
                trainer.set(case.weights(version + 1))


@live_only
def test_pull_in_inference_mode_leaves_a_model_that_trains(train):
    trainer, ours = train(nn.Linear(5, 3)), nn.LazyLinear(3)
    with torch.inference_mode(), Replica(trainer.weights, linear_too := nn.Linear(5, 3)) as frozen:
        pull(frozen)
    with Replica(trainer.weights, ours) as replica:
        pull(replica), trainer.step()
        with torch.inference_mode():
            pull(replica)
        with pytest.raises(RDMATimeoutError):
            replica.pull(2, timeout=0.01).get()
    ours(torch.ones(5)).sum().backward()
    assert matches(ours, trainer) and picture(linear_too.bias + 1) == picture(ours.bias)
