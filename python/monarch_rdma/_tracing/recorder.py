"""The dispatch mode that follows blanks through views, casts and copies, and writes down the loads."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NoReturn, TypeAlias

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from .._local.dtypes import dtype_name
from . import origins
from .blank import Blank, blank, view_of
from .boxes import Box, Row, TooManyPieces, merged
from .memory import Memory, overlaps_itself, row_of, storage_id
from .operators import Call, operator, tensors_in
from .origins import Origin
from .records import Event, Load, Stop, Write

Contents: TypeAlias = Origin | Literal["constant"] | int
"""What a storage that was made during the run holds. A number names the step that computed it."""

PLAIN = (Blank, Tensor, torch.nn.Parameter)
_COPY = operator(torch.ops.aten.copy_.default)


class Recorder(TorchDispatchMode):
    """Its subclasses decide what becomes of everything but loads."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = memory
        self.contents: weakref.WeakKeyDictionary[UntypedStorage, Contents] = weakref.WeakKeyDictionary()
        self.events: list[Event] = []
        self.whole: set[str] = set()
        """Keys that were used for something other than loads."""
        self.claimed: set[str] = set()
        """Those of them whose tensors the loader has changed or kept."""
        self.joined: list[tuple[str, str]] = []
        """Keys that were concatenated, so that neither can be real unless both are."""
        self._uncut: dict[int, list[Write]] = {}  # by event: all that a copy wrote, if its loads are pieces of that
        self.paused = False
        """While it is, operators run as they are: they are part of an access that has been handled."""
        self.stopped = False
        self.strayed = False
        """Whether a blank was used where no recorder could see it."""

    def compute(self, call: Call) -> Any:
        """Handles an operator that cannot be part of a load."""
        raise NotImplementedError

    def rebind(self, tensor: Tensor, to: list[Tensor], run: Callable[[], Any]) -> Any:
        """Handles a change of the memory or the layout that a tensor object stands for."""
        raise NotImplementedError

    def reveal(self, tensors: list[Tensor], how: Literal["values", "memory", "address"]) -> Callable[[Tensor], Tensor]:
        """Handles an access that bypasses the dispatcher. It returns what to use in place of each tensor."""
        raise NotImplementedError

    def stop(self) -> NoReturn:
        self.stopped = True
        raise Stop

    def writes_of(self, indexes: Iterable[int]) -> Iterator[Write]:
        """What some events write, in the form that they would have with real tensors."""
        for index in indexes:
            event = self.events[index]
            yield from self._uncut.get(index, [event.to]) if isinstance(event, Load) else event.writes

    def contents_of(self, tensor: Tensor) -> Contents | None:
        """It is None for memory that is older than the run."""
        return self.contents.get(tensor.untyped_storage()) if torch._C._has_storage(tensor) else None

    def set_contents(self, tensor: Tensor, contents: Contents) -> None:
        if torch._C._has_storage(tensor):
            self.contents[tensor.untyped_storage()] = contents

    def made(self, call: Call, result: Any, contents: Contents) -> Any:
        """Notes the new storages among an operator's results."""
        given = set(map(storage_id, tensors_in([call.args, list(call.kwargs.values())])))
        for tensor in tensors_in(result):
            if storage_id(tensor) not in given:
                self.set_contents(tensor, contents)
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # as DTensor has, to work out shapes
            return func(*args, **(kwargs or {}))
        for kind in types:
            if kind not in PLAIN and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                return NotImplemented  # A subclass such as DTensor goes first, and its plain operators come back here.
        op, kwargs = operator(func), kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if op.kind == "view":
                return view_of(func._op, args, kwargs) if type(args[0]) is Blank else func._op(*args, **kwargs)
            try:
                return self._dispatch(Call(op, args, kwargs))
            except TooManyPieces:
                self.stop()

    def _dispatch(self, call: Call) -> Any:
        op, args, kwargs = call
        match op.kind:
            case "copy" if isinstance(args[1], Tensor) and (op.name == "copy_" or not args[1].dim()):
                return self._copy(call)
            case "copies" if len(args[0]) == len(args[1]):
                for pair in zip(args[0], args[1], strict=True):
                    self._copy(Call(_COPY, pair, {}))
                return None
            case "composite":
                with self:
                    return op.func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            case "clone" if (clone := self._clone(args[0], kwargs)) is not None:
                return clone
            case "cat" if (joined := self._join(call)) is not None:
                return self._copy(Call(_COPY, (kwargs["out"], joined), {})) if "out" in kwargs else joined
            case "like":
                if op.name in ("is_pinned", "record_stream") and type(args[0]) is Blank:
                    return False if op.name == "is_pinned" else None
                with torch._C._DisableTorchDispatch():
                    return self.made(call, call.run(), "constant")
            case "fresh":
                if args[0].untyped_storage().resizable():  # Otherwise it is an array's memory, of any age.
                    self.set_contents(args[0], "constant")
                return call.run()
            case "layout":
                if type(args[0]) is Blank and not op.name.startswith(("set_", "resize_")):
                    return view_of(op.func._op, args, kwargs)
                return self.rebind(args[0], tensors_in(args[1:]), call.run)
        return self.compute(call)

    def _origin_of(self, tensor: Tensor) -> Origin | None:
        origin = self.contents_of(tensor)
        return origin if isinstance(origin, Origin) and origin.dtype is tensor.dtype else None

    def load(self, to: Tensor, source: Tensor) -> bool:
        """Records a copy as loads, if it can be. It raises if the shapes do not match."""
        origin = self._origin_of(source)
        if not origin or not _is_strided(to):
            return False
        row = _broadcast(source, to)
        if not to.numel():
            return True
        if self.contents_of(to) is not None or overlaps_itself(to) or not (loads := self._loads(origin, row, to)):
            return False
        self.events += loads
        return True

    def _copy(self, call: Call) -> Any:
        to, source = call.args[:2]
        if self.load(to, source):
            return to
        if _is_strided(to) and _is_strided(source):
            origin, row = self._origin_of(source), _broadcast(source, to)
            if self.contents_of(to) is not None and _is_staging(to) and storage_id(to) != storage_id(source):
                self.set_contents(to, origins.of_copy(to, origin, row) if origin else "constant")
                if origin:
                    return to
        return self.compute(call)

    def _loads(self, origin: Origin, row: Row, to: Tensor) -> list[Load] | None:
        shape, dtype, addresses = tuple(to.shape), to.dtype, row_of(to)
        if not origin.parts and (write := self.memory.find(shape, addresses, dtype)):  # the usual case, kept quick
            via = origins.via((origin.dtype, dtype))
            return [Load(origin.key, row[0], row[1:], dtype_name(via), write)] if via else None
        loads = []
        try:
            for key, dtypes, box in origins.resolve(origin, Box(shape, (addresses, row))):
                via = origins.via((*dtypes, dtype))
                for write, piece in self.memory.cut(merged(box), dtype):
                    if via is None or write is None:
                        return None
                    loads.append(Load(key, piece.rows[1][0], piece.rows[1][1:], dtype_name(via), write))
        except TooManyPieces:
            return None
        self._uncut.update(enumerate([self.memory.parts_of(to)] + [[]] * (len(loads) - 1), len(self.events)))
        return loads

    def _clone(self, source: Tensor, options: dict[str, Any]) -> Tensor | None:
        origin, device = self._origin_of(source), options.get("device") or source.device
        if not origin or device.type not in ("cpu", "cuda") or options.get("layout") not in (None, torch.strided):
            return None
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        strides, order = source.stride(), options.get("memory_format") or torch.preserve_format
        if order != torch.preserve_format or not source.is_contiguous():
            strides = torch.empty_strided(source.shape, strides, device="meta").clone(memory_format=order).stride()
        clone = blank(source.shape, strides, options.get("dtype") or source.dtype, device)
        self.set_contents(clone, origins.of_copy(clone, origin, (int(source.storage_offset()), *source.stride())))
        return clone

    def _join(self, call: Call) -> Tensor | None:
        """Does `cat` or `stack`, but leaves whatever is unusual or wrong to torch itself."""
        tensors, axis = call.args[0], call.args[1] if len(call.args) > 1 else 0
        if not tensors or not all(map(self._origin_of, tensors)):
            return None
        stacks = call.op.name == "stack"
        dims = tensors[0].dim() + stacks
        if not isinstance(axis, int) or not -dims <= axis < dims:
            return None
        axis %= dims
        shapes = [t.shape if stacks else (t.dim(), t.shape[:axis], t.shape[axis + 1 :]) for t in tensors]
        if len({(shape, t.dtype, t.device) for shape, t in zip(shapes, tensors, strict=True)}) > 1:
            return None
        if not stacks:
            result = self._concatenate(tensors, axis)
        elif axis == dims - 1:  # torch's own two ways, which give different strides
            result = self._concatenate([view_of(Tensor.unsqueeze, (tensor, axis), {}) for tensor in tensors], axis)
        else:
            shape = (*tensors[0].shape[:axis], len(tensors), *tensors[0].shape[axis:])
            result = view_of(Tensor.view, (self._concatenate(tensors, axis), shape), {})
        out = call.kwargs.get("out", result)
        return result if (out.shape, out.dtype) == (result.shape, result.dtype) else None

    def _concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        first, parts = tensors[0], [(origin, tensor) for tensor in tensors if (origin := self._origin_of(tensor))]
        shape = (*first.shape[:axis], sum(tensor.shape[axis] for tensor in tensors), *first.shape[axis + 1 :])
        result = blank(shape, _concatenated_strides(shape, tensors), first.dtype, first.device)
        self.set_contents(result, origins.of_concatenation(result, axis, parts))
        self.joined += [(parts[0][0].key, origin.key) for origin, _ in parts[1:]]
        return result


def _concatenated_strides(shape: tuple[int, ...], parts: list[Tensor]) -> tuple[int, ...] | None:
    """None means row-major. torch puts the channels last if every part has them so."""
    order = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape))
    if order is None or not all(map(_has_channels_last, parts)):
        return None
    return torch.empty(shape, device="meta", memory_format=order).stride()


def _has_channels_last(tensor: Tensor) -> bool:
    shape, strides, least = tensor.shape, tensor.stride(), tensor.stride(1)
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if not least or not shape[dim] or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def _broadcast(source: Tensor, to: Tensor) -> Row:
    """Where in the source's storage each element of `to` comes from. It raises what `copy_` would."""
    if source.shape != to.shape:
        with torch._C._DisableTorchDispatch():
            source = torch.broadcast_tensors(to, source)[1]  # type: ignore[no-untyped-call]
        if source.shape != to.shape:
            raise RuntimeError(
                f"output with shape {list(to.shape)} doesn't match the broadcast shape {list(source.shape)}"
            )
    return int(source.storage_offset()), *source.stride()


def _is_strided(tensor: Tensor) -> bool:
    """Whether its elements are simply what its storage holds."""
    return torch._C._has_storage(tensor) and not tensor.is_conj() and not tensor.is_neg()


def _is_staging(tensor: Tensor) -> bool:
    """Whether a tensor that the loader made is all of its storage, which only torch can reach."""
    storage = tensor.untyped_storage()
    whole = type(tensor) is not Blank and tensor.nbytes == storage.nbytes() and not overlaps_itself(tensor)
    return whole and storage.resizable() and not tensor.is_meta
