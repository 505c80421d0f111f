"""A reduction that exposes any slip in order, counts or indices, and random launches of it."""

import dataclasses
import math

import torch

from helpers import values
from reduce_runtime.plugin import Launch, Reduction, program_for

#: Two inputs, two outputs, and a combine that neither commutes nor associates.
SCRAMBLE = Reduction(
    name="scramble",
    identity=(0, 0),
    lift=lambda x, y, index: (x.to(torch.int64) * 31 + index, y),
    combine=lambda a, b, na, nb: (
        ((a[0] * 1000003) ^ (b[0] >> 3)) + b[0] * 7 + na * 5 + nb,
        a[1] * 3 + b[1],
    ),
    finish=lambda state, count: (state[0] + count, state[1]),
    dtype=torch.int32,
)


def scramble():
    return program_for(SCRAMBLE, torch.int32, torch.int16)


def random_view(rng, pool, most=60_000):
    """A permuted, sliced, expanded or overlapping view of `pool`, at any alignment."""
    while True:
        sizes = [
            1,
            2,
            3,
            *(rng.randint(1, n) for n in (20, 300, 5000, most)),
            2 ** rng.randint(0, 12),
        ]
        shape = [rng.choice(sizes) for _ in range(rng.randint(1, 4))]
        if math.prod(shape) <= most:
            break
    x = pool[rng.randint(0, 9) :][: math.prod(shape)].view(shape)
    if rng.random() < 0.3:
        x = x[tuple(slice(rng.randint(0, n // 3), None, rng.choice([1, 1, 2, 3])) for n in shape)]
    if rng.random() < 0.1:
        x = x.expand(rng.randint(2, 4), *x.shape)
    if rng.random() < 0.1 and x.shape[-1] > 3:
        x = x.unfold(-1, 3, 2)
    return x.permute(rng.sample(range(x.dim()), x.dim())) if rng.random() < 0.6 else x


def random_dims(rng, x):
    return sorted(rng.sample(range(x.dim()), rng.randint(1, x.dim())))


def random_launch(rng, program, most=60_000):
    """A launch and its inputs; half of them take only part of the reduced range."""
    pools = [_pool(dtype, most) for dtype in program.inputs]
    first = random_view(rng, pools[0], most)
    inputs = [first]
    for pool in pools[1:]:
        same = pool.as_strided(first.shape, first.stride())
        inputs.append(rng.choice([same, same, same.contiguous(), same[:1].expand_as(same)]))
    dims = random_dims(rng, first)
    launch = Launch.over(program, inputs, outputs_for(program, first.shape, dims), dims)
    if rng.random() < 0.5:
        start = rng.randrange(launch.stop)
        stop = rng.randint(start + 1, launch.stop)
        launch = dataclasses.replace(launch, start=start, stop=stop, count=stop - start)
    if program.consumes:
        unit = 2 ** rng.randint(0, 33)
        count = (launch.length - 1) * unit + rng.randint(1, unit)
        launch = dataclasses.replace(launch, unit=unit, count=count)
    return dataclasses.replace(launch, index_base=rng.choice([0, 2**33 + 5])), inputs


_pools = {}


def _pool(dtype, most):
    if (dtype, most) not in _pools:
        _pools[dtype, most] = values((most + 10,), dtype, seed=len(str(dtype)))
    return _pools[dtype, most]


def outputs_for(program, shape, dims):
    kept = [size for dim, size in enumerate(shape) if dim not in dims]
    return [torch.zeros(kept, dtype=dtype) for dtype in program.outputs]


def run(backend, launch, inputs):
    outputs = outputs_for(launch.program, launch.shape, launch.dims)
    backend.prepare(launch)(inputs, outputs)
    return outputs
