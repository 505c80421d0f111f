"""The distributions that take one map. Each function is for `draw`."""

from __future__ import annotations

from reduce_runtime._ops.random.threefry import Variates
from reduce_runtime.scalar import Scalar, exp, log1p, where
from reduce_runtime.scalar._math import FORMATS


def floor(x: Scalar) -> Scalar:
    edge = 2.0 ** FORMATS[x.type].fraction_bits  # from here on, every float is whole
    shift = where(x < 0, -edge, x.like(edge))
    nearest = where(abs(x) < edge, (x + shift) - shift, x)
    return where(nearest > x, nearest - 1, nearest)


def integer(random: Variates, _: Scalar) -> Scalar:
    return random.integer()


def uniform(random: Variates, _: Scalar, low: Scalar, width: Scalar, last: Scalar) -> Scalar:
    """`last` is the result dtype's last value in the range, which rounding must not leave."""
    value = random.uniform() * width + low
    return where(value > last, last, value)


def normal(random: Variates, _: Scalar, mean: Scalar, std: Scalar) -> Scalar:
    return random.normal() * std + mean


def log_normal(random: Variates, _: Scalar, mean: Scalar, std: Scalar) -> Scalar:
    return exp(random.normal() * std + mean)


def cauchy(random: Variates, _: Scalar, median: Scalar, scale: Scalar) -> Scalar:
    return random.cauchy() * scale + median


def exponential(random: Variates, _: Scalar, rate: Scalar, least: Scalar) -> Scalar:
    """`least` keeps it from rounding to 0, since programs divide by it and take its logarithm."""
    value = random.exponential() / rate
    return where(value < least, least, value)


def geometric(random: Variates, _: Scalar, p: Scalar, most: Scalar) -> Scalar:
    trials = floor(random.exponential() / -log1p(-p)) + 1
    return where(trials > most, most, trials)


def bernoulli(random: Variates, _: Scalar, p: Scalar) -> Scalar:
    return random.uniform() < p


def dropout(random: Variates, x: Scalar, keeping: Scalar, scale: Scalar) -> list[Scalar]:
    kept = bernoulli(random, x, keeping)
    return [x * where(kept, scale, 0), kept]


def rrelu(random: Variates, x: Scalar, low: Scalar, width: Scalar) -> list[Scalar]:
    slope = where(x <= 0, random.uniform() * width + low, 1)
    return [x * slope, slope]
