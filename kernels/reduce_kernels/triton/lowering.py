"""From the scalar algebra to Triton source.

Each template means the same on a GPU and under the interpreter. The functions are

    lift(loaded, index, scope) -> state
    weigh(left_count, right_count, scope) -> weights
    combine(left, right, weights, scope) -> state
    finish(state, count, scope) -> outputs
    blank() -> state
    restore(loaded, scope) -> state, from the fields that `Program.emitting` wrote

and for a simple program `commuted(*left, *right) -> state`. `scope` is (base, scalars): an index
is held in 32 bits, relative to `base`, and the parameters follow the first two scalars.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch

from reduce_kernels.triton.variant import Lowered
from reduce_runtime.plugin import LOAD_TYPES, Function, Node, Op, Program, Type

_TYPES = {
    Type.BOOL: "tl.int1",
    Type.I32: "tl.int32",
    Type.I64: "tl.int64",
    Type.F32: "tl.float32",
    Type.F64: "tl.float64",
    Type.INDEX: "tl.int32",
}
_BITS = {Type.F32: Type.I32, Type.F64: Type.I64}

# Elements are loaded and stored as integers of their size, unsigned if they are narrow.
_STORED = {1: "tl.uint8", 2: "tl.uint16", 4: "tl.int32", 8: "tl.int64"}

_TEMPLATES = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "{0} / {1}",
    Op.SQRT: "tl.sqrt({0})",
    Op.ABS: "tl.abs({0})",
    Op.MIN: "tl.minimum({0}, {1})",
    Op.MAX: "tl.maximum({0}, {1})",
    Op.EQ: "{0} == {1}",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.NOT: "~{0}",
    Op.SHL: "{0} << {value}",
    Op.SHR: "{0} >> {value}",
    Op.SELECT: "tl.where({0}, {1}, {2})",
    Op.CONVERT: "{0}.to({type})",
    Op.BITCAST: "{0}.to({type}, bitcast=True)",
}
# The plain forms are approximate in float32.
_FLOAT32_TEMPLATES = {Op.DIV: "tl.div_rn({0}, {1})", Op.SQRT: "tl.sqrt_rn({0})"}

# Triton's choice of layouts takes time quadratic in a kernel's operations. A longer function is
# therefore compiled once, for scalars, and called for each element.
_LONGEST_INLINE = 400


def signed(value: int, bits: int = 64) -> int:
    """The signed integer with the low `bits` of `value`."""
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half


def _reinterpreted(expression: str, type: Type) -> str:
    return f"({expression}).to({_TYPES[type]}, bitcast=True)"


def _constant(value: int, type: Type) -> str:
    if type.is_float:  # by its bits, because Triton reads the literal -0.0 as +0.0
        return _reinterpreted(_constant(signed(value, 8 * type.dtype.itemsize), _BITS[type]), type)
    return f"tl.full((), {int(value)}, {_TYPES[type]})"


def _expression(node: Node, function: Function) -> str:
    op, type, args = node.op, node.type, [f"v{arg}" for arg in node.args]
    if op is Op.CONST:
        return _constant(node.value, type)
    if op is Op.CONVERT and function.nodes[node.args[0]].type is Type.INDEX:
        return f"base + {args[0]}.to(tl.int64)"
    if op is Op.NEG:  # Triton's -x is 0 - x
        sign = _constant(torch.iinfo(_BITS[type].dtype).min, _BITS[type])
        return _reinterpreted(f"{_reinterpreted(args[0], _BITS[type])} ^ {sign}", type)
    if op in (Op.MIN, Op.MAX) and type.is_float:
        return _TEMPLATES[op].format(args[0], f"{args[1]}, tl.PropagateNan.ALL")
    template = _FLOAT32_TEMPLATES.get(op) if type is Type.F32 else None
    return (template or _TEMPLATES[op]).format(*args, value=node.value, type=_TYPES[type])


def _definition(
    header: str, lines: Sequence[str], results: Sequence[str], options: str = ""
) -> str:
    body = [*lines, f"return ({', '.join(results)},)"]
    return f"@triton.jit{options}\ndef {header}:\n" + "".join(f"    {line}\n" for line in body)


def _function(
    header: str,
    function: Function,
    arguments: Sequence[str],
    results: Sequence[int] | None = None,
    known: Mapping[int, str] | None = None,
    casts: Sequence[str] | None = None,
) -> str:
    """The nodes that `results` need, short of those whose values are `known`."""
    results, known = results or function.results, known or {}
    needed, lines, taken = set(results), [], {}
    for at, node in reversed(list(enumerate(function.nodes))):
        if at in needed and (at in known or node.op is Op.ARG):
            taken[f"v{at}"] = known.get(at) or arguments[node.value]
        elif at in needed:
            needed.update(node.args)
            lines.append(f"v{at} = {_expression(node, function)}")
    names = [f"v{result}" for result in results]
    if casts:
        names = [f"{name}.to({cast})" for name, cast in zip(names, casts, strict=True)]
    if "scope" in header:
        taken["base"] = "scope[0]"
    first = list(map(" = ".join, taken.items()))
    if len(lines) <= _LONGEST_INLINE:
        return _definition(header, first + lines[::-1], names)
    name, listed = header.partition("(")[0], ", ".join(taken)
    # `map_elementwise` inlines its function, and needs an argument that is not a scalar.
    first += [
        f"if len(({' & '.join(f'({value} == {value})' for value in taken)}).shape) > 0:",
        f"    results = tl.map_elementwise({name}_call, {listed})",
        "else:",
        f"    results = {name}_call({listed})",
    ]
    results_of = [f"results[{k}]" for k in range(len(names))]
    return (
        _definition(f"{name}_body({listed})", lines[::-1], names, "(noinline=True)")
        + _definition(f"{name}_call({listed})", [f"results = {name}_body({listed})"], results_of)
        + _definition(header, first, results_of)
    )


def _weights(combine: Function, fields: int) -> list[int]:
    """The last nodes of combine that depend on the counts but not on the states.

    At each level of the tree all pairs but one have the same counts, so the kernel computes
    these twice a level, not once a pair. For a variance that saves a division per element.
    """
    stateful: set[int] = set()
    counted: set[int] = set()
    for at, node in enumerate(combine.nodes):
        argument = node.op is Op.ARG
        if (argument and node.value < 2 * fields) or stateful.intersection(node.args):
            stateful.add(at)
        elif (argument and node.value < 2 * fields + 2) or counted.intersection(node.args):
            counted.add(at)
    read = {arg for at in stateful for arg in combine.nodes[at].args}
    return sorted(counted & read.union(combine.results))


def _widened(loaded: str, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{loaded} != 0"
    if dtype == torch.bfloat16:  # the interpreter's stored conversion spoils subnormals
        return _reinterpreted(f"{loaded}.to(tl.int32) << 16", Type.F32)
    stored = str(dtype).replace("torch.", "tl.")
    return f"{loaded}.to({stored}, bitcast=True).to({_TYPES[LOAD_TYPES[dtype]]})"


def _restored(loaded: str, type: Type) -> str:
    widened = _widened(loaded, type.dtype)
    return f"({widened} - scope[0]).to(tl.int32)" if type is Type.INDEX else widened


def _parameter(number: int, type: Type) -> str:
    bits = f"scope[1][{2 + number}].to({_TYPES[_BITS.get(type, type)]})"
    return _reinterpreted(bits, type) if type.is_float else bits


@functools.lru_cache(maxsize=1024)
def lower(program: Program) -> Lowered:
    """The source holds nothing that a user typed: only numbers, and names made here."""
    fields = range(len(program.state))
    params = [_parameter(number, type) for number, type in enumerate(program.params)]
    loaded = [_widened(f"loaded[{k}]", dtype) for k, dtype in enumerate(program.inputs)]
    left, right, state = ([f"{name}[{k}]" for k in fields] for name in ("left", "right", "state"))
    sides = [*left, *right, "left_count", "right_count", *params]
    weights = _weights(program.combine, len(fields))
    known = {at: f"weights[{k}]" for k, at in enumerate(weights)}
    functions = [
        _function("lift(loaded, index, scope)", program.lift, [*loaded, "index", *params]),
        _function("combine(left, right, weights, scope)", program.combine, sides, known=known),
        _function(
            "finish(state, count, scope)",
            program.finish,
            [*state, "count", *params],
            casts=[_STORED[dtype.itemsize] for dtype in program.outputs],
        ),
        _definition(
            "restore(loaded, scope)",
            [],
            [_restored(f"loaded[{k}]", type) for k, type in enumerate(program.state)],
        ),
    ]
    if weights:
        header = "weigh(left_count, right_count, scope)"
        functions.append(_function(header, program.combine, sides, weights))
    if program.padding:
        flat = [f"{side}{k}" for side in "ab" for k in fields]
        functions.append(_function(f"commuted({', '.join(flat)})", program.combine, flat))
    blank = program.padding or (0,) * len(fields)
    functions.append(_definition("blank()", [], list(map(_constant, blank, program.state))))
    return Lowered(
        source="\n\n".join(functions),
        results=len(program.outputs),
        params=len(params),
        simple=bool(program.padding),
        weighted=bool(weights),
        any_order=program.order_free and not program.uses_counts,
        consumes=program.consumes,
    )
