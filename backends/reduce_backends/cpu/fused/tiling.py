"""How rows are cut into tiles: pure functions from shapes and strides. None changes a bit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from reduce_runtime.plugin import Launch, Program, floor_pow2

#: Fewer operations on elements than this do not repay waking a thread.
WORKER_COST = 100_000
#: Threads take tasks as they come free, so they finish within one task of each other.
TASKS_PER_WORKER = 2
#: The elements of a tile that several passes read. They stay in or near the first-level cache.
CHAIN_TILE = 8192
#: Those of a tile that one pass reads, which only has to be worth a task.
TILE = 32768
#: The elements of neighbouring rows' runs that are read together, as one piece of memory.
RUNS_TILE = 1536
#: The most rows of a tile, with vectors along and across them. These bound a fold's stack.
MOST_ROWS, MOST_LANES = 64, 4096
#: With vectors across rows, a chain's tile needs this many, and must fit the second-level cache.
FEWEST_LANES, SECOND_CACHE_ELEMENTS = 64, 1 << 17
#: A tile that is transposed has at least this many runs, to use the whole of each cache line.
TRANSPOSED_LINES = 16
#: Rows shorter than this are shared out whole, and no block is shorter than a quarter of it.
#: With vectors across rows, blocks are what lies together in memory, so they start sooner.
SPLIT_LENGTH, SPLIT_LENGTH_ACROSS = 1024, 128
#: From this many elements on, an input is taken to come from memory.
FROM_MEMORY = 1 << 21
#: From this length on, a run's ragged end costs little beside the rest.
LONG_RUN = 256
#: From memory, streams of this many elements are read faster side by side than one after another.
STREAM = 2048
#: The elements and the rows of a tile that is read as such streams.
STREAMS_TILE, STREAMS_ROWS = 1 << 17, 2048

#: A size, and the dim whose strides the axis has.
Axis: TypeAlias = "tuple[int, int]"
#: The axis where there is none. Every operand counts as dense along it.
SINGLE: Axis = (1, -1)
#: Per operand, a stride for each dim.
Strides: TypeAlias = "Sequence[tuple[int, ...]]"


class Job(NamedTuple):
    """A program on some operands. The launch gives its parameters, count and first index."""

    launch: Launch
    program: Program
    strides: Strides
    #: See `reduce_kernels.llvm.fused.table.PRIVATE`.
    places: Sequence[int]
    folds: bool

    @classmethod
    def of(cls, launch: Launch, places: Sequence[int]) -> Job:
        strides = launch.input_strides + launch.output_strides
        return cls(launch, launch.program, strides, places, launch.stop > 1)


class Tiles(NamedTuple):
    #: The axes that number the rows, and those within a row. Both list the innermost first.
    axes: list[Axis]
    row: list[Axis]
    across: bool
    rows: int
    #: The part of a row that a task takes, or 0 for all of it.
    block: int = 0
    #: A tile's rows have one slice, and a pass over their elements takes only that.
    sliced: bool = False
    #: That slice has an order, whose runs are usually single elements.
    ordered: bool = False
    #: See `reduce_kernels.llvm.fused.table.Options` for these two.
    abreast: bool = False
    prefetches: bool = True

    @property
    def total(self) -> int:
        return -(-self.axes[0][0] // self.rows) * size_of(self.axes[1:])

    @property
    def has_short_runs(self) -> bool:
        """Whether, across rows, few of a run's elements would lie in a whole and aligned group."""
        return self.across and (self.ordered or (len(self.row) > 1 and self.row[0][0] < 16))


def size_of(axes: Sequence[Axis]) -> int:
    total = 1
    for size, _ in axes:
        total *= size
    return total


def cost(launch: Launch) -> int:
    """About how many operations on elements it takes."""
    program = launch.program
    last = len(program.combine.nodes if launch.stop > 1 else program.finish.nodes)
    return (len(program.lift.nodes) + last) * math.prod(launch.shape)


def merged(shape: Sequence[int], dims: Iterable[int], operands: Strides) -> list[Axis]:
    """Dims, innermost first, with neighbours merged where all the operands' strides allow."""
    axes: list[Axis] = []
    for dim in dims:
        if shape[dim] == 1:
            continue
        if axes:
            size, inner = axes[-1]
            if all(strides[dim] == size * strides[inner] for strides in operands):
                axes[-1] = (size * shape[dim], inner)
                continue
        axes.append((shape[dim], dim))
    return axes or [SINGLE]


def in_memory_order(dims: list[int], operands: Strides) -> list[int]:
    """Innermost first, by the last of the operands that are broadcast along the fewest."""
    if len(dims) < 2:
        return dims
    lead = min(reversed(operands), key=lambda strides: [strides[dim] for dim in dims].count(0))
    return sorted(dims, key=lambda dim: lead[dim] or math.inf)


def row_axes(job: Job, shape: Sequence[int], dims: Sequence[int]) -> list[Axis]:
    order = list(reversed(dims))
    if not job.folds or job.program.order_free:
        order = in_memory_order(order, job.strides)
    return merged(shape, order, job.strides)


def strided(axis: Axis, operands: Strides) -> int:
    """How many operands are neither dense nor broadcast along the axis."""
    size, dim = axis
    return sum([strides[dim] > 1 for strides in operands]) if size > 1 else 0


def _is_better(axis: Axis, other: Axis, operands: Strides, lanes: int) -> bool:
    """Whether vectors along `axis` take fewer operations for an element than along `other`."""
    (size, dim), (other_size, other_dim) = axis, other
    more = -(-size // lanes) / size - -(-other_size // lanes) / other_size
    for strides in operands:  # a strided operand costs about half a vector operation an element
        more += ((size > 1 and strides[dim] > 1) - (other_size > 1 and strides[other_dim] > 1)) / 2
    return more < 0


def _evenly(rows: int, most: int, multiple: int) -> int:
    """The rows in each of about equal tiles."""
    size = -(-rows // -(-rows // max(most, 1)))
    return min(size + -size % multiple, rows)


def _goes_abreast(job: Job, rows: int, row: list[Axis], lanes: int, in_cache: bool) -> bool:
    """Whether a fold along rows is faster on a vector of them at once."""
    program, (run, dim) = job.program, row[0]
    if len(program.inputs) > 1 or program.order_free or program.on_integers:
        return False
    if job.strides[0][dim] != 1 or rows < lanes or (run >= LONG_RUN and -rows % lanes * 8 > rows):
        return False
    # Only processors with 8 lanes have been found to gain by several streams from memory.
    return in_cache or (lanes == 8 and (run >= STREAM or len(row) == 1))


def of_job(job: Job, shape: Sequence[int], dims: Sequence[int], lanes: int, workers: int) -> Tiles:
    """For a launch on its own. A map takes its innermost axis for the row."""
    folds = job.folds
    moving = job.strides[: len(job.program.inputs)] if folds else job.strides
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    axes = merged(shape, in_memory_order(kept, moving), job.strides)
    if folds:
        row = row_axes(job, shape, dims)
    else:
        row, axes = axes[:1], axes[1:] or [SINGLE]
    (rows, _), (run, _), length = axes[0], row[0], size_of(row)
    across = (folds or run < lanes) and _is_better(axes[0], row[0], moving, lanes)

    in_cache = folds and math.prod(shape) < FROM_MEMORY
    abreast = folds and not across and _goes_abreast(job, rows, row, lanes, in_cache)

    whole_lines = False
    if across:
        most = MOST_LANES if folds else CHAIN_TILE // length
    elif strided(row[0], moving):  # neighbouring rows may share cache lines
        most = min(max(RUNS_TILE // run, lanes), MOST_ROWS)
    elif run < length:
        most = min(RUNS_TILE // run, MOST_ROWS)
    elif abreast:
        most, whole_lines = min(STREAMS_TILE // length, STREAMS_ROWS), True
    else:
        most, whole_lines = min(TILE // length, MOST_ROWS if folds else rows), True
    wanted = workers * TASKS_PER_WORKER if workers > 1 else 1
    if across and in_cache:  # each further block is a row of states for another core to fetch
        wanted = workers
    split_length = SPLIT_LENGTH_ACROSS if across and folds else SPLIT_LENGTH
    if wanted > 1 and (whole_lines or length < split_length):
        most = min(most, size_of(axes) // (workers if across else wanted))
    if abreast:
        most = max(most & -lanes, lanes)
    tile_rows = _evenly(rows, most, lanes if across or abreast else 1)
    # The processor's own prefetcher keeps up in a cache and on streams, but not with short runs.
    prefetches = not (in_cache or abreast) or (not across and run < min(length, LONG_RUN))
    tiles = Tiles(axes, row, across, tile_rows, abreast=abreast, prefetches=prefetches)

    block = length
    if wanted > 1 and tiles.total < (wanted if length >= split_length else workers):
        block = max(floor_pow2(length * tiles.total // wanted), split_length // 4)
    if not folds and length * tiles.rows > 2 * TILE:
        block = min(block, floor_pow2(TILE // tiles.rows))
    return tiles._replace(block=block) if block < length else tiles


def worth_expanding(job: Job, tiles: Tiles, lanes: int) -> list[tuple[int, list[int]]]:
    """Small inputs that alone keep the two innermost kept axes from merging into a long one.

    A statistic for each group of a few channels is one. Each comes with the dims that it would
    span, innermost first.
    """
    shape, inputs = job.launch.shape, len(job.program.inputs)
    axes = tiles.axes if job.folds else tiles.row + tiles.axes
    if len(axes) < 2 or axes[0][0] >= 2 * lanes or math.prod(shape) < TILE:
        return []
    (size, inner), (_, outer) = axes[:2]
    lead = next((s for s in job.strides if s[inner] == 1 and s[outer] == size), None)
    if lead is None:
        return []
    found = []
    for k, strides in enumerate(job.strides):
        if strides[outer] != size * strides[inner]:
            both = [d for d, n in enumerate(shape) if n > 1 and 0 < lead[d] < size * axes[1][0]]
            rest = [d for d, n in enumerate(shape) if n > 1 and strides[d] and d not in both]
            spanned = sorted(both, key=lead.__getitem__) + rest[::-1]
            if k >= inputs or k in job.program.offset_inputs:
                return []
            if math.prod([shape[d] for d in spanned]) * 32 > math.prod(shape):
                return []
            found.append((k, spanned))
    return found


def transposed_lines(
    strides: tuple[int, ...], shape: Sequence[int], dims: Sequence[int], rows: Axis
) -> int:
    """How many runs of a row lie side by side, if a tensor's tiles can be transposed. Else 0.

    That needs strided runs, next to those of the next row: a channels-last image's channels.
    """
    (run, inner), *outer = merged(shape, reversed(dims), [strides])
    if run < TRANSPOSED_LINES or strides[inner] < 2:
        return 0
    if rows != SINGLE and strides[rows[1]] == 1:
        return 1
    if len(outer) != 1 or strides[outer[0][1]] != 1:
        return 0
    return outer[0][0] if rows == SINGLE or strides[rows[1]] == outer[0][0] else 0


def of_chain(
    shape: Sequence[int], dims: Sequence[int], tensors: Strides, lanes: int, workers: int
) -> Tiles | None:
    """None if tiles would be too large for a cache, or too few for the threads.

    `tensors` are the strides with which the links read inputs and write outputs.
    """
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    moving = [s for s in tensors if any(s[dim] for dim in dims if shape[dim] > 1)] or tensors
    axes = merged(shape, in_memory_order(kept, moving), tensors)
    row = merged(shape, reversed(dims), moving)
    (run, _), length = row[0], size_of(row)
    lines = max([transposed_lines(strides, shape, dims, axes[0]) for strides in moving])
    across = length == 1 or _is_better(axes[0], row[0], moving, lanes)
    if lines and strided(axes[0], moving) >= strided(row[0], moving):
        across = False
    if across:
        most, multiple = min(max(CHAIN_TILE // length, FEWEST_LANES), MOST_LANES), lanes
    else:
        together = RUNS_TILE // run if run < length else 1
        most = min(max(CHAIN_TILE // length, together), MOST_ROWS)
        multiple = -(-TRANSPOSED_LINES // lines) if lines else 1
    rows = _evenly(axes[0][0], min(most, size_of(axes) // workers), multiple)
    tiles = Tiles(axes, row, across, rows)
    if tiles.total < workers or (across and rows * length > SECOND_CACHE_ELEMENTS):
        return None
    return tiles


def of_slices(
    shape: Sequence[int], dim: int, tensors: Strides, slices: Strides, lanes: int, workers: int
) -> Tiles:
    """For a chain with slices. A tile takes its rows along an axis on which those do not move."""
    kept = in_memory_order([d for d in range(len(shape)) if d != dim], tensors)
    shared = [d for d in kept if not any(strides[d] for strides in slices)]
    axes = merged(shape, shared, tensors)
    axes += merged(shape, [d for d in kept if d not in shared], [*tensors, *slices])
    row = [(shape[dim], dim)]
    across = _is_better(axes[0], row[0], tensors, lanes)
    most = FEWEST_LANES if across else min(CHAIN_TILE // shape[dim], MOST_ROWS)
    rows = _evenly(axes[0][0], min(most, size_of(axes) // workers), lanes if across else 1)
    return Tiles(axes, row, across, rows, sliced=True, ordered=len(slices) > 2)
