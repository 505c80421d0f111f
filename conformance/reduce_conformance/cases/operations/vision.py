"""Volumes, grids, antialiasing and bags, as plain torch under the override."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reduce_conformance.cases.operations.operation import (
    Dims,
    Operation,
    composed_float32,
)
from reduce_conformance.cases.values import values_like


def _convolutions(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    """The weight is a part of the input, so that its gradient is checked too."""
    weight, bias = x[:, :, :2, :2, :3], x[:, 0, 0, 0, 0]
    return [
        F.conv3d(x, weight, bias, (1, 2, 1), 1),
        F.conv_transpose3d(x, weight[:, :1], bias, (2, 1, 1), 1, (1, 1, 0), 2, (1, 2, 1)),
    ]


def _pools(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    shifts = x.new_tensor([0.125, 0.625, 0.875]).expand(*x.shape[:2], 3)
    return [
        F.avg_pool3d(x, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool3d(x, (2, 3, 2)),
        F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), [2] * 3, output_size=x.shape),
        F.fractional_max_pool3d(x, 2, (1, 2, 3), _random_samples=shifts),
    ]


def _grids(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    grid = x[:, 0, :, :, :3] * 0.75
    return [
        F.grid_sample(x[:, 1], grid[..., :2], "nearest", "border", True),
        F.grid_sample(x[:, 1], grid[..., :2], "bicubic", "reflection", False),
        F.grid_sample(x, grid[:, None], "bilinear", "zeros", False),
    ]


def _antialiased(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    return [F.interpolate(x, (9, 4), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]


def _bytes(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    return _antialiased(library, dims, (x * 100 + 128).nan_to_num().clamp(0, 255).byte())


def _lanczos(library: Any, dims: Dims, x: Tensor) -> Tensor:
    """The route itself, since only a recent torch has this filter, and only on a CPU."""
    from reduce_runtime._override.routes.resampling import antialiased

    return antialiased("lanczos", x, (9, 4), False, None, None)


def _bags(library: Any, dims: Dims, table: Tensor) -> list[Tensor]:
    steps = torch.arange(3 * len(table), device=table.device)
    indices, offsets = steps * steps % len(table), steps[:6] * steps[:6] // 2
    bag = partial(F.embedding_bag, indices, table, offsets)
    shrunk = values_like(table.shape, table, 1)
    return [
        bag(mode="sum", per_sample_weights=table[:, :3].flatten()),
        bag(mode="mean", padding_idx=1),
        bag(mode="max"),
        F.embedding(indices, shrunk, max_norm=1.5),
    ]


def _segments(library: Any, dims: Dims, x: Tensor) -> list[Tensor]:
    lengths = torch.tensor([3, 0, len(x) - 3], device=x.device)
    reductions = ("sum", "mean", "prod", "max", "min")
    return [torch.segment_reduce(x, how, lengths=lengths, initial=0.5) for how in reductions]


def operations() -> Iterator[Operation]:
    plain = partial(composed_float32, overrides=True, outputs="any")
    yield plain("volumes.convolution", _convolutions, "2x2xr3xr4xr5")
    yield plain("volumes.pooling", _pools, "2x2xr3xr4xr5")
    yield plain("interpolate.grid", _grids, "2x2xr3xr4xr5")
    yield plain("interpolate.antialiased", _antialiased, "2x3xr7xr11")
    yield plain("interpolate.bytes", _bytes, "2x3xr7xr11", gradients=(), native=False)
    yield plain("interpolate.lanczos", _lanczos, "2x3xr7xr11", gradients=())
    yield plain("bags", _bags, "r13x5")
    yield plain("bags.segments", _segments, "r13x5", values=("near-one",))
