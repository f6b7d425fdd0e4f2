"""The ceiling between two hosts: a blocking socket for each core, with TCP_NODELAY and otherwise the system's defaults.

A piece is one system call, without the interpreter's lock, so Python costs little in bulk. It is used for nothing else.
"""

from __future__ import annotations

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from monarch_rdma._bench import arrays

from . import network

LANES = len(os.sched_getaffinity(0))
Pieces = list[memoryview]


def _share(tensors: list[Any], lane: int) -> Pieces:
    """A lane's part of all the tensors' bytes, taken end to end."""
    total, pieces = sum(tensor.nbytes for tensor in tensors), []
    start, end = total * lane // LANES, total * (lane + 1) // LANES
    for tensor in tensors:
        pieces.append(arrays.view(tensor)[max(start, 0) : max(end, 0)])
        start, end = start - tensor.nbytes, end - tensor.nbytes
    return [piece for piece in pieces if len(piece)]


def _move(stream: socket.socket, pieces: Pieces, send: bool) -> None:
    for piece in pieces:
        while len(piece):
            count = stream.send(piece) if send else stream.recv_into(piece, 0, socket.MSG_WAITALL)
            if not count:
                raise EOFError("the other end closed its socket")
            piece = piece[count:]


def _answer(stream: socket.socket, pieces: Pieces) -> None:
    with stream:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while request := stream.recv(1):
            _move(stream, pieces, send=request == b"r")
            if request == b"w":
                stream.sendall(request)


def serve(tensors: list[Any]) -> tuple[str, int]:
    """Serves one `Client`, until that closes. Returns the address."""
    door = socket.create_server((network.own_address(), 0))

    def accept() -> None:
        with door:
            for _ in range(LANES):
                stream = door.accept()[0]
                threading.Thread(target=_answer, args=(stream, _share(tensors, stream.recv(1)[0])), daemon=True).start()

    address: tuple[str, int] = door.getsockname()
    threading.Thread(target=accept, daemon=True).start()
    return address


class Client:
    def __init__(self, address: tuple[str, int], tensors: list[Any], write: bool) -> None:
        self._write, self._threads = write, ThreadPoolExecutor(LANES)
        self._lanes = [(socket.create_connection(address), _share(tensors, lane)) for lane in range(LANES)]
        for lane, (stream, _) in enumerate(self._lanes):
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.sendall(bytes([lane]))

    def _exchange(self, stream: socket.socket, pieces: Pieces) -> None:
        stream.sendall(b"w" if self._write else b"r")
        _move(stream, pieces, send=self._write)
        if self._write:
            _move(stream, [memoryview(bytearray(1))], send=False)

    def move(self) -> None:
        others = [self._threads.submit(self._exchange, *lane) for lane in self._lanes[1:]]
        self._exchange(*self._lanes[0])
        for other in others:
            other.result()

    def close(self) -> None:
        self._threads.shutdown()
        for stream, _ in self._lanes:
            stream.close()
