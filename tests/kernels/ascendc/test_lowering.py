"""The arithmetic that the chip lacks, built from what it has, against the reference's own."""

import pytest
import torch

import reduce_runtime as rr
from ascend_helpers import ATLAS_A2, check
from definitions import VAR
from helpers import values
from reduce_backends.ascend.sim import ModelBackend
from reduce_kernels.ascendc.lowering import lower
from reduce_runtime.plugin import Launch, program_for
from reduce_runtime.scalar import maximum, minimum, sqrt, where

EDGES = [0, 1, 2, 3, 5, 0x7FFFFF, 0x800000, 0x800001, 0x33800000, 0x3F000000, 0x3F7FFFFF]
EDGES += [0x3F800000, 0x3F800001, 0x3FFFFFFF, 0x40000000, 0x40400000, 0x407FFFFF, 0x40800000]
EDGES += [0x4B800000, 0x4F000000, 0x4F800000, 0x5EFFFFFF, 0x7F7FFFFF, 0x7F800000, 0x7FC00001]


def elementwise(function, fields, dtype, **options):
    reduction = rr.Reduction(
        identity=(0,) * fields, lift=function, combine=lambda a, b: a, dtype=dtype, **options
    )
    return program_for(reduction, dtype, dtype)


def float_pairs(count):
    """Every pair of edges, any bits at all, small numbers, close numbers, and powers of two."""
    edges = torch.tensor(EDGES + [bits - 2**31 for bits in EDGES], dtype=torch.int32)
    a, b = values((2, count), torch.int32)
    pairs = [
        torch.cartesian_prod(edges, edges).T,
        torch.stack([a, b]),
        torch.stack([a & 0x01FFFFFF, b & 0x01FFFFFF | 0x40000000]),
        torch.stack([a & 0x00FFFFFF, b & 0x0F800000 | 0x40000000]),
        torch.stack([a, a ^ b & -0x7FFFFFF1]),
        torch.stack([a, a + (b >> 3)]),
    ]
    return torch.cat(pairs, 1).view(torch.float32)


@pytest.mark.parametrize("drift", ["down", "none", "up"])
def test_divide_and_square_root_are_correctly_rounded(drift):
    program = elementwise(lambda a, b: (a / b, sqrt(a)), 2, torch.float32)
    # Roots of products of neighbours lie closest to the middle of two floats.
    root = torch.arange(2**23, 2**24, 401).double()
    hard = torch.cat([root * (root + 1), root * root]).float()
    pairs = torch.cat([float_pairs(20_000), torch.stack([hard, hard.flip(0)])], 1)
    check(ModelBackend(ATLAS_A2, drift), program, list(pairs[..., None]), [1])


def test_64_bit_integers():
    def everything(a, b):
        shifts = [(a << n) ^ (b >> n) for n in (0, 1, 31, 32, 33, 63)]
        flags = where(a < b, 1, 0) + where(a <= b, 2, 0) + where(a == b, 4, 0)
        arithmetic = a + b, a - b, a * b, a & ~b, a | b, minimum(a, b), maximum(a, b)
        return *shifts, flags, *arithmetic, a.to(torch.float32), a.to(torch.int32)

    edges = [(1 << n) + d for n in (0, 24, 25, 31, 32, 46, 47, 48, 62) for d in (-1, 0, 1)]
    # Ties of the conversion to float, and their neighbours.
    edges += [(odd << n) + d for odd in (2**24 + 1, 2**24 + 3) for n in (8, 23, 38) for d in (0, 1)]
    edges = torch.tensor([*edges, *(-x for x in edges), 2**63 - 1, -(2**63)])
    spread = values((2, 6400), torch.int64) >> torch.arange(6400) % 64
    pairs = torch.cat([torch.cartesian_prod(edges, edges).T, spread], 1)
    check(
        ModelBackend(ATLAS_A2),
        elementwise(everything, 16, torch.int64),
        list(pairs[..., None]),
        [1],
    )


def test_floats_and_bools():
    def everything(a, b):
        p, q, r = a < b, a.bitcast() < b.bitcast(), (b.bitcast() & 1) == 0
        return a.to(torch.int64), -a, minimum(a, b), maximum(a, b), a != b, p ^ q, where(r, p, q)

    program = elementwise(everything, 7, torch.float32)
    check(ModelBackend(ATLAS_A2), program, list(float_pairs(2000)[..., None]), [1])


def test_the_scalar_unit_rounds_as_ieee_754_does():
    reduction = rr.Reduction(
        identity=0,
        combine=lambda a, b: a,
        finish=lambda x, count, p, q: (p + q, p - q, p * q, p / q, (3 - count * 5).to(p.dtype)),
        params=("p", "q"),
    )
    program = program_for(reduction, torch.float32)
    assert sum("uniform::" in line for line in lower(program).finish.lines) == 5
    pairs = float_pairs(300)
    counts = values((pairs.shape[1],), torch.int64) >> torch.arange(pairs.shape[1]) % 64
    x, got = torch.ones(1), torch.empty(len(counts), 5)
    backend = ModelBackend()
    for params, count, row in zip(
        pairs.view(torch.uint32).T.tolist(), counts.tolist(), got, strict=True
    ):
        launch = Launch.over(program, [x], list(row), [0], count=count, params=tuple(params))
        backend.prepare(launch)([x], list(row))
    p, q = pairs
    expected = torch.stack([p + q, p - q, p * q, p / q, (3 - counts * 5).float()], 1)
    expected[expected.isnan()] = torch.nan
    assert torch.equal(got.view(torch.int32), expected.view(torch.int32))


def test_the_weights_of_var_stay_off_the_vector_unit():
    for definition, most in ((VAR.plain, 13), (VAR, 48)):
        lines = lower(program_for(definition, torch.float32)).combine.lines
        assert sum(line.startswith("v.") for line in lines) <= most
        assert not any(line.lower().startswith("v.div") for line in lines)
