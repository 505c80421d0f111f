"""From a launch and a card's size to a kernel and its numbers. No choice here changes a bit."""

from __future__ import annotations

import math
from dataclasses import dataclass

from reduce_kernels.musa.source import LANES, LEVELS, LOADS, Variant
from reduce_runtime.plugin import (
    Axis,
    Launch,
    Limits,
    Plan,
    Program,
    Split,
    ceil_div,
    ceil_pow2,
    floor_pow2,
)

THREADS = 256
#: What the smallest cards give a block.
SHARED_BYTES = 28 * 1024
#: A state must fit there once for each lane.
MAX_STATE_BYTES = SHARED_BYTES // LANES

# For float32: a vector, a lone lane's tile, the narrowest group's, a column group's walk, the
# widest group's tile, a block of columns, a tile for every group, a row group's walk, a row block.
_BOUNDARIES = (4, 16, 64, 128, 512, 1024, 4096, 16384, 131072)


@dataclass(frozen=True)
class Card:
    """What tiling needs to know of a device."""

    multiprocessors: int
    #: MUSA documents no limit, so this is the low one of early GPUs.
    max_grid: int = 65535
    #: Below this, a task is cheaper than the second launch that splitting it needs.
    tile_bytes: int = 64 * 1024

    @property
    def limits(self) -> Limits:
        # Six blocks of the float32 sum's 40 registers a thread fit a multiprocessor.
        return Limits(6 * self.multiprocessors, self.tile_bytes, boundaries=_BOUNDARIES)


@dataclass(frozen=True)
class Tiling:
    """`groups` of `lanes` threads each walk `steps` tiles of a block; see the two skeletons."""

    variant: Variant
    lanes: int
    groups: int
    steps: int
    #: How many tasks share out the outputs for one block.
    tiles: int
    split: Split
    grid: int
    #: Whether the strides let a vector be one aligned load.
    wide: bool


def padded_state_bytes(program: Program) -> int:
    """The size of a state as a C struct."""
    sizes = [field.dtype.itemsize for field in program.state]
    end = 0
    for size in sizes:
        end = ceil_div(end, size) * size + size
    return ceil_div(end, max(sizes)) * max(sizes)


def tile(launch: Launch, card: Card) -> Tiling:
    program, plan = launch.program, launch.plan
    sizes = [dtype.itemsize for dtype in program.inputs]
    state_bytes = padded_state_bytes(program)
    threads = min(THREADS, floor_pow2(SHARED_BYTES // state_bytes))
    # Loads are at most 16 bytes, and LOADS of them for every input must fit in registers.
    vector = min(16 // max(sizes), floor_pow2(32 // sum(sizes)))
    axes = max(4, ceil_pow2(len(plan.kept))), _room(len(plan.reduced))
    if _along_columns(plan, sizes):
        # Each of a thread's outputs has a binary counter of its own in registers.
        vector = min(vector, 8, floor_pow2(64 // state_bytes))
        return _columns(launch, card, Variant("columns", threads, vector, *axes))
    return _rows(launch, card, Variant("rows", threads, vector, *axes))


def _room(axes: int) -> int:
    return 1 if axes == 1 else max(4, ceil_pow2(axes))


def _along_columns(plan: Plan, sizes: list[int]) -> bool:
    """Whether neighbouring outputs read closer memory than neighbouring elements do."""

    def distance(axis: Axis) -> float:
        return max(axis.strides[: len(sizes)]) or math.inf

    inner, reduced = plan.kept[-1], plan.reduced[-1]
    # An input that is broadcast over the outputs is small, and stays in cache.
    moving = [k for k in range(len(sizes)) if inner.strides[k]]
    apart = max((reduced.strides[k] or math.inf for k in moving), default=0)
    # Narrower than a vector, columns are better read as rows that share their cache lines.
    return distance(inner) < apart and inner.size * max(sizes) >= 16


def _rows(launch: Launch, card: Card, variant: Variant) -> Tiling:
    plan, span = launch.plan, ceil_pow2(launch.length)
    lanes = min(LANES, ceil_div(span, LOADS * variant.vector))
    lanes = 1 if lanes == 1 else max(lanes, LOADS)
    size = lanes * LOADS * variant.vector
    most = min(variant.threads // LANES, ceil_div(span, size))
    # Groups share a row to keep each walk short, and more of them if rows are too few.
    idle = card.limits.width * variant.threads // (LANES * plan.outputs)
    groups = min(most, max(ceil_div(span, 8 * size), floor_pow2(idle)))
    tiles = ceil_div(plan.outputs, variant.threads // (lanes * groups))
    *outer, along = plan.reduced
    starts = [launch.start, along.size] if outer else [launch.start]
    wide = _is_wide(launch, variant.vector, along, [*plan.kept, *outer], starts)
    return _cut(launch, card, variant, lanes, groups, tiles, size, LANES, wide)


def _columns(launch: Launch, card: Card, variant: Variant) -> Tiling:
    plan = launch.plan
    *outer, along = plan.kept
    vectors = plan.outputs // along.size * ceil_div(along.size, variant.vector)
    most = variant.threads // min(LANES, ceil_pow2(vectors))
    groups = min(most, ceil_div(ceil_pow2(launch.length), 2 * LOADS))
    lanes = variant.threads // groups
    wide = _is_wide(launch, variant.vector, along, [*outer, *plan.reduced], [])
    tiles = ceil_div(vectors, lanes)
    return _cut(launch, card, variant, lanes, groups, tiles, LOADS, 1 << LEVELS, wide)


def _is_wide(
    launch: Launch, vector: int, along: Axis, others: list[Axis], starts: list[int]
) -> bool:
    inputs = len(launch.program.inputs)
    offsets = [*starts, *(stride for axis in others for stride in axis.strides[:inputs])]
    dense = vector == 1 or set(along.strides[:inputs]) == {1}
    return dense and not any(offset % vector for offset in offsets)


def _cut(
    launch: Launch,
    card: Card,
    variant: Variant,
    lanes: int,
    groups: int,
    tiles: int,
    size: int,
    max_steps: int,
    wide: bool,
) -> Tiling:
    """Choose the block, given that each group takes `size` positions a step."""
    wanted = min(launch.split(card.limits, tiles).block, ceil_pow2(launch.length))
    steps = min(max_steps, ceil_div(wanted, groups * size))
    block = steps * groups * size
    blocks = ceil_div(launch.length, block)
    scratch = blocks * launch.plan.outputs * launch.program.state_bytes if blocks > 1 else 0
    grid = min(tiles * blocks, card.max_grid)
    return Tiling(variant, lanes, groups, steps, tiles, Split(block, blocks, scratch), grid, wide)
