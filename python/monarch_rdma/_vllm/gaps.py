"""Refuses an update that leaves a parameter even partly stale. vLLM lets some of those pass, or only logs them."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel

_LISTED = 8


class Gaps:
    def __init__(self, model: Any, config: Any) -> None:
        self._model, self._preserved = model, config.sleep_preserve_parameter_names
        # A layerwise reload unties these, so they have to be found before one starts.
        self._aliases = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters())

    def check_direct(self, loaded: set[str] | None, unwritten: Iterable[str]) -> None:
        """`loaded` is what load_weights has named, and `unwritten` is what the replica has not wholly filled."""
        parameters, partial, gaps = dict(self._model.named_parameters(remove_duplicate=False)), set(unwritten), []
        named = {id(parameters[name]) for name in (parameters if loaded is None else loaded) if name in parameters}
        for prefix, layer in self._model.named_modules():
            for name, parameter in self._needed(prefix, layer).items():
                is_derived = name not in self._model._ckpt_param_names
                if not is_derived and (id(parameter) not in named or (name in partial and not _is_padded(parameter))):
                    gaps.append(name)
        _refuse(gaps)

    def check_layerwise(self) -> None:
        """A layer that has had all of its elements is done. The others still show what they have been given."""
        gaps = []
        for prefix, layer in self._model.named_modules():
            if not (progress := get_layerwise_info(layer)).can_load():
                continue
            needed = self._needed(prefix, layer)
            needed = {name: each for name, each in needed.items() if _last(name) not in SKIP_LOAD_TENSORS}
            if isinstance(layer, VocabParallelEmbedding) or any(map(_is_zeroed, needed.values())):  # so it is padded
                given = {name for name, _ in progress.loaded_weights}
                gaps += [name for name in needed if _last(name) not in given]
            elif progress.load_numel < sum(map(get_tensor_load_numel, needed.values())):
                gaps += needed
        _refuse(gaps)

    def _needed(self, prefix: str, layer: Any) -> dict[str, Any]:
        if isinstance(getattr(layer, "quant_method", None), BaseKVCacheMethod):  # whose scales have defaults
            return {}
        return {
            name: parameter
            for name, parameter in layer.named_parameters(prefix, recurse=False)
            if parameter.numel()
            and name not in self._aliases
            and not any(fnmatchcase(name, pattern) for pattern in self._preserved)
        }


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _is_zeroed(parameter: Any) -> bool:
    return bool(getattr(parameter, "fill_on_reload", False))


def _is_padded(parameter: Any) -> bool:
    return _is_zeroed(parameter) or bool(get_tensor_load_numel(parameter) < parameter.numel())


def _refuse(gaps: list[str]) -> None:
    if gaps:
        more = f", and {len(gaps) - _LISTED} more" if len(gaps) > _LISTED else ""
        raise ValueError(
            f"the trainer's weights do not wholly fill {', '.join(gaps[:_LISTED])}{more}. "
            "Send what is missing, or if no checkpoint has it, pass strict=False"
        )
