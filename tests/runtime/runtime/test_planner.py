import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import launches
import reduce_runtime as rr
from reduce_runtime._runtime.planner import (
    aligned_blocks,
    contiguous_strides,
    make_plan,
    split_range,
)
from reduce_runtime.plugin import Limits


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("x", "dims", "expected"),
    [
        (meta(64, 1000), 1, ("AR", 64, 1000, 1)),
        (meta(1000, 64), 0, ("RA", 1, 1000, 64)),
        (meta(1000, 64).T, 1, ("RA", 1, 1000, 64)),
        (meta(8, 1000, 64), 1, ("ARA", 8, 1000, 64)),
        (meta(32, 64, 7, 7), (0, 2, 3), ("RAR", 1, 1568, 64)),
        (meta(32, 7, 7, 64).permute(0, 3, 1, 2), (0, 2, 3), ("RA", 1, 1568, 64)),
        (meta(2, 3, 4, 5), (1, 3), ("ARAR", 2, 15, 4)),
        (meta(4, 1, 5, 1, 6), (2, 4), ("AR", 4, 30, 1)),
        (meta(3, 4), None, ("AR", 1, 12, 1)),
        (meta(), None, ("AR", 1, 1, 1)),
        (meta(2**20, 2**20), None, ("AR", 1, 2**40, 1)),
        (meta(5, 0), 1, ("AR", 5, 0, 1)),
    ],
)
def test_patterns(x, dims, expected):
    plan = rr.plan(x, dims)
    assert (plan.pattern, plan.outer, plan.reduce, plan.inner) == expected


def test_only_an_order_free_reduction_is_reordered():
    assert [axis.strides[0] for axis in rr.plan(meta(3, 4).T).reduced] == [1, 4]
    assert [axis.size for axis in rr.plan(meta(3, 4, dtype=torch.int32).T).reduced] == [12]


def offsets(axes, operand):
    steps = [[k * axis.strides[operand] for k in range(axis.size)] for axis in axes]
    return [sum(point) for point in itertools.product(*steps)]


def test_a_plan_visits_each_outputs_elements_in_logical_order():
    rng, pool = random.Random(0), torch.arange(400)
    for _ in range(300):
        x = launches.random_view(rng, pool, most=300)
        shape, dims = tuple(x.shape), tuple(launches.random_dims(rng, x))
        plan = make_plan(shape, dims, (x.stride(),), (contiguous_strides(shape, dims),))
        kept = [dim for dim in range(x.dim()) if dim not in dims]
        rows = x.permute(*kept, *dims).reshape(plan.outputs, -1) - x.storage_offset()
        assert sorted(offsets(plan.kept, 1)) == list(range(plan.outputs))
        for base, output in zip(offsets(plan.kept, 0), offsets(plan.kept, 1), strict=True):
            assert [base + offset for offset in offsets(plan.reduced, 0)] == rows[output].tolist()


@given(st.integers(0, 2**62), st.integers(0, 2**62))
def test_aligned_blocks_cover_a_stretch_with_few_subtrees(start, length):
    blocks, at = aligned_blocks(start, start + length), start
    for first, size in blocks:
        assert (first, size.bit_count(), first % size) == (at, 1, 0)
        at += size
    assert at == start + length
    assert len(blocks) <= 2 * length.bit_length()


@given(st.integers(1, 2**40), st.integers(1, 5000), st.integers(1, 10_000), st.integers(1, 32))
def test_a_split_is_powers_of_two_in_little_scratch(length, outputs, width, state_bytes):
    split = split_range(length, outputs, outputs, 2, state_bytes, Limits(width, 4096, 64))
    assert split.block.bit_count() == 1
    assert split.block >= 64
    assert (split.blocks - 1) * split.block < length <= split.blocks * split.block
    assert split.scratch_bytes <= 2 * length * outputs / 100


def test_plan_names_a_wrong_reduction():
    with pytest.raises(ValueError, match="unknown reduction 'median'"):
        rr.plan(meta(3), reduction="median")


def contraction(dims, *inputs):
    inputs = torch.broadcast_tensors(*inputs)
    shape, strides = tuple(inputs[0].shape), tuple(x.stride() for x in inputs)
    plan = make_plan(shape, dims, strides, (contiguous_strides(shape, dims),))
    found = plan.contraction
    return found and (
        plan.kept[found.rows].size,
        plan.kept[found.columns].size,
        found.row_inputs,
        found.column_inputs,
    )


def test_a_contraction_names_its_axes_and_the_inputs_that_are_constant_along_each():
    a, b = meta(5, 1, 9), meta(7, 9)
    assert contraction((2,), a, b) == (5, 7, (0,), (1,))
    assert contraction((2,), b, a, meta(5, 7, 9), meta(9)) == (5, 7, (1, 3), (0, 3))
    assert contraction((3,), meta(30, 5, 1, 9), meta(30, 1, 7, 9)) == (5, 7, (0,), (1,))


def test_other_broadcasts_are_no_contraction():
    assert contraction((1,), meta(9), meta(7, 9)) is None
    assert contraction((2,), meta(5, 7, 9), meta(7, 9)) is None
    assert contraction((2,), meta(5, 1, 1), meta(7, 9)) is None
