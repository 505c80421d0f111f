"""Drawing categories from rows of weights."""

from __future__ import annotations

import torch
from torch import Tensor

from reduce_runtime._ops.maps import map
from reduce_runtime._ops.random.streams import Stream, draw
from reduce_runtime._ops.random.threefry import Variates
from reduce_runtime._reduction import accumulator
from reduce_runtime.scalar import Scalar, sqrt
from reduce_runtime.scalar._trig import high_product

#: What the largest weight counts as an integer. torch allows 2^24 of them, so their sum fits.
_LARGEST = 2.0**38


def _pace(random: Variates, weight: Scalar) -> Scalar:
    """The roots keep the order, and keep every weight's pace from overflowing or becoming 0."""
    return sqrt(weight) / sqrt(random.exponential())


def paces(stream: Stream, weights: Tensor) -> Tensor:
    """A race with exponential times: in falling order of these, a sample without replacement."""
    return draw(_pace, stream, (weights,), accumulator(weights.dtype))[0]


def _below(random: Variates, total: Scalar) -> Scalar:
    return high_product(random.integer(), total)


def with_replacement(stream: Stream, weights: Tensor, largest: Tensor, count: int) -> Tensor:
    """Running sums of floats may rise at a weight of 0, and those of integers cannot."""
    whole = map(lambda x, top: (x / top * _LARGEST).to(torch.int64), weights, largest)
    ends = whole.cumsum(-1).contiguous()
    totals = ends[..., -1:].expand(*ends.shape[:-1], count)
    return torch.searchsorted(ends, draw(_below, stream, (totals,), torch.int64)[0], right=True)
