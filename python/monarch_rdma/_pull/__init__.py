"""`monarch-rdma pull`: saves one version of a published model as a safetensors file."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys

from .. import _terminal
from .._future import seconds
from .._publish import read_model
from .._terminal import counted, printable, size
from . import reading, saving


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs the extra named safetensors, and as much memory as the file is long."
    parser.add_argument("path", metavar="PATH", help="where the model has been published")
    parser.add_argument("file", metavar="FILE", help="is replaced once all of the new one is on disk")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for the read (default: 600)")
    parser.set_defaults(run=main)


def main(arguments: argparse.Namespace) -> int:
    _terminal.take_over()
    _check_extra()
    timeout, weights = seconds(arguments.timeout), read_model(arguments.path)
    if os.path.exists(arguments.file) and os.path.samefile(arguments.path, arguments.file):
        raise ValueError(f"{arguments.file!r} is the published handle: save the model under another name")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the scratch folder is removed
    try:
        with saving.Destination(arguments.file) as destination:
            version = reading.read(weights, timeout, saving.check)
            destination.save(version)
    except (KeyboardInterrupt, SystemExit) as stop:
        # A thread may still be inside the library, and would abort the process if it came back as Python shuts down.
        os._exit(128 + (signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT))
    contents = f"{counted(len(version.tensors), 'tensor')}, {size(version.size)}"
    print(f"saved version {version.number} in {printable(arguments.file)}: {contents}")
    return 0


def _check_extra() -> None:
    advice = "pip install 'monarch_rdma[safetensors]'"
    try:
        library = importlib.import_module("safetensors")
        importlib.import_module("tqdm")
    except ImportError as error:
        raise ImportError(f"pull needs safetensors and tqdm ({error}): {advice}") from None
    if not hasattr(library, "TensorSpec"):
        raise ImportError(f"pull needs safetensors 0.8 or later, not {library.__version__}: {advice}")
