"""Dealing a contraction into tasks, and leading each through its tiles."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from reduce_kernels.llvm.builder import WORD, Code, Int, Number, Record, Values, size_of
from reduce_kernels.llvm.contraction.table import COLUMNS, REDUCED, ROWS, Cursor, Operand, Table
from reduce_kernels.llvm.frame import Axes, ordered_runs, slice_of
from reduce_kernels.llvm.threads import deal


class _Range(NamedTuple):
    first: int
    size: int
    order: int  # as for `ordered_runs`


def contract(code: Code, at: Int, workspace: Int, addresses: Int) -> None:
    table = Record(Table, at)
    deal(code, _task, table.tasks, table.workers, at, workspace, addresses)


def _task(code: Code, worker: Int, number: Int, at: Int, workspace: Int, addresses: Int) -> None:
    table, lanes = Record(Table, at), code.module.target.vector
    memory, params = workspace + worker * table.worker_bytes, at + table.params_at
    ranges = code.allocate(3 * size_of(_Range))
    rows, columns, reduced = (Record(_Range, ranges, way) for way in (ROWS, COLUMNS, REDUCED))

    @contextlib.contextmanager
    def each(start: Number, stop: Int) -> Iterator[tuple[Int, Record, Record]]:
        with code.loop(stop, start=start) as k:
            yield k, Record(Operand, table.after, k), Record(Cursor, memory, k)

    def call_on(function: Callable[..., Any], operand: Record, cursor: Record) -> Int:
        return code.call(function, table.at, operand.at, cursor.at, ranges, memory)

    rest, row_block = divmod(number, table.rows.ceil_div(table.task_rows))
    batch, column_block = divmod(rest, table.columns.ceil_div(table.task_columns))
    rows.first, left = row_block * table.task_rows, column_block * table.task_columns
    rows.size = code.min(table.task_rows, table.rows - rows.first)
    right = code.min(left + table.task_columns, table.columns)
    with each(0, table.operands) as (_, operand, cursor):
        tensor = code.load(addresses, operand.tensor)
        (cursor.base,), cursor.listed = Axes(at + operand.batch_at).locate([tensor], batch), -1

    def sliced() -> Values:
        tensors = [code.load(addresses, table.slices + k) for k in range(3)]
        return slice_of(Axes(at + table.slices_at, 3).locate(tensors, batch), table.ordered)

    start, stop, reduced.order = code.branch(
        table.slices != 0, sliced, lambda: (table.start, table.start + table.length, 0)
    )
    length, rows.order, columns.order = stop - start, 0, 0
    with code.loop(length, table.depth) as done:
        reduced.first, reduced.size = start + done, code.min(table.depth, length - done)
        is_last = done + table.depth >= length
        with each(0, table.inputs) as (_, operand, cursor), code.when(operand.staged != 0):
            cursor.address, cursor.pitch = memory + operand.buffer_at, operand.pitch
            call_on(_copy, operand, cursor)
        counter = code.var(memory + table.counters_at)
        with code.loop(right, table.tile_columns, start=left) as column:
            columns.first, columns.size = column, code.min(right - column, table.tile_columns)
            with each(0, table.inputs) as (_, operand, cursor), code.when(operand.staged == 0):
                later = code.select(is_last, operand.next_task, operand.next_depth)
                cursor.ahead = code.select(column + columns.size < right, operand.next_tile, later)
                with code.when(call_on(_aim, operand, cursor) == 0):
                    cursor.ahead = 0
                    call_on(_copy, operand, cursor)
            index = table.index_base + table.start
            tile = code.stored(counter, rows.size, columns.size.round_up(table.strip) // lanes)
            code.call(table.fold, params, memory, tile, done, reduced.size, index)
            with code.when(is_last):
                with each(table.inputs, table.operands) as (_, operand, cursor):
                    call_on(_aim, operand, cursor)
                outputs = memory + table.inputs * size_of(Cursor)
                units = length.ceil_div(table.unit)
                code.call(table.finish, params, outputs, tile, units, table.total)
                with (
                    each(table.inputs, table.operands) as (_, operand, cursor),
                    code.when(cursor.address == memory + operand.buffer_at),
                ):
                    call_on(_copy, operand, cursor)
            counter.set(counter + table.counter_bytes)


def _share(table: Int, operand: Record, ranges: Int) -> tuple[Axes, Record, Axes, Record]:
    """An operand's axes and present range from line to line, and then those along a line."""
    across = Axes(table + operand.across_at), Record(_Range, ranges, operand.across)
    return *across, Axes(table + operand.along_at), Record(_Range, ranges, operand.along)


def _aim(code: Code, table: Int, at: Int, cursor_at: Int, ranges: Int, memory: Int) -> None:
    """Point a cursor into the tensor and return 1, or at the buffer if vectors do not fit there."""
    operand, cursor = Record(Operand, at), Record(Cursor, cursor_at)
    across, lines, along, line = _share(table, operand, ranges)
    ragged = Record(_Range, ranges, COLUMNS).size & Record(Table, table).strip - 1
    with code.when(
        ((ragged == 0) | ((operand.across != COLUMNS) & (operand.along != COLUMNS)))
        & (along.strides[0] == operand.width)
        & (lines.order | line.order == 0)
        & (across.left_in_run(lines.first) >= lines.size)
        & (along.left_in_run(line.first) >= line.size)
    ):
        (cursor.address,) = along.locate(across.locate([cursor.base], lines.first), line.first)
        (cursor.pitch,) = across.strides
        code.leave(1)
    cursor.address, cursor.pitch = memory + operand.buffer_at, operand.pitch


def _copy(code: Code, table: Int, at: Int, cursor_at: Int, ranges: Int, memory: Int) -> None:
    """Fill an input's buffer, or empty an output's."""
    operand, cursor = Record(Operand, at), Record(Cursor, cursor_at)
    across, lines, along, line = _share(table, operand, ranges)
    offsets, top = memory + operand.offsets_at, lines.first
    with (
        code.when(cursor.listed != top),
        ordered_runs(top, top + lines.size, across.size, lines.order) as (first, end, place),
    ):
        cursor.listed = top
        (offset,), (step,) = across.locate([code.constant(0)], place), across.strides
        with code.loop(end - first) as k:
            code.store(offsets + WORD * (first - top + k), offset + k * step)
    stop = line.first + line.size
    with ordered_runs(line.first, stop, along.size, line.order) as (first, end, place):
        buffer = cursor.address + (first - line.first) * operand.buffer_width
        (tensor,), size = along.locate([cursor.base], place), end - first
        code.call(
            operand.copy, buffer, cursor.pitch, tensor, offsets, lines.size, size, *along.strides
        )
