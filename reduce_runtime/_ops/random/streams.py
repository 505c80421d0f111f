"""Running a function of each element's random values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import EVERY_DIM, current, position
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.random.threefry import Variates
from reduce_runtime.scalar import Scalar
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._value import constant, default_float


class Counters(NamedTuple):
    """int64 tensors that broadcast. An element's counter is `starts + columns`."""

    keys: Tensor
    starts: Tensor
    columns: Tensor


#: Either a key, with each element's row-major index as its counter, or every key and counter.
Stream: TypeAlias = int | Counters


def counters(stream: Stream, shape: Sequence[int], device: torch.device) -> Counters:
    """The stream as tensors, which may be cut or gathered with the elements of this shape."""
    if isinstance(stream, Counters):
        return stream
    *rows, length = shape or [1]
    starts = torch.arange(0, math.prod(rows) * (length or 1), length or 1, device=device)
    key = torch.full((), stream, dtype=torch.int64, device=device)
    places = starts.view(*rows, 1), torch.arange(length, device=device)
    return Counters(key, *[x if shape else x[0] for x in places])


@functools.cache
def _formula(function: Callable[..., Any], keyed: bool, numbers: int, dtypes: Any) -> Formula:
    def of_element(*inputs: Scalar, **params: Scalar) -> Any:
        if keyed:
            dims = EVERY_DIM - current.get().constant(*inputs)
            key, counter = params.pop("key"), position(dims=dims) if dims else constant(0, Type.I64)
        else:
            inputs, key, counter = inputs[:-3], inputs[-3], inputs[-2] + inputs[-1]
        return function(Variates(key, counter, default_float.get()), *inputs, *params.values())

    name, integers = function.__name__.strip("_"), ("key",) * keyed
    params = (*integers, *[f"number {k}" for k in range(numbers)])
    key = f"random {name}{params}{dtypes}"
    return Formula(name, of_element, key, params, integers, lambda *_: dtypes, whole=True)


def draw(
    function: Callable[..., Any],
    stream: Stream,
    inputs: Sequence[Tensor],
    dtypes: Any,
    *numbers: float,
    out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Map `function(variates, *inputs, *numbers)`, whose results have these dtypes.

    The inputs give the shape, whether or not they are read. It computes in float64 if one has that
    dtype, and otherwise in float32.
    """
    tensors, key = (stream, ()) if isinstance(stream, Counters) else ((), (stream,))
    formula = _formula(function, bool(key), len(numbers), dtypes)
    return apply(formula, (*inputs, *tensors), (), True, None, (*key, *map(float, numbers)), out)
