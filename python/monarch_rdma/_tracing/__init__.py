"""Turns an engine's weight loader into a plan of strided copies. It imports torch, so import it late."""

from .records import Load, Source, Write
from .traces import Trace, trace

__all__ = ["Load", "Source", "Trace", "Write", "trace"]
