"""Read and write another process's tensors, at the hardware's limit and with no server.

In the owner::

    buffer = RDMABuffer(tensor)     # pickle it, and send it any way you like

In any process that has the handle::

    buffer.read_into(other).get()   # or: await buffer.read_into(other)
"""

from ._action import RDMAAction
from ._backend import (
    get_rdma_backend,
    is_ibverbs_available,
    is_rdma_available,
    pt_cuda_allocator_compatibility,
    stats,
)
from ._buffer import RDMABuffer
from ._errors import (
    BufferDroppedError,
    PeerUnreachableError,
    RDMACancelledError,
    RDMAError,
    RdmaInitError,
    RDMAReadTransferWarning,
    RDMATcpFallbackWarning,
    RDMATimeoutError,
    RDMAUnavailableError,
    RDMAWriteTransferWarning,
    UnsupportedTypeError,
)
from ._future import Future
from ._in_flight import in_flight
from ._inbox import RDMAInbox
from ._local.sharded import TensorShard
from ._publish import lookup, publish
from ._replica import Replica
from ._settings import configure, configured
from ._shared import shared_bytes, shared_empty
from ._signal import RDMASignal
from ._state_dict import StateDictBuffer
from ._tensor import TensorBuffer

__version__ = "0.1.0"

__all__ = [
    "BufferDroppedError",
    "Future",
    "PeerUnreachableError",
    "RDMAAction",
    "RDMABuffer",
    "RDMACancelledError",
    "RDMAError",
    "RDMAInbox",
    "RDMAReadTransferWarning",
    "RDMASignal",
    "RDMATcpFallbackWarning",
    "RDMATimeoutError",
    "RDMAUnavailableError",
    "RDMAWriteTransferWarning",
    "RdmaInitError",
    "Replica",
    "StateDictBuffer",
    "TensorBuffer",
    "TensorShard",
    "UnsupportedTypeError",
    "configure",
    "configured",
    "get_rdma_backend",
    "in_flight",
    "is_ibverbs_available",
    "is_rdma_available",
    "lookup",
    "pt_cuda_allocator_compatibility",
    "publish",
    "shared_bytes",
    "shared_empty",
    "stats",
]

# Pickles name a class by its module, and have to outlast any move of a private one.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
