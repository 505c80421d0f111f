"""Matmul, convolution, attention, and a custom reduction with the same pattern."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance.cases.operations.operation import (
    Dims,
    Operation,
    composed,
    composed_float32,
)
from reduce_conformance.cases.operations.primitives import TREE
from reduce_runtime._catalogue import FLOATS, MAIN

#: Rows, terms and columns: partial tiles, one row, one column, few terms, and many.
_MATRICES = (
    "13xr67x21 70xr33x131 1xr301x67 2xr301x67 67xr301x1 37xr1x50 37xr7x50 64xr256x64 "
    "17xr16x15 3xr17x16 130xr15x33 5xr1031x50 3xr20001x5"
)

#: The hash that any other tree, index or count changes, over pairs.
_PAIRS = rr.Reduction(
    name="pairs",
    identity=7,
    lift=lambda a, b, index: (a - b).bitcast() + index.to(torch.int32) * 8191,
    combine=TREE.combine,
    finish=TREE.finish,
)
_DISTANCE = rr.Reduction(
    name="distance",
    identity=0,
    lift=lambda a, b: (a - b) * (a - b),
    combine=lambda a, b: a + b,
    finish=rr.scalar.sqrt,
)


def _pairwise(reduction: rr.Reduction, library: Any, dims: Dims, a: Tensor, b: Tensor) -> Any:
    return rr.reduce(reduction, (a[:, :, None], b), 1)


def _matmul(library: Any, dims: Dims, a: Tensor, b: Tensor, **out: Any) -> Tensor:
    return library.matmul(a, b, **out)


def _matmul_batched(library: Any, dims: Dims, a: Tensor, b: Tensor) -> Tensor:
    return library.matmul(a, b[:, None])


def _linear(library: Any, dims: Dims, *inputs: Tensor) -> Tensor:
    return library.linear(*inputs)


def _matmuls() -> Iterator[Operation]:
    yield composed("matmul", _matmul, _MATRICES, takes_out=True, signature="MKN,MK,KN")
    batches = "BHMKN,BHMK,BKN"
    yield composed_float32("matmul.batched", _matmul_batched, "3x2x9xr35x17", signature=batches)
    samples = "13x21xr67 1x300xr700 8x300xr700 70x131xr33 5x50xr1031"
    yield composed("linear", _linear, samples, signature="MNK,MK,NK,N")
    custom = partial(composed_float32, samples=_MATRICES, native=False, signature="MKN,MK,KN")
    yield custom("contraction.pairs", partial(_pairwise, _PAIRS), gradients=())
    yield custom("contraction.distance", partial(_pairwise, _DISTANCE))


def _convolve(stride: int, dilation: int, library: Any, dims: Dims, *inputs: Tensor) -> Tensor:
    """The second axis is the groups, which x and the weight each fold into their channels.

    Strided images are also stored with their channels last.
    """
    x, weight, bias = inputs
    padding = [(dilation * (size - 1) + 1) // 2 for size in weight.shape[3:]]
    convolve = getattr(library, f"conv{len(padding)}d")
    x = x.flatten(1, 2)
    if stride > 1 and x.dim() == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    operands = x, weight.flatten(0, 1), bias.flatten()
    return convolve(*operands, stride, padding, dilation, len(weight))


def _convolutions() -> Iterator[Operation]:
    samples = "2x1x5xr3x7x9xr3xr3 1x1x35xr20x9x8xr1xr1 2x6x1xr1x7x9xr3xr3 2x2x3xr4x12x11xr5xr2"
    planes, lines = "NGOCHWYX,NGCHW,GOCYX,GO", "NGOCWX,NGCW,GOCX,GO"
    yield composed("conv2d", partial(_convolve, 1, 1), samples, signature=planes)
    yield composed_float32("conv2d.strided", partial(_convolve, 2, 2), samples, signature=planes)
    samples = "2x1x5xr3x37xr3 3x2x9xr17x20xr4"
    yield composed_float32("conv1d", partial(_convolve, 2, 1), samples, signature=lines)


def _attend(kind: str, library: Any, dims: Dims, *inputs: Tensor) -> Tensor:
    """Each of G heads of keys serves H heads of queries."""
    query, key, value, *noise = inputs
    options: dict[str, Any] = {"is_causal": kind == "causal", "enable_gqa": query.shape[2] > 1}
    if kind == "window":
        queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
        options["attn_mask"] = (queries[:, None] - keys).abs() < 5
    elif kind == "packed":  # sequences of 7 tokens, after 3 of padding that hold NaN
        queries, keys = (torch.arange(x.shape[-2], device=x.device) - 3 for x in (query, key))
        same = queries[:, None] // 7 == keys // 7
        options["attn_mask"] = same & (keys <= queries[:, None]) & (keys >= 0)
        key, value = (x.masked_fill(keys[:, None] < 0, math.nan) for x in (key, value))
    elif kind == "masked":
        options["attn_mask"] = noise[0][:, None]
    elif kind == "biased":
        bias = noise[0]
        options |= {"attn_mask": bias.masked_fill(bias < -1, -1e4)[:, None], "scale": 0.3}
    attend = library.scaled_dot_product_attention
    return attend(query.flatten(1, 2), key, value, **options)


def _attentions() -> Iterator[Operation]:
    samples = "2x2x1x9xr9x8 1x2x3x37xr37x16 1x2x2x1xr301x64 1x1x1x150xr150x24"
    operands = "BGHLSD,BGHLD,BGSD,BGSD"
    plain = partial(composed_float32, samples=samples, signature=operands)
    masked, bools = partial(plain, signature=f"{operands},BLS"), (None, None, torch.bool)
    yield plain("attention", partial(_attend, "all"))
    yield plain("attention.causal", partial(_attend, "causal"), dtypes=FLOATS, gradients=MAIN)
    yield plain("attention.window", partial(_attend, "window"))
    yield plain("attention.packed", partial(_attend, "packed"), native=False)
    yield masked("attention.masked", partial(_attend, "masked"), further_inputs=bools)
    yield masked("attention.biased", partial(_attend, "biased"))


def operations() -> Iterator[Operation]:
    for group in (_matmuls, _convolutions, _attentions):
        yield from group()
