"""Masks.

Along a row, the selected elements' states are packed into a small buffer, which is folded whenever
it holds a block. Across rows, each lane has a binary counter that only its selected elements move.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from reduce_kernels.llvm.builder import Code, Int, moved
from reduce_kernels.llvm.sequences.frame import AHEAD, Frame, each_tile
from reduce_kernels.llvm.vectors import State

#: The lowest levels of a lane's counter stay in registers, for as many elements as they can count.
LOW_LEVELS = 3


def masked(code: Code, table: Int, workspace: Int, arguments: Int) -> None:
    form = code.module.options
    task = masked_across if form.across else masked_short if form.short else masked_along
    each_tile(code, task, table, workspace, arguments)


def _selected(f: Frame, addresses: list[Int], count: Int) -> ir.Value:
    return f.builder.and_(f.fetch(f.key, addresses, count), f.below(count))


def masked_short(code: Code, at: Int) -> None:
    f = Frame(code, at)
    buffer, length, bases = f.private(0), f.table.length, f.bases()
    with code.loop(f.tile.rows) as row:
        line = moved(bases, f.row_strides, row)

        def step(element: Int, held: Int) -> Int:
            addresses = moved(line, f.strides, element)
            f.prefetch(addresses, f.key + 1, AHEAD)
            mask = _selected(f, addresses, length - element)
            buffer.append(held, f.lifted(addresses, element, length - element), mask)
            return held + f.flags(mask).bit_count()

        count = code.carry(0, length, 0, step, f.lanes)
        buffer.clear(count)
        f.conclude_row(line, buffer.fold(0, count, cleared=True), count)


def masked_along(code: Code, at: Int) -> None:
    """Word j becomes the number selected before piece j, and the last word that of the row."""
    f = Frame(code, at)

    def row() -> None:
        pieces = f.table.pieces
        code.store(f.word(0), 0)
        with code.either(pieces == 1) as (whole, cut):
            with whole:
                code.store(f.word(1), code.call(pack_piece, 0, 0, at))
            with cut:
                f.deal(count_piece, pieces)
                with code.loop(pieces) as j:
                    code.store(f.word(j + 1), code.load(f.word(j)) + code.load(f.word(j + 1)))
                f.deal(pack_piece, pieces)
        count = code.load(f.word(pieces))
        f.conclude_row(f.bases(), f.shared().fold(0, count, f.tiling.block), count)

    f.row_by_row(row)


def _sweep(
    f: Frame, start: Int, stop: Int, selected: Int, most: Int, visit: Callable[..., None]
) -> list[Int]:
    """Count on from `selected` over the elements from `start`, until it reaches `most`.

    `visit(addresses, element, count, mask, selected)` sees each vector. Returns the element that
    is next, and the count.
    """
    code, run = f.code, f.reduced.size

    def line(element: Int, selected: Int) -> list[Int]:
        number = element // run
        end = code.min(stop, (number + 1) * run)

        def step(element: Int, selected: Int, addresses: list[Int]) -> list[Any]:
            f.prefetch(addresses, f.key + 1, AHEAD)
            mask = _selected(f, addresses, end - element)
            visit(addresses, element, end - element, mask, selected)
            following = moved(addresses, f.strides, f.lanes)
            return [element + f.lanes, selected + f.flags(mask).bit_count(), following]

        addresses = moved(f.line(number), f.strides, element - number * run)
        element, selected, _ = code.repeat(
            [element, selected, addresses], lambda at, n, _: (at < end) & (n < most), step
        )
        return [code.min(element, end), selected]

    return code.repeat([start, selected], lambda at, n: (at < stop) & (n < most), line)


def count_piece(code: Code, _helper: Int, piece: Int, at: Int) -> None:
    f = Frame(code, at)
    _, selected = _sweep(f, *f.bounds(piece), code.constant(0), f.table.length, lambda *_: None)
    code.store(f.word(piece + 1), selected)


def pack_piece(code: Code, helper: Int, piece: Int, at: Int) -> Int:
    """Fold the blocks that start in this piece, reading on past its end to complete the last."""
    f = Frame(code, at)
    buffer, block, length = f.private(helper), f.tiling.block, f.table.length
    before = code.load(f.word(piece))
    after = code.select(f.table.pieces == 1, length, code.load(f.word(piece + 1)))

    def visit(addresses: list[Int], element: Int, count: Int, mask: ir.Value, held: Int) -> None:
        buffer.append(held, f.lifted(addresses, element, count), mask)

    def step(element: Int, first: Int, held: Int) -> list[Int]:
        element, held = _sweep(f, element, length, held, block, visit)
        count = code.min(held, block)
        with code.when(first >= before):  # else the block belongs to an earlier piece
            with code.when(count < block):
                buffer.clear(count)
            state = buffer.fold(0, count, cleared=True)
            f.shared().store_lane(first >> block.trailing_zeros(), state)
        buffer[0] = buffer[block]
        return [element, first + count, held - count]

    def more(element: Int, first: Int, held: Int) -> Int:
        unfolded = (element < length) | (held > 0)
        return (before.round_up(block) < after) & (first < after) & unfolded

    return code.repeat([f.bounds(piece)[0], before & -block, before & block - 1], more, step)[1]


def _level(f: Frame, place: Int, word: Int) -> list[Any]:
    """The states of one level of a vector's counters, and the lanes that hold one."""
    full = f.mask(f.code.load(word))
    return [f.cleaned(f.private(0)[place], full), full]


def masked_across(code: Code, at: Int) -> None:
    """For each vector and level, a word has a bit for each lane that holds a block there."""
    f = Frame(code, at)
    states, slot, rows, run, builder = (
        f.private(0),
        f.tiling.slot,
        f.tile.rows,
        f.reduced.size,
        f.builder,
    )
    levels = code.max(f.table.length.log2() + 1, LOW_LEVELS)
    ahead = f.steps_ahead().round_up(1 << LOW_LEVELS)

    def word(row: Int, level: Any) -> Int:
        return f.word(row // f.lanes * levels + level)

    def carry(new: State, lanes: ir.Value, level: list[Any], size: Any) -> list[Any]:
        """Add `new` to one level in these lanes. Returns what moves up, and what stays."""
        held, full = level
        merged, kept = f.combine(held, new, size, size), f.choose(lanes, new, held)
        return [merged, builder.and_(lanes, full), kept, builder.xor(lanes, full)]

    def push(addresses: list[Int], first: Int, stop: Int, row: Int) -> None:
        count = rows - row

        def read(level: Any) -> list[Any]:
            return _level(f, slot * level + row, word(row, level))

        def write(level: Any, held: State, full: ir.Value) -> None:
            states[slot * level + row] = held
            code.store(word(row, level), f.flags(full))

        def low(element: Int, addresses: list[Int], held: list[Any], out: Any, lanes: Any) -> Any:
            new, moving = f.lifted(addresses, element, count), _selected(f, addresses, count)
            f.prefetch(addresses, f.key + 1, ahead)
            kept = []
            for level in range(LOW_LEVELS):
                new, moving, *after = carry(new, moving, held[level], 1 << level)
                kept.append(after)
            out, lanes = f.choose(moving, new, out), builder.or_(lanes, moving)
            return [element + 1, moved(addresses, f.strides, 1), kept, out, lanes]

        def high(level: Int, size: Int, new: State, moving: ir.Value) -> list[Any]:
            new, moving, *after = carry(new, moving, read(level), size)
            write(level, *after)
            return [level + 1, size * 2, new, moving]

        start = [first, addresses, list(map(read, range(LOW_LEVELS))), f.nothing(), f.below(0)]
        _, _, held, *leaving = code.repeat(start, lambda element, *_: element < stop, low)
        for level, after in enumerate(held):
            write(level, *after)
        code.repeat([LOW_LEVELS, 1 << LOW_LEVELS, *leaving], lambda *v: f.flags(v[-1]) != 0, high)

    with code.loop(rows.ceil_div(f.lanes) * levels) as number:
        code.store(f.word(number), 0)
    with code.loop(f.table.length // run) as number:
        line, first = f.line(number), number * run
        with code.loop(run, 1 << LOW_LEVELS) as step, code.loop(rows, f.lanes) as row:
            addresses = moved(moved(line, f.strides, step), f.row_strides, row)
            push(addresses, first + step, first + code.min(step + (1 << LOW_LEVELS), run), row)

    with code.loop(rows, f.lanes) as row:

        def gather(level: Int, size: Int, state: State, counts: ir.Value) -> list[Any]:
            held, full = _level(f, slot * level + row, word(row, level))
            some = builder.icmp_signed(">", counts, zero)
            joined = f.choose(some, f.combine(held, state, size, lambda: counts), held)
            counts = builder.add(counts, builder.select(full, f.spread(size), zero))
            return [level + 1, size * 2, f.choose(full, joined, state), counts]

        zero = f.spread(0)
        *_, state, counts = code.repeat([0, 1, f.nothing(), zero], lambda k, *_: k < levels, gather)
        f.conclude(moved(f.bases(), f.row_strides, row), state, counts, rows - row)
