"""Which cases run on which route, and whom each is compared with."""

from . import ucx
from .cases import CASES

OURS = "monarch_rdma"
ROUTES = {
    "host": "One host",
    "tcp": "TCP on loopback",
    "veth": "TCP between two namespaces",
    "delay": "TCP with a round trip of 1 ms",
}

_SMALL = [f"{size} {operation}" for size in ("8 B", "4 KiB", "64 KiB") for operation in ("read", "write")]
_BULK = [f"{size} {operation}" for size in ("16 MiB", "256 MiB", "1 GiB", "GPT-2") for operation in ("read", "write")]
_DELAYED = ["8 B read", "8 B write", "1 MiB read", "16 MiB read", "10,000 x 4 KiB read", "10,000 x 4 KiB write"]
_OVER_VETH = ["8 B read", "8 B write", "64 KiB read", "1 MiB read", "10,000 x 4 KiB read", *_BULK]
_ONLY_BY_NAME = ["16 MiB write", "1 GiB read", "1 GiB write", "GPT-2 write"]  # they say what a neighbour does


def cases_on(route: str, named: list[str] | None) -> list[str]:
    usual = [case for case in (_OVER_VETH if route == "veth" else CASES) if case not in _ONLY_BY_NAME]
    return [case for case in CASES if case in (named or usual) and (route != "delay" or case in _DELAYED)]


def takes_part(name: str, case: str) -> bool:
    return case in {"ucx": ucx.CASES, "sockets": _BULK}.get(name, CASES)


def is_peer(name: str) -> bool:
    """Whether it counts for the lead."""
    return name not in (OURS, "ucx", "sockets")


def yardstick(route: str, case: str) -> str | None:
    """The one that a row has a second ratio to."""
    if case in _SMALL:
        return "nixl"
    if case in _BULK and route == "veth":
        return "sockets"
    return "gloo" if case == "8 readers together" else None
