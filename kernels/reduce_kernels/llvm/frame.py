"""What every walk is built from: lists of axes, buffers of states, and the binary counter.

A walk also reads its table through `builder.Record`, and shares out its tasks by `threads.deal`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from reduce_kernels.llvm.builder import WORD, Int, Number, Values, moved
from reduce_kernels.llvm.vectors import State, Vectors
from reduce_runtime.plugin import Type


class Axes:
    """A list of axes in a table, innermost first. Each is a size and then `columns` strides.

    Only the strides in `chosen` are read, which by default are all.
    """

    def __init__(self, at: Int, columns: Number = 1, chosen: Sequence[Number] = ()) -> None:
        self.at, self.columns = at, columns
        self.chosen = chosen or range(columns)  # type: ignore[arg-type]

    @property
    def size(self) -> Int:
        """That of the innermost axis."""
        return self.at.code.load(self.at)

    @property
    def strides(self) -> list[Int]:
        """Those of the innermost axis."""
        return [self.at.code.load(self.at, k + 1) for k in self.chosen]

    def outer(self, skipped: Number = 1) -> Axes:
        """The list without its innermost axes."""
        return Axes(self.at + (self.columns + 1) * skipped * WORD, self.columns, self.chosen)

    def locate(self, bases: Sequence[Int], index: Int) -> list[Int]:
        """The addresses at a flat index, which must be below the product of the sizes."""

        def step(at: Int, rest: Int, addresses: list[Int]) -> Values:
            axes = Axes(at, self.columns, self.chosen)
            rest, coordinate = divmod(rest, axes.size)
            return axes.outer().at, rest, moved(addresses, axes.strides, coordinate)

        code, start = self.at.code, [self.at, index, bases]
        at, rest, addresses = code.repeat(start, lambda at, rest, _: rest >= code.load(at), step)
        return moved(addresses, Axes(at, self.columns, self.chosen).strides, rest)

    def left_in_run(self, index: Int) -> Int:
        """How many elements from this one on are evenly spaced."""
        size = self.size
        return size - index % size


@contextlib.contextmanager
def runs(start: Int, stop: Int, run: Int) -> Iterator[tuple[Int, Int]]:
    """A loop over the parts of a range between multiples of `run`, as their starts and stops."""
    code = start.code
    position = code.var(start)
    with code.while_(lambda: position < stop):
        first = position.now()
        position.set(code.min(first - first % run + run, stop))
        yield first, position.now()


@contextlib.contextmanager
def ordered_runs(start: Int, stop: Int, run: Int, order: Int) -> Iterator[tuple[Int, Int, Int]]:
    """`runs`, and where each one's first element lies.

    `order` is 0, or the address of each element's place. A run then ends where the places jump.
    """
    code = start.code
    position = code.var(start)
    with code.while_(lambda: position < stop):
        first = position.now()

        def in_order() -> Values:
            place, end = code.load(order, first), code.var(first + 1)
            with code.while_(
                lambda: (
                    (end < stop)
                    & (code.load(order, code.min(end.now(), stop - 1)) - place == end - first)
                )
            ):
                end.set(end + 1)
            return place, end.now()

        place, end = code.branch(
            order == 0, lambda: (first, code.min(first - first % run + run, stop)), in_order
        )
        position.set(end)
        yield first, end, place


def slice_of(addresses: Sequence[Int], ordered: Int) -> tuple[Int, Int, Int]:
    """A row's start, stop and order, from its addresses in the inputs of `Slices`."""
    code, (starts, lengths, order) = ordered.code, addresses
    start = code.load(starts)
    return start, start + code.load(lengths), code.select(ordered == 0, 0, order)


class Buffer:
    """States in memory. `buffer[n]` loads or stores the vector that starts at state n.

    It holds whole vectors, one field after another: states 0 to V - 1, then V to 2V - 1, and so on.
    """

    def __init__(self, vectors: Vectors, address: Int) -> None:
        self.vectors, self.code, self.address = vectors, vectors.code, address

    def fields(self, first: Number) -> Iterator[tuple[Type, Int]]:
        """The address of each field of the vector that starts at state `first`."""
        address = self.address + first * self.vectors.program.state_bytes
        for type in self.vectors.program.state:
            yield type, address
            address += self.vectors.lanes * type.dtype.itemsize

    def single(self, number: Int) -> Iterator[tuple[Type, Int]]:
        """The address of each field of one state."""
        lanes = self.vectors.lanes
        for type, address in self.fields(number & -lanes):
            yield type, address + number % lanes * type.dtype.itemsize

    def __getitem__(self, first: Number) -> State:
        return [self.vectors.read(address, type) for type, address in self.fields(first)]

    def __setitem__(self, first: Number, state: State) -> None:
        for value, (_, address) in zip(state, self.fields(first), strict=True):
            self.code.write(address, self.vectors.to_memory(value))

    def copy(self, number: Int, source: Buffer, source_number: Int) -> None:
        """Copy one state."""
        pairs = zip(self.single(number), source.single(source_number), strict=True)
        for (type, to), (_, at) in pairs:
            self.code.write(to, self.code.read(at, ir.IntType(8 * type.dtype.itemsize)))


class Carry(NamedTuple):
    """What pushing one aligned block does to a counter. It is the same for every row."""

    #: The level of the block itself.
    lowest: Number
    #: The sizes of the blocks that it merges with, as bits.
    blocks: Int
    #: The level that they reach together.
    level: Int

    @classmethod
    def at(cls, position: Int, size: Number = 1) -> Carry:
        after = position + size
        lowest = size.bit_length() - 1 if isinstance(size, int) else size.trailing_zeros()
        return cls(lowest, position & ~after, after.trailing_zeros())


class Counter:
    """A binary counter for a vector of rows: level k holds the state of a block of 2^k elements.

    That is at `first + k * pitch` in the buffer. `merge` stands in for the program's combine.
    """

    def __init__(
        self,
        buffer: Buffer,
        pitch: Number,
        first: Number,
        merge: Callable[..., State] | None = None,
    ) -> None:
        self.buffer, self.pitch, self.first = buffer, pitch, first
        self.merge = merge or buffer.vectors.combine

    def at(self, level: Int) -> Int:
        return level * self.pitch + self.first

    def precede(self, blocks: Int, state: State, count: Number) -> State:
        """Put the block of each bit of `blocks` before a state of `count` elements."""

        def step(rest: Int, count: Int, state: State) -> Values:
            size, left = rest & -rest, self.buffer[self.at(rest.trailing_zeros())]
            return rest & rest - 1, count + size, self.merge(left, state, size, count)

        return self.buffer.code.repeat([blocks, count, state], lambda rest, *_: rest != 0, step)[2]

    def push(self, state: State, carry: Carry) -> State:
        """Add a block, and return the larger one that it completes."""

        def step(level: Int, state: State) -> State:
            return self.merge(self.buffer[self.at(level)], state, 1 << level, 1 << level)

        # The levels are consecutive, so this loop needs fewer instructions than `precede`.
        state = self.buffer.code.carry(carry.lowest, carry.level, state, step)
        self.buffer[self.at(carry.level)] = state
        return state

    def total(self, count: Int) -> State:
        """The state of all `count` elements that have been pushed."""
        last = count & -count
        return self.precede(count - last, self.buffer[self.at(count.trailing_zeros())], last)
