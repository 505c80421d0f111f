"""The forward pass of attention."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.nn.attention.bands import Band, has_gaps, prepare_extents, rows
from reduce_runtime._ops.nn.attention.blocks import (
    Operands,
    Options,
    block_limits,
    dot_products,
    parts,
    prepare_guard,
    shaped,
    softmax,
    weighted_sums,
)
from reduce_runtime._ops.nn.matmul import kernel_of
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.launch import Kernel, Tensors

#: The most bands whose kernels a call remembers.
_MOST_REMEMBERED = 256


def _prepare_band(
    band: Band, x: Operands, out: Tensor, memory: Tensor, guard: bool, options: Options
) -> tuple[Callable[..., None], list[Tensor]]:
    """A band's kernel, which reads only addresses, and its views of the operands."""
    query, out = rows(x.query, band.queries), rows(out, band.queries)
    key, value = band.of_keys(x.key), band.of_keys(x.value)
    scores = shaped(memory, *out.shape[:-1], band.size)  # the dots and the weights lie alike
    counts = () if band.counts is None else (band.counts,)
    weighing = softmax(band, x, (scores,), (scores,), options)
    multiply = kernel_of(*dot_products(query, key, scores, options))
    weigh = kernel_of(*weighing)
    mix = kernel_of(*weighted_sums(scores, value, out, guard and bool(counts), options))

    def kernel(dots: Tensor, weights: Tensor, out: Tensor, *inputs: Tensor) -> None:
        multiply(inputs[:2], (dots,))
        weigh((dots, *inputs[3:], *counts), (weights,))
        mix((weights, inputs[2]), (out,))

    return kernel, [out, query, key, value, *weighing[1][1 : len(weighing[1]) - len(counts)]]


def prepare_forward(
    views: Callable[[Tensors, Tensors], tuple[Operands, Tensors]],
    options: Options,
    inputs: Tensors,
    results: Tensors,
) -> Kernel:
    """`views` gives the operands and the result, each at the address of its tensor.

    Every layer of a model has the same mask. So the bands' kernels and offsets are remembered, and
    run again while the queries' extents stay the same.
    """
    x, (out,) = views(inputs, results)
    *_, queries, keys = shape = x.shape
    block, scores = block_limits(x)
    dtype, device = accumulator(x.query.dtype), x.query.device
    new = functools.partial(torch.empty, scores, dtype=dtype, device=device)
    if len(inputs) == 3 and not options.causal and queries <= block and math.prod(shape) == scores:
        # One band is all of it. A step of decoding is so, and has a new length each time.
        band = Band(slice(0, queries), slice(0, keys), keys)
        whole, _ = _prepare_band(band, x, out, new(), False, options)
        return lambda inputs, results: whole(new(), new(), *results, *inputs)

    masked, is_bool = x.mask is not None, x.mask is not None and x.mask.dtype == torch.bool
    extents_of = prepare_extents(x.mask, shape, options.causal, options.backend)
    ragged = queries > 1 and (masked or options.causal)
    needs_guard = prepare_guard(x.value, options) if ragged else None
    remembered: tuple[Any, list[Any]] = (None, [])

    def kernel(inputs: Tensors, results: Tensors) -> None:
        nonlocal remembered
        extents, scratch = extents_of(inputs[3] if masked else None), (new(), new())
        guard = needs_guard is not None and needs_guard(inputs[2])
        tensors = (*results, *inputs[:3], *inputs[3 + is_bool :])
        if masked:
            results[0].zero_()
        key, (known, steps) = (masked and extents.tobytes(), guard), remembered
        if key == known:
            for run, offsets in steps:
                run(*scratch, *map(_moved, tensors, offsets))
            return
        (x, (out,)), steps = views(inputs, results), []
        for place, own, blocks, bands_of in parts(x, extents):
            for band in itertools.chain.from_iterable(map(bands_of, blocks)):
                run, seen = _prepare_band(band, own, out[place], scratch[0], guard, options)
                run(*scratch, *seen)
                pairs = zip(seen, tensors, strict=True)
                steps.append((run, [a.storage_offset() - b.storage_offset() for a, b in pairs]))
        if len(steps) <= _MOST_REMEMBERED and not has_gaps(extents):
            remembered = (key, steps)

    return kernel


def _moved(x: Tensor, offset: int) -> Tensor:
    return x.as_strided((), (), x.storage_offset() + offset) if offset else x
