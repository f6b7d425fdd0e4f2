"""What every kind of handle has in common."""

from __future__ import annotations

import copyreg
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from . import _native, _runtime
from ._errors import UnsupportedTypeError
from ._future import Future, begin

_Self = TypeVar("_Self", bound="Handle")

_CONNECT_TIMEOUT = 60
_ROUTES = ("memory", "ibverbs", "tcp")  # from the fastest
_CLASS_NAMES = {
    "buffer": "RDMABuffer",
    "signal": "RDMASignal",
    "inbox": "RDMAInbox",
    "tensor": "TensorBuffer",
    "model": "StateDictBuffer",
}


class Handle:
    """A subclass has slots for `_handle`, which is its bytes, and for `_forks`."""

    if not TYPE_CHECKING:
        __slots__ = ()

    _kinds: ClassVar[tuple[str, ...]]  # of the handles that it takes, as the core names them
    _handle: bytes
    _forks: int  # as in _runtime, when this object was made

    def _set(self, handle: bytes) -> None:
        """Takes a handle of its kind. Raises ValueError if that is damaged."""
        self._handle, self._forks = handle, _runtime.forks

    def to_bytes(self) -> bytes:
        """The handle without pickle. Whoever has these bytes has its permission."""
        return self._handle

    @classmethod
    def from_bytes(cls: type[_Self], data: bytes | bytearray | memoryview) -> _Self:
        """The inverse of `to_bytes`, which also reads handles from Go. Safe on any bytes. Connects nothing."""
        handle, made = as_bytes(data), cls.__new__(cls)
        if (kind := _native.load().Kind(handle)) not in cls._kinds:
            raise ValueError(f"these are the bytes of a {_CLASS_NAMES[kind]}, and not of a {cls.__name__}")
        made._set(handle)
        return made

    @property
    def owner(self) -> str:
        """The owning process, as `host:pid:instance`; or several, between commas."""
        return ", ".join(_native.load().Owners(self._handle))

    @property
    def transport(self) -> str:
        """The route from this process: "memory", "ibverbs" or "tcp"; or the slowest of several. Connects if it must."""
        core = _runtime.core or _runtime.start()
        routes: Future[list[str]] = begin(core.Transports, _CONNECT_TIMEOUT, (self._handle,))
        return max(routes.get(), key=_ROUTES.index)

    def drop(self, *, timeout: float = 60) -> Future[None]:
        """Revokes it for every holder. Once this resolves, no transfer touches its memory."""
        return drop(self._handle, timeout)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._forks == _runtime.forks:  # a forked child leaves the drop to its parent
            self.drop().get()


class SpelledHandle(Handle):
    """A handle whose pickle spells it out, for the releases that know no other form.

    Nothing checks that spelling. So the pickle also passes the handle's bytes to `__new__`,
    where those releases ignore them, and they are what is used if they are there.
    """

    if not TYPE_CHECKING:
        __slots__ = ()

    def __new__(cls: type[_Self], *arguments: Any, **_: Any) -> _Self:
        made = object.__new__(cls)
        made._handle = arguments[0] if arguments and type(arguments[0]) is bytes else b""
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self), self._handle), self.__getstate__()  # type: ignore[attr-defined]


def unpack_state(state: Any, fields: int) -> tuple[Any, ...]:
    """A pickle's state, less the format version that comes first."""
    if isinstance(state, tuple) and state and state[0] != 1:
        raise ValueError(f"the handle has format version {state[0]!r}: upgrade monarch_rdma in this process")
    if not isinstance(state, tuple) or len(state) != 1 + fields:
        raise ValueError("the pickle of this handle is damaged")
    return state[1:]


def as_bytes(data: object) -> bytes:
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise UnsupportedTypeError(f"a handle is bytes, not {type(data).__name__}")
    return data if type(data) is bytes else memoryview(data).tobytes()


def drop(handle: bytes, timeout: float = 60) -> Future[None]:
    core = _runtime.core or _runtime.start()
    try:
        return begin(core.Drop, timeout, (handle,), None, _runtime.forget_released)
    finally:
        _runtime.forget_released()  # Go sends no event for what the call itself has released
