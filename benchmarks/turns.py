"""Takes the steps that standard input names: `python -m benchmarks.turns LIBRARY ROUTE`.

Each line is a step and a case. Each answer is a line of JSON: the seconds, or why there are none.
"""

import json
import os
import sys
import traceback

from . import ucx
from .cases import Cluster


def main(name: str, route: str) -> None:
    asked, answers = open(os.dup(0)), open(os.dup(1), "w", buffering=1)  # noqa: SIM115
    os.dup2(2, 1)  # libraries print
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        cluster = None if name == "ucx" else Cluster(name, route)
        for line in asked:
            step, _, case = line.strip().partition(" ")
            seconds = 0.0
            if step == "turn":
                seconds = cluster.turn() if cluster else ucx.seconds(case, route)
            elif cluster and step == "begin":
                cluster.begin(case)
            elif cluster and step == "end":
                cluster.end()
            print(json.dumps(seconds), file=answers)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps(f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]), file=answers)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
