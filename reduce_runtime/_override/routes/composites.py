"""The part of the group `matmul` that torch builds from other operators, in more than one way.

torch chooses by the shapes, so a row alone and in a batch would get different formulas. Each
operator here has one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.core.dispatch import reshaped
from reduce_runtime._ops.nn.matmul import distances
from reduce_runtime._override.operators import Operator
from reduce_runtime._override.routes.route import Check, from_parts, on_top

_rebuilt = functools.partial(from_parts, above_autograd=True, above_vmap=True)
_EINSUM = Operator("aten::einsum")


def _left_to_right(matrices: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.matmul, matrices) if matrices[1:] else matrices[0].clone()


def _has_many_results(a: Tensor, b: Tensor, dims_a: Any, dims_b: Any, **outs: Any) -> bool:
    """torch's `tensordot` is then a matmul. For one result it may round each product."""
    sides = ((a, dims_a), (b, dims_b))
    return any(x.ndim - x.shape.count(1) > sum(x.shape[d] != 1 for d in dims) for x, dims in sides)


def _tensordot(a: Tensor, b: Tensor, dims_a: list[int], dims_b: list[int]) -> Tensor:
    for i, j in zip(dims_a, dims_b, strict=True):
        if b.shape[j] == 1:
            a = a.sum(i, True, dtype=a.dtype)
        elif a.shape[i] == 1:
            b = b.sum(j, True, dtype=b.dtype)
    front = list(range(len(dims_a)))
    y = a.movedim(dims_a, front).flatten() @ b.movedim(dims_b, front).flatten()
    return reshaped(y, [1] * (a.ndim + b.ndim - 2 * len(front)))


ROUTES = {
    **dict.fromkeys(["linalg_multi_dot", "chain_matmul"], _rebuilt(_left_to_right)),
    # With opt_einsum installed, torch.einsum passes the order that is cheapest for these shapes.
    "einsum": _rebuilt(
        lambda equation, operands, path: _EINSUM.run_generic(equation, operands),
        leaves=lambda equation, operands, path=None: path is None,
        check=Check.NONE,
    ),
    "tensordot": _rebuilt(_tensordot, leaves=_has_many_results),
    # From 26 rows on, torch takes a formula of matmuls. Mode 1 asks for it at any size.
    "cdist": on_top(
        lambda a, b, *_: distances(a, b), leaves=lambda a, b, p=2, mode=None: p != 2 or mode == 1
    ),
}
