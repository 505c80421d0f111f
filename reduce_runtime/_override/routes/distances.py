"""`cdist` and `pdist` for every p, and `renorm`. Each distance is `vector_norm(a - b, p)`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import total
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.core.ranges import is_plain
from reduce_runtime._ops.reductions import linalg
from reduce_runtime._override.audit.ledger import thread
from reduce_runtime._override.routes.route import Check, Route, Serve, check_shape
from reduce_runtime._reduction import accumulator
from reduce_runtime.scalar import Scalar, where
from reduce_runtime.scalar._complex import ratio
from reduce_runtime.scalar._derivative import sign

#: By p: the norm, and its slope at a gap. As in torch, each of the largest gaps has a slope of 1.
_NORMS: dict[float | None, tuple[Any, Any]] = {
    0: (linalg._ZERO, lambda gap, norm, p: gap.like(0)),
    1: (linalg._ONE, lambda gap, norm, p: sign(gap)),
    2: (linalg.EUCLIDEAN, lambda gap, norm, p: ratio(gap, norm)),
    math.inf: (linalg._LARGEST, lambda gap, norm, p: where(abs(gap) == norm, sign(gap), 0)),
    None: (
        linalg._NORMS,
        lambda gap, norm, p: sign(gap) * linalg.share_power(abs(gap), norm, p, is_plain()),
    ),
}


def _distance(order: float | None, a: Scalar, b: Scalar, p: Scalar) -> Any:
    return _NORMS[order][0].over(a - b, params=[p] * (order is None))


def _gradient(order: Any, a: Scalar, b: Scalar, norm: Scalar, g: Scalar, p: Scalar) -> Any:
    return total(g * _NORMS[order][1](a - b, norm, p))


_DISTANCES, _GRADIENTS = (
    {p: Formula("cdist", partial(f, p), f"cdist{f.__name__} {p}", ("p",)) for p in _NORMS}
    for f in (_distance, _gradient)
)
_RENORM = Formula(
    "renorm",
    lambda x, norm, most: x * where(norm > most, where(norm > most, most, 0) / (norm + 1e-7), 1),
    params=("most",),
)


def _cdist(a: Tensor, b: Tensor, p: float, mode: int | None = None) -> Tensor:
    pairs = a.unsqueeze(-2), b.unsqueeze(-3).to(a.dtype)
    return apply(_DISTANCES.get(p, _DISTANCES[None]), pairs, -1, False, None, (p,))[0]


def _cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, norms: Tensor) -> Tensor:
    inputs = a.unsqueeze(-2), b.unsqueeze(-3), norms.unsqueeze(-1), grad.unsqueeze(-1)
    if p == 0:
        return a.new_zeros(*grad.shape[:-1], a.shape[-1])
    return apply(_GRADIENTS.get(p, _GRADIENTS[None]), inputs, -2, False, None, (p,))[0]


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    return torch.triu_indices(len(x), len(x), 1, device=x.device).unbind()


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    return _cdist(x, x, p)[_pairs(x)]


def _pdist_backward(grad: Tensor, x: Tensor, p: float, norms: Tensor) -> Tensor:
    first, second = _pairs(x)
    squares = x.new_zeros(2, len(x), len(x))
    for square, values in zip(squares, (grad, norms), strict=True):
        check_shape("pdist_backward(): the distances or their gradient", values, first.shape)
        square[first, second] = square[second, first] = values
    return _cdist_backward(squares[0], x, x, p, squares[1])


def renorm(x: Tensor, p: float, dim: int, most: float) -> Tensor:
    wide, others = x.to(accumulator(x.dtype)), [d for d in range(x.ndim) if d != dim % x.ndim]
    norms = linalg.vector_norm(wide, p, others, True)
    return apply(_RENORM, (wide, norms), params=(most,))[0].to(x.dtype)


def _renorm_in_place(down: Serve, x: Tensor, *args: Any) -> Tensor:
    return down(x, *args) if thread.serving else x.copy_(x.clone().renorm(*args))


ROUTES = {
    "_cdist_forward": Route(_cdist),
    "_cdist_backward": Route(_cdist_backward, check=Check.OWN),
    "_pdist_forward": Route(_pdist),
    "_pdist_backward": Route(_pdist_backward, check=Check.OWN),
    # torch's derivative computes in float64 on a CPU, and in float32 on a GPU.
    "renorm": Route(renorm, above_autograd=True),
    "renorm_": Route(renorm, around=_renorm_in_place),
}
