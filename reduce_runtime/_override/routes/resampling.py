"""`interpolate`, in the groups `elementwise` and `scatter`. These expressions decide the bits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime import _private
from reduce_runtime._cache import memoized
from reduce_runtime._compiler.formula import total
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.windows import slab_size
from reduce_runtime._override.routes.grids import cubic_weight
from reduce_runtime._override.routes.indexing import sent_back
from reduce_runtime._override.routes.route import Route, from_parts
from reduce_runtime._runtime.capture import table_on
from reduce_runtime.scalar import Scalar, sin, where
from reduce_runtime.scalar._derivative import with_derivative

aten = torch.ops.aten


def _axes(shape: Any, size: Sequence[int], scales: Sequence[Any]) -> list[tuple[int, int, float]]:
    """For each resized dim: its old size, its new size, and the old elements per new one."""
    dims = itertools.zip_longest(shape[2:], size, scales)
    return [(old, new, 1 / scale if scale and scale > 0 else old / new) for old, new, scale in dims]


@memoized
def _nearest_indices(old: int, new: int, step: float, centred: bool, small: bool) -> Tensor:
    """The element that each place copies, as in torch's contiguous float32 CPU kernels.

    The one for `small` images ignores the scale where the size stays or doubles. The other rounds
    a centre in a fused multiply-add if the processor has one, which float64 reproduces on any.
    """
    if small and not centred and new in (old, 2 * old):
        step = old / new
    places = torch.arange(new, device="cpu").float() + 0.5 * centred
    sources = places.double() * places.new_tensor(step).double()
    if centred and not small:
        sources = (sources - 0.5).float().double() + 0.5
    return sources.float().long().clamp(0, old - 1)


def _nearest(name: str, x: Tensor, size: Sequence[int], *scales: Any) -> Tensor:
    """torch's own indices depend on the layout, the dtype and the device."""
    axes = _axes(x.shape, size, scales)
    if all(math.frexp(step)[0] == 0.5 and step * new == old <= 2**22 for old, new, step in axes):
        return getattr(aten, name)(x, size, *scales)  # by powers of two, no kernel rounds an index
    kernel = "exact" in name, len(size) == 2 and sum(size) <= 128
    indices = [table_on(x.device, _nearest_indices(*axis, *kernel)) for axis in axes]
    return aten.index(x, [None, None, *torch.meshgrid(indices, indexing="ij")])


def _nearest_backward(name: str, grad: Tensor, size: Any, shape: Any, *scales: Any) -> Tensor:
    return sent_back(grad, shape, len(size), lambda y: _nearest(name, y, size, *scales))


def _blend(a: Scalar, b: Scalar, weight: Scalar) -> Scalar:
    """The difference serves unless it overflows, or an infinity would cancel itself."""
    y = where(abs(b - a) < math.inf, a + (b - a) * weight, a * (1 - weight) + b * weight)

    def pullback(g: Scalar, _: Scalar) -> list[Scalar]:
        share = g * weight
        return [g - share, share]

    return with_derivative(y, [a, b], pullback)


_BLEND = Formula("interpolate", _blend, "aten::interpolate", whole=True)


def _linear(x: Tensor, size: Sequence[int], align_corners: bool, *scales: Any) -> Tensor:
    """Blend the corners around each place, last dim first. A dim that keeps its size is copied."""
    wide = x if x.dtype == torch.float64 else x.float()
    neighbours, weights = [], []
    for dim, (old, new, step) in enumerate(_axes(x.shape, size, scales), 1):
        places = torch.arange(new, device=x.device).view(-1, *[1] * (len(size) - dim))
        if old == new:
            neighbours.append([places])
            continue
        if align_corners:
            sources = places.to(wide.dtype) * ((old - 1) / (new - 1) if new > 1 else 0.0)
        else:
            sources = ((places.to(wide.dtype) + 0.5) * step - 0.5).clamp(min=0.0)
        first = sources.long().clamp(0, old - 1)
        neighbours.append([first, (first + 1).clamp(max=old - 1)])
        weights.append((sources - first.to(wide.dtype)).clamp(max=1.0))
    corners = [aten._unsafe_index(wide, [None, None, *at]) for at in itertools.product(*neighbours)]
    for weight in reversed(weights):
        pairs = zip(corners[::2], corners[1::2], strict=True)
        corners = [apply(_BLEND, (a, b, weight))[0] for a, b in pairs]
    return (corners[0] if x.is_floating_point() else corners[0].round()).to(x.dtype)


def _cubic(x: Tensor, size: Sequence[int], align_corners: bool, *scales: Any) -> Tensor:
    if x.dtype == torch.uint8:  # only this kernel of torch's copies a dim that keeps its size
        dims = zip(x.shape[2:], size, scales, strict=False)
        scales = tuple(None if old == new else scale for old, new, scale in dims)
    return _private.decompositions[aten.upsample_bicubic2d.default](x, size, align_corners, *scales)


def _lanczos(x: Scalar) -> Scalar:
    angle = x * math.pi
    return where(x == 0, 1, where(x < 3, 3 * sin(angle) * sin(angle / 3) / (angle * angle), 0))


#: Each antialiasing filter's radius, and its weight at a distance.
_FILTERS: dict[str, tuple[int, Callable[[Scalar], Scalar]]] = {
    "bilinear": (1, lambda x: where(x < 1, 1 - x, 0)),
    "bicubic": (2, lambda x: where(x < 2, cubic_weight(x, -0.5), 0)),
    "lanczos": (3, _lanczos),
}
_FILTER = Formula(
    "interpolate",
    lambda x, weight: total(where(weight == weight, x * weight, 0)),
    "interpolate.antialiased",
    contiguous=True,
)


def _windows(starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """Each window's elements, padded with 0 to one length, and which of them are its own."""
    places = starts[:, None] + torch.arange(max(int((stops - starts).max()), 1), device="cpu")
    inside = places < stops[:, None]
    return places * inside, inside


@memoized
def _taps(mode: str, old: int, new: int, step: float, back: bool) -> tuple[Tensor, Tensor]:
    """The elements that each result mixes, and their weights in float64. NaN marks padding."""
    (radius, weigh), width = _FILTERS[mode], max(step, 1.0)
    centres = (torch.arange(new, device="cpu").double() + 0.5) * step
    starts, stops = ((centres + r * width + 0.5).long().clamp(0, old) for r in (-radius, radius))
    places, inside = _windows(starts, stops)
    distances = (places.double() - centres[:, None] + 0.5).abs() * (1 / width)
    weights = rr.map(weigh, distances, backend="cpu").masked_fill(~inside, 0)
    totals = rr.sum(weights, 1, True, backend="cpu")
    weights = weights / totals.masked_fill(totals == 0, 1)
    if back:  # the windows that hold an element are neighbours too
        elements = torch.arange(old, device="cpu")
        bounds = [torch.searchsorted(ends, elements, right=True) for ends in (stops, starts)]
        places, inside = _windows(*bounds)
        weights = weights[places, (elements[:, None] - starts[places]) * inside]
    return places.flatten(), weights.masked_fill(~inside, math.nan).unsqueeze(-1)


def _filtered(mode: str, x: Tensor, axes: Any, align_corners: bool, back: bool) -> Tensor:
    """Down the columns, and then along the rows. A dim that keeps its size is copied.

    Bytes go along the rows first and are rounded after each pass, as in torch and Pillow.
    """
    whole = not x.is_floating_point()
    wide, tables = torch.promote_types(x.dtype, torch.float32), list[Any]()
    for old, new, step in axes:
        step = ((old - 1) / (new - 1) if new > 1 else 0.0) if align_corners else step
        places, weights = _taps(mode, old, new, step, back)
        tables.append(old != new and [table_on(x.device, t) for t in (places, weights.to(wide))])
    y = x.new_empty(*x.shape[:2], *[old if back else new for old, new, _ in axes])
    count = slab_size(x) // (4 * math.prod(map(max, x.shape[2:], y.shape[2:]))) or 1
    for planes, part in zip(*(t.flatten(0, 1).split(count) for t in (x, y)), strict=True):
        planes = planes.mT if whole else planes
        for table in tables[::-1] if whole else tables:
            if table:
                rows = planes.contiguous().index_select(1, table[0])
                rows = rows.unflatten(1, table[1].shape[:2])
                (planes,) = apply(_FILTER, (rows, table[1]), 2, False)
                planes = planes.round().clamp(0, 255) if whole else planes
            planes = planes.mT
        part.copy_(planes.mT if whole else planes)
    return y


def antialiased(mode: str, x: Tensor, size: Any, align_corners: bool, *scales: Any) -> Tensor:
    return _filtered(mode, x, _axes(x.shape, size, scales), align_corners, False)


def _antialiased_backward(mode: str, grad: Tensor, size: Any, shape: Any, *rest: Any) -> Tensor:
    return _filtered(mode, grad, _axes(shape, size, rest[1:]), rest[0], True)


_SMOOTH = dict.fromkeys(["linear1d", "bilinear2d", "trilinear3d"], _linear) | {"bicubic2d": _cubic}
_NEAREST = [
    f"{op}{dims}d" for op in ("upsample_nearest", "_upsample_nearest_exact") for dims in "123"
]

# Above autograd, so that their gradients are the scatters of their indexing.
ELEMENTWISE = {
    f"upsample_{mode}.{overload}": from_parts(function, above_autograd=True)
    for mode, function in _SMOOTH.items()
    for overload in ("default", "out")
} | {
    f"_upsample_{mode}2d_aa{ending}": Route(partial(function, mode))
    for mode in _FILTERS
    for ending, function in (("", antialiased), ("_backward", _antialiased_backward))
}

# One group has both directions, so that a gradient always goes back the way that its element came.
SCATTER = {
    **{f"{n}.{form}": Route(partial(_nearest, n)) for n in _NEAREST for form in ("default", "out")},
    **{f"{n}_backward": Route(partial(_nearest_backward, n)) for n in _NEAREST},
}
