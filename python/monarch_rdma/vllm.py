"""monarch_rdma as a weight-transfer backend of vLLM, which finds the workers' side by itself.

llm = LLM(model, weight_transfer_config=WeightTransferConfig(backend="monarch_rdma"))

info = RDMATrainerInitInfo(rank=rank)  # on each rank of the trainer
engine = WeightTransferTrainerFactory.trainer_init(info, client=client, source=ModuleSource(model))
engine.send_weights()
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, ClassVar

try:
    import torch.distributed as _dist
    from vllm.distributed.weight_transfer import TrainerWeightTransferEngine, WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.base import TrainerInitInfo

    from ._vllm.source import SourceState
except ImportError as _error:
    raise ImportError(f"monarch_rdma.vllm needs vLLM 0.36, the extra named vllm: {_error}") from _error

from . import RDMAError, StateDictBuffer
from ._vllm import BACKEND
from ._vllm.update import Update, check_options, from_text, to_text

__all__ = ["RDMATrainerInitInfo"]


@dataclasses.dataclass(kw_only=True)
class RDMATrainerInitInfo(TrainerInitInfo):
    """Selects this backend in a trainer, given that process's `rank`.

    `snapshots` is as for a StateDictBuffer: with 2, engines on other hosts share the bytes, and take deltas.
    `timeout` is in seconds, for each of a worker's waits. With `strict`, a worker refuses weights that would
    leave a parameter even partly stale.
    """

    backend: ClassVar[str] = BACKEND
    snapshots: int = 0
    timeout: float = 240  # less than vLLM's HTTP client waits, so that the cause comes back
    strict: bool = True


class _TrainerEngine(TrainerWeightTransferEngine):
    """Between sends it stays inside `updating()`, so no worker, however late, reads weights that are being trained."""

    init_info_cls = RDMATrainerInitInfo

    def __init__(self, info: RDMATrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._info, self._state = info, SourceState(source, info.rank)
        self._weights: StateDictBuffer | None = None
        self._training = ExitStack()
        self._handle, self._version = "", 0

    @classmethod
    def trainer_init(cls, init_info: RDMATrainerInitInfo, *, client: Any, source: Any = None) -> _TrainerEngine:
        if source is None:
            raise ValueError("the monarch_rdma backend needs a source, such as ModuleSource(model)")
        check_options(init_info.timeout, init_info.strict)
        if init_info.is_sender:
            client.init_weight_transfer_engine({})
        return cls(init_info, client, source)

    def send_weights(self) -> None:
        """On every rank, it returns once the workers have the weights, and raises if they have not."""
        weights = self._offer()
        try:
            self._on_sender(self._update_workers)
        finally:
            self._version += 1
            self._training.enter_context(weights.updating(version=self._version, timeout=self._info.timeout))

    def shutdown(self) -> None:
        weights, self._weights = self._weights, None
        if weights is not None:
            self._training.__exit__(RDMAError, RDMAError("the trainer has shut down"), None)  # which makes no version
            weights.drop().get()
        self._state = SourceState(self.source, self.rank)

    def _offer(self) -> StateDictBuffer:
        self._state.refresh()
        try:
            self._training.close()
            if self._weights is None:
                self._weights = StateDictBuffer(
                    self._state, readonly=True, version=self._version, snapshots=self._info.snapshots
                )
                self._handle = to_text(StateDictBuffer.merge(map(from_text, _gather(to_text(self._weights)))))
        except BaseException:
            self.shutdown()  # so that the next send starts afresh
            raise
        return self._weights

    def _on_sender(self, work: Callable[[], None]) -> None:
        """The other ranks wait, since their weights are being read."""
        try:
            if self.is_sender:
                work()
        except BaseException as error:
            _gather(repr(error))
            raise
        if failure := "".join(_gather("")):
            raise RDMAError(f"rank 0 could not update the workers: {failure}")

    def _update_workers(self) -> None:
        update = Update(self._handle, self._version, self._info.timeout, self._info.strict)
        try:
            self.client.start_weight_update()
        except Exception:  # perhaps a trainer has died in the middle of an update
            self._end_update()
            self.client.start_weight_update()
        try:
            self.client.update_weights(dataclasses.asdict(update))
        except Exception:
            self._end_update()
            raise
        self.client.finish_weight_update()

    def _end_update(self) -> None:
        """vLLM has no call that cancels one. Workers that lack the weights end theirs with an error."""
        with suppress(Exception):
            self.client.finish_weight_update()


def _gather(text: str) -> list[str]:
    if not (_dist.is_available() and _dist.is_initialized()):
        return [text]
    texts = [""] * _dist.get_world_size()
    _dist.all_gather_object(texts, text)
    return texts


with suppress(ValueError):  # it is registered already
    WeightTransferTrainerFactory.register_engine(BACKEND, _TrainerEngine)
