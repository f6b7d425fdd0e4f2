"""Hosts on a bridge: each is a process in a network namespace, with a limit on its link in both directions."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from monarch_rdma import configure

from .process import Process, on_each

DEVICE = "eth0"

# The kernel ends every process and removes every device when the first process in these ends, however it ends.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += ["--map-root-user"] * (os.geteuid() != 0)


class Traffic(NamedTuple):
    """In bytes, headers included."""

    sent: int
    received: int

    def since(self, before: Traffic) -> Traffic:
        return Traffic(self.sent - before.sent, self.received - before.received)


def is_isolated() -> bool:
    """Whether this is the first process of a pid namespace, with no device but a loopback that is down."""
    return os.getpid() == 1 and not subprocess.check_output(["ip", "link", "show", "up"])


def ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)


def _address(number: int) -> str:
    return f"198.51.100.{number + 1}"


def _mac(number: int) -> str:
    return f"02:00:00:00:00:{number:02x}"


def _join(number: int, count: int) -> None:
    """Neighbours are fixed, since the kernel has one small table for those that all namespaces learn."""
    ip(
        "link set lo up",
        f"link set {DEVICE} addrgenmode none",
        f"address add {_address(number)}/24 dev {DEVICE}",
        f"link set {DEVICE} up",
        *(f"neighbour add {_address(n)} lladdr {_mac(n)} dev {DEVICE}" for n in range(count) if n != number),
    )
    configure(rdma_host=_address(number), rdma_disable_memory_transport=True, rdma_disable_ibverbs=True)


class Host(Process):
    def __init__(self, number: int) -> None:
        super().__init__(["unshare", "--net"])
        self._number, self._port = number, f"port{number}"

    def plug_in(self, stack: ExitStack) -> None:
        """The namespace is held open, so that a host outlives its process as a real one does."""
        namespace = stack.enter_context(Path(f"/proc/{self.pid}/ns/net").open())  # noqa: SIM115
        self._enter = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{namespace.fileno()}"]
        ip(f"link add name {self._port} type veth peer name {DEVICE} address {_mac(self._number)} netns {self.pid}")
        stack.callback(ip, f"link delete {self._port}")
        ip(f"link set {self._port} addrgenmode none", f"link set {self._port} master switch up")

    def limit(self, mbit: float) -> None:
        for wrapper, device in (([], self._port), (self._enter, DEVICE)):
            command = f"tc qdisc replace dev {device} root tbf rate {mbit}mbit burst 256k latency 20ms"
            subprocess.run([*wrapper, *command.split()], check=True)

    def traffic(self) -> Traffic:
        """Counted at the bridge's end of the veth, which receives what the host sends."""
        fields = Path("/proc/net/dev").read_text().partition(f"{self._port}:")[2].split()
        return Traffic(sent=int(fields[0]), received=int(fields[8]))


@contextmanager
def hosts(count: int, mbit: float) -> Iterator[list[Host]]:
    with ExitStack() as stack:
        ip("link add name switch type bridge", "link set switch addrgenmode none", "link set switch up")
        stack.callback(ip, "link delete switch")
        made = [stack.enter_context(closing(Host(number))) for number in range(count)]
        on_each(made, os.getpid)  # each is in its namespace once it answers
        for number, host in enumerate(made):
            host.plug_in(stack)
            host.limit(mbit)
            host.start(_join, number, count)
        for host in made:
            host.finish()
        yield made
