"""Ray, beyond its example. It listens on every interface, so it runs on a host of the test's own."""

import pytest

from engines import ANYWHERE, CONTAINED, needs
from support import run

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(600)]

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
