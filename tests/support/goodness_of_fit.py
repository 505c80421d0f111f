"""Statistical checks. Each gives the p-value of its hypothesis, computed by torch in float64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from helpers import by_stock_torch

#: A seeded test passes above this.
LEVEL = 1e-4


class Law(NamedTuple):
    cdf: Callable
    #: The mean and the variance, if a sample can show them.
    moments: tuple[float, float] | None = None
    discrete: bool = False


def _two_sided(z):
    return math.erfc(abs(z) / math.sqrt(2))


@by_stock_torch
def chi_square(cells, chances):
    """`cells` holds the index of each draw's outcome."""
    expected = torch.as_tensor(chances, dtype=torch.float64) * cells.numel()
    counts, possible = cells.flatten().bincount(minlength=len(expected)), expected > 0
    if counts[~possible].any():
        return 0.0
    assert expected[possible].min() >= 5, "the sample is too small for this test"
    statistic = ((counts - expected) ** 2 / expected)[possible].sum()
    return float(torch.special.gammaincc((possible.sum().double() - 1) / 2, statistic / 2))


@by_stock_torch
def ranks(x, law, least=None, most=None):
    """Uniform values, if `x` has this law, rounded to its dtype and clamped to these ends.

    Each lies at a random place within the probability of all that would give its element.
    """
    wide = x.double()
    if law.discrete:
        assert torch.equal(wide, wide.floor())
        counts, which = wide.unique(return_inverse=True)
        low, high = law.cdf(counts - 1)[which], law.cdf(counts)[which]
    else:
        ends = (torch.full_like(x, end) for end in (-math.inf, math.inf))
        low, high = (law.cdf(wide / 2 + x.nextafter(end).double() / 2) for end in ends)
    low = low if least is None else low.masked_fill(wide == least, 0)
    high = high if most is None else high.masked_fill(wide == most, 1)
    place = torch.rand(x.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return low + place * (high - low)


@by_stock_torch
def uniformity(u):
    """In 32 cells, of which the outer ones are halved until they expect under 20 values."""
    assert ((u >= 0) & (u <= 1)).all()
    tails = [2.0**-k for k in range(6, int(math.log2(u.numel() / 10)) + 1)]
    edges = sorted([*tails, *(k / 32 for k in range(33)), *(1 - tail for tail in tails)])
    edges = torch.tensor(edges, dtype=torch.float64)
    return chi_square(torch.bucketize(u.contiguous(), edges[1:-1]), edges.diff())


@by_stock_torch
def moments(x, mean, variance):
    """The lesser p-value of the sample's mean and of its variance."""
    scores, root = (x.double() - mean) / math.sqrt(variance), math.sqrt(x.numel())
    squares = scores * scores
    of_squares = (squares.mean() - 1) * root / squares.std()
    return min(_two_sided(scores.mean() * root), _two_sided(of_squares))


def fit(x, law, **ends):
    of_moments = moments(x, *law.moments) if law.moments else 1
    return min(uniformity(ranks(x, law, **ends)), of_moments)


@by_stock_torch
def independence(u, v):
    """Of two uniform samples: by their correlation, and in a grid of 16 by 16 cells."""
    u, v = u.double().flatten(), v.double().flatten()
    correlation = ((u - 0.5) * (v - 0.5)).mean() * 12
    grid = chi_square((u * 16).long() * 16 + (v * 16).long(), [1 / 256] * 256)
    return min(grid, _two_sided(correlation * math.sqrt(len(u))))


def uniform(low, high):
    width = high - low
    return Law(lambda x: ((x - low) / width).clamp(0, 1), (low + width / 2, width**2 / 12))


def normal(mean, std):
    return Law(lambda x: torch.special.ndtr((x - mean) / std), (mean, std**2))


def log_normal(mean, std):
    first = math.exp(mean + std**2 / 2)
    known = (first, first**2 * math.expm1(std**2)) if std < 1 else None
    return Law(lambda x: normal(mean, std).cdf(x.clamp(min=0).log()), known)


def cauchy(median, scale):
    return Law(lambda x: ((x - median) / scale).atan() / math.pi + 0.5)


def exponential(rate):
    return Law(lambda x: -(-rate * x.clamp(min=0)).expm1(), (1 / rate, rate**-2))


def geometric(p):
    return Law(lambda k: -(k * math.log1p(-p)).expm1(), (1 / p, (1 - p) / p**2), True)


def gamma(shape):
    def cdf(x):
        return torch.special.gammainc(x.new_tensor(shape), x.clamp(min=0))

    return Law(cdf, (shape, shape) if shape > 0.01 else None)


def beta(a, b):
    """One of the two is 1."""
    known = a / (a + b), a * b / (a + b) ** 2 / (a + b + 1)
    cdf = (lambda x: x**a) if b == 1 else (lambda x: -(b * (-x).log1p()).expm1())
    return Law(cdf, known if a > 0.01 else None)


def poisson(mean):
    def cdf(k):
        return torch.special.gammaincc(k + 1, k.new_tensor(mean)).masked_fill(k < 0, 0)

    return Law(cdf, (mean, mean), True)


def binomial(n, p):
    mean, variance = n * p, n * p * (1 - p)
    reach = 10 * math.sqrt(variance) + 20
    first, last = max(int(mean - reach), 0), min(int(mean + reach), int(n))

    def cdf(count):
        k = torch.arange(first, last, dtype=torch.float64)
        logs = torch.cat([k.new_zeros(1), ((n - k) / (k + 1) * p / (1 - p)).log().cumsum(0)])
        sums = torch.cat([k.new_zeros(1), logs.softmax(0).cumsum(0).clamp(max=1)])
        return sums[(count - first + 1).long().clamp(0, len(sums) - 1)]

    return Law(cdf, (mean, variance), True)
