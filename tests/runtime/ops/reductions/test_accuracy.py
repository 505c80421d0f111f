"""The reference meets the vectors and bounds of docs/numerics.md.

Truth is exact integer arithmetic, or mpmath at 120 bits.
"""

import math
from fractions import Fraction
from math import inf, nan

import mpmath
import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, bits, values

WIDE = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LENGTHS = [1, 2, 3, 5, 8, 31, 100, 1025]


@pytest.fixture(autouse=True)
def on_the_reference():
    with rr.use_backend("reference"), mpmath.workprec(120):
        yield


def unit(dtype):
    return torch.finfo(dtype).eps / 2


def levels(count):
    return (count - 1).bit_length()


def kinds(count, dtype):
    """One row for each kind of input that defeats some algorithm."""
    noise = torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(count))
    at = torch.arange(count, dtype=torch.float64)
    rows = [
        noise,
        1e4 + noise,
        noise + 1e6 * (at == 0),
        noise + 1e6 * (at == count - 1),
        noise + 1e4 * (at >= count / 3),
        0.1 + at / count,
        (-1) ** at * (1 + noise / 100),
        (3 * noise).exp(),
        noise / 10 - math.log(count),
    ]
    return torch.stack(rows).to(dtype)


def rows_of(x):
    return [list(map(mpmath.mpmathify, row)) for row in x.tolist()]


@pytest.mark.parametrize(
    ("row", "total"), [([1, 2**24, 1, 1, -(2**24), 1, 1], 4), ([1, 1, 1, 2**24, -(2**24), 1, 1], 4)]
)
def test_vectors_that_tell_the_tree_from_its_neighbours(row, total):
    assert rr.sum(torch.tensor(row, dtype=torch.float32)).item() == total


def test_the_order_is_the_tree_over_ascending_dims():
    def tree(xs):
        left = 1 << (len(xs) - 1).bit_length() >> 1
        return xs[0] if len(xs) == 1 else tree(xs[:left]) + tree(xs[left:])

    for count in range(1, 40):
        x = values((count, 3), seed=count).T
        assert_same_bits(rr.sum(x, (1, 0)), tree(x.flatten()))
        assert_same_bits(rr.mean(x), tree(x.flatten()) / torch.tensor(3.0 * count))


@WIDE
@pytest.mark.parametrize("count", LENGTHS)
def test_sums(dtype, count):
    x, y = kinds(count, dtype), values((count,), dtype)
    bound = (levels(count) + 2) * unit(dtype)
    for results, weights in [
        (rr.sum(x, 1), [1] * count),
        (rr.mean(x, 1), [mpmath.mpf(1) / count] * count),
        (rr.vecdot(x, y), y.tolist()),
    ]:
        for result, row in zip(results.tolist(), rows_of(x), strict=True):
            terms = [a * b for a, b in zip(row, weights, strict=True)]
            assert abs(result - mpmath.fsum(terms)) <= bound * mpmath.fsum(terms, absolute=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("ord", [1, 2, 3, 1.5, -2.5, 0.25])
def test_norms(dtype, ord):
    for count in LENGTHS[:-1]:
        x = kinds(count, dtype)
        x = x + 1j * x.flip(1) if dtype.is_complex else x
        for result, row in zip(rr.vector_norm(x, ord, 1).tolist(), rows_of(x), strict=True):
            truth = mpmath.fsum(abs(a) ** ord for a in row) ** (mpmath.mpf(1) / ord)
            allowed = levels(count) + 2
            if ord not in (1, 2):
                allowed = allowed / min(1, abs(ord)) + abs(mpmath.log(truth))
            assert abs(result / truth - 1) <= allowed * unit(dtype)


def exact_variance(row):
    scaled = [int(x * 2.0**100) for x in row]
    count = len(scaled)
    spread = count * sum(x * x for x in scaled) - sum(scaled) ** 2
    return Fraction(spread, count * (count - 1) << 200)


@WIDE
@pytest.mark.parametrize("count", [*LENGTHS[1:], 2**16 + 1])
def test_variance(dtype, count):
    x = kinds(count, dtype)
    variances, deviations = rr.var(x, 1), rr.std(x, 1)
    for variance, deviation, row in zip(variances, deviations, x.tolist(), strict=True):
        truth = exact_variance(row)
        assert abs(Fraction(variance.item()) / truth - 1) <= 32 * unit(dtype)
        assert abs(Fraction(deviation.item()) ** 2 / truth - 1) <= 64 * unit(dtype)
    assert_same_bits(rr.var_mean(x, 1), (variances, rr.mean(x, 1)))
    assert_same_bits(rr.std_mean(x, 1), (deviations, rr.mean(x, 1)))
    constant = torch.tensor([[0.1], [-1e20], [3e38]], dtype=dtype).expand(3, count)
    assert_same_bits(rr.var(constant, 1), torch.zeros(3, dtype=dtype))


@WIDE
@pytest.mark.parametrize("count", LENGTHS)
def test_logsumexp(dtype, count):
    x = kinds(count, dtype)
    x = torch.cat([x, x[6:7].sign() * torch.finfo(dtype).max, -x[1:2]])
    for result, row in zip(rr.logsumexp(x, 1).tolist(), rows_of(x), strict=True):
        top = max(row)
        truth = top + mpmath.log(mpmath.fsum(mpmath.exp(max(a - top, -999)) for a in row))
        assert abs(result - truth) <= (levels(count) + 8) * unit(dtype) * max(1, abs(truth))


@WIDE
@pytest.mark.parametrize("count", LENGTHS[:-1])
def test_complex_logsumexp(dtype, count):
    real = kinds(count, dtype)
    z = torch.complex(real, values(real.shape, dtype) * torch.logspace(-3, 30, len(real))[:, None])
    for result, row in zip(rr.logsumexp(z, 1).tolist(), rows_of(z), strict=True):
        terms = [mpmath.exp(a) for a in row]
        truth = mpmath.log(mpmath.fsum(terms))
        cancellation = mpmath.fsum(terms, absolute=True) / abs(mpmath.fsum(terms))
        allowed = (levels(count) + 8) * unit(dtype) * max(1, abs(truth)) * cancellation
        assert abs(result - truth) <= allowed


def test_complex_logsumexp_keeps_what_cancellation_uncovers():
    z = torch.tensor([1j, complex(0, 1 + math.pi), complex(-inf, nan)], dtype=torch.cdouble)
    assert rr.logsumexp(z).real < -35
    assert rr.logsumexp(z[2:]).item() == -inf
    assert rr.logsumexp(torch.tensor([complex(inf, 0), 1j])).item() == inf
    for spoiled in (complex(nan, 0), complex(0, inf)):
        assert torch.view_as_real(rr.logsumexp(torch.tensor([spoiled]))).isnan().all()


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("name", ["sum", "mean", "prod", "var", "std", "logsumexp", "vector_norm"])
def test_16_bit_inputs_are_rounded_once(name, dtype):
    x, function = (1 + values((50, 37)) / 50).to(dtype), getattr(rr, name)
    assert_same_bits(function(x, dim=1), function(x.float(), dim=1).to(dtype))


@pytest.mark.parametrize(
    ("dtype", "canonical"),
    list(zip(FLOATS, [0x7E00, 0x7FC0, 0x7FC00000, 0x7FF8000000000000], strict=True)),
    ids=str,
)
def test_every_nan_is_the_canonical_one(dtype, canonical):
    x = torch.ones(3, dtype=dtype)
    bits(x)[1] = -1
    results = [f(x) for f in (rr.sum, rr.prod, rr.amax, rr.var, rr.logsumexp, rr.vector_norm)]
    results += [rr.min(x, 0).values, rr.sum(x[1]), rr.mean(x[:0])]
    results.append(rr.sum(torch.tensor([inf, -inf], dtype=dtype)))
    assert {bits(result).item() for result in results} == {canonical}


def test_zeros_and_ties():
    plus, minus = torch.tensor(0.0), torch.tensor(-0.0)
    assert_same_bits((rr.sum(minus.expand(3)), rr.mean(minus), rr.nansum(minus)), (plus,) * 3)
    for x in (torch.stack([plus, minus]), torch.stack([minus, plus])):
        assert_same_bits((rr.amax(x), rr.max(x), rr.amin(x)), (plus, plus, minus))
        assert_same_bits((*rr.max(x, 0), *rr.min(x, 0)), (x[0], torch.tensor(0)) * 2)


def test_the_tree_decides_overflow_and_integers_wrap():
    large = torch.tensor([3e38, 3e38])
    assert rr.sum(large).item() == inf
    assert rr.sum(large, dtype=torch.float64).item() == 2 * large[0].item()
    assert rr.sum(torch.tensor([2**63 - 1, 1])).item() == -(2**63)
    assert rr.prod(torch.tensor([3] * 41)).item() % 2**64 == 3**41 % 2**64


def test_nansum_counts_a_nan_as_zero_in_its_place():
    x = values((99,)).index_fill(0, torch.arange(0, 99, 7), nan)
    assert_same_bits(rr.nansum(x), rr.sum(x.nan_to_num()))
    assert_same_bits(rr.nanmean(x), rr.nansum(x) / torch.tensor(84.0))
