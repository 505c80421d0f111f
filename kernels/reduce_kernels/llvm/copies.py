"""Copying a strided rectangle of elements, whatever their dtype."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from llvmlite import ir

from reduce_kernels.llvm.builder import I8, Code, Int, Number

#: The side of the squares that `copy` transposes.
_SQUARE = 8


class Grid(NamedTuple):
    """Where a rectangle starts, and the bytes from row to row and from item to item."""

    address: Int
    row: Number
    item: Number

    def at(self, row: Number, item: Number = 0) -> Int:
        return self.address + row * self.row + item * self.item


def copy(code: Code, width: Int, rows: Int, items: Int, ahead: Int, *grids: Int) -> None:
    """Copy elements of `width` bytes. `grids` are the target's Grid and then the source's.

    It transposes in registers only if the module's option is true, as that is slow to compile.
    """
    to, source = Grid(*grids[:3]), Grid(*grids[3:])
    dense = (width == source.item) & (width == to.item) & (items * width >= 8)
    # The inner loop should be dense, or else long, or else the one with the nearer reads.
    dense_across = (width == source.row) & (width == to.row) & (rows * width >= 8)
    nearer = (rows >= 8) & (source.row < source.item)
    swap = ~dense & (dense_across | nearer | ((items < 8) & (rows > items)))

    def arranged(a: Number, b: Number) -> tuple[Int, Int]:
        return code.select(swap, b, a), code.select(swap, a, b)

    rows, items = arranged(rows, items)
    to, source = (Grid(grid.address, *arranged(grid.row, grid.item)) for grid in (to, source))

    length = items * width
    with code.when(dense | dense_across):
        _by_rows(code, rows, length, to, source, ahead)
    for size in (4, 2, 8, 1):
        with code.when(width == size):
            with code.when((length >= 32) & (source.item == 0) & (to.item == size)):
                _fill(code, size, rows, length, to, source)
                code.leave()
            if code.module.options:
                large = (rows >= _SQUARE) & (items >= _SQUARE)
                with code.when(large & (source.item == size) & (to.row == size)):
                    crossed = to._replace(row=size), source._replace(item=size)
                    by_squares(code, size, _SQUARE, rows, items, *crossed, ahead)
                    code.leave()
            by_elements(code, size, rows, items, to, source)
            code.leave()


def _by_rows(code: Code, rows: Int, length: Int, to: Grid, source: Grid, ahead: Int) -> None:
    """Copy dense rows of `length` bytes, and leave the function.

    A row takes moves of one size. The last overlaps the one before, to stay inside the row.
    """

    def move(size: int, into: Int, at: Int) -> None:
        code.prefetch(at + ahead)
        code.write(into, code.read(at, ir.VectorType(I8, size) if size > 8 else ir.IntType(64)))

    largest = code.min(length.floor_pow2(), 64)
    for size in (64, 32, 16, 8):
        with code.when(largest == size):
            with code.when(length == size):
                with code.loop(rows) as row:
                    move(size, to.at(row), source.at(row))
                code.leave()
            with code.loop(rows) as row:
                into, at = to.at(row), source.at(row)
                with code.loop(length - size, size) if size == 64 else nullcontext(0) as offset:
                    move(size, into + offset, at + offset)
                move(size, into + (length - size), at + (length - size))
            code.leave()


def _fill(code: Code, width: int, rows: Int, length: Int, to: Grid, source: Grid) -> None:
    """Repeat each row's one element over `length` bytes. The last two vectors overlap."""
    with code.loop(rows) as row:
        single = code.read(source.at(row), ir.VectorType(ir.IntType(8 * width), 1))
        repeated = code.shuffle(single, single, [0] * (32 // width))
        with code.loop(length, 32) as offset:
            code.write(to.at(row) + code.min(offset, length - 32), repeated)


def by_elements(code: Code, width: int, rows: Int, items: Int, to: Grid, source: Grid) -> None:
    """The inner loop is unrolled, or its speed would depend on where its code happens to lie."""
    unrolled = items & -4
    with code.loop(rows) as row:
        for start, stop, step in ((0, unrolled, 4), (unrolled, items, 1)):
            with code.when(stop > start), code.loop(stop, step, start) as item:
                into, at = to.at(row, item), source.at(row, item)
                for k in range(step):
                    element = code.read(at + source.item * k, ir.IntType(8 * width))
                    code.write(into + to.item * k, element)


def by_squares(
    code: Code, width: int, side: int, rows: Int, items: Int, to: Grid, source: Grid, ahead: Number
) -> None:
    """Transpose in registers, from dense rows to dense columns, prefetching `ahead` bytes on.

    The last square of each side overlaps the one before.
    """
    with code.loop(rows, side) as top, code.loop(items, side) as left:
        row, item = code.min(top, rows - side), code.min(left, items - side)
        into, at = to.at(row, item), source.at(row, item)
        addresses = [at + source.row * k for k in range(side)]
        for address in addresses:
            code.prefetch(address + ahead)
        square = [code.read(at, ir.VectorType(ir.IntType(8 * width), side)) for at in addresses]
        for k, vector in enumerate(_transposed(code, square)):
            code.write(into + to.item * k, vector)


def _transposed(code: Code, square: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """The columns of as many vectors of integers as each has lanes.

    Shuffles within 128 bits are the cheap ones. So squares of that size are transposed first,
    and then change places.
    """
    side = len(square)
    near = min(128 // square[0].type.element.width, side)

    def interleaved(rows: Sequence[ir.Value], unit: int, span: int) -> Sequence[ir.Value]:
        half = len(rows) // 2
        firsts = [
            k - k % span + k % span // (2 * unit) * unit + k % unit + k // unit % 2 * side
            for k in range(side)
        ]
        for _ in range(half.bit_length()):
            rows = [
                code.shuffle(a, b, [lane + offset for lane in firsts])
                for a, b in zip(rows[:half], rows[half:], strict=True)
                for offset in (0, span // 2)
            ]
        return rows

    small = [interleaved(square[k : k + near], 1, near) for k in range(0, side, near)]
    columns = [interleaved(rows, near, side) for rows in zip(*small, strict=True)]
    return [column for group in zip(*columns, strict=True) for column in group]
