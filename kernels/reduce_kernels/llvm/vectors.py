"""A program on vectors: its inputs, its three functions, and its outputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import torch
from llvmlite import ir

from reduce_kernels.llvm.builder import I32, I64, WORD, Code, Int, Number
from reduce_kernels.llvm.lowering import SCALARS, Lowering
from reduce_runtime.plugin import Type

State: TypeAlias = "list[ir.Value]"
#: Turns an index, as a loop holds it, into its I64 value.
Widen: TypeAlias = "Callable[[ir.Value], ir.Value]"
_Self = TypeVar("_Self", bound="Vectors")


def depth_first(
    leaf: Callable[[int], State], join: Callable[[State, State, int], State], first: int, size: int
) -> State:
    """The tree over a power of two of leaves, in the order that keeps the fewest registers live.

    `join(a, b, half)` is also told how many leaves each side has.
    """
    if size == 1:
        return leaf(first)
    half = size // 2
    return join(
        depth_first(leaf, join, first, half), depth_first(leaf, join, first + half, half), half
    )


class Vectors(Lowering):
    """The module's program within one function. `params` is the address of its parameters."""

    def __init__(self, code: Code, params: Int) -> None:
        super().__init__(code)
        assert code.module.program is not None
        self.program = code.module.program
        self._params = [
            code.read(params + WORD * k, SCALARS[type])
            for k, type in enumerate(self.program.params)
        ]
        self.params = list(map(self.splat, self._params))

    def widened(self: _Self, factor: int) -> _Self:
        """The same for vectors that fill `factor` times as many registers."""
        wide = copy.copy(self)
        wide.lanes *= factor
        wide.params = list(map(wide.splat, self._params))
        return wide

    def spread(self, value: Number) -> ir.Value:
        return self.splat(self.code.value(value))

    def ramp(self, first: Number, step: int = 1) -> ir.Value:
        """The I64 vector of `first`, `first + step`, and so on."""
        steps = self.vector(I64)([step * lane for lane in range(self.lanes)])
        return self.builder.add(self.spread(first), steps)

    def multiples(self, step: Number) -> ir.Value:
        """The I64 vector of 0, `step`, twice that, and so on."""
        return self.builder.mul(self.vector(I64)(list(range(self.lanes))), self.spread(step))

    def zero_outside(self, vector: ir.Value, mask: ir.Value | None) -> ir.Value:
        return vector if mask is None else self.builder.select(mask, vector, vector.type(None))

    def spread32(self, value: Number) -> ir.Value:
        """The low 32 bits of a number, in every lane."""
        return self.splat(self.builder.trunc(self.code.value(value), I32))

    def first(self, count: Number) -> ir.Value:
        """The mask of the lanes below `count`, which must fit 32 bits."""
        lanes = self.vector(I32)(list(range(self.lanes)))
        return self.builder.icmp_signed("<", lanes, self.spread32(count))

    def constants(self, values: Sequence[int]) -> State:
        return list(map(self.constant, values, self.program.state))

    def read_bits(self, address: Int, type: ir.VectorType, mask: ir.Value = None) -> ir.Value:
        """Lanes outside `mask` are 0, and their memory is not touched."""
        if mask is None:
            return self.code.read(address, type)
        name = f"llvm.masked.load.v{type.count}{type.element}.p0"
        pointer = self.code.pointer(address, type)
        return self.code.intrinsic(name, type, pointer, I32(1), mask, type(None))

    def write_bits(self, address: Int, bits: ir.Value, mask: ir.Value = None) -> None:
        if mask is None:
            return self.code.write(address, bits)
        name = f"llvm.masked.store.v{bits.type.count}{bits.type.element}.p0"
        pointer = self.code.pointer(address, bits.type)
        self.code.intrinsic(name, ir.VoidType(), bits, pointer, I32(1), mask)

    def elements(self, address: Int, dtype: torch.dtype, mask: ir.Value = None) -> ir.Value:
        """Neighbouring elements of an input, as lift takes them."""
        return self.widen(self.read_bits(address, self.bits(dtype.itemsize), mask), dtype)

    def element(self, address: Int, dtype: torch.dtype) -> ir.Value:
        """One element of an input, in every lane."""
        bits = self.code.read(address, ir.IntType(8 * dtype.itemsize))
        return self.widen(self.splat(bits), dtype)

    def unpack(self, words: ir.Value, odd: int) -> ir.Value:
        """The even or the odd bfloat16 of each 32-bit word."""
        if odd:
            return self.from_bits(self.builder.and_(words, self.splat(I32(-(1 << 16)))), Type.F32)
        return self.from_bits(self.builder.shl(words, self.splat(I32(16))), Type.F32)

    def narrow(self, result: ir.Value, dtype: torch.dtype) -> ir.Value:
        """One of finish's results, as the integers that an output holds."""
        return self.builder.trunc(self.to_memory(result), self.bits(dtype.itemsize))

    def write(
        self, address: Int, result: ir.Value, dtype: torch.dtype, mask: ir.Value = None
    ) -> None:
        self.write_bits(address, self.narrow(result, dtype), mask)

    def lift(self, inputs: State, index: ir.Value, *widen: Widen) -> State:
        return self.apply(self.program.lift, [*inputs, index, *self.params], *widen)

    def combine(
        self, a: State, b: State, na: Number, nb: Number | Callable[[], ir.Value], *widen: Widen
    ) -> State:
        """`nb` may be a function that gives each lane of `b` a count of its own."""
        counts = [None, None]
        if self.program.uses_counts:
            counts = [self.spread(na), nb() if callable(nb) else self.spread(nb)]
        return self.apply(self.program.combine, [*a, *b, *counts, *self.params], *widen)

    def finish(self, state: State, count: ir.Value) -> list[ir.Value]:
        return self.apply(self.program.finish, [*state, count, *self.params])

    def read(self, address: Int, type: Type) -> ir.Value:
        return self.from_bits(self.code.read(address, self.bits(type.dtype.itemsize)), type)

    def choose(self, condition: ir.Value, a: Sequence[ir.Value], b: Sequence[ir.Value]) -> State:
        return [self.builder.select(condition, x, y) for x, y in zip(a, b, strict=True)]

    def pick(self, a: State, b: State, lanes: Sequence[int]) -> State:
        return [self.shuffle(x, y, lanes) for x, y in zip(a, b, strict=True)]

    def unzip(self, a: State, b: State) -> tuple[State, State]:
        """The even lanes of two vectors, and then their odd lanes."""
        both = range(2 * self.lanes)
        return self.pick(a, b, both[::2]), self.pick(a, b, both[1::2])

    def shuffle(self, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
        """A shuffle that LLVM cannot turn into x86's horizontal add, which takes twice as long."""
        shuffled = self.code.shuffle(a, b, lanes)
        if not self.target.is_x86 or isinstance(a.type.element, ir.IntType):
            return shuffled
        name = f"llvm.arithmetic.fence.v{self.lanes}{a.type.element.intrinsic_name}"
        return self.code.intrinsic(name, shuffled.type, shuffled)

    @property
    def near_evens(self) -> list[int]:
        """The even lanes of two vectors, in the order that keeps each within its 128 bits."""
        lanes = self.lanes
        return [base + k for g in range(0, lanes, 4) for base in (g, g + lanes) for k in (0, 2)]

    def fold_neighbours(
        self,
        pairs: Callable[[int], tuple[State, list[int]]],
        vectors: int,
        combine: Callable[[State, State, int], State],
    ) -> State:
        """Several vectors of neighbouring elements to one of states.

        `pairs(first)` combines the neighbours in the two vectors from element `first` on, and
        `combine(a, b, size)` states of `size` elements each. Shuffles within 128 bits are the cheap
        ones, but leave lanes out of order. So each vector travels with the position of every lane,
        and order is restored once, at the end.
        """
        lanes, near = self.lanes, self.near_evens

        def fold(first: int, size: int) -> tuple[State, list[int]]:
            if size == 2:
                return pairs(first)
            half = size // 2
            (a, at_a), (b, at_b) = fold(first, half), fold(first + half * lanes, half)
            positions = at_a + at_b
            lefts = near
            if any(positions[k] + half != positions[k + 1] for k in near):
                lefts = [positions.index(first + k * size) for k in range(lanes)]
            rights = [positions.index(positions[k] + half) for k in lefts]
            state = combine(self.pick(a, b, lefts), self.pick(a, b, rights), half)
            return state, [positions[k] for k in lefts]

        state, positions = fold(0, vectors)
        return self.pick(state, state, [positions.index(k * vectors) for k in range(lanes)])
