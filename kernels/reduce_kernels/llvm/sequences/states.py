"""Arrays of states in scratch, and the two ways to build the tree from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from reduce_kernels.llvm.builder import I1, I32, I64, Int, Number
from reduce_kernels.llvm.vectors import State, Vectors
from reduce_runtime.plugin import Op, unselected


class Algebra(Vectors):
    """A program on vectors whose lanes may differ in their counts."""

    def below(self, count: Number) -> ir.Value:
        """The mask of the lanes below `count`, which is at least -2^31."""
        if isinstance(count, int):
            return self.vector(I1)([lane < count for lane in range(self.lanes)])
        return self.first(self.code.min(count, self.lanes))

    def flags(self, mask: ir.Value) -> Int:
        """A mask as the bits of an integer."""
        return Int(
            self.code, self.builder.zext(self.builder.bitcast(mask, ir.IntType(self.lanes)), I64)
        )

    def mask(self, flags: Int) -> ir.Value:
        return self.builder.bitcast(
            self.builder.trunc(flags.ir, ir.IntType(self.lanes)), self.vector(I1)
        )

    def ones(self, number: Int) -> Int:
        return Int(self.code, self.builder.ctpop(number.ir))

    def pack(self, address: Int, bits: ir.Value, mask: ir.Value) -> None:
        """Store the lanes under `mask` next to each other. A vector past them is overwritten."""
        code, flags, width = self.code, self.flags(mask), bits.type.element.width // 8
        # AVX-512 packs a register in one instruction. Elsewhere each lane is a store.
        part = 64 // width if self.lanes == 16 and width > 1 else 1
        for first in range(0, self.lanes, part):
            if part == 1:
                packed = self.builder.extract_element(bits, I32(first))
            else:
                some, which = (code.shuffle(x, x, range(first, first + part)) for x in (bits, mask))
                name = f"llvm.x86.avx512.mask.compress.v{part}i{8 * width}"
                packed = code.intrinsic(name, some.type, some, some, which)
            code.write(address, packed)
            address += self.ones(flags >> first & (1 << part) - 1) * width

    def nothing(self) -> State:
        return list(map(self.constant, unselected(self.program), self.program.state))

    @property
    def multiplies(self) -> bool:
        """Then stale states in unused lanes could underflow, and so must be zeroed."""
        return any(node.op is Op.MUL for node in self.program.combine.nodes)

    def cleaned(self, state: State, valid: ir.Value) -> State:
        return (
            self.choose(valid, state, [x.type(None) for x in state]) if self.multiplies else state
        )

    def or_nothing(self, state: State, count: Int) -> State:
        return self.choose((count > 0).ir, state, self.nothing())

    def join(self, a: State, b: State, na: Number, nb: Callable[[], ir.Value]) -> State:
        """Combine, with a count of its own for each lane of `b`."""
        counts = [self.spread(na), nb()] if self.program.uses_counts else [None] * 2
        return self.apply(self.program.combine, [*a, *b, *counts, *self.params])


class States:
    """An array for each field. Each may be read two vectors past its last state."""

    def __init__(self, algebra: Algebra, address: Int, capacity: Int) -> None:
        self.algebra, self.code, self.arrays = algebra, algebra.code, []
        for type in algebra.program.state:
            self.arrays.append((type, address))
            address += capacity * type.dtype.itemsize

    def _at(self, number: Number) -> list[tuple[Any, Int]]:
        return [(type, start + number * type.dtype.itemsize) for type, start in self.arrays]

    def load(self, first: Number) -> State:
        return [self.algebra.read(address, type) for type, address in self._at(first)]

    def splat(self, number: Number) -> State:
        """One state, in every lane."""
        return [self.algebra.element(address, type.dtype) for type, address in self._at(number)]

    def store(self, first: Number, state: State) -> None:
        v = self.algebra
        for value, (type, address) in zip(state, self._at(first), strict=True):
            bits = v.builder.bitcast(v.to_memory(value), v.bits(type.dtype.itemsize))
            v.write_bits(address, bits)

    def store_lane(self, number: Number, state: State) -> None:
        v = self.algebra
        for value, (_, address) in zip(state, self._at(number), strict=True):
            self.code.write(address, v.builder.extract_element(v.to_memory(value), I32(0)))

    def copy(self, number: Number, source: States, place: Number) -> None:
        for (type, to), (_, at) in zip(self._at(number), source._at(place), strict=True):
            self.code.write(to, self.code.read(at, ir.IntType(8 * type.dtype.itemsize)))

    def append(self, number: Int, state: State, mask: ir.Value) -> None:
        v = self.algebra
        for value, (type, address) in zip(state, self._at(number), strict=True):
            v.pack(
                address, v.builder.bitcast(v.to_memory(value), v.bits(type.dtype.itemsize)), mask
            )

    def clear(self, first: Number) -> None:
        """Zero the two vectors from here on, which is quicker than a fold's own cleaning."""
        v = self.algebra
        for at in (0, v.lanes) if v.multiplies else ():
            self.store(first + at, [v.constant(0, type) for type in v.program.state])

    def fold(self, first: Number, count: Int, unit: Number = 1, cleared: bool = False) -> State:
        """The tree of the states from `first` on, in lane 0. They are overwritten.

        They stand for `count` elements, `unit` each but for the last. With none, it is garbage.
        """
        v, code = self.algebra, self.code

        def loaded(at: Number, states: Int) -> State:
            state = self.load(first + at)
            return state if cleared else v.cleaned(state, v.below(states - at))

        def paired(a: State, b: State, at: Number, states: Int, unit: Int) -> State:
            def counts() -> ir.Value:
                before = v.builder.mul(v.ramp(at + 1, 2), v.spread(unit))
                rest, most = v.builder.sub(v.spread(count), before), v.spread(unit)
                return v.builder.select(v.builder.icmp_signed("<", rest, most), rest, most)

            even, odd = (v.pick(a, b, range(side, 2 * v.lanes, 2)) for side in (0, 1))
            return v.choose(v.below(states - at >> 1), v.join(even, odd, unit, counts), even)

        def in_memory(states: Int, unit: Int) -> list[Int]:
            with code.loop(states, 2 * v.lanes) as at:
                a, b = (loaded(k, states) for k in (at, at + v.lanes))
                # It ends within the states, as there are more than a vector of them.
                self.store(first + (at >> 1), paired(a, b, at, states, unit))
            return [states + 1 >> 1, unit * 2]

        def in_registers(width: Int, states: Int, unit: Int, state: State) -> list[Any]:
            return [width >> 1, states + 1 >> 1, unit * 2, paired(state, state, 0, states, unit)]

        start = [count if isinstance(unit, int) else count.ceil_div(unit), unit]
        left = v.repeat(start, lambda states, _: states > v.lanes, in_memory)
        # Needless levels cost less than a mispredicted branch, unless there is nothing to combine.
        last = [code.select(left[0] > 1, v.lanes, 1), *left, loaded(0, left[0])]
        return v.repeat(last, lambda width, *_: width > 1, in_registers)[3]


class Stack:
    """A binary counter for each row: level k holds the state of a block of 2^k elements."""

    def __init__(self, states: States, slot: Number, first: Number) -> None:
        self.states, self.algebra, self.slot, self.first = states, states.algebra, slot, first

    def at(self, level: Int) -> Int:
        return level * self.slot + self.first

    def precede(self, blocks: Int, state: State, count: Number) -> State:
        """Put the block of each bit of `blocks` before a state of `count` elements."""
        v = self.algebra

        def step(rest: Int, count: Int, state: State) -> list[Any]:
            size, left = rest & -rest, self.states.load(self.at(rest.trailing_zeros()))
            return [rest - size, count + size, v.combine(left, state, size, count)]

        return v.repeat([blocks, count, state], lambda rest, *_: rest != 0, step)[2]

    def push(self, position: Int, state: State, size: Number = 1) -> State:
        """Add a block that follows `position` elements, and give the block that it completes."""
        merged, level = carries(position, size)
        state = self.precede(merged, state, size)
        single = isinstance(self.slot, int) and self.slot == 1
        (self.states.store_lane if single else self.states.store)(self.at(level), state)
        return state

    def total(self, count: Int) -> State:
        last = count & -count
        return self.precede(count - last, self.states.load(self.at(count.trailing_zeros())), last)


def carries(position: Int, size: Number) -> tuple[Int, Int]:
    """The blocks that a new one merges with, as bits, and the level that they reach together."""
    after = position + size
    return position - (position & after), after.trailing_zeros()
