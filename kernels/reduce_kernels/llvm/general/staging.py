"""Bringing a block of a tile into the form that a pass reads: in place if it can, else copied."""

from __future__ import annotations

from reduce_kernels.llvm.builder import WORD, Code, Int, Record
from reduce_kernels.llvm.copies import copy
from reduce_kernels.llvm.frame import Axes
from reduce_kernels.llvm.general.table import FOLD, Call, Worker, records


def enter(code: Code, call: Int, worker: Int) -> Worker:
    """Start a task in this worker's part of the workspace."""
    shared = Record(Call, call)
    _, _, offsets, _ = records(shared.table)
    place = shared.workspace + worker * offsets.worker_bytes
    code.store(place, shared.table, call)
    return Worker(code, place)


def enter_tile(code: Code, place: Int, tile: Int) -> None:
    """Point the cursors at a tile, and set its size."""
    w = Worker(code, place)
    kept, operands = w.table.at + w.table.kept_at, w.table.operands
    with code.loop(operands) as k:
        base = code.load(w.call.addresses, k)
        (w.cursor(k).tile,) = Axes(kept, operands + 2, [k]).locate([base], tile)
    counts = Axes(kept, operands + 2, [operands, operands + 1])
    lane, layer = counts.locate([code.constant(0)] * 2, tile)
    w.place.lanes = code.min(w.tiling.lanes, w.table.lanes - lane)
    w.place.layers = code.min(w.tiling.layers, w.table.layers - layer)
    w.place.tile, w.place.width = tile, w.place.lanes.round_up(w.vector)


def clear_ends(code: Code, target: Int, rows: Int, row: Int, end: Int) -> None:
    """Zero the last `end` bytes of each row. Stale lanes there could overflow or underflow."""
    with code.loop(rows) as number, code.loop(end, WORD) as offset:
        code.store(target + (number + 1) * row - end + offset, 0)


def gather(code: Code, place: Int, k: Int, element: Int, size: Int, layer: Int) -> None:
    """Copy `size` elements of each lane of one layer to where input `k`'s cursor points."""
    w = Worker(code, place)
    operand, cursor, axes, lanes = w.operand(k), w.cursor(k), w.reduced(k), w.place.lanes
    run, outer, done, columns = axes.size, axes.outer(), code.var(0), w.tiling.columns != 0
    lane = code.select(columns, operand.width, cursor.row_stride)
    step = code.select(columns, cursor.row_stride, operand.width)
    with code.while_(lambda: done < size):
        at, to = element + done, cursor.address + layer * cursor.layer_stride + done * step
        source = w.locate(k, at) + layer * operand.layer_stride
        items, runs = code.min(axes.left_in_run(at), size - done), code.var(1)
        with code.when(items == run):
            runs.set(code.min((size - done) // run, outer.left_in_run(at // run)))
        # Of lanes and runs, the copy takes the one that there is more of, and this loop the other.
        by_lane = runs > lanes
        rows = code.select(by_lane, runs, lanes)
        to_row = code.select(by_lane, run * step, lane)
        source_row = code.select(by_lane, outer.strides[0], operand.lane_stride)
        with code.loop(code.select(by_lane, lanes, 1)) as i:
            grids = (to + i * lane, to_row, step, source + i * operand.lane_stride, source_row)
            code.call(copy, operand.width, rows, items, operand.copy_ahead, *grids, *axes.strides)
        done.set(done + code.select(by_lane, runs * run, items))


def fetch(code: Code, place: Int, element: Int, size: Int) -> None:
    """Point the input cursors at `size` elements of every output of the tile.

    For columns, a row is one element of every lane. Otherwise it is one lane's elements, and
    rows shorter than a fold's step follow each other with no gap.
    """
    w = Worker(code, place)
    table, columns = w.table, w.tiling.columns != 0
    lanes, layers, padded = w.place.lanes, w.place.layers, w.place.width
    even, fold_step = size <= w.reduced().left_in_run(element), FOLD * w.vector
    with code.loop(table.inputs) as k:
        operand, cursor = w.operand(k), w.cursor(k)
        width, stride = operand.width, w.reduced(k).strides[0]
        address, cursor.ahead = w.locate(k, element), operand.read_ahead
        # A pass reads whole vectors. It may read past the block, but never past the tensor.
        reach = code.select(
            columns,
            (layers - 1) * operand.layer_stride + (size - 1) * stride + padded * width,
            (lanes * size).round_up(fold_step) * width,
        )
        safe = address + reach <= w.end(k)
        abutting = (operand.lane_stride == size * width) & safe
        as_rows = ~columns & (stride == width) & ((size >= fold_step) | abutting)
        as_columns = columns & (operand.lane_stride == width) & safe
        with code.either(even & (as_rows | as_columns)) as (in_place, staged):
            with in_place:
                cursor.address, cursor.layer_stride = address, operand.layer_stride
                cursor.row_stride = code.select(columns, stride, operand.lane_stride)
            with staged:
                row = code.select(columns, padded, size) * width
                staging = place + operand.staging_at
                cursor.address, cursor.row_stride, cursor.layer_stride = staging, row, row * size
                cursor.ahead = 0
                with code.either(columns) as (ends_of_rows, end_of_all):
                    with ends_of_rows, code.when(lanes < padded):
                        code.call(clear_ends, staging, layers * size, row, w.vector * width)
                    with end_of_all, code.when(size < fold_step):
                        code.call(clear_ends, staging, 1, reach, fold_step * width)
                with code.loop(layers) as layer:
                    code.call(gather, place, k, element, size, layer)


def fetch_padded(code: Code, place: Int, element: Int, size: Int) -> Int:
    """Point the input cursors at `size` elements of each lane, and return `size`.

    Returns 0 if not all of that may be read.
    """
    w = Worker(code, place)
    rows = w.place.lanes.round_up(FOLD * w.vector >> size.log2())
    with code.loop(w.table.inputs) as k:
        operand, cursor = w.operand(k), w.cursor(k)
        cursor.address = cursor.tile + element * operand.width
        cursor.row_stride = operand.lane_stride
        # After a row's whole steps, all that is near has been read.
        cursor.ahead = code.select(element == 0, operand.read_ahead, operand.copy_ahead)
        reach = cursor.address + (rows - 1) * operand.lane_stride + size * operand.width
        with code.when(reach > w.end(k)):
            code.leave(0)
    return size


def exchange(code: Code, place: Int, states: Int, row: Int, writing: Int) -> None:
    """Finish the tile's states into the outputs, or read emitted ones back from them.

    `row` is the row of the caller's stack, if the launch pushes.
    """
    w = Worker(code, place)
    first, stop, out = w.table.inputs, w.table.operands, writing != 0
    whole_vectors = (w.place.layers == 1) & (w.place.lanes == w.place.width)
    with code.loop(stop, start=first) as k:
        operand = w.operand(k)
        in_place = whole_vectors & (operand.lane_stride == operand.width)
        direct, staging = w.cursor(k).tile + row * operand.span, place + operand.staging_at
        w.cursor(k).address = code.select(in_place, direct, staging)
    with code.when(out):
        w.run("finish", states)
    with code.loop(stop, start=first) as k:
        operand = w.operand(k)
        staged = (w.cursor(k).address, w.place.width * operand.width, operand.width)
        tensor = (w.cursor(k).tile + row * operand.span, operand.layer_stride, operand.lane_stride)
        target = [code.select(out, a, b) for a, b in zip(tensor, staged, strict=True)]
        source = [code.select(out, b, a) for a, b in zip(tensor, staged, strict=True)]
        with code.when(staged[0] != tensor[0]):
            with code.when(~out):
                last = w.vector * operand.width
                code.call(clear_ends, staged[0], w.place.layers, staged[1], last)
            code.call(copy, operand.width, w.place.layers, w.place.lanes, 0, *target, *source)
    with code.when(~out):
        w.run("resume", states)
