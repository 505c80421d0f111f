"""The vector loops of one program, which the driver calls.

A pass rounds its count up to whole vectors, and the spare lanes hold garbage that no real lane ever
meets. Every subtree that a pass builds is full, so none needs a mask.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from llvmlite import ir

from reduce_kernels.llvm.builder import CACHE_LINE, I32, I64, PAGE, Code, Int, Number
from reduce_kernels.llvm.frame import Buffer, Carry, Counter
from reduce_kernels.llvm.general.table import FOLD, Worker
from reduce_kernels.llvm.vectors import State, Vectors, Widen, depth_first
from reduce_runtime.plugin import Type

#: The address in each input of the vector that begins this many elements into a step.
Addresses: TypeAlias = "Callable[[int], list[Int]]"


class _Source(NamedTuple):
    """An input, and its Cursor as it was when the pass began."""

    dtype: torch.dtype
    address: Int
    row_stride: Int
    layer_stride: Int
    ahead: Int

    def at(self, row: Number, element: Number = 0) -> _Source:
        moved = self.address + row * self.row_stride + element * self.dtype.itemsize
        return self._replace(address=moved)

    def in_layer(self, layer: Int) -> _Source:
        return self._replace(address=self.address + layer * self.layer_stride)


class _Pass(Vectors):
    """The program within one pass."""

    def __init__(self, code: Code, place: Int) -> None:
        program, self.worker = code.module.program, Worker(code, place)
        assert program is not None
        super().__init__(code, self.worker.operand(len(program.inputs + program.outputs)).at)
        self.place, self.unit = self.worker.place, self.worker.table.unit if program.consumes else 1

    def sources(self) -> list[_Source]:
        cursors = map(self.worker.cursor, range(len(self.program.inputs)))
        return [
            _Source(dtype, cursor.address, cursor.row_stride, cursor.layer_stride, cursor.ahead)
            for dtype, cursor in zip(self.program.inputs, cursors, strict=True)
        ]

    def output(self, k: int) -> Int:
        return self.worker.cursor(len(self.program.inputs) + k).address

    def fetch(self, sources: list[_Source], row: Number, element: Number) -> State:
        return [self.elements(source.at(row, element).address, source.dtype) for source in sources]

    def prefetch(self, source: _Source, elements: int) -> None:
        for line in range(0, elements * source.dtype.itemsize, CACHE_LINE):
            self.code.prefetch(source.address + source.ahead + line)

    def joiner(self, widen: Widen) -> Callable[[State, State, int], State]:
        """The function that combines two states of so many elements each."""
        return lambda a, b, size: self.combine(a, b, self.unit * size, self.unit * size, widen)

    def with_wide_indices(self, state: State, widen: Widen) -> State:
        """Within a fold, an index is 32 bits and relative to the fold's start."""
        pairs = zip(state, self.program.state, strict=True)
        return [widen(value) if type is Type.INDEX else value for value, type in pairs]


def lift(code: Code, place: Int, to: Int, rows: Int, width: Int, index: Int, mask: Int) -> None:
    """States [row][layer][lane], each lifted at `index + row + (lane & mask)`."""
    p = _Pass(code, place)
    target, sources, layers = Buffer(p, to), p.sources(), p.place.layers
    with code.loop(layers) as layer, code.loop(width, p.lanes) as lane, code.loop(rows) as row:
        here = [source.in_layer(layer).at(row, lane) for source in sources]
        for source in here:
            p.prefetch(source, 1)
        indices = p.builder.add(p.spread(index + row), p.builder.and_(p.ramp(lane), p.spread(mask)))
        target[(row * layers + layer) * width + lane] = p.lift(p.fetch(here, 0, 0), indices)


def merge(code: Code, place: Int, to: Int, a: Int, b: Int, rows: Int, na: Int, nb: Int) -> None:
    """to[row] = combine(a[2 * row], b[2 * row]), where a row has a state for each of the tile's."""
    p = _Pass(code, place)
    target, left, right = (Buffer(p, address) for address in (to, a, b))
    width = p.place.layers * p.place.width
    with code.loop(rows * width, width) as row, code.loop(width, p.lanes) as lane:
        target[row + lane] = p.combine(left[row * 2 + lane], right[row * 2 + lane], na, nb)


def move(code: Code, place: Int, to: Int, number: Int, source: Int, source_number: Int) -> None:
    p = _Pass(code, place)
    Buffer(p, to).copy(number, Buffer(p, source), source_number)


def resume(code: Code, place: Int, to: Int) -> None:
    """Read back the tile's states that were emitted, from one array per field."""
    p = _Pass(code, place)
    fields = [(p.output(k), type) for k, type in enumerate(p.program.state)]
    with code.loop(p.place.layers * p.place.width, p.lanes) as lane:
        Buffer(p, to)[lane] = [p.read(at + lane * type.dtype.itemsize, type) for at, type in fields]


def finish(code: Code, place: Int, source: Int) -> None:
    """Write the tile's results to one array per output."""
    p = _Pass(code, place)
    outputs = [(p.output(k), dtype) for k, dtype in enumerate(p.program.outputs)]
    count = p.spread(p.worker.table.total)
    with code.loop(p.place.layers * p.place.width, p.lanes) as lane:
        results = p.finish(Buffer(p, source)[lane], count)
        for result, (address, dtype) in zip(results, outputs, strict=True):
            p.write(address + lane * dtype.itemsize, result, dtype)


# Vectors run along the reduced axis.


@contextlib.contextmanager
def _interleaved(
    code: Code, rows: Int, width: Int, step: int, streams: Int
) -> Iterator[tuple[Int, Int]]:
    """Every step of every row, taken by turns from `streams` places that lie far apart."""
    by_rows = rows >= streams
    row_jump = code.select(by_rows, rows.ceil_div(streams), 0)
    jump = code.select(by_rows, 0, width.ceil_div(streams).round_up(step))
    first_rows, firsts = code.select(by_rows, row_jump, rows), code.select(by_rows, width, jump)
    with code.loop(first_rows) as first_row, code.loop(firsts, step) as first:
        row, at = code.var(first_row), code.var(first)
        with code.while_(lambda: (row < rows) & (at < width)):
            yield row.now(), at.now()
            row.set(row + row_jump)
            at.set(at + jump)


def fold_rows(
    code: Code, place: Int, to: Int, pitch: Int, rows: Int, width: Int, index: Int, mask: Int
) -> None:
    """Rows of states, `pitch` apart, each of FOLD neighbouring elements.

    Element k of a row is lifted at `index + (k & mask)`. The mask is -1 unless the row holds
    several outputs' short blocks.
    """
    p = _Pass(code, place)
    builder, sources, step = code.builder, p.sources(), FOLD * p.lanes

    def walk(in_any_order: bool) -> None:
        with _interleaved(code, rows, width, step, p.worker.tiling.streams) as (row, at):
            here = [source.at(row, at) for source in sources]
            for source in here:
                p.prefetch(source, step)

            def widen(relative: ir.Value) -> ir.Value:
                within = builder.add(builder.zext(relative, p.vector(I64)), p.spread(at))
                return builder.add(p.spread(index), builder.and_(within, p.spread(mask)))

            def addresses(first: int) -> list[Int]:
                return [source.at(0, first).address for source in here]

            if in_any_order:
                state = _fold_in_any_order(p, addresses, widen, index + at)
            else:
                state = _fold_neighbours(p, addresses, widen)
            Buffer(p, to)[row * pitch + at // FOLD] = p.with_wide_indices(state, widen)

    if p.program.order_free or p.program.on_integers:
        with code.when(mask == -1):
            walk(True)
            code.leave()
    walk(False)


def fold_padded(code: Code, place: Int, to: Int, size: Int, present: Int, index: Int) -> None:
    """fold_rows for blocks of one to FOLD vectors, of which only `present` elements count.

    That takes a ragged end in one pass rather than one for each of its aligned blocks, but it
    needs a combine that may be padded.
    """
    p = _Pass(code, place)
    assert p.program.padding is not None
    builder, sources, shift = code.builder, p.sources(), size.log2()
    padding, last, bound = p.constants(p.program.padding), p.spread32(size - 1), p.spread32(present)
    offsets = {
        first: [
            (first >> shift) * s.row_stride + (first & (size - 1)) * s.dtype.itemsize
            for s in sources
        ]
        for first in range(0, FOLD * p.lanes, p.lanes)
    }

    def widen(relative: ir.Value) -> ir.Value:
        within = builder.zext(builder.and_(relative, last), p.vector(I64))
        return builder.add(p.spread(index), within)

    def pad(state: State, relative: ir.Value) -> State:
        counts = builder.icmp_signed("<", builder.and_(relative, last), bound)
        return p.choose(counts, state, padding)

    with code.loop(p.place.lanes, FOLD * p.lanes >> shift) as row:
        starts = [source.at(row) for source in sources]

        def addresses(first: int) -> list[Int]:
            pairs = zip(starts, offsets[first], strict=True)
            here = [start._replace(address=start.address + offset) for start, offset in pairs]
            for source in here:
                p.prefetch(source, p.lanes)
            return [source.address for source in here]

        Buffer(p, to)[row * size // FOLD] = _fold_neighbours(p, addresses, widen, pad)


def _is_packed(p: _Pass) -> bool:
    """Whether a 32-bit word holds two elements, of which a shift or a mask widens either."""
    return all(dtype == torch.bfloat16 for dtype in p.program.inputs)


def _fold_in_any_order(p: _Pass, addresses: Addresses, widen: Widen, index: Int) -> State:
    def indices(first: int, step: int) -> ir.Value:
        return p.builder.add(p.ramp(index, step), p.vector(I64)(first))

    def leaf(k: int) -> State:
        if _is_packed(p):
            first, odd = (k & -2) * p.lanes, k & 1
            words = [p.read(at, Type.I32) for at in addresses(first)]
            return p.lift([p.unpack(word, odd) for word in words], indices(first + odd, 2))
        elements = list(map(p.elements, addresses(k * p.lanes), p.program.inputs))
        return p.lift(elements, indices(k * p.lanes, 1))

    return depth_first(leaf, p.joiner(widen), 0, FOLD)


def _fold_neighbours(
    p: _Pass,
    addresses: Addresses,
    widen: Widen,
    pad: Callable[[State, ir.Value], State] | None = None,
) -> State:
    """FOLD vectors of elements to one of states."""
    code, lanes, packed, join = p.code, p.lanes, _is_packed(p), p.joiner(widen)

    def pairs(first: int) -> tuple[State, list[int]]:
        """The first level splits the elements themselves, which are fewer than the fields."""
        evens = list(range(0, 2 * lanes, 2)) if packed else p.near_evens
        sides: tuple[State, State] = ([], [])
        for *both, dtype in zip(
            addresses(first), addresses(first + lanes), p.program.inputs, strict=True
        ):
            if packed:
                if pad:
                    a, b = (code.read(at, ir.VectorType(I32, lanes // 2)) for at in both)
                    words = code.shuffle(a, b, range(lanes))
                else:
                    words = p.read(both[0], Type.I32)
                halves = [p.unpack(words, odd) for odd in (0, 1)]
            else:
                a, b = (p.elements(at, dtype) for at in both)
                halves = [p.shuffle(a, b, [k + odd for k in evens]) for odd in (0, 1)]
            for side, half in zip(sides, halves, strict=True):
                side.append(half)
        states = []
        for odd, side in enumerate(sides):
            relative = p.vector(I32)([first + k + odd for k in evens])
            state = p.lift(side, relative, widen)
            states.append(pad(state, relative) if pad else state)
        return join(states[0], states[1], 1), [first + k for k in evens]

    return p.fold_neighbours(pairs, FOLD, join)


def halve(code: Code, place: Int, to: Int, at: Int, pitch: Int, width: Int, count: Int) -> None:
    """Combine neighbouring states of `count` elements each.

    Each of the tile's lanes has `width` states, a power of two. Those of the next start `pitch`
    states on, and a gap between them is whole vectors.
    """
    p = _Pass(code, place)
    target, source, shift, gap = Buffer(p, to), Buffer(p, at), width.log2(), pitch - width
    states = p.place.lanes * width
    last = (states - 1) & -p.lanes  # stale states beyond it could overflow or underflow
    with code.loop(states >> 1, p.lanes) as lane:
        second = code.min(lane * 2 + p.lanes, last)
        a, b = (source[k + (k >> shift) * gap] for k in (lane * 2, second))
        target[lane] = p.combine(*p.unzip(a, b), count, count)


# Vectors run across outputs, or across the lines of a transposed view.


def _prefetcher(p: _Pass, source: _Source, width: Int) -> Callable[[Int, Int], None]:
    """`prefetch(start, lane)` asks for as many lines as one step of a fold across rows reads.

    Rows that abut, several to a page, look like no stream to the processor if they are taken by
    turns. So those are asked for in address order.
    """
    code, size, stride = p.code, source.dtype.itemsize, source.row_stride
    sharing = max(CACHE_LINE // (p.lanes * size), 1)  # vectors in a line
    in_order = (stride <= width * size) & (stride <= PAGE // 2)
    pace = code.select(in_order, FOLD * size, size)
    turn = code.select(in_order, 0, stride)
    gap = code.select(in_order, p.lanes * size, stride) * sharing

    def prefetch(start: Int, lane: Int) -> None:
        first = start + source.ahead + lane * pace + (lane // p.lanes & sharing - 1) * turn
        for line in range(FOLD // sharing):
            code.prefetch(first + gap * line)

    return prefetch


def fold_columns(code: Code, place: Int, to: Int, rows: Int, index: Int) -> None:
    """States [row][layer][lane], each of FOLD neighbouring rows of the inputs."""
    p = _Pass(code, place)
    sources, layers, width = p.sources(), p.place.layers, p.place.width
    prefetchers = [_prefetcher(p, source, width) for source in sources]
    with code.loop(layers) as layer, code.loop(rows) as row:
        here = [source.in_layer(layer).at(row * FOLD) for source in sources]
        first, base = (row * layers + layer) * width, p.spread(index + row * FOLD)

        def widen(relative: ir.Value) -> ir.Value:
            return code.builder.add(base, code.builder.zext(relative, base.type))

        with code.loop(width, p.lanes) as lane:
            for prefetch, source in zip(prefetchers, here, strict=True):
                prefetch(source.address, lane)

            def leaf(k: int) -> State:
                return p.lift(p.fetch(here, k, lane), p.splat(I32(k)), widen)

            state = depth_first(leaf, p.joiner(widen), 0, FOLD)
            Buffer(p, to)[first + lane] = p.with_wide_indices(state, widen)


class _Skewed(_Pass):
    """Pairs rows for lanes that begin at `position`, each one line after the one before.

    If a lane's start has the bit `size` set, its pairs of blocks of `size` begin one row earlier.
    So each level carries its last row over, in a row of `carries`.
    """

    def __init__(self, code: Code, place: Int, position: Int) -> None:
        super().__init__(code, place)
        self.position, self.line = position, self.worker.tiling.line
        self.carries = Buffer(self, place + self.worker.offsets.carries)

    def early(self, lane: Int, size: Number) -> ir.Value:
        lanes = self.vector(I32)(list(range(self.lanes)))
        offsets = self.builder.mul(lanes, self.spread32(self.line))
        starts = self.builder.add(self.spread32(self.position + lane * self.line), offsets)
        return self.from_bits(self.builder.and_(starts, self.spread32(size)), Type.BOOL)

    def pair(self, early: ir.Value, before: State, a: State, b: State, size: Number) -> State:
        if self.program.simple:  # its operands may change places, which saves a choice
            return self.combine(self.choose(early, before, b), a, size, size)
        return self.combine(self.choose(early, before, a), self.choose(early, a, b), size, size)


def fold_skewed(
    code: Code, place: Int, done: Int, rows: Int, width: Int, position: Int, index: Int
) -> None:
    """Push rows of skewed lanes, which are a line apart in index too, after `done` of a window's.

    The work buffer is their binary counter, so that reading never pauses for its higher levels.
    """
    p = _Skewed(code, place, position)
    sources, offsets = p.sources(), p.multiples(p.line)
    prefetchers = [_prefetcher(p, source, width) for source in sources]
    work = Buffer(p, place + p.worker.offsets.work)
    # A vector's lines are a multiple of FOLD elements, so these are the same for every vector.
    sizes = [1 << level for level in range(FOLD.bit_length() - 1)]
    early = {size: p.early(code.constant(0), size) for size in sizes}
    with code.loop(rows, FOLD) as row:
        here, carry = [source.at(row) for source in sources], Carry.at(done + row, FOLD)
        with code.loop(width, p.lanes) as lane:
            for prefetch, source in zip(prefetchers, here, strict=True):
                prefetch(source.address, lane)
            last = {size: p.carries[width * level + lane] for level, size in enumerate(sizes)}

            def leaf(k: int) -> State:
                indices = code.builder.add(p.spread(index + row + k + lane * p.line), offsets)
                return p.lift(p.fetch(here, k, lane), indices)

            def join(a: State, b: State, half: int) -> State:
                before, last[half] = last[half], b
                return p.pair(early[half], before, a, b, half)

            def merge(a: State, b: State, size: Int, _: Int) -> State:
                at = width * size.trailing_zeros() + lane
                before, p.carries[at] = p.carries[at], b
                return p.pair(p.early(lane, size), before, a, b, size)

            state = depth_first(leaf, join, 0, FOLD)
            for level, size in enumerate(sizes):
                p.carries[width * level + lane] = last[size]
            Counter(work, width, lane, merge).push(state, carry)


def keep_blocks(
    code: Code, place: Int, to: Int, lanes: Int, position: Int, window: Int, stop: Int
) -> None:
    """Copy the block that each lane has finished, if it begins in its line and ends by `stop`."""
    p = _Pass(code, place)
    block, line = p.worker.tiling.prefold, p.worker.tiling.line
    work, level = Buffer(p, place + p.worker.offsets.work), block.log2()
    top = level * lanes.round_up(p.lanes)
    with code.loop(lanes) as lane:
        line_start = position + lane * line
        start = (line_start & -block) + window * block
        with code.when(
            (start >= line_start) & (start < line_start + line) & (start + block <= stop)
        ):
            Buffer(p, to).copy(start >> level, work, top + lane)
