"""What the kernel says about this host."""

from __future__ import annotations

import ipaddress
import resource
from pathlib import Path
from typing import Any


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # sysfs refuses to read an unused GID's attributes
        return ""


def _numbered(directory: Path) -> list[Path]:
    return sorted(directory.glob("[0-9]*"), key=lambda path: int(path.name))


def ports() -> list[dict[str, Any]]:
    """Every port of every RDMA device, whether or not libibverbs can use it."""
    return [
        {
            "device": device.name,
            "port": int(port.name),
            "state": _text(port / "state").rpartition(" ")[2],
            "link": _text(port / "link_layer"),
            "rate": _text(port / "rate"),
            "gids": _gids(port),
        }
        for device in sorted(Path("/sys/class/infiniband").glob("*"))
        for port in _numbered(device / "ports")
    ]


def _gids(port: Path) -> list[dict[str, Any]]:
    gids = []
    for entry in _numbered(port / "gids"):
        gid = ipaddress.IPv6Address(_text(entry) or 0)
        if int(gid) % 2**64:
            kind, interface = (_text(port / "gid_attrs" / name / entry.name) for name in ("types", "ndevs"))
            shown = str(gid.ipv4_mapped or gid)
            gids.append({"index": int(entry.name), "gid": shown, "type": kind, "interface": interface})
    return gids


def peer_memory(proc: Path = Path("/proc")) -> dict[str, bool]:
    """What lets a NIC reach a GPU without dma-buf."""
    modules = {line.partition(" ")[0] for line in _text(proc / "modules").splitlines()}
    return {
        "nvidia_peermem": bool(modules & {"nvidia_peermem", "nv_peer_mem"}),
        "peer_mapping_override": "PeerMappingOverride=1" in _text(proc / "driver/nvidia/params"),
    }


def locked_memory() -> int | None:
    """How many bytes this process may lock, or None for any number."""
    cap_ipc_lock, status = 14, _text(Path("/proc/self/status"))
    if int((status.partition("CapEff:")[2].split() or ["0"])[0], 16) >> cap_ipc_lock & 1:
        return None
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def huge_pages() -> str | None:
    """When the kernel gives transparent huge pages: always, madvise or never. None if it has none."""
    return _text(Path("/sys/kernel/mm/transparent_hugepage/enabled")).partition("[")[2].partition("]")[0] or None


def yama() -> int | None:
    """kernel.yama.ptrace_scope, or None without Yama."""
    scope = _text(Path("/proc/sys/kernel/yama/ptrace_scope"))
    return int(scope) if scope else None
