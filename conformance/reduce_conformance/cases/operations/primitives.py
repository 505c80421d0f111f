"""What lies below whole reductions: scalar operations, the tree itself, and states."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance.cases.operations.operation import Dims, Operation, along_dims
from reduce_runtime._catalogue import FLOATS, dtype_name, tensors
from reduce_runtime._compiler.formula import SUM
from reduce_runtime._ops.reductions.digests import sum_of
from reduce_runtime._ops.reductions.extremes import MAX
from reduce_runtime._ops.reductions.moments import VAR_MEAN
from reduce_runtime._runtime import registry
from reduce_runtime._runtime.planner import aligned_blocks
from reduce_runtime.plugin import Backend, Launch, Program, ceil_div, ceil_pow2, program_for
from reduce_runtime.scalar import Scalar, exp, hypot, log, maximum, minimum, pow, sqrt, where

_Expressions = dict[str, Callable[[Scalar, Scalar], Scalar]]

_ARITHMETIC: _Expressions = {
    "x + y": lambda x, y: x + y,
    "x - y": lambda x, y: x - y,
    "x * y": lambda x, y: x * y,
    "minimum(x, y)": minimum,
    "maximum(x, y)": maximum,
}
_COMPARISONS: _Expressions = {
    "x == y": lambda x, y: x == y,
    "x < y": lambda x, y: x < y,
    "x <= y": lambda x, y: x <= y,
    "where(x < y, x, y)": lambda x, y: where(x < y, x, y),
}
_LOGIC: _Expressions = {
    "x & y": lambda x, y: x & y,
    "x | y": lambda x, y: x | y,
    "x ^ y": lambda x, y: x ^ y,
    "~x": lambda x, y: ~x,
}
_FLOAT_ONLY: _Expressions = {
    "x / y": lambda x, y: x / y,
    "sqrt(x)": lambda x, y: sqrt(x),
    "x * y + x": lambda x, y: x * y + x,
}
_SIGN_AND_BITS: _Expressions = {
    "-x": lambda x, y: -x,
    "abs(x)": lambda x, y: abs(x),
    "x.bitcast()": lambda x, y: x.bitcast(),
}
_SHIFTS: _Expressions = {
    "x << 5": lambda x, y: x << 5,
    "x << (width - 1)": lambda x, y: x << 8 * x.dtype.itemsize - 1,
    "x >> 5": lambda x, y: x >> 5,
    "x >> (width - 1)": lambda x, y: x >> 8 * x.dtype.itemsize - 1,
}
_FUNCTIONS: _Expressions = {
    "exp(x)": lambda x, y: exp(x),
    "log(x)": lambda x, y: log(x),
    "pow(abs(x), y)": lambda x, y: pow(abs(x), y),
    "hypot(x, y)": hypot,
}
_FLOATS, _INTEGERS = (torch.float32, torch.float64), (torch.int32, torch.int64)

# Compiling is most of a run's time, so several operations share a program, one to an output.
_GROUPS: dict[str, tuple[_Expressions, tuple[torch.dtype, ...]]] = {
    "float": (_ARITHMETIC | _FLOAT_ONLY, _FLOATS),
    "compare": (_COMPARISONS | _SIGN_AND_BITS, _FLOATS),
    "functions": (_FUNCTIONS, _FLOATS),
    "integer": (_ARITHMETIC | _COMPARISONS, _INTEGERS),
    "bitwise": (_LOGIC | _SHIFTS, _INTEGERS),
    "logic": (_LOGIC | {"where(x, y, ~y)": lambda x, y: where(x, y, ~y)}, (torch.bool,)),
}
# float64 stands apart, so that a device without it is still held to the rest.
_TARGETS = {
    "narrow": (torch.bool, torch.int8, *_INTEGERS, torch.float16, torch.bfloat16, torch.float32),
    "float64": (torch.float64,),
}


def _custom(name: str, reduction: rr.Reduction, *dtypes: torch.dtype, **fields: Any) -> Operation:
    return Operation(name, along_dims(reduction), dtypes=dtypes, native=False, **fields)


def _elementwise(name: str, **functions: Any) -> rr.Reduction:
    """A reduction for rows of one element, which computes in the inputs' own dtype."""
    return rr.Reduction(name=name, combine=lambda a, b: a, dtype=lambda dtype: dtype, **functions)


def _scalar_operations(group: str) -> Iterator[Operation]:
    """In finish and in lift, since a kernel may lower one to scalars and the other to vectors."""
    expressions, dtypes = _GROUPS[group]

    def each(x: Scalar, y: Scalar) -> tuple[Scalar, ...]:
        return tuple(expression(x, y) for expression in expressions.values())

    for reduction in (
        _elementwise(
            f"scalar.{group}", identity=(0, 0), lift=lambda x, y: (x, y), finish=lambda s: each(*s)
        ),
        _elementwise(f"scalar.{group}-in-lift", identity=(0,) * len(expressions), lift=each),
    ):
        yield _custom(
            reduction.name, reduction, *dtypes, further_inputs=(None,), labels=(*expressions,)
        )


def _conversions(group: str) -> Operation:
    targets, name = _TARGETS[group], f"convert.{group}"
    reduction = _elementwise(
        name, identity=0, finish=lambda x: (x,) * len(targets), result_dtype=targets
    )
    labels = tuple(f"to {dtype_name(dtype)}" for dtype in targets)
    return _custom(name, reduction, *_FLOATS, *_INTEGERS, labels=labels)


def _low(x: Scalar) -> Scalar:
    return x.to(torch.int32)


#: A hash that neither commutes nor associates: any other tree, index or count changes it.
TREE = rr.Reduction(
    name="tree",
    identity=7,
    lift=lambda x, index: x.bitcast() + _low(index) * 8191 + _low(index.to(torch.int64) >> 32),
    combine=lambda a, b, na, nb: a * 1000003 + (b + (b >> 7)) * 31 + _low(na) * 257 + _low(nb),
    finish=lambda state, count: state + _low(count),
)
#: Maps x -> ax + b, composed in order. It has two float fields and a run-time parameter.
_AFFINE = rr.Reduction(
    name="affine",
    identity=(1, 0),
    lift=lambda x, shift: (x, x + shift),
    combine=lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]),
    params=("shift",),
)
#: Selects and compares indices, which a backend may hold narrowed.
_INDICES = rr.Reduction(
    name="indices",
    identity=(0, 0, 0),
    lift=lambda x, index: (x, index, index),
    combine=lambda a, b: (
        where(a[1] == a[2], a[0], b[0]),
        where(a[0] < b[0], maximum(a[1], b[1]), minimum(a[2], b[2])),
        where(a[2] <= b[1], b[2], a[2]),
    ),
)
# Indices cross 2^32 soon after this.
_FIRST_INDEX = 2**32 - 37


def serving(device: torch.device, *programs: Program) -> Backend:
    """The backend in use. It raises, as a public call does, if it declines a program."""
    for program in programs:
        backend, _ = registry.choose(registry.chosen.get(), device, program)
    return backend


def kept_shape(x: Tensor, dims: Dims) -> list[int]:
    return [size for dim, size in enumerate(x.shape) if dim not in dims]


def _emit_and_consume(
    reduction: rr.Reduction, library: Any, dims: Dims, x: Tensor, out: Any
) -> Sequence[Tensor]:
    """The results, then the states of up to four blocks that they were merged from."""
    program = program_for(reduction, x.dtype)
    backend = serving(x.device, program.emitting, program.consuming)
    kept, length = kept_shape(x, dims), math.prod(x.shape[dim] for dim in dims)
    params, unit = (0,) * len(program.params), ceil_pow2(ceil_div(length, 4))
    starts = range(0, length, unit)
    out = (
        tensors(out)
        if out is not None
        else [
            *(x.new_empty(kept, dtype=dtype) for dtype in program.outputs),
            *(x.new_empty([*kept, len(starts)], dtype=dtype) for dtype in program.emitting.outputs),
        ]
    )
    results, states = out[: len(program.outputs)], out[len(program.outputs) :]
    for block, start in enumerate(starts):
        fields, stop = [field[..., block] for field in states], min(start + unit, length)
        launch = Launch.over(
            program.emitting,
            [x],
            fields,
            dims,
            start=start,
            stop=stop,
            index_base=_FIRST_INDEX,
            params=params,
        )
        backend.prepare(launch)([x], fields)
    launch = Launch.over(
        program.consuming, states, results, [len(kept)], count=length, unit=unit, params=params
    )
    backend.prepare(launch)(states, results)
    return out


def _push(
    reduction: rr.Reduction, library: Any, dims: Dims, x: Tensor, out: Any
) -> Sequence[Tensor]:
    """The stack of a stream that starts at an odd position and takes the input twice."""
    program = program_for(reduction, x.dtype).emitting
    backend = serving(x.device, program, program.consuming.emitting)
    kept, length = kept_shape(x, dims), math.prod(x.shape[dim] for dim in dims)
    rows = 2 * (2 * length).bit_length()
    stack = [x.new_empty([rows, *kept], dtype=dtype) for dtype in program.outputs]
    params = (0,) * len(program.params)
    push = backend.prepare_push(
        Launch.over(program, [x], [field[0] for field in stack], dims, params=params)
    )
    for position in (_FIRST_INDEX, _FIRST_INDEX + length):
        push([x], stack, _FIRST_INDEX, position, length)
    held = len(aligned_blocks(_FIRST_INDEX, _FIRST_INDEX + 2 * length))
    states = [field[:held].movedim(0, -1) for field in stack]
    return states if out is None else list(map(Tensor.copy_, tensors(out), states))


def operations() -> Iterator[Operation]:
    for group in _GROUPS:
        yield from _scalar_operations(group)
    yield from map(_conversions, _TARGETS)
    for reduction in (TREE, _INDICES):
        yield _custom(f"custom.{reduction.name}", reduction, torch.float32)
    ours_only = partial(Operation, native=False)
    yield ours_only("custom.affine", along_dims(_AFFINE, shift=0.3), sibling="custom.shifted")
    yield ours_only("custom.shifted", along_dims(_AFFINE, shift=-7), sibling="custom.affine")
    for reduction in (TREE, SUM, MAX, VAR_MEAN.plain):
        yield ours_only(f"states.{reduction.name}", partial(_emit_and_consume, reduction))
    for reduction in (TREE, SUM):
        yield ours_only(f"stream.{reduction.name}", partial(_push, reduction))
    samples = "r301 5xr301 3x7xr11 r70001"
    dtypes = (*FLOATS, torch.int64, torch.int8, torch.bool, torch.complex64)
    fields: dict[str, Any] = {"outputs": "any", "takes_out": False, "values": ("edges",)}
    yield ours_only("digest", lambda library, dims, x: sum_of(x), samples, dtypes, **fields)
