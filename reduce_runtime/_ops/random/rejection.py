"""Gamma, Dirichlet, Poisson and binomial values, which take attempts until one is accepted.

The tests for acceptance are written in small differences, so that float32 serves any parameter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from reduce_runtime._ops.maps import map
from reduce_runtime._ops.random.distributions import floor
from reduce_runtime._ops.random.streams import Counters, Stream, counters, draw
from reduce_runtime._ops.random.threefry import Variates, key_step
from reduce_runtime._ops.reductions.extremes import amax
from reduce_runtime._ops.reductions.sums import sum
from reduce_runtime._reduction import accumulator
from reduce_runtime.scalar import Scalar, exp, log, maximum, minimum, sqrt, where
from reduce_runtime.scalar import _coefficients as fits
from reduce_runtime.scalar._math import horner

#: The most blocks that an attempt takes.
_BLOCKS = 4
#: A count with a smaller mean is found by inversion, among this many values. Larger ones have
#: less probability than the least uniform value.
_SMALL_MEAN, _VALUES = 10, 50
#: Stirling's series for log Gamma(m) in powers of 1 / m^2, and what it should give at 1, 2 and 3.
_STIRLING = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_STIRLING_AT = (0.08106146679532726, 0.04134069595540929, 0.02767792568499834)

_Attempt = Callable[..., tuple[Scalar, Scalar]]


def _until_accepted(attempt: _Attempt, stream: Stream, inputs: Sequence[Tensor]) -> Tensor:
    """`attempt` gives a value and whether it is rejected. Those elements try the next keys."""
    shape, dtype = inputs[0].shape, accumulator(inputs[0].dtype)
    keys, *places = counters(stream, shape, inputs[0].device)
    operands = [keys + key_step(_BLOCKS), *places, *inputs]
    values, rejected = draw(attempt, Counters(*operands[:3]), inputs, (dtype, torch.bool))
    at = torch.atleast_1d(rejected).nonzero(as_tuple=True)
    if len(at[0]):
        again = [x.expand(shape or (1,))[at] for x in operands]
        torch.atleast_1d(values)[at] = _until_accepted(attempt, Counters(*again[:3]), again[3:])
    return values


def _log1p_gap(t: Scalar) -> Scalar:
    """log(1 + t) - t, to a small relative error."""
    s = t / (2 + t)
    near = s * ((s * s) * horner(fits.LOG[t.type], s * s) - t)
    return where(abs(t) < 0.25, near, log(1 + t) - t)


def _gamma_attempt(random: Variates, shape: Scalar) -> tuple[Scalar, Scalar]:
    """By Marsaglia and Tsang. A shape below 1 is raised by 1, for `_log_shrink` to undo."""
    d = where(shape < 0, math.nan, where(shape < 1, shape + 1, shape) - 1 / 3)
    x = random.normal()
    t = x / (3 * sqrt(d))
    cube = (1 + t) * (1 + t) * (1 + t)
    value = where(abs(t) < 0.25, d + d * (t * (3 + t * (3 + t))), d * cube)
    log_odds = 0.5 * x * x + d * (3 * _log1p_gap(t) - t * t * (3 + t))
    rejected = (t <= -1) | (log_odds < -random.exponential())
    return where(d < math.inf, value, d), rejected


def _log_shrink(random: Variates, shape: Scalar) -> Scalar:
    lowest = torch.finfo(shape.dtype).min
    return where(shape < 1, maximum(-random.exponential() / abs(shape), lowest), 0)


def _shrunk(stream: Stream, shapes: Tensor, relative: bool) -> Tensor:
    """Gamma values. With `relative` each row has a factor of its own, so that not all vanish."""
    (logs,) = draw(_log_shrink, stream, (shapes,), accumulator(shapes.dtype))
    logs = logs - amax(logs, -1, keepdim=True) if relative else logs
    return map(lambda x, y: x * exp(y), _until_accepted(_gamma_attempt, stream, [shapes]), logs)


def gamma(stream: Stream, shapes: Tensor) -> Tensor:
    values = _shrunk(stream, shapes, relative=False).to(shapes.dtype)
    return values.masked_fill_(values < (tiny := torch.finfo(shapes.dtype).tiny), tiny)


def dirichlet(stream: Stream, shapes: Tensor) -> Tensor:
    values, limits = _shrunk(stream, shapes, shapes.numel() > 0), torch.finfo(shapes.dtype)
    return map(
        lambda x, total: minimum(maximum(x / total, limits.tiny), 1 - limits.eps / 2),
        values,
        sum(values, -1, keepdim=True),
        result_dtype=shapes.dtype,
    )


def _by_inversion(random: Variates, ratio: Callable[[int], Scalar]) -> Scalar:
    """A count whose probability at k + 1 is `ratio(k)` times that at k. The tail is added first."""
    terms = [ratio(0)]
    for k in range(1, _VALUES):
        terms.append(terms[-1] * ratio(k))
    tails = [terms.pop()]
    for term in reversed(terms):
        tails.append(tails[-1] + term)
    level = random.uniform() * (tails[-1] + 1)
    return functools.reduce(lambda k, tail: where(level < tail, k + 1, k), tails, level.like(0))


def _log_poisson(count: Scalar, above_mean: Scalar) -> Scalar:
    """The log probability of a count that lies so far above its mean, up to a term in the mean."""
    m = count + 1
    correction = horner(_STIRLING, 1 / (m * m)) / m
    for at, value in enumerate(_STIRLING_AT, 1):
        correction = where(m == at, value, correction)
    return m * _log1p_gap(-(above_mean + 1) / m) + 0.5 * log(m) - correction


def _proposal(
    random: Variates, mean: Scalar, a: Scalar, b: Scalar, shift: float
) -> tuple[Scalar, Scalar, Scalar]:
    """Hörmann's transformed rejection: a count, its excess over the mean, and the log of a uniform
    value over the transformation's slope."""
    distance, upper = random.tail()
    distance, whole = maximum(distance, 2.0**-40), floor(mean)
    spread = (2 * a / distance + b) * (0.5 - distance)
    step = floor(where(upper, spread, -spread) + ((mean - whole) + shift))
    height = -random.exponential() - log(a / (distance * distance) + b)
    return whole + step, step - (mean - whole), height


def _poisson_attempt(random: Variates, mean: Scalar) -> tuple[Scalar, Scalar]:
    b = 0.931 + 2.53 * sqrt(mean)
    count, excess, height = _proposal(random, mean, -0.059 + 0.02483 * b, b, 0.43)
    scale = (1.1239 + 1.1328 / (b - 3.4)) * math.sqrt(math.tau)
    rejected = (count < 0) | (height + (log(scale) + log(mean)) > _log_poisson(count, excess))
    small, few = mean < _SMALL_MEAN, _by_inversion(random, lambda k: mean * (1 / (k + 1)))
    return where(small, few, where(mean < math.inf, count, mean)), rejected & ~small


def poisson(stream: Stream, means: Tensor) -> Tensor:
    return _until_accepted(_poisson_attempt, stream, [means]).to(means.dtype)


def _binomial_attempt(random: Variates, trials: Scalar, chance: Scalar) -> tuple[Scalar, Scalar]:
    """It counts the rarer outcome. The probability of both counts is that of two Poisson values."""
    n, p = maximum(floor(trials), 0), maximum(minimum(chance, 1 - chance), 0)
    mean = where(p == 0, 0, n * p)
    deviation = sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * deviation
    count, excess, height = _proposal(random, mean, -0.0873 + 0.0248 * b + 0.01 * p, b, 0.5)

    def log_probability(count: Scalar, excess: Scalar) -> Scalar:
        return _log_poisson(count, excess) + _log_poisson(n - count, -excess)

    part = mean - floor(mean)
    to_mode = floor(part + p)
    peak = log_probability(floor(mean) + to_mode, to_mode - part)
    height = height + log((2.83 + 5.1 / b) * deviation)
    rejected = (count < 0) | (count > n) | (height > log_probability(count, excess) - peak)
    odds, small = p / (1 - p), mean < _SMALL_MEAN
    few = _by_inversion(
        random, lambda k: where(p == 0, 0, maximum(n - k, 0) * odds) * (1 / (k + 1))
    )
    rare = where(small, few, where(mean < math.inf, count, mean))
    return where(chance > 0.5, n - rare, rare), rejected & ~small


def binomial(stream: Stream, trials: Tensor, chances: Tensor) -> Tensor:
    operands = torch.broadcast_tensors(trials, chances)
    return _until_accepted(_binomial_attempt, stream, operands).to(trials.dtype)
