"""The canonical tree of one tile: aligned blocks, merged through a binary counter."""

from __future__ import annotations

from reduce_kernels.llvm.builder import WORD, Code, Int, Number
from reduce_kernels.llvm.general.staging import clear_ends, exchange, fetch, fetch_padded
from reduce_kernels.llvm.general.table import FOLD, Worker

#: Any range of 64-bit positions is covered by fewer aligned blocks than this.
_MOST_BLOCKS = 128


def next_block(code: Code, start: Int, stop: Int, most: Number) -> Int:
    """The size of the largest aligned block at `start`, up to the power of two `most`."""
    bound = start | most
    return code.min(bound & -bound, (stop - start).floor_pow2())


def prefolded(w: Worker) -> Int:
    """Where the tile's states from `transposed.prefold` lie."""
    states = (w.table.length // w.tiling.prefold).round_up(w.vector)
    return w.call.workspace + w.offsets.prefolded + w.place.tile * states * w.table.state_bytes


def _element(w: Worker, position: Int) -> tuple[Int, Int]:
    """Where a tree position lies in the inputs, and the index that lift sees there."""
    element = position + w.table.start
    return element - w.call.position, element + w.table.index_base


def fold_ahead(code: Code, place: Int, start: Int, stop: Int) -> None:
    """Fold whole steps of each lane, from `start` to the end of its chunk or to `stop`.

    Doing so for several blocks at once reads a lane in address order.
    """
    w = Worker(code, place)
    table, step = w.table, FOLD * w.vector
    length = code.min(stop - start, w.tiling.chunk - (start & (w.tiling.chunk - 1))) & -step
    w.place.folded_start, w.place.folded_stop = start, start + length
    done = code.var(0)
    with code.while_(lambda: done < length):
        element, index = _element(w, start + done)
        in_place = code.max(w.reduced().left_in_run(element) & -step, step)
        size = code.min(code.select(w.tiling.dense != 0, in_place, w.tiling.piece), length - done)
        code.call(fetch, place, element, size)
        into = place + w.offsets.folded + done // FOLD * table.state_bytes
        w.run("fold_rows", into, length // FOLD, w.place.lanes, size, index, -1)
        done.set(done + size)


def reduce_block(code: Code, place: Int, target: Int, position: Int, size: Int, stop: Int) -> Int:
    """Leave in `target` each output's state for one aligned block of a range that ends at `stop`.

    Returns the block's size, which is larger than was asked if it could pad the range's end.
    """
    w = Worker(code, place)
    table, work = w.table, place + w.offsets.work
    lanes, layers, width = w.place.lanes, w.place.layers, w.place.width
    columns, vector = w.tiling.columns != 0, w.vector
    # Each output has `left` states of `level` elements each, in `source`. If `pitch` is not 0, it
    # is the distance from one output's states to the next's. Otherwise there is no gap.
    source, pitch, level, left = code.var(work), code.var(0), code.var(FOLD), code.var(size // FOLD)

    element, index = _element(w, position)
    padded, rest = code.var(0), stop - position
    with code.when((table.pads != 0) & (rest < FOLD * vector) & (rest > vector >> 1)):
        whole = (rest * 2 - 1).floor_pow2()
        fits = (position & (whole - 1)) == 0
        with code.when(fits):
            padded.set(code.call(fetch_padded, place, element, whole))

    def from_prefolded() -> None:
        level.set(w.tiling.prefold)
        left.set(size // level)
        with code.either(left >= vector) as (whole_vectors, part_of_one):
            with whole_vectors:
                source.set(prefolded(w) + position // level * table.state_bytes)
            with part_of_one:
                code.call(clear_ends, work, 1, *[vector * table.state_bytes] * 2)
                with code.loop(left) as k:
                    w.run("move", work, k, prefolded(w), position // level + k)

    def from_long_rows() -> None:
        with code.when(position >= w.place.folded_stop):
            code.call(fold_ahead, place, position, stop)
        first = w.place.folded_start
        source.set(place + w.offsets.folded + (position - first) // FOLD * table.state_bytes)
        pitch.set((w.place.folded_stop - first) // FOLD)

    def from_ragged_end() -> None:
        left.set(padded // FOLD)
        into = code.select(left == 1, target, work)
        w.run("fold_padded", into, padded, rest, index)

    def from_inputs() -> None:
        code.call(fetch, place, element, size)
        into = code.select((size == 1) | (size == FOLD), target, work)
        with code.when(size < FOLD):
            level.set(1)
            left.set(size)
            shape = (code.select(columns, size, 1), code.select(columns, width, lanes * size))
            w.run("lift", into, *shape, index, code.select(columns, 0, size - 1))
        with code.when((size >= FOLD) & columns):
            w.run("fold_columns", into, left, index)
        with code.when((size >= FOLD) & ~columns):
            w.run("fold_rows", into, 0, 1, lanes * size, index, size - 1)

    choices = [(padded != 0, from_ragged_end), (~columns & (size >= FOLD * vector), from_long_rows)]
    if code.module.options:
        choices.insert(0, ((w.tiling.prefold != 0) & (size > w.tiling.prefold), from_prefolded))
    code.first_of(choices, from_inputs)

    with code.while_(lambda: left > 1):
        rows = (code.select(pitch != 0, pitch, left), left.now())
        left.set(left >> 1)
        into, count = code.select(left == 1, target, work), level * table.unit
        with code.either(columns) as (down, along):
            with down:
                odd = work + layers * width * table.state_bytes
                w.run("merge", into, work, odd, left, count, count)
            with along:
                w.run("halve", into, source, *rows, count)
        source.set(work)
        pitch.set(0)
        level.set(level * 2)
    return code.max(padded, size)


def reduce_range(code: Code, place: Int, start: Int, stop: Int, target: Int, scratch: Int) -> None:
    """Reduce tree positions [start, stop) of the tile.

    With a `target`, they are one aligned block, whose states go there. Without, they are the
    call's whole range, and go to the outputs. `scratch` is 0, or holds the states of its blocks.
    """
    w = Worker(code, place)
    table, origin = w.table, code.select(target != 0, start, w.call.origin)
    slots, slot_bytes = place + w.offsets.slots, w.offsets.slot_bytes
    stack, depth = code.allocate(WORD * _MOST_BLOCKS), code.var(0)

    w.place.folded_stop = 0

    # The caller's stack lies under ours, and is read only as far down as merging reaches.
    below, at = code.var(0), code.var(origin)
    with code.while_(lambda: at < start):
        at.set(at + next_block(code, at, start, 1 << 62))
        below.set(below + 1)

    def entry(number: Int) -> Int:
        return code.load(stack, number)

    def merge(into: Int, left: Int, right: Int, left_size: Int, middle: Int, end: Int) -> None:
        count = code.min(end * table.unit, table.total) - middle * table.unit
        count = code.select(table.consumes != 0, count, end - middle)
        w.run("merge", into, left, right, 1, left_size * table.unit, count)

    at, block = code.var(start), code.var(scratch)
    with code.while_(lambda: at < stop):
        size = code.var(0)
        with code.either(scratch != 0) as (from_scratch, from_inputs):
            with from_scratch:
                size.set(next_block(code, at, stop, w.tiling.block))
                code.store(stack + WORD * depth, block)
                block.set(block + slot_bytes)
            with from_inputs:
                # A consumed last state may stand for fewer elements, so it is a block of its own.
                ragged = (table.consumes != 0) & (stop == table.length) & (at + 1 < stop)
                end = code.select(ragged, stop - 1, stop)
                size.set(next_block(code, at, end, w.tiling.chunk))
                slot = slots + (depth + 1) * slot_bytes
                slot = code.select((target != 0) & (depth == 0), target, slot)
                size.set(code.call(reduce_block, place, slot, at, size, end))
                code.store(stack + WORD * depth, slot)
        at.set(at + size)
        with code.while_(lambda: (((at - size) & size) != 0) & (at - size * 2 >= origin)):
            right, left = entry(depth), code.var(slots)
            with code.either(depth > 0) as (ours, callers):
                with ours:
                    depth.set(depth - 1)
                    left.set(entry(depth))
                with callers:
                    below.set(below - 1)
                    code.call(exchange, place, slots, below, 0)
            merge(entry(depth), left, right, size, at - size, at)
            size.set(size * 2)
        depth.set(depth + 1)

    with code.when(target != 0):
        code.leave()
    # What is left merges from the smallest block to the largest, unless the caller keeps it.
    at.set(stop & (stop - 1))
    with code.while_(lambda: (depth > 1) & (table.pushes == 0)):
        depth.set(depth - 1)
        merge(entry(depth - 1), entry(depth - 1), entry(depth), at & -at, at, stop)
        at.set(at & (at - 1))
    with code.loop(depth) as number:
        code.call(exchange, place, entry(number), below + number, 1)
