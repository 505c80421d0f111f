"""What large calls cost on an Atlas A2, as the model counts it. None of this is time."""

import math

import pytest
import torch

from ascend_helpers import ATLAS_A2, Counting, check
from definitions import SUM
from helpers import values
from patterns import AFFINE, MATMUL, operands
from reduce_runtime.plugin import program_for


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((2048, 2048), 1),
        ((4000, 1000), 1),
        ((65536, 64), 1),
        ((4_000_000,), 0),
        ((2048, 2048), 0),
        ((4000, 1000), 0),
        ((65536, 64), 0),
    ],
)
def test_large_contiguous_sums(shape, dim, dtype):
    x = values((10007,), dtype).repeat(420)[: math.prod(shape)].view(shape)
    model = Counting(ATLAS_A2)
    check(model, program_for(SUM, dtype), [x], [dim])
    first, *merge = model.launches
    assert first.bytes_in == x.nbytes
    assert sum(launch.bytes_in for launch in merge) <= x.nbytes / 100
    assert first.busy_cores == ATLAS_A2.cores
    assert sum(launch.calls for launch in model.launches) < x.numel() / 100
    assert first.overlapped_repeats > 0.8 * first.repeats


@pytest.mark.parametrize("shape", [(512, 768), (8192, 64), (40_000, 3)])
def test_a_map_copies_each_byte_in_once(shape):
    model = Counting(ATLAS_A2)
    x, y, _ = operands(AFFINE, shape, shape, shape)
    check(model, MATMUL, [x, y], [])
    # Of broadcast inputs, a tile copies only what it needs.
    check(model, AFFINE, operands(AFFINE, shape, shape[-1:], (1,)), [])
    dense, broadcast = model.launches
    assert (dense.bytes_in, dense.bytes_out) == (2 * x.nbytes, x.nbytes)
    assert broadcast.bytes_in <= (2.01 if shape[-1] > 256 else 1.1) * x.nbytes
    assert max(dense.calls, broadcast.calls) < x.numel() / 30


@pytest.mark.parametrize("transposed", [False, True])
def test_a_contraction_copies_each_operand_in_once_for_16_outputs(transposed):
    model = Counting(ATLAS_A2)
    a, b = operands(MATMUL, (128, 1, 256), (128, 256))
    check(model, MATMUL, [a, b[:1].mT.contiguous().mT.expand_as(b) if transposed else b], [2])
    first, *_ = model.launches
    assert first.bytes_in == 2 * 4 * a.numel() // 16
    assert first.busy_cores == ATLAS_A2.cores
    assert first.calls < a.numel() / 100
