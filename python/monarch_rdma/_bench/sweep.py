"""Every size from 8 bytes up, against an owner on this host or another."""

from __future__ import annotations

import base64
import binascii
import functools
import sys
import time
import warnings
from collections.abc import Iterator
from statistics import median
from typing import Any

from .. import RDMABuffer, RDMAError, RDMATcpFallbackWarning, stats
from . import arrays
from .results import Result, Run, timed

LARGEST = 1 << 30
_SEED = 7  # of the served bytes


def name_of(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def measure(buffer: RDMABuffer, seconds: float) -> Iterator[Result]:
    """Reads and then writes each size for about that long, and checks each."""
    route, (local,) = buffer.transport, arrays.filled([buffer.size()], 0)
    sizes = [8, *(size for power in range(6, 64, 2) if (size := 1 << power) <= buffer.size())]
    for operation in ("read", "write"):
        for number, size in enumerate(sizes, 1):
            theirs, ours = buffer[:size], local[:size]
            start = functools.partial(theirs.read_into if operation == "read" else theirs.write_from, ours)
            took = _times(start, seconds)
            result = Result(f"{name_of(size)} {operation}", route, "GB/s", size / median(took) / 1e9)
            result.size, result.note = size, f"({median(took) * 1e6:,.1f} us)"
            yield result

            # The owner may be on another host, so a write is checked by reading new bytes back.
            arrays.fill([ours], _SEED if operation == "read" else _SEED + number)
            expected = arrays.checksum([ours])
            if operation == "write":
                start(timeout=600).get()
            arrays.fill([ours], 0)
            theirs.read_into(ours, timeout=600).get()
            arrays.require_same(arrays.checksum([ours]) == expected)


def _times(start: Any, seconds: float) -> list[float]:
    def once() -> None:
        start(timeout=600).get()

    return [timed(once) for _ in range(min(max(int(seconds / timed(once)), 3), 5000))]


def sweep(run: Run, route: str) -> Iterator[Result]:
    yield from measure(run.expose([run.scaled(LARGEST)], _SEED)[1][0], 0.005 if run.quick else 0.2)


def serve(size: int, seconds: float) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RDMATcpFallbackWarning)
        buffer = RDMABuffer(arrays.filled([size], _SEED)[0])
    print("On the other host, run:", file=sys.stderr)
    print(f"monarch-rdma bench --connect {base64.urlsafe_b64encode(buffer.to_bytes()).decode()}", flush=True)
    deadline = time.monotonic() + seconds
    while stats()["buffers"]:  # the other side ends by dropping it
        if time.monotonic() > deadline:
            raise RDMAError(f"no benchmark has finished within {seconds:g} s")
        time.sleep(0.1)
    return 0


def connect(token: str, quick: bool) -> Iterator[Result]:
    try:
        buffer = RDMABuffer.from_bytes(base64.urlsafe_b64decode("".join(token.split())))
    except (binascii.Error, ValueError) as error:
        raise ValueError(f"that is not a whole token from `bench --serve`: {error}") from None
    print(f"reaching {buffer.owner} over {buffer.transport}", file=sys.stderr, flush=True)
    with buffer:
        for result in measure(buffer, 0.005 if quick else 0.2):
            print(result.case, file=sys.stderr, flush=True)
            yield result


def figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install matplotlib") from None
    return Figure(figsize=(10, 4), layout="constrained")


def plot(results: list[Result], path: str) -> None:
    lines: dict[str, list[Result]] = {}
    for result in results:
        if result.size:
            lines.setdefault(f"{result.route} {result.case.split()[-1]}", []).append(result)
    drawing = figure()
    rates, times = drawing.subplots(1, 2)
    for label, points in lines.items():
        sizes = [point.size for point in points]
        rates.semilogx(sizes, [point.value for point in points], ".-", label=label)
        times.loglog(sizes, [point.size / point.value / 1e3 for point in points], ".-")
    ticks = [1 << power for power in range(5, 31, 5) if 1 << power <= max(sizes)]
    for axes, label in ((rates, "GB/s"), (times, "microseconds")):
        axes.set(ylabel=label, xticks=ticks, xticklabels=map(name_of, ticks))
        axes.grid(alpha=0.3)
    rates.legend()
    drawing.savefig(path)
