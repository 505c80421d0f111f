"""Cross entropy. Each expression, as spelled here, is part of the numerical contract."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import count, position, total
from reduce_runtime._ops.core.arguments import (
    check_floating,
    check_int,
    check_number,
    check_tensors,
)
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply, ending_in
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.softmax import log_probability, peak
from reduce_runtime._reduction import accumulator
from reduce_runtime.scalar import Scalar, exp, log, where
from reduce_runtime.scalar._derivative import with_derivative
from reduce_runtime.scalar._ir import Type

_NAME = "cross_entropy"


def times(a: Scalar, b: Scalar) -> Scalar:
    """a * b, but zero times infinity is zero: a term with no weight is absent. NaN stays."""
    product = a * b
    product = where((product != product) & (a == a) & (b == b), 0, product)
    return with_derivative(product, [a, b], lambda g, y: [times(g, b), times(g, a)])


def _class_loss(x: Scalar, target: Scalar, score: Scalar, weight: Scalar) -> list[Scalar]:
    """A row's loss, then what the backward pass reads. An ignored target is -1."""
    top = peak(x)
    mass = total(exp(x - top))

    def pullback(g: Scalar, _: Scalar) -> list[Scalar]:
        share = exp(x - top) * (1 / mass)
        return [where(target < 0, 0, (share - (position(Type.I32) == target)) * (g * weight))]

    loss = where(target < 0, 0, times(log(mass) - (score - top), weight))
    return [with_derivative(loss, [x], pullback), top, mass]


def _probability_loss(x: Scalar, share: Scalar, weight: Scalar, smoothing: Scalar) -> list[Scalar]:
    top = peak(x)
    mass = total(exp(x - top))
    share = times(share, 1 - smoothing) + smoothing / count()
    return [total(times(-log_probability(x, top, mass), times(share, weight))), top, mass]


def _smoothed_class_loss(
    x: Scalar, target: Scalar, weight: Scalar, smoothing: Scalar
) -> list[Scalar]:
    share = (position(Type.I32) == target).to(x.dtype)
    loss, *statistics = _probability_loss(where(target < 0, 0, x), share, weight, smoothing)
    return [where(target < 0, 0, loss), *statistics]


def _unrounded(x: torch.dtype, *others: torch.dtype) -> list[torch.dtype]:
    """The rows' losses stay in the compute type, so that their sum is rounded just once."""
    return [accumulator(functools.reduce(torch.promote_types, others, x)), *[accumulator(x)] * 2]


def _rows(key: str, function: Callable[..., Any], *params: str) -> Formula:
    return Formula(_NAME, function, f"{_NAME}:{key}", params, result_dtype=_unrounded)


_CLASS = _rows("class", _class_loss)
_SMOOTHED_CLASS = _rows("smoothed", _smoothed_class_loss, "smoothing")
_SHARES = _rows("shares", _probability_loss, "smoothing")

#: Their inputs: the rows' losses, a dummy of the result's dtype, the weights, the rows to count.
_FINAL = {
    name: Formula(_NAME, function, f"{_NAME}:{name}", result_dtype=lambda _, model, *rest: model)
    for name, function in {
        "none": lambda loss, model, weight, counts: loss,
        "sum": lambda loss, model, weight, counts: total(loss, counts),
        "mean": lambda loss, model, weight, counts: total(loss, counts) / total(weight, counts),
    }.items()
}


@takes_arrays
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    backend: str | None = None,
) -> Tensor:
    """The loss of scores against classes, or against the classes' probabilities.

    Ignored targets are left out of the sum, so padding cannot move its bits.
    """
    check_tensors(_NAME, [input, target, *([] if weight is None else [weight])], None, masked=False)
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce == 0 else "sum" if size_average == 0 else "mean"
    ignore_index = check_int(_NAME, "ignore_index", ignore_index)
    smoothing = check_number(_NAME, "label_smoothing", label_smoothing)
    dim = _check(input, target, weight, ignore_index, reduction, smoothing)
    if torch.jit.is_tracing():
        per_row = (*input.shape[:dim], *input.shape[dim + 1 :])
        target = ending_in(target, input.shape if target.is_floating_point() else per_row)
        weight = None if weight is None else ending_in(weight, (input.shape[dim],))
    dtype = torch.promote_types(input.dtype, target.dtype)
    one = input.new_ones((), dtype=torch.promote_types(dtype, getattr(weight, "dtype", dtype)))
    by_class = one if weight is None else weight.view(-1, *[1] * (input.ndim - dim - 1))

    def rows(formula: Formula, *inputs: Tensor) -> Tensor:
        params = (smoothing,) if formula.params else ()
        return apply(formula, (input, *inputs), dim, False, None, params, None, backend)[0]

    if target.is_floating_point():
        losses = rows(_SHARES, target, by_class)
        counts, weights = one.bool(), one
    else:
        if input.ndim == 1:
            target = target.reshape(())
        counts = target.long() != ignore_index
        classes = torch.where(counts, target.long(), 0).unsqueeze(dim)
        scores = _scores(input.detach(), dim, classes)
        weights = one if weight is None else weight[classes]
        marked = torch.where(counts.unsqueeze(dim), classes, -1).int()
        if smoothing:
            losses = rows(_SMOOTHED_CLASS, marked, by_class)
        else:
            losses = rows(_CLASS, marked, scores, weights)
        weights = one if weight is None else weights.squeeze(dim)
    dims = () if reduction == "none" else tuple(range(losses.ndim))
    return apply(_FINAL[reduction], (losses, one, weights, counts), dims, False, backend=backend)[0]


def _scores(input: Tensor, dim: int, classes: Tensor) -> Tensor:
    """Each row's score for its class. A GPU stops at one that is out of range, as torch's does."""
    try:
        return input.gather(dim, classes)
    except RuntimeError as error:
        if "out of bounds" not in str(error):
            raise
        raise IndexError(
            f"{_NAME}(): a target is neither ignore_index nor one of the {input.shape[dim]} classes"
        ) from error


def _check(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> int:
    """The dim of the classes, or torch's class of error."""
    if reduction not in _FINAL:
        raise ValueError(f"{_NAME}(): reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
    check_floating(_NAME, input.dtype)
    if not 0 <= smoothing <= 1:
        raise RuntimeError(f"{_NAME}(): label_smoothing must be from 0 to 1, got {smoothing}")
    if not input.ndim:
        raise IndexError(f"{_NAME}(): the input needs a dim of classes, but is 0-d")
    dim = min(input.ndim - 1, 1)
    if weight is not None:
        mixes = target.is_floating_point() and weight.is_floating_point()  # as in torch
        if weight.shape != (input.shape[dim],) or not (mixes or weight.dtype == input.dtype):
            raise RuntimeError(
                f"{_NAME}(): weight must be {input.dtype} of shape ({input.shape[dim]},), got "
                f"{weight.dtype} of {tuple(weight.shape)}"
            )
        if weight.requires_grad and torch.is_grad_enabled() and not target.is_floating_point():
            raise RuntimeError(f"{_NAME}(): weight cannot have a gradient beside class indices")
    if target.is_floating_point() and target.shape == input.shape:
        if ignore_index >= 0:
            raise RuntimeError(f"{_NAME}(): ignore_index needs class indices, not probabilities")
        return dim
    rows = (*input.shape[:dim], *input.shape[dim + 1 :])
    if target.shape != rows and not (input.ndim == 1 and target.shape == (1,)):
        batches_differ = target.ndim == len(rows) and target.shape[:1] != rows[:1]
        raise (ValueError if batches_differ else RuntimeError)(
            f"{_NAME}(): for an input of shape {tuple(input.shape)}, the target must be class "
            f"indices of shape {rows}, or probabilities of the input's; got {tuple(target.shape)}"
        )
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"{_NAME}(): class indices must be int64 or uint8, got {target.dtype}")
    return dim
