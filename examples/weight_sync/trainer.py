"""Trains GPT-2 and publishes its weights at PATH: python trainer.py PATH.

Each line of input is a token, which it learns as the next after a prompt.
It answers each with the new version, and what that says.
"""

import json
import sys
from typing import Any

import torch
import transformers

from monarch_rdma import StateDictBuffer, publish

NAME = "openai-community/gpt2"
PROMPT = [15496, 11, 616, 1438, 318]  # "Hello, my name is"
GPT2: Any = transformers.GPT2LMHeadModel


def load() -> tuple[Any, Any]:
    """The model, and what turns its tokens into text."""
    transformers.logging.disable_progress_bar()
    try:
        return GPT2.from_pretrained(NAME), transformers.AutoTokenizer.from_pretrained(NAME).decode
    except (OSError, RuntimeError):
        print("trainer: no model hub in reach, so using random weights of GPT-2's shape", file=sys.stderr)
        return GPT2(transformers.GPT2Config()), str


def main(path: str) -> None:
    model, decode = load()
    optimizer = torch.optim.SGD(model.eval().parameters(), lr=1e-4)

    def answer(version: int) -> None:
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT])).logits[0, -1]
        text = decode([*PROMPT, int(logits.argmax())])
        print(json.dumps({"version": version, "prompt": PROMPT, "logits": logits.tolist(), "text": text}), flush=True)

    with StateDictBuffer(model, snapshots=2) as weights:  # so that no update waits for an engine
        publish(weights, path)
        answer(weights.version)
        for line in sys.stdin:
            optimizer.zero_grad()
            torch.autograd.backward(-model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)[json.loads(line)])
            with weights.updating():
                optimizer.step()
            answer(weights.version)


if __name__ == "__main__":
    main(sys.argv[1])
