"""Writing the table of `reduce_kernels.llvm.fused`, and laying out its workspace."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from reduce_backends.cpu import jit, native
from reduce_backends.cpu.fused import tiling
from reduce_backends.cpu.fused.tiling import LONG_RUN, SINGLE, Axis, Job, Tiles, size_of
from reduce_kernels.llvm.builder import CACHE_LINE
from reduce_kernels.llvm.fused.folds import fold_short_runs, fold_tile
from reduce_kernels.llvm.fused.maps import map_tile
from reduce_kernels.llvm.fused.table import DENSE, PRIVATE, STRIDED, Options, Pass, Phase
from reduce_kernels.llvm.lowering import MOST_INLINE
from reduce_kernels.llvm.target import Target
from reduce_runtime.plugin import (
    BITS_DTYPES,
    LOAD_TYPES,
    Launch,
    Program,
    Reduction,
    program_for,
)

#: How many elements lie between those that are read and those that are prefetched.
AHEAD = 2048
#: A tile of up to this many elements may be prefetched whole.
NEXT_TILE = 16384
#: The vectors that a fold's main loop takes at most.
MOST_VECTORS = 8


class TableWriter:
    def __init__(self, target: Target) -> None:
        self.target, self.lanes = target, target.vector
        self.words: list[int] = []
        #: Bytes that last to the end of the call, that each thread has in this phase, and in all.
        self.shared = self.private = self.workspace = 0
        #: The places that passes of this phase have used, and whose next tile they have prefetched.
        #: They are lists because a set would tie a replay to the places' very values.
        self.touched: list[int] = []
        self.fetched: list[int] = []

    def add_launch(self, launch: Launch, places: Sequence[int], workers: int) -> None:
        shape, dims, job = launch.shape, launch.dims, Job.of(launch, places)
        tiles = tiling.of_job(job, shape, dims, self.lanes, workers)
        for k, spanned in tiling.worth_expanding(job, tiles, self.lanes):
            job = self._expanded(job, k, spanned)
            tiles = tiling.of_job(job, shape, dims, self.lanes, workers)
        self.add(job, tiles, workers)

    def _expanded(self, job: Job, k: int, dims: list[int]) -> Job:
        """Add a phase that writes input k out densely along these dims, and read it from there."""
        launch, dtype = job.launch, job.program.inputs[k]
        shape = [size if dim in dims else 1 for dim, size in enumerate(launch.shape)]
        strides, places = list(job.strides), list(job.places)
        strides[k], places[k] = (
            tuple(dense(shape, dims)),
            self.share(math.prod(shape) * dtype.itemsize),
        )
        ends = [job.strides[k], strides[k]], [job.places[k], places[k]]
        copy = Job(replace(launch, params=()), copying(dtype), *ends, False)
        self.add(copy, tiling.of_job(copy, shape, (), self.lanes, 1), 1)
        return job._replace(strides=strides, places=places)

    def add(self, job: Job, tiles: Tiles, workers: int) -> None:
        """The phase of one launch, or the two of a reduction whose rows are cut into blocks."""
        self.start_phase([job.program] * job.folds, tiles)
        if job.folds and tiles.block:
            self._add_blocks(job, tiles, workers)
        else:
            self.end_phase(self.passes(job, tiles), tiles, workers)

    def _add_blocks(self, job: Job, tiles: Tiles, workers: int) -> None:
        """Each block's states go to scratch, and a second phase folds those."""
        launch, program, strides, places, _ = job
        shape, dims, inputs = list(launch.shape), launch.dims, len(program.inputs)
        blocks, outputs = -(-size_of(tiles.row) // tiles.block), size_of(tiles.axes)
        kept = [dim for dim in range(len(shape)) if dim not in dims]
        layout = dense(shape, tiling.in_memory_order(kept, strides[:inputs]))
        layout[dims[0]] = outputs
        scratch = [self.share(blocks * outputs * field.dtype.itemsize) for field in program.state]
        states = [tuple(layout)] * len(scratch)

        emit = Job(
            launch,
            program.emitting,
            [*strides[:inputs], *states],
            [*places[:inputs], *scratch],
            True,
        )
        self.end_phase(self.one_pass(fold_tile, emit, tiles, outputs), tiles, workers)
        merge = Job(
            launch,
            program.consuming,
            [*states, *strides[inputs:]],
            [*scratch, *places[inputs:]],
            True,
        )
        for dim in dims:
            shape[dim] = blocks if dim == dims[0] else 1
        self.add(merge, tiling.of_job(merge, shape, dims, self.lanes, 1), 1)

    def share(self, size: int) -> int:
        """The place of new memory that lasts to the end of the call."""
        at = self.shared
        self.shared += size + -size % CACHE_LINE
        return ~at

    def keep(self, size: int) -> int:
        """The place of new memory that each thread has for itself, in this phase."""
        at = self.private
        self.private += size + -size % CACHE_LINE
        self.touched.append(~(at | PRIVATE))
        return ~(at | PRIVATE)

    def start_phase(self, folded: Sequence[Program], tiles: Tiles) -> None:
        """Each thread's memory starts with a stack that serves the folds of these programs."""
        self.private, self.touched, self.fetched = 0, [], []
        if folded:
            a_lane_each = tiles.across or tiles.abreast
            states = tiles.rows + self.lanes if a_lane_each else tiles.rows * self.lanes
            levels = max((tiles.block or size_of(tiles.row)).bit_length() + 1, 4)
            levels += self.lanes if tiles.abreast else MOST_VECTORS  # for what waits under it
            self.keep(states * levels * max([program.state_bytes for program in folded]))

    def passes(self, job: Job, tiles: Tiles) -> list[int]:
        """A map; or a fold, and the map that finishes its states."""
        launch, program, strides, places, folds = job
        if not folds:
            return self.one_pass(map_tile, job, tiles)
        inputs = len(program.inputs)
        states = [self.keep(tiles.rows * field.dtype.itemsize) for field in program.state]
        dense = [(1,) * len(strides[0])] * len(states)
        fold = Job(
            launch, program.emitting, [*strides[:inputs], *dense], [*places[:inputs], *states], True
        )
        finish = Job(
            launch,
            program.consuming,
            [*dense, *strides[inputs:]],
            [*states, *places[inputs:]],
            False,
        )
        per_row = Tiles(tiles.axes, [SINGLE], True, tiles.rows)
        body = fold_short_runs if tiles.has_short_runs else fold_tile
        return self.one_pass(body, fold, tiles) + self.one_pass(map_tile, finish, per_row)

    def one_pass(
        self, body: Callable[..., None], job: Job, tiles: Tiles, block_stride: int = 0
    ) -> list[int]:
        """`block_stride` moves the outputs from one block of a row to the next."""
        launch, program, strides, places, folds = job
        axes, row, across, block = tiles.axes, tiles.row, tiles.across, tiles.block
        by_dim = [*zip(*strides, strict=True), (1,) * len(places)]
        (run, inner), inputs = row[0], len(program.inputs)
        kinds = [s if s < STRIDED else STRIDED for s in by_dim[axes[0][1] if across else inner]]
        if folds:
            kinds[inputs:] = [DENSE] * len(program.outputs)
        options = Options(
            across,
            tuple(kinds),
            _vectors(job, tiles),
            sliced=tiles.sliced,
            abreast=tiles.abreast,
            prefetches=tiles.prefetches,
        )
        function = jit.address(body, self.target, program, options)

        ahead, (_, followed) = _prefetching(tiles)
        # Only the first pass to touch a tensor prefetches it.
        fresh = [place not in self.touched for place in places]
        if not any(fresh) and not across and len(row) == 1 and run * tiles.rows <= NEXT_TILE:
            # A pass that finds all in the cache has time to fetch the next tile.
            ahead, followed = tiles.rows, axes[0][1]
            fresh = [place >= 0 and place not in self.fetched for place in places]
            self.fetched += places
        self.touched += places
        lists = [
            *native.params(launch),
            *places,
            *map(operator.mul, by_dim[followed], fresh),
            *by_dim[inner],
        ]
        for _, dim in axes:
            lists += by_dim[dim]
        if block:
            lists += [0] * inputs + [block_stride] * len(program.outputs)
        length = run
        for size, dim in row[1:]:
            lists += (size, *by_dim[dim])
            length *= size
        words = len(Pass._fields) + len(lists)
        record = Pass(
            words, function, length, run, len(row) - 1, ahead, launch.count, launch.index_base
        )
        return [*record, *lists]

    def end_phase(
        self, passes: list[int], tiles: Tiles, workers: int, slices: Sequence[int] = ()
    ) -> None:
        """`slices` are the last fields of `Phase`."""
        sizes = [size for size, _ in tiles.axes]
        rows, sizes[0] = sizes[0], -(-sizes[0] // tiles.rows)
        if tiles.block:
            sizes.append(-(-size_of(tiles.row) // tiles.block))
        words, tasks = len(Phase._fields) + len(sizes) + len(passes), math.prod(sizes)
        workers = min(workers, tasks)
        phase = Phase(
            words,
            tasks,
            workers,
            len(sizes),
            rows,
            tiles.rows,
            tiles.block,
            self.shared,
            self.private,
            *slices,
        )
        self.words += (*phase, *sizes, *passes)
        self.workspace = max(self.workspace, self.shared + workers * self.private)


@functools.cache
def copying(dtype: torch.dtype) -> Program:
    """The program of a map that copies the bits of elements of this width."""
    bits = BITS_DTYPES[dtype.itemsize]
    compute = LOAD_TYPES[bits].dtype
    return program_for(
        Reduction(identity=0, combine=lambda a, b: a, dtype=compute, result_dtype=bits), bits
    )


def dense(shape: Sequence[int], innermost_first: Sequence[int], stride: int = 1) -> list[int]:
    strides = [0] * len(shape)
    for dim in innermost_first:
        strides[dim], stride = stride, stride * shape[dim]
    return strides


def _vectors(job: Job, tiles: Tiles) -> int:
    """More vectors in a turn of a loop hide each other's latency, but take longer to compile."""
    program, (run, _) = job.program, tiles.row[0]
    nodes = len(program.lift.nodes)
    if not job.folds:
        nodes += len(program.finish.nodes)
        finishes = run == 1 and job.launch.dims
        return 1 if finishes or nodes > MOST_INLINE else 4 if nodes < 150 else 2
    if tiles.abreast:
        return 2
    if tiles.across:
        return MOST_VECTORS if len(program.inputs) == 1 or tiles.has_short_runs else 4
    half_empty = run < 4 * LONG_RUN and 0 < run % 128 <= 64
    return MOST_VECTORS if run >= LONG_RUN and nodes < 16 and not half_empty else 4


def _prefetching(tiles: Tiles) -> tuple[int, Axis]:
    """How many steps along which axis lead to what the same loop reads a little later."""
    (rows, _), (run, _) = tiles.axes[0], tiles.row[0]
    if not tiles.across:
        return (1, tiles.row[1]) if len(tiles.row) > 1 and run < 4 * AHEAD else (AHEAD, SINGLE)
    if run == 1 or (run < 32 and rows >= 1024):  # there are no later elements to aim at
        return max(AHEAD // run, 128), SINGLE
    return max(AHEAD // rows, 8), tiles.row[0]
