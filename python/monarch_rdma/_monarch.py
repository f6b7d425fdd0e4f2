"""Follows the `rdma_` settings of Monarch itself, in a process that has imported it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _native
from ._errors import BadSettingError

if TYPE_CHECKING:
    from ._core_type import Core

# Monarch does not say which settings its user has chosen, so one that has Monarch's default keeps ours.
_DEFAULTS = {
    "rdma_allow_tcp_fallback": True,
    "rdma_disable_ibverbs": False,
    "rdma_host_odp": False,
    "rdma_ibverbs_target": "",
    "rdma_max_chunk_size_mb": 64,
    "rdma_max_nics_per_buffer": None,
    "rdma_min_stripe_size_kb": 512,
    "rdma_peer_device_affinity": "",
    "rdma_qp_init_timeout": "30s",
    "rdma_qps_per_peer": 4,
    "rdma_tcp_fallback_parallelism": 1,
}

chosen: dict[str, str] = {}
"""What Monarch's user has set, as text."""

_watching = False
_told: tuple[Core | None, dict[str, str]] = (None, {})  # a fork has another core, which knows nothing yet


def follow(core: Core, on_change: Callable[[], object]) -> bool:
    """Tells the core what it has yet to hear, and says if there was any. Later changes call `on_change`."""
    global _told
    if not _watching:
        if "monarch._rust_bindings" not in sys.modules:
            return False
        _watch(on_change)
    now, before = chosen, _told[1] if _told[0] is core else {}
    if now != before:
        changed = {name for name, _ in now.items() ^ before.items() if not _native.chosen.get(name)}
        try:
            _native.configure(core, {name: now.get(name, "") for name in changed})
        except ValueError as error:
            raise BadSettingError(f"in Monarch's settings, {error}") from None
        _told = core, now
    return now != before


def _watch(on_change: Callable[[], object]) -> None:
    global _watching
    config = _native.import_late("monarch.config")

    def read() -> None:
        global chosen
        values = config.get_global_config()  # has what an actor's process inherits from its client, too
        chosen = {name: str(values[name]) for name, value in _DEFAULTS.items() if values.get(name, value) != value}

    def watched(change: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(change)
        def call(*arguments: object, **settings: object) -> Any:
            result = change(*arguments, **settings)
            read()
            on_change()
            return result

        return call

    # Asking Monarch takes 100 µs, too long for each transfer, and it has no callback. Its `configure`,
    # `configured` and `clear_runtime_config` all end in these two, however they were imported.
    for name in ("_configure", "_clear_runtime_config"):
        if hasattr(config, name):
            setattr(config, name, watched(getattr(config, name)))
    read()
    _watching = True
