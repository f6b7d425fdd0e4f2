"""Both ends of the test between two hosts. Each function here is run as a program, with the token in KIT_TOKEN.

The token is the handle of a directory: a byte for the verdict, and JSON with the handles of the server's buffers.
"""

from __future__ import annotations

import base64
import ctypes
import json
import os
import random
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from monarch_rdma import RDMAAction, RDMABuffer, RDMATcpFallbackWarning, configure, stats

from . import devices

if TYPE_CHECKING:
    import torch

_SIZES = (1, 8, 4097, (2 << 20) + 1, (33 << 20) + 3)
_BENCH = [sys.executable, "-m", "monarch_rdma", "bench"]


def _pattern(size: int, seed: int) -> bytes:
    return random.Random(seed).randbytes(size)


def _tensor(data: bytes, device: str) -> torch.Tensor:
    import torch

    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)


def _encode(buffer: RDMABuffer) -> str:
    return base64.urlsafe_b64encode(buffer.to_bytes()).decode()


def _decode(token: str) -> RDMABuffer:
    try:
        return RDMABuffer.from_bytes(base64.urlsafe_b64decode("".join(token.split())))
    except ValueError as error:
        sys.exit(f"that is not a whole token from `run --serve`: {error}")


@contextmanager
def _benchmark_server(*options: str) -> Iterator[str]:
    with subprocess.Popen([*_BENCH, "--serve", *options], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().rpartition(" ")[2].strip()
        finally:
            server.kill()


def serve(*options: str) -> None:
    found = devices.find()
    for device in ["cpu", "cuda"][: 1 + bool(found["gpus"])]:
        source, target = (_tensor(_pattern(_SIZES[-1], 0), device) for _ in range(2))
        buffers = RDMABuffer(source, readonly=True), RDMABuffer(target), RDMABuffer(_tensor(bytes(8), device))
        found[device] = [_encode(buffer) for buffer in buffers]
    with _benchmark_server(*options) as found["benchmark"]:
        directory = bytearray(b"?" + json.dumps(found).encode())
        print("token", _encode(RDMABuffer(directory)), flush=True)
        while directory.startswith(b"?"):
            time.sleep(0.1)
    time.sleep(1)  # so that the write of the verdict is answered
    if not directory.startswith(b"+"):
        sys.exit("the other host's checks did not all pass: see its report")


def _directory() -> dict[str, Any]:
    listing = _decode(os.environ["KIT_TOKEN"])[1:]
    listing.read_into(text := bytearray(listing.size()), timeout=30).get()
    return dict(json.loads(text))


def greet() -> None:
    """Prints what the other host has."""
    directory = _directory()
    print(json.dumps({name: directory[name] for name in ("torch", "gpus", "ibverbs")}))


def exchange(route: str, here: str, there: str) -> None:
    """Moves bytes both ways between a device here and one there, and compares them."""
    source, target, counter = map(_decode, _directory()[there])
    configure(rdma_disable_ibverbs=route != "ibverbs", rdma_allow_tcp_fallback=route != "ibverbs")
    before, served = stats()["bytes"].get(route, 0), _pattern(_SIZES[-1], 0)

    def read(buffer: RDMABuffer) -> bytes:
        local = _tensor(b"\xa5" * buffer.size(), here)
        buffer.read_into(local).get()
        local = local.cpu()
        return ctypes.string_at(local.data_ptr(), local.nbytes)

    for size in _SIZES:
        if read(source[-size:]) != served[-size:]:
            sys.exit(f"WRONG BYTES in a read of {size}")
        target[-size:].write_from(_tensor(fresh := os.urandom(size), here)).get()
        if read(target[-size:]) != fresh:
            sys.exit(f"WRONG BYTES after a write of {size}")
    if stats()["bytes"][route] - before < 3 * sum(_SIZES):
        sys.exit(f"the bytes did not all go by {route}: {stats()}")
    first = read(counter)
    RDMAAction().fetch_add(counter, old := bytearray(8), 1).submit().get()
    if old != first or int.from_bytes(read(counter), "little") != int.from_bytes(first, "little") + 1:
        sys.exit("WRONG BYTES after an atomic addition")


def benchmark(*options: str) -> None:
    token = _directory()["benchmark"]
    sys.exit(subprocess.call([*_BENCH, "--connect", token, *options]))


def benchmark_alone(*options: str) -> None:
    """Both ends on this host, which measures a card where perftest is missing."""
    with _benchmark_server(*options) as token:
        sys.exit(subprocess.call([*_BENCH, "--connect", token, *options]))


def finish(verdict: str) -> None:
    _decode(os.environ["KIT_TOKEN"]).write_from(verdict.encode(), timeout=10).get()


if __name__ == "__main__":
    warnings.simplefilter("ignore", RDMATcpFallbackWarning)
    if sys.argv[1] != "serve":
        configure(rdma_disable_ibverbs=True)  # so that a broken card cannot hide the directory
    globals()[sys.argv[1]](*sys.argv[2:])
