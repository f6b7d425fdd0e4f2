"""Random weight loaders, each with an owner's tensors and a state for it to fill."""

import math
import random

import torch

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def same_bits(a, b):
    a, b = (t.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for t in (a, b))
    return torch.equal(a, b)


def random_shape(rng, numel):
    shape = []
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([n for n in range(1, numel + 1) if numel % n == 0]))
        numel //= shape[-1]
    return (*shape, numel)


def random_view(rng, t):
    """A function that gives a view of a tensor like `t`, in which no two elements share memory."""
    if not t.dim():
        return lambda t: t[None]
    dim = rng.randrange(t.dim())
    n = t.shape[dim]
    start, order, step = rng.randrange(n), rng.sample(range(t.dim()), t.dim()), rng.randint(1, 3)
    length, chunk = rng.randint(1, n - start), rng.randrange(len(t.chunk(2, dim)))
    return rng.choice(
        [
            lambda t: t.narrow(dim, start, length),
            lambda t: t.select(dim, start),
            lambda t: t.unbind(dim)[start],
            lambda t: t.chunk(2, dim)[chunk],
            lambda t: t.split([start, n - start], dim)[1],
            lambda t: t[(slice(None),) * dim + (slice(start // 2, None, step),)],
            lambda t: t.permute(order),
            lambda t: t.transpose(0, -1),
            lambda t: t.movedim(dim, 0),
            lambda t: t.unsqueeze(dim),
            lambda t: t.squeeze(),
            lambda t: t.diagonal() if t.dim() > 1 else t.detach(),
            lambda t: t.data,
        ]
    )


def random_step(rng, t, casts):
    """A function of a tensor like `t` that can be traced."""
    if rng.random() < 0.45:
        return random_view(rng, t)
    shape, dim, dtype = random_shape(rng, t.numel()), rng.randint(0, t.dim()), rng.choice(casts)
    steps = [
        lambda t: t.reshape(shape),
        lambda t: t.reshape(shape),
        lambda t: t.flatten(),
        lambda t: t.contiguous(),
        lambda t: t.clone(),
        lambda t: t.to(dtype),
        lambda t: t.to("cpu", dtype, copy=True),
        lambda t: torch.empty(t.shape, dtype=dtype).copy_(t),
    ]
    if t.numel() < 300 and t.dim() < 5:
        steps += [lambda t: t.expand(2, *t.shape), lambda t: torch.stack([t, t.clone()], dim)]
    if t.numel() < 300 and t.dim():
        steps += [
            lambda t: torch.cat(t.chunk(3, dim - 1)[::-1], dim - 1),
            lambda t: t.repeat_interleave(2, dim - 1),
            lambda t: t.unfold(-1, min(2, t.shape[-1]), 1),
        ]
    return rng.choice(steps)


def _halved_in_a_copy(t):
    t = t.clone()
    t[...].mul_(0.5)
    return t


COMPUTATIONS = [
    lambda t: t * 2,
    lambda t: -t,
    lambda t: t.flip(list(range(t.dim()))) + 0,
    lambda t: t.to(torch.int32).to(t.dtype),
    lambda t: t * t.max().item(),
    lambda t: t + (1 if t.sum() > 0 else 2),
    lambda t: torch.tensor(t.tolist(), dtype=t.dtype),
    lambda t: torch.from_numpy(t.double().numpy().copy()).to(t.dtype),
    lambda t: torch.zeros_like(t).add_(t),
    _halved_in_a_copy,
]

COPIES = [
    lambda to, t: to.copy_(t),
    lambda to, t: to.data.copy_(t, non_blocking=True),
    lambda to, t: to.__setitem__(..., t),
    lambda to, t: torch._foreach_copy_([to], [t]),
]

MEDDLING = [
    lambda to, t: (to.copy_(t), to.mul_(2)),
    lambda to, t: to.add_(t.to(to.dtype)),
    lambda to, t: to.copy_(to + t),
    lambda to, t: (to.zero_(), to.copy_(t)),
    lambda to, t: (to.copy_(t), to[..., :1].fill_(3) if to.dim() else None),
    lambda to, t: torch.add(t.expand(to.shape).to(to.dtype), 1, out=to.data),
]


class Case:
    """`traceable` loaders use only views, casts and copies. The others also compute, and meddle with the state."""

    def __init__(self, seed, traceable):
        self.seed = seed
        rng = self._rng = random.Random(seed)
        self.sources, self._buffers, self._jobs = {}, [], []
        for _ in range(rng.randint(1, 5)):
            self._add_job(traceable or rng.random() < 0.5)
        self._style = rng.choice(["stream", "dict", "sorted"])

    def _add_job(self, traceable):
        rng = self._rng
        dtype = rng.choice([*FLOATS, torch.float32, torch.int16] if traceable else FLOATS)
        shape = random_shape(rng, rng.choice([1, 6, 24, 36, 60, 64, 120]))
        keys = [f"w{len(self.sources) + i}" for i in range(rng.choice([1, 1, 1, 2, 3]))]
        self.sources.update(dict.fromkeys(keys, (shape, dtype)))
        # Any order of these rounds at most once on the way.
        casts = [torch.float64, torch.float32, rng.choice(FLOATS)] if dtype.is_floating_point else [dtype]
        if dtype is torch.float64:
            del casts[1]
        join, dim = rng.choice([torch.cat, torch.stack]), rng.randrange(len(shape))
        steps = [lambda ts: join(ts, dim) if len(ts) > 1 else ts[0]]
        t = steps[0]([torch.zeros(shape, dtype=dtype) for _ in keys])
        for _ in range(rng.randrange(7)):
            steps.append(random_step(rng, t, casts))
            t = steps[-1](t)
        meddles = not traceable and rng.random() < 0.5
        if not traceable and not meddles:
            steps.insert(rng.randint(1, len(steps)), rng.choice(COMPUTATIONS))
            steps = [f for step in steps for f in ([step, torch.Tensor.contiguous] if step in COMPUTATIONS else [step])]
        shape = (2, *t.shape) if rng.random() < 0.15 else tuple(t.shape)
        place = self._place(shape, rng.choice(FLOATS) if dtype.is_floating_point else dtype)
        self._jobs.append((keys, steps, place, rng.choice(MEDDLING if meddles else COPIES)))

    def _place(self, shape, dtype):
        """Picks elements of a new tensor of the state, or of one that an earlier job writes to."""
        rng = self._rng
        order, padding = rng.sample(range(len(shape)), len(shape)), [rng.choice([0, 0, 2]) for _ in shape]
        outer = [shape[dim] + padding[dim] for dim in order]
        numel = math.prod(outer)
        fitting = [i for i, (n, d) in enumerate(self._buffers) if n >= numel and d == dtype]
        if not fitting or rng.random() < 0.3:
            fitting = [len(self._buffers)]
            self._buffers.append((numel * rng.choice([1, 1, 3]), dtype))
        index = rng.choice(fitting)
        start = rng.randint(0, self._buffers[index][0] - numel)
        box = tuple(slice(pad // 2, pad // 2 + n) for n, pad in zip(shape, padding, strict=True))
        back = [order.index(dim) for dim in range(len(shape))]
        return lambda state: state[f"p{index}"][start : start + numel].view(outer).permute(back)[box]

    def weights(self, version):
        generator = torch.Generator().manual_seed(self.seed * 100 + version)
        return {
            key: (torch.randn(shape, generator=generator, dtype=torch.float64) * 50).to(dtype)
            for key, (shape, dtype) in self.sources.items()
        }

    def state(self):
        return {f"p{i}": (torch.arange(n) % 97).to(dtype) for i, (n, dtype) in enumerate(self._buffers)}

    def loader(self, state):
        def do(job, given):
            keys, steps, place, write = job
            t = [given[key] for key in keys]
            for step in steps:
                t = step(t)
            write(place(state), t)

        @torch.no_grad()
        def load(weights):
            if self._style == "dict":
                given = dict(weights)
                for job in reversed(self._jobs):
                    do(job, given)
                return
            given = {}
            for key, tensor in sorted(weights, key=lambda pair: pair[0]) if self._style == "sorted" else weights:
                given[key] = tensor
                for job in self._jobs:
                    if key in job[0] and given.keys() >= set(job[0]):
                        do(job, given)

        return load
