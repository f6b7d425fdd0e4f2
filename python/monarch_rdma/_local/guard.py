"""Watches torch storages, which torch frees even while they are referenced.

`resize_`, an `out=` that grows, and `share_memory_()`, which any multiprocessing queue calls,
all move a storage to new memory. A guard makes them raise instead, and leaves no mark once
it has gone. It rests on private parts of torch, and does what this torch allows.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

from .. import _runtime
from .._native import hot, imported
from .backing import Backing, backing_of_export
from .gpu import HOST, open_gpu, ordinal_of

_REFUSAL = (
    "cannot resize this tensor or move it to shared memory while monarch_rdma is using its memory: "
    "drop its RDMABuffer and wait for its transfers first, or use a clone"
)

# Guarding a storage costs about as much as moving 64 KiB. So a transfer guards all of a few
# storages, and of many only the large ones.
_FEW, _LARGE = 64, 64 << 10


class Yielding(Protocol):
    def let_go(self, storage: Any) -> None:
        """Ends its guards on a storage that is about to move, if it may."""


yielding: set[weakref.ref[Yielding]] = set()
"""Who to ask before a move is refused."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(_REFUSAL)


class Watcher(hot.Watcher):
    """Lives in a storage's `__dict__` as its `resize_`, while it has a guard or a backing."""

    __slots__ = ("storage",)
    storage: weakref.ref[Any]  # only with a backing, since it costs 80 bytes

    def __call__(self, size: int) -> Any:
        storage: Any = self.storage() if self.guarded is None else self.guarded
        if self.guarded is not None and size == storage.nbytes():
            return storage
        if not self._is_free():
            _refuse()
        self.backing = None  # even the same address will have new pages
        return type(storage).resize_(storage, size)

    def make_way(self) -> bool:
        """Called from inside torch, which is about to grow the storage. Returns whether it may."""
        if self._is_free():
            self.backing = None
            return True
        _restore_shapes(self.guarded, self.tensors())
        return False

    def _is_free(self) -> bool:
        for reference in tuple(yielding):
            if self.guarded is not None and (holder := reference()):
                holder.let_go(self.guarded)
        return self.guarded is None


def _restore_shapes(storage: Any, guarded: list[tuple[int, int, Any]]) -> None:
    """torch gives a tensor its new shape before it asks for the memory, and leaves it so after a refusal.

    Nothing says which tensor that is, so this looks for those that no longer fit.
    """
    torch, end = imported("torch"), storage.data_ptr() + storage.nbytes()
    with torch._C.DisableTorchFunction(), torch.no_grad():
        for tensor in gc.get_objects():
            if not issubclass(type(tensor), torch.Tensor) or not torch._C._has_storage(tensor):
                continue
            if tensor.layout != torch.strided or tensor.is_nested or tensor.untyped_storage() is not storage:
                continue
            item = tensor.element_size()
            start = storage.data_ptr() + tensor.storage_offset() * item
            last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
            if not tensor.numel() or start + (last + 1) * item <= end:
                continue
            layouts = [((max(end - start, 0) // item,), (1,))]  # the last that applies is the likeliest
            for address, size, layout in guarded:
                if address == start:
                    layouts.append(((size // item,), (1,)))
                if layout and layout[:3] == (start, item, tensor._is_view()):
                    layouts.append(layout[3:])
            tensor.as_strided_(*layouts[-1])


def start_watching(torch: Any) -> None:
    """Has to come before the first guard."""
    hot.use_storages(Watcher, torch.UntypedStorage, _refuse, _REFUSAL.encode())
    hot.use_guard(guard)


def guard(keeper: Any, address: int = 0, size: int = 0, tensor: Any = None) -> object:
    """What to hold so that a location stays valid. An export already does that.

    The other arguments say what shape to give back to a tensor whose resize is refused.
    """
    if type(keeper) is memoryview:
        return keeper
    # torch's allocator of pinned memory has to recognise its own.
    pinned = imported("torch").cuda.is_initialized() and keeper.is_pinned()
    layout = None
    if tensor is not None:
        if tensor.ndim == 1 and tensor._base is not None:  # as from tensor.view(-1)
            tensor = tensor._base
        if tensor.ndim != 1 and not tensor.is_nested:
            layout = tensor.data_ptr(), tensor.element_size(), tensor._is_view(), tuple(tensor.shape), tensor.stride()
    return hot.Guard(keeper, not pinned, address, size, layout)


def worth_guarding(keepers: Sequence[Any]) -> list[int]:
    """The places of those that a transfer guards while it runs."""
    storages = {id(keeper): at for at, keeper in enumerate(keepers) if type(keeper) is not memoryview}
    return [at for at in storages.values() if len(storages) <= _FEW or keepers[at].nbytes() >= _LARGE]


def pages_of(keeper: Any) -> int:
    """`Backing.pages` for a storage that `backing_of` has seen, or zero if it is not remappable."""
    for name in ("resize_", "_monarch_rdma"):
        if type(watcher := keeper.__dict__.get(name)) is Watcher:
            backing = watcher.backing
            return backing.pages() if type(backing) is Backing and backing.remappable else 0
    return 0


def backing_of(keeper: Any) -> int:
    """The id of the present allocation behind a location, or zero."""
    if not _runtime.registers:
        return 0
    if type(keeper) is memoryview:
        return backing_of_export(keeper) if _runtime.has_nic else 0
    if (gpu := ordinal_of(keeper) if _runtime.gpus else HOST) == HOST and not _runtime.has_nic:
        return 0
    attributes = keeper.__dict__
    watcher = attributes.get("resize_") or attributes.setdefault("resize_", Watcher())
    if type(watcher) is not Watcher:  # another library has replaced resize_
        if gpu == HOST:
            return 0
        watcher = attributes.setdefault("_monarch_rdma", Watcher())  # Go has to know of GPU memory in any case
    address, size, backing = keeper.data_ptr(), keeper.nbytes(), watcher.backing
    if backing is None or not backing.describes(address, size):
        if (gpu := ordinal_of(keeper)) != HOST:
            open_gpu(gpu)  # a survey comes here before any tensor has been described
        watcher.storage = weakref.ref(keeper)
        watcher.backing = backing = Backing(address, size, gpu)
    return int(backing.id)
