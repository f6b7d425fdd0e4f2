"""The two ways to bring a version into a model. Each starts vLLM's reload, and leaves it ready to finish."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.model_loader.reload import start_reload
from vllm.model_executor.model_loader.reload.direct import loadable_tensors, mark_loaded, reloads_directly
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from .. import RDMAError, Replica, StateDictBuffer
from .gaps import Gaps
from .update import Update


class Reload(ABC):
    def __init__(self, weights: StateDictBuffer, model: Any, gaps: Gaps) -> None:
        self._weights, self._model, self._gaps = weights, model, gaps
        self._state: dict[str, Any] = {}
        self._replica: Replica | None = None
        self._loaded: set[str] | None = None  # the parameters that load_weights has named, if it names any

    @property
    def version(self) -> int | None:
        return None if self._replica is None else self._replica.version

    @abstractmethod
    def load(self, update: Update) -> None: ...

    def close(self) -> None:
        if self._replica is not None:
            self._replica.close()

    def _load_weights(self, weights: Iterable[tuple[str, Any]]) -> None:
        if (names := self._model.load_weights(weights)) is not None:
            self._loaded = {*(self._loaded or ()), *names}


class Traced(Reload):
    """For a direct reload, which puts the parameters back in their checkpoint's layout: only our bytes move."""

    def load(self, update: Update) -> None:
        _check_version(self._weights.wait(update.version, timeout=update.timeout).get(), update)
        start_reload(self._model)
        self._state.clear()
        # vLLM marks those that a checkpoint may fill. It derives the others.
        self._state.update(pair for pair in loadable_tensors(self._model) if hasattr(pair[1], "_ckpt"))
        if self._replica is None:
            # Not strict, since some tensors are padded, and some are in no checkpoint. Gaps knows which.
            self._replica = Replica(self._weights, self._state, loader=self._load_weights, strict=False)
        _check_version(self._replica.pull(update.version, timeout=update.timeout).get(), update)
        if update.strict:
            self._gaps.check_direct(self._loaded, self._replica.unwritten)
        for name in self._state if self._loaded is None else self._loaded:
            mark_loaded(self._model, name)  # vLLM counts what load_weights names, and a pull does not call that


class Staged(Reload):
    """For any other, such as a layerwise one, whose parameters hold no data: the loader is given a copy on the host."""

    def load(self, update: Update) -> None:
        _check_version(self._pull(update), update)
        start_reload(self._model)
        for layer in self._model.modules():  # which would otherwise go on with what a failed update gave it
            progress = get_layerwise_info(layer)
            progress.loaded_weights.clear()
            progress.load_numel = 0
        self._loaded = None
        with torch.no_grad():
            self._load_weights((key, tensor.detach()) for key, tensor in self._state.items())
        if update.strict and reloads_directly(self._model):
            self._gaps.check_direct(self._loaded, [])
        elif update.strict:
            self._gaps.check_layerwise()

    def _pull(self, update: Update) -> int:
        if self._replica is not None:
            return self._replica.pull(update.version, timeout=update.timeout).get()
        self._weights.wait(update.version, timeout=update.timeout).get()
        version, state = self._weights.read(timeout=update.timeout).get()
        if not isinstance(state, dict) or not all(isinstance(each, torch.Tensor) for each in state.values()):
            raise ValueError("the trainer's weights have to be torch's tensors, by their names in a checkpoint")
        self._state, self._replica = state, Replica(self._weights, state)
        return version


def _check_version(found: int, update: Update) -> None:
    """A later one will not do, since the other workers may have taken the one that was asked for."""
    if found != update.version:
        raise RDMAError(f"the update is for version {update.version}, but the trainer has gone on to {found}")
