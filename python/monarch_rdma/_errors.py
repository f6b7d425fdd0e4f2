"""Exceptions and warnings, and the making of them from Go's reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class RDMAError(RuntimeError):
    """The base of this package's exceptions."""

    failures: Sequence[tuple[int, RDMAError]] = ()
    """From a future: the index of each operation that failed, with its own exception."""


class RDMATimeoutError(RDMAError, TimeoutError):
    """The operation's time ran out."""


class RDMACancelledError(RDMAError):
    """The operation's future was cancelled."""


class PeerUnreachableError(RDMAError, ConnectionError):
    """The owner is gone or out of reach."""


class BufferDroppedError(RDMAError):
    """The buffer was dropped, or is not known to its owner."""


class RDMAUnavailableError(RDMAError):
    """There is no transport here, or none in common with the owner."""


class RdmaInitError(RDMAUnavailableError):
    """This process's backend is set up so that it cannot be used. The name is Monarch's."""


class UnsupportedTypeError(RDMAError, ValueError, TypeError):
    """The object is not memory that can be transferred."""


class RDMATcpFallbackWarning(UserWarning):
    """There is no RDMA device in use, so transfers between hosts go by TCP."""


class RDMAReadTransferWarning(UserWarning):
    """A read to or from GPU memory has to be staged through the host."""


class RDMAWriteTransferWarning(UserWarning):
    """A write to or from GPU memory has to be staged through the host."""


class ModelChangedError(RDMAError):
    """A plan was made for keys, shapes or dtypes that the owner no longer has. Users never see this."""


_CLASSES: dict[str, type[RDMAError]] = {
    "timeout": RDMATimeoutError,
    "cancelled": RDMACancelledError,
    "unreachable": PeerUnreachableError,
    "dropped": BufferDroppedError,
    "unavailable": RDMAUnavailableError,
    "no backend": RdmaInitError,
    "changed": ModelChangedError,
}
_MAX_LISTED = 100


def from_report(report: dict[str, Any]) -> Exception:
    """The exception for a refused call or a failed operation."""
    return ValueError(report["message"]) if report["kind"] == "invalid" else _failure(report)


def _failure(report: dict[str, Any]) -> RDMAError:
    error = _CLASSES.get(report["kind"], RDMAError)(report["message"])
    if "failures" in report:
        error.failures = [(part["index"], _failure(part)) for part in report["failures"]]
    return error


def listing(heading: str, problems: Sequence[str]) -> str:
    """A message with a line for each problem, as Go words those of a model."""
    more = [f"and {len(problems) - _MAX_LISTED} more"] if len(problems) > _MAX_LISTED else []
    return "\n  ".join([f"{heading}:", *problems[:_MAX_LISTED], *more])


def refuse(heading: str, problems: Sequence[str]) -> None:
    """Raises ValueError if there are any problems."""
    if problems:
        raise ValueError(listing(heading, problems))
