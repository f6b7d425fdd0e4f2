"""The command line: `python -m monarch_rdma bench`."""

import argparse
import sys

from . import RDMAError, _bench


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m monarch_rdma")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _bench.add_command(commands.add_parser("bench", help="measure transfers beside this machine's ceilings"))
    arguments = parser.parse_args()
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
    except (RDMAError, ImportError, ValueError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
