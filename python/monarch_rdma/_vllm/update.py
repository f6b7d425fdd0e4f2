"""The one message from a trainer to the workers."""

from __future__ import annotations

import base64
import math
from dataclasses import dataclass, field

from .. import StateDictBuffer


@dataclass
class Update:
    """It is complete in itself, so either side may restart between two. It may come from anyone, as JSON."""

    handle: str = field(repr=False)
    version: int
    timeout: float = 60
    strict: bool = True

    def __post_init__(self) -> None:
        if type(self.handle) is not str:
            raise ValueError("handle is the bytes of a StateDictBuffer, in base64")
        if type(self.version) is not int or not 0 <= self.version < 2**62:
            raise ValueError("version is an integer from 0 up to 2**62")
        check_options(self.timeout, self.strict)

    def weights(self) -> StateDictBuffer:
        try:
            return from_text(self.handle)
        except ValueError as error:
            raise ValueError(f"handle is not the bytes of a StateDictBuffer, in base64: {error}") from None


def check_options(timeout: float, strict: bool) -> None:
    if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
        raise ValueError("timeout is a positive number of seconds")
    if type(strict) is not bool:
        raise ValueError("strict is true or false")


def to_text(weights: StateDictBuffer) -> str:
    return base64.b64encode(weights.to_bytes()).decode()


def from_text(text: str) -> StateDictBuffer:
    return StateDictBuffer.from_bytes(base64.b64decode(text, validate=True))
