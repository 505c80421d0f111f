"""The launches that both passes of attention make on a block.

A pair of a query and a key that it does not see has the weight -0.0, and no other pair has. Zeros
change no sum, but zero times NaN would. So where the other factor may be NaN or infinite, a
*guarded* product leaves those pairs out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._compiler.formula import total
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.attention.blocks import Options, pitch
from reduce_runtime._ops.nn.matmul import PRODUCT, kernel_of, sum_of_products
from reduce_runtime._ops.nn.softmax import probability
from reduce_runtime._ops.random.distributions import bernoulli
from reduce_runtime._ops.random.threefry import Variates
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Kernel, Tensors
from reduce_runtime._runtime.memory import unrepeated
from reduce_runtime._runtime.planner import contiguous_strides
from reduce_runtime.scalar import Scalar, where
from reduce_runtime.scalar._value import raw_bitcast

#: What `kernel_of` takes: a call, its inputs and its results.
Arguments: TypeAlias = tuple[Call, Tensors, Tensors]


def _formula(function: Any, *params: str, **options: Any) -> Formula:
    return Formula("attention", function, "", params, contiguous=True, listed=False, **options)


def _guarded(weight: Scalar, x: Scalar) -> Scalar:
    absent = raw_bitcast(weight) == torch.iinfo(raw_bitcast(weight).dtype).min
    return total(where(absent, 0, weight * x))


_TOTAL = _formula(total)


@functools.cache
def _mixing(guard: bool, slices: int) -> Formula:
    function = _guarded if guard else sum_of_products
    return _formula(function, result_dtype=lambda weight, x, *_: x, slices=slices)


@functools.cache
def _weighing(names: tuple[str, ...], results: int, slices: int) -> Formula:
    """From a block's dot products to its weights. Its further inputs have these names.

    With more than one result, they are the dot products' gradient, the weights, and perhaps the
    gradient of a bias.
    """

    def function(
        dots: Scalar, *others: Scalar, scale: Scalar, boost: Scalar, keeping: Scalar
    ) -> list[Scalar]:
        given = dict(zip(names, others, strict=True))
        if "random_keys" in given:
            counter = given["random_starts"] + given["random_columns"]
            random = Variates(given["random_keys"], counter, dots.type)
            given["keep"] = bernoulli(random, dots, keeping)

        def if_seen(x: Scalar, otherwise: float) -> Scalar:
            seen = given["positions"] < given["stops"] if "stops" in given else given.get("seen")
            return x if seen is None else where(seen, x, otherwise)

        def dropped(x: Scalar) -> Scalar:
            return where(given["keep"], x * boost, 0) if "keep" in given else x

        scores = dots * scale + given["mask"] if "mask" in given else dots * scale
        p = probability(if_seen(scores, -math.inf))
        if results == 1:
            return [if_seen(dropped(p), -0.0)]
        g = if_seen(dropped(given["gradient"]), 0)
        of_scores = p * (g - total(g * p))
        of_dots, of_bias = if_seen(of_scores * scale + 0, -0.0), if_seen(of_scores + 0, 0)
        return [of_dots, if_seen(dropped(p), -0.0), of_bias][:results]

    params = "scale", "boost", "keeping"
    return _formula(function, *params, result_dtype=lambda dots, *_: dots, slices=slices)


def _call(formula: Formula, rank: int, dim: int, options: Options, dtype: Any = None) -> Call:
    params = options[:3] if formula.params else ()
    return Call(formula, (rank + dim,), bool(params), dtype, params, options.backend)


def dot_products(rows: Tensor, others: Tensor, out: Tensor, options: Options) -> Arguments:
    inputs = (rows.unsqueeze(-2), others.unsqueeze(-3))
    return _call(PRODUCT, rows.ndim + 1, -1, options, out.dtype), inputs, (out,)


def weighted_sums(
    weights: Tensor, rows: Tensor, out: Tensor, slices: Tensors, guard: bool, options: Options
) -> Arguments:
    """For each row of weights, the weighted sum of the rows in its slice."""
    taken_as = None if out.dtype == rows.dtype else out.dtype
    call = _call(_mixing(guard, len(slices)), rows.ndim + 1, -2, options, taken_as)
    inputs = (weights.unsqueeze(-1), rows.unsqueeze(-3), *[x.unsqueeze(-1) for x in slices])
    return call, inputs, (out,)


def softmax(
    dots: Tensor, given: dict[str, Tensor], outs: Tensors, slices: Tensors, options: Options
) -> Arguments:
    call = _call(_weighing(tuple(given), len(outs), len(slices)), dots.ndim, -1, options)
    inputs, keys = (dots, *given.values(), *slices), dots.shape[-1]
    whole = pitch(keys, dots.is_cpu)
    if whole > keys and not slices and given.keys() - {"gradient"} == {"positions", "stops"}:
        # No query sees the rest of its row's room, and whole vectors need no kernel of their own.
        def widened(x: Tensor) -> Tensor:
            return x.as_strided((*x.shape[:-1], whole), x.stride()) if x.shape[-1] > 1 else x

        return call, tuple(map(widened, inputs)), tuple(map(widened, outs))
    return call, inputs, outs


def prepare_guard(x: Tensor, options: Options) -> Callable[[Tensor], bool]:
    """Whether a tensor like this needs a guard. A device is not asked, which would stall it."""
    if not x.is_cpu:
        return lambda _: True
    once, dtype = unrepeated(x, x.ndim - 2), accumulator(x.dtype)
    call, shape, strides = _call(_TOTAL, x.ndim, -2, options, dtype), once.shape, once.stride()
    kernels: list[Kernel] = []  # many calls never ask

    def needs_guard(x: Tensor) -> bool:
        sums = x.new_empty(*shape[:-2], shape[-1], dtype=dtype)
        kernels[:] = kernels or [kernel_of(call, (x.as_strided(shape, strides),), (sums,))]
        kernels[0]((x,), (sums,))
        return not np.isfinite(sums.numpy()).all()

    return needs_guard


def shaped(memory: Tensor, *shape: int) -> Tensor:
    """A block's scores."""
    return memory.as_strided(
        shape, contiguous_strides((*shape[:-1], pitch(shape[-1], memory.is_cpu)))
    )
