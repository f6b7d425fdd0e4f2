"""A trainer keeps training GPT-2, while two generators pull its weights and give the same output."""

import multiprocessing
import sys
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

from monarch_rdma import RDMATcpFallbackWarning, StateDictBuffer, configure

MODEL = "openai-community/gpt2"
PROMPT = torch.tensor([[15496, 11, 616, 1438, 318]])  # "Hello, my name is"
GPT2: Any = transformers.GPT2LMHeadModel
STEPS = 3


def logits(model: Any) -> Any:
    with torch.no_grad():
        return model.eval()(PROMPT).logits.numpy()


def generate(name: str, pipe: Connection) -> None:
    model = GPT2(transformers.GPT2Config())
    pipe.send("ready")
    weights: StateDictBuffer = pipe.recv()
    size, route = sum(p.nbytes for p in model.parameters()), weights.transport
    outputs, version = {}, -1
    while version < STEPS:
        weights.wait(version + 1, timeout=300).get()
        start = time.perf_counter()
        version = weights.read_into(model).get()  # never a mix of two versions
        rate = size / (time.perf_counter() - start) / 1e9
        print(f"{name}: pulled version {version}, {size / 1e6:.0f} MB over {route} at {rate:.1f} GB/s", flush=True)
        outputs[version] = logits(model)
    pipe.send(outputs)


def load() -> Any:
    try:
        model = GPT2.from_pretrained(MODEL)
        print(f"trainer: loaded {MODEL}", flush=True)
    except (OSError, RuntimeError):
        model = GPT2(transformers.GPT2Config())
        print("trainer: no model hub in reach, so using random weights of GPT-2's shape", flush=True)
    return model


def main() -> int:
    configure(rdma_host="127.0.0.1")  # every process is on this host
    warnings.simplefilter("ignore", RDMATcpFallbackWarning)
    context, pipes = multiprocessing.get_context("spawn"), []
    for name in ("generator 0", "generator 1"):
        ours, theirs = context.Pipe()
        context.Process(target=generate, args=(name, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    model = load()
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=1e-3), [logits(model)]

    with StateDictBuffer(model, readonly=True) as weights:
        for pipe in pipes:
            pipe.recv()
            pipe.send(weights)
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(PROMPT).logits[0, :-1], PROMPT[0, 1:])
            torch.autograd.backward(loss)
            with weights.updating():
                optimizer.step()
            print(f"trainer: made version {weights.version} from a loss of {loss.item():.2f}", flush=True)
            expected.append(logits(model))
        outputs = [item for pipe in pipes for item in pipe.recv().items()]

    same = all((output == expected[version]).all() for version, output in outputs)
    print("at every version pulled, the outputs are identical" if same else "THE OUTPUTS DIFFER")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
