"""monarch_rdma as a tensor transport of Ray Direct Transport.

monarch_rdma.ray.register()  # in the driver, before it defines or starts actors

@ray.remote
class Trainer:
    @ray.method(tensor_transport="monarch_rdma")
    def weights(self): ...
"""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

try:
    import torch
    from ray import experimental as _rdt
except ImportError as _error:
    raise ImportError(f"monarch_rdma.ray needs ray and torch, the extra named ray: {_error}") from _error

from . import RDMAAction, RDMATcpFallbackWarning, TensorBuffer

__all__ = ["register"]

_NAME = "MONARCH_RDMA"
_TIMEOUT = 600  # a dead owner fails at once, so this only has to outlast the largest object
_registered = False


def register() -> None:
    """Lets the actors that this process starts from now on use `tensor_transport="monarch_rdma"`."""
    global _registered
    if not hasattr(_rdt, "register_tensor_transport"):
        raise ImportError("this Ray takes no custom tensor transports: upgrade it")
    if not _registered:
        _rdt.register_tensor_transport(_NAME, ["cpu", "cuda"], _Transport, torch.Tensor)
        _registered = True


def _await_devices(tensors: list[Any]) -> None:
    """Ray calls us outside the user's code, so any stream may have work for these tensors."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)


@dataclasses.dataclass
class _Handles(_rdt.TensorTransportMetadata):
    buffers: list[TensorBuffer] = dataclasses.field(default_factory=list)


class _Transport(_rdt.TensorTransportManager):
    """The source exposes an object's tensors for as long as Ray keeps it, and each receiver reads them."""

    def tensor_transport_backend(self) -> str:
        return _NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        """A read ends by itself when its owner dies, and no sender is waiting. So Ray need kill nobody."""

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(self, src_actor: Any, dst_actor: Any, backend: str | None = None) -> Any:
        return _rdt.CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Handles:
        handles = _Handles([(t.shape, t.dtype) for t in rdt_object], rdt_object[0].device.type if rdt_object else None)
        _await_devices(rdt_object)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RDMATcpFallbackWarning)  # it would point here, in every actor
                for tensor in rdt_object:
                    handles.buffers.append(TensorBuffer(tensor.resolve_conj().resolve_neg(), readonly=True))
        except BaseException:
            self.garbage_collect(obj_id, handles, rdt_object)
            raise
        return handles

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        remotes, action = tensor_transport_metadata.buffers, RDMAAction()
        device = tensor_transport_metadata.tensor_device
        _await_devices(target_buffers or [])
        tensors = target_buffers or [torch.empty(r.shape, dtype=r.dtype, device=device) for r in remotes]
        for tensor, remote in zip(tensors, remotes, strict=True):
            action.read_remote(tensor, remote)
        action.submit(timeout=_TIMEOUT).get()
        return tensors

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Any, communicator_metadata: Any
    ) -> None:
        raise TypeError("the monarch_rdma transport is one-sided, and never sends")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: list[Any]) -> None:
        for dropping in [buffer.drop() for buffer in tensor_transport_meta.buffers]:
            dropping.get()  # after this, Ray tells the user that the tensor may change
