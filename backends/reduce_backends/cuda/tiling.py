"""Choosing a tile and a split: pure functions of a job and a GPU's numbers.

Sizes shape a tile only as powers of two up to its own, so the compiled variants are few.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from reduce_backends.cuda.access import VECTOR_BYTES, vectors, widest
from reduce_backends.cuda.job import Job, Walk, extent
from reduce_kernels.triton.variant import Masked, Tile
from reduce_runtime.plugin import Axis, Limits, ceil_div, ceil_pow2, floor_pow2

#: The least that memory delivers.
SECTOR_BYTES = 32
# Positions within a block are 32-bit.
_LONGEST_BLOCK = 2**29
# The scalar operations that a thread's step may unroll, for a compilation of a few seconds.
_UNROLLED = 1400
# The bytes of states for which a contraction is split, so that it can keep its largest tile.
_MOST_SCRATCH = 2**28


@dataclass(frozen=True)
class Gpu:
    """What tiling knows of a device. The defaults are for NVIDIA GPUs since Ampere."""

    multiprocessors: int
    lanes: int = 32
    warps: int = 4
    #: The warps of a program that holds a long row in registers. Each thread then has 128.
    most_warps: int = 16
    #: The most 16-byte loads that a thread has in flight. An H100 needs about 20 KB in flight
    #: per multiprocessor (3 TB/s for 0.8 us, over 132), and eight make 16 KB for each program.
    loads: int = 8
    #: The most slots of the binary counter.
    depth: int = 8
    #: The most programs in one grid.
    grid: int = 2**31 - 1

    @functools.cached_property
    def limits(self) -> Limits:
        """About four waves of programs, so that the last, which may be thin, is short."""
        step_bytes = self.lanes * self.loads * VECTOR_BYTES
        step = step_bytes // 4
        return Limits(
            width=32 * self.multiprocessors,
            tile_bytes=self.warps * step_bytes,
            boundaries=(4 * self.lanes, step, self.warps * step),
        )


#: The simulator's GPU, so small that a few hundred elements loop, split and overflow a grid.
TINY = Gpu(multiprocessors=1, lanes=4, warps=2, most_warps=2, loads=2, depth=2, grid=3)


class Tiling(NamedTuple):
    """A tile, and the kept axes of each of its kept walks, as positions in `Job.kept`."""

    tile: Tile
    groups: tuple[tuple[int, ...], ...]

    def tiles(self, job: Job) -> int:
        """How many tiles cover the rows."""
        kept = job.walks(self.groups)[:-1]
        return math.prod(ceil_div(extent(walk), self.tile.size(w)) for w, walk in enumerate(kept))

    def longest(self, job: Job) -> int:
        """The longest block that a program can join."""
        unbounded = job.traits.any_order and self.tile.depth
        return _LONGEST_BLOCK if unbounded else self.shortest << self.tile.depth

    @property
    def shortest(self) -> int:
        return 1 << self.tile.levels


# Tiles are few, and each works out its properties once.
_tile = functools.cache(Tile)


@functools.cache
def _places(**counts: int) -> str:
    """A letter of `Tile.places` for each doubling: `r=4, l=2, r2=2` gives "rrlr"."""
    return "".join(name[0] * (count.bit_length() - 1) for name, count in counts.items())


def _is_columns(job: Job) -> bool:
    """Whether neighbouring lanes should take neighbouring rows."""
    k = job.streams[0]

    def apart(axis: Axis) -> float:
        return abs(axis.strides[k]) or math.inf

    *outer, axis = job.reduced
    if outer and axis.size * apart(axis) * job.itemsizes[k] < SECTOR_BYTES:
        axis = outer[-1]
    return apart(job.kept[-1]) < apart(axis)


def _elements_per_thread(job: Job) -> int:
    """How many elements a step may unroll, within the registers and a short compilation."""
    if job.traits.holds_rows:
        # Each input that is held takes a register, and so do the state and a temporary.
        held = sum(ceil_div(job.itemsizes[k], 4) for k in job.streams if k < job.inputs)
        most = min(3 * _UNROLLED // job.traits.per_element, 128 // (held + job.traits.words + 1))
    else:
        # Narrow elements arrive faster, so a step's fixed cost must be shared by more of them.
        unrolled = _UNROLLED * (2 if max(job.itemsizes[: job.bounds.start]) < 4 else 1)
        most = min(unrolled // job.traits.per_element, 192 // job.traits.words)
    return max(2, min(floor_pow2(most), 64))


def _rows_per_thread(job: Job) -> int:
    """How many rows a thread may finish. Each takes a register per result and per field."""
    most = _UNROLLED * (1 + (job.length == 1)) // job.traits.per_row
    return floor_pow2(min(most, 64 // (job.traits.words + len(job.stores))))


def _depth(job: Job, gpu: Gpu, rows: int, registers: int = 32) -> int:
    """The counter's slots that fit in these registers. To reach four it may take twice as many."""
    if job.traits.any_order:
        return 1
    slot = rows * job.traits.words
    fit = max(registers // slot, min(4, 2 * registers // slot))
    return min(gpu.depth, max(min(fit, _UNROLLED // job.traits.per_combine), 2))


def _step(job: Job, gpu: Gpu, walks: Sequence[Walk], along: int, limit: int) -> tuple[int, int]:
    """The elements of a vector along a walk, and how many vectors a thread takes in a step."""
    streams, elements = job.streams, _elements_per_thread(job)
    most = min(VECTOR_BYTES // max(job.itemsizes[k] for k in streams), elements, limit)
    vector = max(vectors(job, walks, along, k, most)[0] for k in streams)
    registers = sum(ceil_div(vector * job.itemsizes[k], 4) for k in streams if k < job.inputs)
    loads = min(
        floor_pow2(4 * gpu.loads // max(registers, 1)),
        elements // vector,
        gpu.loads * max(1, (4 if job.traits.simple and len(job.reduced) == 1 else 2) // vector),
    )
    return vector, loads


def _row_tile(job: Job, gpu: Gpu) -> Tiling:
    """Lanes take neighbouring vectors of a row."""
    groups = (tuple(range(len(job.kept))),)
    vector, loads = _step(job, gpu, job.walks(groups), 1, VECTOR_BYTES)
    length = ceil_pow2(ceil_div(job.length, vector))  # in vectors
    # Lanes that read neighbouring vectors coalesce best, but then each load costs five levels of
    # shuffles. That is within a GPU's means only for a whole vector and a one-operation combine.
    run = max(1, 4 // vector) if job.traits.simple or job.traits.holds_rows else max(4, vector)
    run = min(run, loads, length)
    lanes = min(gpu.lanes, length // run)
    repeats = min(loads // run, length // (run * lanes))
    steps = length // (repeats * lanes * run)

    if job.traits.scans:
        sharing = min(steps, gpu.warps) if job.rows < 16 * gpu.multiprocessors else 1
    elif job.traits.holds_rows:
        sharing = min(steps, gpu.most_warps)
        if steps > sharing:  # the counter and the second copy of the loads need registers too
            repeats = ceil_div(repeats, 2)
            loads = repeats * run
    else:
        # Warps that share a row make more programs without a second launch, but meet at a
        # barrier, and one whose segment lies past the row's end cannot leave early.
        filled = 8 * job.length > 7 * length * vector and job.traits.simple and steps >= gpu.warps
        few = gpu.warps * (gpu.limits.width if filled else gpu.multiprocessors)
        long = steps > 1 << _depth(job, gpu, 1) and not job.traits.any_order
        sharing = min(steps, gpu.warps) if job.rows < few or long else 1
    place = "w" if job.traits.scans or steps == sharing else "s"
    rounds = min(loads // (repeats * run), _rows_per_thread(job))
    places = (
        _places(l=gpu.lanes // lanes, w=max(gpu.warps // sharing, 1), r=rounds),
        _places(r=vector * run, l=lanes, r2=repeats, **{place: sharing}),
    )
    return Tiling(_tile(places, 1, _depth(job, gpu, 1) if steps > sharing else 0), groups)


def _column_tile(job: Job, gpu: Gpu) -> Tiling:
    """Lanes take neighbouring vectors of the innermost kept axis. A map is tiled like this."""
    groups = (tuple(range(len(job.kept))),)
    # A vector of columns has a state for each, in every slot of the counter.
    limit = floor_pow2((32 if job.traits.any_order or job.length == 1 else 24) // job.traits.words)
    vector, loads = _step(job, gpu, job.walks(groups), 0, limit)

    length = ceil_pow2(job.length)
    run = min(loads, length)
    # Wider tiles would be too few to share out evenly.
    abreast = min(
        gpu.lanes, 4 * gpu.lanes // vector or 1, ceil_pow2(ceil_div(job.kept[-1].size, vector))
    )
    lanes = min(gpu.lanes // abreast, length // run)
    steps = length // (lanes * run)
    sharing = min(steps, gpu.warps)
    place = "w" if job.traits.scans or steps == sharing else "s"
    rounds = min(loads // run, max(_rows_per_thread(job) // vector, 1), 4)
    places = (
        _places(r=vector, l=gpu.lanes // lanes, w=gpu.warps // sharing, r2=rounds),
        _places(r=run, l=lanes, **{place: sharing}),
    )
    depth = _depth(job, gpu, vector) if steps > sharing else 0
    return Tiling(_tile(places, 0, depth), groups)


def _square_tile(job: Job, gpu: Gpu, rows: Sequence[int], columns: Sequence[int]) -> Tiling:
    """Each thread holds a block of results, across two kept walks, and all its reduced elements.

    In a contraction a thread's every load then serves a side of that block. Threads get their
    operands from the L1 cache, which on these GPUs is the same memory as shared memory.
    """
    batch = tuple(k for k in range(len(job.kept)) if k not in (*rows, *columns))
    # Programs that differ in the last walk run together, and share the other's operand in L2.
    long, short = sorted((rows, columns), key=lambda group: -extent([job.kept[k] for k in group]))
    groups = tuple(tuple(group) for group in (batch, long, short) if group)
    *_, long_walk, short_walk, reduced = job.walks(groups)
    few = ceil_pow2(extent(short_walk))

    elements = 2 * min(_UNROLLED // job.traits.per_element, 64 // job.traits.words)
    block = floor_pow2(min(16 // job.traits.words, elements // 2, 2 * _rows_per_thread(job)))
    splits = ceil_div(job.length, gpu.loads << gpu.depth)
    scratch = (splits + 1) * job.rows * 4 * job.traits.words  # a bias also needs the whole sums
    if splits > 4 or (splits > 1 and scratch > _MOST_SCRATCH):
        block = min(block, 8)  # which leaves registers for a counter of twice the depth
    narrow = min(floor_pow2(math.isqrt(block)), few)
    wide = min(block // narrow, 4)
    step = min(floor_pow2(elements // block), gpu.loads, ceil_pow2(job.length))
    big = job.streams[0]
    if few <= 8 and reduced[-1].strides[big] == 1 and job.length >= step * gpu.lanes:
        # Bound by reading the long operand, so lanes must take neighbouring vectors of it.
        places = (
            _places(w=gpu.warps, r=min(wide, 2)),
            _places(r=narrow),
            _places(r=step, l=gpu.lanes),
        )
        fastest = len(groups)
    else:
        # Neighbouring lanes take the walk that a factor's memory runs along, if there is one. On
        # an H100, a matmul takes 1.7 times as long if each of them reads another cache line.
        factors = [k for k in range(job.inputs) if reduced[-1].strides[k]]
        dense = [any(w[-1].strides[k] == 1 for k in factors) for w in (long_walk, short_walk)]
        across, side = dense == [False, True], floor_pow2(math.isqrt(gpu.lanes))
        lanes = min(few // narrow, gpu.lanes // side if across else side)
        warps = min(few // (narrow * lanes), floor_pow2(math.isqrt(gpu.warps)))
        places = (
            _places(r=wide, l=gpu.lanes // lanes, w=gpu.warps // warps),
            _places(r=narrow, l=lanes, w=warps),
            _places(r=step),
        )
        fastest = len(groups) - 2 + across
    tile = _tile(("",) * bool(batch) + places, fastest)
    if job.length > tile.step:
        deep = replace(gpu, depth=gpu.depth * (1 + (job.length > tile.step << gpu.depth)))
        tile = replace(tile, depth=_depth(job, deep, tile.run(-3) * tile.run(-2), 128))
    return Tiling(tile, groups)


def _square_axes(job: Job) -> tuple[list[int], list[int]] | None:
    """The two sets of kept axes of a contraction, or of a map that transposes."""
    kept = list(enumerate(job.kept))
    if (pattern := job.contraction) and not job.traits.holds_rows:
        lefts, rights = set(pattern.row_inputs), set(pattern.column_inputs)

        def constant(inputs: set[int]) -> list[int]:
            return [at for at, axis in kept if not any(axis.strides[k] for k in inputs)]

        rows = constant(rights - lefts)
        return rows, [at for at in constant(lefts - rights) if at not in rows]
    if job.length == 1 and job.kept[-1].size >= 8:
        for at, axis in kept[:-1]:
            if axis.size >= 8 and any(axis.strides[k] == 1 for k in job.streams):
                return [at], [len(kept) - 1]
    return None


def _any_tile(job: Job, gpu: Gpu) -> Tiling:
    if axes := _square_axes(job):
        return _square_tile(job, gpu, *axes)
    return (_column_tile if _is_columns(job) else _row_tile)(job, gpu)


def _sliced_tile(job: Job, gpu: Gpu) -> Tiling:
    """The tile of rows that share a slice, after a walk of the axes along which the slices move."""
    own = tuple(k for k, axis in enumerate(job.kept) if job.moves_slices(axis))
    shared = [k for k in range(len(job.kept)) if k not in own]
    within = replace(job, kept=tuple(job.kept[k] for k in shared))
    within.rows = job.rows
    tile, groups = _any_tile(within, gpu)
    groups = tuple(tuple(shared[k] for k in group) for group in groups)
    if not own:
        return Tiling(tile, groups)
    return Tiling(_tile(("", *tile.places), tile.fastest + 1, tile.depth), (own, *groups))


def choose_tile(job: Job, gpu: Gpu) -> Tiling:
    """One of the three kinds of tile, and the masks that the range's length calls for."""
    tiling = (_sliced_tile if job.slices else _any_tile)(job, gpu)
    tile, walks = tiling.tile, job.walks(tiling.groups)
    loads = [widest(job, walks, tile, k) for k in range(job.inputs)]
    vector = max([width for along, width, _, _ in loads if along == tile.reduced], default=1)
    ragged = any(ragged for _, _, ragged, _ in loads)
    grain = 1 if job.length % vector or ragged else vector
    # "last" compiles a second, unmasked copy of a step. That gains nothing if masking is cheap.
    cheap = (
        job.traits.simple
        and not job.contraction
        and grain == vector
        and any(width > 1 for _, width, _, _ in loads)
        and not ragged
    )
    masked: Masked
    any_length = job.slices or (job.is_brief and job.length > 1)
    # If the elements are states, the last may stand for fewer than the others.
    if cheap or job.launches[0].program.consumes:
        masked = "all"
    elif not tile.depth:
        masked = "none" if job.length == tiling.shortest and not any_length else "all"
    elif len(job.reduced) > 1 and not job.contraction:
        masked = "all"
    else:
        masked = "last"
    half = tiling.shortest // 2
    least = half if half < job.length and not (tile.depth or job.slices) else 1
    wide = any(len(walk) > 1 and extent(walk) >= 2**31 for walk in walks)
    grain_levels, ordered = grain.bit_length() - 1, job.slices > 2
    tile = _tile(tile.places, tile.fastest, tile.depth, masked, grain_levels, least, wide, ordered)
    return Tiling(tile, tiling.groups)


def choose_block(job: Job, gpu: Gpu, tiling: Tiling) -> int:
    """Blocks that fill the device, and that the tile's counter can join."""
    launch, tiles = max(job.launches, key=lambda launch: launch.length), tiling.tiles(job)
    block, limits = ceil_pow2(job.length), gpu.limits
    if job.contraction:  # bound by arithmetic, and by registers to two programs at a time
        limits = replace(limits, width=4 * gpu.multiprocessors)
    # With more tiles than this, a half-empty last wave of programs costs less than a second launch.
    if 8 * tiles < 3 * limits.width:
        # In a merge, or if every multiprocessor is busy already, eight steps also cost less.
        busy = launch.program.consumes or 8 * tiles >= limits.width
        floor = 8 * tiling.shortest if busy else 1
        block = min(block, max(launch.split(limits, tiles).block, floor))
    return max(tiling.shortest, min(block, tiling.longest(job)))
