"""The parts of the standard library that are slow to import.

They are imported once, with the native module. An import at any later time could be found half
done by a fork, and would fail in a finalizer at exit.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ast, atexit, binascii, ctypes, json, logging, numbers, struct, threading  # noqa: E401, I001

__all__ = ["ast", "atexit", "binascii", "ctypes", "json", "logging", "numbers", "struct", "threading"]


def load() -> None:
    globals().update({name: __import__(name) for name in __all__})
