"""64-bit integers as pairs of 32-bit words: the chip has no 64-bit lanes."""

from __future__ import annotations

from dataclasses import dataclass

from reduce_kernels.ascendc.machine import (
    SIGN,
    Mask,
    Word,
    at_most,
    compare,
    equal,
    floats,
    select,
    to_float,
    to_integer,
    word,
)


@dataclass(frozen=True, eq=False)
class Wide:
    low: Word
    high: Word

    @classmethod
    def extend(cls, x: Word) -> Wide:
        return cls(x, x >> 31)

    @classmethod
    def truncate(cls, x: Word) -> Wide:
        """From a float of magnitude below 2^63. Its digits come off exactly, highest first."""
        rest, digits = floats("Abs", x), []
        for place in (2.0**32, 2.0**16):
            digits.append(to_integer(floats("Mul", rest, 1 / place), "TRUNC"))
            rest = floats("Sub", rest, floats("Mul", to_float(digits[-1]), place))
        size = cls(digits[1] << 16 | to_integer(rest, "TRUNC"), digits[0])
        return choose(compare("LT", x, 0.0), cls(word(0), word(0)) - size, size)

    def to_float(self) -> Word:
        """Rounded once, by the addition of two exact 24-bit halves."""
        fits = equal(self.high >> 15, self.high >> 31)
        # Beyond 48 bits, the lowest 16 only break ties, so one sticky bit does for them.
        sticky = ((self.low & 0xFFFF) + 0xFFFF) >> 16
        x = choose(fits, self, (self >> 16) | Wide(sticky, word(0)))
        upper = floats("Mul", to_float((x >> 24).low), 2.0**24)
        rounded = floats("Add", upper, to_float(x.low & 0xFFFFFF))
        return floats("Mul", rounded, select(fits, 1.0, 2.0**16))

    def __add__(self, other: Wide) -> Wide:
        a, b = self.low, other.low
        low = a + b
        carry = (a & b | (a | b) & ~low).unsigned_shift(31)
        return Wide(low, self.high + other.high + carry)

    def __sub__(self, other: Wide) -> Wide:
        return ~(~self + other)

    def __mul__(self, other: Wide) -> Wide:
        (a0, a1), (b0, b1) = ((x & 0xFFFF, x.unsigned_shift(16)) for x in (self.low, other.low))
        # A product of 16-bit digits leaves room in its word for one more digit.
        middle = a1 * b0 + (a0 * b0).unsigned_shift(16)
        rest = a0 * b1 + (middle & 0xFFFF)
        high = a1 * b1 + middle.unsigned_shift(16) + rest.unsigned_shift(16)
        return Wide(self.low * other.low, high + self.low * other.high + self.high * other.low)

    def __and__(self, other: Wide) -> Wide:
        return Wide(self.low & other.low, self.high & other.high)

    def __or__(self, other: Wide) -> Wide:
        return Wide(self.low | other.low, self.high | other.high)

    def __xor__(self, other: Wide) -> Wide:
        return Wide(self.low ^ other.low, self.high ^ other.high)

    def __invert__(self) -> Wide:
        return Wide(~self.low, ~self.high)

    def __lshift__(self, amount: int) -> Wide:
        if amount >= 32:
            return Wide(word(0), self.low << amount - 32)
        if not amount:
            return self
        return Wide(self.low << amount, self.high << amount | self.low.unsigned_shift(32 - amount))

    def __rshift__(self, amount: int) -> Wide:
        if amount >= 32:
            return Wide(self.high >> amount - 32, self.high >> 31)
        if not amount:
            return self
        return Wide(self.low.unsigned_shift(amount) | self.high << 32 - amount, self.high >> amount)

    def equal(self, other: Wide) -> Mask:
        return equal(self.low, other.low) & equal(self.high, other.high)

    def at_most(self, other: Wide) -> Mask:
        # Adding the sign bit turns unsigned order into signed order.
        low = at_most(self.low + SIGN, other.low + SIGN)
        return at_most(self.high, other.high) & (low | ~equal(self.high, other.high))


def choose(condition: Mask, a: Wide, b: Wide) -> Wide:
    return Wide(select(condition, a.low, b.low), select(condition, a.high, b.high))
