"""Scans, masks and groups at the level of launches, and what plain launches say they must give."""

import math

import torch

import reduce_runtime as rr
from reduce_runtime._ops.core.reduction_interface import ordered
from reduce_runtime._ops.core.reduction_op import REDUCTIONS
from reduce_runtime._runtime import registry
from reduce_runtime._runtime.execute import prepare_groups, prepare_scan
from reduce_runtime._runtime.planner import aligned_blocks
from reduce_runtime.plugin import Groups, Launch, Reduction, program_for

#: Wrapping integers in which any change of order, shape, index or count shows.
HASH = Reduction(
    identity=(7, 0),
    lift=lambda x, index: (x + index * 31, index),
    combine=lambda a, b, na, nb: (a[0] * 1000003 + b[0] * 7919 + na * 101 + nb * 13, b[1]),
    finish=lambda state, count: (state[0] + count * 17, state[1]),
)
PROGRAMS = {
    "hash": program_for(HASH, torch.int32),
    "sum": program_for(REDUCTIONS["sum"].reduction, torch.float32),
    "mean": program_for(REDUCTIONS["mean"].reduction, torch.bfloat16),
}
#: Each built-in reduction, with values for its parameters.
CALLS = [
    *(
        (name, {"correction": 0} if "correction" in r.params else {})
        for name, r in REDUCTIONS.items()
    ),
    *(("vector_norm", {"ord": ord}) for ord in (0, 1, 3, math.inf, -math.inf)),
]
DIFFERENTIABLE = [
    (name, params, dtype)
    for name, params in CALLS
    for dtype in [
        torch.float64,
        *[torch.cdouble] * (REDUCTIONS[name].interface.check_dtype is not ordered),
    ]
    if REDUCTIONS[name].derivative
]


def as_tuple(results):
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def alone(name, x, **keywords):
    """The public reduction along the last dim."""
    return getattr(rr, name)(*[x] * REDUCTIONS[name].interface.inputs, dim=-1, **keywords)


def over(program, x, outputs, dims):
    """A launch whose outputs keep their strides along the dims."""
    strides = tuple(y.stride() for y in outputs)
    length = torch.Size(x.shape[dim] for dim in dims).numel()
    return Launch(
        program, x.device, tuple(x.shape), dims, (x.stride(),), strides, 0, length, length
    )


def empties(program, shape):
    return [torch.empty(shape, dtype=dtype) for dtype in program.outputs]


def reduced(program, x, dim, **range):
    outputs = empties(program, x.shape[:dim] + x.shape[dim + 1 :])
    launch = Launch.over(program, [x], outputs, [dim], **range)
    registry.find("reference").prepare(launch)([x], outputs)
    return outputs


def scanned(backend, program, x, dim, position=0, reverse=False):
    """The scan of `x` from `position` on, continued from the states of what lies before."""
    blocks = aligned_blocks(0, position)
    states = [reduced(program.emitting, x, dim, start=at, stop=at + n) for at, n in blocks]
    stack = [torch.stack(field) for field in zip(*states, strict=True)]
    rest = x.narrow(dim, position, x.shape[dim] - position)
    outputs = empties(program, rest.shape)
    prepare_scan(over(program, rest, outputs, (dim,)), reverse, backend)(
        [rest], outputs, stack, position
    )
    return outputs


def grouped(backend, program, x, keys, size, dim):
    keys = keys.expand(x.shape)
    outputs = empties(program, (*x.shape[:dim], size, *x.shape[dim + 1 :]))
    groups = Groups(over(program, x, outputs, (dim,)), keys.stride(), keys.dtype, size)
    prepare_groups(groups, backend)([x, keys], outputs)
    return outputs


def masked(backend, program, x, mask, dims):
    mask = mask.expand(x.shape)
    outputs = empties(program, [n for dim, n in enumerate(x.shape) if dim not in dims])
    groups = Groups(Launch.over(program, [x], outputs, dims), mask.stride())
    prepare_groups(groups, backend)([x, mask], outputs)
    return outputs


def hashed(pairs):
    """HASH of (index, value) pairs, in Python."""
    level = [(value + index * 31, index, 1) for index, value in pairs] or [(7, -1, 0)]
    while len(level) > 1:
        joined = [
            (a[0] * 1000003 + b[0] * 7919 + a[2] * 101 + b[2] * 13, b[1], a[2] + b[2])
            for a, b in zip(level[::2], level[1::2], strict=False)
        ]
        level = joined + level[2 * len(joined) :]
    total, index, count = level[0]
    return [(total + count * 17 + 2**63) % 2**64 - 2**63, index]
