"""Shows text that another process chose, such as a key, so that a terminal takes none of it for a command."""

from __future__ import annotations

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_WIDEST = 60  # a longer cell shifts the rest of its own row, and no other


def printable(text: str) -> str:
    """Spells out control characters, line breaks, and those that are invisible or change the direction of text."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(text: str) -> None:
    """Prints to a reader that may stop early, as `head` does."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again at exit


def complain(message: object) -> None:
    """Every line but the first is indented, so that none can pass for another message."""
    lines = (printable(line.removeprefix("  ")) for line in str(message).split("\n"))
    print("monarch-rdma:", "\n  ".join(lines), file=sys.stderr)


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage())


def take_over() -> None:
    """Sends warnings and the package's log through `complain`, and lets any text be printed in any encoding."""
    warnings.showwarning = lambda message, *_, **__: complain(message)
    logging.getLogger("monarch_rdma").addHandler(_Complaints(logging.WARNING))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """None stands as a dash."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in (heading, *rows)]
    widths = [max(len(cell) for cell in column if len(cell) <= _WIDEST) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{count / 1024**power:.1f} {_UNITS[power]}" if power else f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
