"""Tells the kinds of tensor apart, without importing a library that the user has not."""

from __future__ import annotations

from .._native import imported


def is_instance(data: object, module: str, name: str) -> bool:
    return isinstance(data, getattr(imported(module), name, ()))


def is_torch(data: object) -> bool:
    return is_instance(data, "torch", "Tensor")


def is_numpy(data: object) -> bool:
    return is_instance(data, "numpy", "ndarray")


def is_dtensor(data: object) -> bool:
    return is_instance(data, "torch.distributed.tensor", "DTensor")


def is_collective(data: object) -> bool:
    """Whether it is the result of a collective that may not have ended."""
    return is_instance(data, "torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def is_exporter(data: object) -> bool:
    """Whether it is another library's array, which DLPack can describe."""
    return hasattr(type(data), "__dlpack__") and not is_torch(data) and not is_numpy(data)


def is_wrapper(data: object) -> bool:
    """Whether it is a tensor subclass that is made of other tensors, as torchao's are."""
    return hasattr(type(data), "__tensor_flatten__") and not is_dtensor(data) and not is_collective(data)
