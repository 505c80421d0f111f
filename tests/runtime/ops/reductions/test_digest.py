"""`rr.digest`, against its definition in plain Python."""

import hashlib
import itertools
import math

import numpy as np
import pytest
import torch

import reduce_runtime as rr
from helpers import slow_except, values
from reduce_runtime._catalogue import DTYPES
from reduce_runtime._ops.reductions import digests

pytestmark = pytest.mark.usefixtures("on_the_reference")


def sums(words, first=0):
    low = high = 0
    for place, word in enumerate(words, first):
        x = (word + place * 0x9E3779B9 + (place >> 32) * 0x6A09E667) % 2**32
        x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
        x = (x ^ x >> 15) * 0x735A2D97 % 2**32
        x ^= x >> 15
        y = x * 0x7FEB352D % 2**32
        low, high = low + x, high + (y ^ y >> 16)
    return ((high << 32 | low % 2**32) + 2**63) % 2**64 - 2**63


def by_definition(x):
    real = torch.view_as_real(x) if x.is_complex() else x
    if real.itemsize < 4:
        real = real.float() if real.is_floating_point() else real.int()
    words = real.contiguous().view(-1).view(torch.int32).tolist()
    text = f"{str(x.dtype)[6:]}{list(x.shape)} {sums(words)}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_follows_its_definition(dtype):
    for shape in [(), (0, 3), (5, 7)]:
        x = values(shape, dtype)
        assert rr.digest(x) == by_definition(x)


@pytest.mark.parametrize(
    "dtype", slow_except([torch.float32, torch.bfloat16, torch.int64, torch.uint8], torch.float32)
)
def test_no_walk_or_layout_changes_it(dtype):
    for shape in [(3, 5), (301, 67), (1100, 2003)]:
        x = values(shape, dtype)
        padded = torch.zeros(shape[0], 2 * shape[1] + 1, dtype=dtype)[:, 1::2].copy_(x)
        expected = rr.digest(x)
        assert {rr.digest(y, backend="cpu") for y in (x, x.T.contiguous().T, padded)} == {expected}


def test_places_beyond_32_bits_count():
    for dtype, words in [(torch.int32, 1), (torch.int64, 2)]:
        x, start = torch.arange(1, 7, dtype=dtype), 2**32 // words - 3
        far = digests.definition(True, None).reduction
        shifted = rr.Reduction(
            identity=far.identity,
            lift=lambda x, index: far.lift(x, index.to(torch.int64) + start),  # noqa: B023
            combine=far.combine,
            finish=far.finish,
            dtype=far.dtype,
        )
        assert rr.reduce(shifted, x) == sums(x.view(torch.int32).tolist(), start * words)


def test_every_small_change_changes_it():
    x = torch.tensor([[0.0, 1.0, -1.0], [2.0, 0.5, 1e-45]])
    changed = [x, x.view(3, 2), x.view(6), x.view(torch.int32), x.double(), x.flip(0), -x]
    for place, bit in itertools.product(range(6), range(32)):
        changed.append(y := x.clone())
        y.view(-1).view(torch.int32)[place] ^= 1 << bit if bit < 31 else -(2**31)
    changed += [x.view(6)[list(order)] for order in itertools.permutations(range(6))][1::7]
    assert len(set(map(rr.digest, changed))) == len(changed)


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2],
    ids=str,
)
def test_all_nans_are_one(dtype):
    nan, infinity = torch.tensor([math.nan, math.inf]).to(dtype).split(1)
    other = torch.full([dtype.itemsize], -3, dtype=torch.int8)
    other[-1] = -1 if dtype.itemsize > 1 else -3
    assert other.view(dtype).float().isnan()
    assert rr.digest(nan) == rr.digest(other.view(dtype)) != rr.digest(infinity)


def test_it_reads_values_and_not_their_form():
    x = values((4, 5), torch.complex64)
    assert rr.digest(x.conj()) == rr.digest(x.conj_physical())
    assert rr.digest(x.conj().imag) == rr.digest(-x.imag)
    x = x.real.relu().requires_grad_()
    forms = x, x.to_sparse(), x.detach().numpy(), np.flip(x.detach().flip(0).numpy(), 0)
    assert len(set(map(rr.digest, forms))) == 1
    assert rr.digest(x[:1].expand(4, 5)) == rr.digest(x[:1].repeat(4, 1))


def test_what_has_no_values_is_refused():
    with pytest.raises(TypeError, match="not list"):
        rr.digest([1.0])
    with pytest.raises(NotImplementedError, match="meta"):
        rr.digest(torch.empty(3, device="meta"))
