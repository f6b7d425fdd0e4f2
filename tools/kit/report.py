"""The report, which is written anew after each check, so that it is there however the kit ends."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from .checks import Check, Result, State
from .redact import redact

_MOST_OUTPUT = 16_000  # characters of one check


class Report:
    def __init__(self, path: Path, heading: str) -> None:
        self.path, self._heading = path, heading
        self.planned: list[Check] = []
        self.not_tried: list[str] = []
        self._results: list[Result] = []
        self._outputs: list[str] = []
        self.write()  # a bad path fails now

    @property
    def failed(self) -> bool:
        return any(result.bad for result in self._results)

    def record(self, result: Result) -> None:
        self._results.append(result)
        if result.state not in (State.PASSED, State.SKIPPED) or result.check.keep_output:
            self._outputs.append(f"== {result.check.name}: {result.state.value}\n{_shortened(result.output)}\n")
        print(_line(result), flush=True)
        self.write()

    def summary(self) -> str:
        counts = Counter(result.state for result in self._results)
        lines = [", ".join(f"{counts[state]} {state.value}" for state in State if counts[state])]
        lines += [_line(result) for result in self._results if result.bad]
        left_out = [*self.not_tried, *(f"{r.check.name}: {why}" for r in self._results for why in r.skipped)]
        if unstarted := self._unstarted():
            left_out.append(f"{len(unstarted)} checks that the kit ended before: --only runs any of them")
        if left_out:
            lines += ["", "Not tried:", *(f"  {redact(line)}" for line in dict.fromkeys(left_out))]
        return "\n".join(lines)

    def write(self) -> None:
        table = [*map(_line, self._results), *(f"{'not run':<19}{name}" for name in self._unstarted())]
        self.path.write_text("\n".join([self._heading, self.summary(), "", *table, "", *self._outputs]), "utf-8")

    def _unstarted(self) -> list[str]:
        ended = {result.check.name for result in self._results}
        return [check.name for check in self.planned if check.name not in ended]


def _line(result: Result) -> str:
    return f"{result.state.value:<10} {result.seconds:5.1f} s {result.check.name}"


def _shortened(output: str) -> str:
    """Its start and its end, without keys. Those go first, since a cut could make one unrecognizable."""
    text, half = redact(output).strip(), _MOST_OUTPUT // 2
    return text if len(text) <= _MOST_OUTPUT else f"{text[:half]}\n[...]\n{text[-half:]}"
