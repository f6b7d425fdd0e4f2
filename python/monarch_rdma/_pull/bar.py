"""The progress bar."""

from typing import Any

REDRAW = 0.1  # seconds


def bar(doing: str, total: int) -> Any:
    """It is drawn on standard error, if that is a terminal."""
    from tqdm import tqdm

    return tqdm(desc=doing, total=total, unit="B", unit_scale=True, unit_divisor=1024, miniters=0, disable=None)
