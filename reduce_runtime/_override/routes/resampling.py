"""`interpolate`, in the groups `elementwise` and `scatter`. These expressions decide the bits."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime import _private
from reduce_runtime._cache import memoized
from reduce_runtime._compiler.formula import total
from reduce_runtime._ops.core import dispatch
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.convolution import CHANNELS_LAST, is_channels_last
from reduce_runtime._ops.nn.windows import slab_size
from reduce_runtime._ops.sequences import scatter
from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._override.routes.grids import cubic_weight
from reduce_runtime._override.routes.indexing import sent_back
from reduce_runtime._override.routes.route import Route, from_parts
from reduce_runtime._runtime.capture import table_on
from reduce_runtime._runtime.modes import is_plain, is_unwatched
from reduce_runtime._runtime.planner import contiguous_strides
from reduce_runtime.scalar import Scalar, sin, where
from reduce_runtime.scalar._derivative import with_derivative

aten = torch.ops.aten

#: So many channels or planes fill a vector.
_LANES = 8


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


def _weighted_sum(*values: Any) -> Any:
    """Of four values and then their weights, from left to right."""
    return reduce(operator.add, map(operator.mul, values[:4], values[4:]))


_BLEND = Formula("interpolate", _blend, "aten::interpolate", whole=True)
_WEIGHTED_SUM = Formula("interpolate", _weighted_sum, listed=False)


class _Side(NamedTuple):
    """For each place along a resized dim: the 1, 2 or 4 elements that it mixes, and the weights."""

    neighbours: list[Tensor]
    weights: list[Tensor]

    def mix(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 2:
            return apply(_BLEND, (*parts, *self.weights))[0]
        return _weighted_sum(*parts, *self.weights) if self.weights else parts[0]


def _by_corners(inputs: Iterable[Tensor], sides: list[_Side]) -> Tensor:
    """Mix the corners around each place, last dim first. Each corner is read from its own input."""
    places = itertools.product(*[side.neighbours for side in sides])
    corners = [
        aten._unsafe_index(x, [None, None, *at]) for x, at in zip(inputs, places, strict=False)
    ]
    for side in reversed(sides):
        taps = len(side.neighbours)
        corners = [side.mix(corners[k : k + taps]) for k in range(0, len(corners), taps)]
    return corners[0]


def _by_sides(x: Tensor, sides: list[_Side]) -> Tensor:
    """The same bits from fewer gathers, since rows of the result share the input's mixed rows."""
    y = _like(x, [len(side.neighbours[0]) for side in sides])
    last = is_channels_last(y)
    images, results = (t.movedim(1, -1) if last else t.flatten(0, 1)[..., None] for t in (x, y))
    places = {dim: torch.cat(side.neighbours).flatten() for dim, side in enumerate(sides, 1)}
    # Where most rows are skipped, the others are picked before they are mixed.
    early = [dim for dim in range(1, len(sides)) if 1.5 * len(places[dim]) < images.shape[dim]]
    half_mixed = images[0].numel() // x.shape[-1] * y.shape[-1]
    count = slab_size(x) // (2 * max(half_mixed, results[0].numel())) or 1
    for some, part in zip(images.split(count), results.split(count), strict=True):
        for dim in early:
            some = _selected(some, dim, places[dim])
        for dim, (neighbours, weights) in reversed([*enumerate(sides, 1)]):
            if weights:
                some = some if dim in early else _selected(some, dim, places[dim])
                inputs = *some.chunk(len(neighbours), dim), *[w[..., None] for w in weights]
                formula = _BLEND if len(neighbours) == 2 else _WEIGHTED_SUM
                (some,) = apply(formula, inputs, out=part if dim == 1 else None)
        if not sides[0].weights:
            part.copy_(some)
    return y


def _like(x: Tensor, size: Sequence[int]) -> Tensor:
    """An empty tensor of another size. Its channels go last if x's do, and they fill a vector."""
    layout = _layout(x) if x.shape[1] >= _LANES else torch.contiguous_format
    return torch.empty(*x.shape[:2], *size, dtype=x.dtype, device=x.device, memory_format=layout)


def _selected(x: Tensor, dim: int, places: Tensor) -> Tensor:
    """`index_select`, in the forms that torch shares among threads."""
    rows = x.reshape(math.prod(x.shape[:dim]), x.shape[dim], -1)
    if rows.shape[2] == 1:
        taken = rows[..., 0].gather(1, places.expand(len(rows), -1))
    else:
        starts = torch.arange(0, len(rows) * x.shape[dim], x.shape[dim], device=x.device)
        taken = rows.flatten(0, 1).index_select(0, (starts[:, None] + places).flatten())
    return taken.view(*x.shape[:dim], -1, *x.shape[dim + 1 :])


def _shares(g: Tensor, sides: list[_Side]) -> Iterator[Tensor]:
    """Each corner's share of a gradient whose dims end in (*sides, plane), the last one's first."""
    if not sides:
        yield g
        return
    for weight in reversed(sides[0].weights):
        yield from _shares(share := g * weight[..., None], sides[1:])
    if len(sides[0].weights) < 2:
        yield from _shares(torch.sub(g, share, out=share) if sides[0].weights else g, sides[1:])


def _corner_gradients(g: Tensor, size: torch.Size, sides: list[_Side]) -> list[Tensor | None]:
    """Those of `_by_corners`, the last corner's first. Planes share their keys, so they go last."""
    totals, corners = list[Any](), []
    touched = g.new_ones(math.prod(size), dtype=torch.bool)
    for at in itertools.product(*[side.neighbours[::-1] for side in sides]):
        keys = reduce(operator.add, map(operator.mul, at, contiguous_strides(size))).flatten()
        if touched[keys].any():  # otherwise, as in shrinking, it can share the last one's tensor
            touched.zero_()
            totals.append(_like(g, size).zero_())
        touched.index_fill_(0, keys, True)
        corners.append((keys, len(totals) - 1))

    def pieces(x: Tensor) -> Sequence[Tensor]:
        if is_channels_last(totals[0]):
            return x.movedim(1, -1).split(slab_size(g) // g[0].numel() or 1)
        count = max(slab_size(g) // g[0, 0].numel(), 2 * _LANES)
        return x.flatten(0, 1).movedim(0, -1)[None].split(count, -1)

    for some, *parts in zip(*map(pieces, [g, *totals]), strict=True):
        for (keys, k), share in zip(corners, _shares(some.contiguous(), sides), strict=True):
            part = parts[k].flatten(1, -2)
            scatter.index_add(part, 1, keys, share.flatten(1, -2), out=part)
    return totals + [None] * (len(corners) - len(totals))


class _Resize(torch.autograd.Function):
    """A quicker `_by_corners`, with the same bits in every derivative.

    It takes the input once for each corner. So here too, autograd adds the corners' gradients one
    by one to those of the input's other uses.
    """

    @staticmethod
    def forward(ctx: Any, sides: list[_Side], x: Tensor, *_: Tensor) -> Tensor:
        ctx.sides, ctx.shape = sides, x.shape
        return with_serving(True, _by_sides, x, sides)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        if is_plain(g) and _goes_by_sides(g):
            return None, *_corner_gradients(g, ctx.shape[2:], ctx.sides)
        records = torch.is_grad_enabled()
        with torch.enable_grad():
            zero = torch.zeros((), dtype=g.dtype, device=g.device, requires_grad=True)
            inputs = [zero.expand(ctx.shape) for _ in ctx.needs_input_grad[1:]]
            y = _by_corners(inputs, ctx.sides)
        return None, *torch.autograd.grad(y, inputs, g, create_graph=records)[::-1]


def _goes_by_sides(x: Tensor) -> bool:
    """Not while a record takes detail, which must list the same calls as on a device."""
    return x.is_cpu and is_unwatched(x) and x.numel() > 0 and not dispatch.watcher


def _layout(x: Tensor) -> torch.memory_format:
    last = CHANNELS_LAST.get(x.ndim - 2) if is_channels_last(x) else None
    return last or torch.contiguous_format


def _resized(side_of: Any, x: Tensor, size: Any, align_corners: bool, scales: Any) -> Tensor:
    """`side_of` gets a dim's old size, and where its new places lie among the old elements."""
    wide, quick = x if x.dtype == torch.float64 else x.float(), _goes_by_sides(x)

    def side(dim: int, old: int, new: int, step: float) -> _Side:
        places = torch.arange(new, device=x.device).view(-1, *[1] * (len(size) - dim))
        if old == new and side_of is _linear_side:  # it copies a dim that keeps its size
            return _Side([places], [])
        places = places.to(wide.dtype)
        if align_corners:
            return side_of(old, places * ((old - 1) / (new - 1) if new > 1 else 0.0))
        return side_of(old, (places + 0.5) * step - 0.5)

    # On a CPU each step is exact as torch runs it.
    axes = enumerate(_axes(x.shape, size, scales), 1)
    sides = [with_serving(quick, side, dim, *axis) for dim, axis in axes]
    corners = [wide] * math.prod([len(neighbours) for neighbours, _ in sides])
    y = _Resize.apply(sides, *corners) if quick else _by_corners(corners, sides)
    y = y.contiguous(memory_format=_layout(x))
    return (y if x.is_floating_point() else y.round()).to(x.dtype)


def _linear_side(old: int, sources: Tensor) -> _Side:
    sources = sources.clamp(min=0.0)
    first = sources.long().clamp(0, old - 1)
    weight = (sources - first.to(sources.dtype)).clamp(max=1.0)
    return _Side([first, (first + 1).clamp(max=old - 1)], [weight])


def _cubic_side(old: int, sources: Tensor) -> _Side:
    """These are the steps of torch's decomposition."""
    first, a = sources.floor(), -0.75
    t = (sources - first).clamp(0.0, 1.0)
    near, far = torch.stack([t, 1.0 - t]), torch.stack([t + 1.0, 2.0 - t])
    near = ((a + 2) * near - (a + 3)) * near * near + 1
    far = ((a * far - 5 * a) * far + 8 * a) * far - 4 * a
    neighbours = [(first.long() + k).clamp(0, old - 1) for k in range(-1, 3)]
    return _Side(neighbours, [far[0], near[0], near[1], far[1]])


def _linear(x: Tensor, size: Sequence[int], align_corners: bool, *scales: Any) -> Tensor:
    return _resized(_linear_side, x, size, align_corners, scales)


def _cubic(x: Tensor, size: Sequence[int], align_corners: bool, *scales: Any) -> Tensor:
    if x.is_floating_point() and _goes_by_sides(x):
        return _resized(_cubic_side, x, size, align_corners, scales)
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
