"""Triangular solves, and the factorisations of Cholesky and Gauss.

Each takes `BLOCK` rows or columns one at a time, and joins the blocks by matmuls. That order and
these expressions decide the bits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import over, total
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.matmul import addmm
from reduce_runtime._ops.reductions.extremes import ARGMAX
from reduce_runtime.scalar import Scalar, sqrt, where

BLOCK = 32
#: The longest side of matrices that are interleaved. It changes no bit.
_INTERLEAVED = 15

_REST = Formula("linalg.rest", lambda y, a, x: y - total(a * x))
_UNKNOWN = Formula("linalg.unknown", lambda y, a, x, d: (y - total(a * x)) / d)
_OVER_ROOT = Formula("linalg.over_root", lambda x, d: where(x == d, sqrt(d), x / sqrt(d)))


def blocks(size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + BLOCK, size)) for start in range(0, size, BLOCK))


def workspace(x: Tensor, batch: Sequence[int] | None = None) -> Tensor:
    """A copy to work in. Small matrices are interleaved, so that vectors run along the batch."""
    batch, sides = x.shape[:-2] if batch is None else batch, x.shape[-2:]
    if math.prod(batch) > sides[1] and max(sides) <= _INTERLEAVED:
        return x.new_empty(*sides, *batch).movedim((0, 1), (-2, -1)).copy_(x)
    return x.new_empty(*batch, *sides).copy_(x)


def _slices(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """One call makes all these views in a third of the time that it takes to make each."""
    return x.unsqueeze(dim).unbind(dim - 1)


def subtract_product(y: Tensor, a: Tensor, b: Tensor) -> None:
    y.copy_(addmm(y, a, b, alpha=-1))


def solve(a: Tensor, b: Tensor, upper: bool = False, unit: bool = False) -> Tensor:
    """x with `a @ x == b`. It reads one triangle of `a`, and no diagonal if that is `unit`."""
    if upper:
        return solve(a.flip(-2, -1), b.flip(-2), False, unit).flip(-2)
    x = workspace(b, torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    for start, end in blocks(a.shape[-1]):
        rows, corner = x[..., start:end, :], workspace(a[..., start:end, start:end].mT)
        if start:
            subtract_product(rows, a[..., start:end, :start], x[..., :start, :])
        diagonal = corner.diagonal(0, -2, -1).unsqueeze(-1)
        steps = zip(*map(_slices, (rows, corner, diagonal), (-2, -1, -2)), strict=True)
        for j, (row, column, d) in itertools.islice(enumerate(steps), unit, None):
            operands = row, column.narrow(-2, 0, j), rows.narrow(-2, 0, j), *[d][unit:]
            row.copy_(apply(_REST if unit else _UNKNOWN, operands, -2)[0])
    return x


def cholesky(a: Tensor) -> Tensor:
    """The upper factor, from the upper triangle. Where it fails, its diagonal is not positive."""
    u = workspace(a)
    for start, end in blocks(a.shape[-1]):
        rows = u[..., start:end, start:]
        if start:
            subtract_product(rows, u[..., :start, start:end].mT, u[..., :start, start:])
        # Whole rows are computed, so that fewer layouts arise. Nothing reads what they spoil.
        for j in range(end - start):
            row, above = rows.narrow(-2, j, 1), rows.narrow(-2, 0, j)
            (rest,) = apply(_REST, (row, above.narrow(-1, j, 1), above), -2)
            row.copy_(apply(_OVER_ROOT, (rest, rest.narrow(-1, j, 1)))[0])
    return u.triu()


def row_order(pivots: Tensor, rows: int) -> Tensor:
    """As a column, where each row came from after these swaps. Pivots count from 0."""
    places = torch.arange(rows, device=pivots.device)
    order = places.expand(*pivots.shape[:-1], 1, rows)
    for start, end in blocks(pivots.shape[-1]):
        # Each swap is an order of its own, and neighbours are composed until one is left.
        others, own = pivots[..., start:end, None], places[start:end, None]
        swaps = places.repeat(*others.shape).scatter_(-1, others, own.expand(others.shape))
        swaps.diagonal(start, -2, -1).copy_(others[..., 0])
        while (count := swaps.shape[-2]) > 1:
            pairs = swaps[..., :-1:2, :].gather(-1, swaps[..., 1::2, :])
            swaps = torch.cat([pairs, swaps[..., -1:, :]], -2) if count % 2 else pairs
        order = order.gather(-1, swaps) if start else swaps
    return order.mT


def _eliminated(*values: Scalar) -> Scalar:
    """The rows below the top one, once that has taken the pivot's place and column j is cleared."""
    x, x_at_j, top, top_at_j, pivot_row, pivot, place, row, past_j = values
    swapped = row == place.to(torch.int32)
    x, factor = where(swapped, top, x), where(swapped, top_at_j, x_at_j)
    factor = factor / where(pivot == 0, 1, pivot)
    return where(past_j < 0, x, where(past_j == 0, factor, x - factor * pivot_row))


_ELIMINATED = Formula("linalg.eliminated", _eliminated)
_PIVOT = Formula("linalg.pivot", lambda x: over(ARGMAX, abs(x)))


def _factor_panel(panel: Tensor, pivoting: bool) -> tuple[Tensor, Tensor]:
    """`lu` of columns that are no more than the rows, with pivots that count from 0."""
    (*batch, height, width), finished, places = panel.shape, [], []
    place = panel.new_zeros(*batch, 1, 1, dtype=torch.int64)
    rows = torch.arange(height, dtype=torch.int32, device=panel.device)
    columns, rows = rows[:width], rows[:, None]
    for j, past_j in enumerate(columns - columns[:, None]):
        column, below = panel.narrow(-1, j, 1), height - j - 1
        if pivoting:
            (place,) = apply(_PIVOT, (column,), -2)
        finished.append(pivot_row := panel.gather(-2, place.expand(*batch, 1, width)))
        places.append(place)
        top, rest = panel.split_with_sizes([1, below], -2)
        top_at_j, rest_at_j = column.split_with_sizes([1, below], -2)
        inputs = rest, rest_at_j, top, top_at_j, pivot_row, pivot_row.narrow(-1, j, 1), place
        (panel,) = apply(_ELIMINATED, (*inputs, rows.narrow(0, 1, below), past_j))
    return torch.cat([*finished, panel], -2), torch.cat(places, -1)[..., 0, :] + columns


def lu(a: Tensor, pivoting: bool = True) -> tuple[Tensor, Tensor]:
    """Both factors in one matrix, and the row that each step swapped in, counted from 1."""
    a, steps = workspace(a), min(a.shape[-2:])
    pivots = a.new_empty(*a.shape[:-2], steps, dtype=torch.int32)
    for start, end in blocks(steps):
        rows = a[..., start:, :]
        panel, swaps = _factor_panel(rows[..., start:end], pivoting)
        if end - start < a.shape[-1]:
            rows.copy_(rows.gather(-2, row_order(swaps, rows.shape[-2]).expand(rows.shape)))
        rows[..., start:end], pivots[..., start:end] = panel, swaps + (start + 1)
        if end < a.shape[-1]:
            right = a[..., start:end, end:]
            right.copy_(solve(a[..., start:end, start:end], right, unit=True))
            subtract_product(a[..., end:, end:], a[..., end:, start:end], right)
    return a, pivots
