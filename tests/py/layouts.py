"""Seeded random tensors, which two processes can make alike, of torch or numpy."""

import math


def random_view(library, rng, like=None):
    """A tensor and a view of it: sliced with steps, permuted, and perhaps expanded unless it is `like` another."""
    sizes = [0, 1, 1, 2, 3, 5, 8, 8, 40, 300]
    shape = list(like.shape) if like is not None else [rng.choice(sizes) for _ in range(rng.randint(0, 4))]
    while like is None and math.prod(shape) > 20_000:
        shape.pop()
    dtype = (
        like.dtype
        if like is not None
        else getattr(library, rng.choice(["uint8", "int16", "float32", "int64", "complex128"]))
    )
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    cuts = [(rng.choice([0, 0, 3]), rng.choice([1, 1, 1, 2])) for _ in shape]
    stored = [start + shape[d] * step for d, (start, step) in zip(order, cuts, strict=True)]
    base = library.zeros(stored, dtype=dtype)
    base.reshape(-1)[...] = (library.arange(math.prod(stored)) * 7 + rng.randrange(100)) % 251
    view = base[(*(slice(start, None, step) for start, step in cuts), ...)]
    view = library.moveaxis(view, list(range(len(shape))), order) if shape else view
    if like is None and shape and rng.random() < 0.15:
        view = library.broadcast_to(view[..., None, :], (*view.shape[:-1], 3, view.shape[-1]))
    return base, view


def random_key(rng, shape, backwards=False):
    key = []
    for size in shape[: rng.randint(0, len(shape))]:
        if rng.random() < 0.1:
            key.append(None)
        if size and rng.random() < 0.2:
            key.append(rng.randrange(-size, size))
        else:
            start, stop = (rng.choice([None, None, rng.randint(-size - 1, size + 1)]) for _ in range(2))
            key.append(slice(start, stop, rng.choice([None, 1, 2, 3, *([-1, -2] if backwards else [])])))
    return (*key, ...)
