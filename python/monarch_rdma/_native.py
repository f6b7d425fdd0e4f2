"""Loads the native module on first use, and anew in a forked child.

Go's runtime does not survive a fork. A child of a process that had loaded it therefore
loads a second copy of the library, under another name, and leaves the first alone.
"""

from __future__ import annotations

import os
import sys
from _thread import RLock
from contextlib import ExitStack
from typing import TYPE_CHECKING, cast

from . import _variables
from ._errors import checked

if TYPE_CHECKING:
    from ._core_type import Core

_NAME = "monarch_rdma._core"

chosen: dict[str, str] = {}
"""What `configure` has set, which a fresh module is told."""

_lock = RLock()
_module: Core | None = None
_ready = False
_path = ""
_loads = 0  # by this process and its ancestors


def load() -> Core:
    """The module, with the settings applied. Raises ImportError if it cannot be had."""
    global _module, _ready
    if _ready and _module:
        return _module
    with _lock:
        if _module is None:
            try:
                module = _import()
                _module = _module or module  # a finalizer may have got here first
            except (ImportError, OSError) as error:
                raise ImportError(f"monarch_rdma cannot load its native module: {error}", name=_NAME) from error
        if not _ready:
            _module.DescribeBytes(object.__basicsize__, bytes.__basicsize__ - 1)
            apply(_module, chosen, {k: v for k, v in os.environ.items() if k.startswith(("MONARCH_", "CUDA_"))})
            _ready = True
            if _loads == 1:  # a fork does not repeat its parent's warnings
                _variables.warn_of_strays(_module)
        return _module


def load_if_possible() -> Core | None:
    try:
        return load()
    except ImportError:
        return None


def apply(core: Core, settings: dict[str, str], environment: dict[str, str]) -> None:
    import json

    checked(core, core.Configure(json.dumps(settings), json.dumps(environment)))


def _import() -> Core:
    global _loads, _path
    # Whatever the package imports late is imported here, where no fork can find it half done.
    for name in ("atexit", "ctypes", "json", "logging", "numbers", "threading"):
        __import__(name)
    # Go aborts if it cannot open the few descriptors that it starts with.
    with ExitStack() as trial:
        for _ in range(4):
            trial.callback(os.close, os.open("/", os.O_PATH))
    if not _path:
        from importlib import util

        spec = util.find_spec(_NAME)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"No module named {_NAME!r}", name=_NAME)
        _path = spec.origin
    _loads += 1
    if _loads == 1 and _NAME not in sys.modules:
        return _import_file(_path)
    with open(_path, "rb") as original, open(_scratch_file(), "wb") as copy:
        copy.write(original.read())
        copy.flush()
        # The loader knows a library by its path, and a descriptor's number may repeat.
        return _import_file(f"/proc/self/{'./' * _loads}fd/{copy.fileno()}")


def _import_file(path: str) -> Core:
    from importlib import machinery, util

    loader = machinery.ExtensionFileLoader(_NAME, path)
    return cast("Core", util.module_from_spec(machinery.ModuleSpec(_NAME, loader, origin=path)))


def _scratch_file() -> int:
    import ctypes

    # Some builds of Python lack os.memfd_create, and some sandboxes refuse the call.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create and (descriptor := int(create(b"monarch_rdma", 1))) >= 0:  # MFD_CLOEXEC
        return descriptor

    import tempfile

    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    return descriptor


def _forget() -> None:
    global _lock, _module, _ready
    _lock, _module, _ready = RLock(), None, False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_forget)
