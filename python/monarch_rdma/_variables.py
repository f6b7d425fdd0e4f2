"""Warns of environment variables that only look like settings."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._core_type import Core


def warn_of_strays(core: Core) -> None:
    names = [name for name, value in os.environ.items() if value and name.isascii()]
    for message in core.StrayVariables("\n".join(names)).splitlines():
        warnings.warn(message, stacklevel=1)
