"""Views whose logical order fights their memory order, such as `x.T` over all dims.

The reduced index runs along *lines*, and neighbouring lines lie side by side in memory. Giving
each line a lane reads memory in order, but lines begin at unaligned positions. So at each level a
lane pairs rows (0, 1), (2, 3), ... or (-1, 0), (1, 2), ..., by that bit of its position. After a
*window* of `prefold` rows, every lane has finished one aligned block. A line's last block runs on
into the next line, which is the same rows one lane further.
"""

from __future__ import annotations

from reduce_kernels.llvm.builder import Code, Int, Record
from reduce_kernels.llvm.general.staging import clear_ends, copy, enter_tile, left_in_run, locate
from reduce_kernels.llvm.general.table import FOLD
from reduce_kernels.llvm.general.tree import prefolded, reduce_block
from reduce_kernels.llvm.general.worker import Worker, enter


def _windows(table: Record) -> Int:
    return (table.line + table.prefold - 1).ceil_div(table.prefold)


def _task_counts(table: Record) -> list[Int]:
    """Ranges of windows in a line, bands of lines in a sheet, and sheets in an output."""
    sheets = table.length // (table.line * table.lines)
    return [_windows(table).ceil_div(table.windows), table.lines.ceil_div(table.band), sheets]


def prefold_tasks(table: Record) -> Int:
    ranges, bands, sheets = _task_counts(table)
    return ranges * bands * sheets * table.tiles


def prefold(code: Code, frame: Int, worker: Int, task: Int) -> None:
    """Leave in `prefolded` the state of each block that begins in one band and range of windows."""
    place = enter(code, frame, worker)
    w = Worker(code, place)
    table, block, line = w.table, w.table.prefold, w.table.line
    coordinates = []
    for count in _task_counts(table):
        coordinates.append(task % count)
        task = task // count
    part, band, sheet = coordinates
    code.call(enter_tile, place, task)
    states, sheet_end = prefolded(w), (sheet + 1) * table.lines * line
    first = (sheet * table.lines + band * table.band) * line
    lanes = code.min(table.band, table.lines - band * table.band)
    width = lanes.round_up(table.vector)
    work, carries = place + table.work_at, place + table.carries_at
    begin = part * table.windows
    end = code.min(begin + table.windows, _windows(table))

    level = width * table.state_bytes
    code.call(clear_ends, carries, block.log2(), level, level)
    # The window before the first only fills the carries.
    with code.loop(end, start=code.max(begin - 1, 0)) as window:
        code.call(fold_window, place, first, first + window * block, sheet_end, lanes)
        size = code.var(FOLD)
        with code.while_(lambda: size < block):
            w.run("skew", work, carries, block // (size * 2), width, first, line, size)
            size.set(size * 2)
        with code.when(window >= begin), code.loop(lanes) as lane:
            line_start = first + lane * line
            start = (line_start & -block) + window * block
            mine = (start >= line_start) & (start < line_start + line)
            with code.when(mine & (start + block <= sheet_end)):
                w.run("move", states, start // block, work, lane)

    # No lane is beside the last line of a sheet, so the block across its end is gathered.
    across = sheet_end & -block
    with code.when((part == 0) & (band == 0) & (across + block <= table.length)):
        w.place.folded_stop = 0
        code.call(reduce_block, place, place + table.slots_at, across, block, across + block)
        w.run("move", states, across // block, place + table.slots_at, 0)


def fold_window(code: Code, place: Int, first: Int, start: Int, sheet_end: Int, lanes: Int) -> None:
    """Fold a window's rows into the work buffer. The first lane's begin at `start`."""
    w = Worker(code, place)
    table, width = w.table, lanes.round_up(w.table.vector)
    at, stop = code.var(start), start + table.prefold
    with code.while_(lambda: at < stop):
        rows = code.var(code.min(left_in_run(w, at), stop - at) & -FOLD)
        with code.loop(table.inputs) as k:
            operand, cursor, stride = w.operand(k), w.cursor(k), w.reduced(0, k)[1]
            cursor.address, cursor.row_stride = code.call(locate, place, k, at), stride
            cursor.ahead = operand.read_ahead
            reach = cursor.address + (rows - 1) * stride + width * operand.width
            rows.set(code.select(reach <= w.end(k), rows, 0))
        with code.when(rows == 0):
            rows.set(FOLD)
            code.call(stage_rows, place, at, sheet_end, lanes)
        target = place + table.work_at + (at - start) // FOLD * width * table.state_bytes
        skew = (place + table.carries_at, rows // FOLD, width, first, table.line)
        w.run("fold_skewed", w.cursor(0).at, target, *skew, table.index_base + at)
        at.set(at + rows)


def stage_rows(code: Code, place: Int, start: Int, sheet_end: Int, lanes: Int) -> None:
    """Copy FOLD rows that are unevenly spaced or near the tensor's end, without absent lanes."""
    w = Worker(code, place)
    with code.loop(w.table.inputs) as k:
        cursor, size = w.cursor(k), w.operand(k).width
        cursor.address = place + w.operand(k).staging_at
        cursor.row_stride = lanes.round_up(w.table.vector) * size
        code.call(clear_ends, cursor.address, FOLD, cursor.row_stride, cursor.row_stride)
        with code.loop(FOLD) as row, code.when(start + row < sheet_end):
            present = code.min(lanes, (sheet_end - (start + row)).ceil_div(w.table.line))
            source = (code.call(locate, place, k, start + row), 0, size)
            target = (cursor.address + row * cursor.row_stride, 0, size)
            code.call(copy, size, 1, present, *target, *source, 0)
