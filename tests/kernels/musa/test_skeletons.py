"""The kernels under the emulator, against the reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reduce_runtime as rr
from helpers import assert_same_bits, values
from musa_helpers import FINGERPRINT, SUM, check, run, shape_only
from reduce_backends.musa import tiling
from reduce_backends.musa.sim import SMALL_CARD, EmulatorBackend
from reduce_backends.musa.tiling import Card
from reduce_conformance.reference import ReferenceBackend
from reduce_kernels.musa.source import sources
from reduce_runtime.plugin import LOAD_TYPES, Reduction, program_for

SMALL, LARGE = EmulatorBackend(SMALL_CARD), EmulatorBackend(Card(multiprocessors=132))
NEVER_SPLITS = EmulatorBackend(Card(multiprocessors=1, max_grid=2, tile_bytes=2**40))
PRINT = program_for(FINGERPRINT, torch.int32)
LENGTHS = [n + step for n in (2, 16, 32, 64, 256, 512, 1536, 4096, 9216) for step in (-1, 0, 1, 4)]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("backend", [SMALL, LARGE], ids=["small", "large"])
def test_rows_and_columns_around_every_tile_size(backend, dtype):
    program = program_for(FINGERPRINT, dtype)
    for length in LENGTHS:
        check(backend, program, [values((3, length), dtype)], [1])
        check(backend, program, [values((length, 16), dtype)], [0])


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((2, 140_001), 1),  # every lane of every group holds a tile
        ((70, 4100), 1),  # two groups a row, and four rows a block
        ((700, 20), 1),
        ((1100, 132), 0),  # every level of the counter
        ((3, 1100), 0),  # one group
        ((5, 40, 7), 1),  # vectors that end with their axis
    ],
)
def test_longest_walks_and_many_outputs(shape, dim):
    check(NEVER_SPLITS, PRINT, [values(shape, torch.int32)], [dim])


def test_a_merge_that_is_itself_split(monkeypatch):
    monkeypatch.setattr(tiling, "THREADS", 32)  # or it would take eight million elements
    eager = EmulatorBackend(Card(multiprocessors=10_000, tile_bytes=1))
    check(eager, PRINT, [values((300_001,), torch.int32)], [0])
    assert eager.streams[0].launches == 3


@st.composite
def views(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 13, 36]), min_size=1, max_size=4))
    shape[0] = min(shape[0], max(1, 20_000 // math.prod(shape[1:])))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 2]))
    for dim in draw(st.permutations(range(len(shape)))):
        if draw(st.integers(0, 7)):
            strides[dim], step = step, step * shape[dim] + draw(st.sampled_from([0, 0, 1, 4]))
    offset = draw(st.sampled_from([0, 0, 1, 4]))
    x = values((step + offset,), torch.int32).as_strided(shape, strides, offset)
    dims = sorted(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    length = math.prod(shape[dim] for dim in dims)
    start = draw(st.integers(0, length - 1))
    return x, dims, start, length - draw(st.integers(0, length - start - 1))


@settings(max_examples=150)
@given(views())
def test_any_view_and_range(view):
    x, dims, start, stop = view
    check(SMALL, PRINT, [x], dims, start=start, stop=stop, index_base=2**40)


def test_more_axes_than_the_usual_room():
    x = values((2,) * 12, torch.int32)
    check(SMALL, PRINT, [x], range(0, 12, 2))


@pytest.mark.parametrize(("shape", "dim"), [((2, 9000), 1), ((2, 16), 1), ((3000, 8), 0)])
def test_counts_of_consumed_states_and_of_a_range(shape, dim):
    states = [values(shape, field.dtype) for field in PRINT.state]
    unit = 2**33
    check(SMALL, PRINT.consuming, states, [dim], unit=unit, count=shape[dim] * unit - 5)
    # Finish's count is not the range's, and must not leak into the merge's counts.
    check(SMALL, PRINT.emitting, [values(shape, torch.int32)], [dim], start=3, count=10**6)


@pytest.mark.parametrize("dims", [[0], [1], [0, 1]])
def test_offsets_past_32_bits(dims):
    small = values((3, 32), torch.int8)
    far = torch.empty(2**32 + 64, dtype=torch.int8).as_strided((3, 32), (2**31 + 16, 1))
    far.copy_(small)  # the pages between are never touched
    program = program_for(FINGERPRINT, torch.int8)
    assert_same_bits(
        run(SMALL, program, [far], dims), run(ReferenceBackend(), program, [small], dims)
    )


@pytest.mark.parametrize("start", [2**32 - 50, 2**61 + 12345])
def test_positions_past_32_bits(start):
    cycle = values((37,), torch.int32)
    endless = cycle.expand(2**62 // 37, 37)
    window = cycle[(start + torch.arange(300)) % 37]
    assert_same_bits(
        run(SMALL, PRINT, [endless], [0, 1], start=start, stop=start + 300),
        run(ReferenceBackend(), PRINT, [window], [0], index_base=start),
    )


@pytest.mark.parametrize("dtype", LOAD_TYPES, ids=str)
def test_every_dtype_widens_exactly(dtype):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    if dtype.itemsize != 2:
        patterns = values((4096,), torch.int16)
    first = Reduction(identity=0, combine=lambda a, b: a, dtype=LOAD_TYPES[dtype].dtype)
    check(SMALL, program_for(first, dtype), [patterns.view(dtype)[None]], [0])


def test_a_long_definition_is_built_in_parts():
    def lift(x):
        early = total = x * 3
        for k in range(400):
            total = total * x + k
        return total - early, early

    long = Reduction(identity=(0, 0), lift=lift, combine=lambda a, b: (a[0] + b[1], a[1] ^ b[0]))
    program, x = program_for(long, torch.int32), values((3, 50), torch.int32)
    check(SMALL, program, [x], [1])
    variant = tiling.tile(shape_only(program, x, [1]), SMALL_CARD).variant
    assert sources(program, variant)["program.muh"].count("noinline") == 3


def _wide_state(fields):
    return Reduction(
        identity=(0,) * fields,
        lift=lambda x: tuple(x + k for k in range(fields)),
        combine=lambda a, b: tuple(x * 3 + y for x, y in zip(a, reversed(b), strict=True)),
        finish=lambda state: state[0] + state[-1],
    )


def test_a_large_state_takes_fewer_threads():
    program = program_for(_wide_state(30), torch.int64)
    check(LARGE, program, [values((3, 700), torch.int64)], [1])
    check(LARGE, program, [values((70, 3), torch.int64)], [0])


def test_a_state_too_large_for_shared_memory_is_declined():
    with pytest.raises(RuntimeError, match="state takes 904 bytes"):
        rr.reduce(_wide_state(113), torch.ones(4, dtype=torch.int64), backend="musa-sim")


def test_a_thread_that_flushes_subnormals_changes_nothing():
    x = torch.ones(2, 100, dtype=torch.int32).view(torch.float32)
    torch.set_flush_denormal(True)
    try:
        (total,) = run(SMALL, SUM, [x], [1])
        assert not (x * 2).view(torch.int32).any(), "the thread's own mode is restored"
    finally:
        torch.set_flush_denormal(False)
    assert total.view(torch.int32).tolist() == [100, 100]
