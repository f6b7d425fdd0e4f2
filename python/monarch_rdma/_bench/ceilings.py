"""Bare system calls between the same two processes, timed natively. Times are in seconds."""

from __future__ import annotations

import array
from typing import Any

from .. import RDMAError, _native
from . import arrays
from .owner import Owner

BULK = 256 << 20


_served: list[Any] = []


def _serve(size: int) -> tuple[int, int]:
    """Makes the owner's memory, and returns its address and a plain socket's port."""
    _served[:] = arrays.filled([size], 0)
    core, address = _native.load(), arrays.address(_served[0])
    return address, core.CeilingServe(address, size)


class Ceilings:
    def __init__(self, owner: Owner) -> None:
        self._core, self._pid = _native.load(), owner.pid
        self._remote, port = owner.call(_serve, BULK)
        self._arrays = arrays.filled([BULK, BULK], 1)
        self._local, self._other = map(arrays.address, self._arrays)
        self._sockets = self._core.CeilingDial(port)
        self.refusal = ""
        try:
            self.small("memory", 1)
        except RDMAError as error:
            self.refusal = f"the kernel refuses process_vm_readv ({error})"

    def bulk(self, route: str, size: int, write: bool = False) -> float:
        """Moving `size` bytes on all cores."""
        if route == "memory":
            return self._core.CeilingCopy(self._pid, write, self._local, size, self._remote) / 1e9
        return self._core.CeilingStream(self._sockets, write, self._local, size) / 1e9

    def memcpy(self, size: int) -> float:
        """Copying `size` bytes within this process, on all cores."""
        return self._core.CeilingMemcpy(self._local, self._other, size) / 1e9

    def cipher(self, size: int) -> float:
        """Encrypting and decrypting `size` bytes, on all cores."""
        return self._core.CeilingCipher(size) / 1e9

    def small(self, route: str, count: int) -> float:
        """The median of `count` reads of 8 bytes."""
        if route == "memory":
            return self._core.CeilingSmallCopy(self._pid, self._local, 8, self._remote, count) / 1e9
        return self._core.CeilingRoundTrip(self._sockets, self._local, 8, count) / 1e9

    def gather(self, local: list[Any], remote: list[int], size: int) -> float:
        """Reading pieces of one size, 1,024 to a call."""
        tables = array.array("Q", map(arrays.address, local)), array.array("Q", remote)
        to, source = (table.buffer_info()[0] for table in tables)
        return self._core.CeilingGather(self._pid, to, source, len(remote), size) / 1e9
