"""Times a heal of GPT-2's weights and AdamW state, from the send to the healer's return, by each transport in turn."""

import hashlib
import statistics
import time
from datetime import timedelta

import torch
from processes import Process
from torch.distributed import TCPStore
from torchft import ProcessGroupGloo
from torchft.checkpointing import HTTPTransport
from torchft.checkpointing.pg_transport import PGTransport

from monarch_rdma import configure, stats
from monarch_rdma.torchft import RDMATransport

ROUNDS, TIMEOUT, PORT = 7, timedelta(seconds=60), 20000
LAYER = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
SHAPES = [(50257, 768), (1024, 768), (768,), (768,), *LAYER * 12]
# The name of each transport, and whether it is kept to TCP.
CASES = [("HTTPTransport", True), ("PGTransport", True)]
CASES += [(name, tcp) for name in ("RDMATransport", "RDMATransport(snapshot=True)") for tcp in (False, True)]
transports, state = {}, {}


def set_up(rank):
    group = ProcessGroupGloo(TIMEOUT)
    group.configure(f"127.0.0.1:{PORT}/bench", str(rank), rank, 2)
    transports["HTTPTransport"] = HTTPTransport(TIMEOUT, num_chunks=0)  # as Manager makes it
    transports["PGTransport"] = PGTransport(group, TIMEOUT, torch.device("cpu"))
    transports["RDMATransport"] = RDMATransport()
    transports["RDMATransport(snapshot=True)"] = RDMATransport(snapshot=True)
    if rank == 0:
        for part in ("model", "exp_avg", "exp_avg_sq"):
            state[part] = {str(number): torch.rand(shape) for number, shape in enumerate(SHAPES)}
    return {name: transport.metadata() for name, transport in transports.items()}


def digest(state):
    hashed = hashlib.sha1()
    for part in state.values():
        for tensor in part.values():
            hashed.update(tensor.numpy())
    return hashed.digest()


def train(hashed):
    for transport in transports.values():
        transport.disallow_checkpoint()
    for part in state.values():
        for tensor in part.values():
            tensor.view(-1)[::4096] += 1
    return digest(state) if hashed else None


def send(name, step):
    started = time.monotonic()
    transports[name].send_checkpoint([1], step, state, TIMEOUT)
    return started


def receive(name, tcp, metadata, step, hashed):
    configure(rdma_disable_memory_transport=tcp)
    before = stats()["bytes"]
    got = transports[name].recv_checkpoint(0, metadata, step, TIMEOUT)
    ended, route = time.monotonic(), "tcp" if tcp else "memory"
    assert not name.startswith("RDMA") or stats()["bytes"][route] - before[route] > 1e9
    return ended, digest(got) if hashed else None


def main():
    store = TCPStore("127.0.0.1", PORT, is_master=True, wait_for_workers=False)
    seconds = {case: [] for case in CASES}
    with Process(tcp=False) as source, Process(tcp=False) as healer:
        healer.submit(set_up, 1)
        metadata = source(set_up, 0)
        for step, (number, (name, tcp)) in enumerate((n, case) for n in range(ROUNDS) for case in CASES):
            last = number == ROUNDS - 1
            expected = source(train, last)
            receiving = healer.submit(receive, name, tcp, metadata[name], step, last)
            started = source(send, name, step)
            ended, got = receiving.result()
            assert got == expected
            seconds[name, tcp].append(ended - started)
    del store
    print(f"{12 * sum(torch.Size(shape).numel() for shape in SHAPES) / 1e9:.2f} GB, medians of {ROUNDS} rounds")
    for (name, tcp), times in seconds.items():
        ratios = sorted(default / ours for default, ours in zip(seconds[CASES[0]], times, strict=True))
        print(
            f"{name:29} {'tcp' if tcp else 'memory':6} {statistics.median(times):6.3f} s  "
            f"{statistics.median(ratios):.2f}x HTTPTransport ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
