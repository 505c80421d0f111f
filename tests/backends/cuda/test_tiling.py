import random

import pytest
import torch

import definitions
import reduce_runtime as rr
from cuda_launches import H100, WITNESS, grids, launch_of, planned, started
from reduce_backends.cuda import backend
from reduce_backends.cuda.grids import launch_stages, tile_chain
from reduce_backends.cuda.job import Job
from reduce_runtime import _cache, functional
from reduce_runtime._runtime import replay
from reduce_runtime.plugin import program_for


@pytest.mark.parametrize("dim", [0, 1])
def test_a_new_length_on_every_call_meets_few_variants(dim):
    draw, seen, counts = random.Random(0), set(), []
    for _ in range(2):
        for _ in range(1500):
            shape = [64, 64]
            shape[dim] = int(2 ** draw.uniform(0, 24))
            launch = planned(definitions.SUM, torch.float32, shape, [dim])
            seen.update(one.variant for one in grids(launch))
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
    job = Job.for_launch(planned(definitions.SUM, dtype, shape, [dim]), (True, True))
    stages, scratch = launch_stages(job, H100)
    first = stages[0].tiling
    assert len(stages) <= 2
    assert first.programs >= 12 * H100.multiprocessors
    assert first.variant.inputs[0].vector * dtype.itemsize == 16
    assert scratch.size <= size / 100


def test_a_transposed_full_sum_is_read_as_columns():
    x = torch.empty(8192, 8192, device="meta").T
    launch, _ = launch_of(program_for(definitions.SUM, torch.float32), [x], [0, 1])
    (access,) = grids(launch)[0].variant.inputs
    assert (access.along, access.vector) == (0, 4)


@pytest.mark.parametrize("reduction", [WITNESS, definitions.AMAX])
def test_positions_in_a_block_fit_32_bits_at_any_size(reduction):
    launch = planned(reduction, torch.float32, (2**20, 2**40), [1])
    assert grids(launch)[0].block <= 2**30


@pytest.mark.parametrize("length", [1028, 4104, 50257])
def test_with_enough_rows_no_warp_lies_past_a_rows_end(length):
    grid, *merges = grids(planned(definitions.SUM, torch.float32, (4096, length), [1]))
    assert bool(merges) == (length > 8192)
    assert set(grid.variant.tile.places[-1]) == {"r", "l"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [64, 1000, 4096, 16384, 50257])
def test_softmax_and_the_norms_are_one_launch_that_reads_a_row_on_chip_once(dtype, length):
    shapes = (256, length), (length,)
    for function in (
        lambda x, weight: rr.softmax(x, 1),
        lambda x, weight: functional.layer_norm(x, (length,), weight, weight),
        lambda x, weight: functional.rms_norm(x, (length,), weight),
    ):
        (grid,) = started(function, *shapes, dtype=dtype)
        assert grid.variant.sweeps == (length > 16384)
    assert len(started(lambda x: rr.softmax(x, 1), shapes[0], dtype=dtype, backward=True)) == 1


@pytest.mark.parametrize("shape", [(4096, 1024), (1024, 4096)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_matmuls_neighbouring_lanes_read_neighbouring_vectors(shape, transposed):
    def product(a, b):
        return rr.matmul(a.T, b.T) if transposed else rr.matmul(a, b)

    shapes = [(shape[0], 512), (512, shape[1])]
    (grid,) = started(product, *(x[::-1] if transposed else x for x in shapes))
    tile = grid.variant.tile
    assert tile.places[tile.fastest].startswith("rrlll")
    assert (tile.fastest, 4) in [(x.along, x.vector) for x in grid.variant.inputs]


@pytest.mark.parametrize("other", [(7,), (64, 1, 1), (), (32, 1, 7, 7)])
def test_a_map_is_one_launch_in_which_no_operand_costs_another_its_vectors(other):
    (grid,) = started(lambda x, y: rr.map(lambda a, b: a + b, x, y), (32, 64, 7, 7), other)
    assert grid.variant.inputs[0].vector == grid.variant.outputs[0].vector == 4


@pytest.mark.parametrize(
    ("shape", "dim", "launches"),
    [((1, 16384), 1, 1), ((8192, 4096), 1, 1), ((2**28,), 0, 3), ((2**20, 64), 0, 3)],
)
def test_a_scan_is_one_launch_on_chip_and_three_at_most(shape, dim, launches):
    assert len(started(lambda x: rr.cumsum(x, dim), shape)) == launches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: rr.sum(x, 1), lambda m, n: [(m, n)]),
        (lambda x: rr.var(x.T, 1), lambda m, n: [(n, m)]),
        (lambda x: rr.softmax(x, 1), lambda m, n: [(m, n)]),
        (functional.linear, lambda m, n: [(m, n), (48, n)]),
        (functional.scaled_dot_product_attention, lambda m, n: [(m, 1, 16), *[(m, n, 16)] * 2]),
    ],
    ids=["sum", "var", "softmax", "linear", "attention"],
)
def test_a_replayed_tiling_is_the_plain_one(function, shapes, monkeypatch):
    draw, tiled = random.Random(0), []
    sizes = [(draw.choice([3, 64]), draw.randint(600, 3000)) for _ in range(150)]
    monkeypatch.setattr(backend, "tile_chain", lambda *x: tiled.append(x) or tile_chain(*x))
    found = []
    for plain_runs in (replay.PLAIN_RUNS, 10**9):
        monkeypatch.setattr(replay, "PLAIN_RUNS", plain_runs)
        _cache.clear()
        tiled.clear()
        found.append(([started(function, *shapes(*x)) for x in sizes], len(tiled)))
    _cache.clear()
    assert found[0][0] == found[1][0]
    assert found[0][1] < 0.75 * found[1][1]
