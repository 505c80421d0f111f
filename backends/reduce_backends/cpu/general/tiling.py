"""How the CPU walks a launch: a pure function from its plan to sizes. None changes a bit."""

from __future__ import annotations

import math
from typing import NamedTuple

from reduce_kernels.llvm.general.table import FOLD, Tiling
from reduce_runtime.plugin import Axis, Launch, Limits, ceil_div, ceil_pow2, floor_pow2

#: A buffer of states, or of copied elements, stays in the first-level cache beside the input
#: that streams through it.
BUFFER_BYTES = 16384
#: Less input than this does not repay waking a thread.
WORKER_BYTES = 65536
#: Threads take tasks as they come free, so they finish within one task of each other.
TASKS_PER_WORKER = 16
#: Beyond this many rows, the cost of walking a tile is already shared thinly enough.
MOST_ROWS = 1024
#: Below this length, threads share out the outputs; blocks would be too short to split.
SPLIT_LENGTH = 512
#: The processor's prefetcher gets up to speed within a row of this size.
LONG_ROW_BYTES = 4096
#: Reading a transposed view pauses after each block, but a line is read to the end of its last.
LONG_BLOCK = 256


class Reading(NamedTuple):
    """How dense rows are best read from memory."""

    #: The processor's own prefetcher runs ahead of each stream, so several keep more in flight.
    streams: int
    #: How far ahead of each stream a pass prefetches.
    ahead_bytes: int
    #: The states that are folded before any is halved, during which nothing is read.
    folded_bytes: int


#: By the lanes of a vector. Each is the fastest found on one processor: Zen 3 and Zen 5.
READING = {8: Reading(4, 512, 65536), 16: Reading(1, 8192, BUFFER_BYTES)}
#: For every other way through memory.
ONE_STREAM = READING[16]


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def limits(threads: int, vector: int) -> Limits:
    step = FOLD * vector
    return Limits(
        width=threads * TASKS_PER_WORKER if threads > 1 else 1,
        tile_bytes=WORKER_BYTES // 2,
        alignment=step,
        boundaries=(FOLD, vector, step // 2, step, BUFFER_BYTES // 4, FOLD * BUFFER_BYTES // 4),
    )


def _part(size: int, parts: int, vector: int) -> int:
    """The size, in whole vectors, of about equal parts."""
    return min(size, round_up(ceil_div(size, parts), vector))


class Tiler:
    """A launch, with the few numbers that every way of tiling it needs."""

    def __init__(self, launch: Launch, vector: int, pushes: bool = False) -> None:
        plan, program = launch.plan, launch.program
        self.launch, self.vector, self.pushes, self.length = launch, vector, pushes, launch.length
        self.kept, self.reduced, self.inputs = plan.kept, plan.reduced, len(program.inputs)
        self.widths = [dtype.itemsize for dtype in program.inputs + program.outputs]
        self.element_bytes = sum(self.widths[: self.inputs])
        #: The states that fill a buffer.
        widest = max(program.state_bytes, self.element_bytes)
        self.states = max(floor_pow2(BUFFER_BYTES // widest), vector)
        size = max(self.element_bytes, 4) * plan.outputs * self.length
        # A long combine makes a thread worth waking sooner.
        self.useful_threads = size * (1 + len(program.combine.nodes) // 16) // WORKER_BYTES or 1
        *outer, run = self.reduced
        self.dense_runs = self._is_dense(run)
        #: Whether memory runs along a reduced axis that is not the innermost.
        self.is_transposed = not self.dense_runs and any(map(self._is_dense, outer))

    def _strides(self, axis: Axis) -> tuple[int, ...]:
        return axis.strides[: self.inputs]

    def _is_dense(self, axis: Axis) -> bool:
        return self._strides(axis).count(1) == self.inputs

    def tile(self, threads: int) -> Tiling:
        workers = min(threads, self.useful_threads)
        tiling = self._columns(workers) or self._prefolded(workers) or self._rows(workers)
        sizes = {tiling.lane_axis: tiling.lanes, tiling.lane_axis - 1: tiling.layers}
        tiles, block = 1, 0
        for number, axis in enumerate(self.kept):
            tiles *= ceil_div(axis.size, sizes.get(number, 1))
        if workers > 1 and tiles < 4 * workers and not tiling.prefold:
            split = self.launch.split(limits(workers, self.vector), tiles)
            block = split.block if split.blocks > 1 else 0
        return tiling._replace(tiles=tiles, block=block) if tiles > 1 or block else tiling

    def _columns(self, workers: int) -> Tiling | None:
        """Vectors run across outputs, wherever that is how memory runs."""
        length, states, vector = self.length, self.states, self.vector
        lane_axis, lanes = len(self.kept) - 1, self.kept[-1]
        if self._strides(lanes).count(1) <= self._strides(self.reduced[-1]).count(1):
            return None
        most = states if length >= FOLD else max(states // ceil_pow2(length), vector)
        parts = ceil_div(lanes.size, most)
        if parts > 1:
            parts = round_up(parts, workers)
        elif lane_axis == 0 and workers > 1:
            # Threads share out the lanes as far as there are too few whole blocks to go round.
            blocks = length // self.launch.split(limits(workers, vector), 1).block
            parts = ceil_div(workers, max(blocks, 1))
        tile_lanes = _part(lanes.size, parts, vector)
        width = round_up(tile_lanes, vector)
        chunk, layers, along = FOLD * floor_pow2(states // width), 1, 0
        # Long rows are streams already. And where rows are few, there are no later ones to aim at.
        if lanes.size * self.element_bytes >= LONG_ROW_BYTES:
            if length < FOLD:
                along = ONE_STREAM.ahead_bytes // length
            elif length < 4 * FOLD or READING[vector].streams > 1:
                along = READING[8].ahead_bytes
        if lane_axis:  # small matrices go several to a tile, which shares the cost of walking it
            layers = min(
                states // (width * max(length // FOLD, FOLD // 2)),
                BUFFER_BYTES // (tile_lanes * length * self.element_bytes),
                self.kept[-2].size // workers,
            )
        ahead, sizes = along or ONE_STREAM.ahead_bytes, (lane_axis, tile_lanes, chunk)
        return Tiling(workers, ahead, *sizes, layers or 1, columns=True, along=along > 0)

    def _rows(self, workers: int) -> Tiling:
        """Vectors run along the reduced axis, which is copied together first if it is not dense."""
        kept, length, vector, step = self.kept, self.length, self.vector, FOLD * self.vector
        run, lane_axis = self.reduced[-1], len(kept) - 1
        if lane_axis and kept[-1].size < vector and length < SPLIT_LENGTH:
            lane_axis = max(range(len(kept)), key=lambda k: kept[k].size)
        lanes, folded = kept[lane_axis], FOLD * self.states
        # Transposing also keeps the piece that it reads, and the next, in that cache.
        copied = BUFFER_BYTES // (2 if self.is_transposed else 1)
        staged = min(folded, max(floor_pow2(copied // self.element_bytes), step))
        # A step that straddles two runs is copied alone, which pays only if such steps are few.
        dense = self.dense_runs and (len(self.reduced) == 1 or run.size >= 4 * step)
        streams, ahead, folded_bytes = READING[vector] if dense else ONE_STREAM
        folded *= folded_bytes // BUFFER_BYTES
        room = folded if dense else staged
        rows = min(room // length, staged // min(floor_pow2(length), step // 2))
        # Lanes that lie between one output's elements should be fetched along with them.
        if max(self._strides(lanes)) < max(map(max, map(self._strides, self.reduced))):
            rows = max(rows, min(vector, room // (ceil_pow2(run.size) if self.dense_runs else 1)))
        if len(kept) == 1 and length < SPLIT_LENGTH:
            rows = min(rows, ceil_div(lanes.size, workers))
        rows = min(rows, MOST_ROWS, lanes.size) or 1
        chunk = ceil_pow2(length) if rows * length <= folded else floor_pow2(folded // rows)
        piece = step if dense else max(floor_pow2(staged // rows), step)
        sizes = lane_axis, rows, chunk
        return Tiling(workers, ahead, *sizes, piece=piece, dense=dense, streams=streams)

    def _prefolded(self, workers: int) -> Tiling | None:
        """A transposed view with long lines. Short ones are quicker to transpose in a copy."""
        plan, program, vector = self.launch.plan, self.launch.program, self.vector
        if not self.is_transposed or self.pushes or self.length != plan.reduce or program.consumes:
            return None
        across = max(k for k, axis in enumerate(plan.reduced) if self._is_dense(axis))
        lines = plan.reduced[across].size
        line = math.prod(axis.size for axis in plan.reduced[across + 1 :])
        # The states of its blocks take under 1% of the input.
        block = max(ceil_pow2(ceil_div(128 * program.state_bytes, self.element_bytes)), 2 * FOLD)
        if line < 2 * block:
            return None
        if line >= 8 * LONG_BLOCK:
            block = max(block, LONG_BLOCK)
        most = max(self.states // 8, vector)
        band = _part(lines, ceil_div(lines, most), vector)
        windows = ceil_div(line + block - 1, block)
        bands = plan.outputs * plan.reduce // (line * lines) * ceil_div(lines, band)
        # Each range of windows reads one window more than it finishes.
        ranges = max(1, min(ceil_div(8 * workers, bands), windows // 16)) if workers > 1 else 1
        ahead = min(4 * READING[vector].ahead_bytes, ONE_STREAM.ahead_bytes)
        tiling = Tiling(workers, ahead, len(plan.kept) - 1, 1, block * self.states)
        windows, piece = ceil_div(windows, ranges), FOLD * vector
        return tiling._replace(
            piece=piece, prefold=block, line=line, lines=lines, band=band, windows=windows
        )
