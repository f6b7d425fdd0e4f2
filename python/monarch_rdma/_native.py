"""The two native modules: `hot`, which is only C, and the core, which is Go and loads on first use.

Go's runtime does not survive a fork. A child of a process that had loaded the core therefore
loads a second copy of it, under another name, and leaves the first alone.
"""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from _thread import RLock
from contextlib import ExitStack
from importlib import machinery
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from . import _stdlib
from ._errors import BadSettingError, from_report

if TYPE_CHECKING:
    from ._core_type import Core

__all__ = ["chosen", "from_base64", "hot", "import_late", "imported", "load", "load_if_possible", "to_base64"]

_NAME = "monarch_rdma._core"

chosen: dict[str, str] = {}
"""What `configure` has set, which a fresh core is told."""

_lock = RLock()  # held while anything is imported, and across a fork
_core: Core | None = None
_ready = False
_path = ""
_loads = 0  # by this process and its ancestors
_libraries: dict[str, ModuleType] = {}
_imported_whole: set[str] = set()
_hot_failure = ""

try:
    from . import _hot as hot
except ImportError as _error:  # the package still imports, and its first use says what is wrong
    _hot_failure = str(_error)
    if not TYPE_CHECKING:
        hot = SimpleNamespace(use_futures=lambda *_: None, use_stand_ins=id)
        for _name in ("Action", "Block", "Buffer", "Future", "Watcher"):
            setattr(hot, _name, type(_name, (), {"__slots__": ()}))


def load() -> Core:
    """The core, with the settings applied. Raises ImportError if it cannot be had."""
    global _core, _ready
    if _ready and _core:
        return _core
    with _lock:
        if _core is None:
            try:
                core = _import()
                _core = _core or core  # a finalizer may have got here first
            except (ImportError, OSError) as error:
                raise ImportError(f"monarch_rdma cannot load its native module: {error}", name=_NAME) from error
        if not _ready:
            prefixes = ("MONARCH_", "CUDA_", "NCCL_")
            try:
                _core.Configure(chosen, {k: v for k, v in os.environ.items() if k.startswith(prefixes)})
            except ValueError as error:
                raise BadSettingError(*error.args) from None
            _ready = True
            if _loads == 1:  # a fork does not repeat its parent's warnings
                for message in _core.StrayVariables([name for name, value in os.environ.items() if value]):
                    warnings.warn(message, stacklevel=1)
        return _core


def load_if_possible() -> Core | None:
    try:
        return load()
    except ImportError:
        return None


def configure(core: Core, settings: dict[str, str]) -> None:
    """Changes settings, all or none. Their variables are read again, and win."""
    variables = ("CUDA_VISIBLE_DEVICES", *(f"MONARCH_{name.upper()}" for name in settings))
    core.Configure(settings, {name: os.environ.get(name, "") for name in variables})


def imported(name: str) -> Any:
    """A library that the user has imported, or None. It is remembered, since sys.modules is emptied at exit."""
    if module := sys.modules.get(name):
        _libraries[name] = module
        return module
    return _libraries.get(name)


def import_late(name: str) -> Any:
    """Imports an optional library, such as torch, so that no fork finds it half imported."""
    if name not in _imported_whole and not (sys.is_finalizing() and name in _libraries):
        with _lock:
            _libraries[name] = importlib.import_module(name)
            _imported_whole.add(name)
    return _libraries[name]


def to_base64(data: bytes) -> str:
    """Bytes as they stand in a JSON document."""
    return _stdlib.binascii.b2a_base64(data, newline=False).decode()


def from_base64(text: str | bytes) -> bytes:
    return _stdlib.binascii.a2b_base64(text)


# How `hot.bind` turns documents and errors into Python's terms. Its functions outlast this module at exit.
_binding = SimpleNamespace()


def _import() -> Core:
    global _loads, _path
    if _hot_failure:
        raise ImportError(_hot_failure)
    _stdlib.load()
    decode, _binding.scan = _stdlib.json.loads, _stdlib.json.JSONDecoder().raw_decode
    _binding.encode = _stdlib.json.JSONEncoder(default=to_base64, separators=(",", ":"), check_circular=False).encode
    _binding.explain = lambda report: from_report(decode(str(report)))
    # Go aborts if it cannot open the few descriptors that it starts with.
    with ExitStack() as trial:
        for _ in range(4):
            trial.callback(os.close, os.open("/", os.O_PATH))
    if not _path:
        spec = machinery.PathFinder.find_spec(_NAME, [os.path.dirname(__file__)])
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"No module named {_NAME!r}", name=_NAME)
        _path = spec.origin
    _loads += 1
    if _loads == 1 and _NAME not in sys.modules:
        return _link(_path)
    with open(_path, "rb") as original, open(_scratch_file(), "wb") as copy:
        copy.write(original.read())
        copy.flush()
        # The loader knows a library by its path, and a descriptor's number may repeat.
        return _link(f"/proc/self/{'./' * _loads}fd/{copy.fileno()}")


def _link(path: str) -> Core:
    loader = machinery.ExtensionFileLoader(_NAME, path)
    functions = vars(loader.create_module(machinery.ModuleSpec(_NAME, loader, origin=path)))
    core = ModuleType(_NAME)
    vars(core).update({k.removeprefix("bindings_"): hot.bind(f) for k, f in functions.items() if "bindings_" in k})
    if _core is None:
        hot.link(os.fsencode(path), _binding)
    return cast("Core", core)


def _scratch_file() -> int:
    # Some builds of Python lack os.memfd_create, and some sandboxes refuse the call.
    create = getattr(_stdlib.ctypes.CDLL(None), "memfd_create", None)
    if create and (descriptor := int(create(b"monarch_rdma", 1))) >= 0:  # MFD_CLOEXEC
        return descriptor
    descriptor, path = import_late("tempfile").mkstemp()
    os.unlink(path)
    return int(descriptor)


def _forget() -> None:
    global _core, _ready
    _core, _ready = None, False


if hasattr(os, "register_at_fork"):
    # The lock's own methods, since Ctrl-C could stop a Python function before it got to the lock.
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )
    os.register_at_fork(after_in_child=_forget)
