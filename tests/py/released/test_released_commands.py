"""Today's `inspect` and `pull`, on the model of a released owner."""

import pytest

from commands import command, inspect, saved
from monarch_rdma import publish
from releases import COMMITS, RELEASES

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(900)]


@pytest.mark.parametrize("release", RELEASES, ids=COMMITS)
def test_a_released_owners_model_is_shown_and_saved(release, spawn, tmp_path):
    pytest.importorskip("safetensors", "0.8", reason="safetensors 0.8 is not installed")
    owner, path, file = spawn(wrapper=release.wrapper), tmp_path / "weights", tmp_path / "model"
    publish(owner("import numpy as np; w = np.zeros(3, 'uint8'); weights = StateDictBuffer({'w': w}); weights"), path)
    owner("with weights.updating(): w[:] = 7")
    text = inspect(path)
    assert text.startswith("version 1: 1 tensor, 3 B, 1 rank\n")
    assert "replicas unknown: rank 0 runs an older monarch_rdma" in text
    command("pull", path, file)
    assert saved(file) == ({"format": "pt", "version": "1"}, {"w": ("U8", [3], b"\7\7\7")})
