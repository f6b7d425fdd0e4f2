"""A holder's reads and writes of a whole model."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from .._errors import ModelChangedError, RDMATimeoutError
from .._future import Future, seconds
from .._native import imported
from .._steps import Steps, run_steps
from . import outline
from .contents import Contents
from .session import Memory, Plan, Request, Session, run
from .state import Flat, mismatches
from .target import NewTarget, Target

T = TypeVar("T")


def read_into(session: Session, state: Any, strict: bool, timeout: float) -> Future[int]:
    # Unless which tensors are read depends on the owner's keys, Go follows the tables by itself.
    by_itself, timeout = strict or not session.changing, seconds(timeout)
    request, plan, target = Request(True, strict, -1), None, None
    if by_itself and type(state) in (dict, OrderedDict):
        plan, memory, _ = session.kept_plan(request, state)
    if plan is None or any(plan.contents.outlines):
        target = Target(state, strict)
        if not (by_itself and target.only_tensors):
            return run_steps(_read(session, target, strict, timeout, lambda version, _: version), "read", session.handle)
        deadline = time.monotonic() + timeout
        plan, memory, _ = _plan(session, request, target.choose, deadline)
        timeout = _left(deadline)
        if not strict:
            session.warn(session.core.Unmatched(session.id, target.keys()), stacklevel=3)
    planned = plan.contents

    def check(version: int, outlines: list[str]) -> int:
        if outlines != planned.outlines:  # the owner may have more plain values now
            (target or Target(state, strict)).finish(session.contents().flat)
        return version

    return run(plan, memory, True, timeout, check)


def read(session: Session, timeout: float) -> Future[tuple[int, Any]]:
    steps = _read(session, NewTarget(), True, seconds(timeout), lambda version, tree: (version, tree))
    return run_steps(steps, "read", session.handle)


def write_from(session: Session, state: Any, strict: bool, timeout: float) -> Future[int]:
    ours, deadline = Flat(state), time.monotonic() + seconds(timeout)
    if session.changing and (ours.values or not strict):  # both are judged here, by what the owner has now
        session.refresh(_left(deadline)).get()

    def choose(contents: Contents) -> tuple[dict[str, Any], dict[str, str]]:
        problems, theirs = mismatches(ours, contents.flat, strict), contents.flat.values
        for key, value in ours.values.items():
            if key in theirs and not outline.same(value, theirs[key]):
                problems[key] = "differs from the owner's, and only the owner can change a plain value"
        problems |= {key: "only the owner can restore extra state" for key in ours.tensors if "_extra_state" in key}
        return {key: t for key, t in ours.tensors.items() if strict or key in contents.table}, problems

    plan, memory, _ = _plan(session, Request(False, strict, -1), choose, deadline)
    if not strict:
        unmatched = session.core.Unmatched(session.id, list(ours.tensors))
        session.warn(unmatched.replace("nothing is read", "nothing is written"), stacklevel=3)
    return run(plan, memory, False, _left(deadline), lambda version, _: version)


def _read(
    session: Session, target: Target | NewTarget, strict: bool, timeout: float, result: Callable[[int, Any], T]
) -> Steps[T]:
    """Reads tensors that were chosen for one generation of the tables, and chooses again if those have changed."""
    deadline = time.monotonic() + timeout
    while True:
        with outside_inference_mode():  # an object may keep the new tensors, and train them
            plan, memory, contents = _plan(session, Request(True, strict, 0), target.choose, deadline)
        reading = run(plan, memory, True, _left(deadline), lambda version, outlines: (version, outlines))
        yield reading
        if not isinstance(reading.exception(), ModelChangedError):
            break
        if time.monotonic() >= deadline:
            raise RDMATimeoutError(f"timed out after {timeout} s: the owner's keys, shapes or dtypes kept changing")
    version, outlines = reading.get()
    theirs = contents.flat
    if any(outlines) or any(contents.outlines):  # afresh, since the values are handed out
        theirs, disagreement = Contents(contents.generation, contents.table, outlines).parse()
        session.warn(disagreement)
    if not strict and isinstance(target, Target):
        session.warn(session.core.Unmatched(session.id, target.keys()))
    return result(version, target.finish(theirs))


def _plan(
    session: Session,
    request: Request,
    choose: Callable[[Contents], tuple[dict[str, Any], dict[str, str]]],
    deadline: float,
) -> tuple[Plan, Memory, Contents]:
    """Plans by what is known here. If that does not fit and may be out of date, it asks the owners first."""
    may_ask = session.changing
    while True:
        contents = session.contents()
        try:
            tensors, problems = choose(contents)
            fixed = request._replace(generation=contents.generation) if request.generation >= 0 else request
            return *session.plan(fixed, tensors, contents, problems), contents
        except ModelChangedError:  # another thread has just found new tables
            pass
        except ValueError:
            if not may_ask:
                raise
            may_ask = False
            session.refresh(_left(deadline)).get()


def _left(deadline: float) -> float:
    """In whole milliseconds, since an error shows it."""
    return max(round(deadline - time.monotonic(), 3), 0.001)


def outside_inference_mode() -> AbstractContextManager[object]:
    torch = imported("torch")
    return torch.inference_mode(False) if torch and torch.is_inference_mode_enabled() else nullcontext()
