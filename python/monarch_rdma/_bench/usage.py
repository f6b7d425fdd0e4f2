"""What this process costs."""

import os
import socket
import struct
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path


def _status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def resident() -> int:
    return _status("VmRSS") * 1024


def peak() -> int:
    """The most memory resident since `reset_peak`, in bytes."""
    return _status("VmHWM") * 1024


def in_huge_pages() -> int:
    return int(Path("/proc/self/smaps_rollup").read_text().partition("AnonHugePages:")[2].split()[0]) * 1024


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def anonymous_peak(action: Callable[[], object]) -> int:
    """The most anonymous memory that an action adds, in bytes.

    The kernel keeps a peak only of all memory. So this takes the larger of that peak less what is
    mapped at the end, and of a sample each millisecond.
    """
    reset_peak()
    before = most = _status("RssAnon")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(action)
        while wait([running], 0.001).not_done:
            most = max(most, _status("RssAnon"))
        running.result()
    return (max(most, _status("VmHWM") - _status("RssFile") - _status("RssShmem")) - before) * 1024


class Sockets:
    """What the kernel has counted on this process's open TCP sockets since this was made."""

    _TCP_INFO = struct.Struct("128xQ20xI")  # tcpi_bytes_received and tcpi_data_segs_out

    def __init__(self) -> None:
        self._before = self._read()

    def bytes_received(self) -> int:
        return self._added(0)

    def segments_sent(self) -> int:
        """Those with data. Each request is at least one."""
        return self._added(1)

    def _added(self, field: int) -> int:
        return sum(now[field] - self._before.get(name, (0, 0))[field] for name, now in self._read().items())

    def _read(self) -> dict[str, tuple[int, ...]]:
        counts = {}
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):  # it has been closed, or is another kind of socket
                if (name := os.readlink(f"/proc/self/fd/{descriptor}")).startswith("socket:"):
                    with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as copy:
                        info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, self._TCP_INFO.size)
                    counts[name] = self._TCP_INFO.unpack(info)
        return counts


def cpu_time() -> float:
    return time.process_time()


def holdings() -> dict[str, float]:
    targets = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    sockets = sum(target.startswith("socket:") for target in targets)
    return {"MiB": resident() / 2**20, "descriptors": len(targets), "sockets": sockets, "threads": _status("Threads")}
