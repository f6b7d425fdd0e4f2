"""`monarch-rdma inspect`, while all is well and while things are stuck."""

import re
import subprocess

import numpy as np
import pytest

from commands import COMMAND, SPELLED, UNRULY, command, inspect, report, seen
from monarch_rdma import RDMASignal, Replica, StateDictBuffer, TensorShard, _publish, publish
from support import PATIENCE, environment

pytestmark = pytest.mark.host_only

ENGINE = """
import numpy as np
state = {"w": np.zeros(1 << 16, "float32")}
replica = Replica(lookup(path), state, share=share)
replica.pull().get()
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


def model():
    return {"w": np.arange(1 << 16, dtype="float32")}


def row(text, start):
    (line,) = [line for line in text.splitlines() if line.startswith(start + "  ")]
    return re.split("  +", line)


def by_pid(found):
    return {int(replica["process"].split(":")[1]): replica for replica in found["replicas"]}


def test_it_shows_the_version_ranks_and_keys_that_the_model_has_now(path):
    class Growing(dict):
        def state_dict(self):
            return dict(self)

        def load_state_dict(self, state):
            self.update(state)

    tied = np.zeros((16, 16), "float32")
    states = [Growing(w=TensorShard(np.zeros((2, 8), "float16"), (4, 8), (2 * rank, 0))) for rank in range(2)]
    states[0].update(embedding=tied, head=tied)
    with StateDictBuffer(states[0], version=6) as first, StateDictBuffer(states[1], version=6, snapshots=2) as second:
        publish(StateDictBuffer.merge([first, second]), path)
        with first.updating(), second.updating():
            states[1]["new"] = np.zeros((), "int64")
        text, found = inspect(path), report(path, route="tcp")
    assert text.startswith("version 7: 4 tensors, 1.1 KiB, 2 ranks\n")
    assert row(text, "0")[:9] == ["0", first.owner, "7", "ready", "0", "0", "1.0 KiB", "cpu", "memory"]
    assert row(text, "w") == ["w", "float16", "[4, 8]", "0, 1", "64 B"]
    assert row(text, "head") == ["head", "float32", "[16, 16]", "0", "tied to embedding"]
    assert row(text, "new") == ["new", "int64", "[]", "1", "8 B"]
    assert "no replicas" in text
    assert (found["version"], found["bytes"], found["replicas"]) == (7, 1024 + 64 + 8, [])
    assert [(r["route"], r["snapshots"], r["bytes"]) for r in found["ranks"]] == [("tcp", 0, 1056), ("tcp", 2, 40)]


def test_it_shows_each_replica_with_its_version_and_source(path, spawn):
    first, second, nearby = spawn("tcp"), spawn("tcp"), spawn("memory")
    with StateDictBuffer(model(), snapshots=2) as weights:
        publish(weights, path)
        for engine in (first, second, nearby):
            assert engine(ENGINE, path=path, share=True) == 0
        taken = second("stats()['replicas']")
        found = by_pid(seen(path, lambda found: [r["version"] for r in found["replicas"]] == [0, 0, 0]))
        head, follower = found[first.pid], found[second.pid]
        assert (head["routes"], head["from_owners"], head["from_replicas"]) == (["tcp"], 1 << 18, {})
        assert (found[nearby.pid]["routes"], found[nearby.pid]["from_owners"]) == (["memory"], 1 << 18)
        assert follower["from_owners"] == taken["from_owners"]
        assert sum(follower["from_replicas"].values()) == taken["from_replicas"]
        assert set(follower["from_replicas"]) <= {head["process"]}

        with weights.updating():
            pass
        first("replica.pull(1).get()")
        second("replica.fetch(1).get()")
        nearby("waiting = replica.pull(5)")
        wanted = {first.pid: (1, None, None), second.pid: (0, 1, None), nearby.pid: (0, None, 5)}
        seen(path, lambda f: {pid: (r["version"], r["fetched"], r["target"]) for pid, r in by_pid(f).items()} == wanted)
        text = inspect(path)
        assert row(text, found[nearby.pid]["process"])[1:3] == ["0", "waiting for version 5"]
        assert row(text, found[nearby.pid]["process"])[4:] == ["memory", "owner (256.0 KiB)"]
        assert row(text, follower["process"])[1:3] == ["0", "idle, has fetched 1"]

        second("replica.apply()")
        first.kill()
        nearby("replica.close()")
        wanted = {first.pid: (1, "disconnected"), second.pid: (1, "idle")}
        seen(path, lambda f: {pid: (r["version"], r["state"]) for pid, r in by_pid(f).items()} == wanted)


def test_it_shows_an_update_and_the_replica_that_waits_for_it(path):
    with StateDictBuffer(model()) as weights, Replica(weights, model(), share=False) as replica:
        publish(weights, path)
        with pytest.raises(ZeroDivisionError), weights.updating():
            pulling = replica.pull(timeout=PATIENCE)
            seen(path, lambda f: f["ranks"][0]["waiting_readers"] and [r["state"] for r in f["replicas"]] == ["queued"])
            assert row(inspect(path), "0")[2:5] == ["0", "updating", "0, 1 waiting"]
            raise ZeroDivisionError
        assert seen(path, bool)["ranks"][0]["state"] == "update_failed"
        with weights.updating():
            pass
        assert pulling.get() == 1
        found = seen(path, lambda found: found["replicas"][0]["version"] == 1)
        assert (found["ranks"][0]["state"], found["replicas"][0]["share"]) == ("ready", False)
        with weights.updating():
            pass
        with weights.updating():
            pulling = replica.pull(timeout=PATIENCE)
            seen(path, lambda found: found["ranks"][0]["waiting_readers"])
            pulling.cancel()
            assert "cancel" in seen(path, lambda found: found["replicas"][0]["error"])["replicas"][0]["error"]


def test_a_frozen_dead_or_dropped_rank_is_named_beside_what_the_handle_says(path, spawn):
    owner = spawn()
    far = owner("import numpy as np; weights = StateDictBuffer({'far': np.zeros(3)}); weights")
    with StateDictBuffer(model(), version=4) as near:
        publish(StateDictBuffer.merge([near, far]), path)
        owner.freeze()
        text = inspect(path, "--timeout", "0.3", status=1)
        assert row(text, "1")[1:4] == [far.owner, "-", "silent"]
        assert "rank 1: no answer within 300ms: its process is frozen" in text
        assert row(text, "far") == ["far", "float64", "[3]", "1", "24 B"]
        owner.kill()
        found = report(path, status=1)
        assert [(r["state"], r["version"]) for r in found["ranks"]] == [("ready", 4), ("unreachable", None)]
        assert "it has exited" in found["ranks"][1]["error"]
        assert found["version"] is None
    found = seen(path, bool)
    assert (found["ranks"][0]["state"], found["replicas"], len(found["tensors"])) == ("dropped", None, 2)


def test_keys_and_names_of_hosts_stay_text(path, spawn):
    if subprocess.run(["unshare", "--uts", "true"]).returncode:
        pytest.skip("making a UTS namespace needs root")
    peer = spawn(wrapper=["unshare", "--uts"])
    source = """
        import socket, numpy as np
        socket.sethostname(name)
        state = {name: np.zeros(1), "r\xe9sum\xe9": np.zeros(1)}
        publish(weights := StateDictBuffer(state), path)
        replica = Replica(weights, {key: np.zeros(1) for key in state})
        replica.pull().get()
    """
    peer(source, name=UNRULY, path=path)
    seen(path, lambda found: found["replicas"])
    text = inspect(path)
    assert row(text, SPELLED)[1] == "float64"
    assert row(text, f"{SPELLED}:{peer.pid}")
    assert row(text, "r\xe9sum\xe9")
    assert report(path)["tensors"][0]["key"] == UNRULY
    assert row(inspect(path, wrapper=["env", "PYTHONIOENCODING=ascii"]), r"r\xe9sum\xe9")


def test_a_long_list_of_keys_is_cut_unless_asked_for_and_can_be_piped(path):
    with StateDictBuffer({f"layer.{n}": np.zeros(1) for n in range(30)}) as weights:
        publish(weights, path)
        assert inspect(path).endswith("\nand 10 more, which --keys lists\n")
        assert row(inspect(path, "--keys"), "layer.29")
        arguments = [*COMMAND, "inspect", path, "--timeout", str(PATIENCE)]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment()) as process:
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_what_is_not_a_published_model_is_refused_by_name(path):
    def refusal():
        with pytest.raises(ValueError) as raised:
            _publish.read_model(str(path))
        return str(raised.value)

    expected = f"monarch-rdma: nothing is published at '{path}': there is no such file\n"
    assert command("inspect", path, status=1).stderr == expected
    path.write_text("weights")
    assert "is not a handle that `publish` wrote" in refusal()
    with StateDictBuffer(model()) as weights:
        path.write_bytes(weights.to_bytes()[:-1])
    assert re.search("cannot read the handle at .*damaged", refusal())
    with RDMASignal() as signal:
        publish(signal, path)
    assert "is not a model: it has a handle of type RDMASignal" in refusal()
