"""The contract's conversions, against exact arithmetic."""

import math
from fractions import Fraction

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, values

#: Significant bits, the exponent of the smallest subnormal, and that of infinity.
FLOATS = {
    torch.float16: (11, -24, 16),
    torch.bfloat16: (8, -133, 128),
    torch.float32: (24, -149, 128),
    torch.float64: (53, -1074, 1024),
}
INTEGERS = [getattr(torch, f"{sign}int{width}") for sign in ("", "u") for width in (8, 16, 32, 64)]
REALS = [torch.bool, *INTEGERS, *FLOATS]

FIRST = rr.Reduction(identity=0, combine=lambda a, b: a, result_dtype=lambda dtype: dtype)


def rounded(number, dtype):
    if not number or not math.isfinite(number):
        return float(number)
    digits, least, overflow = FLOATS[dtype]
    size = abs(Fraction(number))
    exponent = size.numerator.bit_length() - size.denominator.bit_length() + 1
    step = Fraction(2) ** max(exponent - digits, least)
    size = round(size / step) * step
    return math.copysign(math.inf if size >= 2**overflow else size, number)


def converted(number, dtype):
    if dtype == torch.bool:
        return number != 0
    if dtype in FLOATS:
        if math.isnan(number):
            return math.nan
        return rounded(rounded(number, torch.float32) if dtype.itemsize == 2 else number, dtype)
    if isinstance(number, float):
        number = 0 if math.isnan(number) else int(max(-(2**63), min(number, 2**63 - 1)))
    low = torch.iinfo(dtype).min
    return (number - low) % 2 ** (8 * dtype.itemsize) + low


def awkward(dtype):
    """Limits, ties, and numbers just off a tie that rounding twice would move onto it."""
    whole = [2**k + d for k in (0, 7, 8, 15, 16, 31, 32, 63) for d in (-1, 0, 1)] + [65519, 65520]
    whole += [2**63 + 2 ** (63 - k) + d for k in (8, 11, 24, 53) for d in (-1, 0, 1)]
    whole += [2**30 + 2 ** (30 - k) + d for k in (8, 11, 24) for d in (-1, 0, 1)]
    if dtype in FLOATS:
        whole += [
            0.0,
            0.5,
            1.5,
            2.0**-25,
            3 * 2.0**-25,
            2.0**-150,
            3.4e38,
            1e300,
            math.inf,
            math.nan,
        ]
    numbers = [converted(sign * number, dtype) for number in whole for sign in (1, -1)]
    return torch.tensor(numbers + values((20,), dtype).tolist(), dtype=dtype)


@pytest.mark.parametrize("source", REALS, ids=str)
def test_every_pair_of_dtypes(source):
    x = awkward(source)
    for target in REALS:
        want = torch.tensor([converted(number, target) for number in x.tolist()], dtype=target)
        got = rr.reduce(FIRST, x[:, None], 1, dtype=target, backend="reference")
        assert_same_bits(got, want, target)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_rounding_boundary_on_load_and_on_store(dtype):
    top = torch.tensor(math.inf, dtype=dtype).view(torch.int16).item()
    grid = torch.arange(top + 1, dtype=torch.int16).view(dtype)
    below, above = grid[:-1], grid[1:]
    # The step to infinity is as long as the one before it.
    ties = (below.double() + above.double().clamp(max=2.0 ** FLOATS[dtype][2])).div(2).float()
    even = torch.where(torch.arange(top) % 2 == 0, below, above)
    x = [below.float(), ties.nextafter(below.float()), ties, ties.nextafter(above.float())]
    x, want = torch.cat(x), torch.cat([below, below, even, above])
    x, want = torch.cat([x, -x])[:, None], torch.cat([want, -want])

    loads = rr.Reduction(identity=0, combine=lambda a, b: a, result_dtype=torch.float32)
    stores = rr.Reduction(identity=0, combine=lambda a, b: a, result_dtype=dtype)
    assert_same_bits(rr.reduce(loads, x, 1, dtype=dtype, backend="reference"), want.float())
    assert_same_bits(rr.reduce(stores, x, 1, backend="reference"), want)


def test_complex_converts_by_parts():
    z = values((9, 1), torch.cdouble)
    with rr.use_backend("reference"):
        assert_same_bits(rr.reduce(FIRST, z, 1, dtype=torch.cfloat), z[:, 0].cfloat())
        assert_same_bits(rr.reduce(FIRST, z.real, 1, dtype=torch.cfloat), z[:, 0].real.cfloat())
        assert rr.sum(torch.tensor([1j]), dtype=torch.bool).item() is True
