"""Ragged rows, maps, chains, scans and contractions under Triton's interpreter."""

import pytest
import torch

import definitions
import reduce_runtime as rr
import sequences
from cuda_launches import PAIRS, assert_like_reference, grids, launch_of, with_gradients
from helpers import assert_same_bits, values
from reduce_backends.cuda.grids import scan_grids
from reduce_backends.cuda.job import Job
from reduce_backends.cuda.sim import CudaSimBackend
from reduce_runtime import functional
from reduce_runtime.plugin import program_for

pytest.importorskip("triton", minversion="3.6")

SIM = CudaSimBackend()


def on_both(function):
    results = []
    for backend in ("cuda-sim", "cpu"):
        with rr.use_backend(backend):
            results.append(function())
    assert_same_bits(*results)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("shape", "dim"), [((19, 67), 1), ((5, 131), 0)])
def test_odd_rows_at_an_odd_address_are_read_in_vectors_inside_the_tensor(dtype, shape, dim):
    x = values((shape[0] * shape[1] + 1,), dtype)[1:].view(shape)
    launch, outputs = launch_of(program_for(definitions.SUM, dtype), [x], [dim])
    assert_like_reference(SIM.prepare(launch), launch, [x], outputs)
    assert grids(launch, SIM.gpu(launch), aligned=False)[0].variant.inputs[0].shifted


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (values((3, 24)), values((24,), torch.bfloat16)),
        (values((5, 133)), values((5, 1), torch.int64)),
        (values((3, 5, 8)), values((5, 1), seed=1)),
        (values((3001,), torch.float16), values(())),
        (values((2, 12, 20)), values((2, 20, 12), seed=1).mT),
    ],
    ids=["row", "odd column", "channel", "ragged", "transposed"],
)
def test_a_map_of_mixed_and_broadcast_inputs(x, y):
    on_both(lambda: rr.map(lambda a, b: (a * b + a, a < b), x, y))


def test_a_first_row_that_recurs_is_not_read_past_its_edge():
    x, y = values((8, 3, 131)), values((3 * 131 + 1,))[1:].view(3, 131)
    on_both(lambda: rr.vecdot(x, y))


def test_a_map_may_write_over_its_input():
    def run():
        x = values((4102,))[1:]
        return rr.map(lambda a: a * a, x, out=x)

    on_both(run)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((5, 13), 1), ((2, 100), 1), ((20, 8), 0), ((3, 1029), 1)],
    ids=["one step", "sweeps", "columns", "warps"],
)
def test_softmax_and_its_gradient(shape, dim):
    on_both(lambda: with_gradients(lambda x: rr.softmax(x, dim), values(shape)))


def test_layer_norm_and_its_gradients():
    x, weight, bias = (values(s, torch.bfloat16, k) for k, s in enumerate([(6, 70), (70,), (70,)]))
    on_both(
        lambda: with_gradients(lambda x, *p: functional.layer_norm(x, (70,), *p), x, weight, bias)
    )


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "dim", "launches"),
    [
        ("hash", (3, 7), 1, 1),
        ("hash", (20, 14), 1, 1),
        ("hash", (317,), 0, 3),
        ("hash", (70, 4), 0, 3),
        ("mean", (2, 5001), 1, 1),
    ],
)
def test_a_scan_takes_one_launch_or_three(name, shape, dim, launches, reverse):
    program = sequences.PROGRAMS[name]
    x = values(shape, program.inputs[0])
    got, expected = (sequences.scanned(b, program, x, dim, 0, reverse) for b in ("cuda-sim", "cpu"))
    assert_same_bits(got, expected)
    launch = sequences.over(program, x, got, (dim,))
    job = Job.for_launch(launch, (True,) * (1 + len(got)), "scan")
    assert len(scan_grids(job, reverse, SIM.gpu(launch))) == launches


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (values((9, 1, 37)), values((37, 70), seed=1).T),
        (values((70, 1, 37)), values((37, 36), seed=1).T),
        (values((2, 20, 12)).mT[:, :, None], values((2, 1, 5, 20), seed=1)),
        (values((3, 1, 300)), values((9, 300), seed=1)),
        (values((9, 1, 40))[..., :37], values((22, 40), seed=1)[:, :37]),
        (values((3, 1, 1, 2, 3)), values((2, 7, 8), seed=1).unfold(2, 3, 1).permute(1, 2, 0, 3)),
    ],
    ids=["matrices", "tall", "batch", "few rows", "padded rows", "windows"],
)
def test_a_contraction_of_any_program_keeps_the_tree(left, right):
    inputs = torch.broadcast_tensors(left, right)
    dims = [3, 4] if left.dim() == 5 else [left.dim() - 1]
    launch, outputs = launch_of(program_for(PAIRS, left.dtype, right.dtype), inputs, dims)
    assert_like_reference(SIM.prepare(launch), launch, inputs, outputs)
    tile = grids(launch, SIM.gpu(launch))[0].variant.tile
    assert tile.run(-2) > 1
    assert "r" in tile.places[-3]


def test_a_long_definition():
    def horner(x):
        y = x
        for k in range(150):
            y = y * x + 1 / (k + 1)
        return y

    on_both(lambda: rr.map(horner, values((9,)).tanh()))
