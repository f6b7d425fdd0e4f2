"""Seeing and cancelling what is under way: `cancel`, `progress`, `in_flight`, and what a timeout says."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from monarch_rdma import (
    RDMAAction,
    RDMACancelledError,
    RDMAInbox,
    RDMASignal,
    RDMATimeoutError,
    Replica,
    StateDictBuffer,
    in_flight,
)
from states import one_route
from support import MIB, PATIENCE, eventually, in_fork, pattern, read

over_tcp = pytest.mark.parametrize("route", [pytest.param("tcp", marks=pytest.mark.host_only)], indirect=True)

HANDLES = """
import numpy as np
data, array, state = pattern(64), np.ones((4, 4)), {"w": np.ones(100)}
RDMABuffer(data), TensorBuffer(array), RDMASignal(), RDMAInbox(), StateDictBuffer(state)
"""
BIG = "import numpy as np; big = np.ones(1 << 22); weights = StateDictBuffer({'w': big}); weights"
BIG_SIZE = 8 << 22


class Module:
    def __init__(self, on_load=int):
        self.w, self.on_load = np.zeros(100), on_load

    def state_dict(self):
        return {"w": self.w}

    def load_state_dict(self, state):
        self.on_load()
        self.w[...] = state["w"]


def on(handle):
    return [row for row in in_flight() if handle.owner in row["peer"]]


def is_cancelled(future):
    return future.done() and type(future.exception()) is RDMACancelledError


def test_every_kind_of_future_is_seen_and_cancelled_at_a_frozen_owner(route, spawn):
    peer = spawn(route)
    buffer, tensor, signal, inbox, weights = peer(HANDLES)
    peer.freeze()
    local, old, strided, module = bytearray(100), bytearray(8), np.zeros((4, 8))[:, ::2], Module()
    states = [{"w": np.zeros(100)} for _ in range(3)]
    with Replica(weights, states[0]) as pulling, Replica(weights, states[1]) as fetching:
        started = [
            ("read", 64, buffer.read_into(local)),
            ("write", 5, buffer.write_from(b"stale")),
            ("read", 128, tensor.read_into(strided)),
            ("read", 128, tensor.read()),
            ("atomic", 8, RDMAAction().fetch_add(buffer, old, 1).submit()),
            ("submit", 4, RDMAAction().write_remote(buffer, b"late").signal(signal).notify(inbox, b"x").submit()),
            ("wait", 0, signal.wait(1, timeout=None)),
            ("wait", 0, weights.wait(1)),
            ("drop", 0, buffer.drop()),
            ("read", 800, weights.read_into(states[2])),
            ("read", 800, weights.read_into(module)),
            ("read", 800, weights.read()),
            ("write", 800, weights.write_from({"w": np.full(100, 7.0)})),
            ("pull", 0, pulling.pull()),
            ("fetch", 0, fetching.fetch()),
        ]
        wanted = sorted((name, size) for name, size, _ in started)
        eventually(lambda: sorted((row["operation"], row["bytes"]) for row in on(buffer)) == wanted)
        assert all(not row["incoming"] and row["done"] == 0 and row["age"] > 0 for row in on(buffer))
        for name, size, future in started:
            assert (future.done(), future.progress()) == (False, (0, size)), name
            future.cancel()
            assert is_cancelled(future) and future.progress() == (0, size), name
        assert "cancelled at 0 of 64 bytes" in str(started[0][2].exception())
        assert (on(buffer), pulling.version) == ([], None)
        local.append(0)  # a BufferError while it is in use

        peer.resume()
        assert (read(buffer), signal.wait(0).get(), weights.version) == (pattern(64), 0, 0)
        assert not any(np.any(memory) for memory in (local, old, strided, module.w, *(s["w"] for s in states)))
        assert pulling.pull().get() == 0 and states[0]["w"].all()


def test_ended_future_has_its_size_and_takes_no_notice_of_a_cancel(owner):
    for size in (8, MIB):
        buffer = owner.expose(size)
        for future, moved in (
            (buffer.read_into(bytearray(size + 5)), size),
            (buffer.read_into(np.zeros(size + 5, "u1")), size),
            (buffer.write_from(pattern(size)[:3]), 3),
            (RDMAAction().read_remote(bytearray(size), buffer).submit(), size),
            (RDMAAction().fetch_add(buffer, bytearray(8), 0).submit(), 8),
        ):
            future.get()
            future.cancel()
            assert (future.exception(), future.progress()) == (None, (moved, moved))


@pytest.mark.host_only
def test_progress_of_tensors_that_go_by_the_native_path(owner):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    for size in (8, MIB):
        future = owner.expose(size).read_into(torch.zeros(size + 5, dtype=torch.uint8))
        assert (future.get(), future.progress()) == (None, (size, size))


@over_tcp
def test_cancelled_write_never_lands_after_a_later_one(owner):
    buffer = owner.expose(5)
    buffer.write_from(b"first").get()
    owner.freeze()
    stale = buffer.write_from(b"stale")
    assert [row["route"] for row in on(buffer)] == ["tcp"]
    stale.cancel()
    fresh = buffer.write_from(b"fresh")
    owner.resume()
    assert (is_cancelled(stale), fresh.get(), owner.holds(b"fresh")) == (True, None, True)


def midway(future):
    """Watches a future until it is part done, or has ended."""
    while not future.done():
        done, total = future.progress()
        assert total in (0, BIG_SIZE)
        if 0 < done < total:
            return True
    return False


def test_read_of_a_model_shows_its_progress_as_it_goes(owner):
    with owner(BIG) as weights:
        for _ in range(100):
            future = weights.read()
            was_seen = midway(future)
            assert future.get()[1]["w"].all() and future.progress() == (BIG_SIZE, BIG_SIZE)
            if was_seen:
                return
    pytest.fail("no read was ever part done")


@over_tcp
def test_pull_cancelled_midway_leaves_a_true_version_and_the_state_alone(owner):
    state = {"w": np.zeros(1 << 22)}
    with owner(BIG) as weights, Replica(weights, state) as replica:
        for version in range(1, 100):
            owner("with weights.updating(): big += 1")
            future = replica.pull()
            midway(future)
            future.cancel()
            if replica.version is None:
                break
            assert (state["w"] == replica.version + 1).all(), version
        assert is_cancelled(future) and replica.version is None
        state["w"][...] = -1
        owner("with weights.updating(timeout=1000): big += 1")  # which the cancelled pull does not hold up
        assert (state["w"] == -1).all()
        future = replica.pull()
        assert future.get() == version + 1 and (state["w"] == version + 2).all()
        assert future.progress() == (BIG_SIZE, BIG_SIZE)


@one_route
def test_cancel_of_a_pull_that_waits_keeps_the_version_and_the_others_turns(owner):
    source = "import numpy as np; weights = StateDictBuffer({'w': np.ones(100)}); weights"
    with owner(source) as weights, Replica(weights, {"w": np.zeros(100)}) as replica:
        replica.pull().get()
        first, queued, last = replica.pull(7, timeout=None), replica.fetch(), replica.pull()
        assert [row["route"] for row in on(weights) if row["operation"] == "fetch"] == ["none"]
        queued.cancel()
        assert is_cancelled(queued) and not first.done() and not last.done()
        first.cancel()
        assert is_cancelled(first) and replica.version in (0, None) and last.get() == replica.version == 0


@pytest.mark.host_only
def test_pull_that_waits_for_a_new_owner_is_cancelled():
    asked, answer = threading.Event(), threading.Event()
    weights = StateDictBuffer({"w": np.ones(100)})
    answers = [weights]

    def find():
        if not answers:
            asked.set()
            answer.wait(PATIENCE)
        return answers.pop()

    with Replica(find, {"w": np.zeros(100)}) as replica:
        weights.drop().get()
        future = replica.pull(timeout=None)
        assert asked.wait(PATIENCE)
        future.cancel()
        assert is_cancelled(future)
        with StateDictBuffer({"w": np.ones(100)}, version=3) as restarted:
            answers.append(restarted)
            answer.set()
            assert replica.pull().get() == 3


@over_tcp
def test_cancel_reaches_a_replica_that_asks_a_frozen_owner_for_its_tables(owner):
    owner("from test_operating import Module; weights = StateDictBuffer(Module())")

    class Freezing(Module):
        armed = False

        def state_dict(self):  # as the pull looks at its state, which then no longer fits
            if self.armed:
                owner.freeze()
                self.armed, self.w = False, np.zeros(3)
            return super().state_dict()

    weights, state = owner("weights"), Freezing()
    with Replica(weights, state) as replica:
        state.armed = True
        future = replica.pull(timeout=None)
        eventually(lambda: [row["operation"] for row in on(weights)] == ["refresh"])
        future.cancel()
        assert is_cancelled(future)


@pytest.mark.host_only
def test_cancel_waits_for_load_state_dict_but_not_from_inside_it():
    loading, go_on, futures = threading.Event(), threading.Event(), []

    def on_load():
        loading.set()
        go_on.wait(PATIENCE)
        futures[0].cancel()

    module = Module(on_load)
    with StateDictBuffer({"w": np.ones(100)}) as weights, ThreadPoolExecutor(1) as pool:
        futures.append(weights.read_into(module))
        assert loading.wait(PATIENCE)
        assert [(row["operation"], row["done"]) for row in on(weights)] == [("read", 800)]
        cancelling = pool.submit(lambda: (futures[0].cancel(), go_on.is_set()))
        eventually(cancelling.running)
        go_on.set()
        assert cancelling.result() == (None, True)
        assert type(futures[0].exception()) is RDMACancelledError


@pytest.mark.host_only
def test_cancelled_receive_takes_no_message():
    with RDMAInbox() as inbox, ThreadPoolExecutor(1) as pool:
        waited, unasked = inbox.receive(timeout=None), inbox.receive()
        waiting = pool.submit(waited.exception)
        assert [row["operation"] for row in on(inbox)] == ["receive"] * 2
        waited.cancel()
        assert type(waiting.result(PATIENCE)) is RDMACancelledError
        RDMAAction().notify(inbox, b"kept").submit().get()
        assert unasked.progress() == (0, 0)
        unasked.cancel()
        assert is_cancelled(unasked)
        taken = inbox.receive()
        assert taken.as_concurrent().result(PATIENCE) == b"kept"
        taken.cancel()
        assert (taken.get(), taken.progress()) == (b"kept", (4, 4))


@pytest.mark.host_only
def test_cancel_in_a_forked_child_leaves_the_parents_operations_going(spawn):
    peer = spawn("tcp")
    buffer, _, _, _, weights = peer(HANDLES)
    peer.freeze()
    with RDMAInbox() as inbox:
        futures = [buffer.read_into(bytearray(64)), weights.read(), inbox.receive()]

        def child():
            for future in futures:
                future.cancel()
                assert "before a fork" in str(future.exception())
            assert (in_flight(), futures[0].progress()) == ([], (0, 64))
            own = buffer.read_into(bytearray(64))
            assert len(in_flight()) == 1
            own.cancel()
            return is_cancelled(own)

        assert in_fork(child)
        peer.resume()
        RDMAAction().notify(inbox, b"").submit()
        assert [future.exception() for future in futures] == [None] * 3


@pytest.mark.parametrize("snapshots", [0, 1])
def test_owner_sees_a_frozen_reader_inside_its_model(route, spawn, snapshots):
    reader = spawn(route)
    with StateDictBuffer({"w": np.ones(MIB)}, snapshots=snapshots) as weights:
        source = """
            weights.read().get()
            def keep_reading():
                while True:
                    weights.read().get()
            threading.Thread(target=keep_reading, daemon=True).start()
        """
        reader(source, weights=weights)

        def inside():
            return [row for row in in_flight() if row["operation"] == "model read"]

        def is_caught():
            reader.resume()
            eventually(inside)
            reader.freeze()
            seen[:] = inside()
            return seen

        seen = []
        eventually(is_caught)
        assert seen[0].pop("age") > 0
        wanted = {"incoming": True, "operation": "model read", "route": route, "bytes": 8 * MIB, "done": 0}
        assert seen[0] == wanted | {"peer": f"pid {reader.pid}"}
        reader.kill()
        eventually(lambda: not inside())


def timeout_of(wait):
    """The message of a wait that has run out, with longer and longer to hear the value."""
    for timeout in (0.02, 0.2, 1, 5):
        error = wait(timeout).exception()
        assert type(error) is RDMATimeoutError
        if "last seen" in str(error):
            break
    return str(error)


@one_route
def test_timeout_of_a_wait_gives_the_value_last_seen(owner):
    with RDMASignal() as ours, owner("RDMASignal()") as theirs:
        RDMAAction().signal(ours, 2).signal(theirs, 3).submit().get()
        assert timeout_of(lambda timeout: ours.wait(9, timeout=timeout)).endswith("the value last seen at 2")
        assert timeout_of(lambda timeout: theirs.wait(9, timeout=timeout)).endswith("the value last seen at 3")
        source = "import numpy as np; StateDictBuffer({key: np.ones(1)}, version=4)"
        with StateDictBuffer.merge([owner(source, key="a"), owner(source, key="b")]) as weights:
            assert "last seen at 4" in timeout_of(lambda timeout: weights.wait(9, timeout=timeout))
        owner.freeze()
        assert "timed out after 20ms with no value seen" in str(theirs.wait(9, timeout=0.02).exception())
        owner.resume()
