"""A stretch of network that holds bytes back, so that a test can stop a transfer in its middle."""

import math
import socket
import threading
from contextlib import suppress


class Delay:
    """Forwards connections from an address to an owner's port on loopback."""

    def __init__(self, address, port):
        self._listener, self._port = socket.create_server(address), port
        self._locks = {"to owner": threading.Lock(), "from owner": threading.Lock()}
        self._allowed = dict.fromkeys(self._locks, math.inf)
        self._held = {direction: {} for direction in self._locks}  # bytes, by the socket that they are for
        self._flowing = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self, direction, after):
        """Lets that many more bytes go that way, and keeps the rest, even if their sender hangs up."""
        with self._locks[direction]:
            self._allowed[direction] = after
            self._flowing.clear()

    def is_holding(self):
        return any(self._held.values())

    def release(self):
        for direction, lock in self._locks.items():
            with lock:
                self._allowed[direction] = math.inf
                while self._held[direction]:
                    sink, data = self._held[direction].popitem()
                    with suppress(OSError):
                        sink.sendall(data)
        self._flowing.set()

    def _accept(self):
        while True:
            holder, _ = self._listener.accept()
            owner = socket.create_connection(("127.0.0.1", self._port))
            for pump in ((holder, owner, "to owner"), (owner, holder, "from owner")):
                threading.Thread(target=self._pump, args=pump, daemon=True).start()

    def _pump(self, source, sink, direction):
        held = self._held[direction]
        with suppress(OSError):
            while data := source.recv(1 << 16):
                with self._locks[direction]:
                    count = min(len(data), self._allowed[direction])
                    self._allowed[direction] -= count
                    sink.sendall(data[:count])
                    if data[count:]:
                        held.setdefault(sink, bytearray()).extend(data[count:])
                if data[count:] and direction == "from owner":
                    self._flowing.wait()  # so that the rest of a long read has yet to leave the owner's memory
        if sink not in held:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_WR)
