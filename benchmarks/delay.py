"""Delays loopback in this network namespace, with no need of netem: packets go out to a tun device and come back."""

import collections
import fcntl
import os
import select
import struct
import subprocess
import time

ONE_WAY = 0.0005
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_DIVERT = """
ip link set delay mtu 65535 txqueuelen 10000 up
for option in accept_local route_localnet; do echo 1 >/proc/sys/net/ipv4/conf/delay/$option; done
ip route add 127.0.0.0/8 dev delay src 127.0.0.1 table 100
ip route add 198.51.100.1 dev delay table 100
ip rule add pref 2 lookup local
ip rule add pref 1 iif lo lookup 100
ip rule del pref 0
"""


def start() -> None:
    """Forks the process that carries the packets, which lasts as long as the pid namespace."""
    tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", b"delay", _TUN_WITHOUT_HEADER))
    subprocess.run(["sh", "-ec", _DIVERT], check=True)
    if os.fork():
        return
    held: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        if select.select([tun], [], [], max(held[0][0] - time.monotonic(), 0) if held else None)[0]:
            held.append((time.monotonic() + ONE_WAY, os.read(tun, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(tun, held.popleft()[1])
