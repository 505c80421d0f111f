"""Softmax and its logarithm. Each expression here is part of the numerical contract."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import kept, over, selected, total
from reduce_runtime._ops.core.arguments import check_floating
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.reductions.extremes import AMAX
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime.scalar import Scalar, exp, log, where
from reduce_runtime.scalar._derivative import with_derivative


def _or_lowest(mask: Scalar | None, x: Scalar) -> Scalar:
    return x if mask is None else where(mask, x, -math.inf)


def peak(x: Scalar, mask: Scalar | None = None) -> Scalar:
    """The row's largest element. Softmax does not depend on it, so it has no derivative."""
    return over(AMAX, _or_lowest(mask, x))[0]


def _probability_rule(g: Scalar, y: Scalar, mask: Scalar | None = None) -> list[Scalar]:
    return [selected(mask, y * (g - total(g * y, mask)))]


def _log_probability_rule(g: Scalar, y: Scalar, mask: Scalar | None = None) -> list[Scalar]:
    return [selected(mask, g - exp(y) * total(g, mask))]


def probability(x: Scalar, mask: Scalar | None = None) -> Scalar:
    term = kept(exp(x - peak(x, mask)))
    y = selected(mask, term * (1 / total(term, mask)))
    return with_derivative(y, [x], partial(_probability_rule, mask=mask))


def log_probability(x: Scalar, top: Scalar, mass: Scalar, mask: Scalar | None = None) -> Scalar:
    """Given the row's `peak`, and the sum of `exp(x - top)`."""
    y = _or_lowest(mask, (x - top) - log(mass))
    return with_derivative(y, [x], partial(_log_probability_rule, mask=mask))


def _log_softmax(x: Scalar, mask: Scalar | None = None) -> Scalar:
    top = peak(x, mask)
    return log_probability(x, top, total(exp(x - top), mask), mask)


class _Softmax(Formula):
    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        if isinstance(call.dims, (tuple, list)) or call.dims is None:
            raise TypeError(f"{self.name}(): dim must be an int, got {call.dims!r}")
        call = super().check(call, inputs, out)
        check_floating(self.name, call.dtype or inputs[0].dtype)
        if inputs[0].is_complex():
            check_floating(self.name, inputs[0].dtype)
        return call


def _formula(name: str, function: Callable[..., Any]) -> Formula:
    return _Softmax(name, function, whole=True, contiguous=True, reuses_rounded=True)


_SOFTMAX, _LOG_SOFTMAX = _formula("softmax", probability), _formula("log_softmax", _log_softmax)
_GRADIENTS = [
    Formula(name, rule, result_dtype=lambda g, y, like: like, whole=True, contiguous=True)
    for name, rule in [
        ("softmax_gradient", lambda g, y, like: _probability_rule(g, y)),
        ("log_softmax_gradient", lambda g, y, like: _log_probability_rule(g, y)),
    ]
]


def softmax_gradient(of_log: bool, g: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """The gradient of an input of this dtype, from the result `y` and its gradient."""
    return apply(_GRADIENTS[of_log], (g, y, y.new_empty((), dtype=dtype)), dim)[0]


def softmax(
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None = None,
    *,
    where: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`. Elements that `where` leaves out get 0."""
    return apply(_SOFTMAX, (input,), dim, True, dtype, (), out, backend, where)[0]


def log_softmax(
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None = None,
    *,
    where: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The logarithm of `softmax`, without its underflow. Elements that are left out get -inf."""
    return apply(_LOG_SOFTMAX, (input,), dim, True, dtype, (), out, backend, where)[0]
