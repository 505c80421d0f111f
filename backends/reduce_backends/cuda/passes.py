"""From a launch to the kernel launches that carry it out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from reduce_backends.cuda.tiling import VECTOR_BYTES, Gpu, choose_split, choose_tile
from reduce_kernels.triton.lowering import lower, signed
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Axis, Launch, ceil_div


@dataclass(frozen=True)
class Pass:
    """One kernel. It reads the states of the pass before it, if there is one."""

    variant: Variant
    programs: int
    #: The kernel's arguments after `first_program`.
    arguments: tuple[Any, ...]
    #: Where in the scratch each field of its states starts. The last pass has none.
    fields: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    passes: tuple[Pass, ...]
    scratch_bytes: int


def _walk(axes: Sequence[Axis], inputs: int, vector: int, packed: int) -> tuple[Any, ...]:
    """Sizes, then each input's strides, in vectors. `packed` of the last axis share a vector."""
    sizes = (*(axis.size for axis in axes[:-1]), axes[-1].size // packed)
    return sizes, *(tuple(axis.strides[k] // vector for axis in axes) for k in range(inputs))


def _row_major(sizes: Sequence[int], stride: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(sizes):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


def schedule(launch: Launch, gpu: Gpu, aligned: bool) -> Schedule:
    """`aligned` says that every input starts at a multiple of 16 bytes."""
    passes, scratch_bytes = [], 0
    # What combine counts. It is not `launch.count`, which only finish need agree with.
    total = launch.length
    if launch.program.consumes:
        total = min(launch.length * launch.unit, launch.count)
    while True:
        program, plan = launch.program, launch.plan
        tile = choose_tile(launch, gpu, aligned)
        split = choose_split(launch, gpu, tile)
        inputs, sizes = len(program.inputs), tuple(axis.size for axis in plan.kept)
        # States lie so that the next pass has the longer of its two axes across its lanes.
        blocks_first = split.blocks < min(plan.outputs, 4 * gpu.lanes)
        fields = []
        if split.blocks > 1:
            program = program.emitting
            strides = [_row_major(sizes, 1 if blocks_first else split.blocks)] * len(program.state)
            for dtype in program.outputs:
                fields.append(scratch_bytes)
                size = split.blocks * plan.outputs * dtype.itemsize
                scratch_bytes += ceil_div(size, VECTOR_BYTES) * VECTOR_BYTES
        else:
            strides = list(zip(*(axis.strides[inputs:] for axis in plan.kept), strict=True))
        tiles = ceil_div(plan.outputs, tile.outputs)
        arguments = (
            _walk(plan.kept, inputs, tile.vector, tile.across),
            _walk(plan.reduced, inputs, tile.vector, tile.along),
            (sizes, *strides),
            plan.outputs if blocks_first else 1,
            tiles,
            plan.outputs,
            launch.start // tile.along,
            launch.length,
            split.block // (tile.segments * tile.step),
            launch.count,
            signed(launch.index_base + launch.start),
            launch.unit,
            total - (launch.length - 1) * launch.unit,
            tuple(map(signed, launch.params)),
        )
        variant = Variant(lower(program), tile, len(plan.kept), len(plan.reduced))
        passes.append(Pass(variant, tiles * split.blocks, arguments, tuple(fields)))
        if split.blocks == 1:
            return Schedule(tuple(passes), scratch_bytes)
        launch, aligned = launch.merging(split, blocks_first=blocks_first), True
