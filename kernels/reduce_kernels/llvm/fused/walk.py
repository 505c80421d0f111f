"""Running phases of passes. It is the same for every program."""

from __future__ import annotations

from reduce_kernels.llvm.builder import WORD, Code, Int, Record, moved, size_of
from reduce_kernels.llvm.frame import slice_of
from reduce_kernels.llvm.fused.table import Pass, Phase, Tile
from reduce_kernels.llvm.threads import deal


def run_phases(code: Code, table: Int, workspace: Int, arguments: Int) -> None:
    at = code.var(table)
    with code.while_(lambda: code.load(at) != 0):
        phase = Record(Phase, at.now())
        deal(code, run_tile, phase.tasks, phase.workers, phase.at, workspace, arguments)
        at.set(at + WORD * phase.words)


def run_tile(code: Code, worker: Int, task: Int, at: Int, workspace: Int, arguments: Int) -> None:
    phase = Record(Phase, at)
    rank, sizes = phase.rank, phase.after
    tile = Record(Tile, code.allocate(size_of(Tile) + WORD * rank))
    tile.arguments, tile.workspace, tile.rank = arguments, workspace, rank
    tile.private = workspace + phase.private_at + worker * phase.private_bytes

    def split(axis: Int, rest: Int) -> Int:
        rest, coordinate = divmod(rest, code.load(sizes, axis))
        code.store(tile.after + WORD * axis, coordinate)
        return rest

    last = code.carry(0, rank - 1, task, split)
    code.store(tile.after + WORD * (rank - 1), last)
    first = code.load(tile.after) * phase.tile_rows
    code.store(tile.after, first)
    tile.rows = code.min(phase.tile_rows, phase.rows - first)
    tile.start = last * phase.block
    tile.stop = code.select(phase.block == 0, (1 << 63) - 1, tile.start + phase.block)

    end = at + WORD * (phase.words - code.select(phase.slices == 0, 0, 3 * rank))

    def advance(axis: Int, addresses: list[Int]) -> list[Int]:
        strides = [WORD * code.load(end, 3 * axis + k) for k in range(3)]
        return moved(addresses, strides, code.load(tile.after, axis))

    with code.when(phase.slices != 0):
        tensors = [code.load(arguments, phase.slices + k) for k in range(3)]
        found = slice_of(code.carry(0, rank, tensors, advance), phase.ordered)
        tile.slice_start, tile.slice_stop, tile.order = found

    header = Record(Pass, code.var(sizes + WORD * rank))
    with code.while_(lambda: header.at < end):
        code.call(header.function, header.at, tile.at)
        header.at.set(header.at + WORD * header.words)
