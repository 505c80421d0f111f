"""QR by Householder's reflections, stored and signed as in LAPACK.

Column j holds v below the diagonal, with v[j] = 1 left out. Its reflection is `1 - tau[j] v v^T`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import over, total
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.matrices.triangular import blocks, solve, subtract_product, workspace
from reduce_runtime._ops.nn.matmul import matmul
from reduce_runtime._ops.reductions.linalg import NORM_MAX
from reduce_runtime.scalar import Scalar, maximum, sqrt, where
from reduce_runtime.scalar._scaling import exponent_of, power_of_two


def _reflection(head: Scalar, tail: Scalar) -> tuple[Scalar, ...]:
    """A column's new head, its v and its tau. It is scaled first, so no square leaves the range."""
    (largest,) = over(NORM_MAX, tail)
    scale = power_of_two(-exponent_of(maximum(largest, abs(head))), head.type)
    first, rest, idle = head * scale, tail * scale, largest == 0
    length = sqrt(first * first + total(rest * rest))
    length = where(head < 0, -length, length)
    return (
        where(idle, head, -length / scale),
        where(idle, tail, rest / (first + length)),
        where(idle, 0, (first + length) / length),
    )


def _reflected(head: Scalar, tail: Scalar, v: Scalar, tau: Scalar) -> tuple[Scalar, ...]:
    share = tau * (head + total(v * tail))
    return head - share, tail - v * share


_REFLECTION = Formula("linalg.reflection", _reflection)
_REFLECTED = Formula("linalg.reflected", _reflected)
_TIMES = Formula("linalg.times", lambda tau, x: tau * x)


def _reflect_block(columns: Tensor, tau: Tensor, x: Tensor, backwards: bool) -> None:
    """In place. How much of each v is taken from x follows from a triangular system."""
    v = columns.tril(-1)
    v.diagonal(0, -2, -1).fill_(1)
    system = [apply(_TIMES, (tau.unsqueeze(-1), matmul(v.mT, y)))[0] for y in (v, x)]
    subtract_product(x, v, solve(system[0], system[1], backwards, unit=True))


def factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """R with the reflections below it, and tau."""
    a, steps = workspace(a), min(a.shape[-2:])
    tau = a.new_empty(*a.shape[:-2], steps)
    for start, end in blocks(steps):
        for j in range(start, end):
            top, below = a[..., j : j + 1, j:end], a[..., j + 1 :, j:end]
            column, others = (top[..., :1], below[..., :1]), (top[..., 1:], below[..., 1:])
            head, v, weight = apply(_REFLECTION, column, -2)
            reflected = apply(_REFLECTED, (*others, v, weight), -2)
            tau[..., j] = weight[..., 0, 0]
            for place, values in zip((*column, *others), (head, v, *reflected), strict=True):
                place.copy_(values)
        if end < a.shape[-1]:
            right = a[..., start:, end:]
            _reflect_block(a[..., start:, start:end], tau[..., start:end], right, False)
    return a, tau


def multiply(reflections: Tensor, tau: Tensor, x: Tensor, transposed: bool = False) -> Tensor:
    """`Q @ x`, or the same with Q transposed."""
    x = workspace(x, tau.shape[:-1])
    for start, end in sorted(blocks(tau.shape[-1]), reverse=not transposed):
        columns = reflections[..., start:, start:end]
        _reflect_block(columns, tau[..., start:end], x[..., start:, :], not transposed)
    return x


def orthogonal(reflections: Tensor, tau: Tensor, columns: int) -> Tensor:
    """The first columns of Q."""
    identity = torch.eye(reflections.shape[-2], columns, dtype=tau.dtype, device=tau.device)
    return multiply(reflections, tau, identity)
