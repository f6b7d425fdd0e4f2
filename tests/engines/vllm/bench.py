"""Times an update of a real LLM in another process: by this backend, and by vLLM's reload of a checkpoint in memory."""

import statistics
import tempfile
import time

import torch
from llms import SMOL, Client, trainer
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from vllm.distributed.weight_transfer import ModuleSource

from support import Peer

ROUNDS = 9
DIGESTS = "llm.collective_rpc('compute_weight_checksums')"


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(peer, directory):
    peer.start("from llms import SMOL, make_llm; llm = make_llm(SMOL)")
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).requires_grad_(False)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # out of the mapped file
    model.config.save_pretrained(directory)
    peer.finish()
    sender = trainer(Client(peer), ModuleSource(model))
    reload = "llm.collective_rpc('reload_weights', kwargs={'weights_path': path})"
    times = {"monarch_rdma": [], "save and reload": [], "reload alone": []}
    before = None
    for _ in range(ROUNDS):
        for parameter in model.parameters():
            parameter.mul_(1.01)
        times["monarch_rdma"].append(timed(sender.send_weights))
        ours = peer(DIGESTS)
        saving = timed(lambda: save_file(dict(model.named_parameters()), f"{directory}/model.safetensors"))
        times["reload alone"].append(timed(lambda: peer(reload, path=directory)))
        times["save and reload"].append(saving + times["reload alone"][-1])
        assert ours == peer(DIGESTS) != before, "the two ways do not give the same new weights"
        before = ours
    sender.shutdown()
    print(f"{SMOL}, {sum(each.nbytes for each in model.parameters()) / 1e6:.0f} MB, {ROUNDS} updates")
    return times


def main():
    peer = Peer()
    try:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
            times = measure(peer, directory)
    finally:
        peer.kill()
    ours = statistics.median(times["monarch_rdma"])
    for name, seconds in times.items():
        median = statistics.median(seconds)
        print(f"{name:16} median {median * 1e3:6.1f} ms, {median / ours:4.1f}x ours; first {seconds[0] * 1e3:6.1f} ms")


if __name__ == "__main__":
    main()
