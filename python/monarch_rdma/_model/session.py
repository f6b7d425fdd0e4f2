"""A holder's side of a model in Go, and the plans that it keeps for use again."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .. import _native, _runtime
from .._errors import refuse
from .._future import Future, begin, keep
from .._local.flat import mark_written
from .._local.gpu import current_stream, ordinals_of
from .._local.guard import backing_of, guard, worth_guarding
from .._local.strided import describe, written_by
from .._native import hot
from .._steps import within_step
from .contents import Contents, Entry

T = TypeVar("T")

_PLANS_KEPT = 4  # for those who read into two states in turn, and write too


class Request(NamedTuple):
    read: bool
    strict: bool
    generation: int
    """Of the tables that the tensors were chosen for, or -1 if they would be the same for any."""


class Memory:
    """The local side of one run of a plan."""

    def __init__(self) -> None:
        self.written: list[Any] = []
        self.keepers: list[Any] = []


class Plan(_runtime.GoObject):
    """It keeps no memory alive: the same survey means that it fits the memory that is there now."""

    __slots__ = ("contents", "gpus", "guarded", "identity")
    identity: object
    contents: Contents
    gpus: set[int]
    guarded: list[int]  # places among the keepers


class Session(_runtime.GoObject):
    __slots__ = ("_contents", "_plans", "_warned", "changing", "forks", "handle")

    def __init__(self, handle: bytes) -> None:
        core = _native.load()
        super().__init__(core, core.OpenModel(handle))
        self.forks, self.handle = _runtime.forks, handle
        self._contents: Contents | None = None
        self._plans: list[Plan] = []
        self._warned: dict[str, int] = {}  # the generation in which each was last given
        self.changing = core.ModelIsChanging(self.id)
        """Whether an owner follows its state, so that keys, shapes and plain values can change."""

    def contents(self) -> Contents:
        """By the newest tables that are known here."""
        known, (generation, outlines) = self._contents, self.core.LatestOutlines(self.id)
        if known is None or known.generation != generation:
            generation, outlines, rows = self.core.LatestTable(self.id)
            table = {key: Entry(tuple(shape or ()), dtype, numpy) for key, shape, dtype, numpy in rows}
            known = self._contents = Contents(generation, table, outlines)
        elif known.outlines != outlines:
            known = self._contents = Contents(generation, known.table, outlines)
        return known

    def warn(self, message: str, stacklevel: int = 1) -> None:
        """Once a generation, unless a filter makes it an error."""
        if message and self._warned.get(message) != (generation := self.contents().generation):
            warnings.warn(message, stacklevel=stacklevel + 1)
            self._warned[message] = generation

    def refresh(self, timeout: float) -> Future[None]:
        return within_step(begin(self.core.RefreshModel, timeout, (self.id,), self))

    def kept_plan(self, request: Request, tensors: object) -> tuple[Plan | None, Memory, object]:
        """The plan, if there is one for a dict of just those tensors; their memory; and what a new one is known by."""
        memory = Memory()
        survey = hot.survey(tensors, memory.written, memory.keepers)
        backings = list(map(backing_of, memory.keepers)) if _runtime.registers else None
        if survey is None or (_runtime.has_nic and backings and 0 in backings):  # whose pages can change unseen
            return None, memory, None
        identity = request, survey, backings
        return next((plan for plan in self._plans if plan.identity == identity), None), memory, identity

    def plan(
        self, request: Request, tensors: dict[str, Any], contents: Contents, problems: dict[str, str]
    ) -> tuple[Plan, Memory]:
        """Raises one ValueError for the problems that are known already and all that Go finds."""
        plan, memory, identity = self.kept_plan(request, tensors)
        if plan and not problems:
            return plan, memory
        memory, arrays = Memory(), []
        for key, tensor in tensors.items():
            try:
                local = describe(tensor, request.read)
            except ValueError as error:
                problems.setdefault(key, str(error))
                continue
            address, size, keeper, _ = local.span
            arrays.append(dict(local.layout._asdict(), key=key, address=address, size=size, backing=backing_of(keeper)))
            memory.keepers.append(keeper)
            memory.written += written_by(tensor, local)
        lines = [f"{key}: {problem}" for key, problem in problems.items()]
        try:
            plan = Plan(self.core, self.core.PlanModel(self.id, *request, arrays))
        except ValueError as error:
            if not problems:
                raise
            lines += [line for line in str(error).split("\n  ")[1:] if line.partition(": ")[0] not in problems]
        refuse("the state dicts do not match", lines)
        assert plan is not None
        plan.gpus, plan.guarded = ordinals_of(memory.keepers), worth_guarding(memory.keepers)
        # Describing a library's first tensor is what lets a survey take them.
        plan.identity, plan.contents = identity or self.kept_plan(request, tensors)[2], contents
        if plan.identity:
            self._plans = [plan, *self._plans[: _PLANS_KEPT - 1]]
        return plan, memory


def run(plan: Plan, memory: Memory, read: bool, timeout: float, then: Callable[[int, list[str]], T]) -> Future[T]:
    """`then` makes the result from the version and that version's outlines."""

    def finish(value: tuple[int, list[str], list[str]]) -> T:
        for message in value[2]:
            warnings.warn(message, stacklevel=1)
        return then(value[0], value[1])

    for gpu in plan.gpus:
        plan.core.After(plan.id, gpu, current_stream(gpu).cuda_stream)
    future = begin(plan.core.RunPlan, timeout, (plan.id,), (plan, memory), finish, "submit")
    keep(future, lambda: (plan, memory, [guard(memory.keepers[at]) for at in plan.guarded]))
    if read:
        mark_written(memory.written)
    return future
