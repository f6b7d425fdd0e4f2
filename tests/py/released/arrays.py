"""Arrays and models that every process can make alike from a seed."""

import math

import numpy as np

from support import pattern


def array(seed, *shape):
    return np.frombuffer(pattern(4 * math.prod(shape), seed), np.int32).reshape(shape)


def model(seed):
    return {"weight": array(seed, 300, 500), "turned": array(seed, 40, 30).T, "steps": array(seed, 1)}


def fill(state, seed):
    for key, value in state.items():
        value[...] = model(seed)[key]


def raw(state):
    return {key: value.tobytes() for key, value in state.items()}
