"""A trainer exposes GPT-2's weights, and a second process pulls them."""

import multiprocessing
import sys
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

from monarch_rdma import RDMAAction, RDMABuffer, RDMATcpFallbackWarning, configure

MODEL = "openai-community/gpt2"
PROMPT = torch.tensor([[15496, 11, 616, 1438, 318]])  # "Hello, my name is"
GPT2: Any = transformers.GPT2LMHeadModel


def logits(model: Any) -> Any:
    with torch.no_grad():
        return model.eval()(PROMPT).logits.numpy()


def trainer(pipe: Connection) -> None:
    configure(rdma_host="127.0.0.1")  # both processes are on this host
    warnings.simplefilter("ignore", RDMATcpFallbackWarning)
    try:
        model = GPT2.from_pretrained(MODEL)
        print(f"trainer: loaded {MODEL}", flush=True)
    except (OSError, RuntimeError):
        model = GPT2(transformers.GPT2Config())
        print("trainer: no model hub in reach, so using random weights of GPT-2's shape", flush=True)
    buffers = {name: RDMABuffer(weight.view(-1), readonly=True) for name, weight in model.named_parameters()}
    pipe.send((buffers, logits(model)))
    pipe.recv()  # the trainer runs no Python while its weights are read


def main() -> int:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    context.Process(target=trainer, args=(theirs,), daemon=True).start()
    theirs.close()
    model = GPT2(transformers.GPT2Config())
    buffers, expected = pipe.recv()
    print(f"generator: before the pull, logits differ by up to {abs(logits(model) - expected).max():.1f}")

    pull = RDMAAction()
    for name, weight in model.named_parameters():
        pull.read_remote(weight.view(-1), buffers[name])
    size, route = sum(b.size() for b in buffers.values()), next(iter(buffers.values())).transport
    for attempt in ("pulled", "pulled again"):
        start = time.perf_counter()
        pull.submit().get()
        rate = size / (time.perf_counter() - start) / 1e9
        print(f"generator: {attempt} {size / 1e6:.0f} MB over {route} at {rate:.1f} GB/s")
    pipe.send("done")

    same = (logits(model) == expected).all()
    print("the two outputs are identical" if same else "THE TWO OUTPUTS DIFFER")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
