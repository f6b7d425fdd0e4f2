"""A real LLM, updated through its own calls, holds and generates what it does with the same checkpoint from disk."""

import base64
import contextlib
import pickle
from types import SimpleNamespace

import pytest
import torch
from llms import Client, Streamed, save, tensors_of, trainer
from models import trained
from vllm.distributed.weight_transfer import ModuleSource

from monarch_rdma import PeerUnreachableError, RDMAError, RDMATimeoutError, StateDictBuffer
from support import Peer

# The model, whether its checkpoint is in float8, vLLM's way to reload it, and the engine's options.
ENGINES = {
    "direct": ("qwen2-tied", False, "direct", {}),
    "layerwise": ("qwen2-tied", False, "layerwise", {}),
    "requantized": ("llama", True, "direct", {}),
    "quantized": ("llama", False, "auto", {"quantization": "fp8_per_tensor"}),
}

# As a deep sleep does, this changes the weights without torch's knowledge. No checkpoint has attention's own scales.
DISCARD = """
for name, parameter in llm.apply_model(lambda model: model)[0].named_parameters():
    if ".attn." not in name:
        parameter.data.zero_()
"""


@pytest.fixture(scope="module", params=ENGINES)
def engine(request, tmp_path_factory):
    name, float8, mode, options = ENGINES[request.param]
    paths = [save(tmp_path_factory.mktemp("checkpoint"), name, version, float8) for version in range(3)]
    peer = Peer()
    try:
        peer("os.environ['VLLM_RELOAD_MODE'] = mode; from llms import make_llm, outcome", mode=mode)
        peer("llm = make_llm(path, **options)", path=paths[0], options=options)
        expected = [peer("outcome(llm)")]
        for path in paths[1:]:
            reload = "llm.collective_rpc('reload_weights', kwargs={'weights_path': path}); outcome(llm)"
            expected.append(peer(reload, path=path))
        assert len({tuple(tokens) for tokens, _ in expected}) == 3
        yield SimpleNamespace(
            peer=peer,
            client=Client(peer),
            expected=expected,
            tensors=lambda version: tensors_of(name, version, float8),
            holds=lambda version: peer("outcome(llm)") == expected[version],
        )
    finally:
        peer.kill()


only_direct = pytest.mark.parametrize("engine", ["direct"], indirect=True)


def send(engine, tensors, **options):
    with sending(engine, Streamed(tensors), **options) as sender:
        sender.send_weights()


@contextlib.contextmanager
def sending(engine, source, **options):
    sender = trainer(engine.client, source, **options)
    try:
        yield sender
    finally:
        sender.shutdown()


def message(weights, version, **rest):
    return {"handle": base64.b64encode(weights.to_bytes()).decode(), "version": version, **rest}


def update(engine, info):
    engine.client.start_weight_update()
    engine.client.update_weights(info)
    engine.client.finish_weight_update()


@pytest.mark.parametrize("snapshots", [0, 2])
def test_each_update_gives_what_its_checkpoint_gives(engine, snapshots):
    source = Streamed(engine.tensors(0))
    with sending(engine, source, snapshots=snapshots) as sender:
        for version in (1, 2, 2, 0):  # which ends as the engine started
            source.tensors = engine.tensors(version)
            sender.send_weights()
            assert engine.holds(version)


def test_update_with_nothing_new_fills_everything_again(engine):
    with StateDictBuffer(engine.tensors(1)) as weights:
        for _ in range(3):
            update(engine, message(weights, 0))
            assert engine.holds(1)
            engine.peer(DISCARD)
            assert not engine.holds(1)


def test_restarted_trainer_with_the_same_version_is_read(engine):
    with StateDictBuffer(engine.tensors(1)) as first, StateDictBuffer(engine.tensors(2), version=1) as second:
        update(engine, message(first, 0))
        update(engine, message(second, 1))  # which the first would never reach
        assert engine.holds(2)
    engine.client.start_weight_update()  # of a trainer that then dies
    for version in (1, 2):
        send(engine, engine.tensors(version))
        assert engine.holds(version)


@pytest.mark.parametrize(
    ("left_out", "named"),
    [("1.self_attn.q_proj.weight", "qkv_proj.weight"), ("model.norm.weight",) * 2, ("embed_tokens.weight",) * 2],
)
def test_missing_weight_is_refused_and_the_next_update_mends_the_model(engine, left_out, named):
    with pytest.raises(ValueError, match=f"do not wholly fill .*{named}"):
        send(engine, {key: tensor for key, tensor in engine.tensors(1).items() if not key.endswith(left_out)})
    assert engine.peer("llm.collective_rpc('has_incomplete_weight_update')") == [True]
    send(engine, engine.tensors(2))
    assert engine.holds(2)


def test_dead_trainer_leaves_the_weights_alone(engine):
    send(engine, engine.tensors(1))
    dying = Peer()
    weights = dying("StateDictBuffer({'x': __import__('numpy').zeros(1)})")
    dying.kill()
    with pytest.raises(PeerUnreachableError):
        update(engine, message(weights, 0))
    assert engine.holds(1)


def test_only_the_version_that_was_named_will_do(engine):
    send(engine, engine.tensors(1))
    with StateDictBuffer(engine.tensors(2), version=5) as weights:
        with pytest.raises(RDMAError, match="for version 4, but the trainer has gone on to 5"):
            update(engine, message(weights, 4))
        with pytest.raises(RDMATimeoutError):
            update(engine, message(weights, 6, timeout=0.1))
    assert engine.holds(1)


@only_direct
def test_direct_reload_does_not_call_the_loader_again(engine):
    model = trained("qwen2-tied", 1)
    with sending(engine, ModuleSource(model)) as sender:
        sender.send_weights()
        engine.peer("inner = llm.apply_model(lambda model: model)[0].model; inner.load_weights = None")
        try:
            model.load_state_dict(trained("qwen2-tied", 2).state_dict(), assign=True)  # which moves every tensor
            model.tie_weights()
            sender.send_weights()
        finally:
            engine.peer("del inner.load_weights")
    assert engine.holds(2)


@only_direct
def test_late_worker_cannot_read_weights_that_are_being_trained(engine):
    sent = []
    client = SimpleNamespace(
        init_weight_transfer_engine=len, start_weight_update=int, update_weights=sent.append, finish_weight_update=int
    )
    sender = trainer(client, ModuleSource(trained("qwen2-tied", 1)), timeout=0.5)
    sender.send_weights()
    with pytest.raises(RDMATimeoutError):
        update(engine, sent[0])
    sender.shutdown()


@only_direct
def test_subclass_that_changes_only_iter_full_is_followed(engine):
    class Other(ModuleSource):
        def iter_full(self):
            return iter(engine.tensors(2).items())

    with sending(engine, Other(trained("qwen2-tied", 1))) as sender:
        sender.send_weights()
    assert engine.holds(2)


@only_direct
def test_source_that_leaves_out_a_tensor_is_refused(engine):
    source = Streamed(engine.tensors(1))
    with sending(engine, source) as sender:
        sender.send_weights()
        del source.tensors["model.norm.weight"]
        with pytest.raises(ValueError, match=r"not those of its metadata: model\.norm\.weight"):
            sender.send_weights()


@only_direct
def test_without_strict_only_vllm_checks(engine):
    tensors = {key: tensor for key, tensor in engine.tensors(1).items() if "q_proj" not in key}
    send(engine, engine.tensors(1))
    send(engine, tensors, strict=False)
    assert engine.holds(1)
    del tensors["model.norm.weight"]
    with pytest.raises(RuntimeError, match="did not load 1 parameters"):
        send(engine, tensors, strict=False)


@only_direct
def test_bad_messages_are_refused_and_change_nothing(engine):
    send(engine, engine.tensors(1))
    with StateDictBuffer({"x": torch.zeros(1)}) as weights:
        good = message(weights, 0)
        for bad, complaint in [
            ({}, "missing 2 required"),
            (good | {"names": []}, "unexpected keyword"),
            (good | {"handle": 7}, "handle is"),
            (good | {"handle": "no base64"}, "handle is not"),
            (good | {"handle": good["handle"][:-8]}, "handle is not"),
            (good | {"handle": base64.b64encode(pickle.dumps(weights)).decode()}, "handle is not"),
            (good | {"version": "0"}, "version is"),
            (good | {"version": 2**70}, "version is"),
            (good | {"timeout": None}, "timeout is"),
            (good | {"strict": "no"}, "strict is"),
        ]:
            with pytest.raises(ValueError, match=complaint):
                update(engine, bad)
    engine.client.start_weight_update()
    with pytest.raises(RuntimeError, match="has received no weights"):
        engine.client.finish_weight_update()
    assert engine.holds(1)
