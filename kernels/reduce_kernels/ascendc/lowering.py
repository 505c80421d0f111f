"""A program's lift, combine and finish as vector instructions on registers of 32-bit lanes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from reduce_kernels.ascendc import machine, rounding
from reduce_kernels.ascendc.machine import SIGN, Mask, Word, word
from reduce_kernels.ascendc.wide import Wide, choose
from reduce_runtime.plugin import Function, Node, Op, Program, Type

_WIDE = (Type.I64, Type.INDEX)

_INTEGER_OPERATORS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: operator.invert,
}

#: Each operation by the type of its last operand.
_OPERATIONS: dict[Type, dict[Op, Callable[..., Any]]] = {
    Type.F32: {
        **{
            op: functools.partial(machine.floats, op.name.title())
            for op in (Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.ABS)
        },
        **{op: functools.partial(machine.compare, op.name) for op in (Op.EQ, Op.LT, Op.LE)},
        Op.DIV: rounding.divide,
        Op.SQRT: rounding.square_root,
        Op.NEG: lambda x: x + SIGN,
        Op.SELECT: machine.select,
        Op.BITCAST: lambda x: x,
    },
    Type.I32: {
        **_INTEGER_OPERATORS,
        Op.MIN: machine.least,
        Op.MAX: machine.greatest,
        Op.EQ: machine.equal,
        Op.LE: machine.at_most,
        Op.LT: lambda a, b: ~machine.at_most(b, a),
        Op.SELECT: machine.select,
        Op.BITCAST: lambda x: x,
    },
    Type.I64: {
        **_INTEGER_OPERATORS,
        Op.MIN: lambda a, b: choose(a.at_most(b), a, b),
        Op.MAX: lambda a, b: choose(a.at_most(b), b, a),
        Op.EQ: Wide.equal,
        Op.LE: Wide.at_most,
        Op.LT: lambda a, b: ~b.at_most(a),
        Op.SELECT: choose,
    },
    Type.BOOL: {
        **_INTEGER_OPERATORS,
        Op.XOR: lambda a, b: (a | b) & ~(a & b),
        Op.SELECT: lambda condition, a, b: condition & a | ~condition & b,
    },
}
_OPERATIONS[Type.INDEX] = _OPERATIONS[Type.I64]

_CONVERSIONS: dict[tuple[Type, Type], Callable[[Any], Any]] = {
    (Type.I32, Type.F32): machine.to_float,
    (Type.I32, Type.I64): Wide.extend,
    (Type.I64, Type.F32): Wide.to_float,
    (Type.I64, Type.I32): lambda x: x.low,
    (Type.F32, Type.I64): Wide.truncate,
    (Type.INDEX, Type.I64): lambda x: x,
}

#: What the scalar unit does when every operand is the same in all lanes, as counts are; by the
#: types of operand and result. Each value there is a uint64_t. See device/uniform.h.
_UNIFORM = {
    (Op.CONVERT, Type.I64, Type.F32): "uniform::FromInteger({})",
    (Op.ADD, Type.F32, Type.F32): "uniform::Add({}, {})",
    (Op.SUB, Type.F32, Type.F32): "uniform::Add({}, {} ^ uniform::kSign)",
    (Op.MUL, Type.F32, Type.F32): "uniform::Multiply({}, {})",
    (Op.DIV, Type.F32, Type.F32): "uniform::Divide({}, {})",
    (Op.ADD, Type.I64, Type.I64): "{} + {}",
    (Op.SUB, Type.I64, Type.I64): "{} - {}",
    (Op.MUL, Type.I64, Type.I64): "{} * {}",
}


@dataclass(frozen=True)
class Body:
    """The lines of lift, combine or finish, and the temporary registers that it takes."""

    lines: tuple[str, ...]
    temporaries: int


@dataclass(frozen=True)
class Lowered:
    lift: Body
    combine: Body
    finish: Body
    #: The registers of one state.
    words: int
    #: Combine is one float addition in every field, which the chip's own reductions can do.
    sums: bool


@functools.lru_cache(maxsize=1024)
def lower(program: Program) -> Lowered:
    """Lower a program that has no float64."""
    words = sum(2 if field in _WIDE else 1 for field in program.state)
    params = [f"params[{k}]" for k in range(len(program.params))]

    def state(bank: str) -> list[Any]:
        registers = (_register(f"{bank}[{k}]") for k in range(words))
        return [_from_words(field, registers) for field in program.state]

    def as_state(fields: list[Any]) -> dict[str, Word]:
        return {f"out[{k}]": x for k, x in enumerate(x for f in fields for x in _words(f))}

    def as_outputs(results: list[Any]) -> dict[str, Word]:
        parts = enumerate(map(_words, results))
        return {f"out[{2 * k + half}]": x for k, both in parts for half, x in enumerate(both)}

    inputs = [_widen(dtype, k) for k, dtype in enumerate(program.inputs)]
    index = _broadcast("first", Type.I64) + Wide(_register("step"), word(0))
    return Lowered(
        lift=_body(program.lift, [*inputs, index, *params], as_state),
        combine=_body(program.combine, [*state("a"), *state("b"), "na", "nb", *params], as_state),
        finish=_body(program.finish, [*state("a"), "count", *params], as_outputs),
        words=words,
        sums=set(program.state) == {Type.F32} and set(program.simple or ()) == {Op.ADD},
    )


def _register(name: str) -> Word:
    return Word("input", text=name)


def _widen(dtype: torch.dtype, number: int) -> Word | Wide | Mask:
    """An input from its two registers. A narrow integer arrives in the top bits of the first."""
    low, high = _register(f"in[{2 * number}]"), _register(f"in[{2 * number + 1}]")
    if dtype.is_floating_point:
        return low
    if dtype.itemsize == 8:
        return Wide(low, high)
    if dtype == torch.uint32:
        return Wide(low, word(0))
    spare = 32 - 8 * dtype.itemsize
    if dtype == torch.bool:
        return machine.least(low.unsigned_shift(spare), 1)
    return low >> spare if dtype.is_signed else low.unsigned_shift(spare)


def _from_words(type: Type, words: Iterator[Word]) -> Word | Wide:
    return Wide(next(words), next(words)) if type in _WIDE else next(words)


def _words(value: Word | Wide | Mask) -> list[Word]:
    if isinstance(value, Wide):
        return [value.low, value.high]
    return [machine.select(value, 1, 0) if isinstance(value, Mask) else value]


def _broadcast(name: str, type: Type) -> Any:
    halves = (f"uint32_t({name})", f"uint32_t({name} >> 32)")
    return _from_words(type, (Word("uniform", text=half) for half in halves))


def _body(
    function: Function, arguments: Sequence[Any], place: Callable[[list[Any]], dict[str, Word]]
) -> Body:
    """A string among the arguments names a value of the scalar unit."""
    values: list[Any] = []
    uniform: dict[int, str] = {}
    prologue: list[str] = []
    for at, node in enumerate(function.nodes):
        if node.op is Op.CONST:
            uniform[at] = f"uint64_t({node.value % 2**64:#x}u)"
            values.append(_from_words(node.type, map(word, (node.value, node.value >> 32))))
            continue
        if node.op is Op.ARG:
            value = arguments[node.value]
        else:
            type = function.nodes[node.args[-1]].type
            form = _UNIFORM.get((node.op, type, node.type))
            if form and all(arg in uniform for arg in node.args):
                value = f"u{at}"
                expression = form.format(*(uniform[arg] for arg in node.args))
                prologue.append(f"const uint64_t {value} = {expression};")
            else:
                value = _apply(node, type, [values[arg] for arg in node.args])
        if isinstance(value, str):
            uniform[at], value = value, _broadcast(value, node.type)
        values.append(value)
    lines, temporaries = machine.spell(place([values[result] for result in function.results]))
    return Body((*prologue, *lines), temporaries)


def _apply(node: Node, type: Type, args: list[Any]) -> Word | Wide | Mask:
    if node.op is Op.CONVERT:
        return _CONVERSIONS[type, node.type](args[0])
    if node.op in (Op.SHL, Op.SHR):
        return args[0] << node.value if node.op is Op.SHL else args[0] >> node.value
    # A bool is a mask, or in a state a word of 0 or 1. And and or work on either as it is.
    on_words = node.op in (Op.AND, Op.OR) and all(isinstance(arg, Word) for arg in args)
    if type is Type.BOOL and not on_words:
        args = list(map(_mask, args))
    elif node.op is Op.SELECT:
        args[0] = _mask(args[0])
    return _OPERATIONS[type][node.op](*args)


def _mask(value: Word | Mask) -> Mask:
    return value if isinstance(value, Mask) else ~machine.equal(value, 0)
