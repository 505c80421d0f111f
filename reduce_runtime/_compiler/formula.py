"""Formulas: traced functions of broadcast inputs that may hold reductions.

Every value of a formula has the shape of the call, except along its *constant* dims, where its
size is 1. Dims are counted from the end, so that a batch dim in front changes no trace.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from reduce_runtime._compiler.program import Program
from reduce_runtime._compiler.specialize import Source, from_parts, parts_of, specialize
from reduce_runtime._reduction import Reduction
from reduce_runtime.scalar import Complex, Scalar, where
from reduce_runtime.scalar._derivative import in_order, pull_back, rule_of, with_derivative
from reduce_runtime.scalar._ir import LOAD_TYPES, Op, Type
from reduce_runtime.scalar._trace import argument
from reduce_runtime.scalar._value import convert

Dims: TypeAlias = frozenset[int]
Value: TypeAlias = Any  # a Scalar or a Complex

#: The constant dims of a number. torch allows no more than these.
EVERY_DIM: Dims = frozenset(range(-64, 0))


def is_integral(dtype: torch.dtype) -> bool:
    """Whether it is bool or an integer."""
    return not (dtype.is_floating_point or dtype.is_complex)


def plus_zero(total: Value) -> Value:
    """-0.0 becomes +0.0."""
    if isinstance(total, Complex):
        return Complex(total.real + 0, total.imag + 0)
    return total + 0 if total.type.is_float else total


SUM = Reduction(
    name="sum", identity=0, combine=lambda a, b: a + b, finish=plus_zero, order_free=is_integral
)


class Operand(NamedTuple):
    """A real operand of the call."""

    number: int
    constant: Dims


class Param(NamedTuple):
    number: int


class Count(NamedTuple):
    """The number of elements along `dims`."""

    dims: Dims


class Position(NamedTuple):
    """The element's place along `dims`, in row-major order."""

    dims: Dims


class Kept(NamedTuple):
    """A value that is computed once and stored, for later launches to read."""

    value: Scalar


@dataclass(frozen=True, eq=False)
class Tree:
    """One reduction within a formula."""

    program: Program
    operands: tuple[Scalar, ...]
    params: tuple[Scalar, ...]
    mask: Scalar | None
    dims: Dims


class Reduced(NamedTuple):
    """One real result of a tree."""

    tree: Tree
    number: int


@dataclass
class Trace:
    """A formula as it is being traced. Its leaves are the arguments of the traced values."""

    #: The dims that its reductions run along, unless they name others.
    dims: Dims
    #: Whether to leave out what only keeps it in range.
    plain: bool = False
    #: Set once the formula has asked for `plain`, and so has two forms.
    ranged: bool = False
    #: Set by a formula whose derivative can get some values back from the stored results. It takes
    #: those results, and returns pairs of a traced value and the expression to use in its place.
    recover: Callable[[Sequence[Scalar]], list[tuple[Scalar, Scalar]]] | None = None
    leaves: list[Any] = field(default_factory=list)
    arguments: list[Scalar] = field(default_factory=list)
    #: By a value's id, that value and its constant dims.
    _constant: dict[int, tuple[Scalar, Dims]] = field(default_factory=dict)

    def leaf(self, leaf: Any, type: Type) -> Scalar:
        self.arguments.append(argument(len(self.leaves), type))
        self.leaves.append(leaf)
        return self.arguments[-1]

    def constant(self, *values: Value) -> Dims:
        """The dims along which none of the values varies."""
        known, parts = self._constant, parts_of(values)

        def inputs(x: Scalar) -> Sequence[Scalar]:
            return inputs_of(self.leaves[x.value]) if x.op is Op.ARG else x.args

        for x in in_order(parts, lambda x: () if id(x) in known else inputs(x)):
            if id(x) not in known:
                dims = EVERY_DIM.intersection(*(known[id(arg)][1] for arg in inputs(x)))
                match self.leaves[x.value] if x.op is Op.ARG else None:
                    case Operand(_, constant):
                        dims = constant
                    case Position(along):
                        dims -= along
                    case Reduced(tree):
                        dims |= tree.dims
                known[id(x)] = x, dims
        return EVERY_DIM.intersection(*(known[id(x)][1] for x in parts))

    def recovered(self, stored: Sequence[Scalar]) -> list[tuple[Scalar, Scalar]]:
        """What `recover` gives, for the innermost derivative alone."""
        recover, self.recover = self.recover, None
        return recover(stored) if recover else []

    def replace(self, value: Scalar, other: Scalar) -> None:
        """Read `other` for `value`, also in what was computed from it. Its derivative stays."""
        value.rule = rule_of(value)
        value.op, value.args, value.value = other.op, other.args, other.value
        self._constant.clear()


def inputs_of(leaf: Any) -> list[Scalar]:
    """What a leaf is computed from, by an earlier launch."""
    if isinstance(leaf, Reduced):
        tree = leaf.tree
        return [*tree.operands, *tree.params, *([] if tree.mask is None else [tree.mask])]
    return [leaf.value] if isinstance(leaf, Kept) else []


current: ContextVar[Trace] = ContextVar("reduce_runtime.formula")


def count(where: Scalar | None = None) -> Scalar:
    """How many elements a row has, or how many of them `where` selects, as int64."""
    trace = current.get()
    if where is None:
        return trace.leaf(Count(trace.dims), Type.I64)
    return total(convert(where, Type.I64))


def position(type: Type = Type.I64, dims: Dims | None = None) -> Scalar:
    """The element's place in its row, or along other dims."""
    trace = current.get()
    return trace.leaf(Position(trace.dims if dims is None else dims), type)


def kept(value: Scalar) -> Scalar:
    """The same value, computed once by a launch of its own and not again by each that reads it."""
    return with_derivative(current.get().leaf(Kept(value), value.type), [value], lambda g, y: [g])


class _Gradients(dict[int, Scalar]):
    """The gradients of some of a tree's results, which reach its operands together."""

    def __add__(self, other: _Gradients) -> _Gradients:
        return _Gradients(self | other)


def over(
    reduction: Reduction,
    *values: Value,
    params: Sequence[Scalar] = (),
    where: Scalar | None = None,
    dims: Dims | None = None,
    pullback: Callable[[list[Value | None], list[Value]], Sequence[Value | None]] | None = None,
) -> list[Value]:
    """The results of a reduction of each row, unrounded.

    They count as constants, unless `pullback(gradients, results)` gives each value's gradient.
    """
    trace = current.get()
    dims = trace.dims if dims is None else dims
    typed = specialize(reduction, tuple(Source(value.dtype) for value in values))
    program, operands = typed.program, tuple(parts_of(values))
    params = tuple(map(convert, params, program.params))
    tree = Tree(program, operands, params, where, dims)
    parts = [
        trace.leaf(Reduced(tree, number), LOAD_TYPES[dtype])
        for number, dtype in enumerate(program.outputs)
    ]
    floats = [number for number, part in enumerate(parts) if part.type.is_float]

    def regroup(flat: Sequence[Scalar | None]) -> list[Value]:
        return from_parts(flat, [dtype.is_complex for dtype in typed.results], pair)

    def to_operands(gradients: Any, _: Scalar) -> list[Scalar | None]:
        assert pullback is not None
        grads = pullback(regroup([gradients.get(k) for k in range(len(parts))]), regroup(parts))
        flat: list[Scalar | None] = []
        for value, g in zip(values, grads, strict=True):
            flat += [None] * len(parts_of([value])) if g is None else parts_of([g])
        return flat

    if pullback and floats:
        joint = with_derivative(parts[floats[0]], operands, to_operands)
        for k in floats:
            send: Any = lambda g, y, k=k: [_Gradients({k: g})]  # noqa: E731
            parts[k] = with_derivative(parts[k], [joint], send)
    return regroup(parts)


def pair(real: Scalar | None, imag: Scalar | None) -> Complex | None:
    """A complex gradient from those of its parts."""
    if real is None:
        return None if imag is None else Complex(imag.like(0), imag)
    return Complex(real, real.like(0) if imag is None else imag)


def selected(mask: Scalar | None, value: Value) -> Value:
    return value if mask is None else where(mask, value, 0)


def total(value: Value, where: Scalar | None = None, dims: Dims | None = None) -> Value:
    """The sum of each row, with the bits of `rr.sum`."""
    (y,) = over(SUM, value, where=where, dims=dims, pullback=lambda g, _: [selected(where, g[0])])
    return y


def gradients(
    seeds: Sequence[tuple[Value, Value, Dims]], wanted: Sequence[Value], spanned: Dims
) -> list[Value | None]:
    """The gradients of `wanted`, from seeds of a value, its gradient and their constant dims.

    Where a value is broadcast along dims in `spanned`, its gradient is summed over them.
    """
    trace = current.get()

    def place_of(y: Scalar) -> Dims:
        leaf = trace.leaves[y.value] if y.op is Op.ARG else None
        # A tree's own rule takes its gradient to every element of the row.
        if isinstance(leaf, Reduced) and y.rule.inputs is leaf.tree.operands:
            return trace.constant(y) - leaf.tree.dims
        return trace.constant(y)

    def gather(y: Scalar, g: Any, place: Dims) -> Any:
        dims = (trace.constant(y) - place) & spanned
        return total(g, dims=dims) if dims else g

    flat = [
        (part, g, place)
        for value, grad, place in seeds
        for part, g in zip(parts_of([value]), parts_of([grad]), strict=False)
    ]
    parts = pull_back(flat, parts_of(wanted), place_of, gather)
    return from_parts(parts, [isinstance(x, Complex) for x in wanted], pair)


def float_type(dtypes: Sequence[torch.dtype]) -> Type:
    """The type that a formula of inputs of these dtypes gives to Python's floats."""
    return Type.F64 if torch.float64 in dtypes or torch.complex128 in dtypes else Type.F32
