"""The network of one library's run, laid out inside the namespaces that its runner made."""

import ctypes
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from . import delay

DEVICE = "eth0"  # both ends of the veth pair, so that one /sys and one set of variables do for both
HOLDERS, OWNER = "198.51.100.1", "198.51.100.2"


def _namespaces() -> dict[str, Path]:
    """The files that keep the owner's, by kind."""
    return {kind: Path(tempfile.gettempdir(), f"owner.{kind}") for kind in ("net", "uts")}


def _options() -> list[str]:
    return [f"--{kind}={path}" for kind, path in _namespaces().items()]


def as_owner(*command: str) -> list[str]:
    """A command that runs at the owner's end of the veth pair."""
    return ["nsenter", *_options(), *command]


def become_owner() -> None:
    """Moves this thread, and those that it starts, to the owner's end of the veth pair."""
    libc = ctypes.CDLL(None, use_errno=True)
    for path in _namespaces().values():
        with path.open() as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def own_address() -> str:
    return socket.gethostbyname(socket.gethostname())


def carried() -> int:
    """The bytes that have crossed the veth pair, either way."""
    fields = Path("/proc/net/dev").read_text().partition(f"{DEVICE}:")[2].split()
    return int(fields[0]) + int(fields[8])


def _run(*command: str) -> None:
    subprocess.run(command, check=True)


def _connect_two_hosts() -> None:
    """No setting of TCP's or of the devices' is changed."""
    for path in _namespaces().values():
        path.touch()
    _run("unshare", *_options(), "ip", "link", "set", "lo", "up")
    _run(*f"ip link add {DEVICE} type veth peer name {DEVICE} netns".split(), str(_namespaces()["net"]))
    for wrapper, address in (([], HOLDERS), (as_owner(), OWNER)):
        script = f"hostname {address}; ip address add {address}/24 dev {DEVICE}; ip link set {DEVICE} up"
        _run(*wrapper, "sh", "-ec", script)
    _run("mount", "-t", "sysfs", "sysfs", "/sys")  # UCX looks for devices there


def lay_out(name: str, route: str) -> None:
    _run("ip", "link", "set", "lo", "up")
    socket.sethostname("localhost")
    if route == "veth":
        _connect_two_hosts()
    elif name == "monarch":  # it refuses a host name that stands for a loopback address
        _run("ip", "address", "add", HOLDERS, "dev", "lo")
        socket.sethostname(HOLDERS)
    if route == "delay":
        delay.start()
