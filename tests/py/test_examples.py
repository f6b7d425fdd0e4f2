"""The examples, as they are today and as each release had them, run against today's package."""

import re
import subprocess
import sys

import pytest

from engines import ANYWHERE, CONTAINED, FORKING_TORCHRUN, TORCHRUN, needs
from releases import RELEASES
from support import ROOT, environment, run

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(900)]

TESTED = set()


def example(name):
    """Notes that a test runs this example. The result gives each different text that it has had, as a path."""
    TESTED.add(name)
    return lambda: {path.read_bytes(): path for path in every_example() if path.name == name}.values()


def every_example():
    return [path for tree in (*(r.source for r in RELEASES), ROOT) for path in tree.glob("examples/*.py")]


def runs(name):
    return pytest.mark.parametrize("versions", [example(name)], ids=[name])


def test_every_example_has_a_test():
    assert {path.name for path in every_example()} == TESTED


@pytest.mark.parametrize(
    ("versions", "shown"),
    [
        (example("reshard.py"), "reader 3 has its 2097152 bytes, and moved 2097152"),
        (example("kv_cache.py"), "no other page has changed|24 requests gave one process's tokens"),
        (example("replay_buffer.py"), "1000 experiences from 4 actors, each exactly once|no sample was torn"),
    ],
    ids=["reshard.py", "kv_cache.py", "replay_buffer.py"],
)
def test_example(route, versions, shown):
    for path in versions():
        assert re.search(shown, run(sys.executable, path, env=environment(route)).stdout)


@needs("transformers")
@runs("weight_sync.py")
def test_released_demo_runs_without_a_model_hub(versions, tmp_path):
    for path in versions():
        done = run(sys.executable, path, env=environment() | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
        for shown in ("random weights", "generator 1: pulled version 3", "over memory", "outputs are identical"):
            assert shown in done.stdout


@needs("transformers")
def test_demo_engines_follow_a_trainer_that_restarts_and_one_restarts_too(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    printed = run(sys.executable, ROOT / "examples/weight_sync/demo.py", env=environment() | offline).stdout
    for engine in ("pulls", "fetches"):
        assert re.findall(rf"the engine that {engine}: version (\d+)", printed) == list("012012")
    assert "the engine that pulls has been killed" in printed
    assert "both engines gave the trainer's output" in printed


@needs("torch")
@runs("healing.py")
def test_killed_workers_heal_and_go_round_a_source_that_dies(versions):
    for path in versions():
        done = run(sys.executable, path)
        printed = done.stdout
        assert "Traceback" not in done.stderr
        assert re.findall(r"workers \[(.*)\] were identical", printed) == ["0, 1, 2", "0, 1", "1, 2", "0, 1, 2"]
        assert re.findall("gave up on a source: (.*)", printed) == ["PeerUnreachableError"]


@needs("torch")
@runs("fsdp_to_tp.py")
@pytest.mark.parametrize(("nodes", "route"), [(1, "memory"), (2, "tcp")])
def test_fsdp2_ranks_train_while_others_pull_their_shards(versions, two_hosts, nodes, route):
    options = f"--nnodes {nodes} --nproc-per-node {6 // nodes} --master-addr 198.51.100.1"
    for path in versions():
        # The example's own command is run as it stands, so its ranks also exit as Python usually does.
        torchrun = TORCHRUN if (path.parent.parent, nodes) == (ROOT, 1) else FORKING_TORCHRUN
        launches = [
            subprocess.Popen(
                [*host.wrapper, *CONTAINED, *torchrun, *options.split(), f"--node-rank={rank}", path],
                env=ANYWHERE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank, host in enumerate(two_hosts[:nodes])
        ]
        try:
            printed = "".join(launch.communicate(timeout=400)[0] for launch in launches)
        finally:
            for launch in launches:
                launch.kill()
        assert [launch.returncode for launch in launches] == [0] * nodes
        assert printed.count(f"whole versions over {route}, moving only its own bytes") == 3


@needs("torch", "ray")
@runs("ray_actors.py")
def test_ray_example(versions, two_hosts):
    for path in versions():
        printed = run(*two_hosts[0].wrapper, *CONTAINED, path, env=ANYWHERE).stdout
        assert "pulled version 2 over memory: all {2.0}" in printed
        assert "Ray Direct Transport: all {2.0}" in printed


@needs("torch", "monarch")
@runs("monarch_actors.py")
def test_monarchs_actors_use_our_buffers(versions, two_hosts):
    for path in versions():
        assert "over memory: the last is 1999998" in run(*two_hosts[0].wrapper, *CONTAINED, path, env=ANYWHERE).stdout
