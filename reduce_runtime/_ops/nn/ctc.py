"""Connectionist temporal classification. These expressions decide the bits.

A sample's *states* are its labels, with a blank before, between and after them. At each time a path
stays in its state, moves on by one, or skips a blank between two labels that differ.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.matmul import kernel_of
from reduce_runtime._ops.reductions.extremes import aminmax
from reduce_runtime._ops.sequences.groups import check_bounds
from reduce_runtime._ops.sequences.scatter import index_add
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.registry import chosen
from reduce_runtime.scalar import Scalar, exp, log1p, maximum, minimum, where
from reduce_runtime.scalar._scaling import is_finite

Lengths = Tensor | Sequence[int]


def _log_add(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    high, low = maximum(a, b), minimum(a, b)
    top, other = maximum(high, c), minimum(high, c)
    return where(is_finite(top), top + log1p(exp(low - top) + exp(other - top)), top)


def _step(stay: Scalar, move: Scalar, skip: Scalar, may_skip: Scalar, score: Scalar) -> Scalar:
    return _log_add(stay, move, where(may_skip, skip, -math.inf)) + score


def _share(before: Scalar, after: Scalar, score: Scalar, loss: Scalar, real: Scalar) -> Scalar:
    """The probability that a path is in this state at this time. Both halves hold its score."""
    return where(real & (score != -math.inf), exp((before + loss) + (after - score)), 0)


_STEP, _SHARE = Formula("ctc_loss.step", _step), Formula("ctc_loss.share", _share)
_LOSS = Formula("ctc_loss", lambda a, b: 0 - _log_add(a, b, a.like(-math.inf)))
_GRADIENT = Formula(
    "ctc_loss.gradient", lambda x, share, g, counts: where(counts, (exp(x) - share) * g, 0)
)


def _lengths(what: str, lengths: Lengths, batch: int, most: int) -> list[int]:
    values = lengths.flatten().tolist() if isinstance(lengths, Tensor) else list(lengths)
    if len(values) != batch or not all(type(n) is int and 0 <= n <= most for n in values):
        raise RuntimeError(f"ctc_loss(): {what} must be {batch} integers from 0 to {most}")
    return values


def _states(
    x: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths, blank: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Check a call. For each sample: its states' classes, its duration, and its last state."""
    if x.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError(f"ctc_loss(): log_probs is {x.dtype}, not float32 or float64")
    if x.ndim != 3 or not x.numel() or not 0 <= blank < x.shape[2]:
        raise RuntimeError(f"ctc_loss(): log_probs of {tuple(x.shape)} has no blank of {blank}")
    if targets.ndim not in (1, 2) or targets.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("ctc_loss(): targets must have one or two dims, and be int32 or int64")
    times = _lengths("input_lengths", input_lengths, x.shape[1], len(x))
    sizes = _lengths("target_lengths", target_lengths, x.shape[1], targets.shape[-1])
    if len(targets) != (wanted := sum(sizes) if targets.ndim == 1 else len(sizes)):
        raise RuntimeError(f"ctc_loss(): targets has length {len(targets)}, but must have {wanted}")
    durations, counts = torch.tensor([times, sizes], device=x.device).unsqueeze(-1)
    places, labels = torch.arange(max(sizes), device=x.device), targets.to(x.device, torch.int64)
    if labels.ndim == 1:
        labels = labels[(counts.cumsum(0) - counts + places).clamp(max=len(labels) - 1)]
    states = labels.new_full((len(sizes), 2 * len(places) + 1), blank)
    states[:, 1::2] = labels[:, : len(places)].where(places < counts, blank)
    check_bounds("ctc_loss", aminmax(states), 0, x.shape[2])
    return states, durations, 2 * counts


def _paths(scores: Tensor, states: Tensor) -> Tensor:
    """The log-probability of reaching each state, after each step. Two unused states lead a row."""
    paths = scores.new_full((len(scores) + 1, len(states), states.shape[1] + 2), -math.inf)
    paths[0, :, 2] = 0
    may_skip = states != pad(states, (2, 0))[:, :-2]
    sources = paths[..., 2:], paths[..., 1:-1], paths[..., :-2], may_skip.expand(scores.shape)
    steps = list(zip(*sources, scores, strict=False))
    kernel = kernel_of(Call(_STEP, (), True, backend=chosen.get()), steps[0], [paths[1, :, 2:]])
    for inputs, result in zip(steps, paths[1:, :, 2:], strict=True):
        kernel(inputs, (result,))
    return paths


def loss(
    x: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each sample's loss, and its `_paths` for the gradient."""
    states, durations, last = _states(x, targets, input_lengths, target_lengths, blank)
    paths = _paths(x.gather(2, states.expand(len(x), -1, -1)), states)
    samples = torch.arange(len(states), device=x.device)
    ends = [paths[durations[:, 0], samples, last[:, 0] + k] for k in (1, 2)]
    return apply(_LOSS, tuple(ends))[0], paths[1:, :, 2:].transpose(0, 1)


def gradient(grad: Tensor, x: Tensor, targets: Tensor, *rest: Any) -> Tensor:
    """As in torch it holds `exp(x)`, which cancels in the gradient of a `log_softmax`."""
    input_lengths, target_lengths, losses, before, blank, *zero_infinity = rest
    states, durations, last = _states(x, targets, input_lengths, target_lengths, blank)
    (length, batch, classes), losses = x.shape, losses.unsqueeze(1)
    # The paths from the end are those of each sample reversed, within its own lengths.
    times = durations - 1 - torch.arange(length, device=x.device).view(-1, 1, 1)
    places = last - torch.arange(states.shape[1], device=x.device)
    scores = x.gather(2, states.expand(length, -1, -1))
    when, which = (index.clamp(min=0).expand(scores.shape) for index in (times, places))
    after = _paths(scores.gather(0, when).gather(2, which), states.gather(1, which[0]))
    after = after[1:, :, 2:].gather(0, when).gather(2, which)
    (shares,) = apply(_SHARE, (before.transpose(0, 1), after, scores, losses, places >= 0))
    keys = states + classes * torch.arange(batch, device=x.device).unsqueeze(1)
    totals = x.new_zeros(length, batch * classes)
    index_add(totals, 1, keys.flatten(), shares.flatten(1), out=totals)
    counts = (times >= 0) & (losses != math.inf) if any(zero_infinity) else times >= 0
    return apply(_GRADIENT, (x, totals.view(x.shape), grad.reshape(batch, 1), counts))[0]
