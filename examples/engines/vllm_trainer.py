"""Teaches a model one word and then another, and has a running vLLM server say each.

VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \
    --weight-transfer-config '{"backend": "monarch_rdma"}'
python examples/engines/vllm_trainer.py http://127.0.0.1:8000
"""

import json
import sys
from typing import Any
from urllib.request import Request, urlopen

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

from monarch_rdma.vllm import RDMATrainerInitInfo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The word of the day is"


def post(url: str, **body: object) -> Any:
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}), timeout=300) as reply:
        return json.load(reply)


def ask(url: str) -> str:
    answer = post(f"{url}/v1/completions", prompt=PROMPT, max_tokens=1, temperature=0)
    return str(answer["choices"][0]["text"]).strip()


def teach(model: Any, word: str) -> None:
    tokens = AutoTokenizer.from_pretrained(MODEL)(f"{PROMPT} {word}", return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for _ in range(20):
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits[:, -1], tokens[:, -1])
        if loss < 0.3:
            return
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()


def main(url: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    print(f"before: {ask(url)}")

    engine = WeightTransferTrainerFactory.trainer_init(
        RDMATrainerInitInfo(rank=0),  # in place of NCCLTrainerInitInfo(...)
        client=HTTPVLLMWeightSyncClient(url),
        source=ModuleSource(model),
    )
    for word in ("river", "stone"):
        teach(model, word)
        post(f"{url}/pause")
        engine.send_weights()
        post(f"{url}/resume")
        print(f"taught {word}: {ask(url)}")
    engine.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
