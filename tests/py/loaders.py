"""Weight loaders, random and handmade, each with an owner's tensors and a state for it to fill."""

import copy
import ctypes
import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import torch

from monarch_rdma import StateDictBuffer, TensorShard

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


class Engine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.full((4, 6), value)) for value in (7.0, 8.0))
        self.register_buffer("outside", torch.full((4, 6), 9.0), persistent=False)
        self.scale, self.cache = 5.0, {}

    def tensors(self):
        found = (
            self.state_dict() | vars(self) | self.cache | {"outside": self.outside, "scale": torch.tensor(self.scale)}
        )
        return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}

    def equals(self, other):
        ours, theirs = self.tensors(), other.tensors()
        return list(ours) == list(theirs) and all(same_bits(ours[key], theirs[key]) for key in ours)


def two_weights(version):
    generator = torch.Generator().manual_seed(version)
    weights = {key: torch.randn(4, 6, generator=generator) for key in "ab"}
    weights["b"][0, 0] = 0.8 - version / 5
    return weights


def loader_with(action, engine):
    """It copies "a", and leaves "b" to the action."""

    @torch.no_grad()
    def load(weights):
        for key, tensor in weights:
            engine.a.copy_(tensor) if key == "a" else action(engine, tensor)

    return load


def in_a_thread(engine, w):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.b.data.copy_, w).result()


def by_exact_type(engine, w):
    assert type(w) is torch.Tensor
    engine.b.copy_(w)


def in_inference_mode(engine, w):
    with torch.inference_mode():
        engine.b.narrow(0, 0, 4).copy_(w.t().reshape(6, 4).to(torch.half).t())


def swallowing_errors(engine, w):
    try:
        engine.b.copy_(w.clone().resize_(4, 6))
    except BaseException:
        engine.b.zero_()


def in_a_cycle(engine, w):
    cycle = [w]
    cycle.append(cycle)
    engine.b.copy_(w)


def _as_stored(t):
    return t.as_strided((4, 6), (6, 1))


# What is done with "b", and the keys that it makes whole.
ACTIONS = {
    "rows padded": (lambda e, w: (e.b[:3].copy_(w[:3]), e.b[3:].data.fill_(0)), ""),
    "columns padded": (lambda e, w: (e.b[:, 4:].zero_(), e.b[:, :4].copy_(w[:, :4])), ""),
    "padded from a constant": (lambda e, w: (e.b[::2].copy_(w[:2]), e.b[1::2].copy_(torch.arange(6) * 2)), ""),
    "row by row": (lambda e, w: [e.b.__setitem__(torch.tensor(3 - i), w[i]) for i in range(4)], ""),
    "cat with out": (lambda e, w: torch.cat([w[2:], w[:2]], out=e.b.data), ""),
    "layout changed in place": (lambda e, w: e.b.copy_(w.view(6, 4).t_()), ""),
    "as a parameter": (lambda e, w: e.b.copy_(torch.nn.Parameter(w)), ""),
    "as_strided": (lambda e, w: e.b.copy_(w.t().contiguous().as_strided((4, 6), (2, 3), 1)), ""),
    "channels last": (lambda e, w: e.b.copy_(_as_stored(torch.stack([w.view(1, 2, 2, 6).movedim(3, 1)] * 2))), ""),
    "looks real": (lambda e, w: w.device.type == "cpu" and not w.is_meta and repr(w) and e.b.copy_(w.to(e.b)), ""),
    "compares addresses": (lambda e, w: e.a.data_ptr() != e.b.data_ptr() and e.b.copy_(w), ""),
    "reads another tensor": (lambda e, w: e.b.copy_(w if e.outside[0, 0].item() == 9 else w[0]), ""),
    "inference mode": (in_inference_mode, ""),
    "garbage": (in_a_cycle, ""),
    "computed": (lambda e, w: e.b.copy_(w.exp()), "b"),
    "rounded twice": (lambda e, w: e.b.copy_(w.half().bfloat16()), "b"),
    "through integers": (lambda e, w: e.b.copy_(w.int()), "b"),
    "reinterpreted": (lambda e, w: e.b.copy_(w.view(torch.int32)), "b"),
    "negated lazily": (lambda e, w: e.b.copy_(torch._neg_view(w)), "b"),
    "source changed": (lambda e, w: (w[1].zero_(), e.b.copy_(w)), "b"),
    "source scaled": (lambda e, w: e.b.copy_(w.data.mul_(w[0, 0].item())), "b"),
    "source transposed": (lambda e, w: e.b.copy_(w.t_().exp().t()), "b"),
    "zeroed first": (lambda e, w: (e.b.zero_(), e.b[1:].copy_(w[1:])), "b"),
    "padded in a copy": (lambda e, w: e.b.copy_(torch.nn.functional.pad(w[:, :4], (0, 2))), "b"),
    "scaled after": (lambda e, w: e.b.copy_(w).mul_(2), "b"),
    "accumulated": (lambda e, w: e.b.lerp_(w, 0.5), "b"),
    "permuted": (lambda e, w: e.b.__setitem__([2, 0, 3, 1], w), "b"),
    "masked": (lambda e, w: e.b.copy_(w * len(w[w > 0])), "b"),
    "sparse": (lambda e, w: e.b.copy_(w.to_sparse().to_dense()), "b"),
    "written outside": (lambda e, w: (e.outside.copy_(w), e.b.copy_(e.outside)), "b"),
    "item": (lambda e, w: (e.b.copy_(w), setattr(e, "scale", w[0, 0].item())), "b"),
    "formatted": (lambda e, w: e.b.fill_(float(f"{w[0, 0]:.2f}")), "b"),
    "list of elements": (lambda e, w: e.b.copy_(torch.tensor(list(w[0]))), "b"),
    "legacy constructor": (lambda e, w: e.b.copy_(torch.Tensor(list(w[0]))), "b"),
    "numpy": (lambda e, w: e.b.detach().numpy().__setitem__(..., w.numpy()), "b"),
    "dlpack": (lambda e, w: e.b.copy_(torch.from_dlpack(w)), "b"),
    "deepcopy": (lambda e, w: e.b.copy_(copy.deepcopy(w)), "b"),
    "apply_": (lambda e, w: e.b.copy_(w).detach().apply_(abs), "b"),
    "data assigned": (lambda e, w: setattr(e.b, "data", w), "b"),
    "set_": (lambda e, w: e.b.set_(w * 2), "b"),
    "parameter replaced": (lambda e, w: setattr(e, "b", torch.nn.Parameter(w)), "b"),
    "parameter replaced unseen": (lambda e, w: e._parameters.update(b=torch.nn.Parameter(w + 1)), "b"),
    "assign=True": (lambda e, w: e.load_state_dict({"b": w}, strict=False, assign=True), "b"),
    "kept as an attribute": (lambda e, w: (e.b.copy_(w), setattr(e, "kept", w.t())), "b"),
    "kept in a dict": (lambda e, w: (e.b.copy_(w), e.cache.update(kept=w)), "b"),
    "reads the state": (lambda e, w: e.b.copy_(w + e.a), "ab"),
    "overwrites another key": (lambda e, w: (e.b.copy_(w), e.a[0, 0].copy_(w.sum())), "ab"),
    "swapped": (lambda e, w: torch.utils.swap_tensors(e.b, torch.nn.Parameter(w * 1)), "ab"),
    "by address": (lambda e, w: ctypes.memmove(e.b.data_ptr(), w.data_ptr(), w.nbytes), "ab"),
    "fails on made-up values": (lambda e, w: e.b.copy_(w / (1 / (w[0, 0].item() - 1))), "ab"),
    "thread": (in_a_thread, "ab"),
    "exact type": (by_exact_type, "ab"),
    "swallows errors": (swallowing_errors, "ab"),
}


class Trainer:
    """One to three ranks in one process. Each has a random slice of every tensor."""

    def __init__(self, weights_at, seed):
        self._weights_at, rng = weights_at, random.Random(seed)
        self._states = [{} for _ in range(seed % 3 + 1)]
        for key, whole in weights_at(0).items():
            dim = rng.randrange(whole.dim())
            bounds = [0, *sorted(rng.randint(0, whole.shape[dim]) for _ in self._states[1:]), whole.shape[dim]]
            for state, (start, end) in zip(self._states, itertools.pairwise(bounds), strict=True):
                origin = tuple(start * (each == dim) for each in range(whole.dim()))
                state[key] = TensorShard(whole.narrow(dim, start, end - start).clone(), tuple(whole.shape), origin)
        self.ranks = [StateDictBuffer(state) for state in self._states]

    def update(self, version):
        weights = self._weights_at(version)
        for rank, state in zip(self.ranks, self._states, strict=True):
            with rank.updating(version=version):
                for key, shard in state.items():
                    box = tuple(slice(at, at + n) for at, n in zip(shard.origin, shard.local.shape, strict=True))
                    shard.local.copy_(weights[key][box])

    def close(self):
        for rank in self.ranks:
            rank.drop().get()
