"""Measures each case that is named on standard input: `python -m benchmarks.turns LIBRARY ROUTE`.

Each answer is a line of JSON: the seconds, or why there are none.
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
        measure = ucx.seconds if name == "ucx" else Cluster(name, route).measure
        for case in asked:
            print(json.dumps(measure(case.strip())), file=answers)
    except Exception as error:
        traceback.print_exc()
        print(json.dumps(f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]), file=answers)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
