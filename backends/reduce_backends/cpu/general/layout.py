"""Laying a tiled launch out in memory: the driver's table, and its workspace."""

from __future__ import annotations

from collections.abc import Sequence
from operator import mul

from reduce_backends.cpu import native
from reduce_backends.cpu.general.tiling import Tiler, round_up
from reduce_kernels.llvm.builder import CACHE_LINE, WORD, size_of
from reduce_kernels.llvm.general.table import FOLD, Cursor, Offsets, Passes, Place, Table, Tiling
from reduce_runtime.plugin import ceil_div, floor_pow2

_HEAD_BYTES = sum(map(size_of, (Table, Tiling, Offsets, Passes)))
_PLACE_BYTES, _CURSOR_BYTES = size_of(Place), size_of(Cursor)


def _arrange(sizes: Sequence[int]) -> list[int]:
    """Where buffers of these sizes start, each at a cache line, and then where the last ends."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % CACHE_LINE)
    return offsets


def may_pad(tiler: Tiler, tiling: Tiling) -> bool:
    program = tiler.launch.program
    whole_rows = tiling.dense and len(tiler.reduced) == 1 and not (tiler.pushes or tiling.block)
    return bool(whole_rows) and program.padding is not None and not program.consumes


def _buffers(tiler: Tiler, tiling: Tiling, slot: int) -> tuple[int, int, int]:
    """The most elements that are staged, and states that are folded ahead and worked on."""
    vector, length, block = tiler.vector, tiler.length, tiling.prefold
    step, longest = FOLD * vector, min(tiling.chunk, floor_pow2(length))
    lifted = min(longest, FOLD // 2)
    if tiling.columns:
        return slot * longest, 0, slot * max(longest // FOLD, lifted)
    if block:
        band = round_up(tiling.band, vector)
        work = max(longest // block, block.bit_length() * band)
        return max(step, FOLD * band), 2 * block // FOLD + vector, work
    rows, short = tiling.lanes, min(longest, step // 2)
    in_place = tiling.dense and len(tiler.reduced) == 1
    staged = rows * (short if in_place else max(short, min(tiling.piece, length)))
    # Halving reads vectors in pairs, and so perhaps one row more.
    folded = (rows + 1) * (min(tiling.chunk, length) // step * vector)
    return staged, folded, rows * max(longest // (2 * FOLD), 2 * short // FOLD, lifted)


def _workspace(tiler: Tiler, tiling: Tiling) -> tuple[list[int], list[int], int]:
    """Where each operand is staged, the words of Offsets, and the size of the whole."""
    vector, length, state_bytes = tiler.vector, tiler.length, tiler.launch.program.state_bytes
    block, prefold, widths = tiling.block, tiling.prefold, tiler.widths
    slot = tiling.layers * round_up(tiling.lanes, vector)
    slot_bytes = round_up(slot * state_bytes, CACHE_LINE)
    staged, folded, work = _buffers(tiler, tiling, slot)
    staged = round_up(staged, FOLD * vector)
    # A range needs at most about 2 log2(n) aligned blocks, or half that if it starts at 0.
    most_blocks = min(length, block or length).bit_length() * (2 if tiler.pushes else 1)
    _, *staging, folded, work, slots, carries, worker_bytes = _arrange(
        [
            _PLACE_BYTES + len(widths) * _CURSOR_BYTES,
            *[width * (staged if k < tiler.inputs else slot) for k, width in enumerate(widths)],
            (folded + vector) * state_bytes,
            (work + 2 * vector) * state_bytes,
            (most_blocks + 2) * slot_bytes,
            prefold and prefold.bit_length() * round_up(tiling.band, vector) * state_bytes,
        ]
    )
    cuts = block and length // block + (
        most_blocks if tiler.pushes else (length % block).bit_count()
    )
    prefolded = prefold and (tiling.tiles * round_up(length // prefold, vector) + vector)
    shared = WORD * cuts, tiling.tiles * cuts * slot_bytes, prefolded * state_bytes
    _, *whole, size = _arrange([worker_bytes * tiling.workers, *shared])
    return staging, [folded, work, slots, carries, slot_bytes, worker_bytes, *whole], size


def _operand(tiler: Tiler, tiling: Tiling, k: int, staging_at: int) -> tuple[int, ...]:
    """The words of an Operand."""
    kept, reduced, width, ahead = tiler.kept, tiler.reduced, tiler.widths[k], tiling.ahead
    run, lane_stride, layer_stride = reduced[-1], width * kept[tiling.lane_axis].strides[k], 0
    # A prefetch aims at what the same loop will read later, so a whole number of its periods on.
    if tiling.layers > 1:
        period = layer_stride = width * kept[tiling.lane_axis - 1].strides[k]
    elif tiling.along:
        period = 0
    elif tiling.columns or tiling.prefold:
        period = width * run.strides[k] * FOLD
    else:
        period = lane_stride if lane_stride < ahead else 0
    # A copy aims at the same place in the next piece, or else in the next tile.
    if len(reduced) > 1:
        copy_ahead = width * reduced[-2].strides[k] * ceil_div(tiling.piece, run.size)
    else:
        copy_ahead = tiling.lanes * lane_stride
    span = width
    for axis in kept + reduced:
        span += (axis.size - 1) * axis.strides[k] * width
    strides = width * reduced[0].strides[k], lane_stride, layer_stride
    return width, span, *strides, staging_at, round_up(ahead, period or 1), copy_ahead


def lay_out(tiler: Tiler, tiling: Tiling, passes: Sequence[int]) -> tuple[list[int], int]:
    """The driver's table, and the size of its workspace."""
    launch, program, widths = tiler.launch, tiler.launch.program, tiler.widths
    kept, lane_axis = tiler.kept, tiling.lane_axis
    staging, offsets, workspace = _workspace(tiler, tiling)
    words: list[int] = []
    for k, staging_at in enumerate(staging):
        words += _operand(tiler, tiling, k, staging_at)
    words += native.params(launch)

    reduced_at = _HEAD_BYTES + WORD * len(words)
    for axis in tiler.reduced[::-1]:
        words += axis.size, *map(mul, axis.strides, widths)
    # The driver looks one axis further out, and a transposed view's last window goes past the end.
    words += 2, *[0] * len(widths)
    kept_at = _HEAD_BYTES + WORD * len(words)
    for number in range(len(kept))[::-1]:
        lanes = tiling.lanes * (number == lane_axis)
        layers = tiling.layers * (number == lane_axis - 1)
        axis, step = kept[number], lanes or layers or 1
        strides = [step * stride for stride in map(mul, axis.strides, widths)]
        words += ceil_div(axis.size, step), *strides, lanes, layers

    table = Table(
        state_bytes=program.state_bytes,
        inputs=tiler.inputs,
        operands=len(widths),
        consumes=program.consumes,
        pushes=tiler.pushes,
        start=launch.start,
        length=tiler.length,
        slice=tiler.pushes and launch.plan.reduce // tiler.reduced[0].size,
        index_base=0 if tiler.pushes else launch.index_base,
        unit=launch.unit if program.consumes else 1,
        total=launch.count,
        lanes=kept[lane_axis].size,
        layers=kept[lane_axis - 1].size if lane_axis else 1,
        pads=may_pad(tiler, tiling),
        reduced_at=reduced_at,
        kept_at=kept_at,
    )
    return [*table, *tiling, *offsets, *passes, *words], workspace
