"""What the peers of test_fabrics.py use to steer and watch the stand-in for libibverbs."""

import ctypes
import logging
import os

import monarch_rdma
from support import eventually, pattern, read

PORT_ERROR = 10
lines = []


class _Listener(logging.Handler):
    def emit(self, record):
        lines.append(f"{record.levelname} {record.getMessage()}")


def listen():
    logger = logging.getLogger("monarch_rdma")
    logger.addHandler(_Listener())
    logger.setLevel(logging.INFO)


def hear(*words):
    """Waits for a line of the log that has them all."""
    eventually(lambda: any(all(word in line for word in words) for line in lines))


def library():
    return ctypes.CDLL("libibverbs.so.1")


def count(name):
    return ctypes.c_long.in_dll(library(), f"standin_{name}").value


def quirks(text):
    os.environ["STANDIN_QUIRKS"] = text


def by_tcp():
    return monarch_rdma.stats()["bytes"]["tcp"]


def both_ways(buffer):
    """Reads a buffer of pattern 1, and leaves it so."""
    size = buffer.size()
    assert read(buffer) == pattern(size)
    for seed in (2, 1):
        buffer.write_from(pattern(size, seed)).get()
        assert read(buffer) == pattern(size, seed)


def kept_from_children(address):
    with open("/proc/self/smaps") as smaps:
        for line in smaps:
            first, *rest = line.split()
            if not first.endswith(":"):
                start, end = (int(each, 16) for each in first.split("-"))
            elif first == "VmFlags:" and start <= address < end:
                return "dc" in rest
    raise LookupError(address)
