"""examples/read_model, which is Go, reads from owners in Python."""

import os

import pytest

from monarch_rdma import StateDictBuffer, publish
from support import ROOT, environment, run

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(900)]

RANK = """
import numpy as np
rows = np.zeros((3, 2), np.int64)
weights = StateDictBuffer({"layer": {"w": TensorShard(rows, (6, 2), (first, 0))}, "name": "tiny"})

def step(version):
    with weights.updating(version=version):
        for row in range(3):
            rows[row] = version, first + row
            time.sleep(0.001)

step(1)
weights
"""
TRAIN = """
for version in range(2, 100_000):
    step(version)
    merged.wait(version).get()
"""


def test_go_program_reads_rows_of_two_training_ranks_at_one_version(spawn, tmp_path):
    run("go", "build", "-o", tmp_path / "read_model", "./examples/read_model", cwd=ROOT, env=os.environ)
    ranks = spawn(), spawn()
    merged = StateDictBuffer.merge(rank(RANK, first=first) for rank, first in zip(ranks, (0, 3), strict=True))
    publish(merged, tmp_path / "handle")
    for rank in ranks:
        rank.start(TRAIN, merged=merged)
    for route in ("memory", "tcp") * 2:
        least = merged.wait(merged.version + 1).get()
        done = run(tmp_path / "read_model", tmp_path / "handle", "layer.w", "1", "5", env=environment(route))
        version = int(done.stdout.split()[1])
        assert version >= least
        assert done.stdout.splitlines() == [f"version {version}", *(f"{version} {row}" for row in range(1, 5))]
