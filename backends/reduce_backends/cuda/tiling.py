"""Choosing a tile and a split: pure functions of a launch and a GPU's numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from reduce_kernels.triton.variant import Tile
from reduce_runtime.plugin import (
    Axis,
    Launch,
    Limits,
    Program,
    Split,
    Type,
    ceil_div,
    ceil_pow2,
    floor_pow2,
)

#: The widest load, and the alignment of a tensor that may be read in vectors.
VECTOR_BYTES = 16
#: The least that memory delivers.
SECTOR_BYTES = 32
# Positions within a block are 32-bit.
_LONGEST_BLOCK = 2**29


@dataclass(frozen=True)
class Gpu:
    """What tiling knows of a device. The defaults are for NVIDIA GPUs since Ampere."""

    multiprocessors: int
    lanes: int = 32
    warps: int = 4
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
TINY = Gpu(multiprocessors=1, lanes=4, warps=2, loads=2, depth=2, grid=3)


def _words(program: Program) -> int:
    """The registers that hold one state."""
    return sum(2 if field in (Type.I64, Type.F64) else 1 for field in program.state)


def _any_order(program: Program) -> bool:
    return program.order_free and not program.uses_counts


def _elements_per_thread(program: Program) -> int:
    """How many elements a step may unroll, within the registers and a short compilation."""
    operations = len(program.lift.nodes) + len(program.combine.nodes)
    return max(2, min(floor_pow2(1400 // operations), floor_pow2(128 // _words(program)), 64))


def _outputs_per_thread(program: Program) -> int:
    """Likewise for finish. Each result has a register, and two more for its address."""
    return min(
        1400 // len(program.finish.nodes), 64 // (_words(program) + 3 * len(program.outputs))
    )


def stride(axis: Axis, program: Program) -> float:
    """How far a step along an axis moves the inputs. One that moves none counts as outermost."""
    return max(axis.strides[: len(program.inputs)]) or math.inf


def _is_columns(launch: Launch) -> bool:
    """Whether neighbouring lanes should take neighbouring outputs."""
    plan, program = launch.plan, launch.program
    *outer, axis = plan.reduced
    if outer and axis.size * stride(axis, program) * program.inputs[0].itemsize < SECTOR_BYTES:
        axis = outer[-1]
    return stride(plan.kept[-1], program) < stride(axis, program)


def _vector(launch: Launch, columns: bool) -> int:
    """The most neighbours that one aligned load can take from each input."""
    plan, program = launch.plan, launch.program
    inputs = len(program.inputs)
    *outer, axis = plan.kept if columns else plan.reduced
    if set(axis.strides[:inputs]) != {1}:
        return 1
    others = [*outer, *(plan.reduced if columns else plan.kept)]
    # A vector of columns has a state for each, in every slot of the counter.
    states = floor_pow2((32 if _any_order(program) else 16) // _words(program))
    return math.gcd(
        VECTOR_BYTES // max(dtype.itemsize for dtype in program.inputs),
        _elements_per_thread(program),
        axis.size if columns or outer else 0,
        states if columns else launch.start,
        *(step for other in others for step in other.strides[:inputs]),
    )


def _depth(program: Program, gpu: Gpu, across: int) -> int:
    """As many slots as fit in about 32 registers, but four if they fit in 64."""
    if _any_order(program):
        return 1
    slot = across * _words(program)
    return min(gpu.depth, max(24 // slot, min(4, 64 // slot), 2))


def choose_tile(launch: Launch, gpu: Gpu, aligned: bool) -> Tile:
    """Sizes enter only as powers of two up to the tile's own, so the variants are bounded."""
    plan, program = launch.plan, launch.program
    columns, gathers = _is_columns(launch), len(plan.reduced) > 1
    vector = _vector(launch, columns) if aligned else 1
    across, along = (vector, 1) if columns else (1, vector)

    registers = sum(ceil_div(vector * dtype.itemsize, 4) for dtype in program.inputs)
    loads = min(
        floor_pow2(4 * gpu.loads // registers),
        _elements_per_thread(program) // vector,
        gpu.loads * max(1, (4 if program.simple and not gathers else 2) // vector),
    )
    # Lanes that read neighbouring vectors coalesce best, but then each load costs five levels of
    # shuffles. That is within a GPU's means only for a whole vector and a one-operation combine.
    run = loads if columns else max(1, 4 // vector) if program.simple else 4
    vectors = ceil_pow2(ceil_div(launch.length, along))
    run = min(run, loads, vectors)
    abreast = 1
    if columns:  # wider tiles would be too few to share out evenly
        widest = min(gpu.lanes, 4 * gpu.lanes // across)
        abreast = min(widest, ceil_pow2(plan.kept[-1].size // across))
    spread = min(gpu.lanes // abreast, vectors // run)
    repeats = min(loads // run, vectors // (run * spread))
    if columns:
        abreast = gpu.lanes // spread

    steps = vectors // (repeats * spread * run)
    # Warps that share a row make more programs without a second launch, but meet at a barrier.
    cheap = program.simple and steps >= gpu.warps
    few = plan.outputs < gpu.warps * (gpu.limits.width if cheap else gpu.multiprocessors)
    segments = gpu.warps if steps > 1 and (columns or few) else 1
    ragged = launch.length % along != 0
    masks_cost = ragged or vector == 1 or not program.simple
    reaches_whole_step = steps > 1 or launch.length == vectors * along
    return Tile(
        warps=gpu.warps,
        columns=columns,
        rounds=min(loads // (repeats * run), floor_pow2(_outputs_per_thread(program) // across)),
        repeats=repeats,
        run=run,
        segments=segments,
        groups=gpu.warps * gpu.lanes // (segments * spread * abreast),
        spread=spread,
        abreast=abreast,
        vector=vector,
        depth=_depth(program, gpu, across) if steps > 1 else 0,
        dense=not columns and set(plan.reduced[-1].strides[: len(program.inputs)]) == {1},
        ragged=ragged,
        unmasked=masks_cost and reaches_whole_step and not (program.consumes or gathers),
        wide=(gathers and launch.stop >= 2**31) or (len(plan.kept) > 1 and plan.outputs >= 2**31),
    )


def choose_split(launch: Launch, gpu: Gpu, tile: Tile) -> Split:
    """Blocks that fill the device, and that the tile's counter can join."""
    program, outputs = launch.program, launch.plan.outputs
    tiles, shortest = ceil_div(outputs, tile.outputs), tile.segments * tile.step
    block = ceil_pow2(launch.length)
    if tiles < 12 * gpu.multiprocessors:  # with more, a thin last wave costs less than a launch
        # A few more steps of a merge cost less than a third launch, too.
        floor = 8 * shortest if program.consumes else 1
        block = min(block, max(launch.split(gpu.limits, tiles).block, floor))
    longest = _LONGEST_BLOCK if _any_order(program) else shortest << tile.depth
    block = max(shortest, min(block, longest))
    blocks = ceil_div(launch.length, block)
    return Split(block, blocks, blocks * outputs * program.state_bytes if blocks > 1 else 0)
