import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from musa_helpers import SUM, shape_only
from reduce_backends.musa.tiling import Card, divisor, tile
from reduce_kernels.musa.source import LANES, LEVELS, LOADS

H100 = Card(multiprocessors=132)


def tiling(x, dims, card=H100):
    return tile(shape_only(SUM, x, dims), card)


def meta(*shape):
    return torch.empty(shape, device="meta")


@pytest.mark.parametrize(
    ("x", "dims", "skeleton", "wide"),
    [
        (meta(4096, 4096), [1], "rows", True),
        (meta(4096, 4096), [0], "columns", True),
        (meta(4096, 4096).T, [0], "rows", True),
        (meta(4096, 4097), [1], "rows", False),
        (meta(4096, 4096)[:, :1001], [1], "rows", True),
        (meta(4096, 8192)[:, ::2], [0], "columns", False),
        (meta(2**22, 2), [0], "rows", False),
        (meta(2**20, 16), [1], "rows", True),
        (meta(2**26), [0], "rows", True),
        (meta(64, 1024, 256), [1], "columns", True),
        (meta(64, 256, 32, 32), [0, 2, 3], "rows", True),
        (meta(4096, 256, 7, 7), [0, 2, 3], "rows", False),
    ],
)
def test_large_inputs_read_along_memory_and_fill_the_card(x, dims, skeleton, wide):
    chosen = tiling(x, dims)
    assert (chosen.variant.skeleton, chosen.wide) == (skeleton, wide)
    assert chosen.grid >= 3 * H100.multiprocessors
    assert chosen.split.scratch_bytes <= 4 * x.numel() / 100


def test_small_inputs_take_one_launch():
    assert tiling(meta(16_000), [0]).split.blocks == 1
    assert tiling(meta(100, 100), [0]).split.blocks == 1


sizes = st.integers(0, 19).flatmap(lambda bits: st.integers(1, 2**bits))


@given(sizes, sizes, sizes, st.integers(1, 200))
def test_every_tiling_is_one_that_the_kernels_can_run(outer, length, inner, multiprocessors):
    card = Card(multiprocessors)
    chosen = tiling(meta(outer, length, inner), [1], card)
    variant, split = chosen.variant, chosen.split
    for number in (chosen.lanes, chosen.groups, chosen.steps, variant.vector, split.block):
        assert number.bit_count() == 1
    assert (split.blocks - 1) * split.block < length <= split.blocks * split.block
    assert 0 < chosen.grid <= card.max_grid
    if variant.skeleton == "rows":
        assert chosen.lanes in (1, 4, 8, 16, 32)
        assert chosen.lanes == LANES or chosen.groups == chosen.steps == 1
        assert chosen.steps <= LANES
        assert chosen.tiles * variant.threads >= outer * inner * chosen.lanes * chosen.groups
    else:
        assert chosen.lanes * chosen.groups == variant.threads
        assert chosen.steps <= 2 ** LEVELS["columns"]
        assert split.block == chosen.groups * chosen.steps * LOADS
        assert chosen.tiles * chosen.lanes * variant.vector >= outer * inner


@given(st.integers(1, 2**63 - 1), st.integers(0, 2**63 - 1))
def test_a_multiplier_divides_exactly(size, n):
    _, multiplier, shift = divisor(size)
    assert multiplier < 2**64
    for value in (n, max(0, n - n % size - 1), 2**63 - 1):
        assert 2 * value * multiplier >> 64 + shift == value // size
