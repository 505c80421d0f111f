"""Average pooling: each window's sum, over torch's divisor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import total
from reduce_runtime._ops.core.arguments import check_floating, check_tensor
from reduce_runtime._ops.core.dispatch import apply, run
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.convolution import CONVOLUTIONS, OUTPUT, Sizes, check_sizes
from reduce_runtime._ops.nn.windows import flat_windows
from reduce_runtime._ops.reductions.sums import mean
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.call import OPERATIONS, Call, Operation, Saved
from reduce_runtime._runtime.launch import Kernel, Tensors
from reduce_runtime._runtime.prepared import execute

#: Adaptive pooling keeps its indices between calls for images of up to this many elements.
_KEPT_ELEMENTS = 1 << 14

_DIVIDE = Formula(
    "avg_pool2d",
    lambda sums, rows, columns, like: sums / (rows * columns).to(sums.dtype),
    result_dtype=lambda *dtypes: dtypes[-1],
)
_TOTAL = Formula(
    "adaptive_avg_pool2d", lambda x, like: total(x), result_dtype=lambda x, like: like, listed=False
)


def _check_images(name: str, x: Tensor, rank: int) -> None:
    check_tensor(name, "input", x)
    check_floating(name, x.dtype)
    if x.ndim - rank not in (1, 2) or 0 in x.shape[-rank - 1 :]:
        raise RuntimeError(
            f"{name}(): needs {rank + 1}-d or {rank + 2}-d images, not empty, got {tuple(x.shape)}"
        )


def _divided(x: Tensor, sums: Tensor, sides: Sequence[Tensor], backend: str | None) -> Tensor:
    rows = sides[0][:, None] * sides[1] if sides[2:] else sides[0]
    inputs = (sums, rows.unsqueeze(-1), sides[-1], x.new_empty(()))
    return apply(_DIVIDE, inputs, (), True, None, (), None, backend)[0]


def avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.avg_pool2d` or `3d`: a convolution of each channel with ones, and then a division."""
    name = f"avg_pool{rank}d"
    _check_images(name, input, rank)
    taps = check_sizes(name, "kernel_size", kernel_size, rank, 1)
    strides = taps if stride in (None, (), []) else check_sizes(name, "stride", stride, rank, 1)
    before = check_sizes(name, "padding", padding, rank, 0)
    if divisor_override == 0:
        raise RuntimeError(f"{name}(): divisor_override must not be 0")
    after, sides = [], []
    for size, window, step, pad in zip(input.shape[-rank:], taps, strides, before, strict=True):
        last = (size + 2 * pad - window + (step - 1 if ceil_mode else 0)) // step * step
        last -= step if last >= size + pad else 0  # no window starts in the padding at the end
        if 2 * pad > window or last < 0 or (rank == 3 and size < window):
            raise RuntimeError(
                f"{name}(): a window of {window} must be at least twice the padding of {pad}, and "
                f"fit a side of {size}"
            )
        after.append(last + window - size - pad if ceil_mode else pad)
        starts = torch.arange(-pad, last - pad + 1, step, device=input.device)
        margin = pad if count_include_pad else 0
        sides.append((starts + window).clamp(max=size + margin) - starts.clamp(min=-margin))
    if rank == 3 and strides == taps and not (any(before) or ceil_mode or divisor_override):
        # The convolution's gradient would take a launch for each element of the window.
        for dim, side, window in zip((-3, -2, -1), sides, taps, strict=True):
            input = input.narrow(dim, 0, len(side) * window)
        return adaptive_avg_pool(rank, input, [*map(len, sides)], backend=backend)
    if divisor_override is not None:
        sides = [torch.full((1,), n, device=input.device) for n in (divisor_override, 1)]
    # Each channel is a group of its own.
    channels, batched = input.shape[-rank - 1], input.ndim == rank + 2
    inputs = (input if batched else input[None], input.new_ones(()).expand(channels, 1, *taps))
    params = (*strides, *[1] * rank, *before, *after, channels)
    operation, wide = CONVOLUTIONS[rank][OUTPUT], accumulator(input.dtype)
    (sums,) = apply(operation, inputs, (), True, wide, params, None, backend)
    return _divided(input, sums if batched else sums[0], sides, backend)


def _bounds(size: int, count: int, device: Any = "cpu") -> tuple[Tensor, Tensor]:
    """Where each of `count` adaptive windows starts, and its length."""
    steps = torch.arange(count + 1, device=device) * size
    starts = steps[:-1] // count
    return starts, (steps[1:] + (count - 1)) // count - starts


def _by_length(size: int, count: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """The windows of each length, and their elements."""
    starts, lengths = _bounds(size, count)
    chosen = [((lengths == n).nonzero(), n) for n in set(lengths.tolist())]
    return [
        (k.to(device), (starts[k] + torch.arange(n, device="cpu")).to(device)) for k, n in chosen
    ]


class _AdaptiveSum(Operation):
    """The sums of adaptive windows. The second input gives the result's dtype and last sizes.

    The windows that hold an element are themselves such a window, so this is its own transpose.
    """

    def __init__(self, rank: int, key: str) -> None:
        self.rank, self.key, self.name = rank, key, f"adaptive_avg_pool{rank}d"
        OPERATIONS[key] = self

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, like = inputs
        return (like.new_empty((*x.shape[: -self.rank], *like.shape[-self.rank :])),)

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        (x, _), (y,), rank = inputs, results, self.rank
        kinds = [_by_length(x.shape[dim], y.shape[dim], x.device) for dim in range(-rank, 0)]
        summing = Call(_TOTAL, (x.ndim - rank + 1,), False, None, (), call.backend)
        sides = y.shape[-rank:], x.shape[-rank:]

        def indices() -> Iterator[tuple[Tensor, ...]]:
            """For the windows of each shape, their places in a flat result, and their elements."""
            for kind in itertools.product(*kinds):
                yield tuple(map(flat_windows, zip(*kind, strict=True), sides))

        kept = list(indices()) if max(map(math.prod, sides)) <= _KEPT_ELEMENTS else None

        def kernel(inputs: Tensors, results: Tensors) -> None:
            planes, totals = inputs[0].flatten(-rank), results[0].flatten(-rank)
            for places, index in kept or indices():
                seen = planes.gather(-1, index.flatten().expand(*planes.shape[:-1], -1))
                (sums,) = execute(summing, [seen.unflatten(-1, index.shape), totals.new_empty(())])
                totals.scatter_(-1, places.flatten().expand(sums.shape), sums)

        return kernel

    def saves(self, call: Call, inputs: Tensors, results: Tensors) -> Collection[int]:
        return ()

    def gradients(
        self, saved: Saved, grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        like = saved.outlines[0].blank()
        return [run(saved.call, (grads[0], like))[0] if needed[0] else None, None]

    def tangents(self, saved: Saved, tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        return run(saved.call, (tangents[0], saved.outlines[1].blank()))


_ADAPTIVE_SUMS = {2: _AdaptiveSum(2, "adaptive_sum"), 3: _AdaptiveSum(3, "adaptive_sum3d")}


def adaptive_avg_pool(
    rank: int, input: Tensor, output_size: Any, *, backend: str | None = None
) -> Tensor:
    """`F.adaptive_avg_pool2d` or `3d`."""
    name = f"adaptive_avg_pool{rank}d"
    _check_images(name, input, rank)
    sizes = input.shape[-rank:]
    if isinstance(output_size, (tuple, list)) and len(output_size) == rank:
        output_size = [sizes[k] if n is None else n for k, n in enumerate(output_size)]
    counts = check_sizes(name, "output_size", output_size, rank, 0)
    if 0 in counts:
        return input[..., :0].reshape(*input.shape[:-rank], *counts).clone()
    if all(sizes[k] % counts[k] == 0 for k in range(rank)):
        for dim, count in enumerate(counts, -rank):
            input = input.unflatten(dim, (count, -1))
        return mean(input, tuple(range(1 - 2 * rank, 0, 2)), backend=backend)
    like = input.new_empty((), dtype=accumulator(input.dtype)).expand(counts)
    (sums,) = apply(_ADAPTIVE_SUMS[rank], (input, like), (), True, None, (), None, backend)
    sides = [_bounds(sizes[k], counts[k], input.device)[1] for k in range(rank)]
    return _divided(input, sums, sides, backend)
