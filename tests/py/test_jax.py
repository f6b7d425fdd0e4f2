"""JAX's arrays, which are taken through DLPack. JAX runs only in a peer, since its threads would break our forks."""

from importlib.util import find_spec

import pytest

from monarch_rdma import BufferDroppedError, StateDictBuffer
from states import picture, problems
from support import Peer

pytestmark = [pytest.mark.host_only, pytest.mark.skipif(not find_spec("jax"), reason="jax is not installed")]
np = pytest.importorskip("numpy", reason="numpy is not installed")
pytest.importorskip("ml_dtypes", reason="ml_dtypes is not installed")


@pytest.fixture(scope="module")
def jax():
    peer = Peer()
    peer("os.environ['JAX_PLATFORMS'] = 'cpu'; import jax, jax.numpy as jnp, numpy as np")
    yield peer
    peer.kill()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_new_arrays_are_served_at_each_step(jax, dtype):
    before = jax("stats()['buffers']")
    jax("state = {'w': jnp.arange(6, dtype=dtype).reshape(2, 3)}; weights = StateDictBuffer(state)", dtype=dtype)
    jax("step = jax.jit(lambda w: w + 1, donate_argnums=0); None")
    weights, ours = jax("weights"), {"w": np.zeros((2, 3), dtype)}
    for version, update in enumerate(
        [
            "with weights.updating(): state['w'] = step(state['w'])",
            "with weights.updating({'w': state['w'] + 1}): pass",
        ],
        1,
    ):
        jax(update)
        assert weights.read_into(ours).get() == version
        assert picture(ours["w"]) == picture(np.arange(version, 6 + version).reshape(2, 3).astype(dtype))
    assert picture(weights.read().get()[1]) == picture(ours)
    assert not jax("'torch' in sys.modules")
    assert isinstance(weights["w"].read().exception(), BufferDroppedError)
    assert jax("stats()['buffers']") == before + 2


def test_array_that_is_donated_outside_an_update_is_still_served_as_it_was(jax):
    weights = jax("w = jnp.zeros(100_000); StateDictBuffer({'w': w})")
    jax("jax.jit(lambda w: w + 1, donate_argnums=0)(w).block_until_ready(); None")
    assert not weights.read().get()[1]["w"].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_arrays_are_sources_but_never_destinations(jax, dtype):
    theirs = jax("state = {'w': jnp.ones(2, dtype)}; StateDictBuffer(state)", dtype=dtype)
    with pytest.raises(ValueError, match="read-only"):
        theirs.write_from({"w": np.zeros(2, dtype)})
    with StateDictBuffer(ours := {"w": np.zeros(2, dtype)}) as weights:
        assert "read-only" in problems(jax, "weights.read_into(state)", weights=weights)["w"]
        jax("weights.write_from(state).get()")
    assert ours["w"].tolist() == [1, 1]


def test_shards_are_followed_and_converted(jax):
    jax("shards = lambda n: {t: TensorShard(jnp.full(2, n, t), (2,), (0,)) for t in ('float32', 'bfloat16')}; None")
    weights = jax("weights = StateDictBuffer(shards(1), dtype=jnp.float16); weights")
    jax("with weights.updating(shards(2)): pass")
    weights.read_into(ours := {key: np.zeros(2, "f2") for key in weights}).get()
    assert [array.tolist() for array in ours.values()] == [[2, 2], [2, 2]]
