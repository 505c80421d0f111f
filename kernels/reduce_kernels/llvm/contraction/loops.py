"""The vector loops of a contraction.

A tile's counter holds, for each level, row and vector of columns, the state of 2^level elements.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from copy import copy as copy_of

import torch
from llvmlite import ir

from reduce_kernels.llvm.builder import I32, Code, Int, Number, Record
from reduce_kernels.llvm.contraction.table import (
    COLUMNS,
    MOST_ROWS,
    ROWS,
    Cursor,
    Reading,
    is_staged,
)
from reduce_kernels.llvm.frame import Buffer, Carry, Counter
from reduce_kernels.llvm.vectors import State, Vectors, depth_first
from reduce_runtime.plugin import LOAD_TYPES


def fold(
    code: Code, params: Int, cursors: Int, tile: Int, done: Int, size: Int, index: Int
) -> None:
    """Push `size` more elements of each of a tile's outputs, which hold `done` so far."""
    p = Vectors(code, params)
    inputs, (counter, rows, _) = inputs_of(p, cursors), tile_at(tile)
    for at, step in steps(p, size):
        position = done + at
        subtree = _subtree(p, inputs, code.module.options, at, step, index + position)
        carry = Carry.at(position, step)
        with code.loop(rows) as row:
            counter_of(p, counter, rows, row).push(subtree(row), carry)


def tile_at(address: Int) -> list[Int]:
    """A tile's counter, its number of rows, and its number of vectors in a row."""
    return [address.code.load(address, k) for k in range(3)]


def inputs_of(p: Vectors, cursors: Int) -> list[Input]:
    pairs = enumerate(zip(p.program.inputs, p.code.module.options.ways, strict=True))
    return [Input(p, Record(Cursor, cursors, k), dtype, *ways) for k, (dtype, ways) in pairs]


def steps(p: Vectors, size: Int) -> Iterator[tuple[Int, int]]:
    """Loops over aligned blocks of `size` elements, largest first: each one's start and size."""
    stop: Number = 0
    for step in (p.lanes, 4, 1):
        start, stop = stop, size & -step
        with p.code.when(stop > start), p.code.loop(stop, step, start) as at:
            yield at, step


def counter_of(p: Vectors, address: Int, vectors: Number, number: Number) -> Counter:
    return Counter(Buffer(p, address), vectors * p.lanes, number * p.lanes)


def finish(code: Code, params: Int, cursors: Int, tile: Int, length: Int, count: Int) -> None:
    """Write a tile's results, once its counter has counted to `length`."""
    p, (counter, rows, vectors) = Vectors(code, params), tile_at(tile)
    records = [Record(Cursor, cursors, k) for k in range(len(p.program.outputs))]
    places = [(cursor.address, cursor.pitch) for cursor in records]
    with code.loop(rows) as row, code.loop(vectors) as v:
        state = counter_of(p, counter, rows * vectors, row * vectors + v).total(length)
        results = p.finish(state, p.spread(count))
        for result, (address, pitch), dtype in zip(results, places, p.program.outputs, strict=True):
            p.write(address + row * pitch + v * (p.lanes * dtype.itemsize), result, dtype)


def copy(
    code: Code, buffer: Int, pitch: Int, tensor: Int, offsets: Int, lines: Int, n: Int, stride: Int
) -> None:
    """Move `n` elements of each line between a tensor and a buffer.

    The options are the dtype, and "in", "widened" or "out". A buffer's lines have a vector to
    spare at their ends.
    """
    p, (dtype, direction) = Vectors(code, buffer), code.module.options
    width = dtype.itemsize
    held = LOAD_TYPES[dtype].dtype.itemsize if direction == "widened" else width

    @contextlib.contextmanager
    def each_line() -> Iterator[tuple[Int, Int]]:
        with code.loop(lines) as line:
            yield buffer + line * pitch, tensor + code.load(offsets, line)

    def move(line: tuple[Int, Int], at: Int, mask: ir.Value = None, single: bool = False) -> None:
        type = ir.IntType(8 * width) if single else p.bits(width)
        near, far = line[0] + at * held, line[1] + at * stride
        if direction == "out":
            p.write_bits(far, code.read(near, type), mask)
        else:
            value = p.read_bits(far, type, mask)
            if held != width:
                value = p.widen(p.splat(value) if single else value, dtype)
                value = code.builder.extract_element(value, I32(0)) if single else value
            code.write(near, value)

    with code.when(stride != width):
        with code.loop(n) as at, each_line() as line:
            move(line, at, single=True)
        code.leave()
    # A line at a time, so that the processor's prefetcher can follow.
    whole = n & -p.lanes
    with code.when(whole > 0), each_line() as line, code.loop(whole, p.lanes) as at:
        move(line, at)
    with code.when(whole < n):
        mask = p.first(n - whole)
        with each_line() as line:
            move(line, whole, mask)


class Input:
    """One input's share of a tile. A staged input is in its buffer, already widened."""

    def __init__(self, p: Vectors, cursor: Record, dtype: torch.dtype, across: int, along: int):
        self.p, self.across, self.along = p, across, along
        self.by_row = ROWS in (across, along)
        self.panels = p.code.module.options.panels
        self.staged = is_staged(across, along, self.panels)
        self.dtype = LOAD_TYPES[dtype].dtype if self.staged else dtype
        self.width = self.dtype.itemsize
        self.address, self.ahead = cursor.address, cursor.ahead
        self.pitch = (MOST_ROWS + p.lanes) * self.width if along == ROWS else cursor.pitch

    def moved(self, columns: Int) -> Input:
        other = copy_of(self)
        other.address += columns * (self.width if self.along == COLUMNS else self.pitch)
        return other

    def element(self, row: Int, at: Int, k: int) -> ir.Value:
        """One element of a row, in every lane."""
        p, address = self.p, self.in_row(row, at, k)
        if self.dtype != torch.bfloat16:
            return p.element(address, self.dtype)
        # Twice in each word, it needs no shuffle to widen.
        halves = p.widened(2).splat(p.code.read(address, ir.IntType(16)))
        return p.unpack(p.builder.bitcast(halves, p.bits(4)), 0)

    def in_row(self, row: Int, at: Int, k: int) -> Int:
        if self.along == ROWS:
            return self.address + at * self.pitch + row * self.width + k * self.pitch
        return self.address + at * self.width + row * self.pitch + k * self.width

    def lines(self, at: Int, step: int) -> list[ir.Value]:
        """A column input's vectors for a step, as they lie in memory."""
        p, code = self.p, self.p.code
        address = self.address + at * (self.pitch if self.along == COLUMNS else self.width)
        vectors = []
        for _ in range(step):
            if not self.panels:  # which prefetch while they multiply
                code.prefetch(address + self.ahead)
            vectors.append(p.elements(address, self.dtype))
            address += self.pitch
        return vectors

    def columns(self, at: Int, step: int) -> list[ir.Value]:
        """A column input's vector of columns for each element of a step."""
        p, code = self.p, self.p.code
        if self.along == COLUMNS:
            return self.lines(at, step)
        if step == p.lanes:
            return _transposed(p, self.lines(at, step))
        vectors, address = [p.bits(self.width)(ir.Undefined)] * step, self.address + at * self.width
        for lane in range(p.lanes):
            for k, bits in enumerate(vectors):
                element = code.read(address + k * self.width, bits.type.element)
                vectors[k] = code.builder.insert_element(bits, element, I32(lane))
            address += self.pitch
        return [p.widen(bits, self.dtype) for bits in vectors]


def _subtree(
    p: Vectors, inputs: list[Input], reading: Reading, at: Int, step: int, index: Int
) -> Callable[[Int], State]:
    """Load the column inputs for a step, and return the function that folds it for a row."""
    dots = reading.dots and step == p.lanes
    held = [[] if x.by_row else (x.lines if dots else x.columns)(at, step) for x in inputs]

    def by_columns(row: Int) -> State:
        def leaf(k: int) -> State:
            values = [
                x.element(row, at, k) if x.by_row else vectors[k]
                for x, vectors in zip(inputs, held, strict=True)
            ]
            return p.lift(values, p.spread(index + k) if p.program.uses_index else None)

        return depth_first(leaf, lambda a, b, half: p.combine(a, b, half, half), 0, step)

    def by_dots(row: Int) -> State:
        indices = p.ramp(index)
        values = [
            [p.elements(x.in_row(row, at, 0), x.dtype)] * step if x.by_row else vectors
            for x, vectors in zip(inputs, held, strict=True)
        ]

        def join(a: State, b: State, half: int) -> State:
            left, right = (p.pick(a, b, _halves(p.lanes, half, side)) for side in (0, 1))
            return p.combine(left, right, half, half)

        return depth_first(lambda k: p.lift([x[k] for x in values], indices), join, 0, step)

    return by_dots if dots else by_columns


@functools.cache
def _halves(lanes: int, columns: int, side: int) -> Sequence[int]:
    """The shuffle that takes the left or right one of each pair of neighbours from two vectors.

    Each vector holds parts of `columns` columns. The first two levels stay within groups of four
    lanes, and later ones move whole groups, so each is one cheap instruction. After the last level
    the columns are in order.
    """
    if columns < 4:
        return [v + g + k + side for g in range(0, lanes, 4) for v in (0, lanes) for k in (0, 2)]
    return [g + k for g in range(4 * side, 2 * lanes, 8) for k in range(4)]


def _transposed(p: Vectors, vectors: list[ir.Value]) -> list[ir.Value]:
    def join(a: State, b: State, half: int) -> State:
        return [x for side in (0, 1) for x in p.pick(a, b, _halves(p.lanes, half, side))]

    return depth_first(lambda k: [vectors[k]], join, 0, p.lanes)
