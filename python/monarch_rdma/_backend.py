"""What this process can use."""

import warnings
from typing import Any

from . import _native, _runtime
from ._local.gpu import uses_expandable_segments


def get_rdma_backend() -> str:
    """The transport between hosts: "ibverbs", "tcp", or "none" if the TCP fallback is off too."""
    core = _native.load_if_possible()
    return _runtime.note_backend(core) if core else "none"


def is_ibverbs_available() -> bool:
    """Whether this host has a usable RDMA device. Buffers work without one."""
    core = _native.load_if_possible()
    if core is None:
        return False
    available = core.IbverbsAvailable()
    _runtime.note_backend(core)
    return bool(available)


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
        return bool(_native.import_late("torch").cuda.is_available())
    except ImportError:
        return False


def stats() -> dict[str, Any]:
    """`buffers`, how many are live here; and as a holder, `operations`, `bytes` and `errors`, each by transport."""
    return _native.load().Stats()
