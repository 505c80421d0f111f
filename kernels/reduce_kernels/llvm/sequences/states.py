"""Arrays of states in scratch, and folding them by the canonical tree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from reduce_kernels.llvm.builder import I1, I32, I64, Int, Number
from reduce_kernels.llvm.frame import Buffer
from reduce_kernels.llvm.vectors import State, Vectors
from reduce_runtime.plugin import Op, Type, unselected


class Lanes(Vectors):
    """A program on vectors of which only some lanes count."""

    def below(self, count: Number) -> ir.Value:
        """The mask of the lanes below `count`, which is at least -2^31."""
        if isinstance(count, int):
            return self.vector(I1)([lane < count for lane in range(self.lanes)])
        return self.first(self.code.min(count, self.lanes))

    def flags(self, mask: ir.Value) -> Int:
        """A mask as the bits of an integer."""
        bits = self.builder.bitcast(mask, ir.IntType(self.lanes))
        return Int(self.code, self.builder.zext(bits, I64))

    def mask(self, flags: Int) -> ir.Value:
        bits = self.builder.trunc(flags.ir, ir.IntType(self.lanes))
        return self.builder.bitcast(bits, self.vector(I1))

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
            address += (flags >> first & (1 << part) - 1).bit_count() * width

    def nothing(self) -> State:
        """The state of a row of which no element is selected."""
        return self.constants(unselected(self.program))

    @property
    def multiplies(self) -> bool:
        """Whether combine does. Stale states in unused lanes must then be zeroed, or they could
        overflow or underflow and so set off a needless second run."""
        return any(node.op is Op.MUL for node in self.program.combine.nodes)

    def cleaned(self, state: State, valid: ir.Value) -> State:
        return [self.zero_outside(x, valid) for x in state] if self.multiplies else state


class States(Buffer):
    """A buffer with an array for each field, so that a vector may start at any state.

    Each array may be read two vectors past its last state.
    """

    vectors: Lanes

    def __init__(self, vectors: Lanes, address: Int, capacity: Int) -> None:
        super().__init__(vectors, address)
        self.arrays = []
        for type in vectors.program.state:
            self.arrays.append((type, address))
            address += capacity * type.dtype.itemsize

    def fields(self, first: Number) -> Iterator[tuple[Type, Int]]:
        return ((type, start + first * type.dtype.itemsize) for type, start in self.arrays)

    def single(self, number: Int) -> Iterator[tuple[Type, Int]]:
        return self.fields(number)

    def splat(self, number: Int) -> State:
        """One state, in every lane."""
        return [self.vectors.element(address, type.dtype) for type, address in self.fields(number)]

    def store_lane(self, number: Int, state: State) -> None:
        v = self.vectors
        for value, (_, address) in zip(state, self.fields(number), strict=True):
            self.code.write(address, v.builder.extract_element(v.to_memory(value), I32(0)))

    def append(self, number: Int, state: State, mask: ir.Value) -> None:
        for value, (type, address) in zip(state, self.fields(number), strict=True):
            self.vectors.pack(address, self.vectors.to_bits(value, type.dtype), mask)

    def clear(self, first: Number) -> None:
        """Zero the two vectors from here on, so that `fold` need not mask what it loads."""
        v = self.vectors
        for at in (0, v.lanes) if v.multiplies else ():
            self[first + at] = v.constants([0] * len(v.program.state))

    def fold(self, first: Number, count: Int, unit: Number = 1, cleared: bool = False) -> State:
        """The tree of the states from `first` on, in lane 0. They are overwritten.

        They stand for `count` elements, `unit` each but for the last. With none, it is garbage.
        """
        v, code = self.vectors, self.code

        def loaded(at: Number, states: Int) -> State:
            state = self[first + at]
            return state if cleared else v.cleaned(state, v.below(states - at))

        def paired(a: State, b: State, at: Number, states: Int, unit: Int) -> State:
            def counts() -> ir.Value:
                before = v.builder.mul(v.ramp(at + 1, 2), v.spread(unit))
                rest, most = v.builder.sub(v.spread(count), before), v.spread(unit)
                return v.builder.select(v.builder.icmp_signed("<", rest, most), rest, most)

            even, odd = v.unzip(a, b)
            return v.choose(v.below(states - at >> 1), v.combine(even, odd, unit, counts), even)

        def in_memory(states: Int, unit: Int) -> list[Int]:
            with code.loop(states, 2 * v.lanes) as at:
                a, b = (loaded(k, states) for k in (at, at + v.lanes))
                # It ends within the states, as there are more than a vector of them.
                self[first + (at >> 1)] = paired(a, b, at, states, unit)
            return [states + 1 >> 1, unit * 2]

        def in_registers(width: Int, states: Int, unit: Int, state: State) -> list[Any]:
            return [width >> 1, states + 1 >> 1, unit * 2, paired(state, state, 0, states, unit)]

        start = [count if isinstance(unit, int) else count.ceil_div(unit), unit]
        left = code.repeat(start, lambda states, _: states > v.lanes, in_memory)
        # Always halve a whole vector's worth of times: a loop of fixed length is not mispredicted.
        last = [code.select(left[0] > 1, v.lanes, 1), *left, loaded(0, left[0])]
        return code.repeat(last, lambda width, *_: width > 1, in_registers)[3]
