"""Bringing a block of a tile into the form that a pass reads: in place if it can, else copied."""

from __future__ import annotations

from contextlib import nullcontext

from llvmlite import ir

from reduce_kernels.llvm.builder import I8, WORD, Code, Int
from reduce_kernels.llvm.general.table import FOLD, LANES, LAYERS
from reduce_kernels.llvm.general.worker import Worker

_SQUARE = 8


def enter_tile(code: Code, place: Int, tile: Int) -> None:
    """Point the cursors at a tile, and set its size."""
    w = Worker(code, place)
    table, operands = w.table, w.table.inputs + w.table.outputs
    with code.loop(operands) as k:
        w.cursor(k).tile = w.base(k)
    w.place.tile, w.place.layers = tile, 1
    rest = code.var(tile)
    with code.loop(table.kept_rank) as depth:
        axis = table.at + table.kept_at + (operands + 2) * depth * WORD
        steps, role = code.load(axis), code.load(axis + WORD)
        step = rest % steps
        rest.set(rest // steps)
        with code.loop(operands) as k:
            w.cursor(k).tile += step * code.load(axis + WORD * (k + 2))
        with code.when(role == LANES):
            w.place.lanes = code.min(table.tile_lanes, table.lanes - step * table.tile_lanes)
        with code.when(role == LAYERS):
            w.place.layers = code.min(table.tile_layers, table.layers - step * table.tile_layers)
    w.place.width = w.place.lanes.round_up(table.vector)


def locate(code: Code, place: Int, k: Int, element: Int) -> Int:
    """The address in input `k` of one element of the tile's first output."""
    w = Worker(code, place)
    address, rest, depth = code.var(w.cursor(k).tile), code.var(element), code.var(0)
    with code.while_(lambda: depth + 1 < w.table.reduced_rank):
        size, stride = w.reduced(depth, k)
        address.set(address + rest % size * stride)
        rest.set(rest // size)
        depth.set(depth + 1)
    return address + rest * w.reduced(depth, k)[1]


def left_in_run(w: Worker, element: Int) -> Int:
    """How many elements from this one on are evenly spaced."""
    run, _ = w.reduced(0, 0)
    return run - element % run


def copy(
    code: Code,
    width: Int,
    rows: Int,
    items: Int,
    target: Int,
    target_row: Int,
    target_item: Int,
    source: Int,
    source_row: Int,
    source_item: Int,
    ahead: Int,
) -> None:
    """A strided copy of rows by items, of `width` bytes each."""
    dense = (source_item == width) & (target_item == width)
    # The inner loop should be dense, or else long, or else the one with the nearer reads.
    dense_across = (source_row == width) & (target_row == width)
    nearer = (source_row < source_item) & (rows >= 8)
    swap = ~dense & (dense_across | nearer | ((items < 8) & (rows > items)))

    def arranged(a: Int, b: Int) -> tuple[Int, Int]:
        return code.select(swap, b, a), code.select(swap, a, b)

    rows, items = arranged(rows, items)
    target_row, target_item = arranged(target_row, target_item)
    source_row, source_item = arranged(source_row, source_item)

    def transfer(size: int, to: Int, at: Int, prefetch: bool = True) -> None:
        if prefetch:
            code.prefetch(at + ahead)
        code.write(to, code.read(at, ir.VectorType(I8, size) if size > 8 else ir.IntType(8 * size)))

    length = items * width
    with code.when((dense | dense_across) & (length >= 8)):
        # A row takes moves of one size. The last overlaps the one before, to stay inside the row.
        largest = code.min(length.floor_pow2(), 64)
        for move in (64, 32, 16, 8):
            with code.when(largest == move):
                with code.when(length == move):
                    with code.loop(rows) as row:
                        transfer(move, target + row * target_row, source + row * source_row)
                    code.leave()
                with code.loop(rows) as row:
                    to, at = target + row * target_row, source + row * source_row
                    with code.loop(length - move, move) if move == 64 else nullcontext(0) as offset:
                        transfer(move, to + offset, at + offset)
                    transfer(move, to + (length - move), at + (length - move))
                code.leave()
    for size in (4, 2, 8, 1):
        with code.when(width == size):
            with code.when((source_item == 0) & (target_item == size) & (length >= 32)):
                _fill(code, size, rows, length, target, target_row, source, source_row)
                code.leave()
            if code.module.options:
                crossed = (source_item == size) & (target_row == size)
                with code.when(crossed & (rows >= _SQUARE) & (items >= _SQUARE)):
                    _transpose(code, size, rows, items, target, target_item, source, source_row)
                    code.leave()
            with code.loop(rows) as row, code.loop(items) as item:
                to = target + row * target_row + item * target_item
                transfer(size, to, source + row * source_row + item * source_item, prefetch=False)
            code.leave()


def _fill(
    code: Code,
    size: int,
    rows: Int,
    length: Int,
    target: Int,
    target_row: Int,
    source: Int,
    source_row: Int,
) -> None:
    """Repeat each row's one element over `length` bytes. The last two vectors overlap."""
    with code.loop(rows) as row:
        single = code.read(source + row * source_row, ir.VectorType(ir.IntType(8 * size), 1))
        repeated = code.shuffle(single, single, [0] * (32 // size))
        with code.loop(length, 32) as offset:
            code.write(target + row * target_row + code.min(offset, length - 32), repeated)


def _transpose(
    code: Code,
    size: int,
    rows: Int,
    items: Int,
    target: Int,
    target_item: Int,
    source: Int,
    source_row: Int,
) -> None:
    """Square by square, in registers. The last square of each side overlaps the one before."""
    type = ir.VectorType(ir.IntType(8 * size), _SQUARE)
    with code.loop(rows, _SQUARE) as top, code.loop(items, _SQUARE) as left:
        row, item = code.min(top, rows - _SQUARE), code.min(left, items - _SQUARE)
        at, to = source + row * source_row + item * size, target + item * target_item + row * size
        square = [code.read(at + source_row * k, type) for k in range(_SQUARE)]
        for k, vector in enumerate(code.transposed(square)):
            code.write(to + target_item * k, vector)


def clear_ends(code: Code, target: Int, rows: Int, row: Int, end: Int) -> None:
    """Zero the last `end` bytes of each row. Stale lanes there could overflow or underflow."""
    with code.loop(rows) as number, code.loop(end, WORD) as offset:
        code.store(target + (number + 1) * row - end + offset, 0)


def gather(
    code: Code,
    place: Int,
    k: Int,
    element: Int,
    size: Int,
    layer: Int,
    target: Int,
    lane: Int,
    step: Int,
) -> None:
    """Copy `size` elements of each lane to `target`, `lane` and `step` bytes apart."""
    w = Worker(code, place)
    operand, lanes, done = w.operand(k), w.place.lanes, code.var(0)
    run, stride = w.reduced(0, k)
    with code.while_(lambda: done < size):
        at, to = element + done, target + done * step
        source = code.call(locate, place, k, at) + layer * operand.layer_stride
        items, runs = code.min(left_in_run(w, at), size - done), code.var(1)
        with code.when((items == run) & (w.table.reduced_rank > 1)):
            outer, _ = w.reduced(1, k)
            runs.set(code.min((size - done) // run, outer - at // run % outer))
        # Of lanes and runs, the copy takes the one that there is more of, and this loop the other.
        by_lane = runs > lanes
        rows = code.select(by_lane, runs, lanes)
        to_row = code.select(by_lane, run * step, lane)
        source_row = code.select(by_lane, w.reduced(1, k)[1], operand.lane_stride)
        with code.loop(code.select(by_lane, lanes, 1)) as i:
            first = (to + i * lane, to_row, step, source + i * operand.lane_stride, source_row)
            code.call(copy, operand.width, rows, items, *first, stride, operand.copy_ahead)
        done.set(done + code.select(by_lane, runs * run, items))


def fetch(code: Code, place: Int, element: Int, size: Int) -> None:
    """Point the input cursors at `size` elements of every output of the tile.

    For columns, a row is one element of every lane. Otherwise it is one lane's elements, and
    rows shorter than a fold's step follow each other with no gap.
    """
    w = Worker(code, place)
    table, columns = w.table, w.table.columns != 0
    lanes, layers, padded = w.place.lanes, w.place.layers, w.place.width
    even, fold_step = size <= left_in_run(w, element), FOLD * table.vector
    with code.loop(table.inputs) as k:
        operand, cursor = w.operand(k), w.cursor(k)
        width, stride = operand.width, w.reduced(0, k)[1]
        address, cursor.ahead = code.call(locate, place, k, element), operand.read_ahead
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
                lane, step = code.select(columns, width, row), code.select(columns, row, width)
                with code.either(columns) as (ends_of_rows, end_of_all):
                    with ends_of_rows, code.when(lanes < padded):
                        code.call(clear_ends, staging, layers * size, row, table.vector * width)
                    with end_of_all, code.when(size < fold_step):
                        code.call(clear_ends, staging, 1, reach, fold_step * width)
                with code.loop(layers) as layer:
                    target = staging + layer * row * size
                    code.call(gather, place, k, element, size, layer, target, lane, step)


def fetch_padded(code: Code, place: Int, element: Int, size: Int) -> Int:
    """Point the input cursors at `size` elements of each lane, if all of that may be read."""
    w = Worker(code, place)
    rows = w.place.lanes.round_up(FOLD * w.table.vector // size)
    with code.loop(w.table.inputs) as k:
        operand, cursor = w.operand(k), w.cursor(k)
        cursor.address = cursor.tile + element * operand.width
        cursor.row_stride = operand.lane_stride
        # After a row's whole steps, all that is near has been read.
        cursor.ahead = code.select(element == 0, operand.read_ahead, operand.copy_ahead)
        reach = cursor.address + (rows - 1) * operand.lane_stride + size * operand.width
        with code.when(reach > w.end(k)):
            code.leave(0)
    return rows


def exchange(code: Code, place: Int, states: Int, row: Int, writing: Int) -> None:
    """Finish the tile's states into the outputs, or read emitted ones back from them.

    `row` is the row of the caller's stack, if the launch pushes.
    """
    w = Worker(code, place)
    first, stop = w.table.inputs, w.table.inputs + w.table.outputs
    cursors, count, out = w.cursor(first).at, w.place.layers * w.place.width, writing != 0
    whole_vectors = (w.place.layers == 1) & (w.place.lanes == w.place.width)
    with code.loop(stop, start=first) as k:
        operand = w.operand(k)
        in_place = whole_vectors & (operand.lane_stride == operand.width)
        own, staging = w.cursor(k).tile + row * operand.span, place + operand.staging_at
        w.cursor(k).address = code.select(in_place, own, staging)
    with code.when(out):
        w.run("finish", cursors, states, count)
    with code.loop(stop, start=first) as k:
        operand = w.operand(k)
        staged = (w.cursor(k).address, w.place.width * operand.width, operand.width)
        tensor = (w.cursor(k).tile + row * operand.span, operand.layer_stride, operand.lane_stride)
        target = [code.select(out, a, b) for a, b in zip(tensor, staged, strict=True)]
        source = [code.select(out, b, a) for a, b in zip(tensor, staged, strict=True)]
        with code.when(staged[0] != tensor[0]):
            with code.when(~out):
                last = w.table.vector * operand.width
                code.call(clear_ends, staged[0], w.place.layers, staged[1], last)
            code.call(copy, operand.width, w.place.layers, w.place.lanes, *target, *source, 0)
    with code.when(~out):
        w.run("resume", cursors, states, count)
