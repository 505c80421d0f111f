"""Running phases of passes. It is the same for every program."""

from __future__ import annotations

from reduce_kernels.llvm.builder import WORD, Code, Int, Record, size_of
from reduce_kernels.llvm.fused.table import Pass, Phase, Tile
from reduce_kernels.llvm.threads import deal


def run_phases(code: Code, table: Int, workspace: Int, arguments: Int) -> None:
    call, at = code.allocate(3 * WORD), code.var(table)
    with code.while_(lambda: code.load(at) != 0):
        phase = Record(Phase, at.now())
        for k, word in enumerate((phase.at, workspace, arguments)):
            code.store(call + WORD * k, word)
        deal(code, run_tile, call, phase.tasks, phase.workers)
        at.set(at + WORD * phase.words)


def run_tile(code: Code, call: Int, worker: Int, task: Int) -> None:
    at, workspace, arguments = (code.load(call + WORD * k) for k in range(3))
    phase = Record(Phase, at)
    rank, sizes = phase.rank, at + size_of(Phase)
    tile = Record(Tile, code.allocate(size_of(Tile) + WORD * rank))
    tile.arguments, tile.workspace, tile.rank = arguments, workspace, rank
    tile.private = workspace + phase.private_at + worker * phase.private_bytes

    def split(axis: Int, rest: Int) -> list[Int]:
        size = code.load(sizes + WORD * axis)
        code.store(coordinates + WORD * axis, rest % size)
        return [rest // size]

    coordinates = tile.at + size_of(Tile)
    (last,) = code.carry(0, rank - 1, [task], split)
    code.store(coordinates + WORD * (rank - 1), last)
    first = code.load(coordinates) * phase.tile_rows
    code.store(coordinates, first)
    tile.rows = code.min(phase.tile_rows, phase.rows - first)
    tile.start = last * phase.block
    tile.stop = code.select(phase.block == 0, (1 << 63) - 1, tile.start + phase.block)

    header = code.var(sizes + WORD * rank)
    with code.while_(lambda: header < at + WORD * phase.words):
        code.call(Record(Pass, header).function, header, tile.at)
        header.set(header + WORD * Record(Pass, header).words)
