"""Scans. A prefix is its last block's own scan, with each earlier block of the stack put before it.

A long tile is cut into aligned pieces. A first pass finds each piece's state, and in the second a
piece starts from the stack that those before it make.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from reduce_kernels.llvm.builder import I1, I64, Code, Int, moved
from reduce_kernels.llvm.frame import Carry, Counter
from reduce_kernels.llvm.sequences.frame import AHEAD, Frame, each_tile
from reduce_kernels.llvm.vectors import State


def scan(code: Code, table: Int, workspace: Int, arguments: Int) -> None:
    """The last operand is the caller's stack, as offsets from 0 in elements.

    The call's numbers are that 0, the position, and the address of each field of that stack.
    """
    each_tile(code, scan_tile, table, workspace, arguments)


def _number(f: Frame, k: int) -> Int:
    return f.code.load(f.tile.arguments, len(f.form.dtypes) + k)


def scan_tile(code: Code, at: Int) -> None:
    f = Frame(code, at)

    def rows() -> None:
        aligned = (_number(f, 0) & f.tiling.piece - 1) == 0
        with code.either((f.table.pieces > 1) & aligned) as (cut, whole):
            with cut:
                f.deal(total_piece, f.table.pieces - 1)
                f.deal(scan_piece, f.table.pieces)
            with whole:
                with code.when(_number(f, 0) != 0):
                    code.call(resume, at, 0, 0)
                code.call(advance, at, 0, 0, f.table.length, _number(f, 0), 1)

    if f.form.across:
        return rows()
    with code.either((f.table.pieces == 1) & (_number(f, 0) == 0)) as (plain, other):
        with plain:
            code.call(advance, at, 0, 0, f.table.length, 0, f.tile.rows)
        with other:
            f.row_by_row(rows)


def _each_vector(f: Frame, helper: Int, body: Callable[[Counter, Int, Int], None]) -> None:
    """`body(stack, row, rows)` for each vector of the tile's rows. Along a row there is one."""
    states, slot = f.private(helper), f.tiling.slot
    rows = f.tile.rows if f.form.across else f.code.constant(1)
    # Along a row, a step stores all its vectors so that its last element lands on the level.
    first = 0 if f.form.across else f.form.unroll * f.lanes - 1
    with f.code.loop(rows, f.lanes) as row:
        body(Counter(states, slot, row + first), row, rows - row)


def total_piece(code: Code, helper: Int, piece: Int, at: Int) -> None:
    f = Frame(code, at)
    code.call(advance, at, helper, *f.bounds(piece), 0, 0)

    def keep(stack: Counter, row: Int, _: Int) -> None:
        f.shared()[piece * f.tiling.slot + row] = stack.total(f.tiling.piece)

    _each_vector(f, helper, keep)


def scan_piece(code: Code, helper: Int, piece: Int, at: Int) -> None:
    f = Frame(code, at)
    start, stop = f.bounds(piece)
    code.call(resume, at, helper, piece)
    code.call(advance, at, helper, start, stop, _number(f, 0) + start, 1)


def resume(code: Code, at: Int, helper: Int, pieces: Int) -> None:
    """Fill the stack from the caller's, and push the states of the first pieces."""
    f = Frame(code, at)
    position, size = _number(f, 0), f.tiling.piece

    def fill(stack: Counter, row: Int, rows: Int) -> None:
        def copy(rest: Int) -> list[Int]:
            above = rest & rest - 1
            offset = f.bases()[-1] + f.row_strides[-1] * row + f.strides[-1] * above.bit_count()
            state = []
            for k, type in enumerate(f.program.state):
                width = type.dtype.itemsize
                address, stride = _number(f, k + 1) + offset * width, f.row_strides[-1] * width
                bits = f.gather(address, stride, f.bits(width), f.below(rows))
                state.append(f.from_bits(bits, type))
            stack.buffer[stack.at(rest.trailing_zeros())] = state
            return [above]

        code.repeat([position], lambda rest: rest != 0, copy)
        with code.when(pieces > 0), code.loop(pieces) as piece:
            stack.push(
                f.shared()[piece * f.tiling.slot + row], Carry.at(position + piece * size, size)
            )

    _each_vector(f, helper, fill)


def advance(
    code: Code, at: Int, helper: Int, start: Int, stop: Int, place: Int, write: Int
) -> None:
    """Push the elements from `start`, which stands at `place`, and write their prefixes if `write`.

    Along rows, `write` is also how many of them to take in turn.
    """
    f = Frame(code, at)
    f.first_index += _number(f, 0)
    (_across if f.form.across else _along)(f, helper, start, stop, place - start, write)


def _write(f: Frame, addresses: list[Int], state: State, counts: Any, lanes: Int) -> None:
    for k, result in enumerate(f.finish(state, counts), f.key):
        f.put(k, addresses, result, lanes)


def _across(f: Frame, helper: Int, start: Int, stop: Int, shift: Int, write: Int) -> None:
    bases, ahead = f.bases(), f.steps_ahead()
    with f.code.loop(stop, start=start) as element:
        line, place = moved(bases, f.strides, element), element + shift
        carry, earlier = Carry.at(place), place & place + 1

        def step(stack: Counter, row: Int, rows: Int) -> None:
            addresses = moved(line, f.row_strides, row)
            f.prefetch(addresses, len(addresses) - 1, ahead)
            state = stack.push(f.lifted(addresses, element, rows), carry)
            with f.code.when(write != 0):
                state = stack.precede(earlier, state, place + 1 - earlier)
                _write(f, addresses, state, f.spread(place + 1), rows)

        _each_vector(f, helper, step)


def _sklansky(f: Frame, vectors: list[State]) -> list[State]:
    """The scan of each element within these vectors."""
    lanes, half = range(f.lanes), 1
    while half < f.lanes * len(vectors):
        for number, right in enumerate(vectors):
            places = [number * f.lanes + lane for lane in lanes]
            if not places[-1] & half:
                continue
            ends = [(place | half - 1) & ~half for place in places]
            source = vectors[ends[0] // f.lanes]
            left = f.pick(source, source, [end % f.lanes for end in ends])
            counts = f.vector(I64)([place % half + 1 for place in places])
            joined = f.combine(left, right, half, lambda: counts)  # noqa: B023
            upper = f.vector(I1)([bool(lane & half) for lane in lanes])
            vectors[number] = f.choose(upper, joined, right) if half < f.lanes else joined
        half *= 2
    return vectors


def _along(f: Frame, helper: Int, start: Int, stop: Int, shift: Int, write: Int) -> None:
    code, first, most = f.code, f.bases(), f.form.unroll * f.lanes
    states, offsets = f.private(helper), range(0, most, f.lanes)
    stack = Counter(states, f.tiling.slot, most - 1)

    def precede(blocks: Int, before: Int, vectors: list[State]) -> list[Any]:
        def step(rest: Int, before: Int, vectors: list[State]) -> list[Any]:
            size, left = rest & -rest, states.splat(stack.at(rest.trailing_zeros()))
            joined = [
                f.combine(left, right, size, lambda: f.ramp(before + (at + 1)))  # noqa: B023
                for at, right in zip(offsets, vectors, strict=True)
            ]
            return [rest - size, before + size, joined]

        return code.repeat([blocks, before, vectors], lambda rest, *_: rest != 0, step)[1:]

    def step(element: Int) -> list[Int]:
        place = element + shift
        size = (place | most) & -(place | most)
        count = code.min(size, stop - element)
        spots = [(moved(bases, f.strides, element + at), at) for at in offsets]
        for addresses, _ in spots:
            f.prefetch(addresses, len(addresses) - 1, AHEAD)
        vectors = _sklansky(f, [f.lifted(to, element + at, count - at) for to, at in spots])
        _, merged, level = Carry.at(place, size)
        before, vectors = precede(merged, code.constant(0), vectors)
        for at, state in zip(offsets, vectors, strict=True):
            states[stack.at(level) + (at + 1 - size)] = state
        with code.when(write != 0):
            _, vectors = precede(place - merged, before, vectors)
            for (to, at), state in zip(spots, vectors, strict=True):
                _write(f, to, state, f.ramp(place + (at + 1)), count - at)
        return [element + size]

    with code.loop(write) as row:
        bases = moved(first, f.row_strides, row)
        code.repeat([start], lambda element: element < stop, step)
