"""The C module, built from bindings/native. Whatever it cannot do at once, it leaves to a method of the subclass."""

from collections.abc import Callable, Iterator
from typing import Any

from . import _future

def link(path: bytes, binding: object, /) -> None:
    """Finds Go's functions in a core that is loaded. `binding` has `encode`, `scan` and `explain`."""

def bind(function: Callable[..., Any], /) -> Callable[..., Any]:
    """Gives one of gopy's functions the convention that bindings/doc.go describes."""

def wait_for_ticket(ticket: int, seconds: float, /) -> int:
    """Returns its state. The GIL is released unless `seconds` is zero."""

def poll_briefly(ticket: int, /) -> int:
    """Returns its state after polling for up to 150 µs, with the GIL held."""

def wait_for_events() -> None: ...
def forget_released(exposed: dict[int, object], /) -> None: ...
def use_torch(tensor: type, parameter: type, storage: type, dlpack_exchange: object, heap_start: int, /) -> None: ...
def use_numpy(ndarray: type, /) -> None: ...
def use_stand_ins(function: Callable[[Any], tuple[Any, ...] | None], /) -> None:
    """Gives `survey` a function that takes apart a value of any other type, or returns None."""

def use_storages(watcher: type, storage: type, refuse: object, refusal: bytes, /) -> bool: ...
def use_futures(future: type, tickets: Iterator[int], pending: dict[int, Any], /) -> None: ...
def use_guard(guard: Callable[[Any, int, int], object], /) -> None: ...
def note_listening() -> None:
    """Says that a thread drains Go's events, so operations may be left pending."""

def name_allocations(wanted: bool, /) -> None:
    """Says whether operations need their backings, which only Python knows."""

def locate_flat(data: object, /) -> tuple[int, int, Any, int] | None:
    """The location of a 1-D contiguous tensor on the CPU that passes every check."""

def locate_strided(data: object, /) -> tuple[int, int, Any, int] | None:
    """The same for one of any shape, from its first element to its last."""

def address_of(view: memoryview, /) -> int: ...
def survey(state: object, tensors: list[Any] = ..., keepers: list[Any] = ..., /) -> bytes | None:
    """Bytes that are equal only if nothing in a state has changed or moved, or None if it has something unknown.

    The lists get its torch tensors, and the keepers of those and of its arrays.
    """

class Future:
    _ticket: int  # zero once it has ended
    _size: int  # in bytes, as far as the call that started it knew
    _memory: object  # what the operation uses
    _then: Callable[[Any], Any] | None  # see `_future.begin`
    @property
    def _value(self) -> Any: ...
    @property
    def _error(self) -> Exception | None: ...
    def _end(self, value: object, error: Exception | None, /) -> None:
        """Does nothing after the first time."""

class Buffer:
    _handle: bytes
    def read_into(self, dst: Any, *, timeout: float = 60) -> _future.Future[None]:
        """Starts copying the buffer into the first `size()` bytes of `dst`."""

    def write_from(self, src: Any, *, timeout: float = 60) -> _future.Future[None]:
        """Starts copying `src` to the start of the buffer."""

class Action:
    @property
    def _id(self) -> int:
        """That of Go's action, or zero if a fork has left that behind."""

    @property
    def _count(self) -> int: ...
    def _add(
        self, how: object, handle: bytes, written: object, location: object, add: object, arguments: object, /
    ) -> None:
        """Calls `add(*arguments)` and records the operation, as one step."""

    def _operations(self) -> list[tuple[Any, bytes, Any, int, int, Any, int]]:
        """For each, what `_add` was given, with the location spread out."""

    def _swap(self, other: Action, /) -> None: ...

class Guard:
    def __init__(self, storage: object, may_swap: bool, address: int, size: int, layout: object, /) -> None: ...

class Watcher:
    backing: Any
    @property
    def guarded(self) -> Any:
        """The storage, while it has a guard."""

    def tensors(self) -> list[tuple[int, int, Any]]:
        """The address, size and layout that each guard was given."""

class Block:
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
