"""Views whose logical order fights their memory order, such as `x.T` over all dims.

The reduced index runs along *lines*, and neighbouring lines lie side by side in memory. Giving
each line a lane reads memory in order, but lines begin at unaligned positions. So at each level a
lane pairs rows (0, 1), (2, 3), ... or (-1, 0), (1, 2), ..., by that bit of its position. After a
*window* of `prefold` rows, every lane has finished one aligned block. A line's last block runs on
into the next line, which is the same rows one lane further.
"""

from __future__ import annotations

from reduce_kernels.llvm.builder import Code, Int, Record
from reduce_kernels.llvm.copies import copy
from reduce_kernels.llvm.general.staging import clear_ends, enter, enter_tile
from reduce_kernels.llvm.general.table import FOLD, Worker
from reduce_kernels.llvm.general.tree import prefolded, reduce_block


def _windows(tiling: Record) -> Int:
    return (tiling.line + tiling.prefold - 1).ceil_div(tiling.prefold)


def _task_counts(table: Record, tiling: Record) -> list[Int]:
    """Ranges of windows in a line, bands of lines in a *sheet*, and sheets in an output.

    A sheet is all the lines that lie side by side.
    """
    sheets = table.length // (tiling.line * tiling.lines)
    return [_windows(tiling).ceil_div(tiling.windows), tiling.lines.ceil_div(tiling.band), sheets]


def prefold_tasks(table: Record, tiling: Record) -> Int:
    ranges, bands, sheets = _task_counts(table, tiling)
    return ranges * bands * sheets * tiling.tiles


def prefold(code: Code, worker: Int, task: Int, call: Int) -> None:
    """Leave in `prefolded` the state of each block that begins in one band and range of windows."""
    w = enter(code, call, worker)
    place, table, block, line = w.place.at, w.table, w.tiling.prefold, w.tiling.line
    ranges, bands, sheets = _task_counts(table, w.tiling)
    rest, part = divmod(task, ranges)
    rest, band = divmod(rest, bands)
    tile, sheet = divmod(rest, sheets)
    code.call(enter_tile, place, tile)
    states, sheet_end = prefolded(w), (sheet + 1) * w.tiling.lines * line
    first = (sheet * w.tiling.lines + band * w.tiling.band) * line
    lanes = code.min(w.tiling.band, w.tiling.lines - band * w.tiling.band)
    width = lanes.round_up(w.vector)
    carries = place + w.offsets.carries
    begin = part * w.tiling.windows
    end = code.min(begin + w.tiling.windows, _windows(w.tiling))

    level = width * table.state_bytes
    code.call(clear_ends, carries, block.log2(), level, level)
    # The window before the first only fills the carries.
    with code.loop(end, start=code.max(begin - 1, 0)) as window:
        code.call(fold_window, place, first, first + window * block, sheet_end, lanes)
        with code.when(window >= begin):
            w.run("keep_blocks", states, lanes, first, window, sheet_end)

    # No lane is beside the last line of a sheet, so the block across its end is gathered.
    across = sheet_end & -block
    with code.when((part == 0) & (band == 0) & (across + block <= table.length)):
        w.place.folded_stop = 0
        code.call(reduce_block, place, place + w.offsets.slots, across, block, across + block)
        w.run("move", states, across // block, place + w.offsets.slots, 0)


def fold_window(code: Code, place: Int, first: Int, start: Int, sheet_end: Int, lanes: Int) -> None:
    """Fold a window's rows into the work buffer. The first lane's begin at `start`."""
    w = Worker(code, place)
    table, width = w.table, lanes.round_up(w.vector)
    at, stop = code.var(start), start + w.tiling.prefold
    with code.while_(lambda: at < stop):
        rows = code.var(code.min(w.reduced().left_in_run(at), stop - at) & -FOLD)
        with code.loop(table.inputs) as k:
            operand, cursor, stride = w.operand(k), w.cursor(k), w.reduced(k).strides[0]
            cursor.address, cursor.row_stride = w.locate(k, at.now()), stride
            cursor.ahead = operand.read_ahead
            reach = cursor.address + (rows - 1) * stride + width * operand.width
            rows.set(code.select(reach <= w.end(k), rows, 0))
        with code.when(rows == 0):
            rows.set(FOLD)
            code.call(copy_rows, place, at, sheet_end, lanes)
        w.run("fold_skewed", at - start, rows, width, first, table.index_base + at)
        at.set(at + rows)


def copy_rows(code: Code, place: Int, start: Int, sheet_end: Int, lanes: Int) -> None:
    """Copy FOLD rows that are unevenly spaced or near the tensor's end, without absent lanes."""
    w = Worker(code, place)
    with code.loop(w.table.inputs) as k:
        cursor, size = w.cursor(k), w.operand(k).width
        cursor.address = place + w.operand(k).staging_at
        cursor.row_stride = lanes.round_up(w.vector) * size
        code.call(clear_ends, cursor.address, FOLD, cursor.row_stride, cursor.row_stride)
        with code.loop(FOLD) as row, code.when(start + row < sheet_end):
            present = code.min(lanes, (sheet_end - (start + row)).ceil_div(w.tiling.line))
            source = (w.locate(k, start + row), 0, size)
            target = (cursor.address + row * cursor.row_stride, 0, size)
            code.call(copy, size, 1, present, 0, *target, *source)
