"""Scans. A prefix is its last block's own scan, with each earlier block of the stack put before it.

A long tile is cut into aligned pieces. A first pass finds each piece's state, and in the second a
piece starts from the stack that those before it make.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from reduce_kernels.llvm.builder import I1, I64, Code, Int, moved
from reduce_kernels.llvm.frame import Carry, Counter
from reduce_kernels.llvm.sequences.tiles import AHEAD, Tile, each_tile
from reduce_kernels.llvm.vectors import State


def scan(code: Code, table: Int, workspace: Int, arguments: Int) -> None:
    """The last operand is the caller's stack, as offsets from 0 in elements.

    The call's numbers are that 0, the position, and the address of each field of that stack.
    """
    each_tile(code, scan_tile, table, workspace, arguments)


def _number(t: Tile, k: int) -> Int:
    return t.code.load(t.place.arguments, len(t.form.dtypes) + k)


def scan_tile(code: Code, at: Int) -> None:
    t = Tile(code, at)

    def rows() -> None:
        aligned = (_number(t, 0) & t.tiling.piece - 1) == 0
        with code.either((t.table.pieces > 1) & aligned) as (cut, whole):
            with cut:
                t.deal(total_piece, t.table.pieces - 1)
                t.deal(scan_piece, t.table.pieces)
            with whole:
                with code.when(_number(t, 0) != 0):
                    code.call(resume, at, 0, 0)
                code.call(advance, at, 0, 0, t.table.length, _number(t, 0), 1)

    if t.form.across:
        return rows()
    with code.either((t.table.pieces == 1) & (_number(t, 0) == 0)) as (plain, other):
        with plain:
            code.call(advance, at, 0, 0, t.table.length, 0, t.place.rows)
        with other:
            t.row_by_row(rows)


def _each_vector(t: Tile, helper: Int, body: Callable[[Counter, Int, Int], None]) -> None:
    """`body(stack, row, rows)` for each vector of the tile's rows. Along a row there is one."""
    states, slot = t.private(helper), t.tiling.slot
    rows = t.place.rows if t.form.across else t.code.constant(1)
    # Along a row, a step stores all its vectors so that its last element lands on the level.
    first = 0 if t.form.across else t.form.unroll * t.lanes - 1
    with t.code.loop(rows, t.lanes) as row:
        body(Counter(states, slot, row + first), row, rows - row)


def total_piece(code: Code, helper: Int, piece: Int, at: Int) -> None:
    t = Tile(code, at)
    code.call(advance, at, helper, *t.bounds(piece), 0, 0)

    def keep(stack: Counter, row: Int, _: Int) -> None:
        t.shared()[piece * t.tiling.slot + row] = stack.total(t.tiling.piece)

    _each_vector(t, helper, keep)


def scan_piece(code: Code, helper: Int, piece: Int, at: Int) -> None:
    t = Tile(code, at)
    start, stop = t.bounds(piece)
    code.call(resume, at, helper, piece)
    code.call(advance, at, helper, start, stop, _number(t, 0) + start, 1)


def resume(code: Code, at: Int, helper: Int, pieces: Int) -> None:
    """Fill the stack from the caller's, and push the states of the first pieces."""
    t = Tile(code, at)
    position, size = _number(t, 0), t.tiling.piece

    def fill(stack: Counter, row: Int, rows: Int) -> None:
        def copy(rest: Int) -> list[Int]:
            above = rest & rest - 1
            offset = t.bases()[-1] + t.row_strides[-1] * row + t.strides[-1] * above.bit_count()
            state = []
            for k, type in enumerate(t.program.state):
                width = type.dtype.itemsize
                address, stride = _number(t, k + 1) + offset * width, t.row_strides[-1] * width
                bits = t.gather(address, stride, t.bits(width), t.below(rows))
                state.append(t.from_bits(bits, type))
            stack.buffer[stack.at(rest.trailing_zeros())] = state
            return [above]

        code.repeat([position], lambda rest: rest != 0, copy)
        with code.when(pieces > 0), code.loop(pieces) as piece:
            stack.push(
                t.shared()[piece * t.tiling.slot + row], Carry.at(position + piece * size, size)
            )

    _each_vector(t, helper, fill)


def advance(
    code: Code, at: Int, helper: Int, start: Int, stop: Int, place: Int, write: Int
) -> None:
    """Push the elements from `start`, which stands at `place`, and write their prefixes if `write`.

    Along rows, `write` is also how many of them to take in turn.
    """
    t = Tile(code, at)
    t.first_index += _number(t, 0)
    (_across if t.form.across else _along)(t, helper, start, stop, place - start, write)


def _write(t: Tile, addresses: list[Int], state: State, counts: Any, lanes: Int) -> None:
    for k, result in enumerate(t.finish(state, counts), t.key):
        t.put(k, addresses, result, lanes)


def _across(t: Tile, helper: Int, start: Int, stop: Int, shift: Int, write: Int) -> None:
    bases, ahead = t.bases(), t.steps_ahead()
    with t.code.loop(stop, start=start) as element:
        line, place = moved(bases, t.strides, element), element + shift
        carry, earlier = Carry.at(place), place & place + 1

        def step(stack: Counter, row: Int, rows: Int) -> None:
            addresses = moved(line, t.row_strides, row)
            t.prefetch(addresses, len(addresses) - 1, ahead)
            state = stack.push(t.lifted(addresses, element, rows), carry)
            with t.code.when(write != 0):
                state = stack.precede(earlier, state, place + 1 - earlier)
                _write(t, addresses, state, t.spread(place + 1), rows)

        _each_vector(t, helper, step)


def _sklansky(t: Tile, vectors: list[State]) -> list[State]:
    """The scan of each element within these vectors."""
    lanes, half = range(t.lanes), 1
    while half < t.lanes * len(vectors):
        for number, right in enumerate(vectors):
            places = [number * t.lanes + lane for lane in lanes]
            if not places[-1] & half:
                continue
            ends = [(place | half - 1) & ~half for place in places]
            source = vectors[ends[0] // t.lanes]
            left = t.pick(source, source, [end % t.lanes for end in ends])
            counts = t.vector(I64)([place % half + 1 for place in places])
            joined = t.combine(left, right, half, lambda: counts)  # noqa: B023
            upper = t.vector(I1)([bool(lane & half) for lane in lanes])
            vectors[number] = t.choose(upper, joined, right) if half < t.lanes else joined
        half *= 2
    return vectors


def _along(t: Tile, helper: Int, start: Int, stop: Int, shift: Int, write: Int) -> None:
    code, first, most = t.code, t.bases(), t.form.unroll * t.lanes
    states, offsets = t.private(helper), range(0, most, t.lanes)
    stack = Counter(states, t.tiling.slot, most - 1)

    def precede(blocks: Int, before: Int, vectors: list[State]) -> list[Any]:
        def step(rest: Int, before: Int, vectors: list[State]) -> list[Any]:
            size, left = rest & -rest, states.splat(stack.at(rest.trailing_zeros()))
            joined = [
                t.combine(left, right, size, lambda: t.ramp(before + (at + 1)))  # noqa: B023
                for at, right in zip(offsets, vectors, strict=True)
            ]
            return [rest - size, before + size, joined]

        return code.repeat([blocks, before, vectors], lambda rest, *_: rest != 0, step)[1:]

    def step(element: Int) -> list[Int]:
        place = element + shift
        size = (place | most) & -(place | most)
        count = code.min(size, stop - element)
        spots = [(moved(bases, t.strides, element + at), at) for at in offsets]
        for addresses, _ in spots:
            t.prefetch(addresses, len(addresses) - 1, AHEAD)
        vectors = _sklansky(t, [t.lifted(to, element + at, count - at) for to, at in spots])
        _, merged, level = Carry.at(place, size)
        before, vectors = precede(merged, code.constant(0), vectors)
        for at, state in zip(offsets, vectors, strict=True):
            states[stack.at(level) + (at + 1 - size)] = state
        with code.when(write != 0):
            _, vectors = precede(place - merged, before, vectors)
            for (to, at), state in zip(spots, vectors, strict=True):
                _write(t, to, state, t.ramp(place + (at + 1)), count - at)
        return [element + size]

    with code.loop(write) as row:
        bases = moved(first, t.row_strides, row)
        code.repeat([start], lambda element: element < stop, step)
