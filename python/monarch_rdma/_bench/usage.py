"""What this process costs."""

import time
from pathlib import Path


def peak() -> int:
    """The most memory resident since `reset_peak`, in bytes."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def cpu_time() -> float:
    return time.process_time()
