"""Monarch's own settings, in a process that has imported it and in its actors."""

import pytest

from engines import ANYWHERE, CONTAINED, needs
from monarch_rdma import RdmaInitError
from support import run, run_script

pytestmark = [pytest.mark.host_only, needs("monarch")]


def test_monarchs_settings_are_followed_as_they_change(spawn):
    buffer = spawn("tcp").expose(8)
    run_script(f"""
        import pytest
        buffer = RDMABuffer.from_bytes({buffer.to_bytes()!r})
        configure(rdma_disable_ibverbs=True)
        assert read(buffer) == pattern(8)

        import monarch  # after the first use
        from monarch import configured as in_monarch
        RDMABuffer(bytearray(1))
        assert monarch_rdma._monarch.chosen == {{}}, "Monarch's defaults have changed"
        with in_monarch(rdma_allow_tcp_fallback=False):
            with pytest.raises(RDMAUnavailableError):
                read(buffer)
            with pytest.raises(RdmaInitError):
                RDMABuffer(bytearray(1))
            assert in_fork(lambda: get_rdma_backend() == "none")
            with configured(rdma_allow_tcp_fallback=True):  # ours wins
                assert read(buffer) == pattern(8)
            assert get_rdma_backend() == "none"
        assert read(buffer) == pattern(8)

        for use in (lambda: monarch.configure(rdma_ibverbs_target="mlx5_0"), lambda: RDMABuffer(bytearray(1))):
            with pytest.raises(RdmaInitError, match="Monarch's settings, rdma_ibverbs_target"):
                use()
        monarch.clear_runtime_config()
        assert read(RDMABuffer(pattern(8))) == pattern(8)

        os.environ["MONARCH_RDMA_ALLOW_TCP_FALLBACK"] = "1"  # wins over both
        monarch.configure(rdma_allow_tcp_fallback=False)
        assert get_rdma_backend() == "tcp"
    """)


def test_variable_that_cannot_work_is_an_init_error_and_a_value_error(spawn):
    with pytest.raises(ValueError, match="rdma_ibverbs_target") as caught:
        spawn(rdma_ibverbs_target="mlx5_0").expose(1)
    assert isinstance(caught.value, RdmaInitError)


ACTORS = """
import monarch
from monarch.actor import Actor, endpoint, this_host
import monarch_rdma

class Worker(Actor):
    @endpoint
    def backends(self):
        inherited = monarch_rdma.get_rdma_backend()
        with monarch.configured(rdma_disable_ibverbs=True, rdma_allow_tcp_fallback=True):
            inside = monarch_rdma.get_rdma_backend()
        monarch.configure(rdma_disable_ibverbs=True, rdma_allow_tcp_fallback=False)
        return inherited, inside, monarch_rdma.get_rdma_backend()

monarch.configure(rdma_disable_ibverbs=True, rdma_allow_tcp_fallback=False)
mesh = this_host().spawn_procs({"cpus": 1})
print(*mesh.spawn("worker", Worker).backends.call_one().get())
mesh.stop().get()
"""


def test_actors_follow_their_clients_settings_and_their_own(two_hosts):
    assert "none tcp none" in run(*two_hosts[0].wrapper, *CONTAINED, "-c", ACTORS, env=ANYWHERE).stdout
