"""Under the override, a power or logarithm that the dtype can hold is exact."""

import math
import random
from fractions import Fraction

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override
from reduce_runtime import scalar

pytestmark = needs_override
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16]
)


@pytest.fixture(scope="module", autouse=True)
def handle():
    with rr.use_backend("reference"), rr.override(ops="all", strict=True) as handle:
        yield handle


def digits(dtype):
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def exponents_of_two(dtype):
    info = torch.finfo(dtype)
    return range(round(math.log2(info.tiny)) + 1 - digits(dtype), math.frexp(info.max)[1])


def held(value, dtype):
    """The fraction as a float if the dtype holds it, or else NaN."""
    size, places = abs(value), exponents_of_two(dtype)
    lowest_bit = size.numerator & -size.numerator
    in_range = size <= torch.finfo(dtype).max and size.denominator <= 2**-places.start
    dyadic = size.denominator.bit_count() == 1
    fits = in_range and dyadic and size.numerator // lowest_bit < 2 ** digits(dtype)
    return float(value) if fits else math.nan


def bases(n, dtype):
    """Odd numbers up to the first whose nth powers do not fit, scaled to both ends of the range."""
    rng, places = random.Random(n), exponents_of_two(dtype)
    largest = int(2 ** (digits(dtype) / abs(n))) | 1
    odd = {1, 3, 5, 7, largest, largest + 2, abs(largest - 2)}
    odd |= {rng.randint(1, largest) | 1 for _ in range(12)}
    ends = [places.start, places.stop - digits(dtype), places.stop, 0]
    shifts = {end // n + step for end in ends for step in (-2, -1, 0, 1)}
    scaled = [rng.choice((1, -1)) * m * Fraction(2) ** k for m in sorted(odd) for k in shifts]
    return [x for x in scaled if not math.isnan(held(x, dtype))]


@every_dtype
def test_a_whole_power_is_exact_if_it_can_be_and_otherwise_the_scalar_function(dtype):
    for n in [*range(-4, 0), *range(1, 36), 64, 127, -149, -1074]:
        fractions = bases(n, dtype)
        x = torch.tensor([float(x) for x in fractions], dtype=dtype)
        exact = torch.tensor([held(x**n, dtype) for x in fractions], dtype=dtype)
        y = torch.full(x.shape, n, dtype=torch.float64 if dtype.itemsize == 8 else torch.float32)
        rounded = rr.map(lambda x, y: scalar.pow(abs(x), y), x, y, result_dtype=dtype)
        rounded = rounded.copysign(x) if n % 2 else rounded
        expected = exact.where(~exact.isnan(), rounded)
        assert_same_bits(x ** torch.tensor(n), expected, n)
        if -2 <= n <= 4:  # these are multiplied out
            assert_same_bits((x**n)[~exact.isnan()], exact[~exact.isnan()], n)
        else:
            assert_same_bits(x**n, expected, n)


@every_dtype
def test_a_power_that_16_bits_cannot_hold_or_with_a_fraction_is_not_corrected(dtype):
    x, y = torch.arange(1, 200).to(dtype)[:, None], torch.arange(1, 64).to(dtype) / 2
    y = y[::2] if dtype.itemsize > 2 else y
    assert_same_bits(x**y, rr.map(scalar.pow, x, y))


def test_every_spelling_is_exact():
    three, five = torch.tensor([3.0]), torch.tensor([5.0])
    spellings = [
        *(three**5, three**5.0, three**five, three ** five.long(), 3**five, 3.0 ** five.long()),
        *(three.long() ** 5.0, three.clone().pow_(5), torch.pow(three, 5, out=torch.empty(1))),
        *(three.float_power(5), *torch._foreach_pow([three], 5), *torch._foreach_pow(3.0, [five])),
    ]
    assert [y.item() for y in spellings] == [243] * len(spellings)
    assert (10 ** torch.arange(8.0)).long().tolist() == [10**k for k in range(8)]
    assert torch.autograd.grad(three.requires_grad_() ** 6, three)[0] == 6 * 243


@every_dtype
def test_every_power_of_two(dtype):
    places = exponents_of_two(dtype)
    k = torch.tensor(places, dtype=dtype)
    powers = torch.tensor([math.ldexp(1, n) for n in places], dtype=dtype)
    assert_same_bits((k.exp2(), 2**k, 0.5**-k, powers.log2()), (powers, powers, powers, k))


@every_dtype
def test_log10_is_exact_for_the_powers_of_ten_that_are_held_and_for_no_neighbour(dtype):
    x = torch.tensor([10.0**k for k in range(-30, 80)], dtype=torch.float64).to(dtype)
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2), -x])
    expected = rr.map(lambda x: scalar.log(x) * math.log10(math.e), x)
    for k in range(30):
        expected[x.double() == held(Fraction(10**k), dtype)] = k
    assert_same_bits(x.log10(), expected)
