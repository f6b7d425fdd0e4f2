"""Passes settings to Go, which knows what they mean."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import _monarch, _native, _runtime


def configure(**settings: object) -> None:
    """Changes settings for this process and its forks: all of them, or none and raises ValueError.

    A variable named MONARCH_ and the setting in capitals wins over this, and this over Monarch's own.
    None restores a default.
    """
    _change({name: _as_text(name, value) for name, value in settings.items()})


@contextmanager
def configured(**settings: object) -> Iterator[None]:
    """`configure` for the length of a `with` block."""
    before = {name: _native.chosen.get(name, "") for name in settings}
    configure(**settings)
    try:
        yield
    finally:
        for name, text in before.items():
            with suppress(ValueError):  # a listener opened in the block stays where it is
                _change({name: text})
        _native.chosen.update(before)


def _change(settings: dict[str, str]) -> None:
    core = _native.load_if_possible()
    if core is not None:
        _native.configure(core, {name: text or _monarch.chosen.get(name, "") for name, text in settings.items()})
    _native.chosen.update(settings)
    if _runtime.core:
        _runtime.note_backend(_runtime.core)


def _as_text(name: str, value: object) -> str:
    ipaddress = _native.import_late("ipaddress")
    addresses = (ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network)
    if value is None:
        return ""
    if isinstance(value, _native.import_late("datetime").timedelta):
        return str(value.total_seconds())
    if name == "rdma_host" and isinstance(value, (list, tuple)) and value:
        if all(isinstance(item, (str, *addresses)) and item != "" for item in value):
            return ",".join(map(str, value))
        raise ValueError(f"{name} cannot be {value!r}: expected names of interfaces, addresses or subnets")
    if name == "rdma_ibverbs_nics" and isinstance(value, (list, tuple)):
        if value and all(isinstance(item, str) and item for item in value):
            return ",".join(value)
        raise ValueError(f"{name} cannot be {value!r}: expected names of NICs")
    if isinstance(value, (str, _native.import_late("numbers").Real, *addresses)):
        return str(value)
    raise ValueError(f"{name} cannot be {value!r}: expected a string, a number or a boolean")
