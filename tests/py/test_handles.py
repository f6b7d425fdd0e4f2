"""Every kind of handle as bytes and as a pickle, whole and damaged."""

import copy
import pickle
import pickletools

import numpy as np
import pytest

from handles import GRID, KINDS, contents, make
from monarch_rdma import RDMABuffer, RDMAInbox, RDMASignal, StateDictBuffer, TensorBuffer, UnsupportedTypeError

CLASSES = RDMABuffer, RDMAInbox, RDMASignal, TensorBuffer, StateDictBuffer
each_kind = pytest.mark.parametrize("kind", KINDS)
FORMATS = ["slice", "signal", "view", "merged model", "model with values"]
each_format = pytest.mark.parametrize("kind", [*FORMATS, "inbox"])


def flipped(data, bit):
    damaged = bytearray(data)
    damaged[bit // 8] ^= 1 << bit % 8
    return damaged


@each_kind
def test_handle_travels_as_bytes_and_by_every_pickle_protocol(owner, kind):
    handle, expected = make(owner, kind)
    data = owner("handle.to_bytes()")
    copies = [type(handle).from_bytes(form(data)) for form in (bytes, bytearray, memoryview)]
    copies += [pickle.loads(pickle.dumps(handle, protocol)) for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1)]
    for other in (*copies, copy.copy(handle), copy.deepcopy(handle)):
        assert (type(other), other.to_bytes(), contents(other)) == (type(handle), data, expected)


@each_format
def test_bytes_of_another_kind_are_refused_by_name(kind):
    handle = KINDS[kind][0]()
    for other in CLASSES:
        if other is not type(handle) and (kind, other) != ("signal", RDMABuffer):  # a signal is a buffer of 8 bytes
            with pytest.raises(ValueError, match=f"{type(handle).__name__}, and not of a {other.__name__}"):
                other.from_bytes(handle.to_bytes())


@pytest.mark.parametrize("cls", CLASSES)
def test_what_is_not_a_handle_is_refused(cls):
    for data in (b"", b"MRD", bytes(1000), pickle.dumps(RDMASignal())):
        with pytest.raises(ValueError, match="handle"):
            cls.from_bytes(data)
    for data in (None, 5, "MRDH"):
        with pytest.raises(UnsupportedTypeError, match="a handle is bytes"):
            cls.from_bytes(data)


@pytest.mark.host_only
@each_format
def test_bytes_that_are_cut_extended_or_have_any_bit_flipped_are_refused(kind):
    data = (handle := KINDS[kind][0]()).to_bytes()
    cut = [data[:size] for size in range(len(data))]
    for damaged in (*cut, data + b"\0", *(flipped(data, bit) for bit in range(8 * len(data)))):
        with pytest.raises(ValueError, match="handle"):
            type(handle).from_bytes(damaged)


def data_bits(pickled):
    """The bits of a pickle's numbers, strings and bytes. Damage to the rest is pickle's own to report."""
    for op, value, at in pickletools.genops(pickled):
        if op.name in ("BININT1", "BININT2", "BININT"):
            yield from range(8 * (at + 1), 8 * (at + 1 + op.arg.n))
        elif op.name in ("NEWTRUE", "NEWFALSE"):
            yield 8 * at
        elif isinstance(value, bytes | str) and op.name != "GLOBAL":
            start = at + (2 if op.name.startswith("SHORT") else 5)
            yield from range(8 * start, 8 * (start + len(value)))


@pytest.mark.host_only
@pytest.mark.parametrize("kind", FORMATS)  # the data of an inbox's pickle is its bytes, and pickle's own names
def test_pickle_with_any_bit_of_its_data_flipped_is_refused_or_is_the_same_handle(kind):
    pickled, refused = pickle.dumps(handle := KINDS[kind][0](), 3), 0
    for bit in data_bits(pickled):
        try:
            loaded = pickle.loads(flipped(pickled, bit))
        except ValueError:
            refused += 1
        else:
            assert (loaded.to_bytes(), repr(loaded)) == (handle.to_bytes(), repr(handle))
    assert refused >= 8 * len(handle.to_bytes())


@pytest.mark.parametrize("cls", [RDMASignal, TensorBuffer, StateDictBuffer])
@pytest.mark.parametrize("state", [(), [1], (1,), (1, 2, 3), (2,)], ids=str)
def test_pickle_whose_state_makes_no_sense_is_refused(cls, state):
    instance = pickle.GLOBAL + f"monarch_rdma\n{cls.__name__}\n".encode() + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    with pytest.raises(ValueError, match=r"damaged|upgrade"):
        pickle.loads(instance + pickle.dumps(state, 2)[2:-1] + pickle.BUILD + pickle.STOP)


@pytest.mark.parametrize(
    "view", ["[2, 3, ...]", "[2, 3, None]", "[:0]", "[3:1, ::-1]", "[6:, 10:]", "[:0, 3]", "[(None,) * 62]"]
)
def test_views_with_no_dimension_no_element_or_very_many_dimensions(owner, view):
    whole, expected = owner("TensorBuffer(grid)", grid=GRID), GRID.copy()
    remote, part = (eval(f"tensor{view}", {"tensor": tensor}) for tensor in (whole, expected))
    remote = pickle.loads(pickle.dumps(remote))
    assert (remote.shape, remote.nbytes, remote.read().get().tolist()) == (part.shape, part.nbytes, part.tolist())
    remote.write_from(np.negative(part, part)).get()
    assert np.array_equal(owner("grid"), expected)


def test_tensor_of_64_dimensions_moves_and_a_view_of_too_many_is_refused(owner):
    array = np.arange(2**10).reshape((2,) * 10 + (1,) * 54).T
    remote = pickle.loads(pickle.dumps(owner("TensorBuffer(array.copy().T)", array=array.T)))
    assert np.array_equal(remote.read().get(), array)
    with pytest.raises(ValueError, match="a view cannot have shape"):
        remote[(None,) * 961]


@pytest.mark.host_only
def test_torch_tensor_of_1024_dimensions_moves_and_one_of_more_is_refused_by_key(owner):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    remote = owner("import torch; TensorBuffer(torch.arange(6).view((2, 3) + (1,) * 1022))")
    assert remote.read().get().view(-1).tolist() == list(range(6))
    with pytest.raises(ValueError, match="1024"):
        TensorBuffer(deep := torch.zeros((1,) * 1025))
    with pytest.raises(ValueError, match=r"deep: .*1024"):
        StateDictBuffer({"deep": deep})
