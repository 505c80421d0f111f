"""Launching the walk of `reduce_kernels.llvm.fused`, and telling when it is the best one."""

from __future__ import annotations

import math

from reduce_backends.cpu import jit, native
from reduce_backends.cpu.fused import chains, tiling
from reduce_backends.cpu.fused.table import TableWriter
from reduce_kernels.llvm.fused.walk import run_phases
from reduce_kernels.llvm.target import Target
from reduce_runtime.plugin import Chain, Launch, Split, ceil_div, ceil_pow2

#: Up to this many elements, a call's fixed cost outweighs any walk's.
SMALL = 16384
#: The general walk is faster on rows and on runs that are shorter than these.
SHORT_ROW, SHORT_RUN = 256, 32
#: The contraction is faster on a matrix times a vector that is shorter than this.
SHORT_DOT = 768
#: On Intel it is also faster on longer ones, if the matrix has this many rows to share out.
MANY_ROWS = 256


def can_run(launch: Launch) -> bool:
    """Whether it takes whole rows, has a plain combine, and is no job for the contraction."""
    length = math.prod([launch.shape[dim] for dim in launch.dims])
    if launch.length != length:
        return False
    return length == 1 or (launch.program.padding is not None and not _is_product(launch))


def _is_product(launch: Launch) -> bool:
    """Whether each of several inputs is broadcast, as in a product of matrices."""
    inputs = launch.input_strides
    return len(inputs) > 1 and all(_is_broadcast(launch, strides) for strides in inputs)


def _is_broadcast(launch: Launch, strides: tuple[int, ...]) -> bool:
    return any(size > 1 and not stride for size, stride in zip(launch.shape, strides, strict=True))


def is_best(launch: Launch, target: Target) -> bool:
    """Whether it can run the launch, and no slower than another walk."""
    elements, inputs, lanes = math.prod(launch.shape), launch.input_strides, target.vector
    if not can_run(launch):
        return False
    if elements <= SMALL or launch.length == 1:
        return True
    tiles = tiling.of_job(tiling.Job.of(launch, ()), launch.shape, launch.dims, lanes, 1)
    (rows, row_dim), across = tiles.axes[0], tiles.across
    vector_axis = size, dim = tiles.axes[0] if across else tiles.row[0]
    if tiling.strided(vector_axis, inputs):
        return False
    if len(inputs) > 1 and tiles.has_short_runs:
        return True
    if (tiles.abreast and size >= SHORT_RUN) or any(strides[dim] == 0 for strides in inputs):
        return True
    if across and inputs[1:] and any(_is_broadcast(launch, strides) for strides in inputs):
        return True  # such as a few taps times weights that all channels share
    if not across and rows >= lanes and sorted(not s[row_dim] for s in inputs) == [False, True]:
        # A matrix times a vector. The contraction reads its rows as several streams.
        streams = rows >= MANY_ROWS and not target.is_zen
        return launch.length >= SHORT_DOT and not streams
    if across and elements < tiling.FROM_MEMORY and size >= SHORT_ROW:
        return launch.length >= tiling.SPLIT_LENGTH_ACROSS
    # Where vectors have 8 lanes, the general walk reads long rows as several streams.
    streams = lanes == 8 and elements >= tiling.FROM_MEMORY and len(tiles.row) == 1
    return launch.length >= SHORT_ROW and (across or (size >= SHORT_RUN and not streams))


def table(chain: Chain, target: Target, threads: int) -> native.Table:
    useful = sum([tiling.cost(link.launch) for link in chain.links]) // tiling.WORKER_COST or 1
    writer = TableWriter(target)
    if chain.slices:
        chains.add_slices(writer, chain, chain.slices, min(threads, useful))
    else:
        chains.add_chain(writer, chain, min(threads, useful))
    walk = jit.address(run_phases, target)
    return native.Table.of(walk, [*writer.words, 0], writer.workspace, brief=useful == 1)


def split(launch: Launch, lanes: int, threads: int) -> Split:
    workers = min(threads, tiling.cost(launch) // tiling.WORKER_COST) or 1
    tiles = tiling.of_job(tiling.Job.of(launch, ()), launch.shape, launch.dims, lanes, workers)
    if not tiles.block or launch.length == 1:
        return Split(ceil_pow2(launch.length), 1, 0)
    blocks = ceil_div(launch.length, tiles.block)
    return Split(tiles.block, blocks, blocks * launch.plan.outputs * launch.program.state_bytes)
