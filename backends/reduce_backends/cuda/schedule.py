"""From a launch, a chain or a scan to the kernels that carry it out.

`aligned` says for each input and output whether it starts at a multiple of 16 bytes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from reduce_backends.common.stages import Schedule
from reduce_backends.cuda.access import access
from reduce_backends.cuda.tiling import Gpu, Tiling, choose_block, choose_tile
from reduce_backends.cuda.work import Work, extent
from reduce_kernels.triton.lowering import signed
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Axis, Launch, Split, ceil_div, ceil_pow2


@dataclass(frozen=True)
class Grid:
    """One kernel's programs. Each takes a tile of rows and a `block` of the range."""

    work: Work
    tiling: Tiling
    block: int
    #: What the counts of its elements add up to, if those are states.
    elements: int = 0

    @property
    def programs(self) -> int:
        return self.tiling.tiles(self.work) * ceil_div(self.work.length, self.block)

    @cached_property
    def variant(self) -> Variant:
        work, walks, tile = self.work, self.work.walks(self.tiling.groups), self.tiling.tile
        accesses = tuple(access(work, walks, tile, k) for k in range(len(work.itemsizes)))
        return Variant(
            tile=tile,
            axes=tuple(map(len, walks)),
            inputs=accesses[: work.inputs],
            outputs=accesses[work.inputs :],
            links=work.links,
            stores=work.stores,
            reverse=work.reverse,
        )

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those of `Variant.signature` after `first_program`."""
        work, walks = self.work, self.work.walks(self.tiling.groups)
        unit = work.launches[0].unit
        strides = tuple(
            tuple(tuple(axis.strides[k] for axis in walk) for walk in walks)
            for k in range(len(work.itemsizes))
        )
        arguments = {
            "sizes": tuple(tuple(axis.size for axis in walk) for walk in walks),
            "input_strides": strides[: work.inputs],
            "output_strides": strides[work.inputs :],
            "extents": (*map(extent, walks[:-1]), work.length),
            "start": work.start,
            "span": self.block // self.tiling.tile.segments,
            "block_stride": work.block_stride,
            "unit": unit,
            "tail": self.elements - (work.length - 1) * unit,
            "scalars": tuple(
                tuple(map(signed, (each.count, each.index_base + abs(work.start), *each.params)))
                for each in work.launches
            ),
        }
        return tuple(arguments.values())


@dataclass(frozen=True)
class Cut:
    """A stage of a launch, as `Schedule` sees it."""

    grid: Grid
    split: Split
    blocks_first: bool = False


def _blocks_first(work: Work, gpu: Gpu, blocks: int) -> bool:
    """A few blocks merge as columns, and many as rows."""
    return blocks < min(work.rows, 4 * gpu.lanes)


def _transposed_block(launch: Launch, gpu: Gpu) -> int:
    """If memory runs along an outer reduced axis, the block in which to read it as columns."""
    plan, program, inputs = launch.plan, launch.program, len(launch.program.inputs)
    *outer, axis = plan.reduced
    if not outer or program.uses_index or program.consumes or launch.length != plan.reduce:
        return 0

    def stride(axis: Axis) -> float:
        return max(axis.strides[:inputs]) or math.inf

    across = min(map(stride, outer)) < min(stride(axis), stride(plan.kept[-1]))
    return math.gcd(axis.size, 8 * gpu.lanes) if across and not plan.contraction else 0


def _blocks_as_outputs(launch: Launch, block: int) -> Launch:
    """The launch whose outputs are the states of this one's blocks, as `merging` reads them."""
    plan, inputs = launch.plan, len(launch.program.inputs)
    *outer, axis = plan.reduced
    blocks = Axis(axis.size // block, tuple(step * block for step in axis.strides))
    axes = [*plan.kept, *outer, blocks, Axis(block, axis.strides)]
    shape = tuple(axis.size for axis in axes)
    dense = (*(math.prod(shape[k + 1 : -1]) for k in range(len(axes) - 1)), 0)
    return replace(
        launch,
        program=launch.program.emitting,
        shape=shape,
        dims=(len(axes) - 1,),
        input_strides=tuple(tuple(axis.strides[k] for axis in axes) for k in range(inputs)),
        output_strides=(dense,) * len(launch.program.state),
        stop=block,
    )


def schedule(launch: Launch, gpu: Gpu, aligned: tuple[bool, ...]) -> Schedule[Cut]:
    inputs, elements = len(launch.program.inputs), launch.elements
    states = (True,) * len(launch.program.state)

    def cut(launch: Launch, merging: bool) -> Cut:
        block = _transposed_block(launch, gpu)
        while block >= max(gpu.lanes // 2, 2):
            work = Work.of(_blocks_as_outputs(launch, block), aligned[:inputs] + states)
            tiling = choose_tile(work, gpu)
            if block <= tiling.longest(work):
                grid = Grid(work, tiling, max(block, tiling.shortest))
                return Cut(grid, Split(block, launch.length // block, 0))
            block //= 2
        work = Work.of(launch, states + aligned[inputs:] if merging else aligned)
        tiling = choose_tile(work, gpu)
        block = choose_block(work, gpu, tiling)
        blocks = ceil_div(launch.length, block)
        blocks_first = _blocks_first(work, gpu, blocks)
        if blocks > 1:
            work = work.emitting(blocks, blocks_first)
        return Cut(Grid(work, tiling, block, elements), Split(block, blocks, 0), blocks_first)

    return Schedule(launch, cut)


def whole_rows(work: Work, gpu: Gpu) -> Grid | None:
    """The grid whose programs each take whole rows, if a counter can join those."""
    tiling = choose_tile(work, gpu)
    block = max(ceil_pow2(work.length), tiling.shortest)
    return Grid(work, tiling, block) if block <= tiling.longest(work) else None


def chain_grid(work: Work, gpu: Gpu) -> Grid | None:
    """None if the rows are so long and few that splitting each link is quicker."""
    if (grid := whole_rows(work, gpu)) is None:
        return None
    if not work.holds_rows:
        return grid if choose_block(work, gpu, grid.tiling) >= work.length else None
    long = grid.block > 8 * grid.tiling.shortest
    return None if long and 2 * grid.programs < gpu.multiprocessors else grid


def scan_grids(launch: Launch, reverse: bool, gpu: Gpu, aligned: tuple[bool, ...]) -> list[Grid]:
    """One grid; or three, which write the blocks' states, their nodes and the results; or none,
    if the range is too long for that."""
    if launch.program.uses_index and launch.length >= 2**31:
        return []
    work = Work.of(launch, aligned, "scan")
    if reverse:  # from the far end, with the strides negated
        (axis,) = work.reduced
        backwards = Axis(axis.size, tuple(-step for step in axis.strides))
        work = replace(work, reduced=(backwards,), start=1 - work.length, reverse=True)
    tiling = choose_tile(work, gpu)
    # A row that would fit on chip is never worth three launches.
    block = max(choose_block(work, gpu, tiling), min(4 * tiling.shortest, tiling.longest(work)))
    before = (work.length - 1) // block  # the blocks that have a node
    if not before:
        return [Grid(work, tiling, block)]

    blocks_first = _blocks_first(work, gpu, before)
    emit = replace(work.emitting(before, blocks_first), length=before * block)
    merge = launch.merging(Split(block, before, 0), blocks_first=blocks_first)
    merge = replace(merge, program=merge.program.emitting, output_strides=merge.input_strides)
    nodes = whole_rows(Work.of(merge, (True,) * 2 * len(emit.stores), "nodes"), gpu)
    if nodes is None:
        return []

    def with_nodes(own: tuple[Any, ...], emitted: tuple[Any, ...]) -> tuple[Any, ...]:
        return emitted + own[work.inputs :]

    def axes(own: tuple[Axis, ...], emitted: tuple[Axis, ...]) -> tuple[Axis, ...]:
        pairs = zip(own, emitted, strict=True)
        return tuple(Axis(a.size, with_nodes(a.strides, b.strides)) for a, b in pairs)

    work = replace(
        work,
        itemsizes=with_nodes(work.itemsizes, emit.itemsizes),
        aligned=with_nodes(work.aligned, emit.aligned),
        kept=axes(work.kept, emit.kept),
        reduced=axes(work.reduced, emit.reduced),
        block_stride=emit.block_stride,
    )
    unmasked = replace(tiling, tile=replace(tiling.tile, masked="none"))
    return [Grid(emit, unmasked, block), nodes, Grid(work, tiling, block)]
