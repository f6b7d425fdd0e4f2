"""CUDA tensors, made and checked with whole copies alone, since the stand-ins run no kernel."""

import contextlib
import ctypes
import logging
import os
import struct
import warnings

import torch

from support import MIB, pattern

LAST = f"cuda:{torch.cuda.device_count() - 1}"


def on(device, size, seed=1):
    return torch.frombuffer(pattern(size, seed), dtype=torch.uint8).to(device, copy=True)


def expandable(device, size, seed=1):
    """As `on`, but in an expandable segment whatever the allocator's settings are."""
    was = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):  # which has no segments yet
            return on(device, size, seed)
    finally:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{was}")


def contents(tensor):
    dense = tensor.cpu().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)  # the test kit has no numpy


def moved(device, base, view):
    """A copy of a tensor on a device, and the same view of that."""
    base = base.to(device, copy=True)
    return base, base.as_strided(view.shape, view.stride(), view.storage_offset())


def driver():
    return ctypes.CDLL("libcuda.so.1")


def tensor_at(address, size):
    """Bytes of the first GPU that torch has not allocated."""
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cuda:0"), size)
    return torch.empty(0, dtype=torch.uint8, device="cuda:0").set_(storage)


def call(function, *arguments):
    """Calls the driver in the first GPU's context."""
    torch.cuda.default_stream(0).synchronize()  # which makes that current
    wide = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
    assert (result := getattr(driver(), function)(*wide)) == 0, f"{function} gave {result}"


class Sleeper:
    """A tensor whose pages can be taken away and replaced, as in vLLM's sleep mode and torch_memory_saver."""

    def __init__(self, size, seed=1):
        self._size, self._address = -(-size // (2 * MIB)) * 2 * MIB, ctypes.c_uint64()
        call("cuMemAddressReserve", ctypes.byref(self._address), self._size, 0, 0, 0)
        self._map()
        self.tensor = tensor_at(self._address.value, size).copy_(on("cpu", size, seed))

    def _map(self):
        # Pinned, on GPU 0, open to descriptors and to NICs; and then readable and writable there.
        properties, access = (
            struct.pack("4iP2B6x", 1, 1, 1, 0, 0, 0, _nics_reach_mappings()),
            struct.pack("3i", 1, 0, 3),
        )
        handle = ctypes.c_uint64()
        call("cuMemCreate", ctypes.byref(handle), self._size, properties, 0)
        call("cuMemMap", self._address, self._size, 0, handle, 0)
        call("cuMemRelease", handle)
        call("cuMemSetAccess", self._address, self._size, access, 1)

    def sleep(self):
        call("cuMemUnmap", self._address, self._size)

    def wake(self, seed):
        """torch hears nothing of the new contents."""
        self._map()
        self.tensor.data.copy_(on("cpu", len(self.tensor), seed))


def _nics_reach_mappings():
    value = ctypes.c_int()
    call("cuDeviceGetAttribute", ctypes.byref(value), 110, 0)  # GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    return value.value


@contextlib.contextmanager
def capturing():
    """Captures a graph on a new current stream, and fails unless that ends intact."""
    with torch.cuda.stream(stream := torch.cuda.Stream(0)):
        call("cuStreamBeginCapture_v2", stream.cuda_stream, 2)  # relaxed
        graph = ctypes.c_void_p()
        try:
            yield
        finally:
            result = driver().cuStreamEndCapture(ctypes.c_void_p(stream.cuda_stream), ctypes.byref(graph))
        assert result == 0, "the capture was spoilt"
        call("cuGraphDestroy", graph)


def stall(seconds):
    """Queues work that takes about so long on the current stream."""
    if os.environ.get("RDMA_TEST_STANDINS"):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert driver().standin_stall(stream, ctypes.c_double(seconds)) == 0
    else:
        torch.cuda._sleep(int(seconds * 2e9))


def fill_slowly(tensor, seed, seconds=0.2):
    """Queues a copy of a pattern behind other work."""
    source = on("cpu", tensor.nbytes, seed).pin_memory()
    stall(seconds)
    tensor.copy_(source, non_blocking=True)


class Heard(logging.Handler):
    """This process's log lines and warnings from now on."""

    def __init__(self):
        super().__init__()
        self.lines, self.warnings = [], []
        logging.getLogger("monarch_rdma").addHandler(self)
        logging.getLogger("monarch_rdma").setLevel(logging.INFO)
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, category, *_: self.warnings.append(f"{category.__name__}: {message}")

    def emit(self, record):
        self.lines.append(record.getMessage())

    def has(self, *words):
        return any(all(word in line for word in words) for line in self.lines + self.warnings)


def quietly():
    warnings.filterwarnings("ignore", ".*(staged through|expandable segments)")
