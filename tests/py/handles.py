"""One handle of each kind, and how to tell that a copy of it reaches the same memory."""

import numpy as np

from monarch_rdma import RDMAAction, RDMABuffer, RDMAInbox, RDMASignal, StateDictBuffer, TensorBuffer, TensorShard
from support import read

GRID = np.arange(60, dtype=np.int32).reshape(6, 10)


def signal_at(count):
    RDMAAction().signal(signal := RDMASignal(), count).submit().get()
    return signal


def rows(start):
    return StateDictBuffer({"w": TensorShard(GRID[start : start + 3].copy(), GRID.shape, (start, 0))})


# How an owner makes each, and what `contents` gives.
KINDS = {
    "buffer": (lambda: RDMABuffer(bytearray(b"abcdef")), b"abcdef"),
    "slice": (lambda: RDMABuffer(bytearray(b"abcdef"))[2:4], b"cd"),
    "empty tensor": (lambda: TensorBuffer(GRID[:0]), []),
    "read-only buffer": (lambda: RDMABuffer(bytearray(b"abc"), readonly=True), b"abc"),
    "signal": (lambda: signal_at(3), 3),
    "inbox": (RDMAInbox, "takes messages"),
    "tensor": (lambda: TensorBuffer(GRID.copy().T), GRID.T.tolist()),
    "view": (lambda: TensorBuffer(GRID.copy())[1:4, 8:2:-2], GRID[1:4, 8:2:-2].tolist()),
    "empty view": (lambda: TensorBuffer(GRID.copy())[:2, 4:4], [[], []]),
    "read-only tensor": (lambda: TensorBuffer(GRID.copy(), readonly=True), GRID.tolist()),
    "model": (lambda: StateDictBuffer({"w": GRID.copy()}, version=4), (4, {"w": GRID.tolist()})),
    "empty model": (lambda: StateDictBuffer({}), (0, {})),
    "read-only model": (lambda: StateDictBuffer({"w": GRID[0]}, readonly=True), (0, {"w": GRID[0].tolist()})),
    "merged model": (lambda: StateDictBuffer.merge([rows(3), rows(0)]), (0, {"w": GRID.tolist()})),
    "model with values": (lambda: StateDictBuffer({"w": GRID[0], "n": 7}), (0, {"w": GRID[0].tolist(), "n": 7})),
}


def make(owner, kind):
    """Returns the handle, which the owner knows as `handle`, and its contents."""
    return owner("from handles import KINDS; handle = KINDS[kind][0](); handle", kind=kind), KINDS[kind][1]


def contents(handle):
    if isinstance(handle, RDMABuffer):
        return read(handle)
    if isinstance(handle, RDMASignal):
        return handle.wait(0).get()
    if isinstance(handle, RDMAInbox):
        return RDMAAction().notify(handle, b"").submit().get() or "takes messages"
    if isinstance(handle, TensorBuffer):
        return handle.read().get().tolist()
    version, state = handle.read().get()
    return version, {key: np.asarray(value).tolist() for key, value in state.items()}
