"""The margin losses of many classes, and CTC, in the group `reductions`."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from reduce_runtime import _ops as rr
from reduce_runtime import _private
from reduce_runtime._compiler.formula import count, position, total
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn import ctc
from reduce_runtime._ops.sequences.groups import check_bounds
from reduce_runtime._override.routes.route import MEAN, NONE, Check, Route
from reduce_runtime.scalar import Scalar, where


def _margins(p: int, x: Scalar, target: Scalar, weight: Scalar, margin: Scalar) -> Scalar:
    is_target = position(target.type) == target
    excess = margin - total(where(is_target, x, 0)) + x
    excess = where((excess > 0) & ~is_target, excess, 0)
    return total(excess if p == 1 else excess * excess) * weight / count().to(x.dtype)


def _label_margins(x: Scalar, is_target: Scalar, chosen: Scalar, listed: Scalar) -> Scalar:
    """Classes lie along the last dim, and the list of targets along the one before."""
    excess = 1 - chosen + x
    each = total(where((excess > 0) & listed & ~is_target, excess, 0))
    return total(each, dims=frozenset([-2])) / count().to(x.dtype)


_MARGINS = {
    p: Formula("multi_margin_loss", partial(_margins, p), f"multi_margin_loss {p}", ("margin",))
    for p in (1, 2)
}
_LABEL_MARGINS = Formula("multilabel_margin_loss", _label_margins)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else (rr.mean if reduction == MEAN else rr.sum)(losses)


def _multi_margin(
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    weight = x.new_ones(rows.shape[1]) if weight is None else weight
    weights = weight.reshape(-1, 1).gather(0, labels)  # which refuses a class that is out of range
    (losses,) = apply(_MARGINS[int(p)], (rows, labels, weights), -1, False, None, (margin,))
    return _reduced(losses if target.ndim else losses.squeeze(0).clone(), reduction)


def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    rows, labels = torch.atleast_2d(x, target)
    classes, listed = rows.shape[1], (labels < 0).cumsum(1) == 0
    if x.is_cpu and len(labels) and not _private.transforms_active():  # asking is free here
        check_bounds("multilabel_margin_loss", rr.aminmax(labels), -1, classes)
        longest = int(listed.any(0).count_nonzero())  # the zeros that end a sum change no bit
        labels, listed = labels[:, :longest], listed[:, :longest]
    is_target = listed.new_zeros(len(rows), classes + 1)
    is_target = is_target.scatter(1, labels.where(listed, classes), True)[:, :classes]
    chosen = rows.gather(1, labels.where(listed, 0))
    inputs = rows[:, None], is_target[:, None], chosen[..., None], listed[..., None]
    losses = apply(_LABEL_MARGINS, inputs, -1)[0].view(x.shape[:-1])
    return _reduced(losses.clone(), reduction), is_target.to(x.dtype).view(target.shape)


ROUTES = {
    "multi_margin_loss": Route(_multi_margin, above_autograd=True),
    "multilabel_margin_loss_forward": Route(_multilabel_margin, above_autograd=True),
    "_ctc_loss": Route(ctc.loss, check=Check.OWN),
    "_ctc_loss_backward": Route(ctc.gradient, check=Check.OWN),
    # torch's `ctc_loss` asks these, and then takes `_ctc_loss` on every device.
    **{
        f"_use_{library}_ctc_loss": Route(lambda *args: False, check=Check.NONE, counted=False)
        for library in ("cudnn", "miopen")
    },
}
