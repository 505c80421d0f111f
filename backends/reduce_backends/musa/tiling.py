"""From a launch and a card's size to a kernel and its numbers. No choice here changes a bit."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from reduce_kernels.musa.source import LANES, LEVELS, LOADS, Variant
from reduce_runtime.plugin import (
    LOAD_TYPES,
    Axis,
    Contraction,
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
#: In a contraction, the threads form a square with this side.
_SIDE = 16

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


@dataclass
class Tiling:
    """`groups` of `lanes` threads each walk `steps` tiles of a block; see the skeletons."""

    variant: Variant
    lanes: int
    groups: int
    steps: int
    #: How many tasks share out the outputs for one block.
    tiles: int
    split: Split
    grid: int
    #: The kept axes as the kernel walks them, outermost first.
    kept: tuple[Axis, ...]
    #: These are explained in `Geometry` of operands.muh.
    wide: bool = False
    deep: int = 0
    vectors: int = 1
    bands: int = 1

    @property
    def blocks_first(self) -> bool:
        return self.variant.skeleton != "rows"

    def words(self, launch: Launch, elements: int) -> list[int]:
        """`Geometry` of operands.muh, up to the parameters."""
        plan = launch.plan
        return [
            *(launch.start, launch.length, launch.index_base, launch.unit, elements, launch.count),
            *(plan.outputs, self.split.block, self.split.blocks),
            *(self.lanes.bit_length() - 1, self.groups.bit_length() - 1, self.steps),
            *(self.wide, self.deep, len(self.kept), len(plan.reduced)),
            *(*divisor(self.tiles), *divisor(self.vectors), *divisor(self.bands)),
            *_axes(self.kept, self.variant.kept_axes),
            *_axes(plan.reduced, self.variant.reduced_axes),
        ]


def divisor(size: int) -> tuple[int, int, int]:
    """The size, multiplier and shift with which `quotient` is exact below 2^63."""
    shift = (size - 1).bit_length()
    return size, ceil_div(1 << 63 + shift, size), shift


def _axes(axes: tuple[Axis, ...], room: int) -> list[int]:
    words = [word for axis in reversed(axes) for word in (*divisor(axis.size), *axis.strides)]
    return words + [0] * (len(words) // len(axes) * (room - len(axes)))


@functools.lru_cache(maxsize=1024)
def padded_state_bytes(program: Program) -> int:
    """The size of a state as a C struct."""
    sizes = [field.dtype.itemsize for field in program.state]
    end = 0
    for size in sizes:
        end = ceil_div(end, size) * size + size
    return ceil_div(end, max(sizes)) * max(sizes)


def tile(launch: Launch, card: Card) -> Tiling:
    if not launch.dims:
        return _map(launch, card)
    if (pattern := launch.plan.contraction) and (tiling := _contraction(launch, card, pattern)):
        return tiling
    sizes = [dtype.itemsize for dtype in launch.program.inputs]
    return (_columns if _along_columns(launch.plan, sizes) else _rows)(launch, card)


def _rooms(kept: int, reduced: int) -> tuple[int, int]:
    """The axes that a kernel is built for. Nearly all plans share two builds."""
    return max(4, ceil_pow2(kept)), 1 if reduced == 1 else max(4, ceil_pow2(reduced))


def _with_vectors(
    launch: Launch, skeleton: Literal["rows", "columns", "map"], most: int
) -> tuple[Variant, bool]:
    """A variant with vectors of at most `most` elements, and whether any input is dense in them."""
    program, plan = launch.program, launch.plan
    rows = skeleton == "rows"
    *outer, along = plan.reduced if rows else plan.kept
    others = [*outer, *(plan.kept if rows else plan.reduced)]
    starts = [launch.start, along.size if outer else 0] if rows else []

    def longest(sizes: list[int]) -> int:
        # Loads are at most 16 bytes, and those that are in flight must fit in registers.
        return min(
            most, 16 // max(sizes), floor_pow2((128 if skeleton == "map" else 32) // sum(sizes))
        )

    def access(k: int) -> str:
        if k in computed:
            return "Strided"
        aligned = not any(axis.strides[k] % vector for axis in others)
        if along.strides[k] == 1 and aligned:
            return "Dense"
        return "Strided" if along.strides[k] else "Broadcast"

    # An input that is computed is not loaded, so it must not shorten the vectors of the others.
    computed = program.offset_inputs
    sizes = [1 if k in computed else dtype.itemsize for k, dtype in enumerate(program.inputs)]
    vector = longest([size for k, size in enumerate(sizes) if along.strides[k]] or sizes)
    ways = tuple(map(access, range(len(sizes))))
    wide = "Dense" in ways and not any(start % vector for start in starts)
    if not wide or vector == 1:  # the ways do not matter, so take the commonest build
        vector = longest(sizes)
        ways = tuple("Strided" if k in computed else "Dense" for k in range(len(sizes)))
    threads = min(THREADS, floor_pow2(SHARED_BYTES // padded_state_bytes(program)))
    rooms = _rooms(len(plan.kept), len(plan.reduced))
    return Variant(skeleton, threads, vector, *rooms, ways), wide or vector == 1


def _along_columns(plan: Plan, sizes: list[int]) -> bool:
    """Whether neighbouring outputs read closer memory than neighbouring elements do."""
    inner, reduced = plan.kept[-1], plan.reduced[-1]
    pairs = list(zip(inner.strides[: len(sizes)], reduced.strides, strict=False))
    # An input that is broadcast along either axis is small, and stays in cache.
    large = [pair for pair in pairs if all(pair)] or [pair for pair in pairs if pair[0]] or pairs
    across, along = (max(strides) or math.inf for strides in zip(*large, strict=True))
    # Narrower than a vector, columns are better read as rows that share their cache lines.
    return across < along and inner.size * max(sizes) >= 16


def _rows(launch: Launch, card: Card) -> Tiling:
    plan, span = launch.plan, ceil_pow2(launch.length)
    variant, wide = _with_vectors(launch, "rows", 16)
    lanes = min(LANES, ceil_div(span, LOADS * variant.vector))
    lanes = 1 if lanes == 1 else max(lanes, LOADS)
    size = lanes * LOADS * variant.vector
    most = min(variant.threads // LANES, ceil_div(span, size))
    # Groups share a row to keep each walk short, and more of them if rows are too few.
    idle = card.limits.width * variant.threads // (LANES * plan.outputs)
    groups = min(most, max(ceil_div(span, 8 * size), floor_pow2(idle)))
    tiles = ceil_div(plan.outputs, variant.threads // (lanes * groups))
    return _cut(launch, card, variant, lanes, groups, tiles, size, LANES, wide=wide)


def _columns(launch: Launch, card: Card) -> Tiling:
    plan, inner = launch.plan, launch.plan.kept[-1].size
    # Each of a thread's outputs has a binary counter of its own in registers.
    most = min(8, floor_pow2(64 // padded_state_bytes(launch.program)))
    variant, wide = _with_vectors(launch, "columns", most)
    across = ceil_div(inner, variant.vector)
    vectors = plan.outputs // inner * across
    most = variant.threads // min(LANES, ceil_pow2(vectors))
    groups = min(most, ceil_div(ceil_pow2(launch.length), 2 * LOADS))
    lanes = variant.threads // groups
    tiles, steps = ceil_div(vectors, lanes), 1 << LEVELS["columns"]
    return _cut(
        launch, card, variant, lanes, groups, tiles, LOADS, steps, wide=wide, vectors=across
    )


def _map(launch: Launch, card: Card) -> Tiling:
    plan, inner = launch.plan, launch.plan.kept[-1].size
    most = 16 // max(dtype.itemsize for dtype in launch.program.outputs)
    variant, wide = _with_vectors(launch, "map", most)
    across = ceil_div(inner, variant.vector)
    tiles = ceil_div(plan.outputs // inner * across, variant.threads)
    return _cut(launch, card, variant, variant.threads, 1, tiles, 1, 1, wide=wide, vectors=across)


def _contraction(launch: Launch, card: Card, pattern: Contraction) -> Tiling | None:
    """None if the tile would be mostly empty, or the program does not fit."""
    program, plan, inputs = launch.program, launch.plan, range(len(launch.program.inputs))
    down, across = plan.kept[pattern.rows], plan.kept[pattern.columns]
    state_bytes = padded_state_bytes(program)
    if min(down.size, across.size) < 4 or down.size * across.size < 64 or state_bytes > 64:
        return None
    # Each level of the counter holds a patch of states in registers.
    patch = min(8, floor_pow2(32 // state_bytes))
    height = 2 if patch > 2 else 1
    rows, columns = _SIDE * height, _SIDE * patch // height
    places = {"PerRow": rows, "PerColumn": columns, "PerOutput": rows * columns}
    ways = dict.fromkeys(pattern.column_inputs, "PerColumn")
    ways |= dict.fromkeys(pattern.row_inputs, "PerRow")
    access = tuple(ways.get(k, "PerOutput") for k in inputs)
    sizes = [LOAD_TYPES[dtype].dtype.itemsize for dtype in program.inputs]
    step_bytes = sum((places[way] + 16) * size for way, size in zip(access, sizes, strict=True))
    if step_bytes > SHARED_BYTES:
        return None
    # A step is unrolled, so a long program takes a short one.
    nodes = len(program.lift.nodes) + len(program.combine.nodes)
    depth = min(32, floor_pow2(SHARED_BYTES // step_bytes), max(4, floor_pow2(512 // nodes)))

    rooms = _rooms(len(plan.kept) + 1, len(plan.reduced))
    variant = Variant("contraction", _SIDE**2, patch // height, *rooms, access, height, depth)
    vectors, bands = ceil_div(across.size, columns), ceil_div(down.size, rows)
    tiles = plan.outputs // (down.size * across.size) * vectors * bands
    tiling = _cut(launch, card, variant, _SIDE**2, 1, tiles, depth, 1 << LEVELS["contraction"])
    kept = list(plan.kept)
    if tiling.split.blocks > 1:
        for at, axis in enumerate(kept):
            strides = list(axis.strides)
            strides[len(inputs)] = math.prod(inner.size for inner in kept[at + 1 :])
            kept[at] = Axis(axis.size, tuple(strides))
    tiled = (pattern.rows, pattern.columns)
    batches = [axis for at, axis in enumerate(kept) if at not in tiled]
    order = (*(batches or [Axis(1, down.strides)]), *(kept[at] for at in tiled))
    reduced = plan.reduced[-1].strides
    deep = sum(1 << k for k in inputs if reduced[k] < (across.strides[k] or down.strides[k]))
    return replace(tiling, kept=order, deep=deep, vectors=vectors, bands=bands)


def _cut(
    launch: Launch,
    card: Card,
    variant: Variant,
    lanes: int,
    groups: int,
    tiles: int,
    size: int,
    max_steps: int,
    **fields: Any,
) -> Tiling:
    """Choose the block, given that each group takes `size` positions a step."""
    wanted = min(launch.split(card.limits, tiles).block, ceil_pow2(launch.length))
    steps = min(max_steps, ceil_div(wanted, groups * size))
    block = steps * groups * size
    blocks = ceil_div(launch.length, block)
    scratch = blocks * launch.plan.outputs * launch.program.state_bytes if blocks > 1 else 0
    grid = min(tiles * blocks, card.max_grid)
    split = Split(block, blocks, scratch)
    return Tiling(variant, lanes, groups, steps, tiles, split, grid, launch.plan.kept, **fields)
