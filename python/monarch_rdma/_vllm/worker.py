"""The engine that vLLM makes in each worker."""

from __future__ import annotations

from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo
from vllm.model_executor.model_loader.reload import check_plannable, finish_reload

from .gaps import Gaps
from .reloads import Reload, Staged, Traced
from .update import Update


class RDMAWeightTransferEngine(WeightTransferEngine):
    init_info_cls = WeightTransferInitInfo
    update_info_cls = Update
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._gaps = Gaps(self.model, self.model_config)
        self._reload: Reload | None = None
        self._handle = ""
        self._received = False

    def init_transfer_engine(self, init_info: Any) -> None:
        """Each update names its own weights, so there is nothing to set up."""

    def start_weight_update(self) -> None:
        """The reload starts only once the weights are there, so a trainer that has died spoils nothing."""
        self._received = False

    def receive_weights(self, update_info: Update) -> None:
        self._received = False
        try:
            self._reload_for(update_info).load(update_info)
        except BaseException:
            self.shutdown()
            raise
        self._received = True

    def finish_weight_update(self) -> None:
        if not self._received:
            raise RuntimeError("cannot finish a weight update that has received no weights")
        self._received = False
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        if (reload := self._reload) is not None:
            self._reload = None
            reload.close()

    def _reload_for(self, update: Update) -> Reload:
        # A replica would not read again a version that it has had, but vLLM has repacked or discarded that unseen.
        if self._reload is None or update.handle != self._handle or update.version == self._reload.version:
            self.shutdown()
            kind = Traced if _can_trace(self.model) else Staged
            self._reload, self._handle = kind(update.weights(), self.model, self._gaps), update.handle
        return self._reload


def _can_trace(model: Any) -> bool:
    """Whether its loader writes straight to its parameters, and to the same places each time."""
    try:
        check_plannable(model)
    except RuntimeError:
        return False
    return True
