"""Gets a handle from one job to another, through a file or a store that both have."""

from __future__ import annotations

import errno
import itertools
import os
import stat
import time
from contextlib import suppress
from typing import Any

from . import _native, _runtime
from ._buffer import RDMABuffer
from ._errors import RDMATimeoutError, UnsupportedTypeError
from ._future import Future, begin, seconds
from ._handle import Handle
from ._inbox import RDMAInbox
from ._native import to_base64
from ._signal import RDMASignal
from ._state_dict import StateDictBuffer
from ._tensor import TensorBuffer

_CLASSES: dict[str, type[Handle]] = {
    "buffer": RDMABuffer,
    "signal": RDMASignal,
    "inbox": RDMAInbox,
    "tensor": TensorBuffer,
    "model": StateDictBuffer,
}
_MAGIC = b"MRD"  # what every kind of handle starts with
# A TCPStore hangs up on a value above 8 MiB. So a long handle goes in parts, and its name holds their count.
_PART, _PART_NAME, _IN_PARTS = 4 << 20, "{}/monarch_rdma_part_{}", "parts:"
# In seconds: between looks at the name; for owners to answer; and before those that did not are asked again.
_POLL, _PROBE, _RETRY = 0.05, 10, 0.5


def publish(handle: Handle, name: str | os.PathLike[str], *, store: Any = None) -> None:
    """Puts a handle where `lookup` finds it, in place of any that was there.

    With no store, `name` is a path: the file is replaced atomically, and only its user can read it.
    A store is anything with `set` and `get`, such as torch.distributed's or a Redis client.
    Whoever can read the handle there has its permission.
    """
    if not isinstance(handle, Handle):
        raise UnsupportedTypeError(f"expected a handle, such as a StateDictBuffer, not {type(handle).__name__}")
    _check(name, store)
    _native.load()
    if store is not None:
        _write_store(store, name, handle.to_bytes())
        return
    try:
        _write_file(os.fsdecode(name), handle.to_bytes())
    except OSError as error:  # which would name the scratch file
        raise OSError(error.errno, error.strerror, os.fspath(name)) from None


def lookup(name: str | os.PathLike[str], *, store: Any = None, timeout: float | None = 60) -> Any:
    """Blocks until a handle whose owners answer has been published under that name, and returns it.

    One that is left from an earlier run is waited past. Raises RDMATimeoutError, with what it last found.
    """
    _check(name, store)
    core, limit = _runtime.core or _runtime.start(), float("inf") if timeout is None else seconds(timeout)
    deadline, retry_at, found = time.monotonic() + limit, 0.0, "nothing is there"
    probe: Future[None] | None = None
    probed = b""
    while True:
        try:
            data = _read_file(name) if store is None else _read_store(store, name)
            if data and (data != probed or (probe is None and time.monotonic() >= retry_at)):
                if data != probed:
                    found = "the owners of the handle there have not answered"
                probe, probed = None, data
                probe = begin(core.Probe, _PROBE, (data,))
        except UnsupportedTypeError:
            raise
        except ValueError as error:
            data, found = b"", f"what is there is not a handle: {error}"
            probed = b""
        if probe is None or not data:
            time.sleep(_POLL)
        else:
            with suppress(TimeoutError):
                if (failure := probe.exception(_POLL)) is None:
                    return _CLASSES[core.Kind(data)].from_bytes(data)
                probe, retry_at, found = None, time.monotonic() + _RETRY, f"the handle there is stale: {failure}"
        if time.monotonic() >= deadline:
            raise RDMATimeoutError(f"found no handle at {os.fspath(name)!r} within {timeout} s: {found}")


def read_model(path: str) -> StateDictBuffer:
    """The model that is published at a path now, whether or not its owners answer."""
    _check(path, None)
    core = _native.load()
    if not (data := _read_file(path)):
        why = "the file is empty" if os.path.exists(path) else "there is no such file"
        raise OSError(f"nothing is published at {path!r}: {why}")
    if not data.startswith(_MAGIC):
        raise ValueError(f"{path!r} is not a handle that `publish` wrote")
    try:
        kind = _CLASSES[core.Kind(data)]
    except ValueError as error:
        raise ValueError(f"cannot read the handle at {path!r}: {error}") from None
    if kind is not StateDictBuffer:
        raise ValueError(f"{path!r} is not a model: it has a handle of type {kind.__name__}, not StateDictBuffer")
    return StateDictBuffer.from_bytes(data)


def _check(name: object, store: Any) -> None:
    if store is not None and not (callable(getattr(store, "set", None)) and callable(getattr(store, "get", None))):
        raise UnsupportedTypeError(f"a store has the methods set and get, which {type(store).__name__} has not")
    if not isinstance(name, str if store is not None else (str, os.PathLike)):
        raise UnsupportedTypeError(f"a name is a string, or with no store a path, not {type(name).__name__}")
    if name == "":
        raise ValueError("the name is empty")
    if store is None and "\0" in os.fsdecode(name):
        raise ValueError("the path has a null byte")


def _at_once(result: Any) -> Any:
    """Refuses the result of an asyncio client's call, which has done nothing yet."""
    if hasattr(result, "__await__"):
        getattr(result, "close", int)()  # or Python would warn of it too
        raise UnsupportedTypeError("this store's methods have to be awaited: use a client that blocks")
    return result


def _write_file(path: str, data: bytes) -> None:
    descriptor, scratch = _native.import_late("tempfile").mkstemp(".tmp", ".handle", os.path.dirname(path) or ".")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(scratch, path)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(scratch)
        raise


def _read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(f"{os.fspath(path)!r} is not a regular file")
            start = file.read(len(_MAGIC))
            return start + file.read() if start == _MAGIC else start  # another file could be of any size
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):  # as NFS says of a file that has just been replaced
            raise
        return b""


def _write_store(store: Any, name: Any, data: bytes) -> None:
    """As text, since some clients decode whatever they get. A reader that mixes two handles' parts fails a checksum."""
    text = to_base64(data)
    if len(text) > _PART:
        starts = range(0, len(text), _PART)
        for number, start in enumerate(starts):
            _at_once(store.set(_PART_NAME.format(name, number), text[start : start + _PART]))
        text = f"{_IN_PARTS}{len(starts)}"
    _at_once(store.set(name, text))


def _read_store(store: Any, name: Any) -> bytes:
    if (text := _get(store, name)).startswith(_IN_PARTS):
        parts = (_get(store, _PART_NAME.format(name, n)) for n in range(int(text.removeprefix(_IN_PARTS))))
        text = "".join(itertools.takewhile(bool, parts))
    return bytes(_native.import_late("base64").b64decode(text, validate=True))


def _get(store: Any, name: str) -> str:
    if hasattr(store, "check") and not store.check([name]):  # torch's `get` would wait, for as long as it likes
        return ""
    try:
        value = _at_once(store.get(name)) or ""
    except KeyError:
        return ""
    return value if isinstance(value, str) else str(value, "ascii")
