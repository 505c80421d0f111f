"""Triangular solves, and the factorisations of Cholesky and Gauss.

Each takes `BLOCK` rows or columns one at a time, and joins the blocks by matmuls. That order and
these expressions decide the bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import total
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.matmul import addmm
from reduce_runtime.scalar import sqrt, where

BLOCK = 32

_REST = Formula("linalg.rest", lambda y, a, x: y - total(a * x))
_UNKNOWN = Formula("linalg.unknown", lambda y, a, x, d: (y - total(a * x)) / d)
_OVER_ROOT = Formula("linalg.over_root", lambda x, d: where(x == d, sqrt(d), x / sqrt(d)))
_MULTIPLIER = Formula("linalg.multiplier", lambda x, d: x / where(d == 0, 1, d))
_ELIMINATED = Formula("linalg.eliminated", lambda y, a, x: y - a * x)


def blocks(size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + BLOCK, size)) for start in range(0, size, BLOCK))


def workspace(x: Tensor, batch: Sequence[int] | None = None) -> Tensor:
    """A copy to work in. Small matrices are interleaved, so that vectors run along the batch."""
    batch, sides = x.shape[:-2] if batch is None else batch, x.shape[-2:]
    if math.prod(batch) > sides[1] and max(sides) <= BLOCK:
        return x.new_empty(*sides, *batch).movedim((0, 1), (-2, -1)).copy_(x)
    return x.new_empty(*batch, *sides).copy_(x)


def _update(formula: Formula, y: Tensor, *others: Tensor, dims: int | tuple[()] = ()) -> None:
    y.copy_(apply(formula, (y, *others), dims)[0])


def subtract_product(y: Tensor, a: Tensor, b: Tensor) -> None:
    y.copy_(addmm(y, a, b, alpha=-1))


def solve(a: Tensor, b: Tensor, upper: bool = False, unit: bool = False) -> Tensor:
    """x with `a @ x == b`. It reads one triangle of `a`, and no diagonal if that is `unit`."""
    if upper:
        return solve(a.flip(-2, -1), b.flip(-2), False, unit).flip(-2)
    x = workspace(b, torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    for start, end in blocks(a.shape[-1]):
        rows, corner = x[..., start:end, :], a[..., start:end, start:end].mT
        if start:
            subtract_product(rows, a[..., start:end, :start], x[..., :start, :])
        for j in range(unit, end - start):
            operands = rows.narrow(-2, j, 1), corner[..., :j, j : j + 1], rows.narrow(-2, 0, j)
            if unit:
                _update(_REST, *operands, dims=-2)
            else:
                _update(_UNKNOWN, *operands, corner[..., j : j + 1, j : j + 1], dims=-2)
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


def _swap(x: Tensor, row: Tensor, other: Tensor) -> None:
    chosen = x.gather(-2, other)
    x.scatter_(-2, other, row.clone())
    row.copy_(chosen)


def row_order(pivots: Tensor) -> Tensor:
    """As a column, where each row of a square matrix's `lu` came from."""
    order = torch.arange(pivots.shape[-1], device=pivots.device).unsqueeze(-1)
    order, others = workspace(order, pivots.shape[:-1]), pivots.long().unsqueeze(-1) - 1
    for row, other in zip(order.split(1, -2), others.split(1, -2), strict=True):
        _swap(order, row, other)
    return order


def lu(a: Tensor, pivoting: bool = True) -> tuple[Tensor, Tensor]:
    """Both factors in one matrix, and the row that each step swapped in, counted from 1."""
    a, steps = workspace(a), min(a.shape[-2:])
    pivots = a.new_zeros(*a.shape[:-2], steps, dtype=torch.int32)
    for start, end in blocks(steps):
        for j in range(start, end):
            rows = a[..., j:, :]
            column, top = rows.narrow(-1, j, 1), rows.narrow(-2, 0, 1)
            if pivoting:
                largest = column.abs().argmax(-2, True)
                pivots[..., j] = largest[..., 0, 0]
                _swap(rows, top, largest.expand(top.shape))
            below = column[..., 1:, :]
            _update(_MULTIPLIER, below, top.narrow(-1, j, 1))
            _update(_ELIMINATED, rows[..., 1:, j + 1 : end], below, top[..., j + 1 : end])
        if end < a.shape[-1]:
            right = a[..., start:end, end:]
            right.copy_(solve(a[..., start:end, start:end], right, unit=True))
            subtract_product(a[..., end:, end:], a[..., end:, start:end], right)
    return a, pivots + torch.arange(1, steps + 1, dtype=torch.int32, device=a.device)
