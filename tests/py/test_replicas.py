"""Replicas of numpy arrays, with and without snapshots."""

import asyncio
import copy
import logging
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from monarch_rdma import (
    BufferDroppedError,
    PeerUnreachableError,
    RDMATimeoutError,
    Replica,
    StateDictBuffer,
    TensorShard,
    UnsupportedTypeError,
    lookup,
    stats,
)
from states import one_route, problems
from support import PATIENCE, eventually, run_script

over_tcp = pytest.mark.parametrize("route", [pytest.param("tcp", marks=pytest.mark.host_only)], indirect=True)

TRAINER = """
import numpy as np
state = {"w": np.zeros((300, 700), "float32"), "b": np.zeros(700, "float32"), "steps": np.zeros((), "int64")}
def fill(seed):
    for key in "wb":
        state[key][...] = np.random.default_rng(seed).standard_normal(state[key].shape)
    state["steps"][...] = seed
def step(seed):
    with weights.updating():
        fill(seed)
fill(seed)
weights = StateDictBuffer(state, version=version, snapshots=snapshots)
if path:
    publish(weights, path)
weights
"""


def train(peer, snapshots=0, seed=1, version=0, path=None):
    return peer(TRAINER, snapshots=snapshots, seed=seed, version=version, path=path and str(path))


def expected(seed):
    shapes = {"w": (300, 700), "b": (700,)}
    floats = {
        key: np.random.default_rng(seed).standard_normal(shape).astype("float32") for key, shape in shapes.items()
    }
    return floats | {"steps": np.array(seed)}


def blank():
    return {key: np.zeros_like(array) for key, array in expected(0).items()}


def assert_same(state, wanted):
    assert {key: array.tobytes() for key, array in state.items()} == {key: wanted[key].tobytes() for key in state}


def moved():
    return sum(stats()["bytes"].values())


@pytest.fixture(params=[0, 2], ids=["live", "snapshots"])
def snapshots(request):
    return request.param


def test_pull_follows_versions_and_moves_nothing_twice(owner, snapshots):
    state = blank()
    with Replica(train(owner, snapshots), state) as replica:
        assert (replica.version, replica.unread, replica.unwritten) == (None, [], [])
        assert replica.pull().get() == replica.version == 0
        assert_same(state, expected(1))
        before = moved()
        assert replica.pull().get() == 0
        assert moved() == before

        waiting = replica.pull(2)
        owner("step(2)")
        assert not waiting.done()
        assert replica.version == 0
        owner("step(3)")
        assert waiting.get() == replica.version == 2
        assert_same(state, expected(3))


def test_slices_of_any_layout_are_renamed_and_cast(owner, snapshots):
    columns, half = np.zeros((200, 300), "float64").T, np.zeros(700, "float16")
    state = {"my.w": TensorShard(columns, (300, 700), (0, 100)), "my.b": half}
    with Replica(train(owner, snapshots), state, rename=lambda key: None if key == "steps" else f"my.{key}") as replica:
        assert replica.unread == ["steps"]
        for version, seed in enumerate([1, 2]):
            assert replica.pull(version).get() == version
            wanted = expected(seed)
            assert_same(
                {"w": columns, "b": half}, {"w": wanted["w"][:, 100:300].astype("f8"), "b": wanted["b"].astype("f2")}
            )
            owner("step(2)")


def test_fetch_leaves_the_state_alone_until_apply(owner, snapshots):
    state = blank()
    with Replica(train(owner, snapshots), state) as replica:
        with pytest.raises(ValueError, match="nothing to apply"):
            replica.apply()
        assert replica.pull().get() == 0
        for version, seed in [(1, 2), (2, 3)]:
            owner(f"step({seed})")
            assert replica.fetch(version).get() == version
            assert replica.version == version - 1
            assert_same(state, expected(seed - 1))
            assert replica.apply() == replica.version == version
            assert_same(state, expected(seed))
        before = moved()
        assert replica.fetch().get() == replica.apply() == 2
        assert moved() == before


@pytest.mark.host_only
def test_only_an_array_that_was_replaced_is_read_again(owner, snapshots):
    state = blank()
    with Replica(train(owner, snapshots), state) as replica:
        replica.pull().get()
        for _ in range(3):
            del state["b"]  # so that the new one is likely to get its address
            state["b"] = np.zeros(700, "float32")
            state["steps"] = state.pop("steps")
            before = moved()
            assert replica.pull().get() == 0
            assert moved() - before == state["b"].nbytes
            assert_same(state, expected(1))


@one_route
def test_strict_refuses_what_would_be_left_stale(owner):
    weights, state = train(owner), blank() | {"extra": np.zeros(3), "note": "mine"}
    with pytest.raises(ValueError, match="note: missing in the owner"):
        Replica(weights, state)
    del state["note"]
    with pytest.raises(ValueError, match="extra: nothing in the owner fills it"):
        Replica(weights, state)
    with Replica(weights, state, strict=False) as replica:
        assert replica.unwritten == ["extra"]
    for wrong, problem in [
        ({"w": np.zeros((700, 300), "float32")}, r"w: shape \(700, 300\) here, \(300, 700\) in the owner"),
        ({"steps": np.zeros((), "int32")}, "steps: dtype int32 here, int64 in the owner"),
    ]:
        with pytest.raises(ValueError, match=problem):
            Replica(weights, wrong)
    with pytest.raises(ValueError, match="both w and b are renamed"):
        Replica(weights, blank(), rename=lambda key: "w" if key == "b" else key)


@one_route
def test_replica_outlives_a_trainer_that_restarts_at_the_same_number(route, spawn, tmp_path, snapshots):
    path, state, first, second = tmp_path / "weights", blank(), spawn(route), spawn(route)
    handle = train(first, snapshots, seed=1, version=5, path=path)
    with Replica(lambda: lookup(path), state) as replica, Replica(handle, blank()) as fixed:
        assert replica.pull().get() == 5
        first.kill()
        with pytest.raises(PeerUnreachableError):
            fixed.pull().get()
        with pytest.raises(RDMATimeoutError, match="has not returned"):
            replica.pull(timeout=0.2).get()
        assert replica.version == 5
        train(second, snapshots, seed=9, version=5, path=path)
        assert replica.pull().get() == 5
        assert_same(state, expected(9))


@one_route
def test_close_ends_a_pull_that_waits(owner):
    weights = train(owner)
    replica = Replica(weights, blank())
    waiting, queued = replica.pull(7), replica.pull()
    replica.close()
    for future in (waiting, queued):
        with pytest.raises(ValueError, match="closed"):
            future.get()
    with pytest.raises(ValueError, match="closed"):
        replica.pull()
    with Replica(weights, blank()) as other:
        owner("weights.drop().get()")
        with pytest.raises(BufferDroppedError):
            other.pull().get()


@pytest.mark.host_only
def test_plain_values_and_new_keys_follow_the_owner():
    theirs = {"nested": {"w": np.arange(4.0)}, "step": 1}
    weights, ours = StateDictBuffer(theirs), {"w": np.zeros(4), "step": 0}
    with Replica(weights, ours, rename=lambda key: key.removeprefix("nested.")) as replica:
        replica.pull().get()
        assert (ours["w"].tolist(), ours["step"]) == ([0, 1, 2, 3], 1)
        with weights.updating():
            theirs.update(step=2, more=np.ones(2), nested={"w": np.full(4, 7.0)})
        assert replica.pull().get() == 1
        assert (ours["w"].tolist(), ours["step"], replica.unread) == ([7] * 4, 2, ["more"])


@pytest.mark.host_only
@pytest.mark.parametrize("number", [3, 5, 9])
@pytest.mark.parametrize("call", ["pull", "fetch"])
def test_waiting_replica_takes_a_new_trainer_at_any_number(snapshots, number, call):
    def restart(seed, version):
        handles.append(StateDictBuffer(expected(seed), version=version, snapshots=snapshots))
        handles[-2].drop().get()

    handles, state = [StateDictBuffer(expected(1), version=5, snapshots=snapshots)], blank()
    with Replica(lambda: handles[-1], state) as replica:
        replica.pull().get()
        waiting = getattr(replica, call)(6)
        restart(2, number)
        if number < 6:
            with pytest.raises(TimeoutError):
                waiting.get(0.05)
            assert replica.version == 5
            with handles[-1].updating(version=6):
                pass
        assert waiting.get() == max(number, 6) == (replica.version if call == "pull" else replica.apply())
        assert_same(state, expected(2))
        restart(3, number)
        assert getattr(replica, call)().get() == number == (replica.version if call == "pull" else replica.apply())
        assert_same(state, expected(3))
    handles[-1].drop().get()


@pytest.mark.host_only
def test_function_is_called_again_after_its_own_timeout_but_not_after_another_error():
    def find():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    first, state = StateDictBuffer(expected(1)), blank()
    with StateDictBuffer(expected(2)) as second:
        answers = [first, KeyError("no such name"), "a path", first, TimeoutError(), second]
        with Replica(find, state) as replica:
            replica.pull().get()
            first.drop().get()
            assert [type(replica.pull().exception()) for _ in range(2)] == [KeyError, UnsupportedTypeError]
            assert (replica.pull().get(), answers) == (0, [])
            assert_same(state, expected(2))


@pytest.mark.host_only
def test_fetch_and_apply_in_every_order(snapshots):
    def step(**more):
        with weights.updating():
            theirs.update(expected(int(theirs["steps"]) + 1), **more)

    def holds(version):
        assert_same(state, expected(version))
        return replica.version == version

    theirs, state = expected(0) | {"rate": 0.1}, blank()
    with StateDictBuffer(theirs, snapshots=snapshots) as weights, Replica(weights, state) as replica:
        assert (replica.fetch().get(), replica.version, state["w"].any()) == (0, None, False)
        step()
        assert replica.apply() == 0 and holds(0)  # what was fetched, and not the newest
        with pytest.raises(ValueError, match="nothing to apply"):
            replica.apply()

        replica.fetch().get(), step(), replica.fetch().get()
        assert holds(0) and replica.apply() == 2 and holds(2)

        step(), replica.fetch().get(), step(), replica.pull().get()
        assert replica.apply() == 4 and holds(4)  # it never goes back

        step(), replica.fetch().get()
        waiting = replica.fetch(9, timeout=0.05)
        with pytest.raises(ValueError, match="under way"):
            replica.apply()
        assert isinstance(waiting.exception(), RDMATimeoutError)
        assert holds(4) and replica.apply() == 5 and holds(5)

        step(), replica.fetch().get(), step(more=np.ones(2))
        assert replica.apply() == 6 and holds(6)
        assert replica.fetch().get() == 7 and holds(6) and replica.unread == ["more", "rate"]
        weights.drop().get()
        assert replica.apply() == 7 and holds(7)


@pytest.mark.host_only
def test_owner_that_changes_a_shape_is_refused_until_the_state_fits_again(snapshots):
    theirs, state = {"w": np.ones(4), "rate": 0.1}, {"w": np.zeros(4), "later": np.zeros(2)}
    with StateDictBuffer(theirs, snapshots=snapshots) as weights, Replica(weights, state, strict=False) as replica:
        assert (replica.pull().get(), replica.unwritten) == (0, ["later"])
        with weights.updating():
            theirs.update(w=np.full(5, 2.0), later=np.ones(2), note="new")
        assert problems(replica.pull().get) == {"w": "shape (4,) here, (5,) in the owner"}
        assert (replica.version, state["w"].tolist()) == (0, [1] * 4)
        state["w"] = np.zeros(5)
        assert (replica.pull().get(), replica.unwritten, replica.unread) == (1, [], ["rate", "note"])
        assert_same(state, theirs)


@one_route
def test_timeout_names_its_length_and_its_cause_and_keeps_the_version(owner):
    with Replica(train(owner), blank()) as replica:
        replica.pull().get()
        waiting = replica.pull(7, timeout=0.25)
        assert str(replica.fetch(timeout=0.01).exception()) == (
            "timed out after 0.01 s: an earlier pull or fetch has not ended"
        )
        assert isinstance(waiting.exception(), RDMATimeoutError)
        assert re.search(r"timed out after 0.25 s with .*value.*: version 7 has not come$", str(waiting.exception()))
        owner.freeze()
        assert str(replica.pull(timeout=0.05).exception()).endswith("0.05 s: it has not answered")
        assert replica.version == 0


@over_tcp
def test_pull_that_fails_midway_leaves_no_version_and_the_next_mends_it(owner, snapshots):
    source = "big = np.ones(1 << 23); weights = StateDictBuffer({'w': big}, snapshots=snapshots); weights"
    state = {"w": np.zeros(1 << 23)}
    with Replica(owner("import numpy as np; " + source, snapshots=snapshots), state) as replica:
        replica.pull().get()
        for version in range(1, 40):  # with more and more time, until it runs out while bytes land
            owner("with weights.updating(): big += 1")
            error = replica.pull(timeout=0.002 * 1.3**version).exception()
            values = set(state["w"][::512])
            assert replica.version is None or values == {replica.version + 1}
            if error and len(values) > 1:
                break
        assert (type(error), replica.version) == (RDMATimeoutError, None)
        assert replica.pull().get() == version and (state["w"] == version + 1).all()
    owner("weights.drop().get(); del big")


HOLDER = """
from test_replicas import *
state = blank()
replica = Replica(weights, state, share=share)
def pull():
    before = stats()["replicas"]
    replica.pull().get()
    return {name: count - before[name] for name, count in stats()["replicas"].items()}
"""
SIZE = sum(array.nbytes for array in expected(0).values())


@over_tcp
def test_second_replica_takes_its_bytes_from_the_first_unless_they_were_changed(owner, spawn, route, caplog):
    caplog.set_level(logging.INFO, "monarch_rdma")
    weights, first = train(owner, 2), spawn(route)
    assert first(HOLDER + "pull()", weights=weights, share=True)["from_owners"] == SIZE

    def sources(**options):
        before, state = stats()["replicas"], blank()
        with Replica(weights, state, **options) as replica:
            replica.pull().get()
        assert_same(state, expected(1))
        return [stats()["replicas"][name] - before[name] for name in ("from_owners", "from_replicas")]

    assert sources(share=False) == [SIZE, 0]
    assert sources() == [0, SIZE]
    eventually(lambda: any(f"{SIZE} from the replica in" in line for line in caplog.messages))
    first("state['w'][:] = 0")
    assert sources()[0] >= expected(1)["w"].nbytes


@over_tcp
@pytest.mark.parametrize("call", ["pull", "fetch"])
def test_only_what_changed_moves_and_unseen_changes_of_ours_do_not_survive(owner, call):
    def sync():
        owner("with weights.updating(): state['w'][::10, ::10] += 1")
        before = stats()["replicas"]
        getattr(replica, call)().get()
        assert call == "pull" or replica.apply()
        assert_same(state, owner("state"))
        return [stats()["replicas"][name] - before[name] for name in ("from_owners", "saved_by_deltas")]

    state = blank()
    with Replica(train(owner, 2), state) as replica:
        replica.pull().get()
        moved, saved = sync()
        assert moved < SIZE / 20 and moved + saved == SIZE
        state["w"][1::10] = 0
        sync()


@over_tcp
def test_owner_with_no_snapshots_says_once_what_it_would_gain(owner):
    owner("import logging.handlers; heard = logging.handlers.BufferingHandler(1000)")
    owner("logging.getLogger('monarch_rdma').addHandler(heard)")
    weights, count = train(owner), "sum('snapshots=2' in record.getMessage() for record in heard.buffer)"
    for _ in range(4):
        with Replica(weights, blank()) as replica:
            replica.pull().get()
    eventually(lambda: owner(count))
    assert owner(count) == 1


@one_route
def test_pulls_from_threads_and_tasks_take_turns(owner, snapshots):
    async def awaited():
        return await asyncio.gather(replica.pull(5), replica.fetch(5))

    state = blank()
    with Replica(train(owner, snapshots), state) as replica, ThreadPoolExecutor(5) as pool:
        pulls = [pool.submit(lambda: [replica.pull(n).get() for n in range(6)]) for _ in range(4)]
        tasks = pool.submit(asyncio.run, awaited())
        for seed in range(5):
            owner(f"step({seed})")
        for versions in (pull.result(PATIENCE) for pull in pulls):
            assert versions == sorted(versions) and all(version >= n for n, version in enumerate(versions))
        assert tasks.result(PATIENCE) == [5, 5]
        assert_same(state, expected(4))


@one_route
def test_callback_can_apply_and_close(owner):
    state, seen, ended = blank(), [], threading.Event()
    replica = Replica(train(owner, 2), state)
    replica.fetch(1).add_done_callback(lambda _: (seen.append(replica.apply()), replica.close(), ended.set()))
    owner("step(2)")
    assert ended.wait(PATIENCE) and (seen, repr(replica)) == ([1], "<Replica at version 1, closed>")
    assert_same(state, expected(2))


@one_route
def test_replica_that_is_thrown_away_ends_its_pull_and_then_lets_go(owner, snapshots):
    state, before = blank(), stats()["buffers"]
    pulling, array = Replica(train(owner, snapshots), state).pull(1), weakref.ref(state["w"])
    owner("step(2)")
    assert pulling.get() == 1
    assert_same(state, expected(2))
    del state
    eventually(lambda: array() is None and stats()["buffers"] == before)


@one_route
def test_process_exits_while_pulls_wait(owner, route):
    source = f"""
        from test_replicas import *
        weights = StateDictBuffer.from_bytes({train(owner, 2).to_bytes()!r})
        serving, lost = Replica(weights, blank()), [StateDictBuffer(expected(1))]
        looking = Replica(lambda: lost[0] if lost else time.sleep(1000), blank())
        lost.pop().drop().get()
        print(serving.pull().get())
        pending = serving.pull(9, timeout=None), serving.fetch(timeout=None), looking.pull(timeout=None)
        pytest.raises(TimeoutError, pending[2].get, 0.05)
    """
    done = run_script(source, route)
    assert (done.stdout, done.stderr) == ("0\n", "")


@pytest.mark.host_only
def test_bad_arguments_are_refused_at_the_call():
    with StateDictBuffer(expected(1)) as weights, Replica(weights, blank()) as replica:
        for arguments, options, problem in [
            (("a path", blank()), {}, "expected a StateDictBuffer, or a function that gives one, not str"),
            ((weights["w"], blank()), {}, "not TensorBuffer"),
            ((lambda: None, blank()), {}, "not NoneType"),
            ((weights, None), {}, "expected a module, a state dict or another state, not NoneType"),
            ((weights, object()), {}, "not object"),
            ((weights, blank()), {"rename": {}}, "rename has to be a function"),
            ((weights, blank()), {"loader": "load_weights"}, "loader has to be a function"),
            ((weights, blank()), {"rename": len}, "rename has to give a string or None, but for 'w' gave int"),
            ((weights, {"w": np.broadcast_to(np.float32(0), (300, 700))}), {}, "w: .*read-only"),
            ((weights, {"w": [0.0]}), {}, "w: not a tensor but list"),
            ((weights, {"w": {1}}), {"strict": False}, "w: not a tensor, a container or a plain value"),
        ]:
            with pytest.raises(ValueError, match=problem):
                Replica(*arguments, **options)
        for call in (replica.pull, replica.fetch):
            for wrong in (1.0, "1", None, True, 2**63):
                with pytest.raises(ValueError, match="at_least"):
                    call(wrong)
            for wrong in (0, -1, "1", float("nan")):
                with pytest.raises(ValueError, match="timeout"):
                    call(timeout=wrong)
        with pytest.raises(TypeError, match="send its weights instead"):
            copy.copy(replica)
        assert replica.pull(np.int64(-1)).get() == 0
        with pytest.warns(UserWarning, match="nothing is read") as caught:
            Replica(weights, {"other": np.zeros(2)}, strict=False).close()
        assert caught[0].filename == __file__
