"""The vector unit's few 32-bit instructions as expressions, and their spelling as calls.

Each instruction is a method of `Lanes` in device/lanes.h.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

SIGN = 1 << 31
ONES = (1 << 32) - 1

#: Commutative instructions that can take their second operand from the scalar unit.
_TAKE_SCALAR = {"Add<float>", "Mul<float>", "Add<int32_t>", "Mul<int32_t>"}

Operand: TypeAlias = "Word | float"


@dataclass(frozen=True, eq=False)
class Value:
    """An instruction's result; or an "input" or "uniform", whose C++ expression is `text`."""

    op: str
    args: tuple[Value, ...] = ()
    #: For an instruction, its last argument if that is a constant.
    text: str = ""


class Mask(Value):
    """One bit in each lane."""

    def __and__(self, other: Mask) -> Mask:
        return Mask("Both", (self, other))

    def __or__(self, other: Mask) -> Mask:
        return Mask("Either", (self, other))

    def __invert__(self) -> Mask:
        first = self.args[0]
        return first if self.op == "Invert" and isinstance(first, Mask) else Mask("Invert", (self,))


class Word(Value):
    """32 bits in each lane. The operators take them for an integer, which wraps."""

    @property
    def constant(self) -> int | None:
        return int(self.text[:-1], 16) if self.text.startswith("0x") else None

    def __add__(self, other: Operand) -> Word:
        return _with_neutral("Add<int32_t>", self, word(other), 0)

    def __sub__(self, other: Operand) -> Word:
        other = word(other)
        if other.constant is not None:
            return self + -other.constant
        return Word("Sub<int32_t>", (self, other))

    def __neg__(self) -> Word:
        return self * -1

    def __mul__(self, other: Operand) -> Word:
        return _with_neutral("Mul<int32_t>", self, word(other), 1, absorbing=0)

    def __and__(self, other: Operand) -> Word:
        return _with_neutral("And", self, word(other), ONES, absorbing=0)

    def __or__(self, other: Operand) -> Word:
        return _with_neutral("Or", self, word(other), 0, absorbing=ONES)

    def __xor__(self, other: Operand) -> Word:
        return (self | other) - (self & other)

    def __invert__(self) -> Word:
        return Word("Not", (self,)) if self.constant is None else word(~self.constant)

    def __lshift__(self, amount: int) -> Word:
        return self._shift("ShiftLeft", amount)

    def __rshift__(self, amount: int) -> Word:
        return self._shift("ShiftRight<int32_t>", amount)

    def unsigned_shift(self, amount: int) -> Word:
        return self._shift("ShiftRight<uint32_t>", amount)

    def _shift(self, op: str, amount: int) -> Word:
        return Word(op, (self,), str(amount)) if amount and self.constant != 0 else self


def word(x: Operand) -> Word:
    """A Python int stands for its low 32 bits, and a float for its bits as a float32."""
    if isinstance(x, Word):
        return x
    bits = x if isinstance(x, int) else int.from_bytes(struct.pack("<f", x), "little")
    return Word("uniform", text=f"{bits & ONES:#x}u")


def _with_neutral(op: str, a: Word, b: Word, neutral: int, absorbing: int = -1) -> Word:
    for x, y in ((a, b), (b, a)):
        if y.constant == neutral or x.constant == absorbing:
            return x
    return Word(op, (a, b))


def floats(name: str, *operands: Operand) -> Word:
    """Add, Sub, Mul, Min, Max or Abs; or Div or Sqrt, whose rounding is not promised."""
    return Word(f"{name}<float>", tuple(map(word, operands)))


def compare(mode: str, a: Operand, b: Operand) -> Mask:
    """EQ, LT or LE of two floats."""
    return Mask("Compare<float>", (word(a), word(b)), f"CMPMODE::{mode}")


def equal(a: Operand, b: Operand) -> Mask:
    return Mask("Compare<int32_t>", (word(a), word(b)), "CMPMODE::EQ")


def least(a: Operand, b: Operand) -> Word:
    return Word("Min<int32_t>", (word(a), word(b)))


def greatest(a: Operand, b: Operand) -> Word:
    return Word("Max<int32_t>", (word(a), word(b)))


def at_most(a: Operand, b: Operand) -> Mask:
    """Integers compare for equality only."""
    return equal(least(a, b), a)


def select(condition: Mask, a: Operand, b: Operand) -> Word:
    a, b = word(a), word(b)
    if condition.op == "Invert":
        condition, a, b = ~condition, b, a
    if a.constant is not None and a.constant == b.constant:
        return a
    return Word("Select", (condition, a, b))


def to_float(x: Word) -> Word:
    return Word("Cast<float, int32_t>", (x,), "RoundMode::CAST_RINT")


def to_integer(x: Word, mode: str) -> Word:
    """Rounded by RINT or TRUNC."""
    return Word("Cast<int32_t, float>", (x,), f"RoundMode::CAST_{mode}")


@dataclass(frozen=True)
class _Instruction:
    op: str
    args: tuple[int, ...]
    text: str


def _in_order(results: Sequence[Word]) -> tuple[list[_Instruction], list[int]]:
    """The distinct instructions that the results need, operands first, and each result's place."""
    listing: dict[_Instruction, int] = {}
    placed: dict[Value, int] = {}
    pending: list[Value] = list(reversed(results))
    while pending:
        value = pending[-1]
        if waiting := [arg for arg in value.args if arg not in placed]:
            pending += reversed(waiting)
            continue
        instruction = _Instruction(value.op, tuple(placed[arg] for arg in value.args), value.text)
        placed[pending.pop()] = listing.setdefault(instruction, len(listing))
    return list(listing), [placed[result] for result in results]


def spell(results: dict[str, Word]) -> tuple[list[str], int]:
    """Calls that compute each named register, and how many temporaries `t[i]` they take."""
    listing, positions = _in_order(list(results.values()))
    homes = dict(zip(positions, results, strict=True))
    last_use = {arg: at for at, instruction in enumerate(listing) for arg in instruction.args}
    names: dict[int, str] = {}
    lines: list[str] = []
    busy: set[str] = set()
    used: set[str] = set()

    def temporary() -> str:
        name = next(name for i in itertools.count() if (name := f"t[{i}]") not in busy)
        busy.add(name)
        used.add(name)
        return name

    for at, instruction in enumerate(listing):
        if not instruction.args:
            names[at] = instruction.text
            continue
        args = list(instruction.args)
        if instruction.op in _TAKE_SCALAR:
            args.sort(key=lambda arg: listing[arg].op == "uniform")
        operands, spent = [], {names[arg] for arg in args if last_use[arg] == at}
        for place, arg in enumerate(args):
            operands.append(names[arg])
            if listing[arg].op == "uniform" and not (place and instruction.op in _TAKE_SCALAR):
                # Filled afresh at each use: a register is dearer than a Duplicate.
                operands[-1] = temporary()
                spent.add(operands[-1])
                lines.append(f"v.Set({operands[-1]}, {names[arg]});")
        # Taken before the operands are released, because Compare and Select may not work in place.
        names[at] = homes.get(at) or temporary()
        arguments = ", ".join(filter(None, [names[at], *operands, instruction.text]))
        lines.append(f"v.{instruction.op}({arguments});")
        busy -= spent
    for name, at in zip(results, positions, strict=True):
        if names[at] != name:
            lines.append(f"v.Set({name}, {names[at]});")
    return lines, len(used)
