"""The scalar algebra on LLVM vectors. No instruction carries a fast-math flag."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from reduce_kernels.llvm.builder import I1, I8, I32, I64, Code
from reduce_runtime.plugin import LOAD_TYPES, Function, Node, Op, Type

SCALARS = {
    Type.BOOL: I1,
    Type.I32: I32,
    Type.I64: I64,
    Type.INDEX: I64,
    Type.F32: ir.FloatType(),
    Type.F64: ir.DoubleType(),
}

# The builder's method for (integers, floats).
_INSTRUCTIONS = {
    Op.ADD: ("add", "fadd"),
    Op.SUB: ("sub", "fsub"),
    Op.MUL: ("mul", "fmul"),
    Op.DIV: ("", "fdiv"),
    Op.NEG: ("", "fneg"),
    Op.AND: ("and_", ""),
    Op.OR: ("or_", ""),
    Op.XOR: ("xor", ""),
    Op.NOT: ("not_", ""),
    Op.SELECT: ("select", "select"),
}
_COMPARISONS = {Op.EQ: "==", Op.LT: "<", Op.LE: "<="}

#: LLVM's time grows faster than the size of a block, and a loop holds many copies of a function.
#: So a function of more nodes than this is cut into parts, which are compiled once and called.
MOST_INLINE = 400


class _Part(NamedTuple):
    """A range of nodes. If it becomes a function of its own, the nodes that go in and come out."""

    nodes: range
    inputs: Sequence[int] = ()
    outputs: Sequence[int] = ()


def _widens_index(function: Function, node: Node) -> bool:
    return node.op is Op.CONVERT and function.nodes[node.args[0]].type is Type.INDEX


def _parts(function: Function) -> Iterator[_Part]:
    nodes, start = function.nodes, 0
    if len(nodes) > MOST_INLINE:
        last_use = {arg: number for number, node in enumerate(nodes) for arg in node.args}
        last_use.update(dict.fromkeys(function.results, len(nodes)))
        for stop, node in enumerate(nodes):
            only_the_caller_can = node.op is Op.ARG or _widens_index(function, node)
            if not only_the_caller_can and stop - start < MOST_INLINE // 2:
                continue
            if start < stop:
                part = range(start, stop)
                inputs = sorted({arg for k in part for arg in nodes[k].args if arg < start})
                yield _Part(part, inputs, [k for k in part if last_use[k] >= stop])
            if only_the_caller_can:
                yield _Part(range(stop, stop + 1))
            start = stop + only_the_caller_can
    yield _Part(range(start, len(nodes)))


class Lowering:
    """Emits vector code into one function."""

    def __init__(self, code: Code) -> None:
        self.code, self.builder, self.target = code, code.builder, code.module.target
        self.lanes = self.target.vector

    def vector(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def bits(self, width: int) -> ir.VectorType:
        """The vector of integers of `width` bytes."""
        return self.vector(ir.IntType(8 * width))

    def splat(self, value: ir.Value) -> ir.Value:
        if isinstance(value, ir.Constant):
            return self.vector(value.type)([value] * self.lanes)
        blank = self.vector(value.type)(ir.Undefined)
        single = self.builder.insert_element(blank, value, I32(0))
        return self.code.shuffle(single, blank, [0] * self.lanes)

    def constant(self, value: int, type: Type) -> ir.Value:
        integer = I1 if type is Type.BOOL else ir.IntType(8 * type.dtype.itemsize)
        return self.builder.bitcast(self.splat(integer(value)), self.vector(SCALARS[type]))

    def from_bits(self, bits: ir.Value, type: Type) -> ir.Value:
        """A vector of `type` from integers of its size in memory."""
        if type is Type.BOOL:
            return self.builder.icmp_unsigned("!=", bits, bits.type(None))
        return self.builder.bitcast(bits, self.vector(SCALARS[type]))

    def to_memory(self, value: ir.Value) -> ir.Value:
        return self.builder.zext(value, self.vector(I8)) if value.type.element == I1 else value

    def to_bits(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        """The inverse of `from_bits`."""
        return self.builder.bitcast(self.to_memory(value), self.bits(dtype.itemsize))

    def widen(self, bits: ir.Value, dtype: torch.dtype) -> ir.Value:
        """A tensor's elements as their load type."""
        builder, type = self.builder, LOAD_TYPES[dtype]
        result = self.vector(SCALARS[type])
        if dtype.itemsize == type.dtype.itemsize:
            return self.from_bits(bits, type)
        if not dtype.is_floating_point:
            return (builder.sext if dtype.is_signed else builder.zext)(bits, result)
        if dtype == torch.float16 and (self.target.has("f16c") or not self.target.is_x86):
            return builder.fpext(builder.bitcast(bits, self.vector(ir.HalfType())), result)
        high = builder.shl(builder.zext(bits, self.vector(I32)), self.splat(I32(16)))
        return builder.bitcast(high, result) if dtype == torch.bfloat16 else self._half(high)

    def _half(self, high: ir.Value) -> ir.Value:
        """float16 without F16C, for which LLVM would call a library that may not be loaded."""
        builder, floats = self.builder, self.vector(SCALARS[Type.F32])
        moved = builder.and_(builder.ashr(high, self.splat(I32(3))), self.splat(I32(-0x70000001)))
        finite = builder.fmul(builder.bitcast(moved, floats), self.splat(floats.element(2.0**112)))
        ones = self.splat(I32(0x0F800000))
        special = builder.bitcast(builder.or_(moved, self.splat(I32(0x7F800000))), floats)
        is_special = builder.icmp_unsigned("==", builder.and_(moved, ones), ones)
        return builder.select(is_special, special, finite)

    def apply(
        self,
        function: Function,
        arguments: Sequence[ir.Value],
        widen_index: Callable[[ir.Value], ir.Value] = lambda index: index,
    ) -> list[ir.Value]:
        """`widen_index` turns an index, as the caller holds it, into its I64 value."""
        values = self.evaluate(function, arguments, None, widen_index)
        return [values[result] for result in function.results]

    def evaluate(
        self,
        function: Function,
        arguments: Sequence[ir.Value],
        known: Sequence[ir.Value] | None = None,
        widen_index: Callable[[ir.Value], ir.Value] = lambda index: index,
    ) -> list[ir.Value]:
        """The value of each node, or None where it needs an argument that is None.

        A later call may be given these as `known`, and then emits only the rest.
        """
        values = list(known or [None] * len(function.nodes))
        for part in _parts(function):
            if part.outputs:
                self._call(function, part, values)
                continue
            for number in part.nodes:
                node = function.nodes[number]
                args = [values[arg] for arg in node.args]
                if values[number] is not None or any(arg is None for arg in args):
                    continue
                if node.op is Op.ARG:
                    values[number] = arguments[node.value]
                elif _widens_index(function, node):
                    values[number] = widen_index(args[0])
                else:
                    values[number] = self._operation(function, node, args)
        return values

    def _call(self, function: Function, part: _Part, values: list[ir.Value]) -> None:
        """Evaluate these nodes in a function of their own, which every use in the module shares."""
        nodes, module = function.nodes, self.code.module
        _, inputs, outputs = part
        arguments = [values[number] for number in inputs]
        if values[outputs[0]] is not None or any(argument is None for argument in arguments):
            return
        types = tuple(argument.type for argument in arguments)
        key = (id(function), part.nodes, self.lanes, types)
        if key not in module.parts:
            kinds = {type: self.vector(scalar) for type, scalar in SCALARS.items()}
            kinds |= {nodes[number].type: values[number].type for number in inputs}  # for indices
            results = [kinds[nodes[number].type] for number in outputs]
            type = ir.FunctionType(ir.LiteralStructType(results), types)
            module.parts[key] = callee = module.declare(f"part{len(module.parts)}", type)
            inner = Lowering(Code(module, callee))
            inner.lanes = self.lanes
            local = dict(zip(inputs, callee.args, strict=True))
            for number in part.nodes:
                node = nodes[number]
                local[number] = inner._operation(function, node, [local[arg] for arg in node.args])
            returned = type.return_type(ir.Undefined)
            for position, number in enumerate(outputs):
                returned = inner.builder.insert_value(returned, local[number], position)
            inner.builder.ret(returned)
        returned = self.builder.call(module.parts[key], arguments)
        for position, number in enumerate(outputs):
            values[number] = self.builder.extract_value(returned, position)

    def _operation(self, function: Function, node: Node, args: list[ir.Value]) -> ir.Value:
        operand = function.nodes[node.args[-1]].type if args else node.type
        builder, op, result = self.builder, node.op, self.vector(SCALARS[node.type])
        if op in _INSTRUCTIONS:
            return getattr(builder, _INSTRUCTIONS[op][operand.is_float])(*args)
        if op in _COMPARISONS:
            compare = builder.fcmp_ordered if operand.is_float else builder.icmp_signed
            return compare(_COMPARISONS[op], *args)
        width = node.type.dtype.itemsize
        if op is Op.CONST:
            return self.constant(node.value, node.type)
        if op in (Op.SHL, Op.SHR):
            shift = builder.shl if op is Op.SHL else builder.ashr
            return shift(args[0], self.splat(result.element(node.value)))
        if op in (Op.SQRT, Op.ABS):
            name = "sqrt" if op is Op.SQRT else "fabs"
            return self.code.intrinsic(f"llvm.{name}.v{self.lanes}f{8 * width}", result, *args)
        if op in (Op.MIN, Op.MAX):
            return self._extreme(node, *args)
        if op is Op.BITCAST:
            return builder.bitcast(args[0], result)
        if operand.is_float != node.type.is_float:
            return (builder.fptosi if operand.is_float else builder.sitofp)(args[0], result)
        if operand.is_float:
            return (builder.fpext if width == 8 else builder.fptrunc)(args[0], result)
        return (builder.sext if width == 8 else builder.trunc)(args[0], result)

    def _extreme(self, node: Node, a: ir.Value, b: ir.Value) -> ir.Value:
        builder, symbol = self.builder, "<" if node.op is Op.MIN else ">"
        if not node.type.is_float:
            return builder.select(builder.icmp_signed(symbol, a, b), a, b)
        # In a tree of maxima, the inner negations cancel.
        if node.op is Op.MAX:
            return builder.fneg(self._minimum(builder.fneg(a), builder.fneg(b), node.type))
        return self._minimum(a, b, node.type)

    def _minimum(self, a: ir.Value, b: ir.Value, type: Type) -> ir.Value:
        """Each select is one instruction on x86.

        The two differ only for a NaN or for zeros of both signs. Or-ing their bits keeps the NaN,
        and gives -0.0.
        """
        builder, bits = self.builder, self.bits(type.dtype.itemsize)
        one, other = (
            builder.bitcast(builder.select(builder.fcmp_ordered("<", x, y), x, y), bits)
            for x, y in ((a, b), (b, a))
        )
        return builder.bitcast(builder.or_(one, other), a.type)
