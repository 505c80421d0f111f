"""From a launch to the kernels that carry it out, one after the other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from reduce_backends.cuda.tiling import Gpu, choose_split, choose_tile, stride
from reduce_backends.scratch import Scratch
from reduce_kernels.triton.lowering import lower, signed
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Axis, Launch, Split, ceil_div


@dataclass(frozen=True)
class Pass:
    """One kernel. It reads the states of the pass before it, if there is one."""

    variant: Variant
    programs: int
    #: The kernel's arguments after `first_program`.
    arguments: tuple[Any, ...]
    #: Where in the scratch each field of its states starts. The last pass has none.
    fields: tuple[int, ...]


def _walk(axes: Sequence[Axis], inputs: int, vector: int, packed: int) -> tuple[Any, ...]:
    """Sizes, then each input's strides, in vectors. `packed` of the last axis share a vector."""
    sizes = (*(axis.size for axis in axes[:-1]), axes[-1].size // packed)
    return sizes, *(tuple(axis.strides[k] // vector for axis in axes) for k in range(inputs))


def _row_major(sizes: Sequence[int], step: int) -> tuple[int, ...]:
    return tuple(step * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))


def _transposed_block(launch: Launch, gpu: Gpu) -> int:
    """If memory runs along an outer reduced axis, the block in which to read it as columns."""
    plan, program = launch.plan, launch.program
    *outer, axis = plan.reduced
    if not outer or program.uses_index or program.consumes or launch.length != plan.reduce:
        return 0
    nearest = min(stride(other, program) for other in outer)
    block = math.gcd(axis.size, 8 * gpu.lanes)
    across = nearest < min(stride(axis, program), stride(plan.kept[-1], program))
    return block if across and block >= gpu.lanes // 2 else 0


def _blocks_as_outputs(launch: Launch, block: int) -> Launch:
    """The launch whose outputs are the states of this one's blocks, as `merging` reads them."""
    plan, inputs = launch.plan, len(launch.program.inputs)
    *outer, axis = plan.reduced
    blocks = Axis(axis.size // block, tuple(step * block for step in axis.strides))
    axes = [*plan.kept, *outer, blocks, Axis(block, axis.strides)]
    shape = tuple(axis.size for axis in axes)
    return replace(
        launch,
        program=launch.program.emitting,
        shape=shape,
        dims=(len(axes) - 1,),
        input_strides=tuple(tuple(axis.strides[k] for axis in axes) for k in range(inputs)),
        output_strides=((*_row_major(shape[:-1], 1), 0),) * len(launch.program.state),
        stop=block,
    )


class Schedule:
    """The passes of a launch. `aligned` says that every input starts at a multiple of 16 bytes."""

    def __init__(self, launch: Launch, gpu: Gpu, aligned: bool) -> None:
        self.passes: list[Pass] = []
        self.scratch = Scratch()
        self._gpu = gpu
        total = launch.elements
        if block := _transposed_block(launch, gpu):
            self.split = Split(block, launch.length // block, 0)
            fields = self.scratch.reserve(launch.program, launch.plan.outputs * self.split.blocks)
            self._add(_blocks_as_outputs(launch, block), block, aligned, fields)
            self._add(launch.merging(self.split), total, True, ())
        else:
            self.split = self._add(launch, total, aligned, ())

    def _add(self, launch: Launch, total: int, aligned: bool, results: tuple[int, ...]) -> Split:
        """`total` is the first launch's `elements`."""
        program, plan, fields = launch.program, launch.plan, results
        tile = choose_tile(launch, self._gpu, aligned)
        split = choose_split(launch, self._gpu, tile)
        inputs, sizes = len(program.inputs), tuple(axis.size for axis in plan.kept)
        strides = list(zip(*(axis.strides[inputs:] for axis in plan.kept), strict=True))
        # A few blocks merge as columns, and many as rows.
        blocks_first = split.blocks < min(plan.outputs, 4 * self._gpu.lanes)
        if split.blocks > 1:
            fields = self.scratch.reserve(program, split.blocks * plan.outputs)
            program = program.emitting
            strides = [_row_major(sizes, 1 if blocks_first else split.blocks)] * len(fields)
        tiles = ceil_div(plan.outputs, tile.outputs)
        arguments = {
            "kept": _walk(plan.kept, inputs, tile.vector, tile.across),
            "reduced": _walk(plan.reduced, inputs, tile.vector, tile.along),
            "placed": (sizes, *strides),
            "block_stride": plan.outputs if blocks_first else 1,
            "tiles": tiles,
            "height": plan.outputs,
            "start": launch.start // tile.along,
            "length": launch.length,
            "steps": split.block // (tile.segments * tile.step),
            "count": launch.count,
            "index": signed(launch.index_base + launch.start),
            "unit": launch.unit,
            "tail": total - (launch.length - 1) * launch.unit,
            "params": tuple(map(signed, launch.params)),
        }
        variant = Variant(lower(program), tile, len(plan.kept), len(plan.reduced))
        self.passes.append(Pass(variant, tiles * split.blocks, tuple(arguments.values()), fields))
        if split.blocks > 1:
            self._add(launch.merging(split, blocks_first=blocks_first), total, True, results)
        return split
