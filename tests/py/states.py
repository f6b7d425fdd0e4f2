"""Compares whole states, also between processes."""

import sys
from collections import Counter
from collections.abc import Mapping

import pytest

from support import ROUTES

one_route = pytest.mark.parametrize("route", [pytest.param(ROUTES[0], marks=pytest.mark.host_only)], indirect=True)


def picture(state):
    """Equal only for states with the same keys, types and bytes. It can be pickled, and no later change reaches it."""
    if hasattr(state, "state_dict"):
        return picture(state.state_dict())
    if isinstance(state, Mapping):
        return isinstance(state, Counter), {repr(name): picture(child) for name, child in state.items()}
    if isinstance(state, (list, tuple)):
        return isinstance(state, tuple), [picture(child) for child in state]
    if hasattr(state, "__tensor_flatten__"):
        return type(state).__name__, picture({name: getattr(state, name) for name in state.__tensor_flatten__()[0]})
    if hasattr(state, "untyped_storage") and not state.is_meta:
        torch = sys.modules["torch"]
        dense = torch.empty(state.numel(), dtype=state.dtype).copy_(state.detach().reshape(-1))
        return str(state.dtype), tuple(state.shape), dense.view(torch.uint8).numpy().tobytes()
    if hasattr(state, "tobytes"):
        return type(state).__name__, str(state.dtype), state.shape, state.tobytes()
    return repr(state)


def problems(function, *arguments, **options):
    """What a call is refused for, by key."""
    with pytest.raises(ValueError) as caught:
        function(*arguments, **options)
    return dict(line.split(": ", 1) for line in str(caught.value).split("\n  ")[1:])
