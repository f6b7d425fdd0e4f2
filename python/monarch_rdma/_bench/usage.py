"""What this process costs."""

import os
import time
from contextlib import suppress
from pathlib import Path


def _status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def resident() -> int:
    return _status("VmRSS") * 1024


def peak() -> int:
    """The most memory resident since `reset_peak`, in bytes."""
    return _status("VmHWM") * 1024


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def cpu_time() -> float:
    return time.process_time()


def holdings() -> dict[str, float]:
    targets = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    sockets = sum(target.startswith("socket:") for target in targets)
    return {"MiB": resident() / 2**20, "descriptors": len(targets), "sockets": sockets, "threads": _status("Threads")}
