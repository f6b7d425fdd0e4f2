import gc
import weakref

import pytest

from monarch_rdma import RDMAAction, RDMABuffer
from support import pattern, read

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
    "gpu": (lambda: fake("cuda"), "GPU"),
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
