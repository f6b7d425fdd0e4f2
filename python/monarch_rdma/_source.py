"""An owner's side of a StateDictBuffer: the tensors that it serves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ._gpu import current_stream
from ._memory import is_instance
from ._shards import local_part
from ._strided import describe, dtype_name


def identity(tensor: Any) -> object:
    """Equal for tensors that are tied: the same elements of the same memory."""
    part, origin = local_part(tensor)
    if is_instance(part, "numpy", "ndarray"):
        return part.__array_interface__["data"][0], part.shape, part.strides, part.dtype
    try:
        return part.data_ptr(), part.shape, part.stride(), part.dtype, part.device, origin, tensor.shape
    except RuntimeError:  # it has no memory, which is reported where that is needed
        return id(tensor)


class Source:
    def __init__(self, state_dict: Mapping[str, Any], dtype: Any) -> None:
        self.updater: int | None = None
        self._given = {key: (tensor, identity(tensor)) for key, tensor in state_dict.items()}
        self.converted: list[tuple[Any, Any]] = []
        served: dict[object, Any] = {}
        for tensor, place in self._given.values():
            if place not in served:
                served[place] = tensor if dtype is None else self._convert(tensor, dtype)
        self.served = {key: served[place] for key, (_, place) in self._given.items()}
        """By key. Tied tensors are one object."""
        self._gpus = {part.device.index for t in served.values() if getattr(part := local_part(t)[0], "is_cuda", False)}

    @staticmethod
    def problems(state_dict: Mapping[str, Any]) -> list[str]:
        problems = []
        for key, tensor in state_dict.items():
            try:
                describe(local_part(tensor)[0], False)
            except ValueError as error:
                problems.append(f"{key}: {error}")
        return problems

    def _convert(self, tensor: Any, dtype: Any) -> Any:
        if is_instance(tensor, "numpy", "ndarray"):
            if is_instance(dtype, "torch", "dtype") or __import__("numpy").dtype(dtype).kind != "f":
                raise ValueError(f"dtype has to be a floating-point dtype of numpy for arrays, not {dtype!r}")
            copy = tensor.astype(dtype, copy=False) if tensor.dtype.kind == "f" else tensor
        elif is_instance(dtype, "torch", "dtype") and dtype.is_floating_point:
            tensor = tensor.detach()
            copy = tensor.to(dtype) if tensor.is_floating_point() else tensor
        else:
            raise ValueError(f"dtype has to be a floating-point torch.dtype, not {dtype!r}")
        if dtype_name(copy.dtype) != dtype_name(tensor.dtype):
            self.converted.append((local_part(copy)[0], local_part(tensor)[0]))
        return copy

    def refresh(self) -> None:
        """Returns once what is served has all of an update."""
        for copy, tensor in self.converted:
            copy[...] = tensor
        for gpu in self._gpus:
            current_stream(gpu).synchronize()

    def moved(self, state_dict: Mapping[str, Any] | None) -> list[str]:
        """How a state dict differs from what was exposed. Without one, only `.data = ...` can show."""
        if state_dict is None:
            state_dict = {key: tensor for key, (tensor, _) in self._given.items()}
        problems = [f"{key}: was not exposed" for key in state_dict if key not in self._given]
        for key, (_, place) in self._given.items():
            if key not in state_dict or not hasattr(state_dict[key], "shape") or identity(state_dict[key]) != place:
                problems.append(f"{key}: is no longer the tensor that was exposed; make a new StateDictBuffer")
        return problems
