import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import definitions
import reduce_runtime as rr
from cuda_launches import WITNESS, assert_like_reference, grids, launch_of
from helpers import assert_same_bits, values
from reduce_backends.cuda import sim
from reduce_backends.cuda.tiling import TINY, Gpu
from reduce_runtime.cli import main
from reduce_runtime.plugin import program_for

pytest.importorskip("triton", minversion="3.6")

SIM = sim.CudaSimBackend()
TREE = program_for(WITNESS, torch.float32)
SUM = program_for(definitions.SUM, torch.float32)


def check(program, inputs, dims, **options):
    """Returns the grids that gave the reference's bits."""
    launch, outputs = launch_of(program, inputs, dims, **options)
    assert_like_reference(SIM.prepare(launch), launch, inputs, outputs)
    return grids(launch, SIM.gpu(launch), aligned=inputs[0].data_ptr() % 16 == 0)


@pytest.mark.slow
def test_quick_conformance():
    command = ["conform", "--quick", "--backend", "cuda-sim", "--jobs", "1"]
    assert main([*command, "--require", "everything"]) == 0


def test_a_comparison_of_parameters_alone_is_broadcast_as_bool():
    x = values((3, 5))
    assert_same_bits(rr.vector_norm(x, 3, 1, backend="cuda-sim"), rr.vector_norm(x, 3, 1))


def test_a_small_map_may_load_one_wide_element_at_a_time():
    x = values((5,), torch.float64)
    assert_same_bits(rr.map(lambda a: a + 1, x, backend="cuda-sim"), x + 1)


@settings(max_examples=40)
@given(st.data())
def test_any_view_range_and_index_base(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 8]), min_size=2, max_size=3))
    order = data.draw(st.permutations(range(len(shape))))
    dims = sorted(data.draw(st.sets(st.sampled_from(order), min_size=1)))
    offset, step = data.draw(st.sampled_from([(0, 1), (0, 1), (1, 1), (0, 2), (0, 0)]))
    storage = values((2 * math.prod(shape) + 1,))
    strides = [step * stride for stride in torch.empty(shape).stride()]
    x = storage.as_strided(shape, strides, offset).permute(order)
    length = math.prod(x.shape[dim] for dim in dims)
    start = data.draw(st.integers(0, length - 1))
    stop = length - data.draw(st.integers(0, length - start - 1))
    index_base = data.draw(st.sampled_from([0, 2**31 - 2, 2**50]))
    program = data.draw(st.sampled_from([TREE, TREE.emitting, SUM]))
    check(program, [x], dims, start=start, stop=stop, index_base=index_base, count=length + 9)


def test_small_inputs_reach_every_path():
    used = [
        *check(TREE, [values((299,))], [0]),
        *check(TREE, [values((5, 60))], [1]),
        *check(TREE, [values((37, 8))], [0]),
        *check(TREE, [values((150, 2))], [1]),
        *check(TREE, [values((5, 3, 4))], [0, 2]),
        *check(TREE, [values((5, 61))], [1]),
        *check(TREE, [values((5, 18))[:, ::2]], [1]),
    ]
    tiles = [one.variant.tile for one in used]
    assert {tile.masked for tile in tiles} == {"none", "last", "all"}
    assert {tile.fastest for tile in tiles} == {0, 1}
    assert {bool(tile.depth) for tile in tiles} == {False, True}
    assert set("".join(tile.places[0] for tile in tiles)) == set("rlw")
    assert set("".join(tile.places[-1] for tile in tiles)) == set("rlws")
    loads = {(one.vector > 1, one.ragged, one.shifted) for x in used for one in x.variant.inputs}
    assert len(loads) == 4
    assert any(one.block < one.job.length for one in used)
    assert any(one.programs > TINY.grid for one in used)


@pytest.mark.parametrize("length", [6 * 8 + 3, 7 * 8, 15 * 8 + 1, 16 * 8])
def test_the_counter_joins_any_number_of_steps(length, monkeypatch):
    deep = Gpu(multiprocessors=0, lanes=1, warps=1, loads=2, depth=4)
    monkeypatch.setattr(SIM, "gpu", lambda launch: deep)
    (only,) = check(TREE, [values((length,))], [0])
    assert (only.variant.tile.step, only.variant.tile.depth) == (8, 4)


@pytest.mark.parametrize(("shape", "dim"), [((2, 77), 1), ((41, 4), 0), ((1,), 0)])
def test_consumed_states_count_in_units_with_a_short_last(shape, dim):
    states = [values(shape, dtype, seed) for seed, dtype in enumerate(TREE.consuming.inputs)]
    check(TREE.consuming, states, [dim], unit=2**33, count=(shape[dim] - 1) * 2**33 + 5)


def test_a_transposed_range_is_read_in_blocks_of_columns():
    for shape in ((2, 12, 8), (1, 96, 20)):
        first, *_ = check(SUM, [values(shape).transpose(1, 2)], [1, 2])
        assert first.variant.tile.fastest == 0
    variance = program_for(definitions.VAR, torch.float32)
    assert check(variance, [values((12, 8)).T], [0, 1])[0].variant.tile.fastest == 0


def test_positions_past_32_bits():
    x = values((1, 3, 5)).expand(2**31, 3, 5)
    launch, _ = launch_of(SUM, [x], [0, 1, 2], start=15 * 2**30 + 2, stop=15 * 2**30 + 7)
    total = torch.empty(())
    SIM.prepare(launch)([x], [total])
    assert_same_bits(total, rr.sum(x[0].flatten()[2:7], backend="reference"))


def test_offsets_past_32_bits():
    storage = torch.empty(2**32 + 8, dtype=torch.uint8)  # only three pages are ever touched
    x = storage.as_strided((3, 8), (2**31, 1)).copy_(values((3, 8), torch.uint8))
    for dims in (0, 1, (0, 1)):
        assert_same_bits(rr.sum(x, dims, backend="cuda-sim"), x.contiguous().sum(dims))


def test_plan_reports_the_split_and_its_scratch():
    plan = rr.plan(torch.empty(300), backend="cuda-sim")
    assert plan.blocks == -(-300 // plan.block) > 1
    assert plan.scratch_bytes >= 4 * plan.blocks


def test_a_stray_load_is_reported_and_the_next_call_works():
    x = values((4, 8))
    launch, outputs = launch_of(SUM, [x], [1])
    with pytest.raises(RuntimeError, match=r"a load of .* is outside its tensor"):
        SIM.prepare(replace(launch, start=4, stop=12))([x], outputs)
    check(SUM, [x], [1])


def test_threads_take_turns():
    inputs = [values((3, 9), seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: rr.sum(x, 1, backend="cuda-sim"), inputs))
    assert_same_bits(results, [rr.sum(x, 1, backend="reference") for x in inputs])


@pytest.mark.slow
def test_the_callers_own_triton_is_left_alone():
    program = """
import os, sys, torch, reduce_runtime as rr
assert rr.sum(torch.ones(5), backend="cuda-sim") == 5
assert "triton" not in sys.modules and "TRITON_INTERPRET" not in os.environ
"""
    subprocess.run([sys.executable, "-c", program], check=True)
