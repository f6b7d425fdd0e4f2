"""torchrun, Ray and Monarch. They listen on every interface, so each runs on a host of the test's own."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from support import ROOT, environment, run

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(600)]

ANYWHERE = environment(rdma_host=None) | {
    "GLOO_SOCKET_IFNAME": "eth0",
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# With this, no process outlives the test.
CONTAINED = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable]


def needs(*modules):
    missing = [module for module in modules if not find_spec(module)]
    return pytest.mark.skipif(missing, reason=f"{', '.join(missing)} is not installed")


@needs("torch")
@pytest.mark.parametrize(("nodes", "route"), [(1, "memory"), (2, "tcp")])
def test_fsdp2_ranks_train_while_others_pull_their_shards(two_hosts, nodes, route):
    torchrun = f"-m torch.distributed.run --nnodes {nodes} --nproc-per-node {6 // nodes} --master-addr 198.51.100.1"
    launches = [
        subprocess.Popen(
            [*host.wrapper, *CONTAINED, *torchrun.split(), f"--node-rank={rank}", ROOT / "examples/fsdp_to_tp.py"],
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
def test_ray_example(two_hosts):
    printed = run(*two_hosts[0].wrapper, *CONTAINED, ROOT / "examples/ray_actors.py", env=ANYWHERE).stdout
    assert "pulled version 2 over memory: all {2.0}" in printed
    assert "Ray Direct Transport: all {2.0}" in printed


RAY_LIFE = """
import pytest, ray, torch, monarch_rdma.ray
from monarch_rdma import PeerUnreachableError, TensorBuffer, stats
from support import eventually

monarch_rdma.ray.register()
monarch_rdma.ray.register()
ray.init(num_cpus=2, include_dashboard=False)

def tensors():
    return [torch.arange(12.0).view(3, 4).T, torch.ones(1 << 20, dtype=torch.bfloat16), torch.tensor(7), torch.ones(0)]

@ray.remote
class Actor:
    @ray.method(tensor_transport="monarch_rdma")
    def make(self): return {"tensors": tensors()}
    def matches(self, got): return all(a.equal(b) for a, b in zip(got["tensors"], tensors(), strict=True))
    def expose(self): return TensorBuffer(torch.ones(3))
    def read(self, remote): return remote.read().get().tolist()
    def stats(self): return stats()

source, sink = Actor.remote(), Actor.remote()
made = source.make.remote()
assert ray.get(sink.matches.remote(made))
assert ray.get(made)["tensors"][0].equal(tensors()[0])
assert ray.get(sink.stats.remote())["bytes"]["memory"] == sum(t.nbytes for t in tensors())
assert ray.get(source.stats.remote())["buffers"] == 4
del made
eventually(lambda: ray.get(source.stats.remote())["buffers"] == 0)

made, handle = source.make.remote(), ray.get(source.expose.remote())
assert ray.get(sink.read.remote(handle)) == [1, 1, 1]
ray.kill(source)
eventually(lambda: handle.read().exception())
for doomed in (sink.matches.remote(made), sink.read.remote(handle)):
    with pytest.raises(ray.exceptions.RayTaskError, match="PeerUnreachableError"):
        ray.get(doomed, timeout=60)
print("the sink lives, with", ray.get(sink.stats.remote())["buffers"], "buffers")
"""


@needs("torch", "ray")
def test_ray_frees_a_released_object_and_a_killed_actor_is_an_error(two_hosts):
    assert "the sink lives" in run(*two_hosts[0].wrapper, *CONTAINED, "-c", RAY_LIFE, env=ANYWHERE).stdout


@needs("torch", "monarch")
def test_monarchs_actors_use_our_buffers(two_hosts):
    printed = run(*two_hosts[0].wrapper, *CONTAINED, ROOT / "examples/monarch_actors.py", env=ANYWHERE).stdout
    assert "over memory: the last is 1999998" in printed
