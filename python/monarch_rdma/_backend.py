"""What this process can use."""

import warnings
from typing import Any

from . import _native
from ._errors import checked, checked_text
from ._gpu import uses_expandable_segments


def get_rdma_backend() -> str:
    """The transport between hosts: "ibverbs", "tcp", or "none" if the TCP fallback is off too."""
    core = _native.load_if_possible()
    return checked_text(core, core.Backend()) if core else "none"


def is_ibverbs_available() -> bool:
    """Whether this host has a usable RDMA device. Buffers work without one."""
    core = _native.load_if_possible()
    return bool(core and checked(core, core.IbverbsAvailable()))


def is_rdma_available() -> bool:
    """The old name of `is_ibverbs_available`."""
    warnings.warn(
        "is_rdma_available() is deprecated: use is_ibverbs_available() or get_rdma_backend()",
        DeprecationWarning,
        stacklevel=2,
    )
    return is_ibverbs_available()


def pt_cuda_allocator_compatibility() -> bool:
    """Whether CUDA is there and torch's allocator uses expandable segments."""
    if not uses_expandable_segments():
        return False
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()


def stats() -> dict[str, Any]:
    """`buffers`, how many are live here; and as a holder, `operations`, `bytes` and `errors`, each by transport."""
    import json

    core = _native.load()
    counts: dict[str, Any] = json.loads(checked_text(core, core.Stats()))
    return counts
