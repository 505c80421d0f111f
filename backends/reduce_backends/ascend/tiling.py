"""From a launch and a chip to the numbers that the kernel walks by."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from reduce_backends.ascend import layout
from reduce_backends.ascend.layout import BLOCK_BYTES, REPEAT_LANES, Input, Output, Shape, round_up
from reduce_backends.common.stages import cut
from reduce_kernels.ascendc.lowering import lower
from reduce_kernels.ascendc.source import Variant
from reduce_runtime.plugin import (
    Axis,
    Launch,
    Limits,
    Program,
    Split,
    Unsupported,
    ceil_div,
    ceil_pow2,
    floor_pow2,
)

#: The Unified Buffer of Atlas A2 and A3, and the part of it that Select keeps for itself.
BUFFER_BYTES = 192 * 1024
_SELECT_BYTES = 8 * 1024

# The largest power of two within 255 repeats.
_MAX_LANES = 8192
# RA takes 128 columns, as ATVC does, and more of a short axis; the 8-bit strides allow 512.
_COLUMNS, _MAX_COLUMNS, _MIN_COLUMNS = 128, 512, 8
# Filling the cores never makes a tile's rows shorter than this.
_SHARED_COLUMNS = 32
# Smaller tiles are bound by the start-up of their instructions.
_SMALL_LANES = 256


@dataclass(frozen=True)
class Chip:
    #: Vector cores.
    cores: int
    buffer_bytes: int = BUFFER_BYTES

    @functools.cached_property
    def limits(self) -> Limits:
        # Several tasks to a core, since blocks of a power of two seldom divide evenly.
        tasks = 4 * self.cores if self.cores > 1 else 1
        return Limits(tasks, self.buffer_bytes // 8, boundaries=(8, 64, 1024, 4096))


class Buffers(NamedTuple):
    """The parts of the Unified Buffer: the first two in bytes, the rest in 32-bit lanes."""

    #: One of the two buffers of each queue.
    staged_in: int
    staged_out: int
    #: The lanes' own numbers.
    iota: int
    #: How many inputs are gathered. Each has a register of a tile's size for its offsets.
    gathered: int
    #: One register of a tile, of one side of a level, and of one state for each output.
    tile: int
    operand: int
    slot: int
    #: The binary counter has `levels` states with registers of this size.
    cache_slot: int
    levels: int
    #: Temporaries, shared by lift, combine and finish.
    pool: int

    def total_bytes(self, words: int) -> int:
        tree = self.levels * self.cache_slot + 3 * self.slot + 2 * self.operand + self.tile
        tables = self.iota + self.gathered * self.tile + round_up(self.tile // 32, 8)  # and a mask
        lanes = tables + self.pool + words * tree
        return 2 * (self.staged_in + self.staged_out) + 4 * lanes


@dataclass
class Tiling:
    shape: Shape
    split: Split
    #: Tiles' worth of outputs. A task is one block of one group.
    groups: int
    #: The cores that take them.
    grid: int
    buffers: Buffers
    inputs: list[Input]
    outputs: list[Output]
    #: With strides in bytes, or in elements for an input that is computed. Tiles
    #: lie along the last two kept axes.
    kept: list[Axis]
    reduced: list[Axis]

    blocks_first = True

    @property
    def tasks(self) -> int:
        return self.groups * self.split.blocks

    @property
    def variant(self) -> Variant:
        # Nearly every plan shares the build with the fewest axes.
        return Variant(self.split.blocks > 1, max(8, ceil_pow2(len(self.kept + self.reduced))))

    def words(self, launch: Launch, elements: int) -> list[int]:
        """`Tiling` of device/tiling.h, up to the parameters."""
        shape = self.shape
        minor = shape.width if shape.columns else shape.depth
        last_unit = elements - (launch.length - 1) * launch.unit
        if not launch.program.uses_counts:
            last_unit = launch.unit
        # A product and a shift divide any number below 2 * _MAX_LANES by `run`, within 32 bits.
        run = min(shape.depth, self.reduced[-1].size)
        run_shift = _MAX_LANES.bit_length() + (run - 1).bit_length()
        axes = [(axis.size, *axis.strides) for axis in self.kept + self.reduced]
        return [
            *(shape.columns, shape.width, shape.height, shape.depth),
            *(minor.bit_length() - 1, shape.across.bit_length() - 1),
            *(self.groups, self.split.block, self.split.blocks),
            *(launch.start, launch.length, launch.count, launch.unit, last_unit, launch.index_base),
            *(run, ceil_div(1 << run_shift, run), run_shift, len(self.kept), len(self.reduced)),
            *self.buffers,
            *itertools.chain(*self.inputs, *self.outputs, *axes),
            *[0] * len(axes[0]) * (self.variant.axes - len(axes)),
        ]


@functools.lru_cache(maxsize=1024)
def overflow(program: Program, chip: Chip) -> str | None:
    """Why some launch of a program would not fit the Unified Buffer, or None."""
    # The deepest cache, and an input that has to be gathered. A map has no combine to cache.
    n = 2**56 if any(node.args for node in program.combine.nodes) else 1
    strides = ((64,),) * len(program.inputs), ((0,),) * len(program.outputs)
    worst = Launch(program, torch.device("meta"), (n,), (0,), *strides, 0, n, n)
    try:
        cut(worst, lambda launch, merging: tile(launch, chip, splits=not merging))
    except Unsupported as error:
        return str(error)
    return None


def tile(launch: Launch, chip: Chip, *, splits: bool = True) -> Tiling:
    """The largest tiles that fit. If they split the range, the outputs are the blocks' states.

    Those are laid out for `launch.merging(split, blocks_first=True)`.
    """
    room = chip.buffer_bytes - _SELECT_BYTES
    words = lower(launch.program).words
    for shape, axes in _candidates(launch, chip):
        tiling = _lay_out(launch, chip, splits, shape, axes)
        needed = tiling.buffers.total_bytes(words)
        if needed <= room and tiling.buffers.iota <= _MAX_LANES:
            return tiling
    raise Unsupported(f"its smallest tile takes {needed} bytes of a Unified Buffer of {room}")


def _candidates(launch: Launch, chip: Chip) -> Iterator[tuple[Shape, tuple[int, ...]]]:
    """Tiles from the best to the smallest, each with the kept axes that it lies along."""
    plan, kept = launch.plan, launch.plan.kept
    along = len(kept) - 1
    axes = plan.contraction and (plan.contraction.rows, plan.contraction.columns)
    if not launch.dims and along and kept[along].size < _SMALL_LANES:
        axes = along - 1, along
    if axes:
        yield from ((shape, axes) for shape in _two_axes(launch, *(kept[k].size for k in axes)))
    if kept[along].size * launch.length < _SMALL_LANES:
        along = max(reversed(range(len(kept))), key=lambda k: kept[k].size)
    yield from ((shape, (along,)) for shape in _shapes(launch, chip, kept[along].size))


def _two_axes(launch: Launch, rows: int, columns: int) -> Iterator[Shape]:
    """Tiles with several rows of outputs, as near to cubes as the sizes allow.

    In a contraction, a value that is copied in then serves a whole row or column. In a map, short
    rows share the vector instructions.
    """
    narrowest = BLOCK_BYTES // min(dtype.itemsize for dtype in launch.program.outputs)
    most = [max(ceil_pow2(columns), narrowest), ceil_pow2(launch.length), ceil_pow2(rows)]
    sides, shapes = [narrowest, 1, 2], []
    while math.prod(sides) <= _MAX_LANES:
        across, depth, height = sides
        shapes.append(Shape(False, height * across, depth, height))
        if not (growing := [k for k in range(3) if sides[k] < most[k]]):
            break
        # A map has nothing to reuse, so it takes whole rows first.
        sides[min(growing, key=sides.__getitem__) if launch.dims else growing[0]] *= 2
    return reversed(shapes)


def _shapes(launch: Launch, chip: Chip, outputs: int) -> Iterator[Shape]:
    """Tiles from the largest to the smallest."""
    plan, length = launch.plan, ceil_pow2(launch.length)
    sizes = [_MAX_LANES >> k for k in range(_MAX_LANES.bit_length())]
    inner = plan.pattern.endswith("A")
    if inner and outputs >= _MIN_COLUMNS:
        # Narrower where even a split would leave cores idle.
        blocks = launch.split(chip.limits, ceil_div(plan.outputs, _COLUMNS)).blocks
        share = max(floor_pow2(plan.outputs * blocks // chip.cores), _SHARED_COLUMNS)
        for lanes in sizes[: sizes.index(REPEAT_LANES) + 1]:
            width = min(ceil_pow2(outputs), _MAX_COLUMNS, share, max(_COLUMNS, lanes // length))
            # The cache grows with the width, so a small tile must also be a narrow one.
            width = min(width, lanes // min(length, _MIN_COLUMNS))
            yield Shape(True, width, min(length, lanes // width))
    for lanes in sizes:
        # A few columns share a tile, so that their rows are read once.
        together = min(ceil_pow2(outputs), _MIN_COLUMNS, lanes) if inner else 1
        depth = min(length, lanes // together)
        share = max(plan.outputs // chip.cores, _SMALL_LANES // depth, together)
        yield Shape(False, min(outputs, lanes // depth, share), depth)


def _lay_out(
    launch: Launch, chip: Chip, splits: bool, shape: Shape, axes: tuple[int, ...]
) -> Tiling:
    plan, program = launch.plan, launch.program
    extents = dict(zip(reversed(axes), (shape.across, shape.height), strict=False))
    groups = math.prod(ceil_div(axis.size, extents.get(k, 1)) for k, axis in enumerate(plan.kept))
    limits = Limits(chip.limits.width if splits else 1, chip.limits.tile_bytes, shape.depth)
    split = launch.split(limits, groups)
    first = len(program.inputs)
    kept = list(plan.kept)
    if split.blocks > 1:
        program, stride = program.emitting, 1
        for k, axis in reversed(list(enumerate(kept))):
            kept[k] = Axis(axis.size, axis.strides[:first] + (stride,) * len(program.outputs))
            stride *= axis.size
    kept = [axis for k, axis in enumerate(kept) if k not in axes] + [kept[k] for k in axes]
    if len(kept) == 1:
        kept.insert(0, Axis(1, kept[0].strides))
    reduced = [Axis(a.size, a.strides[:first] + (0,) * len(program.outputs)) for a in plan.reduced]
    dtypes, computed = program.inputs + program.outputs, program.offset_inputs
    sizes = [1 if k in computed else dtype.itemsize for k, dtype in enumerate(dtypes)]
    kept, reduced = (
        [Axis(a.size, tuple(n * size for n, size in zip(a.strides, sizes, strict=True))) for a in x]
        for x in (kept, reduced)
    )

    copied = layout.CopyAxes(kept[-1].size, reduced[-1].size, len(reduced) > 1, launch.start)
    inputs, staged_in = [], 0
    for k, dtype in enumerate(program.inputs):
        strides = kept[-2].strides[k], kept[-1].strides[k], reduced[-1].strides[k]
        if k in computed:
            input, size = layout.computed_layout(staged_in)
        else:
            input, size = layout.input_layout(dtype, *strides, shape, copied, staged_in)
        inputs.append(input)
        staged_in += size
    results, staged_out = [], 0
    for k, dtype in enumerate(program.outputs, first):
        apart = kept[-1].strides[k], plan.outputs * dtype.itemsize  # outputs, and blocks
        output, size = layout.output_layout(dtype, *apart, shape, staged_out)
        results.append(output)
        staged_out += size

    code = lower(program)
    operand = max(round_up(shape.lanes // 2, REPEAT_LANES), shape.slot)
    packing = max(
        shape.slot, *(round_up(shape.width * o.pitch // 4, REPEAT_LANES) for o in results)
    )
    promoted = sum(ceil_div(i.bytes, 4) for i in inputs if i.format or not i.direct)
    lifting = promoted + max(program.uses_index + code.lift.temporaries, *map(_gathering, inputs))
    padding = code.sums and not shape.columns and launch.length % shape.depth > 0
    buffers = Buffers(
        staged_in=staged_in,
        staged_out=staged_out,
        iota=max(shape.lanes, packing),
        gathered=sum(not input.direct for input in inputs),
        tile=shape.lanes,
        operand=operand,
        slot=shape.slot,
        cache_slot=round_up(shape.width, 8),
        levels=(ceil_div(min(split.block, launch.length), shape.depth) - 1).bit_length(),
        pool=max(
            max(lifting, padding) * shape.lanes,
            code.combine.temporaries * operand,
            2 * len(results) * shape.slot + max(code.finish.temporaries * shape.slot, 2 * packing),
        ),
    )
    grid = min(groups * split.blocks, chip.cores)
    return Tiling(shape, split, groups, grid, buffers, inputs, results, kept, reduced)


def _gathering(input: Input) -> int:
    """The registers that device/load.h works in."""
    if input.format == layout.COMPUTED:
        return 3
    return 0 if input.direct else 4 if input.run_pitch else 1
