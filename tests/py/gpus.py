"""CUDA tensors, made and checked with whole copies alone, since the stand-ins run no kernel."""

import ctypes
import logging
import os
import warnings

import torch

from support import pattern

LAST = f"cuda:{torch.cuda.device_count() - 1}"


def on(device, size, seed=1):
    return torch.frombuffer(pattern(size, seed), dtype=torch.uint8).to(device, copy=True)


def contents(tensor):
    dense = tensor.cpu().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)  # the test kit has no numpy


def moved(device, base, view):
    """A copy of a tensor on a device, and the same view of that."""
    base = base.to(device, copy=True)
    return base, base.as_strided(view.shape, view.stride(), view.storage_offset())


def driver():
    return ctypes.CDLL("libcuda.so.1")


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
