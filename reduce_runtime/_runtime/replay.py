"""Redoing only the arithmetic of a function of sizes, such as a tiling.

Most of such a function's time goes into lists, loops and calls that are the same for most sizes.
So it is run once on stand-ins for its integers, which write down each operation on them and the
outcome of each comparison. That gives a straight line of arithmetic, which holds for any integers
for which the comparisons come out alike:

    def replay(numbers):
        (n0, n1), = numbers
        if not n1 > 1024: return MISSED
        n2 = n0 * n1
        return (n2, 4)

A stand-in is no int. Whatever needs its very value, such as `range` or a dict, must ask for it, and
the line then holds for that value alone. So a replay is never wrong, only more or less general.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

from reduce_runtime._cache import memoized

#: Recording takes as long as some tens of plain runs, so sizes must first prove to be changing.
PLAIN_RUNS, MOST_REPLAYS = 3, 32

_MISSED = object()


@memoized
def replayed(function: Callable[..., Any], *fixed: Hashable) -> Callable[[Any], Any]:
    """`lambda numbers: function(*fixed, numbers)`, made quick for numbers that keep changing.

    `numbers` is nested tuples of ints. The function depends on nothing else that may change, and
    returns numbers and constants in tuples, lists and dataclasses.
    """
    replays: list[Callable[[Any], Any]] = []
    plain_runs = 0

    def run(numbers: Any) -> Any:
        nonlocal plain_runs, replays
        for replay in replays:
            if (result := replay(numbers)) is not _MISSED:
                return result
        # This run also fills any memo within the function, so no stand-in is ever stored in one.
        result, plain_runs = function(*fixed, numbers), plain_runs + 1
        if plain_runs > PLAIN_RUNS and len(replays) < MOST_REPLAYS:
            recording = _Recording()
            replay = recording.compile(function(*fixed, recording.stand_ins(numbers)))
            replays, plain_runs = [replay, *replays], PLAIN_RUNS // 2
        return result

    return run


class _Recording:
    """The lines of a replay. Only numbers and names that are made here go into its source."""

    def __init__(self) -> None:
        #: As a dict, so that a comparison that is made again adds no line.
        self.lines: dict[str, None] = {}
        #: By the expression that computes it, or for an argument by its value.
        self.numbers: dict[str | int, _Number] = {}
        self.constants: dict[str, Any] = {"MISSED": _MISSED, "inf": math.inf, "build": _build}
        self.pattern, self.arguments = "", 0

    def stand_ins(self, numbers: Any) -> Any:
        """0 and 1 stay as they are, and equal numbers share a stand-in. Both shorten the replay."""
        if isinstance(numbers, tuple):
            self.pattern += "("
            inner = tuple([self.stand_ins(number) for number in numbers])
            self.pattern += "), "
            return inner
        name, self.arguments = f"a{self.arguments}", self.arguments + 1
        self.pattern += f"{name}, "
        if numbers not in (0, 1) and numbers not in self.numbers:
            self.numbers[numbers] = _Number(self, name, numbers)
            return self.numbers[numbers]
        same = self.numbers.get(numbers, numbers)
        self.expect(f"{name} == {same!r}", True)
        return same

    def number(self, expression: str, value: Any) -> _Number:
        if expression not in self.numbers:
            self.numbers[expression] = _Number(self, f"n{len(self.numbers)}", value)
            self.lines[f"{self.numbers[expression]!r} = {expression}"] = None
        return self.numbers[expression]

    def expect(self, condition: str, outcome: bool) -> bool:
        self.lines[f"if {'not ' * outcome}{condition}: return MISSED"] = None
        return outcome

    def spell(self, value: Any) -> str:
        """An expression that builds the value."""
        if type(value) in (_Number, int):
            return repr(value)
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        if isinstance(value, (tuple, list)):
            parts = [self.spell(part) for part in value]
        elif dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
            parts = [self.spell(getattr(value, field.name)) for field in dataclasses.fields(value)]
        else:
            return name
        if type(value) is not list and all(
            p in self.constants or p.lstrip("-").isdigit() for p in parts
        ):
            return name
        self.constants[name], listed = type(value), "".join([f"{part}, " for part in parts])
        if type(value) in (tuple, list):
            return f"({listed})" if type(value) is tuple else f"[{listed}]"
        # Both skip a constructor that is written in Python, and takes several times as long.
        if isinstance(value, tuple):
            return f"tuple.__new__({name}, ({listed}))"
        pairs = zip(dataclasses.fields(value), parts, strict=True)
        return f"build({name}, {', '.join(f'{field.name}={part}' for field, part in pairs)})"

    def compile(self, result: Any) -> Callable[[Any], Any]:
        unpack = [f"try: {self.pattern}= numbers,", "except ValueError: return MISSED"]
        body = [*unpack, *self.lines, f"return {self.spell(result)}"]
        exec("\n ".join(["def replay(numbers):", *body]), self.constants)
        return self.constants["replay"]


def _build(kind: type, /, **fields: Any) -> Any:
    record: Any = object.__new__(kind)
    record.__dict__.update(fields)
    return record


def _arithmetic(symbol: str, function: Any, neutral: int | None = None) -> tuple[Any, Any]:
    """An operator's method, and its reflection. With `neutral` on its right it changes nothing."""

    def apply(recording: _Recording, a: Any, b: Any) -> Any:
        if not (isinstance(a, _OPERANDS) and isinstance(b, _OPERANDS)):
            return NotImplemented
        if type(b) is int and b == neutral:
            return a
        return recording.number(f"{a!r} {symbol} {b!r}", function(_value(a), _value(b)))

    def method(self: _Number, other: Any) -> Any:
        return apply(self.recording, self, other)

    def reflected(self: _Number, other: Any) -> Any:
        return apply(self.recording, other, self)

    return method, method if symbol in ("+", "*", "&", "|") else reflected


def _comparison(symbol: str, function: Any) -> Any:
    def method(self: _Number, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        outcome = function(self.value, _value(other))
        if other is self:
            return outcome
        return self.recording.expect(f"{self!r} {symbol} {other!r}", outcome)

    return method


class _Number:
    """A stand-in for a number. Its repr is its name in the replay."""

    def __init__(self, recording: _Recording, name: str, value: Any) -> None:
        self.recording, self.name, self.value = recording, name, value

    def __repr__(self) -> str:
        return self.name

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> _Number:
        return self.recording.number(f"-{self!r}", -self.value)

    def __invert__(self) -> _Number:
        return self.recording.number(f"~{self!r}", ~self.value)

    def __abs__(self) -> _Number:
        return self.recording.number(f"abs({self!r})", abs(self.value))

    def bit_length(self) -> _Number:
        return self.recording.number(f"{self!r}.bit_length()", self.value.bit_length())

    def __index__(self) -> int:
        self.recording.expect(f"{self!r} == {self.value!r}", True)
        return self.value

    def __float__(self) -> float:
        return float(self.__index__())

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__index__(), name)


_OPERANDS = (_Number, int, float)


def _value(number: Any) -> Any:
    return number.value if type(number) is _Number else number
