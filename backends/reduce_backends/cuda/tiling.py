"""Choosing a tile and a split: pure functions of the work and a GPU's numbers.

Sizes shape a tile only as powers of two up to its own, so the compiled variants are few.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reduce_backends.cuda.access import VECTOR_BYTES, access, vectors
from reduce_backends.cuda.work import Walk, Work, extent
from reduce_kernels.triton.variant import Masked, Tile
from reduce_runtime.plugin import Axis, Limits, ceil_div, ceil_pow2, floor_pow2

#: The least that memory delivers.
SECTOR_BYTES = 32
# Positions within a block are 32-bit.
_LONGEST_BLOCK = 2**29
# The scalar operations that a thread's step may unroll, for a compilation of a few seconds.
_UNROLLED = 1400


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

    @property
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


@dataclass(frozen=True)
class Tiling:
    """A tile, and the kept axes of each of its kept walks, as positions in `Work.kept`."""

    tile: Tile
    groups: tuple[tuple[int, ...], ...]

    def tiles(self, work: Work) -> int:
        """How many tiles cover the rows."""
        kept = work.walks(self.groups)[:-1]
        return math.prod(ceil_div(extent(walk), self.tile.size(w)) for w, walk in enumerate(kept))

    def longest(self, work: Work) -> int:
        """The longest block that a program can join."""
        unbounded = work.any_order and self.tile.depth
        return _LONGEST_BLOCK if unbounded else self.shortest << self.tile.depth

    @property
    def shortest(self) -> int:
        return 1 << self.tile.levels


def _places(**counts: int) -> str:
    """A letter of `Tile.places` for each doubling: `r=4, l=2, r2=2` gives "rrlr"."""
    return "".join(name[0] * (count.bit_length() - 1) for name, count in counts.items())


def _streams(work: Work) -> list[int]:
    """The operands that cover the most memory. The others are broadcast, and stay in cache."""
    axes = work.kept + work.reduced
    sizes = [extent([a for a in axes if a.strides[k]]) for k in range(len(work.itemsizes))]
    return [k for k, size in enumerate(sizes) if size == max(sizes)]


def _is_columns(work: Work) -> bool:
    """Whether neighbouring lanes should take neighbouring rows."""
    k = _streams(work)[0]

    def apart(axis: Axis) -> float:
        return abs(axis.strides[k]) or math.inf

    *outer, axis = work.reduced
    if outer and axis.size * apart(axis) * work.itemsizes[k] < SECTOR_BYTES:
        axis = outer[-1]
    return apart(work.kept[-1]) < apart(axis)


def _elements_per_thread(work: Work) -> int:
    """How many elements a step may unroll, within the registers and a short compilation."""
    if work.holds_rows:
        # Each input that is held takes a register, and so do the state and a temporary.
        held = sum(ceil_div(work.itemsizes[k], 4) for k in _streams(work) if k < work.inputs)
        most = min(3 * _UNROLLED // work.operations.element, 128 // (held + work.words + 1))
    else:
        # Narrow elements leave fewer instructions for each, so a step's own must be spread thinner.
        unrolled = _UNROLLED * (2 if max(work.itemsizes[: work.inputs]) < 4 else 1)
        most = min(unrolled // work.operations.element, 192 // work.words)
    return max(2, min(floor_pow2(most), 64))


def _rows_per_thread(work: Work) -> int:
    """Likewise for the rows' own results. Each has a register, and so has each field."""
    most = _UNROLLED * (1 + (work.length == 1)) // work.operations.row
    return floor_pow2(min(most, 64 // (work.words + len(work.stores))))


def _depth(work: Work, gpu: Gpu, rows: int, registers: int = 32) -> int:
    """The slots that fit in these registers for a thread's rows, but four if twice as many do."""
    if work.any_order:
        return 1
    slot = rows * work.words
    fit = max(registers // slot, min(4, 2 * registers // slot))
    return min(gpu.depth, max(min(fit, _UNROLLED // work.operations.combine), 2))


def _step(work: Work, gpu: Gpu, walks: Sequence[Walk], along: int, widest: int) -> tuple[int, int]:
    """The elements of a vector along a walk, and how many vectors a thread takes in a step."""
    streams, elements = _streams(work), _elements_per_thread(work)
    most = min(VECTOR_BYTES // max(work.itemsizes[k] for k in streams), elements, widest)
    vector = max(vectors(work, walks, along, k, most)[0] for k in streams)
    registers = sum(ceil_div(vector * work.itemsizes[k], 4) for k in streams if k < work.inputs)
    loads = min(
        floor_pow2(4 * gpu.loads // max(registers, 1)),
        elements // vector,
        gpu.loads * max(1, (4 if work.simple and len(work.reduced) == 1 else 2) // vector),
    )
    return vector, loads


def _row_tile(work: Work, gpu: Gpu) -> Tiling:
    """Lanes take neighbouring vectors of a row."""
    groups = (tuple(range(len(work.kept))),)
    vector, loads = _step(work, gpu, work.walks(groups), 1, VECTOR_BYTES)
    length = ceil_pow2(ceil_div(work.length, vector))  # in vectors
    # Lanes that read neighbouring vectors coalesce best, but then each load costs five levels of
    # shuffles. That is within a GPU's means only for a whole vector and a one-operation combine.
    run = max(1, 4 // vector) if work.simple or work.holds_rows else max(4, vector)
    run = min(run, loads, length)
    lanes = min(gpu.lanes, length // run)
    repeats = min(loads // run, length // (run * lanes))
    steps = length // (repeats * lanes * run)

    if work.scans:
        sharing = min(steps, gpu.warps) if work.rows < 16 * gpu.multiprocessors else 1
    elif work.holds_rows:
        sharing = min(steps, gpu.most_warps)
        if steps > sharing:  # the counter and the second copy of the loads need registers too
            repeats = ceil_div(repeats, 2)
            loads = repeats * run
    else:
        # Warps that share a row make more programs without a second launch, but meet at a
        # barrier, and one whose segment lies past the row's end cannot leave early.
        filled = 8 * work.length > 7 * length * vector and work.simple and steps >= gpu.warps
        few = gpu.warps * (gpu.limits.width if filled else gpu.multiprocessors)
        long = steps > 1 << _depth(work, gpu, 1) and not work.any_order
        sharing = min(steps, gpu.warps) if work.rows < few or long else 1
    place = "w" if work.scans or steps == sharing else "s"
    rounds = min(loads // (repeats * run), _rows_per_thread(work))
    places = (
        _places(l=gpu.lanes // lanes, w=max(gpu.warps // sharing, 1), r=rounds),
        _places(r=vector * run, l=lanes, r2=repeats, **{place: sharing}),
    )
    return Tiling(Tile(places, 1, _depth(work, gpu, 1) if steps > sharing else 0), groups)


def _column_tile(work: Work, gpu: Gpu) -> Tiling:
    """Lanes take neighbouring vectors of the innermost kept axis. A map is tiled like this."""
    groups = (tuple(range(len(work.kept))),)
    # A vector of columns has a state for each, in every slot of the counter.
    widest = floor_pow2((32 if work.any_order or work.length == 1 else 24) // work.words)
    vector, loads = _step(work, gpu, work.walks(groups), 0, widest)

    length = ceil_pow2(work.length)
    run = min(loads, length)
    # Wider tiles would be too few to share out evenly.
    abreast = min(
        gpu.lanes, 4 * gpu.lanes // vector or 1, ceil_pow2(ceil_div(work.kept[-1].size, vector))
    )
    lanes = min(gpu.lanes // abreast, length // run)
    steps = length // (lanes * run)
    sharing = min(steps, gpu.warps)
    place = "w" if work.scans or steps == sharing else "s"
    rounds = min(loads // run, max(_rows_per_thread(work) // vector, 1), 4)
    places = (
        _places(r=vector, l=gpu.lanes // lanes, w=gpu.warps // sharing, r2=rounds),
        _places(r=run, l=lanes, **{place: sharing}),
    )
    depth = _depth(work, gpu, vector) if steps > sharing else 0
    return Tiling(Tile(places, 0, depth), groups)


def _square_tile(work: Work, gpu: Gpu, rows: Sequence[int], columns: Sequence[int]) -> Tiling:
    """Each thread holds a block of results, across two kept walks, and all its reduced elements.

    In a contraction a thread's every load then serves a side of that block. Threads get their
    operands from the L1 cache, which on these GPUs is the same memory as shared memory.
    """
    batch = tuple(k for k in range(len(work.kept)) if k not in (*rows, *columns))
    # Programs that differ in the last walk run together, and share the other's operand in L2.
    long, short = sorted((rows, columns), key=lambda group: -extent([work.kept[k] for k in group]))
    groups = tuple(tuple(group) for group in (batch, long, short) if group)
    *_, short_walk, reduced = work.walks(groups)
    few = ceil_pow2(extent(short_walk))

    elements = 2 * min(_UNROLLED // work.operations.element, 64 // work.words)
    block = floor_pow2(min(16 // work.words, elements // 2, 2 * _rows_per_thread(work)))
    if work.length > 4 * (gpu.loads << gpu.depth):  # more than four blocks' states of scratch
        block = min(block, 8)  # which leaves registers for a counter of twice the depth
    narrow = min(floor_pow2(math.isqrt(block)), few)
    wide = min(block // narrow, 4)
    step = min(floor_pow2(elements // block), gpu.loads, ceil_pow2(work.length))
    big = _streams(work)[0]
    if few <= 8 and reduced[-1].strides[big] == 1 and work.length >= step * gpu.lanes:
        # Bound by reading the long operand, so lanes must take neighbouring vectors of it.
        places = (
            _places(w=gpu.warps, r=min(wide, 2)),
            _places(r=narrow),
            _places(r=step, l=gpu.lanes),
        )
        fastest = len(groups)
    else:
        lanes = min(few // narrow, floor_pow2(math.isqrt(gpu.lanes)))
        warps = min(few // (narrow * lanes), floor_pow2(math.isqrt(gpu.warps)))
        places = (
            _places(r=wide, l=gpu.lanes // lanes, w=gpu.warps // warps),
            _places(r=narrow, l=lanes, w=warps),
            _places(r=step),
        )
        fastest = len(groups) - 2
    tile = Tile(("",) * bool(batch) + places, fastest)
    if work.length > tile.step:
        deep = replace(gpu, depth=gpu.depth * (1 + (work.length > tile.step << gpu.depth)))
        tile = replace(tile, depth=_depth(work, deep, tile.run(-3) * tile.run(-2), 128))
    return Tiling(tile, groups)


def _square_axes(work: Work) -> tuple[list[int], list[int]] | None:
    """The two sets of kept axes of a contraction, or of a map that transposes."""
    kept = list(enumerate(work.kept))
    if (pattern := work.contraction) and not work.holds_rows:
        lefts, rights = set(pattern.row_inputs), set(pattern.column_inputs)

        def constant(inputs: set[int]) -> list[int]:
            return [at for at, axis in kept if not any(axis.strides[k] for k in inputs)]

        rows = constant(rights - lefts)
        return rows, [at for at in constant(lefts - rights) if at not in rows]
    if work.length == 1 and work.kept[-1].size >= 8:
        for at, axis in kept[:-1]:
            if axis.size >= 8 and any(axis.strides[k] == 1 for k in _streams(work)):
                return [at], [len(kept) - 1]
    return None


def choose_tile(work: Work, gpu: Gpu) -> Tiling:
    """One of the three kinds of tile, and the masks that the range's length calls for."""
    if axes := _square_axes(work):
        tiling = _square_tile(work, gpu, *axes)
    else:
        tiling = (_column_tile if _is_columns(work) else _row_tile)(work, gpu)
    tile, walks = tiling.tile, work.walks(tiling.groups)
    accesses = [access(work, walks, tile, k) for k in range(work.inputs)]
    vector = max((one.vector for one in accesses if one.along == tile.reduced), default=1)
    grain = 1 if work.length % vector else vector
    # A second copy of the code is worth its compilation if masks cost more than the clamping.
    cheap = (
        work.simple
        and not work.contraction
        and grain == vector
        and max(a.vector for a in accesses) > 1
        and not any(a.ragged for a in accesses)
    )
    masked: Masked
    # If the elements are states, the last may stand for fewer than the others.
    if cheap or work.launches[0].program.consumes:
        masked = "all"
    elif not tile.depth:
        masked = "none" if work.length == tiling.shortest else "all"
    elif len(work.reduced) > 1 and not work.contraction:
        masked = "all"
    else:
        masked = "last"
    half = tiling.shortest // 2
    least = half if half < work.length and not tile.depth else 1
    wide = any(len(walk) > 1 and extent(walk) >= 2**31 for walk in walks)
    tile = replace(tile, masked=masked, grain_levels=grain.bit_length() - 1, least=least, wide=wide)
    return Tiling(tile, tiling.groups)


def choose_block(work: Work, gpu: Gpu, tiling: Tiling) -> int:
    """Blocks that fill the device, and that the tile's counter can join."""
    launch, tiles = max(work.launches, key=lambda launch: launch.length), tiling.tiles(work)
    block, limits = ceil_pow2(work.length), gpu.limits
    if work.contraction:  # bound by arithmetic, and by registers to two programs at a time
        limits = replace(limits, width=4 * gpu.multiprocessors)
    if 8 * tiles < 3 * limits.width:  # with more, a thin last wave costs less than a launch
        # So do a few more steps, in a merge or if every multiprocessor has work already.
        busy = launch.program.consumes or 8 * tiles >= limits.width
        floor = 8 * tiling.shortest if busy else 1
        block = min(block, max(launch.split(limits, tiles).block, floor))
    return max(tiling.shortest, min(block, tiling.longest(work)))
