"""What large sums cost on an Atlas A2, as the model counts it. None of this is time."""

import math

import pytest
import torch

from ascend_helpers import ATLAS_A2, Counting, check
from helpers import values
from reduce_runtime._definitions import SUM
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
