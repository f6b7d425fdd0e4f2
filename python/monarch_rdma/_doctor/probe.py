"""Finds each route by moving bytes between two new processes, which take their settings from the environment."""

from __future__ import annotations

import json
import logging.handlers
import os
import queue
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import RDMABuffer, RDMAError, _native

_DATA = bytes(range(251)) * 64
_PATIENCE = 45
_COMMAND = [sys.executable, "-c", f"import {__name__} as probe; probe.main()"]


@contextmanager
def owner() -> Iterator[dict[str, Any]]:
    """Its `handle` and `addresses`, or its `error`."""
    with subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield json.loads(process.stdout.readline() or '{"error": "the trial process crashed"}')
        finally:
            process.kill()


def route(handle: str, *disabled: str) -> dict[str, Any]:
    """The `route` that a sibling of the owner gets without some transports, or None; and `why`."""
    variables = os.environ | {f"MONARCH_RDMA_DISABLE_{name}": "1" for name in disabled}
    try:
        printed = subprocess.check_output(
            [*_COMMAND, "holder"], input=handle.encode(), env=variables, timeout=_PATIENCE
        )
    except subprocess.SubprocessError as error:
        return {"route": None, "why": str(error)}
    return dict(json.loads(printed))


def _own() -> dict[str, Any]:
    handle, core = RDMABuffer(bytearray(_DATA), readonly=True).to_bytes(), _native.load()
    return {"handle": handle.hex(), "addresses": core.Addresses(handle)}


def _hold() -> dict[str, Any]:
    buffer, got = RDMABuffer.from_bytes(bytes.fromhex(sys.stdin.read())), bytearray(len(_DATA))
    heard: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logger = logging.getLogger("monarch_rdma")
    logger.addHandler(logging.handlers.QueueHandler(heard))
    logger.setLevel(logging.INFO)
    buffer.read_into(got, timeout=_PATIENCE - 5).get()
    if got != _DATA:
        raise RDMAError("WRONG BYTES: the trial read differs from its source")
    while not (line := heard.get().getMessage()).startswith("using "):
        continue
    return {"route": buffer.transport, "why": line.partition(buffer.owner)[2].lstrip(": (").removesuffix(")")}


def main() -> None:
    """Is the owner. With the argument `holder`, it reads a handle from its input instead."""
    holding = sys.argv[1:] == ["holder"]
    warnings.simplefilter("ignore")
    try:
        report = _hold() if holding else _own()
    except (RDMAError, ImportError, ValueError) as error:
        report = {"route": None, "why": str(error)} if holding else {"error": str(error)}
    print(json.dumps(report), flush=True)
    sys.stdin.read()
