"""The function mode. It catches the ways to a tensor's data that do not pass through the dispatcher.

It also takes the commonest views and copies itself, which is several times quicker than the dispatch mode.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .blank import Blank, view_of
from .boxes import TooManyPieces
from .operators import map_tensors, tensors_in
from .recorder import PLAIN, Recorder

_METHODS = {
    "values": "tolist __format__ __float__ __int__ __index__ __complex__",
    "memory": "numpy __array__ __dlpack__ __deepcopy__ __reduce_ex__ apply_ map_ map2_ share_memory_",
    "address": "data_ptr const_data_ptr untyped_storage storage",
    "constructor": "new_tensor new",
    "view": "__getitem__ chunk detach narrow select squeeze t transpose unbind unsqueeze view",
    "copy": "copy_",
}
_BYPASSES: dict[object, Any] = {
    **{getattr(Tensor, name, None): how for how, names in _METHODS.items() for name in names.split()},
    **dict.fromkeys([torch.tensor, torch.as_tensor, torch.asarray], "constructor"),
    Tensor.__cuda_array_interface__.__get__: "memory",
    Tensor.data.__set__: "rebind",  # type: ignore[attr-defined]
    Tensor.data.__get__: "view",  # type: ignore[attr-defined]
}


class Bypasses(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        how = _BYPASSES.get(func)
        if how == "view" and not kwargs and type(args[0]) in PLAIN and all(map(_is_basic, args[1:])):
            if type(args[0]) is Blank:
                return view_of(func, args, {})
            with torch._C._DisableTorchDispatch():
                return func(*args)
        if how == "copy" and len(args) == 2 and type(args[0]) in PLAIN and type(args[1]) is Blank:
            with torch._C._DisableTorchDispatch():
                if self._recorder.load(*args):
                    return args[0]
        if how in (None, "view", "copy"):
            return func(*args, **kwargs) if kwargs else func(*args)
        self._recorder.paused = True
        try:
            return self._handle(how, func, args, kwargs or {})
        except TooManyPieces:
            self._recorder.stop()
        finally:
            self._recorder.paused = False

    def _handle(self, how: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch._C.DisableTorchFunction():
            if how == "rebind":
                if _place(args[0]) != _place(args[1]):
                    self._recorder.rebind(args[0], [args[1]], lambda: func(*args))
                return None
            if how != "constructor":
                args = map_tensors(self._recorder.reveal(tensors_in(args), how), args)
            elif isinstance(data := args[-1] if args else None, (list, tuple)) and (tensors := tensors_in(data)):
                args = (*args[:-1], map_tensors(self._recorder.reveal(tensors, "values"), data))
        self._recorder.paused = how != "constructor"
        return func(*args, **kwargs)


def _is_basic(index: object) -> bool:
    """Whether it holds no tensor, whose value would be read."""
    if type(index) is slice:
        return _is_basic(index.start) and _is_basic(index.stop) and _is_basic(index.step)
    return type(index) is int or index is None or (type(index) is tuple and all(map(_is_basic, index)))


def _place(tensor: object) -> object:
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        return object()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.untyped_storage(), layout
