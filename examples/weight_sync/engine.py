"""Serves whichever GPT-2 is published at PATH, in a layout of its own: python engine.py PATH [--fetch].

Each line of input is a prompt, as a list of tokens. It answers each from the newest version.
"""

import json
import sys
import time
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from monarch_rdma import Replica, lookup

LAYERS, WIDTH, HEADS, POSITIONS, TOKENS = 12, 768, 12, 1024, 50257
PADDED_TOKENS = 50304  # a multiple of 64, as kernels like


class Stack(nn.Module):
    """One weight and one bias from each layer."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(LAYERS, *shape))
        self.bias = nn.Parameter(torch.empty(LAYERS, shape[0]))

    def forward(self, x: Tensor, layer: int) -> Tensor:
        if self.weight.ndim == 2:
            return functional.layer_norm(x, (WIDTH,), self.weight[layer], self.bias[layer])
        return functional.linear(x, self.weight[layer], self.bias[layer])


class Engine(nn.Module):
    """Unlike the trainer's model, it has other names, stacked layers, transposed matrices, and Q, K and V apart."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(PADDED_TOKENS, WIDTH))
        self.positions = nn.Parameter(torch.empty(POSITIONS, WIDTH))
        self.norm1, self.norm2, self.last_norm = Stack(WIDTH), Stack(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (Stack(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = Stack(4 * WIDTH, WIDTH), Stack(WIDTH, 4 * WIDTH)

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Ordinary torch, which knows nothing of monarch_rdma. A replica traces it, and never runs it on data."""
        stacks = {
            "ln_1": [self.norm1],
            "attn.c_attn": [self.q, self.k, self.v],
            "attn.c_proj": [self.out],
            "ln_2": [self.norm2],
            "mlp.c_fc": [self.up],
            "mlp.c_proj": [self.down],
        }
        for key, weight in weights:
            match key.split("."):
                case ["transformer", "h", layer, *path, kind]:
                    ours = stacks[".".join(path)]
                    for stack, part in zip(ours, weight.t().chunk(len(ours)), strict=True):
                        getattr(stack, kind)[int(layer)].copy_(part)
                case ["transformer", "ln_f", kind]:
                    getattr(self.last_norm, kind).copy_(weight)
                case ["transformer", "wpe", "weight"]:
                    self.positions.copy_(weight)
                case ["transformer", "wte", "weight"]:
                    self.tokens[:TOKENS].copy_(weight)
                    self.tokens[TOKENS:].zero_()

    @torch.no_grad()
    def forward(self, prompt: list[int]) -> Tensor:
        x = self.tokens[prompt] + self.positions[: len(prompt)]
        for layer in range(LAYERS):
            normed = self.norm1(x, layer)
            q, k, v = (
                stack(normed, layer).unflatten(1, (HEADS, -1)).transpose(0, 1) for stack in (self.q, self.k, self.v)
            )
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(attended.transpose(0, 1).flatten(1), layer)
            x = x + self.down(functional.gelu(self.up(self.norm2(x, layer), layer), approximate="tanh"), layer)
        return functional.linear(self.last_norm(x[-1]), self.tokens[:TOKENS])


def main(path: str, fetch: bool) -> None:
    engine = Engine()
    # The function is called again whenever the trainer has gone.
    with Replica(lambda: lookup(path, timeout=600), engine, loader=engine.load_weights) as replica:
        for line in sys.stdin:
            if fetch:
                replica.fetch(timeout=600).get()  # the engine could go on serving meanwhile
            began = time.perf_counter()
            version = replica.apply() if fetch else replica.pull(timeout=600).get()
            pause, logits = time.perf_counter() - began, engine(json.loads(line))
            print(json.dumps({"version": version, "logits": logits.tolist(), "pause": pause}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], "--fetch" in sys.argv[2:])
