"""monarch_rdma as the checkpoint transport of torchft, by which a restarted replica heals from a live one.

manager = torchft.Manager(..., checkpoint_transport=monarch_rdma.torchft.RDMATransport())
"""

from __future__ import annotations

import base64
import io
import logging
import pickle
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

try:
    import numpy
    import torch
    from torchft.checkpointing import CheckpointTransport
except ImportError as _error:
    raise ImportError(f"monarch_rdma.torchft needs torchft, the extra named torchft: {_error}") from _error

from . import BufferDroppedError, RDMAError, RDMATimeoutError, StateDictBuffer

__all__ = ["RDMATransport"]

_log = logging.getLogger("monarch_rdma")
_PICKLE = "pickle"  # the key of all that is not a tensor; the tensors' keys are numbers
_DROP_TIMEOUT = 1  # by then no reader is left, but for one that is frozen


class RDMATransport(CheckpointTransport):  # type: ignore[misc]
    """The source exposes its state, read-only, and each healer reads it into new CPU tensors.

    CPU tensors are served in place, and others from a copy in host memory. With `snapshot`, all are
    copied, for a job that changes its state before it has called `disallow_checkpoint`.
    """

    def __init__(self, *, snapshot: bool = False) -> None:
        self._snapshot = snapshot
        self._lock = threading.RLock()  # torchft sends from its quorum's thread, and disallows from the trainer's
        self._checkpoint: StateDictBuffer | None = None
        self._timeout = 0.0  # of that checkpoint's readers
        # torchft asks for our address before there is a checkpoint. So that is of a model which names the latest.
        self._latest: dict[str, Any] = {"step": None, "handle": b""}
        self._notice = StateDictBuffer(self._latest, readonly=True)
        self._metadata = base64.b64encode(self._notice.to_bytes()).decode()

    def metadata(self) -> str:
        """Whoever has this can read our checkpoints."""
        return self._metadata

    def send_checkpoint(self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta) -> None:
        """Offers the state to any number of healers, until `disallow_checkpoint`. Waits for none of them."""
        if (seconds := timeout.total_seconds()) <= 0:
            raise ValueError(f"a timeout has to be above zero, not {timeout}")
        with self._lock:
            self.disallow_checkpoint()
            checkpoint = StateDictBuffer(_take_apart(state_dict, self._snapshot), readonly=True)
            self._checkpoint, self._timeout = checkpoint, seconds
            with self._notice.updating(timeout=seconds):
                self._latest.update(step=step, handle=checkpoint.to_bytes())

    def disallow_checkpoint(self) -> None:
        """Waits for the reads in flight, up to the timeout of the send. No other read of it succeeds."""
        with self._lock:
            if self._checkpoint is None:
                return
            with self._checkpoint.updating(timeout=self._timeout):
                pass  # healers accept only the version before this one
            checkpoint, self._checkpoint = self._checkpoint, None
            try:
                checkpoint.drop(timeout=_DROP_TIMEOUT).get()
            except RDMATimeoutError as error:
                _log.warning("going on without a healer that is stuck in its read, which will fail: %s", error)

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        """Waits until the source offers that step, and returns its state."""
        try:
            notice = StateDictBuffer.from_bytes(base64.b64decode(metadata, validate=True))
        except ValueError as error:
            raise ValueError(f"replica {src_rank} does not use an RDMATransport that we can read: {error}") from None
        deadline = time.monotonic() + timeout.total_seconds()
        found = "it has not answered"
        try:
            while True:
                version, latest = notice.read(timeout=_left(deadline)).get()
                if latest["step"] == step:
                    found = "its tensors were still on their way"
                    with suppress(BufferDroppedError):
                        changes, parts = (
                            StateDictBuffer.from_bytes(latest["handle"]).read(timeout=_left(deadline)).get()
                        )
                        if not changes:
                            return _Unpickler(parts).load()
                    found = "it has withdrawn that step"  # and offers it again if it fails to commit
                elif latest["step"] is None or latest["step"] < step:
                    found = "it has not offered that step"
                else:
                    raise RDMAError(f"cannot get step {step} from replica {src_rank}, which is at {latest['step']}")
                notice.wait(version + 1, timeout=_left(deadline)).get()
        except RDMATimeoutError as error:
            raise RDMATimeoutError(f"timed out getting step {step} from replica {src_rank}: {found}") from error

    def shutdown(self, wait: bool = True) -> None:
        """Ends the offer, and fails the healers that wait for one. Without `wait`, also those that are reading."""
        with self._lock:
            dropping = self._notice.drop()
            if wait:
                self.disallow_checkpoint()
                dropping.get()
            elif self._checkpoint is not None:
                self._checkpoint.drop()
                self._checkpoint = None


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)


def _take_apart(state: Any, snapshot: bool) -> dict[str, torch.Tensor]:
    """torchft takes whatever pickles, such as a DTensor's mesh. So only the tensors are kept out of a pickle."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()  # torchft calls us on a stream of its own
    file = io.BytesIO()
    pickler = _Pickler(file, snapshot)
    pickler.dump(state)
    return pickler.parts | {_PICKLE: torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)}


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """numpy asks for huge pages, and torch does not. That halves the time of a copy into new memory."""
    memory = torch.from_numpy(numpy.empty(tensor.nbytes, numpy.uint8)).untyped_storage()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory).view(tensor.shape).copy_(tensor)


class _Pickler(pickle.Pickler):
    """Collects the plain tensors, also those inside a parameter, a DTensor or any other object."""

    def __init__(self, file: io.BytesIO, snapshot: bool) -> None:
        super().__init__(file, protocol=5)
        self.parts: dict[str, torch.Tensor] = {}
        self._snapshot = snapshot
        self._seen: dict[int, tuple[torch.Tensor, Any]] = {}  # each is held, so that no other takes its id

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is not torch.Tensor or obj.layout != torch.strided or vars(obj):
            return None
        if obj.is_meta or obj.is_quantized or obj.is_nested:
            return None
        if id(obj) not in self._seen:
            # Dimensions travel in memory's order: a fused optimizer needs its state laid out as its parameters.
            key, order = str(len(self.parts)), sorted(range(obj.ndim), key=obj.stride, reverse=True)
            part = obj.detach().resolve_conj().resolve_neg().permute(order)
            self.parts[key] = part if part.is_cpu and not self._snapshot else _host_copy(part)
            self._seen[id(obj)] = obj, (key, [order.index(dim) for dim in range(obj.ndim)], obj.requires_grad)
        return self._seen[id(obj)][1]

    def reducer_override(self, obj: Any) -> Any:
        """A wrapper such as a DTensor has to name the device that its parts arrive on."""
        if isinstance(obj, torch.Tensor) and not (obj.is_cpu or obj.is_meta):
            return torch.Tensor.cpu, (obj.detach().cpu(),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, parts: dict[str, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(parts[_PICKLE].numpy().tobytes()))
        self._parts = parts
        self._made: dict[str, torch.Tensor] = {}

    def persistent_load(self, pid: Any) -> torch.Tensor:
        key, order, requires_grad = pid
        if key not in self._made:
            self._made[key] = self._parts[key].permute(order).detach().requires_grad_(requires_grad)
        return self._made[key]
