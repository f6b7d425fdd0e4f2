"""`monarch-rdma inspect`: what a published model has, and what its ranks and replicas are doing."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Any

from . import _runtime, _terminal
from ._future import Future, begin, seconds
from ._publish import read_model
from ._state_dict import StateDictBuffer
from ._terminal import counted, printable, size, table

_KEYS_SHOWN = 20
_RANK_STATES = {
    "update_waiting": "an update waits for readers",
    "update_failed": "its last update failed",
    "snapshot_waiting": "version {newest} waits for a free snapshot",
}
_REPLICA_STATES = {
    "waiting": "waiting for version {target}",
    "queued": "waiting to be let in",
    "reading": "reading version {target}",
}


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It holds up no update. It exits with 1 if some rank does not answer."
    parser.add_argument("path", metavar="PATH", help="where the model has been published")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--keys", action="store_true", help=f"list every key, and not just the first {_KEYS_SHOWN}")
    parser.add_argument("--timeout", type=float, default=3, metavar="SECONDS", help="for a rank to answer (default: 3)")
    parser.set_defaults(run=main)


def main(arguments: argparse.Namespace) -> int:
    _terminal.take_over()
    report = examine(read_model(arguments.path), seconds(arguments.timeout))
    _terminal.show(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report, arguments.keys)))
    return int(any(rank["error"] for rank in report["ranks"]))


def examine(weights: StateDictBuffer, timeout: float) -> dict[str, Any]:
    core = _runtime.core or _runtime.start()
    asking: Future[dict[str, Any]] = begin(core.InspectModel, timeout, (weights.to_bytes(),))
    report = asking.get()
    return {"bytes": sum(t["bytes"] for t in report["tensors"] if t["tied_to"] is None)} | report


def _lines(report: dict[str, Any], every_key: bool) -> Iterator[str]:
    ranks, tensors = report["ranks"], report["tensors"]
    version = "version unknown" if report["version"] is None else f"version {report['version']}"
    yield f"{version}: {counted(len(tensors), 'tensor')}, {size(report['bytes'])}, {counted(len(ranks), 'rank')}"

    yield ""
    heading = ("RANK", "OWNER", "VERSION", "STATE", "READERS", "SNAPSHOTS", "SIZE", "ON", "ROUTE", "OFFERS")
    yield from table(heading, [_rank_row(number, rank) for number, rank in enumerate(ranks)])
    for number, rank in enumerate(ranks):
        if rank["error"]:
            yield f"rank {number}: {printable(rank['error'])}"

    yield ""
    yield from _replica_lines(report["replicas"], ranks[0])

    yield ""
    if report["error"]:
        yield f"these keys are the handle's, since the ranks' do not fit together now: {printable(report['error'])}"
    elif any(rank["error"] for rank in ranks):
        yield "for a rank that has not answered, these keys are as they were when the handle was made"
    shown = tensors if every_key else tensors[:_KEYS_SHOWN]
    yield from table(("KEY", "DTYPE", "SHAPE", "RANKS", "SIZE"), [_tensor_row(tensor) for tensor in shown])
    if len(shown) < len(tensors):
        yield f"and {len(tensors) - len(shown):,} more, which --keys lists"


def _rank_row(number: int, rank: dict[str, Any]) -> tuple[object, ...]:
    state = _RANK_STATES.get(rank["state"], rank["state"]).format_map(rank)
    readers = f"{rank['readers']}, {rank['waiting_readers']} waiting" if rank["waiting_readers"] else rank["readers"]
    memory = size(rank["bytes"]), _joined(rank["devices"])
    routes = rank["route"], _joined(rank["routes"])
    return number, rank["owner"], rank["version"], state, readers, rank["snapshots"], *memory, *routes


def _replica_lines(replicas: list[dict[str, Any]] | None, first_rank: dict[str, Any]) -> Iterator[str]:
    if replicas is None:
        why = "has not answered" if first_rank["error"] else "runs an older monarch_rdma, which keeps no list"
        yield f"replicas unknown: rank 0 {why}"
    elif not replicas:
        yield "no replicas"
    else:
        heading = ("REPLICA", "VERSION", "STATE", "HEARD", "ROUTE", "SOURCE")
        yield from table(heading, [_replica_row(replica) for replica in replicas])
        for replica in replicas:
            if replica["error"]:
                yield printable(f"the last pull or fetch of {replica['process']} failed: {replica['error']}")


def _replica_row(replica: dict[str, Any]) -> tuple[object, ...]:
    state = _REPLICA_STATES.get(replica["state"], replica["state"]).format_map(replica)
    if replica["state"] == "reading":
        state += f": {size(replica['done'])} of {size(replica['total'])}"
    if replica["fetched"] is not None:
        state += f", has fetched {replica['fetched']}"
    sources = [("owner", replica["from_owners"]), *replica["from_replicas"].items()]
    source = _joined([f"{name} ({size(count)})" for name, count in sorted(sources, key=lambda s: -s[1]) if count])
    heard = f"{replica['age']:.0f} s ago"
    return replica["process"], replica["version"], state, heard, _joined(replica["routes"]), source


def _tensor_row(tensor: dict[str, Any]) -> tuple[object, ...]:
    ranks = tensor["ranks"]
    in_a_row = len(ranks) > 2 and ranks[-1] - ranks[0] == len(ranks) - 1
    where = f"{ranks[0]}-{ranks[-1]}" if in_a_row else _joined(ranks)
    amount = size(tensor["bytes"]) if tensor["tied_to"] is None else f"tied to {tensor['tied_to']}"
    return tensor["key"], tensor["dtype"], tensor["shape"], where, amount


def _joined(items: list[Any]) -> str | None:
    return ", ".join(map(str, items)) or None
