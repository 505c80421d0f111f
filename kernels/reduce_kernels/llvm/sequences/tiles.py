"""What scans, masks and groups share: their table, their tiles, and access to memory.

A *tile* is a run of neighbouring rows. Either tiles are dealt to `workers` threads, or one tile
after another is cut into *pieces* for `helpers` threads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from reduce_kernels.llvm.builder import I32, WORD, Code, Int, Number, Record, moved
from reduce_kernels.llvm.frame import Axes
from reduce_kernels.llvm.sequences.states import Lanes, States
from reduce_kernels.llvm.threads import deal
from reduce_kernels.llvm.vectors import State
from reduce_runtime.plugin import Function

#: How many elements ahead a walk along a row prefetches.
AHEAD = 1024


class Form(NamedTuple):
    """All that shapes a walk's code, beside the program."""

    across: bool
    #: Of the inputs, the key if there is one, the outputs, and a scan's stack.
    dtypes: tuple[torch.dtype, ...]
    #: Per operand, the elements from one lane to the next if they are -1, 0 or 1, else None.
    gaps: tuple[int | None, ...]
    #: Vectors that a scan along a row takes at once.
    unroll: int = 1
    #: A masked row is one run, and no longer than a block.
    short: bool = False
    update: Function | None = None


class Table(NamedTuple):
    """It is followed by a Tiling, the parameters, and the bytes to each operand's first element.

    Last is a list of axes: the rows of a tile, the reduced axes, and those that count the tiles.
    """

    reduced_rank: int
    length: int
    tiles: int
    workers: int
    helpers: int
    pieces: int
    # A worker's scratch is words, states that its helpers share, and states for each helper.
    words_bytes: int
    shared: int
    private: int
    worker_bytes: int


class Tiling(NamedTuple):
    """What the three walks set differently."""

    tile: int  # rows
    piece: int  # elements
    first_index: int
    direction: int = 1  # of lift's index
    slot: int = 0  # states from one level of a counter to the next
    block: int = 0  # selected elements that a mask folds at once, or groups in a task
    groups: int = 1
    parts: int = 1  # of the groups, each filled by one helper
    room: int = 0  # states of scratch for each group, or 0 for as many as it needs


class _Place(NamedTuple):
    """It is followed by the address of each operand's first element in the tile."""

    table: int
    scratch: int
    arguments: int
    rows: int


def _starts_and_axes(code: Code, table: Record) -> tuple[Int, Axes]:
    program, operands = code.module.program, len(code.module.options.dtypes)
    assert program is not None
    starts = Record(Tiling, table.after).after + WORD * len(program.params)
    return starts, Axes(starts + WORD * operands, operands)


def each_tile(code: Code, task: Callable[..., Any], at: Int, *addresses: Int) -> None:
    """Given a walk's arguments, call `task(code, tile)` with the address of each tile."""

    def enter(code: Code, worker: Int, number: Int, at: Int, workspace: Int, args: Int) -> None:
        table = Record(Table, at)
        starts, rows = _starts_and_axes(code, table)
        tiles, most = rows.outer(table.reduced_rank + 1), Record(Tiling, table.after).tile
        size = code.min(most, rows.size - number % tiles.size * most)
        bases = [code.load(args, k) + code.load(starts, k) for k in rows.chosen]
        scratch = workspace + worker * table.worker_bytes
        code.call(task, code.stored(at, scratch, args, size, *tiles.locate(bases, number)))

    table = Record(Table, at)
    deal(code, enter, table.tiles, table.workers, at, *addresses)


class Tile(Lanes):
    """One tile, within one function."""

    def __init__(self, code: Code, at: Int) -> None:
        self.at, self.place, self.form = at, Record(_Place, at), code.module.options
        self.table = Record(Table, self.place.table)
        self.tiling = Record(Tiling, self.table.after)
        super().__init__(code, self.tiling.after)
        #: The operand after the inputs: the key, or a scan's first output.
        self.key = len(self.program.inputs)
        self.first_index = self.tiling.first_index
        _, rows = _starts_and_axes(code, self.table)
        self.reduced = rows.outer()
        self.row_strides, self.strides = rows.strides, self.reduced.strides
        self.lane_strides = self.row_strides if self.form.across else self.strides

    def line(self, number: Int) -> list[Int]:
        """Where a run of the innermost reduced axis starts."""
        return self.reduced.outer().locate(self.bases(), number)

    def bases(self) -> list[Int]:
        return [self.code.load(self.place.after, k) for k in range(len(self.form.dtypes))]

    def row_by_row(self, body: Callable[[], None]) -> None:
        """Run `body` with the tile's first row set to each of its rows in turn."""
        with self.code.loop(self.place.rows):
            body()
            self.code.store(self.place.after, *moved(self.bases(), self.row_strides, 1))

    def deal(self, task: Callable[..., Any], tasks: Number) -> None:
        """Run `task(code, helper, number, tile)` for each number below `tasks`."""
        deal(self.code, task, tasks, self.table.helpers, self.at)

    def bounds(self, piece: Int) -> tuple[Int, Int]:
        start = piece * self.tiling.piece
        return start, self.code.min(start + self.tiling.piece, self.table.length)

    def word(self, number: Number) -> Int:
        return self.place.scratch + WORD * number

    def shared(self) -> States:
        return States(self, self.place.scratch + self.table.words_bytes, self.table.shared)

    def private(self, helper: Number) -> States:
        table = self.table
        before = (table.shared + table.private * helper) * self.program.state_bytes
        return States(self, self.place.scratch + table.words_bytes + before, table.private)

    def fetch(self, k: int, addresses: Sequence[Int], count: Number) -> ir.Value:
        """Operand k's elements for the first `count` lanes."""
        dtype, gap, address = self.form.dtypes[k], self.form.gaps[k], addresses[k]
        if gap == 0 or (isinstance(count, int) and count == 1):
            return self.element(address, dtype)
        type, stride = self.bits(dtype.itemsize), self.lane_strides[k]

        def read(mask: ir.Value) -> list[ir.Value]:
            if gap is None:
                return [self.gather(address, stride, type, mask)]
            lowest = address - (self.lanes - 1) * dtype.itemsize if gap < 0 else address
            return [self._directed(self.read_bits(lowest, type, self._directed(mask, gap)), gap)]

        return self.widen(self._masked(count, gap, read)[0], dtype)

    def put(self, k: int, addresses: Sequence[Int], result: ir.Value, count: Number) -> None:
        dtype, gap, address = self.form.dtypes[k], self.form.gaps[k], addresses[k]
        bits, stride = self.narrow(result, dtype), self.lane_strides[k]

        def write(mask: ir.Value) -> None:
            if gap:
                lowest = address - (self.lanes - 1) * dtype.itemsize if gap < 0 else address
                self.write_bits(lowest, self._directed(bits, gap), self._directed(mask, gap))
            elif mask is None:
                for lane in range(self.lanes):
                    element = self.builder.extract_element(bits, I32(lane))
                    self.code.write(address + stride * lane, element)
            else:
                name = f"llvm.masked.scatter.v{self.lanes}{bits.type.element}.v{self.lanes}p0"
                pointers = self._pointers(address, stride, bits.type)
                self.code.intrinsic(name, ir.VoidType(), bits, pointers, I32(1), mask)

        if isinstance(count, int) and count == 1:
            self.code.write(address, self.builder.extract_element(bits, I32(0)))
        else:
            self._masked(count, gap, write)

    def gather(self, address: Int, stride: Int, type: ir.VectorType, mask: ir.Value) -> ir.Value:
        if mask is not None:
            name = f"llvm.masked.gather.v{self.lanes}{type.element}.v{self.lanes}p0"
            pointers = self._pointers(address, stride, type)
            return self.code.intrinsic(name, type, pointers, I32(1), mask, type(None))
        bits = type(ir.Undefined)  # single loads are faster than the processor's own gather
        for lane in range(self.lanes):
            element = self.code.read(address + stride * lane, type.element)
            bits = self.builder.insert_element(bits, element, I32(lane))
        return bits

    def _pointers(self, address: Int, stride: Int, type: ir.VectorType) -> ir.Value:
        addresses = self.builder.add(self.spread(address), self.multiples(stride))
        return self.builder.inttoptr(addresses, self.vector(ir.PointerType(type.element)))

    def _directed(self, vector: ir.Value, gap: int) -> ir.Value:
        if gap > 0 or vector is None:
            return vector
        return self.code.shuffle(vector, vector, range(self.lanes)[::-1])

    def _masked(self, count: Number, gap: int | None, access: Callable[..., Any]) -> Any:
        """`access(mask)`, with None for a full vector. Only AVX-512's dense masks cost nothing."""
        assert isinstance(count, Int)
        if gap and self.lanes == 16:
            return access(self.below(count))
        return self.code.branch(
            count >= self.lanes, lambda: access(None) or [], lambda: access(self.below(count)) or []
        )

    def prefetch(self, addresses: Sequence[Int], operands: int, steps: Number) -> None:
        """Ask for what the first operands hold some steps on along the reduced axis."""
        for k in range(operands):
            if self.form.gaps[k]:
                self.code.prefetch(addresses[k] + self.strides[k] * steps)

    def steps_ahead(self) -> Int:
        """Across rows, how many steps on the tile's elements are about `AHEAD` further."""
        return self.code.constant(AHEAD).ceil_div(self.place.rows)

    def lifted(self, addresses: Sequence[Int], element: Int, count: Number) -> State:
        """The states of the vector whose first lane is this element of its row."""
        index = None
        if self.program.uses_index:
            steps = self.spread(element) if self.form.across else self.ramp(element)
            index = self.builder.mul(steps, self.spread(self.tiling.direction))
            index = self.builder.add(index, self.spread(self.first_index))
        return self.lift([self.fetch(k, addresses, count) for k in range(self.key)], index)

    def conclude(
        self, addresses: Sequence[Int], state: State, total: ir.Value, count: Number
    ) -> None:
        """Write the results of a walk with a key, for the first `count` lanes."""
        outputs = range(self.key + 1, len(addresses))
        if self.form.update is None:
            results = self.finish(state, total)
        else:
            held = [self.fetch(k, addresses, count) for k in outputs]
            results = self.apply(self.form.update, [*held, *state, total, *self.params])
        for k, result in zip(outputs, results, strict=True):
            self.put(k, addresses, result, count)

    def conclude_row(self, addresses: Sequence[Int], state: State, total: Int) -> None:
        """The same for one row, whose state is in lane 0 unless `total` is 0."""
        state = self.choose((total > 0).ir, state, self.nothing())
        self.conclude(addresses, state, self.spread(total), 1)
