"""Choosing a tile and a split: pure functions of a launch and a GPU's numbers."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from reduce_kernels.triton.variant import Tile
from reduce_runtime.plugin import (
    Axis,
    Launch,
    Limits,
    Program,
    Split,
    ceil_div,
    ceil_pow2,
    floor_pow2,
)

#: The widest load, and the alignment of a tensor that may be read in vectors.
VECTOR_BYTES = 16
# Positions within a block are 32-bit.
_LONGEST_BLOCK = 2**29


@dataclass(frozen=True)
class Gpu:
    """What tiling knows of a device. The defaults suit every NVIDIA GPU since Ampere."""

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
        """About two waves of programs, each with at least one full step of loads."""
        step = self.lanes * self.loads * VECTOR_BYTES
        elements = step // 4
        return Limits(
            width=16 * self.multiprocessors,
            tile_bytes=self.warps * step,
            boundaries=(4 * self.lanes, elements, self.warps * elements),
        )


def _words(program: Program) -> int:
    """Registers in a state, at most."""
    return sum(ceil_div(field.dtype.itemsize, 4) for field in program.state)


@functools.lru_cache(maxsize=1024)
def _elements_per_thread(program: Program) -> int:
    """How many elements a step may unroll, within the registers and a short compilation."""
    operations = len(program.lift.nodes) + len(program.combine.nodes)
    return max(2, min(floor_pow2(1400 // operations), floor_pow2(128 // _words(program)), 64))


def _stride(axis: Axis, inputs: int) -> float:
    """How far a step moves the inputs that it moves at all."""
    return max(axis.strides[:inputs]) or math.inf


def _vector(launch: Launch, columns: bool) -> int:
    """The most neighbours that one aligned load can take from each input."""
    plan, inputs = launch.plan, launch.program.inputs
    *outer, axis = plan.kept if columns else plan.reduced
    if set(axis.strides[: len(inputs)]) != {1}:
        return 1
    others = [*outer, *(plan.reduced if columns else plan.kept)]
    return math.gcd(
        VECTOR_BYTES // max(dtype.itemsize for dtype in inputs),
        _elements_per_thread(launch.program),
        axis.size if columns or outer else 0,
        0 if columns else launch.start,
        *(stride for other in others for stride in other.strides[: len(inputs)]),
    )


def choose_tile(launch: Launch, gpu: Gpu, aligned: bool) -> Tile:
    """Sizes enter only as powers of two up to the tile's own, so the variants are bounded."""
    plan, program = launch.plan, launch.program
    inputs, gathers = len(program.inputs), len(plan.reduced) > 1
    reduced_stride = _stride(plan.reduced[-1], inputs)
    columns = _stride(plan.kept[-1], inputs) < reduced_stride
    vector = _vector(launch, columns) if aligned else 1
    across, along = (vector, 1) if columns else (1, vector)

    # A load fills at least one register for each input.
    registers = sum(ceil_div(vector * dtype.itemsize, 4) for dtype in program.inputs)
    loads = min(
        floor_pow2(4 * gpu.loads // registers),
        _elements_per_thread(program) // vector,
        gpu.loads * (2 if vector < 4 else 1),
    )
    vectors = ceil_pow2(ceil_div(launch.length, along))
    abreast = min(gpu.lanes, ceil_pow2(plan.kept[-1].size // across)) if columns else 1
    # Lanes that read neighbouring vectors coalesce best, but then each load costs five levels of
    # shuffles. That is within a GPU's means only for a whole vector and a one-instruction combine.
    run = loads if columns else max(1, 4 // vector) if program.simple else 4
    run = min(run, loads, vectors)
    spread = min(gpu.lanes // abreast, vectors // run)
    repeats = min(loads // run, vectors // (run * spread))
    if columns:
        abreast = gpu.lanes // spread

    looped = vectors > repeats * spread * run
    few = plan.outputs < gpu.warps * gpu.multiprocessors
    # Warps that share outputs meet in shared memory, so rows keep theirs apart if they can.
    segments = gpu.warps if looped and (columns or few) else 1
    if not looped:
        depth = 0
    elif program.order_free and not program.uses_counts:
        depth = 1
    else:
        depth = max(2, min(gpu.depth, 32 // (across * _words(program))))
    ragged = launch.length % along != 0
    return Tile(
        warps=gpu.warps,
        columns=columns,
        rounds=loads // (repeats * run),
        repeats=repeats,
        run=run,
        segments=segments,
        groups=gpu.warps * gpu.lanes // (segments * spread * abreast),
        spread=spread,
        abreast=abreast,
        vector=vector,
        depth=depth,
        ragged=ragged,
        unmasked=not (program.consumes or gathers) and (ragged or not program.simple),
        wide=(gathers and launch.stop >= 2**31) or (len(plan.kept) > 1 and plan.outputs >= 2**31),
    )


def choose_split(launch: Launch, gpu: Gpu, tile: Tile) -> Split:
    """Blocks that fill the device, and that the tile's counter can join."""
    program, outputs = launch.program, launch.plan.outputs
    shortest = tile.segments * tile.step
    any_order = program.order_free and not program.uses_counts
    longest = _LONGEST_BLOCK if any_order else shortest << tile.depth
    wanted = launch.split(gpu.limits, ceil_div(outputs, tile.outputs)).block
    if program.consumes:  # a few more steps cost less than a third launch
        wanted = max(wanted, 8 * shortest)
    block = max(shortest, min(wanted, longest, ceil_pow2(launch.length)))
    blocks = ceil_div(launch.length, block)
    return Split(block, blocks, blocks * outputs * program.state_bytes if blocks > 1 else 0)
