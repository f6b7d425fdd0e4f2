"""A holder's reads and writes of a model: the plans that it keeps, and its steps in Python."""

import asyncio
import gc
import re
import threading
import weakref

import numpy as np
import pytest

from monarch_rdma import BufferDroppedError, PeerUnreachableError, RDMATimeoutError, StateDictBuffer
from support import MIB, PATIENCE, run_script

GRID = np.arange(16.0).reshape(4, 4)

FOLLOWED = """
import numpy as np
state = {"w": np.arange(16.0).reshape(4, 4), "step": 0}
weights = StateDictBuffer(state)
weights
"""


@pytest.fixture
def weights(owner):
    with owner("import numpy as np; StateDictBuffer({'w': grid})", grid=GRID) as weights:
        yield weights


@pytest.fixture
def followed(owner):
    with owner(FOLLOWED) as weights:
        yield weights


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="torch is not installed")


def read_twice(weights, state):
    """So that the second uses the plan of the first. Leaves zeros."""
    for _ in range(2):
        weights.read_into(state).get()
        assert state["w"].tolist() == GRID.tolist()
        state["w"][...] = 0


def test_read_follows_an_array_that_is_replaced_or_laid_out_anew(weights):
    old = np.zeros((4, 4))
    read_twice(weights, state := {"w": old})
    for new in (np.zeros((4, 4)), np.zeros((8, 8))[::2, ::-2]):
        state["w"] = new
        weights.read_into(state).get()
        assert (new.tolist(), old.any()) == (GRID.tolist(), False)
    weights.read_into({"w": old.T}).get()  # the same address and shape
    assert old.tolist() == GRID.T.tolist()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda array: array.setflags(write=False) or array, "read-only"),
        (lambda array: array.view(np.int64), "int64"),
        (lambda array: array.view(">f8"), "f8"),
        (lambda array: array.reshape(2, 8), r"\b8\b"),
        (lambda array: array[:2], r"\b2\b"),
        (np.ma.masked_array, "masked"),
    ],
)
def test_array_at_the_same_address_is_checked_again(weights, change, problem):
    read_twice(weights, {"w": (array := np.zeros((4, 4)))})
    with pytest.raises(ValueError, match=f"w: .*{problem}"):
        weights.read_into({"w": change(array)})
    assert not array.any()


def test_plan_is_not_taken_for_another_key_direction_or_strictness(owner):
    weights, array = owner("import numpy as np; StateDictBuffer({'a': np.ones(2), 'b': np.full(2, 2.0)})"), np.zeros(2)
    for key, value in ("a", 1), ("b", 2), ("a", 1):
        weights.read_into({key: array}, strict=False).get()
        assert array[0] == value
    with pytest.raises(ValueError, match="b: missing"):
        weights.read_into({"a": array})
    array[:] = 7
    weights.write_from({"a": array}, strict=False).get()
    assert weights["a"].read().get()[0] == 7


def test_array_that_is_freed_and_made_again_gets_the_bytes(owner):
    weights = owner("import numpy as np; StateDictBuffer({'w': np.full(33 * MIB, 7, np.uint8)})")
    for _ in range(3):  # malloc maps and unmaps each one, mostly at one address
        array = np.zeros(33 * MIB, np.uint8)
        weights.read_into({"w": array}).get()
        assert array.min() == 7
        del array


@pytest.mark.parametrize("method", ["read_into", "write_from"])
@pytest.mark.parametrize("more", [{}, {"step": 0}], ids=["tensors", "with a plain value"])
def test_plan_keeps_no_array_alive(weights, followed, method, more):
    gc.disable()
    try:
        array = np.zeros((4, 4))
        futures = [getattr(followed if more else weights, method)({"w": array} | more) for _ in range(2)]
        assert [future.exception() for future in futures] == [None, None]
        alive = weakref.ref(array)
        del array
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.host_only
def test_read_follows_a_tensor_that_has_moved_and_refuses_one_that_is_freed(weights, torch):
    state = {"w": (tensor := torch.zeros(4, 4, dtype=torch.float64))}
    read_twice(weights, state)
    old = tensor.detach()
    for move in (lambda: setattr(tensor, "data", old.clone()), tensor.share_memory_, tensor.t_):
        move()
        read_twice(weights, state)
    state["w"] = old
    read_twice(weights, state)
    old.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"w: .*without storage"):
        weights.read_into(state)
    old.untyped_storage().resize_(128)
    read_twice(weights, state)
    old.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match=r"w: .*without storage"):
        weights.read_into(state)


@pytest.mark.host_only
def test_plan_that_is_used_again_tells_autograd_guards_its_tensor_and_then_lets_it_go(owner, torch):
    weights = owner("import numpy as np; weights = StateDictBuffer({'w': grid}); weights", grid=GRID)
    read_twice(weights, state := {"w": torch.zeros(4, 4, dtype=torch.float64)})
    with pytest.raises(ValueError, match=r"w: .*negated"):
        weights.read_into({"w": state["w"]._neg_view()})
    before = state["w"]._version
    owner("block = weights.updating(); block.__enter__()")
    reading = weights.read_into(state)
    with pytest.raises(RuntimeError, match="cannot resize"):
        state["w"].untyped_storage().resize_(0)
    owner("block.__exit__(None, None, None)")
    assert (reading.get(), state["w"]._version > before, state["w"].tolist()) == (1, True, GRID.tolist())
    alive = weakref.ref(state.pop("w").untyped_storage())
    assert alive() is None


def test_plan_for_a_followed_owner_finds_its_new_tensors_and_refuses_its_new_keys(owner):
    weights = owner(
        """
        import numpy as np
        class Model(dict):
            def state_dict(self): return dict(self)
            def load_state_dict(self, state): self.update(state)
        weights = StateDictBuffer(model := Model(w=grid.copy()))
        weights
    """,
        grid=GRID,
    )
    read_twice(weights, state := {"w": np.zeros((4, 4))})
    owner("with weights.updating(): model['w'] = -grid")
    assert (weights.read_into(state).get(), state["w"].tolist()) == (1, (-GRID).tolist())
    for change, problem in ("model['step'] = 1", "step: missing"), ("del model['step']; model['w'] = grid[:2]", "w: "):
        owner(f"with weights.updating(): {change}")
        for _ in range(2):
            with pytest.raises(ValueError, match=problem):
                weights.read_into(state).get()


@pytest.mark.parametrize("method", ["read_into", "write_from"])
def test_mismatch_with_a_followed_owner_is_raised_at_the_call_even_during_an_update(owner, followed, method):
    owner("block = weights.updating(); block.__enter__()")
    with pytest.raises(ValueError, match="do not match") as caught:
        getattr(followed, method)({"w": np.zeros(3), "extra": np.zeros(1)}, timeout=10 * PATIENCE)
    assert {line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]} == {"w", "extra", "step"}
    owner("block.__exit__(None, None, None)")


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("method", ["read_into", "write_from"])
def test_key_that_is_newer_than_the_handle_is_moved(owner, followed, method, strict):
    owner("with weights.updating(): state['new'] = np.ones(2); del state['step']")
    ours = {"w": GRID.copy(), "new": np.zeros(2)}
    getattr(followed, method)(ours, strict=strict).get()
    assert ours["new"].tolist() == owner("state['new'].tolist()")


def test_failures_of_a_read_with_steps_come_through_its_future(route, spawn):
    weights = (owner := spawn(route))(FOLLOWED)
    owner("block = weights.updating(); block.__enter__()")
    assert isinstance(weights.read(timeout=0.1).exception(), RDMATimeoutError)
    owner("block.__exit__(None, None, None); weights.drop().get()")
    assert isinstance(weights.read().exception(), BufferDroppedError)
    owner.kill()
    assert isinstance(weights.read().exception(), PeerUnreachableError)


@pytest.mark.host_only
def test_asking_a_slow_owner_for_its_keys_counts_towards_the_timeout(route, spawn):
    weights = (owner := spawn(route))(FOLLOWED)
    owner("with weights.updating(): state['new'] = np.ones(2)")
    owner("block = weights.updating(); block.__enter__()")
    owner.freeze()
    threading.Timer(0.5, owner.resume).start()
    with pytest.raises(RDMATimeoutError) as caught:
        weights.read_into({"w": GRID.copy(), "new": np.zeros(2), "step": 0}, timeout=1.25).get()
    assert not re.search(r"after 1\.2\d*s with no version", str(caught.value))


class Object:
    def __init__(self, error=None):
        self.state, self.error, self.loaded = {"w": np.zeros((4, 4)), "step": None}, error, threading.Event()

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        if self.error:
            raise self.error
        self.state = state
        self.loaded.set()


def test_object_is_loaded_with_nobody_waiting_or_holding_the_future(owner, followed):
    owner("block = weights.updating(); block.__enter__()")
    StateDictBuffer.from_bytes(followed.to_bytes()).read_into(ours := Object())
    gc.collect()
    owner("state['step'] = 5; state['new'] = np.ones(2); block.__exit__(None, None, None)")
    assert ours.loaded.wait(PATIENCE)
    assert (ours.state["step"], ours.state["w"].tolist(), ours.state["new"].tolist()) == (5, GRID.tolist(), [1, 1])


def test_loop_runs_on_while_an_awaited_read_waits_and_loads(owner, followed):
    class Slow(Object):
        def load_state_dict(self, state):
            assert asyncio.run_coroutine_threadsafe(asyncio.sleep(0, True), self.loop).result(PATIENCE)
            super().load_state_dict(state)

    async def main():
        (ours := Slow()).loop = asyncio.get_running_loop()
        owner("block = weights.updating(); block.__enter__()")
        reading = asyncio.gather(followed.read_into(ours), followed.read())
        await asyncio.sleep(0.05)
        owner("state['step'] = 5; block.__exit__(None, None, None)")
        version, (_, tree) = await reading
        return version, ours.state["step"], tree["step"]

    assert asyncio.run(main()) == (1, 5, 5)


def test_what_load_state_dict_raises_is_the_futures_error(followed):
    with pytest.raises(KeyError, match="unwelcome"):
        followed.read_into(Object(KeyError("unwelcome"))).get()
    assert followed.read_into(Object()).get() == 0


AT_EXIT = """
import atexit
class Object:
    def state_dict(self): return {{}}
    def load_state_dict(self, state):
        loading.set()
        time.sleep(0.2)
        print("loaded", state["w"].sum())
weights, loading = StateDictBuffer.from_bytes({handle!r}), threading.Event()
"""


@pytest.mark.parametrize(
    ("ending", "printed"),
    [
        ("weights.read_into(Object()); loading.wait()", "loaded 120.0\n"),
        ("atexit.register(lambda: weights.read_into(Object()).get())", "loaded 120.0\n"),
        ("atexit.register(lambda: weights.read_into(Object()).get()); weights.read().get()", "loaded 120.0\n"),
        ("own = StateDictBuffer({'step': 1}); (block := own.updating()).__enter__(); own.read_into(Object())", ""),
    ],
    ids=["while loading", "first read in atexit", "later read in atexit", "while waiting"],
)
@pytest.mark.parametrize("route", ["memory"], indirect=True)
@pytest.mark.host_only
def test_exit_is_clean_and_never_cuts_a_load_short(followed, ending, printed):
    done = run_script("import numpy" + AT_EXIT.format(handle=followed.to_bytes()) + ending)
    assert (done.stdout, done.stderr) == (printed, "")
