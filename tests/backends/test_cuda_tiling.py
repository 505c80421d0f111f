import random

import pytest
import torch

from cuda_launches import WITNESS, launch_of, planned
from reduce_backends.cuda.passes import Schedule
from reduce_backends.cuda.tiling import Gpu
from reduce_runtime import _definitions as definitions
from reduce_runtime.plugin import program_for

H100 = Gpu(132)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_new_length_on_every_call_meets_few_variants(dim):
    draw, seen, counts = random.Random(0), set(), []
    for _ in range(2):
        for _ in range(1500):
            shape = [64, 64]
            shape[dim] = int(2 ** draw.uniform(0, 24))
            launch = planned(definitions.SUM, torch.float32, shape, [dim])
            seen.update(one.variant for one in Schedule(launch, H100, aligned=True).passes)
        counts.append(len(seen))
    assert counts[0] <= 60
    assert counts[1] <= counts[0] + 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gibibytes", [0.25, 1, 4])
@pytest.mark.parametrize("height", [1, 64, 1024, 16384, 2**20])
@pytest.mark.parametrize("dim", [0, 1])
def test_large_sums_fill_an_h100_in_two_launches(dtype, gibibytes, height, dim):
    size = int(gibibytes * 2**30)
    shape = (height, size // dtype.itemsize // height)
    work = Schedule(planned(definitions.SUM, dtype, shape, [dim]), H100, aligned=True)
    assert len(work.passes) <= 2
    assert work.passes[0].programs >= 12 * H100.multiprocessors
    assert work.passes[0].variant.tile.vector * dtype.itemsize == 16
    assert work.scratch.size <= size / 100


def test_a_transposed_full_sum_is_read_as_columns():
    x = torch.empty(8192, 8192, device="meta").T
    launch, _ = launch_of(program_for(definitions.SUM, torch.float32), [x], [0, 1])
    tile = Schedule(launch, H100, aligned=True).passes[0].variant.tile
    assert (tile.columns, tile.vector) == (True, 4)


@pytest.mark.parametrize("reduction", [WITNESS, definitions.AMAX])
def test_positions_in_a_block_fit_32_bits_at_any_size(reduction):
    launch = planned(reduction, torch.float32, (2**20, 2**40), [1])
    assert Schedule(launch, H100, aligned=True).split.block <= 2**30
