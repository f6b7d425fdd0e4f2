"""Starts a trainer and two engines, which share nothing but a path, and compares their outputs at each version.

On the way the trainer is killed, and starts again from version 0. Later an engine is killed as it begins a pull.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

LESSONS = [[14862, 5811], [5074, 3700]]  # for each life of the trainer, the names that it learns
ENGINE_KILLED_AT = 5074
TOLERANCE = 1e-3  # the engines sum in another order


class Program:
    """One that takes a line of JSON, and answers with another."""

    def __init__(self, stack: ExitStack, script: str, *arguments: str) -> None:
        quiet = {"MONARCH_RDMA_HOST": "127.0.0.1", "PYTHONWARNINGS": "ignore:no RDMA device"}  # all are on this host
        command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=quiet | os.environ)
        )
        stack.callback(self.process.kill)

    def send(self, value: object) -> None:
        print(json.dumps(value), file=self.process.stdin, flush=True)

    def answer(self) -> Any:
        if not (line := self.process.stdout and self.process.stdout.readline()):
            sys.exit(f"{self.process.args!r} has ended with status {self.process.wait()}")
        return json.loads(line)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def compare(expected: Any, engines: dict[str, Program]) -> bool:
    same = True
    print(f"trainer: version {expected['version']} says {expected['text']!r}")
    for name, engine in engines.items():
        engine.send(expected["prompt"])
        got = engine.answer()
        error = max(abs(a - b) for a, b in zip(got["logits"], expected["logits"], strict=True))
        print(f"  {name}: version {got['version']} after a pause of {got['pause']:.2f} s, logits within {error:.0e}")
        same = same and got["version"] == expected["version"] and error < TOLERANCE
    return same


def main() -> int:
    results = []
    with ExitStack() as stack:
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "weights")
        engines = {
            "the engine that pulls": Program(stack, "engine.py", path),
            "the engine that fetches": Program(stack, "engine.py", path, "--fetch"),
        }
        for life, lessons in enumerate(LESSONS):
            trainer = Program(stack, "trainer.py", path)
            results.append(compare(trainer.answer(), engines))
            for lesson in lessons:
                trainer.send(lesson)
                expected = trainer.answer()
                if lesson == ENGINE_KILLED_AT:
                    engines["the engine that pulls"].send(expected["prompt"])
                    time.sleep(0.02)
                    engines["the engine that pulls"].kill()
                    print("the engine that pulls has been killed, and starts again")
                    engines["the engine that pulls"] = Program(stack, "engine.py", path)
                results.append(compare(expected, engines))
            if life == 0:
                trainer.kill()
                print("the trainer has been killed, and starts again")
    print("at every version, both engines gave the trainer's output" if all(results) else "THE OUTPUTS DIFFER")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
