"""The CPU's own walks for scans, groups and masks: how each is tiled, and its table.

No number here changes a bit of any result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from operator import mul

import torch

from reduce_backends.cpu import jit, native
from reduce_backends.cpu.general.tiling import round_up
from reduce_kernels.llvm.builder import CACHE_LINE, WORD
from reduce_kernels.llvm.sequences.groups import BATCH, BLOCK, grouped
from reduce_kernels.llvm.sequences.masks import LOW_LEVELS, masked
from reduce_kernels.llvm.sequences.scan import scan
from reduce_kernels.llvm.sequences.tiles import Form, Table, Tiling
from reduce_kernels.llvm.target import Target
from reduce_runtime.plugin import (
    Axis,
    Backend,
    Groups,
    Kernel,
    Launch,
    Plan,
    Program,
    Scan,
    Tensors,
    ceil_div,
    ceil_pow2,
    floor_pow2,
)

#: The fewest elements that are worth a thread.
_TASK = 1 << 15
#: The bytes of one level of a tile's stack, so that the busy levels stay in the first cache.
_SLOT_BYTES = 4096
#: The fewest selected elements that a mask folds at once.
_BLOCK = 1024
#: Groups may take this many bytes of scratch, however few the elements are.
_AMPLE = 800_000
#: With fewer neighbours than this, a vector is better filled in the other direction.
_FEW = 6


class _Layout:
    """A plan as the walks see it. `rows` is the kept axis that tiles are cut from."""

    def __init__(
        self,
        launch: Launch,
        dtypes: tuple[torch.dtype, ...],
        kept: Sequence[Axis],
        reduced: Sequence[Axis],
        across: bool,
        lanes: int,
    ) -> None:
        self.launch, self.length, self.state_bytes = (
            launch,
            launch.length,
            launch.program.state_bytes,
        )
        self.dtypes, self.reduced, self.across, self.lanes = dtypes, reduced, across, lanes
        *self.others, self.rows = kept
        self.outer = math.prod([axis.size for axis in self.others])
        strides = (self.rows if across else reduced[-1]).strides
        self.gaps = tuple([stride if -2 < stride < 2 else None for stride in strides])
        #: From each operand's address to its first element.
        self.starts = [0] * len(dtypes)

    def threads(self, available: int, extra: int = 0) -> int:
        """How many are worth waking, for the elements and `extra` more in each row."""
        return min(available, self.outer * self.rows.size * (self.length + extra) // _TASK) or 1

    def tile(self, threads: int, shortest: int = 1) -> int:
        """The rows of a tile, which stay at least `shortest` vectors to share out the work."""
        share = ceil_div(self.rows.size, ceil_div(threads, self.outer))
        if not self.across:
            return min(share, _TASK // 4 // self.length) or 1
        most = max(self.lanes, _SLOT_BYTES // self.state_bytes)
        if None in self.gaps[: len(self.launch.program.inputs)]:
            most = self.lanes * max(1, 64 // self.length)  # each lane is its own stream
        size = min(most, max(share, shortest * self.lanes))
        return round_up(ceil_div(self.rows.size, ceil_div(self.rows.size, size)), self.lanes)

    def tiles(self, tile: int) -> int:
        return self.outer * ceil_div(self.rows.size, tile)

    def table(
        self, walk: int, threads: int, tiling: Tiling, scratch: Sequence[int], helped: bool = False
    ) -> native.Table:
        """`scratch` is a worker's words, shared states and states for each helper.

        The threads share out the tiles, or if `helped` all work on one tile after another.
        """
        tile, rows, widths = tiling.tile, self.rows, [dtype.itemsize for dtype in self.dtypes]
        tiles, pieces = self.tiles(tile), ceil_div(self.length, tiling.piece)
        workers = 1 if helped else min(threads, tiles)
        helpers = threads if workers == 1 else 1
        words_bytes = round_up(WORD * scratch[0], CACHE_LINE)
        shared, private = [round_up(n + 2 * self.lanes, CACHE_LINE) for n in scratch[1:]]
        worker_bytes = words_bytes + (shared + helpers * private) * self.state_bytes
        sizes = len(self.reduced), self.length, tiles, workers, helpers, pieces
        table = [*Table(*sizes, words_bytes, shared, private, worker_bytes), *tiling]
        table += *native.params(self.launch), *map(mul, self.starts, widths)
        tiles_of_rows = Axis(ceil_div(rows.size, tile), tuple([tile * s for s in rows.strides]))
        for axis in (rows, *self.reduced[::-1], tiles_of_rows, *self.others[::-1]):
            table += axis.size, *map(mul, axis.strides, widths)
        return native.Table.of(walk, table, workers * worker_bytes)


def _is_across(plan: Plan, program: Program) -> bool:
    """Whether memory runs across the rows, or a row's run is too short to fill a vector."""
    rows, run, inputs = plan.kept[-1], plan.reduced[-1], len(program.inputs)
    nearer = max(rows.strides[:inputs]) < max(run.strides[:inputs])
    return rows.size >= _FEW and (nearer or run.size < _FEW)


class Sequences(Backend):
    """The part of the CPU backend that overrides the defaults for scans, groups and masks."""

    target: Target

    def prepare_scan(self, launch: Launch, reverse: bool) -> Scan:
        program, lanes, length = launch.program, self.target.vector, launch.length
        # The caller's stack is one more operand, whose rows lie along the scanned dim.
        (dim,), shape = launch.dims, launch.shape
        kept = (*shape[:dim], 1, *shape[dim + 1 :])
        stack_strides = [math.prod(kept[d + 1 :]) for d in range(len(shape))]
        stack_strides[dim] = stack_row = math.prod(kept)
        plan = replace(launch, output_strides=(*launch.output_strides, tuple(stack_strides))).plan
        *strides, _ = plan.reduced[0].strides
        last, direction = (length - 1, -1) if reverse else (0, 1)
        run = Axis(length, (*[stride * direction for stride in strides], stack_row))
        dtypes, across = (*program.inputs, *program.outputs, torch.uint8), _is_across(plan, program)
        layout = _Layout(launch, dtypes, plan.kept, [run], across, lanes)
        layout.starts[:-1], gaps = [last * stride for stride in strides], layout.gaps[:-1]
        cheap = len(program.combine.nodes) <= 8 and None not in gaps
        unroll = 4 if cheap and not across and length > 2 * lanes else 1
        walk = jit.address(scan, self.target, program, Form(across, dtypes, (*gaps, None), unroll))

        def prepare(threads: int) -> native.Table:
            threads = layout.threads(threads)
            tile, piece = layout.tile(threads, shortest=16), ceil_pow2(length)
            if layout.tiles(tile) < threads:
                piece = max(floor_pow2(length // (8 * threads)), unroll * lanes)
            slot = tile + lanes if across else 2 * unroll * lanes
            tiling = Tiling(tile, piece, last, direction, slot)
            scratch = 0, length // piece * slot, 64 * slot
            return layout.table(walk, threads, tiling, scratch, helped=piece < length)

        kernel = native.kernel(prepare)

        def run_scan(
            inputs: Tensors, outputs: Tensors, stack: Tensors, position: int, *params: int
        ) -> None:
            fields = [field.data_ptr() for field in stack]
            kernel(inputs, outputs, *(params or launch.params), 0, position, *fields)

        return run_scan

    def prepare_groups(self, groups: Groups) -> Kernel:
        launch, plan, lanes = groups.launch, groups.plan, self.target.vector
        program, key = launch.program, len(launch.program.inputs)
        dtypes = (*program.inputs, groups.key_dtype, *program.outputs)
        if groups.key_dtype == torch.bool:
            if program.order_free or not any(axis.strides[key] for axis in plan.reduced):
                return super().prepare_groups(groups)  # one launch that reads the mask in place
            across = _is_across(plan, program)
            layout = _Layout(launch, dtypes, plan.kept, plan.reduced, across, lanes)
            short = not across and len(plan.reduced) == 1 and launch.length <= _BLOCK
            form = Form(across, dtypes, layout.gaps, short=short)
            walk = jit.address(masked, self.target, program, form)
            return native.kernel(functools.partial(_masked, layout, walk))

        # Rows can be walked together only if they share their keys.
        sharing = [axis for axis in plan.kept if not axis.strides[key] and axis.size > 2]
        rows = (sharing or plan.kept)[-1]
        kept = [*[axis for axis in plan.kept if axis is not rows], rows]
        # A plan drops a dim of one element, but the outputs still step along it.
        strides = [s[launch.dims[0]] for s in groups.input_strides + launch.output_strides]
        run = Axis(launch.length, tuple(strides))
        layout = _Layout(launch, dtypes, kept, [run], bool(sharing), lanes)
        form = Form(layout.across, dtypes, layout.gaps, update=groups.update)
        walk = jit.address(grouped, self.target, program, form)
        return native.kernel(functools.partial(_grouped, layout, walk, groups.size))


def _masked(layout: _Layout, walk: int, threads: int) -> native.Table:
    length, threads, index = layout.length, layout.threads(threads), layout.launch.index_base
    tile = layout.tile(threads)
    if layout.across:
        levels, slot = max(length.bit_length(), LOW_LEVELS), tile + layout.lanes
        scratch = levels * tile // layout.lanes, 0, levels * slot
        return layout.table(walk, threads, Tiling(tile, length, index, slot=slot), scratch)
    # A state for each block is under 1% of the input.
    block = max(_BLOCK, ceil_pow2(128 * layout.state_bytes))
    pieces = 4 * threads if layout.tiles(tile) < threads and length > block else 1
    tiling = Tiling(tile, ceil_div(length, pieces), index, block=block)
    scratch = pieces + 1, ceil_div(length, block), block
    return layout.table(walk, threads, tiling, scratch, helped=pieces > 1)


def _grouped(layout: _Layout, walk: int, size: int, threads: int) -> native.Table:
    length, threads = layout.length, layout.threads(threads, size)
    if layout.across:
        tile, slot, room = layout.rows.size, layout.tile(1), 0
        scratch = 2 * size + length, 0, slot * length.bit_length()
    else:
        tile, slot, most = layout.tile(threads), BATCH, BLOCK + length.bit_length()
        # Few groups get the room that the largest could need, which saves counting them.
        room = most if size * most <= max(length, _AMPLE // layout.state_bytes) else 0
        scratch = 2 * size, size * room or length + most, slot
    helped = layout.tiles(tile) < threads
    block = ceil_div(size, 32 * threads) if helped else size
    # Each part reads all the elements, which pays only where vectors can filter them.
    parts = min(threads, 4) if helped and layout.lanes == 16 else 1
    tiling = Tiling(tile, length, layout.launch.index_base, 1, slot, block, size, parts, room)
    return layout.table(walk, threads, tiling, scratch, helped)
