import concurrent.futures
import gc
import pickle
import time
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest

from monarch_rdma import RDMAAction, RDMABuffer, StateDictBuffer
from support import eventually, pattern, read

pytestmark = pytest.mark.host_only
torch = pytest.importorskip("torch", reason="torch is not installed")
numpy = pytest.importorskip("numpy", reason="numpy is not installed")


def as_bytes(tensor):
    return bytes(tensor.detach().view(torch.uint8).numpy())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "bool", "int64", "complex64"])
def test_any_dtype_moves_between_tensors(owner, dtype):
    source = "import torch; theirs = (torch.arange(1000) % 7).to(getattr(torch, dtype)); RDMABuffer(theirs)"
    buffer, expected = owner(source, dtype=dtype), (torch.arange(1000) % 7).to(getattr(torch, dtype))
    ours = torch.empty_like(expected)
    assert buffer.size() == expected.nbytes
    buffer.read_into(ours).get()
    assert as_bytes(ours) == as_bytes(expected)
    buffer.write_from(ours[500:]).get()
    assert owner("bytes(theirs[:500].view(torch.uint8).numpy())") == as_bytes(expected[500:])


def test_views_and_parameters_are_used_in_place(owner):
    buffer, matrix = owner.expose(16), torch.nn.Parameter(torch.zeros(3, 4))
    RDMAAction().read_remote(matrix[1], buffer).submit().get()
    assert as_bytes(matrix.view(-1)) == bytes(16) + pattern(16) + bytes(16)
    with RDMABuffer(matrix.view(-1)[6:]) as ours:
        owner("ours.write_from(b'abcd').get()", ours=ours)
    assert as_bytes(matrix.view(-1))[24:28] == b"abcd"


def test_numpy_arrays_are_local_memory(owner):
    ours = numpy.zeros(4, [("O", "f4"), ("y", "i4")])
    owner.expose(32).read_into(ours).get()
    assert ours.tobytes() == pattern(32)
    for bad in (
        numpy.zeros((2, 2)),
        numpy.zeros(4)[::2],
        numpy.zeros(2, object),
        numpy.zeros(2, [("a", object)]),
    ):
        with pytest.raises(ValueError, match=r"1-D contiguous|Python objects"):
            RDMABuffer(bad)


def test_storage_outlives_its_tensor_until_the_drop(route):
    tensor = torch.arange(100_000)
    alive, buffer = weakref.ref(tensor.untyped_storage()), RDMABuffer(tensor)
    tensor.data = torch.zeros(1)
    del tensor
    gc.collect()
    assert read(buffer) == as_bytes(torch.arange(100_000))
    buffer.drop().get()
    assert alive() is None


def test_exposing_leaves_no_mark():
    tensor = torch.zeros(4)
    RDMABuffer(tensor).drop().get()
    assert not vars(tensor) and not vars(tensor.untyped_storage())
    assert tensor.resize_(1000).share_memory_().is_shared()


def without_storage(size):
    tensor = torch.zeros(8)[4:]
    tensor.untyped_storage().resize_(size)
    return tensor


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


def fake(device):
    with torch._subclasses.FakeTensorMode():
        return torch.empty(4, device=device)


REFUSED = {
    "2-D": (lambda: torch.zeros(2, 2), "1-D contiguous"),
    "0-D": (lambda: torch.zeros(()), "1-D contiguous"),
    "strided": (lambda: torch.zeros(8)[::2], "1-D contiguous"),
    "expanded": (lambda: torch.zeros(1).expand(4), "1-D contiguous"),
    "empty": (lambda: torch.zeros(0), "size 0"),
    "sparse": (lambda: torch.ones(4).to_sparse(), "sparse"),
    "meta": (lambda: torch.zeros(4, device="meta"), "meta"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.zeros(4), 1, 0, torch.qint8), "quantized"),
    "conjugated": (lambda: torch.zeros(4, dtype=torch.complex64).conj(), "conjugated"),
    "negated": (lambda: torch.zeros(1, dtype=torch.complex64).conj().imag, "negated"),
    "freed": (lambda: without_storage(0), "without storage"),
    "shrunk": (lambda: without_storage(16), "without storage"),
    "wrapper": (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,)), "without storage"),
    "fake": (lambda: fake("cpu"), "without storage"),
    "fake on a GPU": (lambda: fake("cuda"), "without storage"),
    "on another accelerator": (lambda: fake("xpu"), "only NVIDIA's"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", REFUSED)
def test_tensor_whose_bytes_are_not_its_values_is_refused(case):
    for dtype in (torch.float32, torch.complex64):  # after these, the quick check applies
        RDMABuffer(torch.zeros(1, dtype=dtype)).drop().get()
    make, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        RDMABuffer(make())


def test_dataloader_workers_read_inherited_handles(owner):
    buffer = owner.expose(64 * 100)

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            row = torch.empty(100, dtype=torch.uint8)
            buffer[index * 100 : index * 100 + 100].read_into(row).get()
            return row

    batches = []
    for batch in torch.utils.data.DataLoader(Rows(), 8, num_workers=2, multiprocessing_context="fork"):
        batches.append(batch)
        assert read(buffer) == pattern(6400)
    assert as_bytes(torch.cat(batches).view(-1)) == pattern(6400)


MOVES = {
    "Tensor.resize_": lambda t: t.resize_(10**6),
    "out=": lambda t: torch.zeros(10**6, dtype=t.dtype, out=t),
    "storage.resize_": lambda t: t.untyped_storage().resize_(0),
    "share_memory_": lambda t: t.share_memory_(),
    "a queue": lambda t: ForkingPickler.dumps(t),
}


@pytest.mark.filterwarnings("ignore:An output with one or more")
@pytest.mark.parametrize("move", MOVES)
def test_exposed_tensor_cannot_be_moved_until_its_last_buffer_is_dropped(route, move):
    tensor = torch.arange(1000)
    first, second = RDMABuffer(tensor), RDMABuffer(tensor[10:])
    first.drop().get()
    with pytest.raises(RuntimeError, match="monarch_rdma is using"):
        MOVES[move](tensor[:])
    tensor += 1
    assert read(second) == as_bytes(torch.arange(11, 1001))
    second.drop().get()
    MOVES[move](tensor)


def test_tensor_that_is_shared_already_stays_shared(route):
    tensor = torch.arange(10).share_memory_()
    with RDMABuffer(tensor) as buffer:
        pickle.loads(ForkingPickler.dumps(tensor))[0] = 7
        assert read(buffer)[0] == 7


@pytest.mark.parametrize("batched", [False, True])
def test_tensor_cannot_be_moved_while_in_flight(route, spawn, batched):
    peer, tensor = spawn(route), torch.zeros(100, dtype=torch.uint8)
    buffer = peer.expose(100)
    peer.freeze()
    future = RDMAAction().read_remote(tensor, buffer).submit() if batched else buffer.read_into(tensor)
    for move in ("Tensor.resize_", "storage.resize_", "share_memory_"):
        with pytest.raises(RuntimeError):
            MOVES[move](tensor[:])
    peer.resume()
    future.get()
    assert bytes(tensor.share_memory_().tolist()) == pattern(100)


def test_action_follows_a_tensor_that_has_moved_and_refuses_one_that_has_no_memory(owner):
    tensor = torch.zeros(200, dtype=torch.uint8)
    action = RDMAAction().read_remote(tensor[100:], owner.expose(100))
    for move in ("Tensor.resize_", "share_memory_"):
        MOVES[move](tensor).zero_()
        action.submit().get()
        assert bytes(tensor[:200].tolist()) == bytes(100) + pattern(100)

    other = torch.zeros(100, dtype=torch.uint8)
    action.read_remote(other, owner.expose(100, 2))
    other.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="operation 1 has lost its memory"):
        action.submit()
    other.untyped_storage().resize_(100)
    action.submit().get()
    assert bytes(other.tolist()) == pattern(100, 2)


@pytest.mark.parametrize("between", ["a refusal", "a move"])
def test_submits_of_one_action_never_overlap(spawn, between):
    """Each submit waits for a frozen owner, and counts its own start at once."""
    slow, starts = spawn("tcp"), numpy.zeros(1, "i8")
    buffer, tensors = slow.expose(8), [torch.zeros(1) for _ in range(70)]  # so many small storages that none is guarded
    action = RDMAAction().read_remote(bytearray(8), buffer).fetch_add(RDMABuffer(starts), numpy.zeros(1, "i8"), 1)
    for tensor in tensors:
        action.read_remote(tensor, RDMABuffer(bytearray(4)))
    action.submit().get()
    slow.freeze()
    first = action.submit()
    eventually(lambda: starts[0] == 2)
    if between == "a move":
        kept = torch.UntypedStorage(4)
        kept._swap_data_ptr_(tensors[0].untyped_storage())  # its old memory stays, for the first submit
    else:
        replicas = StateDictBuffer.merge(StateDictBuffer({"w": numpy.zeros(4)}, readonly=r) for r in (False, True))
        with pytest.raises(ValueError, match="read-only"):
            action.write_remote(replicas["w"], numpy.ones(4))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        second = pool.submit(lambda: action.submit().get())
        time.sleep(0.3)
        seen = int(starts[0]), first.done()
        slow.resume()
        second.result()
    assert (seen, starts[0]) == ((2, False), 3)
