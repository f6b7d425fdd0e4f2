"""Runs `monarch-rdma inspect` and `monarch-rdma pull` as a user does."""

import json
import sys

from monarch_rdma import _inspect, _publish
from support import PATIENCE, environment, eventually, run

COMMAND = [sys.executable, "-m", "monarch_rdma"]
# What clears the screen, sets the title, starts a line, reverses text, and is the 8-bit form of an escape.
UNRULY = "a\x1b[2J\x1b]0;title\x07\r\nb\u202e\x9b\x7f"
SPELLED = r"a\x1b[2J\x1b]0;title\x07\r\nb\u202e\x9b\x7f"


def command(*arguments, status=0, wrapper=(), route=None):
    done = run(*wrapper, *COMMAND, *arguments, status=status, env=environment(route), timeout=PATIENCE)
    assert "Traceback" not in done.stderr
    assert (done.stdout + done.stderr).replace("\n", "").isprintable()
    return done


def inspect(path, *flags, **options):
    return command("inspect", path, "--timeout", str(PATIENCE), *flags, **options).stdout


def report(path, *flags, **options):
    return json.loads(inspect(path, "--json", *flags, **options))


def seen(path, condition):
    """The first report that meets a condition. It is made in this process, which is quicker."""
    weights, reports = _publish.read_model(str(path)), []
    eventually(lambda: reports.append(_inspect.examine(weights, PATIENCE)) or condition(reports[-1]))
    return reports[-1]


def saved(file):
    """A safetensors file's metadata, and each key's dtype, shape and bytes."""
    import safetensors

    data = file.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    tensors = {key: (t["dtype"], t["shape"], bytes(t["data"])) for key, t in safetensors.deserialize(data)}
    return header["__metadata__"], tensors
