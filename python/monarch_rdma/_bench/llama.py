"""A model shaped like Llama, as a trainer holds it and as one rank of an engine does. It needs torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .tensors import Shape, random_tensor

RANKS, _RANK = 4, 1

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_BY_COLUMNS = ("o_proj", "down_proj")


class Llama(NamedTuple):
    """At a width of 2048, its layers are those of Llama 3.2 1B, and at 4096 about those of Llama 3.1 8B."""

    width: int
    layers: int

    def shapes(self) -> dict[str, Shape]:
        width = self.width
        layer: dict[str, Shape] = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (width // 4, width),
            "self_attn.v_proj": (width // 4, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (4 * width, width),
            "mlp.up_proj": (4 * width, width),
            "mlp.down_proj": (width, 4 * width),
        }
        shapes: dict[str, Shape] = {"model.embed_tokens": (8 * width, width)}
        shapes |= {f"model.layers.{n}.{name}": shape for n in range(self.layers) for name, shape in layer.items()}
        shapes |= {"model.norm": (width,), "lm_head": (8 * width, width)}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def weights(self, dtype: str) -> Iterator[tuple[str, Any]]:
        """The trainer's, which are equal in any process."""
        import torch

        for seed, (key, shape) in enumerate(self.shapes().items()):
            yield key, random_tensor(shape, seed).to(getattr(torch, dtype))


class Engine:
    """One rank, in bfloat16, with a loader in the manner of vLLM's."""

    def __init__(self, model: Llama) -> None:
        import torch

        shapes: dict[str, list[int]] = {}
        self._places: dict[str, tuple[str, int | None, int]] = {}  # our key, the dimension that is split, the first row
        for key, whole in model.shapes().items():
            name, shape = key.split(".")[-2], list(whole)
            split = None if len(shape) == 1 else int(name in _BY_COLUMNS)
            if split is not None:
                shape[split] //= RANKS
            ours = key.replace(name, next((fused for fused, parts in _FUSED.items() if name in parts), name))
            first_row = shapes[ours][0] if ours in shapes else 0
            shapes[ours], self._places[key] = [first_row + shape[0], *shape[1:]], (ours, split, first_row)
        self.state = {key: torch.ones(shape, dtype=torch.bfloat16) for key, shape in shapes.items()}
        self.size = sum(tensor.nbytes for tensor in self.state.values())

    def load_weights(self, weights: Iterable[tuple[str, Any]]) -> None:
        for key, weight in weights:
            ours, split, first_row = self._places[key]
            if split is not None:
                length = weight.shape[split] // RANKS
                weight = weight.narrow(split, _RANK * length, length)
            self.state[ours].data.narrow(0, first_row, weight.shape[0]).copy_(weight)


def expected(model: Llama, dtype: str) -> list[Any]:
    """What the loader leaves in an engine when it is run for real."""
    engine = Engine(model)
    engine.load_weights(model.weights(dtype))
    return list(engine.state.values())
