"""Masks.

Along a row, the selected elements' states are packed into a small buffer, which is folded whenever
it holds a block. Across rows, each lane has a binary counter that only its selected elements move.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from reduce_kernels.llvm.builder import Code, Int, moved
from reduce_kernels.llvm.sequences.tiles import AHEAD, Tile, each_tile
from reduce_kernels.llvm.vectors import State

#: The lowest levels of a lane's counter stay in registers, for as many elements as they can count.
LOW_LEVELS = 3


def masked(code: Code, table: Int, workspace: Int, arguments: Int) -> None:
    form = code.module.options
    task = masked_across if form.across else masked_short if form.short else masked_along
    each_tile(code, task, table, workspace, arguments)


def _selected(t: Tile, addresses: list[Int], count: Int) -> ir.Value:
    return t.builder.and_(t.fetch(t.key, addresses, count), t.below(count))


def masked_short(code: Code, at: Int) -> None:
    t = Tile(code, at)
    buffer, length, bases = t.private(0), t.table.length, t.bases()
    with code.loop(t.place.rows) as row:
        line = moved(bases, t.row_strides, row)

        def step(element: Int, held: Int) -> Int:
            addresses = moved(line, t.strides, element)
            t.prefetch(addresses, t.key + 1, AHEAD)
            mask = _selected(t, addresses, length - element)
            buffer.append(held, t.lifted(addresses, element, length - element), mask)
            return held + t.flags(mask).bit_count()

        count = code.carry(0, length, 0, step, t.lanes)
        buffer.clear(count)
        t.conclude_row(line, buffer.fold(0, count, cleared=True), count)


def masked_along(code: Code, at: Int) -> None:
    """Word j becomes the number selected before piece j, and the last word that of the row."""
    t = Tile(code, at)

    def row() -> None:
        pieces = t.table.pieces
        code.store(t.word(0), 0)
        with code.either(pieces == 1) as (whole, cut):
            with whole:
                code.store(t.word(1), code.call(pack_piece, 0, 0, at))
            with cut:
                t.deal(count_piece, pieces)
                with code.loop(pieces) as j:
                    code.store(t.word(j + 1), code.load(t.word(j)) + code.load(t.word(j + 1)))
                t.deal(pack_piece, pieces)
        count = code.load(t.word(pieces))
        t.conclude_row(t.bases(), t.shared().fold(0, count, t.tiling.block), count)

    t.row_by_row(row)


def _sweep(
    t: Tile, start: Int, stop: Int, selected: Int, most: Int, visit: Callable[..., None]
) -> list[Int]:
    """Count on from `selected` over the elements from `start`, until it reaches `most`.

    `visit(addresses, element, count, mask, selected)` sees each vector. Returns the element that
    is next, and the count.
    """
    code, run = t.code, t.reduced.size

    def line(element: Int, selected: Int) -> list[Int]:
        number = element // run
        end = code.min(stop, (number + 1) * run)

        def step(element: Int, selected: Int, addresses: list[Int]) -> list[Any]:
            t.prefetch(addresses, t.key + 1, AHEAD)
            mask = _selected(t, addresses, end - element)
            visit(addresses, element, end - element, mask, selected)
            following = moved(addresses, t.strides, t.lanes)
            return [element + t.lanes, selected + t.flags(mask).bit_count(), following]

        addresses = moved(t.line(number), t.strides, element - number * run)
        element, selected, _ = code.repeat(
            [element, selected, addresses], lambda at, n, _: (at < end) & (n < most), step
        )
        return [code.min(element, end), selected]

    return code.repeat([start, selected], lambda at, n: (at < stop) & (n < most), line)


def count_piece(code: Code, _helper: Int, piece: Int, at: Int) -> None:
    t = Tile(code, at)
    _, selected = _sweep(t, *t.bounds(piece), code.constant(0), t.table.length, lambda *_: None)
    code.store(t.word(piece + 1), selected)


def pack_piece(code: Code, helper: Int, piece: Int, at: Int) -> Int:
    """Fold the blocks that start in this piece, reading on past its end to complete the last."""
    t = Tile(code, at)
    buffer, block, length = t.private(helper), t.tiling.block, t.table.length
    before = code.load(t.word(piece))
    after = code.select(t.table.pieces == 1, length, code.load(t.word(piece + 1)))

    def visit(addresses: list[Int], element: Int, count: Int, mask: ir.Value, held: Int) -> None:
        buffer.append(held, t.lifted(addresses, element, count), mask)

    def step(element: Int, first: Int, held: Int) -> list[Int]:
        element, held = _sweep(t, element, length, held, block, visit)
        count = code.min(held, block)
        with code.when(first >= before):  # else the block belongs to an earlier piece
            with code.when(count < block):
                buffer.clear(count)
            state = buffer.fold(0, count, cleared=True)
            t.shared().store_lane(first >> block.trailing_zeros(), state)
        buffer[0] = buffer[block]
        return [element, first + count, held - count]

    def more(element: Int, first: Int, held: Int) -> Int:
        unfolded = (element < length) | (held > 0)
        return (before.round_up(block) < after) & (first < after) & unfolded

    return code.repeat([t.bounds(piece)[0], before & -block, before & block - 1], more, step)[1]


def _level(t: Tile, place: Int, word: Int) -> list[Any]:
    """The states of one level of a vector's counters, and the lanes that hold one."""
    full = t.mask(t.code.load(word))
    return [t.cleaned(t.private(0)[place], full), full]


def masked_across(code: Code, at: Int) -> None:
    """For each vector and level, a word has a bit for each lane that holds a block there."""
    t = Tile(code, at)
    states, slot, rows, run, builder = (
        t.private(0),
        t.tiling.slot,
        t.place.rows,
        t.reduced.size,
        t.builder,
    )
    levels = code.max(t.table.length.log2() + 1, LOW_LEVELS)
    ahead = t.steps_ahead().round_up(1 << LOW_LEVELS)

    def word(row: Int, level: Any) -> Int:
        return t.word(row // t.lanes * levels + level)

    def carry(new: State, lanes: ir.Value, level: list[Any], size: Any) -> list[Any]:
        """Add `new` to one level in these lanes. Returns what moves up, and what stays."""
        held, full = level
        merged, kept = t.combine(held, new, size, size), t.choose(lanes, new, held)
        return [merged, builder.and_(lanes, full), kept, builder.xor(lanes, full)]

    def push(addresses: list[Int], first: Int, stop: Int, row: Int) -> None:
        count = rows - row

        def read(level: Any) -> list[Any]:
            return _level(t, slot * level + row, word(row, level))

        def write(level: Any, held: State, full: ir.Value) -> None:
            states[slot * level + row] = held
            code.store(word(row, level), t.flags(full))

        def low(element: Int, addresses: list[Int], held: list[Any], out: Any, lanes: Any) -> Any:
            new, moving = t.lifted(addresses, element, count), _selected(t, addresses, count)
            t.prefetch(addresses, t.key + 1, ahead)
            kept = []
            for level in range(LOW_LEVELS):
                new, moving, *after = carry(new, moving, held[level], 1 << level)
                kept.append(after)
            out, lanes = t.choose(moving, new, out), builder.or_(lanes, moving)
            return [element + 1, moved(addresses, t.strides, 1), kept, out, lanes]

        def high(level: Int, size: Int, new: State, moving: ir.Value) -> list[Any]:
            new, moving, *after = carry(new, moving, read(level), size)
            write(level, *after)
            return [level + 1, size * 2, new, moving]

        start = [first, addresses, list(map(read, range(LOW_LEVELS))), t.nothing(), t.below(0)]
        _, _, held, *leaving = code.repeat(start, lambda element, *_: element < stop, low)
        for level, after in enumerate(held):
            write(level, *after)
        code.repeat([LOW_LEVELS, 1 << LOW_LEVELS, *leaving], lambda *v: t.flags(v[-1]) != 0, high)

    with code.loop(rows.ceil_div(t.lanes) * levels) as number:
        code.store(t.word(number), 0)
    with code.loop(t.table.length // run) as number:
        line, first = t.line(number), number * run
        with code.loop(run, 1 << LOW_LEVELS) as step, code.loop(rows, t.lanes) as row:
            addresses = moved(moved(line, t.strides, step), t.row_strides, row)
            push(addresses, first + step, first + code.min(step + (1 << LOW_LEVELS), run), row)

    with code.loop(rows, t.lanes) as row:

        def gather(level: Int, size: Int, state: State, counts: ir.Value) -> list[Any]:
            held, full = _level(t, slot * level + row, word(row, level))
            some = builder.icmp_signed(">", counts, zero)
            joined = t.choose(some, t.combine(held, state, size, lambda: counts), held)
            counts = builder.add(counts, builder.select(full, t.spread(size), zero))
            return [level + 1, size * 2, t.choose(full, joined, state), counts]

        zero = t.spread(0)
        *_, state, counts = code.repeat([0, 1, t.nothing(), zero], lambda k, *_: k < levels, gather)
        t.conclude(moved(t.bases(), t.row_strides, row), state, counts, rows - row)
