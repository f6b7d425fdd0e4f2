"""`vllm serve`, updated over its HTTP API."""

import sys

import pytest
import requests
from groups import Group
from llms import PROMPT, SMOL, save, serve

from support import ROOT, run

START = """
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource
from llms import torch, trained, trainer
dist.init_process_group('gloo', f'file://{store}', rank=rank, world_size=3)
mesh = dist.init_device_mesh('cpu', (3,))
model = fully_shard(trained('llama', 0), mesh=mesh)
sender = trainer(HTTPVLLMWeightSyncClient(url), ModuleSource(model), rank)
"""

SEND = """
with torch.no_grad():
    for ours, new in zip(model.parameters(), trained('llama', version).parameters()):
        ours.copy_(distribute_tensor(new.data, mesh, ours.placements, src_data_rank=None))
sender.send_weights()
"""


def post(url, **body):
    reply = requests.post(url, json=body, timeout=300)
    reply.raise_for_status()
    return reply.json()


def outcome(url):
    answer = post(f"{url}/v1/completions", prompt=PROMPT, max_tokens=4, temperature=0, return_token_ids=True)
    return answer["choices"][0]["token_ids"], post(f"{url}/collective_rpc", method="compute_weight_checksums")


def test_example_teaches_a_served_model_two_words():
    with serve(SMOL) as url:
        lines = run(sys.executable, ROOT / "examples/engines/vllm_trainer.py", url).stdout.splitlines()
    assert lines[-2:] == ["taught river: river", "taught stone: stone"]


def test_three_fsdp_ranks_update_two_tensor_parallel_workers(tmp_path):
    paths = [save(tmp_path / str(version), "llama", version) for version in range(3)]
    ranks = Group(3)
    try:
        with serve(paths[0], "--tensor-parallel-size=2", "--skip-tokenizer-init", "--no-enable-prefix-caching") as url:
            expected = [outcome(url)]
            for path in paths[1:]:
                post(f"{url}/collective_rpc", method="reload_weights", kwargs={"weights_path": path})
                expected.append(outcome(url))
            assert len({tuple(tokens) for tokens, _ in expected}) == 3

            ranks(START, store=tmp_path / "store", url=url)
            post(f"{url}/start_weight_update")  # of a trainer that has died
            for version in (0, 1, 2):
                ranks(SEND, version=version)
                assert outcome(url) == expected[version]

        for rank in ranks:  # and with the server gone, none takes its send for a success
            rank.start("sender.send_weights()")
        for rank in ranks:
            with pytest.raises(Exception, match="Connection refused"):
                rank.finish()
    finally:
        ranks.kill()
