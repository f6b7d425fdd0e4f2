"""The command line: `monarch-rdma`, or `python -m monarch_rdma`."""

import argparse
import sys

from . import RDMAError, __version__, _bench, _doctor, _inspect, _pull
from ._terminal import complain


def main() -> int:
    parser = argparse.ArgumentParser(prog="monarch-rdma")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _doctor.add_command(commands.add_parser("doctor", help="show which route each kind of peer gets, and why"))
    _bench.add_command(commands.add_parser("bench", help="measure transfers, on this host or between two"))
    _inspect.add_command(commands.add_parser("inspect", help="show a published model, its ranks and its replicas"))
    _pull.add_command(commands.add_parser("pull", help="save one version of a published model as safetensors"))
    arguments = parser.parse_args()
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
    except (RDMAError, ImportError, OSError, ValueError) as error:
        complain(error)
        return 1


if __name__ == "__main__":
    sys.exit(main())
