"""The general walk of a reduction: phases of tasks. Its option says if views may be transposed."""

from __future__ import annotations

from reduce_kernels.llvm.builder import WORD, Code, Int, Record
from reduce_kernels.llvm.general.staging import enter, enter_tile
from reduce_kernels.llvm.general.table import Call, records
from reduce_kernels.llvm.general.transposed import prefold, prefold_tasks
from reduce_kernels.llvm.general.tree import next_block, reduce_range
from reduce_kernels.llvm.threads import deal


def reduce(code: Code, at: Int, workspace: Int, arguments: Int) -> None:
    """A push has three numbers: its origin, its position, and the elements that it lacks."""
    table, tiling, offsets, _ = records(at)
    call = Record(Call, code.stored(at, workspace, arguments, 0, 0, table.length, 0, 0))
    with code.when(table.pushes != 0):
        call.origin, call.position, missing = (
            code.load(arguments, table.operands + k) for k in range(3)
        )
        call.short, call.stop = missing // table.slice, call.position + table.length - missing

    if code.module.options:
        with code.when(tiling.prefold != 0):
            deal(code, prefold, prefold_tasks(table, tiling), tiling.workers, call.at)
    with code.when(tiling.block != 0):
        start = code.var(call.position)
        with code.while_(lambda: start < call.stop):
            code.store(workspace + offsets.cuts + WORD * call.cuts, start)
            start.set(start + next_block(code, start, call.stop, tiling.block))
            call.cuts += 1
        deal(code, split_task, tiling.tiles * call.cuts, tiling.workers, call.at)
    deal(code, tile_task, tiling.tiles, tiling.workers, call.at)


def split_task(code: Code, worker: Int, task: Int, call: Int) -> None:
    """One block of one tile, into scratch."""
    w = enter(code, call, worker)
    tile, cut = divmod(task, w.call.cuts)
    start = code.load(w.call.workspace + w.offsets.cuts, cut)
    size = next_block(code, start, w.call.stop, w.tiling.block)
    code.call(enter_tile, w.place.at, tile)
    target = w.call.workspace + w.offsets.scratch + task * w.offsets.slot_bytes
    code.call(reduce_range, w.place.at, start, start + size, target, 0)


def tile_task(code: Code, worker: Int, tile: Int, call: Int) -> None:
    """One tile, into the outputs: from its blocks in scratch, or else from the inputs."""
    w = enter(code, call, worker)
    blocks = w.call.workspace + w.offsets.scratch + tile * w.call.cuts * w.offsets.slot_bytes
    scratch = code.select(w.tiling.block != 0, blocks, 0)
    code.call(enter_tile, w.place.at, tile)
    code.call(reduce_range, w.place.at, w.call.position, w.call.stop, 0, scratch)
