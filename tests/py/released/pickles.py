"""Looks into pickles of handles, and makes the golden ones.

To record a release's: `unshare --uts sh -c 'hostname trainer; python pickles.py' > golden/COMMIT.json`, with that
release first on PYTHONPATH. The owner is gone once they are written, so their keys open nothing.
"""

import io
import json
import pickle
import pickletools

PROTOCOLS = (2, 3, 4, 5)


def format_version(pickled):
    """The newest format among the handles in a pickle, found without the package."""
    versions = []

    class Handle:
        def __new__(cls, *_):
            return super().__new__(cls)

        def __setstate__(self, state):
            versions.append(state[0] if isinstance(state, tuple) else state[4])

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            return Handle if module.startswith("monarch_rdma") else super().find_class(module, name)

    Reader(io.BytesIO(pickled)).load()
    return max(versions, default=0)


def outline(pickled):
    """A pickle's instructions, without the bytes of its handles, which differ from run to run."""
    steps = [(op.name, argument) for op, argument, _ in pickletools.genops(pickled) if op.name != "FRAME"]
    return ["a handle" if "MRD" in str(argument) else (name, argument) for name, argument in steps]


def facts(thing):
    """What the public API says about a handle or an exception, without connecting."""
    import monarch_rdma

    found = {"class": type(thing).__name__}
    if isinstance(thing, Exception):
        return found | {"message": str(thing), "failures": [[i, facts(error)] for i, error in thing.failures]}
    found["owner"] = thing.owner
    if isinstance(thing, monarch_rdma.RDMABuffer):
        found |= {"size": thing.size(), "bytes": thing.to_bytes().hex()}
    elif isinstance(thing, monarch_rdma.TensorBuffer):
        found |= {"shape": list(thing.shape), "dtype": str(thing.dtype), "nbytes": thing.nbytes}
    elif isinstance(thing, monarch_rdma.StateDictBuffer):
        found["tensors"] = [[key, facts(tensor)] for key, tensor in thing.items()]
    return found


def samples():
    """One of everything that pickles."""
    import numpy as np
    import torch

    import monarch_rdma as rdma

    buffer, grid = rdma.RDMABuffer(bytearray(64)), rdma.TensorBuffer(np.zeros((4, 6), np.int16).T)
    tied = torch.zeros(2, 3)
    model = rdma.StateDictBuffer({"embed": tied, "head": tied, "steps": torch.tensor(7)})
    error = rdma.RDMAError("2 operations failed")
    error.failures = [(0, rdma.BufferDroppedError("dropped")), (3, rdma.RDMATimeoutError("late"))]
    later = {}
    if hasattr(rdma, "TensorShard"):
        halves = [rdma.TensorShard(np.zeros((2, 3)), (4, 3), (at, 0)) for at in (0, 2)]
        later = {
            "scalar": grid[1, 2],
            "empty view": grid[:0],
            "module": rdma.StateDictBuffer(torch.nn.Linear(2, 3), readonly=True, version=7),
            "state with values": rdma.StateDictBuffer({"w": [np.zeros(2)], "groups": {0: (1.5, "a", b"b", None)}}),
            "sharded state dict": rdma.StateDictBuffer.merge(rdma.StateDictBuffer({"w": half}) for half in halves),
        }
    return later | {
        "buffer": buffer,
        "slice": buffer[8:24],
        "read-only buffer": rdma.RDMABuffer(bytearray(8), readonly=True),
        "shared buffer": rdma.RDMABuffer(rdma.shared_bytes(4096)),
        "signal": rdma.RDMASignal(),
        "array": grid,
        "view": grid[1:5:2, None, ::-1],
        "tensor": rdma.TensorBuffer(torch.zeros(2, 3, dtype=torch.bfloat16)),
        "empty tensor": rdma.TensorBuffer(torch.zeros(0, 3)),
        "state dict": model,
        "converted state dict": rdma.StateDictBuffer({"w": torch.zeros(3)}, dtype=torch.float16),
        "merged state dict": rdma.StateDictBuffer.merge([model, rdma.StateDictBuffer({"bias": torch.zeros(2)})]),
        "error": error,
    }


if __name__ == "__main__":
    recorded = {
        name: {"facts": facts(thing), "pickles": {p: pickle.dumps(thing, p).hex() for p in PROTOCOLS}}
        | ({"bytes": thing.to_bytes().hex()} if hasattr(thing, "to_bytes") else {})
        for name, thing in samples().items()
    }
    print(json.dumps(recorded, indent=1))
