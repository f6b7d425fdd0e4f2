"""examples/engines/torchft_replica.py, with a real lighthouse, and each rank in a process of its own."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torchft.coordination import LighthouseServer

EXAMPLE = Path(__file__).parents[3] / "examples/engines/torchft_replica.py"
_ports = itertools.count(20000)  # this network is our own


class Replica:
    def __init__(self, name, ranks, settings, folder):
        port = next(_ports)
        self.outputs, self.processes = [folder / f"{name}-{port}-{rank}" for rank in range(ranks)], []
        for rank, output in enumerate(self.outputs):
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": rank, "WORLD_SIZE": ranks}
            environment = os.environ | settings | {key: str(value) for key, value in place.items()}
            with output.open("w") as file:
                command = [sys.executable, EXAMPLE, name, "1000000"]
                self.processes.append(subprocess.Popen(command, env=environment, stdout=file))

    def steps(self, rank):
        """By step, the hash of its state, and how many bytes it had read through monarch_rdma."""
        lines = [line.split() for line in self.outputs[rank].read_text().split("\n")[:-1] if line.startswith("step")]
        return {int(words[1]): (words[3], int(words[5])) for words in lines}

    def wait(self, condition):
        deadline = time.monotonic() + 240
        while not all(condition(self.steps(rank)) for rank in range(len(self.outputs))):
            assert time.monotonic() < deadline and all(process.poll() is None for process in self.processes)
            time.sleep(0.05)

    def kill(self):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize(
    ("replicas", "ranks", "tcp"), [(3, 1, False), (2, 2, True)], ids=["two healers", "FSDP2 over TCP"]
)
def test_killed_replicas_heal_and_go_on_bit_for_bit(replicas, ranks, tcp, tmp_path, request):
    # With every replica required, the survivor waits for the others, which then heal in one quorum.
    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=replicas, heartbeat_timeout_ms=2000)
    request.addfinalizer(lighthouse.shutdown)
    settings = {"TORCHFT_LIGHTHOUSE": lighthouse.address(), "MONARCH_RDMA_DISABLE_MEMORY_TRANSPORT": str(tcp)}
    settings["TORCHFT_QUORUM_TIMEOUT_SEC"] = "240"

    def start(number):
        replica = Replica(f"replica_{number}", ranks, settings, tmp_path)
        request.addfinalizer(replica.kill)
        return replica

    survivor, *victims = [start(number) for number in range(replicas)]
    survivor.wait(lambda steps: len(steps) >= 5)
    for victim in victims:
        victim.kill()

    for healer in [start(number) for number in range(1, replicas)]:
        healer.wait(lambda steps: len(steps) >= 5)
        for rank in range(ranks):
            healed = healer.steps(rank)
            survivor.wait(lambda steps, last=max(healed): last in steps)  # noqa: B008
            healthy = survivor.steps(rank)
            assert min(healed) > 5
            assert len({digest for digest, _ in healed.values()}) == len(healed)
            for step, (digest, read) in healed.items():
                assert digest == healthy[step][0]
                assert read > 3 * 4 * 64 * 257 // ranks  # a weight, and its two moments
