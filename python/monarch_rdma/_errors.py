"""Exceptions and warnings, and the making of them from Go's reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._core_type import Core


class RDMAError(RuntimeError):
    """The base of this package's exceptions."""

    failures: Sequence[tuple[int, RDMAError]] = ()
    """From a future: the index of each operation that failed, with its own exception."""


class RDMATimeoutError(RDMAError, TimeoutError):
    """The operation's time ran out."""


class PeerUnreachableError(RDMAError, ConnectionError):
    """The owner is gone or out of reach."""


class BufferDroppedError(RDMAError):
    """The buffer was dropped, or is not known to its owner."""


class RDMAUnavailableError(RDMAError):
    """There is no transport here, or none in common with the owner."""


class UnsupportedTypeError(RDMAError, ValueError, TypeError):
    """The object is not memory that can be transferred."""


class RDMATcpFallbackWarning(UserWarning):
    """There is no RDMA device in use, so transfers between hosts go by TCP."""


class RDMAReadTransferWarning(UserWarning):
    """A read to or from GPU memory has to be staged through the host."""


class RDMAWriteTransferWarning(UserWarning):
    """A write to or from GPU memory has to be staged through the host."""


_CLASSES: dict[str, type[RDMAError]] = {
    "timeout": RDMATimeoutError,
    "unreachable": PeerUnreachableError,
    "dropped": BufferDroppedError,
    "unavailable": RDMAUnavailableError,
}


def _from_report(report: dict[str, Any]) -> RDMAError:
    error = _CLASSES.get(report["kind"], RDMAError)(report["message"])
    if "failures" in report:
        error.failures = [(part["index"], _from_report(part)) for part in report["failures"]]
    return error


def failure(core: Core, number: int) -> Exception | None:
    """The exception for a failed ticket or a refused call, unless it has been forgotten."""
    import json

    report = json.loads(core.Failure(number))
    if report is None:
        return None
    return ValueError(report["message"]) if report["kind"] == "invalid" else _from_report(report)


def refusal(core: Core, number: int) -> Exception:
    """The exception for a call that returned a negative number."""
    error = failure(core, number)
    core.Forget(number)
    assert error is not None
    return error


def checked(core: Core, result: int) -> int:
    if result < 0:
        raise refusal(core, result)
    return result


def checked_text(core: Core, result: str) -> str:
    if result[0] == "!":
        raise refusal(core, int(result[1:]))
    return result
