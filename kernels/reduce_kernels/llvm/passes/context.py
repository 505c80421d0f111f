"""What every pass uses: the program, its inputs, and buffers of its states."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from llvmlite import ir

from reduce_kernels.llvm.builder import (
    WORD,
    Code,
    Int,
    Number,
    Record,
    size_of,
)
from reduce_kernels.llvm.lowering import SCALARS, Lowering
from reduce_kernels.llvm.table import FOLD, Cursor, Table
from reduce_runtime.plugin import Type

State: TypeAlias = "list[ir.Value]"
Widen: TypeAlias = "Callable[[ir.Value], ir.Value]"


class Source(NamedTuple):
    dtype: torch.dtype
    address: Int
    row_stride: Int
    layer_stride: Int
    ahead: Int


class Pass(Lowering):
    """The program's functions and its buffers of states, within one pass."""

    def __init__(self, code: Code, table: Int) -> None:
        super().__init__(code, code.module.variant.target)
        assert code.module.program is not None
        self.program = code.module.program
        self.table = Record(Table, table)
        self.params = [
            self.splat(code.read(table + self.table.params_at + WORD * k, SCALARS[type]))
            for k, type in enumerate(self.program.params)
        ]
        self.unit = self.table.unit if self.program.consumes else 1

    def sources(self, cursors: Int) -> list[Source]:
        records = (Record(Cursor, cursors + k * size_of(Cursor)) for k in itertools.count())
        return [
            Source(dtype, cursor.address, cursor.row_stride, cursor.layer_stride, cursor.ahead)
            for dtype, cursor in zip(self.program.inputs, records, strict=False)
        ]

    def spread(self, value: Number) -> ir.Value:
        return self.splat(self.code.value(value))

    def fields(self, buffer: Int, first: Int) -> Iterator[tuple[Type, Int]]:
        """The address of each field of the vector that starts at state `first`."""
        address = buffer + first * self.program.state_bytes
        for type in self.program.state:
            yield type, address
            address += self.lanes * type.dtype.itemsize

    def read(self, address: Int, type: Type) -> ir.Value:
        return self.from_bits(self.code.read(address, self.bits(type.dtype.itemsize)), type)

    def load(self, buffer: Int, first: Int) -> State:
        return [self.read(address, type) for type, address in self.fields(buffer, first)]

    def store(self, buffer: Int, first: Int, state: State, widen: Widen | None = None) -> None:
        for value, (type, address) in zip(state, self.fields(buffer, first), strict=True):
            wide = widen(value) if widen and type is Type.INDEX else value
            self.code.write(address, self.to_memory(wide))

    def elements(self, address: Int, dtype: torch.dtype) -> ir.Value:
        return self.widen(self.code.read(address, self.bits(dtype.itemsize)), dtype)

    def column(self, source: Source, start: Int, row: Number, lane: Int) -> ir.Value:
        """One row's vector of a fold across rows."""
        address = start + source.row_stride * row + lane * source.dtype.itemsize
        return self.elements(address, source.dtype)

    def lift(self, inputs: State, index: ir.Value, *widen: Widen) -> State:
        return self.apply(self.program.lift, [*inputs, index, *self.params], *widen)

    def combine(self, a: State, b: State, na: Number, nb: Number, *widen: Widen) -> State:
        counts = [self.spread(na), self.spread(nb)] if self.program.uses_counts else [None] * 2
        return self.apply(self.program.combine, [*a, *b, *counts, *self.params], *widen)

    def tree(
        self, leaf: Callable[[int], State], widen: Widen, first: int = 0, size: int = FOLD
    ) -> State:
        """Lane by lane and depth first, which keeps the fewest registers live."""
        if size == 1:
            return leaf(first)
        half = size // 2
        a, b = (self.tree(leaf, widen, start, half) for start in (first, first + half))
        return self.combine(a, b, self.unit * half, self.unit * half, widen)

    def pick(self, a: State, b: State, lanes: Sequence[int]) -> State:
        return [self.deal(x, y, lanes) for x, y in zip(a, b, strict=True)]

    def deal(self, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
        """A shuffle that LLVM cannot turn into x86's horizontal add, which takes twice as long."""
        dealt = self.code.shuffle(a, b, lanes)
        if not self.target.is_x86 or isinstance(a.type.element, ir.IntType):
            return dealt
        name = f"llvm.arithmetic.fence.v{self.lanes}{a.type.element.intrinsic_name}"
        return self.code.intrinsic(name, dealt.type, dealt)
