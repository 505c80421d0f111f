"""The project's elementary functions, against mpmath."""

import math

import mpmath
import numpy as np
import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits
from reduce_runtime import scalar
from reduce_runtime.scalar._trig import angle, cos_sin

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])
inf, nan = math.inf, math.nan


def evaluate(function, *arrays, backend="reference"):
    elementwise = rr.Reduction(identity=0, lift=function, combine=lambda a, b: a)
    columns = [torch.from_numpy(array)[:, None] for array in arrays]
    return rr.reduce(elementwise, columns, 1, backend=backend).numpy()


def any_positive(dtype, count, seed=0):
    """Uniform over the bit patterns, subnormals included."""
    integer = f"i{np.dtype(dtype).itemsize}"
    top = np.array(inf, dtype).view(integer)
    return np.random.default_rng(seed).integers(1, top, count, dtype=integer).view(dtype)


def between(dtype, low, high, count, seed=0):
    return np.random.default_rng(seed).uniform(low, high, count).astype(dtype)


def with_neighbours(x):
    return np.concatenate([x, np.nextafter(x, x.dtype.type(inf)), np.nextafter(x, x.dtype.type(0))])


def worst_error(function, truth, *arrays, floor=0.0):
    """In ulp of the true value, or of `floor` where that is smaller."""
    results, info, worst = evaluate(function, *arrays), np.finfo(arrays[0].dtype), 0
    with mpmath.workprec(90):
        for result, *arguments in zip(*(a.tolist() for a in (results, *arrays)), strict=True):
            true = truth(*arguments)
            if abs(true) > float(info.max):
                assert result >= float(info.max), arguments
                continue
            _, exponent = math.frexp(max(abs(float(true)), float(info.tiny), floor))
            assert not math.isnan(result), arguments
            worst = max(worst, mpmath.ldexp(abs(result - true), info.nmant + 1 - exponent))
    return worst


def test_exp(dtype):
    top = math.log(np.finfo(dtype).max)
    seams = (np.arange(-1.17 * top, top, math.log(2)) // math.log(2) + 0.5) * math.log(2)
    x = [between(dtype, -1.2 * top, 1.01 * top, 20_000), between(dtype, -1, 1, 10_000)]
    x += [with_neighbours(seams.astype(dtype)), 0.5 ** np.arange(60, dtype=dtype)]
    assert worst_error(scalar.exp, mpmath.exp, np.concatenate(x)) <= 2


def test_log(dtype):
    info = np.finfo(dtype)
    seams = np.ldexp([[1], [math.sqrt(2)]], np.arange(info.minexp, info.maxexp, 3)).astype(dtype)
    x = [any_positive(dtype, 15_000), between(dtype, 0.5, 2, 15_000)]
    x += [with_neighbours(seams.ravel()), 1 + info.eps * np.arange(-200, 200, dtype=dtype) / 2]
    assert worst_error(scalar.log, mpmath.log, np.concatenate(x)) <= 2


def test_hypot(dtype):
    x = any_positive(dtype, 4000)
    y = np.concatenate([x[:3000] * between(dtype, -1, 1, 3000), any_positive(dtype, 1000, 1)])
    assert worst_error(scalar.hypot, mpmath.hypot, x, y) <= 2


@pytest.mark.parametrize("power", [1 / 3, -1, 3, -2.7, 10.1])
def test_pow(dtype, power):
    x = np.concatenate([any_positive(dtype, 1000), between(dtype, 0.25, 4, 1000)])
    assert worst_error(scalar.pow, mpmath.power, x, np.full_like(x, power)) <= 2 + abs(power)


def test_trigonometry_of_every_magnitude(dtype):
    eighths = with_neighbours((np.arange(-40, 40) * math.pi / 4).astype(dtype))
    x = np.concatenate([any_positive(dtype, 3000), between(dtype, -9, 9, 1000), eighths])
    assert worst_error(lambda x: cos_sin(x)[0], mpmath.cos, x, floor=1) <= 1
    assert worst_error(lambda x: cos_sin(x)[1], mpmath.sin, x, floor=1) <= 1
    x, y = between(dtype, -1, 1, 3000), between(dtype, -1, 1, 3000, seed=1)
    assert worst_error(angle, lambda x, y: mpmath.atan2(y, x), x, y, floor=1) <= 2


@pytest.mark.parametrize(
    ("function", "table"),
    [
        (scalar.exp, [(-inf, 0), (inf, inf), (nan, nan), (-0.0, 1), (1e30, inf), (-1e30, 0)]),
        (scalar.log, [(0, -inf), (-0.0, -inf), (-1, nan), (1, 0), (inf, inf), (-inf, nan)]),
        (scalar.hypot, [(inf, nan, inf), (nan, -inf, inf), (nan, 1, nan), (-0.0, 0, 0), (3, 4, 5)]),
        (scalar.pow, [(0, 3, 0), (0, -1, inf), (inf, -1, 0), (inf, 2, inf), (-1, 2, nan)]),
        (scalar.pow, [(nan, 0, 1), (1, nan, 1), (2, nan, nan), (0.5, inf, 0), (2, 1e30, inf)]),
        (scalar.pow, [(2, 100, 2.0**100), (4, -0.5, 0.5), (nan, 2, nan)]),
    ],
)
def test_special_values(dtype, function, table):
    *arguments, expected = np.array(table, dtype).T.copy()
    assert_same_bits(torch.from_numpy(evaluate(function, *arguments)), torch.from_numpy(expected))


def test_the_cpu_backend_computes_the_same_bits(dtype):
    def mixture(x, y):
        return scalar.pow(x, y) + scalar.hypot(scalar.log(x), scalar.exp(y))

    x, y = any_positive(dtype, 5000), between(dtype, -3, 3, 5000)
    results = [torch.from_numpy(evaluate(mixture, x, y, backend=b)) for b in ("cpu", "reference")]
    assert_same_bits(*results)
