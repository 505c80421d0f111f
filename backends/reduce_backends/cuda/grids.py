"""From the job of a launch, a chain or a scan to the kernels that carry it out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from reduce_backends.common.stages import Scratch, Stage, cut
from reduce_backends.cuda.access import access
from reduce_backends.cuda.job import Job, Walk, common_pow2, extent, fuse
from reduce_backends.cuda.tiling import Gpu, Tiling, choose_block, choose_tile
from reduce_kernels.triton.lowering import signed
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Axis, Chain, Launch, Split, ceil_div, ceil_pow2

# The split of a grid that is not the stage of a launch.
_UNSPLIT = Split(block=0, blocks=1, scratch_bytes=0)


# With one object for each, a replay has no variant to build and a cache has none to compare.
_variant = functools.cache(Variant)


class Request(NamedTuple):
    """All that the driver is told of a grid, but the addresses."""

    variant: Variant
    programs: int
    #: Those of `Variant.signature` between `first_program` and `scalars`.
    arguments: tuple[Any, ...]
    #: For each link, its two numbers and then its parameters.
    scalars: tuple[tuple[int, ...], ...]

    def with_params(self, params: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        """The scalars, with these parameters for each link in turn."""
        rest = map(signed, params)
        return tuple([(*link[:2], *[next(rest) for _ in link[2:]]) for link in self.scalars])


@dataclass
class Grid:
    """One kernel's programs. Each takes a tile of rows and a `block` of the range."""

    job: Job
    tiling: Tiling
    block: int
    #: What the counts of its elements add up to, if those are states.
    elements: int = 0
    #: As a stage of a launch: how it cuts the launch's range, and lays out the blocks' states.
    split: Split = _UNSPLIT
    blocks_first: bool = False

    @property
    def programs(self) -> int:
        return self.tiling.tiles(self.job) * ceil_div(self.job.length, self.block)

    @property
    def variant(self) -> Variant:
        job, walks, tile = self.job, self.job.walks(self.tiling.groups), self.tiling.tile
        accesses = tuple([access(job, walks, tile, k) for k in range(len(job.itemsizes))])
        inputs, outputs, axes = (
            accesses[: job.inputs],
            accesses[job.inputs :],
            tuple(map(len, walks)),
        )
        links = job.traits.links
        return _variant(tile, axes, inputs, outputs, links, job.stores, job.reverse, job.slices)

    @property
    def request(self) -> Request:
        job, walks = self.job, self.job.walks(self.tiling.groups)
        unit = job.launches[0].unit
        by_walk = [zip(*[axis.strides for axis in walk], strict=True) for walk in walks]
        strides = tuple(zip(*by_walk, strict=True))
        arguments = {
            "sizes": tuple([tuple([axis.size for axis in walk]) for walk in walks]),
            "input_strides": strides[: job.inputs],
            "output_strides": strides[job.inputs :],
            "extents": (*map(extent, walks[:-1]), job.length),
            "start": job.start,
            "span": self.block // self.tiling.tile.segments,
            "block_stride": job.block_stride,
            "unit": unit,
            "tail": self.elements - (job.length - 1) * unit,
        }
        scalars = [
            (launch.count, launch.index_base + abs(job.start), *map(signed, launch.params))
            for launch in job.launches
        ]
        return Request(self.variant, self.programs, tuple(arguments.values()), tuple(scalars))


def _blocks_first(job: Job, gpu: Gpu, blocks: int) -> bool:
    """A few blocks merge as columns, and many as rows."""
    return blocks < min(job.rows, 4 * gpu.lanes)


def _transposed_block(launch: Launch, gpu: Gpu) -> int:
    """If memory runs along an outer reduced axis, the block in which to read it as columns."""
    plan, program, inputs = launch.plan, launch.program, len(launch.program.inputs)
    *outer, axis = plan.reduced
    if not outer or program.uses_index or program.consumes or launch.length != plan.reduce:
        return 0

    def stride(axis: Axis) -> float:
        return max(axis.strides[:inputs]) or math.inf

    across = min(map(stride, outer)) < min(stride(axis), stride(plan.kept[-1]))
    return common_pow2(8 * gpu.lanes, axis.size) if across and not plan.contraction else 0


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


def launch_stages(whole: Job, gpu: Gpu) -> tuple[list[Stage[Grid]], Scratch]:
    (launch,), inputs, aligned = whole.launches, whole.inputs, whole.aligned
    elements, states = launch.elements, (True,) * len(launch.program.state)

    def tile(launch: Launch, merging: bool) -> Grid:
        block = _transposed_block(launch, gpu)
        while block >= max(gpu.lanes // 2, 2):
            job = Job.for_launch(_blocks_as_outputs(launch, block), aligned[:inputs] + states)
            tiling = choose_tile(job, gpu)
            if block <= tiling.longest(job):
                split = Split(block, launch.length // block, 0)
                return Grid(job, tiling, max(block, tiling.shortest), split=split)
            block //= 2
        job = Job.for_launch(launch, states + aligned[inputs:]) if merging else whole
        tiling = choose_tile(job, gpu)
        block = choose_block(job, gpu, tiling)
        blocks = ceil_div(launch.length, block)
        blocks_first = _blocks_first(job, gpu, blocks)
        if blocks > 1:
            job = job.emitting(blocks, blocks_first)
        return Grid(job, tiling, block, elements, Split(block, blocks, 0), blocks_first)

    return cut(launch, tile)


def whole_rows(job: Job, gpu: Gpu) -> Grid | None:
    """The grid whose programs each take whole rows, if a counter can join those."""
    tiling = choose_tile(job, gpu)
    block = max(ceil_pow2(job.length), tiling.shortest)
    return Grid(job, tiling, block) if block <= tiling.longest(job) else None


def _chain_grid(job: Job, gpu: Gpu) -> Grid | None:
    """None if the rows are so long and few that splitting each link is quicker."""
    if (grid := whole_rows(job, gpu)) is None or job.slices:  # those would have to be gathered
        return grid
    if not job.traits.holds_rows:
        return grid if choose_block(job, gpu, grid.tiling) >= job.length else None
    long = grid.block > 8 * grid.tiling.shortest
    return None if long and 2 * grid.programs < gpu.multiprocessors else grid


class Tiled(NamedTuple):
    job: Job
    #: The chain's slot for each of the job's operands.
    slots: tuple[int, ...]
    requests: list[Request]
    scratch: Scratch


def tile_chain(
    chain: Chain, aligned: Sequence[bool], gpu_for: Callable[[Launch], Gpu]
) -> Tiled | None:
    """None if it is better left to the default. `aligned` is for each of the chain's tensors."""
    (first, reads, writes), *others = chain.links
    splits = not (others or chain.temporaries)
    if splits and not chain.slices:
        slots = reads + writes
        job = Job.for_launch(first, tuple([aligned[k] for k in slots]))
    elif fused := fuse(chain, aligned):
        job, slots = fused
        # Only a state that may be padded can stand for a block past its slice's end.
        splits = splits and job.traits.simple and bool(first.dims)
    else:
        return None
    gpu = gpu_for(max(job.launches, key=lambda launch: math.prod(launch.shape)))
    if splits:
        stages, scratch = launch_stages(job, gpu)
        return Tiled(job, slots, [stage.tiling.request for stage in stages], scratch)
    grid = _chain_grid(job, gpu)
    return Tiled(job, slots, [grid.request], Scratch()) if grid else None


def scan_grids(job: Job, reverse: bool, gpu: Gpu) -> list[Grid]:
    """One grid; or three, which write the blocks' states, their nodes and the results; or none,
    if the range is too long for that."""
    (launch,) = job.launches
    if launch.program.uses_index and launch.length >= 2**31:
        return []
    if reverse:  # from the far end, with the strides negated
        (axis,) = job.reduced
        backwards = Axis(axis.size, tuple(-step for step in axis.strides))
        job = replace(job, reduced=(backwards,), start=1 - job.length, reverse=True)
    tiling = choose_tile(job, gpu)
    # A row that would fit on chip is never worth three launches.
    block = max(choose_block(job, gpu, tiling), min(4 * tiling.shortest, tiling.longest(job)))
    before = (job.length - 1) // block  # the blocks that have a node
    if not before:
        return [Grid(job, tiling, block)]

    blocks_first = _blocks_first(job, gpu, before)
    emit = replace(job.emitting(before, blocks_first), length=before * block)
    merge = launch.merging(Split(block, before, 0), blocks_first=blocks_first)
    merge = replace(merge, program=merge.program.emitting, output_strides=merge.input_strides)
    nodes = whole_rows(Job.for_launch(merge, (True,) * 2 * len(emit.stores), "nodes"), gpu)
    if nodes is None:
        return []

    def with_nodes(original: tuple[Any, ...], emitted: tuple[Any, ...]) -> tuple[Any, ...]:
        """One entry for each input, each field of the nodes, and each output."""
        return emitted + original[job.inputs :]

    def axes(original: Walk, emitted: Walk) -> Walk:
        pairs = zip(original, emitted, strict=True)
        return tuple(Axis(a.size, with_nodes(a.strides, b.strides)) for a, b in pairs)

    job = replace(
        job,
        itemsizes=with_nodes(job.itemsizes, emit.itemsizes),
        aligned=with_nodes(job.aligned, emit.aligned),
        kept=axes(job.kept, emit.kept),
        reduced=axes(job.reduced, emit.reduced),
        block_stride=emit.block_stride,
    )
    unmasked = tiling._replace(tile=replace(tiling.tile, masked="none"))
    return [Grid(emit, unmasked, block), nodes, Grid(job, tiling, block)]
