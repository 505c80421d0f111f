"""`grid_sample`, in the group `scatter`. These expressions decide the bits.

It is caught above autograd, so the input's gradient is that of a gather, and the grid's follows
from the trace of the weights.
"""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.matmul import PRODUCT
from reduce_runtime._ops.nn.windows import slab_size
from reduce_runtime._override.routes.route import Check, Route, from_parts
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.capture import table_on
from reduce_runtime.scalar import Scalar, maximum, minimum, where

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
#: The elements that are mixed along one dim, counted from the one at or before the place.
_TAPS = {_LINEAR: (0, 1), _NEAREST: (0,), _CUBIC: (-1, 0, 1, 2)}


def cubic_weight(distance: Scalar, a: float) -> Scalar:
    """Keys's kernel, for distances up to 2. In factors, it keeps its digits near its zeros."""
    x = distance
    return (x - 1) * where(x < 1, ((a + 2) * x - 1) * x - 1, a * (x - 2) * (x - 2))


def _whole(x: Scalar, integers: torch.dtype = torch.int32) -> Scalar:
    """Truncated, and with no derivative."""
    return x.to(integers).to(x.dtype)


def _reflected(x: Scalar) -> Scalar:
    """Into [-1, 1], with no rounding. Every larger number than 2^60 is a multiple of the period."""
    x = where(abs(x) < 2.0**60, x - 4 * _whole(x * 0.25, torch.int64), 0)
    two = where(x < 0, x.like(-2), 2)
    return where(abs(x) > 3, x - 2 * two, where(abs(x) > 1, two - x, x))


def _along(options: Any, x: Scalar, tap: Scalar, size: Scalar) -> tuple[Scalar, Scalar]:
    """A tap's element along one dim, and its weight. NaN is -1, as torch documents it."""
    mode, padding, aligned = options
    x, last = where(x == x, x, -1), size - 1
    x = _reflected(x) if padding == _REFLECTION else x
    place = (x + 1) * (last * 0.5) if aligned else (x + 1) * (size * 0.5) - 0.5
    # Further out, the result no longer changes.
    low, high = (-3, size + 2) if padding == _ZEROS or mode == _CUBIC else (0, last)
    place = where(place > low, where(place < high, place, high), low)
    first = _whole(place)
    first = where(first > place, first - 1, first)
    share = place - first
    if mode == _NEAREST:
        odd = (first.to(torch.int32) & 1) == 1
        return where((share > 0.5) | ((share == 0.5) & odd), first + 1, first), share.like(1)
    element = first + tap
    if mode == _LINEAR:
        return element, where(tap == 0, 1 - share, share)
    if padding == _REFLECTION:
        element = where(element > last, 2 * last + int(not aligned) - element, element)
        element = where(element < 0, -int(not aligned) - element, element)
    element = element if padding == _ZEROS else minimum(maximum(element, 0), last)
    return element, cubic_weight(where(tap > 0, tap - share, share - tap), -0.75)


def _tap(options: Any, *inputs: Scalar, **sizes: Scalar) -> tuple[Scalar, Scalar]:
    """From coordinates and then taps, width first: the weight, and the place in a flat image.

    Places count from 1, and 0 stands for all that lie outside.
    """
    rank, sides = len(inputs) // 2, list(sizes.values())
    place, weight, inside = list[Any]([0, 1, True])
    for k in reversed(range(rank)):
        element, factor = _along(options, inputs[k], inputs[rank + k], sides[k])
        place = place * sides[k].to(torch.int64) + element.to(torch.int32).to(torch.int64)
        weight, inside = weight * factor, (element >= 0) & (element < sides[k]) & inside
    return weight, where(inside, place + 1, 0)


_FORMULAS = {
    options: Formula(
        "grid_sample",
        partial(_tap, options),
        "grid_sample:{}:{}:{:d}".format(*options),
        ("width", "height", "depth"),
        whole=True,
    )
    for options in itertools.product(_TAPS, range(3), (False, True))
}


def _sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    if (formula := _FORMULAS.get((mode, padding, aligned))) is None:
        raise RuntimeError(f"grid_sample(): unknown mode {mode} or padding {padding}")
    (_, channels, *sides), wide = x.shape, accumulator(x.dtype)
    points, dims = math.prod(grid.shape[1:-1]), len(sides)
    taps = [at[::-1] for at in itertools.product(_TAPS[mode], repeat=dims)]
    offsets = table_on(x.device, torch.tensor(taps, dtype=wide, device="cpu")).T[..., None]
    count, parts = slab_size(x) // max(channels * len(taps) * points, 1) or 1, []
    for some, at in zip(x.split(count), grid.split(count), strict=True):
        coordinates = at.to(wide).movedim(-1, 0).reshape(dims, len(at), 1, 1, points).contiguous()
        weights, places = apply(formula, (*coordinates, *offsets), params=(*sides[::-1], 1)[:3])
        places = places.flatten(2)
        if x.requires_grad or places.shape[2] > math.prod(sides):
            planes = torch.constant_pad_nd(some.to(wide).flatten(2), (1, 0))
            values = planes.gather(2, places.expand(-1, channels, -1))
        else:  # the same values, with no copy of an image of which little is read
            values = some.flatten(2).gather(2, (places - 1).relu().expand(-1, channels, -1))
            values = values.to(wide).masked_fill(places == 0, 0)
        (y,) = apply(PRODUCT, (values.unflatten(2, (len(taps), points)), weights), -2, False)
        parts.append(y.view(len(at), channels, *grid.shape[1:-1]).to(x.dtype))
    return torch.cat(parts)


def _fit(call: dict[str, Any]) -> None:
    call["grid"].shape[-1] = min(call["grid"].real.shape[-1], 4)


# On CUDA, torch would choose cuDNN within the first.
_NAMES = ("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")

ROUTES = {
    **dict.fromkeys(_NAMES, Route(_sample, above_autograd=True, fit=_fit)),
    "cudnn_grid_sampler": from_parts(
        lambda x, grid: torch.grid_sampler(x, grid, _LINEAR, _ZEROS, True),
        above_autograd=True,
        check=Check.NONE,
    ),
    "cudnn_affine_grid_generator": from_parts(
        lambda theta, *size: torch.affine_grid_generator(theta, size, True),
        above_autograd=True,
        check=Check.NONE,
    ),
}
