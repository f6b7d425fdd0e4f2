"""Models that serve copies. tests/go has the races between their readers and updates."""

import time

import numpy as np
import pytest

from monarch_rdma import BufferDroppedError, StateDictBuffer
from support import MIB, PATIENCE

TRAINER = """
import numpy as np
state = {"w": np.zeros(size), "strided": np.zeros((6, 4))[::2].T}
weights = StateDictBuffer(state, snapshots=n)

def step(value):
    with weights.updating():
        for array in state.values():
            array.fill(value)

weights
"""

READER = """
import numpy as np
state, seen = {"w": np.empty(size), "strided": np.empty((4, 3))}, -1
while seen < last:
    seen = weights.read_into(state, timeout=PATIENCE).get()
    assert all(array.min() == seen == array.max() for array in state.values())
seen
"""


def values(weights):
    version, state = weights.read().get()
    return version, {value for array in state.values() for value in np.unique(array)}


def test_readers_get_the_last_copy_during_an_update_and_after_a_failed_one(owner, route):
    weights = owner(TRAINER, size=MIB, n=2)
    assert (weights.transport, values(weights)) == (route, (0, {0}))
    owner("step(1); update = weights.updating(version=10); update.__enter__(); state['w'].fill(2); None")
    assert (weights.version, values(weights)) == (1, (1, {1}))
    owner("update.__exit__(OSError, OSError(), None)")
    assert values(weights) == (1, {1})
    waiting = weights.wait(2)
    owner("step(3)")
    assert (waiting.get(), values(weights)) == (2, (2, {3}))
    with pytest.raises(ValueError, match="read-only"):
        weights.write_from({"w": np.ones(MIB), "strided": np.ones((4, 3))})
    owner("weights.drop().get()")
    with pytest.raises(BufferDroppedError):
        weights.read().get()


def test_frozen_reader_holds_up_no_update_and_finishes_when_it_resumes(owner, route, spawn):
    size, last = MIB, 1000
    weights, reader, version = owner(TRAINER, size=size, n=1), spawn(route), 0
    reader("import numpy")
    reader.start(READER, weights=weights, size=size, last=last)
    deadline = time.monotonic() + PATIENCE
    while weights.version == version:  # until it has been caught inside the only copy
        assert time.monotonic() < deadline
        reader.resume()
        time.sleep(0.02)
        reader.freeze()
        owner("step(version)", version=(version := version + 1))
    assert values(weights) == (version, {version})
    reader.resume()
    owner("with weights.updating(version=last): [array.fill(last) for array in state.values()]", last=last)
    assert reader.finish() == last
    owner("weights.drop().get()")


@pytest.mark.host_only
def test_arrays_come_back_as_arrays_rounded_as_numpy_would():
    state = {"tie": np.array([1 + 2**-11 + 2**-40]), "reversed": np.arange(4, dtype="float32")[::-1]}
    with StateDictBuffer(state, dtype=np.float16, snapshots=1) as weights:
        for key, got in weights.read().get()[1].items():
            assert got.tobytes() == state[key].astype(np.float16).tobytes()
