"""RDMATransport between processes, through the calls that torchft makes."""

import base64
import collections
import dataclasses
import functools
import signal
import time
import unittest
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from processes import Process
from torchft.checkpointing.transport_test import run_multi_recovery_test

from monarch_rdma import BufferDroppedError, PeerUnreachableError, RDMAError, RDMATimeoutError, StateDictBuffer, stats
from monarch_rdma.torchft import RDMATransport

MINUTE = timedelta(minutes=1)
LARGE = 64  # tensors of 16 MiB
state = []  # in a source


@functools.cache
def transport(snapshot=False):
    return RDMATransport(snapshot=snapshot)


def call(method, *arguments):
    return getattr(transport(), method)(*arguments)


def offer(step, value, tensors=1, seconds=60):
    state[:] = [torch.full((4 << 20,), float(value)) for _ in range(tensors)]
    transport().send_checkpoint([1], step, state, timedelta(seconds=seconds))


def train_on():
    transport().disallow_checkpoint()
    for tensor in state:
        tensor.fill_(-1)


def heal(metadata, step, seconds=60):
    """Returns every value that it has received."""
    tensors = transport().recv_checkpoint(0, metadata, step, timedelta(seconds=seconds))
    return {float(end) for tensor in tensors for end in tensor.aminmax()}


@pytest.fixture(params=["memory", "tcp"])
def start(request):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Process(tcp=request.param == "tcp"))


@pytest.fixture
def source(start):
    process = start()
    process.metadata = process(call, "metadata")
    return process


def freeze_midway(healer, *arguments):
    """Starts a heal, and stops the healer when its memory shows that some tensors have come, but not all."""

    def resident():
        return int(Path(f"/proc/{healer.pid}/statm").read_text().split()[1]) * 4096

    healer(call, "metadata")
    before, healing = resident(), healer.submit(heal, *arguments)
    while resident() < before + (64 << 20):
        assert not healing.done()
        time.sleep(0.001)
    healer.signal(signal.SIGSTOP)
    assert resident() < before + (LARGE - 8 << 24), "the heal was too quick to be stopped"
    return healing


def test_torchfts_own_test_of_a_transport_passes():
    run_multi_recovery_test(unittest.TestCase(), lambda *_: RDMATransport(), torch.device("cpu"))


@dataclasses.dataclass
class Progress:
    seen: set
    weight: torch.Tensor


def odd_state():
    torch.manual_seed(0)
    tagged, shared = torch.randn(3), torch.randn(5)
    tagged.note = "kept"
    tensors = {
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "transposed": torch.randn(3, 4).T,
        "gaps": torch.randn(9, 9)[::2, 1::3],
        "expanded": torch.randn(3).expand(4, 3),
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "bool": torch.randn(7) > 0,
        "bfloat16": torch.randn(7).bfloat16(),
        "float8": torch.randn(7).to(torch.float8_e4m3fn),
        "conjugate": torch.randn(3, dtype=torch.cfloat).conj(),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "sparse": torch.eye(3).to_sparse(),
        "tagged": tagged,
        "generator": torch.get_rng_state(),
    }
    plain = {"a.b": 1, "a": {"b": 2}, 3: None, "dtype": torch.int8, "huge": 1 << 5000, "n": collections.Counter("aab")}
    module = torch.nn.BatchNorm1d(3).state_dict()
    return {"tensors": tensors, "plain": plain, "module": module, "object": Progress({1}, shared), "again": shared}


def offer_odd_state():
    transport().send_checkpoint([1], 1, odd_state(), MINUTE)


def check_odd_state(metadata):
    got, sent = transport().recv_checkpoint(0, metadata, 1, MINUTE), odd_state()
    torch.testing.assert_close(got["tensors"], sent["tensors"], rtol=0, atol=0)
    torch.testing.assert_close(got["module"], sent["module"], rtol=0, atol=0)
    for key in ("channels last", "transposed"):
        assert got["tensors"][key].stride() == sent["tensors"][key].stride()
    assert isinstance(got["tensors"]["parameter"], torch.nn.Parameter) and got["tensors"]["tagged"].note == "kept"
    assert got["plain"] == sent["plain"] and got["module"]._metadata == sent["module"]._metadata
    assert got["object"].seen == {1} and got["object"].weight is got["again"] and got["again"].equal(sent["again"])


def test_any_state_that_pickles_arrives_as_it_was(source, start):
    source(offer_odd_state)
    start()(check_odd_state, source.metadata)


def test_healers_that_come_early_wait_past_an_older_step(source, start):
    source(offer, 6, 6)
    healers = [start() for _ in range(3)]
    with pytest.raises(RDMATimeoutError, match="step 7 from replica 0: it has not offered that step"):
        healers[0](heal, source.metadata, 7, 1)
    healing = [healer.submit(heal, source.metadata, 7) for healer in healers]
    source(offer, 7, 7, 4)
    assert [future.result(60) for future in healing] == [{7}] * 3
    with pytest.raises(RDMAError, match="cannot get step 6 from replica 0, which is at 7"):
        healers[0](heal, source.metadata, 6)


def test_disallowed_step_cannot_be_read_until_it_is_offered_again(source, start):
    healer, before = start(), source(stats)["buffers"]
    source(offer, 1, 1)
    assert healer(heal, source.metadata, 1) == {1}
    source(train_on)
    assert source(stats)["buffers"] == before
    with pytest.raises(RDMATimeoutError, match="withdrawn"):
        healer(heal, source.metadata, 1, 1)
    healing = healer.submit(heal, source.metadata, 1)
    source(offer, 1, 2)
    assert healing.result(60) == {2}


def test_disallow_waits_for_a_heal_in_flight(source, start):
    source(offer, 1, 1, LARGE)
    healing = freeze_midway(healer := start(), source.metadata, 1)
    training = source.submit(train_on)
    with pytest.raises(TimeoutError):
        training.result(2)
    healer.signal(signal.SIGCONT)
    assert healing.result(60) == {1}
    training.result(60)


def test_frozen_healer_is_left_behind_and_gets_no_torn_state(source, start):
    source(offer, 1, 1, LARGE, 1)
    healing = freeze_midway(healer := start(), source.metadata, 1)
    source(train_on)
    source(offer, 2, 2)
    healer.signal(signal.SIGCONT)
    with pytest.raises(RDMAError, match="which is at 2"):
        healing.result(60)


def test_healer_that_dies_midway_does_not_hold_the_source(source, start):
    source(offer, 1, 1, LARGE, 3600)
    freeze_midway(healer := start(), source.metadata, 1, 3600)
    healer.signal(signal.SIGKILL)
    source(train_on)
    source(offer, 2, 2)
    assert start()(heal, source.metadata, 2) == {2}


def test_source_that_dies_midway_is_an_error_and_another_heals(source, start):
    source(offer, 1, 1, LARGE)
    healing = freeze_midway(healer := start(), source.metadata, 1, 3600)
    source.signal(signal.SIGKILL)
    source.shutdown()
    healer.signal(signal.SIGCONT)
    with pytest.raises(PeerUnreachableError):
        healing.result(60)
    (other := start())(offer, 1, 5)
    assert healer(heal, other(call, "metadata"), 1) == {5}


@pytest.mark.parametrize("wait", [True, False])
def test_shutdown_fails_a_healer_that_waits(source, start, wait):
    source(offer, 1, 1)
    healing = start().submit(heal, source.metadata, 2, 3600)
    source(call, "shutdown", wait)
    with pytest.raises(BufferDroppedError):
        healing.result(60)
    source(call, "shutdown", wait)


def test_snapshot_is_of_the_moment_of_the_send():
    weight = torch.ones(1000)
    transport(True).send_checkpoint([1], 1, [weight], MINUTE)
    weight.zero_()
    assert heal(transport(True).metadata(), 1) == {1}


def test_snapshot_takes_any_dtype_and_layout():
    grid = torch.arange(24.0).view(4, 6)
    sent = [
        grid.T,
        grid[::2, 1::2].bfloat16(),
        grid > 5,
        (grid * 1j).conj(),
        grid[:0],
        grid[1, 1],
        grid[0].expand(3, 6),
    ]
    transport(True).send_checkpoint([1], 1, sent, MINUTE)
    got = transport().recv_checkpoint(0, transport(True).metadata(), 1, MINUTE)
    torch.testing.assert_close(got, sent, rtol=0, atol=0)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="replica 0 does not use an RDMATransport"):
        heal("<n/a>", 1)  # as from a PGTransport
    with pytest.raises(ValueError, match="timeout"):
        offer(1, 1, seconds=0)
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        transport().send_checkpoint([1], 1, (n for n in ()), MINUTE)


# {"w": a transposed matrix that requires grad, "n": 3}
GOLDEN_PICKLE = "8005951f000000000000007d94288c0177948c0130945d94284b014b0065888794518c016e944b03752e"


def test_checkpoint_is_written_as_the_golden_one():
    source = RDMATransport()
    source.send_checkpoint([1], 5, {"w": torch.arange(6.0).view(2, 3).T.requires_grad_(), "n": 3}, MINUTE)
    _, latest = StateDictBuffer.from_bytes(base64.b64decode(source.metadata())).read().get()
    _, parts = StateDictBuffer.from_bytes(latest["handle"]).read().get()
    source.shutdown()
    assert latest["step"] == 5 and list(parts) == ["0", "pickle"]
    assert parts["0"].tolist() == [[0, 1, 2], [3, 4, 5]] and parts["pickle"].numpy().tobytes().hex() == GOLDEN_PICKLE


def test_golden_checkpoint_is_read():
    pickled = torch.tensor([*bytes.fromhex(GOLDEN_PICKLE)], dtype=torch.uint8)
    checkpoint = StateDictBuffer({"0": torch.arange(6.0).view(2, 3), "pickle": pickled})
    notice, healer = StateDictBuffer({"step": 5, "handle": checkpoint.to_bytes()}), RDMATransport()
    got = healer.recv_checkpoint(0, base64.b64encode(notice.to_bytes()).decode(), 5, MINUTE)
    healer.shutdown()
    checkpoint.drop().get()
    notice.drop().get()
    assert got["w"].tolist() == [[0, 3], [1, 4], [2, 5]] and got["w"].requires_grad and got["n"] == 3
