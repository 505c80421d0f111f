"""Structured control flow and 64-bit arithmetic over llvmlite's builder.

Addresses are plain integers, which reads the same with typed and with opaque pointers.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from reduce_kernels.llvm.target import Target
from reduce_runtime.plugin import Program

WORD = 8
CACHE_LINE = 64
#: No supported system has smaller pages.
PAGE = 4096

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))

Number: TypeAlias = "Int | int"
#: What control flow carries in registers. Each item is a Number, a vector, or a list of such items.
Values: TypeAlias = "Sequence[Any]"

# llvmlite spells each of these objects once, and that is much of the time to compile.
_constant = functools.cache(I64)
_pointer_to = functools.cache(ir.PointerType)


def _binary(name: str, swapped: bool = False) -> Callable[[Int, Number], Int]:
    def method(self: Int, other: Number) -> Int:
        operands = [self.ir, self.code.value(other)]
        emit = getattr(self.code.builder, name)
        return Int(self.code, emit(*(operands[::-1] if swapped else operands)))

    return method


def _comparison(symbol: str) -> Callable[[Int, Any], Any]:
    def method(self: Int, other: Number) -> Int:
        return Int(
            self.code, self.code.builder.icmp_signed(symbol, self.ir, self.code.value(other))
        )

    return method


class Int:
    """An i64, or the i1 of a comparison."""

    def __init__(self, code: Code, value: ir.Value) -> None:
        self.code, self._value = code, value

    @property
    def ir(self) -> ir.Value:
        return self._value

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __rshift__ = _binary("and_"), _binary("or_"), _binary("lshr")
    __rand__, __rrshift__ = __and__, _binary("lshr", swapped=True)
    __rlshift__ = _binary("shl", swapped=True)
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    def __divmod__(self, other: Number) -> tuple[Int, Int]:
        return self // other, self % other

    def __neg__(self) -> Int:
        return 0 - self

    def __invert__(self) -> Int:
        return Int(self.code, self.code.builder.not_(self.ir))

    def round_up(self, power_of_two: Number) -> Int:
        return (self + (power_of_two - 1)) & -power_of_two

    def ceil_div(self, other: Number) -> Int:
        return (self + (other - 1)) // other

    def log2(self) -> Int:
        return 63 - Int(self.code, self.code.builder.ctlz(self.ir, I1(1)))

    def trailing_zeros(self) -> Int:
        return Int(self.code, self.code.builder.cttz(self.ir, I1(1)))

    def bit_count(self) -> Int:
        return Int(self.code, self.code.builder.ctpop(self.ir))

    def floor_pow2(self) -> Int:
        return 1 << self.log2()


class Var(Int):
    """A mutable Int, read wherever it is used."""

    @property
    def ir(self) -> ir.Value:
        return self.code.builder.load(self._value)

    def now(self) -> Int:
        """Its present value, whatever it is set to later."""
        return Int(self.code, self.ir)

    def set(self, value: Number) -> None:
        self.code.builder.store(self.code.value(value), self._value)


class Record:
    """The words at an address, by the field names of a NamedTuple. Each use loads or stores.

    With a `number`, it is that record of an array of them.
    """

    def __init__(self, layout: Any, address: Int, number: Int | int | None = None) -> None:
        at = address if number is None else address + number * size_of(layout)
        vars(self).update(_fields=layout._fields, at=at)

    @property
    def after(self) -> Int:
        """The address of what follows it."""
        return self.at + WORD * len(self._fields)

    def __getattr__(self, name: str) -> Any:
        return self.at.code.load(self.at, self._fields.index(name))

    def __setattr__(self, name: str, value: Number) -> None:
        self.at.code.store(self.at + WORD * self._fields.index(name), value)


def size_of(layout: Any) -> int:
    return WORD * len(layout._fields)


class Module:
    """Defines each function when it is first called for.

    A function is a Python function of a `Code` and Ints, which may return an Int.
    """

    def __init__(self, target: Target, program: Program | None = None, options: Any = None) -> None:
        self.ir, self.target, self.program, self.options = ir.Module(), target, program, options
        #: The parts of long scalar functions; see `lowering`.
        self.parts: dict[Hashable, ir.Function] = {}

    def declare(self, name: str, type: ir.FunctionType, exported: bool = False) -> ir.Function:
        function = ir.Function(self.ir, type, name)
        function.linkage = "" if exported else "internal"
        function.attributes.add("nounwind")
        function.attributes.add("noinline")
        return function

    def define(
        self, body: Callable[..., Any], exported: bool = False, arity: int = 0
    ) -> ir.Function:
        name = body.__name__
        if name not in self.ir.globals:
            arity = arity or len(inspect.signature(body).parameters) - 1
            function = self.declare(name, ir.FunctionType(I64, [I64] * arity), exported)
            code = Code(self, function)
            result = body(code, *(Int(code, argument) for argument in function.args))
            code.builder.ret(code.value(0 if result is None else result))
        return self.ir.globals[name]


class Code:
    """The body of one function, as it is being written."""

    def __init__(self, module: Module, function: ir.Function) -> None:
        self.module = module
        self._allocas = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._allocas.position_before(self._allocas.branch(self.builder.block))

    def value(self, number: Number) -> ir.Value:
        return number.ir if isinstance(number, Int) else _constant(number)

    def constant(self, number: Number) -> Int:
        return Int(self, self.value(number))

    def var(self, value: Number) -> Var:
        variable = Var(self, self.local(I64))
        variable.set(value)
        return variable

    def local(self, type: ir.Type) -> ir.Value:
        return self._allocas.alloca(type)

    def allocate(self, size: Number) -> Int:
        """The address of `size` bytes on the stack."""
        builder = self.builder if isinstance(size, Int) else self._allocas
        memory = builder.alloca(I8, self.value(size))
        memory.align = WORD
        return Int(self, self.builder.ptrtoint(memory, I64))

    def pointer(self, address: Number, type: ir.Type) -> ir.Value:
        return self.builder.inttoptr(self.value(address), _pointer_to(type))

    def read(self, address: Int, type: ir.Type) -> ir.Value:
        return self.builder.load(self.pointer(address, type), align=1)

    def write(self, address: Int, value: ir.Value) -> None:
        self.builder.store(value, self.pointer(address, value.type), align=1)

    def load(self, address: Int, word: Number | None = None) -> Int:
        """The word at an address, or the one that lies so many words further."""
        return Int(self, self.read(address if word is None else address + WORD * word, I64))

    def store(self, address: Int, *words: Number) -> None:
        for k, word in enumerate(words):
            self.write(address + WORD * k if k else address, self.value(word))

    def stored(self, *words: Number) -> Int:
        """The address of a copy of these words on the stack."""
        address = self.allocate(WORD * len(words))
        self.store(address, *words)
        return address

    def select(self, condition: Int, a: Number, b: Number) -> Int:
        return Int(self, self.builder.select(condition.ir, self.value(a), self.value(b)))

    def min(self, a: Int, b: Number) -> Int:
        return self.select(a < b, a, b)

    def max(self, a: Int, b: Number) -> Int:
        return self.select(a > b, a, b)

    def call(self, target: Callable[..., Any] | Int | str, *arguments: Number) -> Int:
        """Call a function of this module, the one at an address, or a symbol of the process."""
        type, module = ir.FunctionType(I64, [I64] * len(arguments)), self.module.ir
        if isinstance(target, Int):
            callee = self.pointer(target, type)
        elif isinstance(target, str):
            callee = module.globals.get(target) or ir.Function(module, type, target)
        else:
            callee = self.module.define(target, arity=len(arguments))
        return Int(self, self.builder.call(callee, list(map(self.value, arguments))))

    def address_of(self, body: Callable[..., Any]) -> Int:
        return Int(self, self.builder.ptrtoint(self.module.define(body), I64))

    def intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        type = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(self.module.ir.declare_intrinsic(name, fnty=type), arguments)

    def prefetch(self, address: Int) -> None:
        for_reading, into_every_cache, as_data = I32(0), I32(3), I32(1)
        arguments = (self.pointer(address, I8), for_reading, into_every_cache, as_data)
        self.intrinsic("llvm.prefetch.p0i8", ir.VoidType(), *arguments)

    def leave(self, result: Number = 0) -> None:
        self.builder.ret(self.value(result))

    def when(self, condition: Int) -> contextlib.AbstractContextManager[Any]:
        return self.builder.if_then(condition.ir)

    def either(self, condition: Int) -> contextlib.AbstractContextManager[Any]:
        """Yields two context managers: then, and otherwise."""
        return self.builder.if_else(condition.ir)

    def branch(
        self, condition: Int, then: Callable[[], Values], otherwise: Callable[[], Values]
    ) -> list[Any]:
        """`then() if condition else otherwise()`, in registers."""
        ends = []
        with self.either(condition) as blocks:
            for block, body in zip(blocks, (then, otherwise), strict=True):
                with block:
                    ends.append((body(), self.builder.block))
        merged = self._phis(ends[0][0])
        for values, block in ends:
            self._arrive(merged, values, block)
        return merged

    def first_of(
        self, choices: Sequence[tuple[Int, Callable[[], None]]], otherwise: Callable[[], None]
    ) -> None:
        """An if-elif-else chain."""
        if not choices:
            return otherwise()
        with self.either(choices[0][0]) as (then, rest):
            with then:
                choices[0][1]()
            with rest:
                self.first_of(choices[1:], otherwise)

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Int]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def loop(self, stop: Number, step: Number = 1, start: Number = 0) -> Iterator[Int]:
        """Like `range(start, stop, step)`, but it always runs at least once."""
        first, before = self.value(start), self.builder.block
        body, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)
        counter = self.builder.phi(I64)
        counter.add_incoming(first, before)
        yield Int(self, counter)
        following = Int(self, counter) + step
        counter.add_incoming(following.ir, self.builder.block)
        self.builder.cbranch((following < stop).ir, body, after)
        self.builder.position_at_end(after)

    def repeat(
        self, values: Values, condition: Callable[..., Int], body: Callable[..., Values]
    ) -> list[Any]:
        """`while condition(*values): values = body(*values)`, in registers."""
        builder, before = self.builder, self.builder.block
        test, inside, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        current = self._phis(values)
        self._arrive(current, values, before)
        builder.cbranch(condition(*current).ir, inside, after)
        builder.position_at_end(inside)
        self._arrive(current, body(*current), builder.block)
        builder.branch(test)
        builder.position_at_end(after)
        return current

    def carry(
        self, start: Number, stop: Int, value: Any, body: Callable[..., Any], step: Number = 1
    ) -> Any:
        """`for k in range(start, stop, step): value = body(k, value)`, in registers."""

        def turn(value: Any, k: Int) -> Values:
            return body(k, value), k + step

        return self.repeat([value, start], lambda _, k: k < stop, turn)[0]

    def _phis(self, values: Any) -> Any:
        if isinstance(values, list | tuple):
            return list(map(self._phis, values))
        if isinstance(values, Int | int):
            return Int(self, self.builder.phi(I64))
        return self.builder.phi(values.type)

    def _arrive(self, phis: Any, values: Any, block: ir.Block) -> None:
        assert not isinstance(values, Var), "it would be read in the wrong block"
        if isinstance(phis, list):
            for phi, value in zip(phis, values, strict=True):
                self._arrive(phi, value, block)
        elif isinstance(phis, Int):
            phis.ir.add_incoming(self.value(values), block)
        else:
            phis.add_incoming(values, block)

    def shuffle(self, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


def moved(addresses: Sequence[Int], strides: Sequence[Number], steps: Number) -> list[Int]:
    return [address + stride * steps for address, stride in zip(addresses, strides, strict=True)]
