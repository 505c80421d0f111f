"""Attention's blocks of queries, and the launches that both passes make on them.

A pair of a query and a key that it does not see has the weight -0.0, and no other pair has. Zeros
change no sum, but zero times NaN would. So where the other factor may be NaN or infinite, a
*guarded* product leaves those pairs out.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._compiler.formula import position, total
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.attention.bands import Band, bands, has_gaps
from reduce_runtime._ops.nn.matmul import PRODUCT, kernel_of
from reduce_runtime._ops.nn.softmax import probability
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import unrepeated
from reduce_runtime._runtime.planner import ceil_pow2, contiguous_strides, floor_pow2
from reduce_runtime.scalar import Scalar, where
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._value import raw_bitcast

#: A block's most queries and most scores, on the CPU and elsewhere. Neither changes a bit.
_CPU_BLOCK, _DEVICE_BLOCK = (64, 1 << 20), (512, 1 << 22)
#: The most elements of keys that are gathered at a time.
_GATHERED = 1 << 20

#: What `kernel_of` takes: a call, its inputs and its results.
Arguments: TypeAlias = tuple[Call, Tensors, Tensors]


class Options(NamedTuple):
    scale: float
    #: What dropout multiplies a kept weight by.
    boost: float
    causal: bool
    backend: str | None


class Operands(NamedTuple):
    """All have the same batch dims. The last two are of (query, key)."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    #: What dropout keeps.
    keep: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights."""
        return (*self.query.shape[:-1], self.key.shape[-2])


def _formula(function: Any, *params: str, **options: Any) -> Formula:
    return Formula("attention", function, "", params, contiguous=True, listed=False, **options)


def _guarded(weight: Scalar, x: Scalar) -> Scalar:
    absent = raw_bitcast(weight) == torch.iinfo(raw_bitcast(weight).dtype).min
    return total(where(absent, 0, weight * x))


_GUARDED = _formula(_guarded, result_dtype=lambda weight, x: x)
_TOTAL = _formula(total)


@functools.cache
def _weighing(names: tuple[str, ...], results: int) -> Formula:
    """From a band's dot products to its weights. Its further inputs have these names.

    With more than one result, they are the dot products' gradient, the weights, and perhaps the
    gradient of a bias.
    """

    def function(dots: Scalar, *others: Scalar, scale: Scalar, boost: Scalar) -> list[Scalar]:
        given = dict(zip(names, others, strict=True))

        def if_seen(x: Scalar, otherwise: float) -> Scalar:
            seen = "counts" in given and position(Type.I32) < given["counts"]
            return x if seen is False else where(seen, x, otherwise)

        def dropped(x: Scalar) -> Scalar:
            return where(given["keep"], x * boost, 0) if "keep" in given else x

        scores = dots * scale + given["bias"] if "bias" in given else dots * scale
        p = probability(if_seen(scores, -math.inf))
        if results == 1:
            return [if_seen(dropped(p), -0.0)]
        g = if_seen(dropped(given["gradient"]), 0)
        of_scores = p * (g - total(g * p))
        of_dots, of_bias = if_seen(of_scores * scale + 0, -0.0), if_seen(of_scores + 0, 0)
        return [of_dots, if_seen(dropped(p), -0.0), of_bias][:results]

    return _formula(function, "scale", "boost", result_dtype=lambda dots, *_: dots)


def _call(formula: Formula, rank: int, dim: int, options: Options, dtype: Any = None) -> Call:
    params = (options.scale, options.boost) if formula.params else ()
    return Call(formula, (rank + dim,), bool(params), dtype, params, options.backend)


def dot_products(rows: Tensor, packed: Tensor, out: Tensor, options: Options) -> Arguments:
    return _call(PRODUCT, packed.ndim, -1, options, out.dtype), (rows.unsqueeze(-2), packed), (out,)


def weighted_sums(
    weights: Tensor, packed: Tensor, out: Tensor, guard: bool, options: Options
) -> Arguments:
    """For each row of weights, the weighted sum of the packed rows."""
    taken_as = None if out.dtype == packed.dtype else out.dtype
    call = _call(_GUARDED if guard else PRODUCT, packed.ndim, -2, options, taken_as)
    return call, (weights.unsqueeze(-1), packed), (out,)


def softmax(band: Band, x: Operands, dots: Tensors, outs: Tensors, options: Options) -> Arguments:
    """Backward, the second of `dots` is the weights' gradient."""
    given = {"gradient": dots[1]} if dots[1:] else {}
    if x.mask is not None and x.mask.is_floating_point():
        given["bias"] = band.of_pairs(x.mask)
    if x.keep is not None:
        given["keep"] = band.of_pairs(x.keep)
    if band.counts is not None:
        given["counts"] = band.counts
    call = _call(_weighing(tuple(given), len(outs)), dots[0].ndim, -1, options)
    return call, (dots[0], *given.values()), outs


def prepare_guard(x: Tensor, options: Options) -> Callable[[Tensor], bool]:
    """Whether a tensor like this needs a guard. A device is not asked, which would stall it."""
    if not x.is_cpu:
        return lambda _: True
    once, dtype = unrepeated(x, x.ndim - 2), accumulator(x.dtype)
    call = _call(_TOTAL, x.ndim, -2, options, dtype)
    new = functools.partial(torch.empty, (*once.shape[:-2], x.shape[-1]), dtype=dtype, device="cpu")
    kernel = kernel_of(call, (once,), (new(),))

    def needs_guard(x: Tensor) -> bool:
        kernel((x,), (sums := new(),))
        return not np.isfinite(sums.numpy()).all()

    return needs_guard


class Part(NamedTuple):
    """Some of the batch, in which a query sees the same keys everywhere."""

    place: tuple[slice, ...]
    operands: Operands
    #: The queries of each block, whose size is a power of two, and their bands.
    blocks: list[range]
    bands: Callable[[range], Iterator[Band]]


def block_limits(x: Operands) -> tuple[int, int]:
    """The queries in a block, and the most scores that it has."""
    block, scores = _CPU_BLOCK if x.query.is_cpu else _DEVICE_BLOCK
    *_, queries, keys = shape = x.shape
    block = min(block, ceil_pow2(queries), floor_pow2(scores // keys))
    return block, min(max(scores, keys), math.prod(shape))


def parts(x: Operands, extents: np.ndarray) -> Iterator[Part]:
    (*batch, queries, keys), (block, scores) = x.shape, block_limits(x)
    spans, gaps = np.moveaxis(extents, 0, -1), has_gaps(extents)
    steps, left = [1] * len(batch), scores // (min(block, queries) * keys)
    for dim in reversed(range(len(batch))):
        if spans.shape[dim] == 1 or not (gaps or (spans != spans.take([0], dim)).any()):
            steps[dim] = min(batch[dim], left)
            left //= steps[dim]
    spans = np.broadcast_to(spans, (*batch, queries, 3))
    blocks = [range(at, min(at + block, queries)) for at in range(0, queries, block)]
    gathered = _GATHERED // (math.prod(steps) * max(x.key.shape[-1], x.value.shape[-1]))
    for corner in itertools.product(*map(range, [0] * len(batch), batch, steps)):
        place = tuple([slice(at, at + step) for at, step in zip(corner, steps, strict=True)])
        mask, device = None if x.mask is None else x.mask[corner], x.query.device
        found = functools.partial(bands, spans[corner].tolist(), mask, device, gathered)
        own: list[Any] = [t if t is None else t[place] for t in x]
        yield Part(place, Operands(*own), blocks, found)


def shaped(memory: Tensor, *shape: int) -> Tensor:
    return memory.as_strided(shape, contiguous_strides(shape))
