"""A reduction traced for particular dtypes, and the variants that emit or consume its states."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from reduce_runtime.scalar._dtypes import stored
from reduce_runtime.scalar._ir import LOAD_TYPES, Function, Op, Type, encode
from reduce_runtime.scalar._trace import inline, trace
from reduce_runtime.scalar._value import Scalar


@dataclass(frozen=True, eq=False)
class Program:
    """Everything that shapes a kernel's scalar code.

        lift(*inputs, index, *params) -> state
        combine(*left, *right, left_count, right_count, *params) -> state
        finish(*state, count, *params) -> outputs

    Inputs arrive widened to `LOAD_TYPES`, and counts are I64. Finish returns each output's bits,
    already rounded: a BOOL to store as a byte, an I64 for an 8-byte dtype, else an I32 that fits
    a signed integer of the dtype's width. So a kernel only ever stores integers.
    """

    name: str
    inputs: tuple[torch.dtype, ...]
    outputs: tuple[torch.dtype, ...]
    params: tuple[Type, ...]
    lift: Function
    combine: Function
    finish: Function
    #: The constant value of each field of the state of no elements.
    identity: tuple[int, ...]
    #: No order of combining can change the result.
    order_free: bool = False
    #: Each input element is the state of `Launch.unit` elements. Otherwise the unit is always 1.
    consumes: bool = False
    #: The int64 inputs that are not read: each element's value is its offset, in elements, by the
    #: launch's strides for that input. Any tensor is passed in their place. Only maps have them.
    offset_inputs: tuple[int, ...] = ()

    @cached_property
    def state(self) -> tuple[Type, ...]:
        return self.lift.result_types

    @cached_property
    def state_bytes(self) -> int:
        return sum(field.dtype.itemsize for field in self.state)

    @cached_property
    def digest(self) -> str:
        """Equal for programs that lower to the same code."""
        code = (self.inputs, self.outputs, self.lift, self.combine, self.finish)
        traits = (code, self.order_free, self.consumes, *self.offset_inputs)
        return hashlib.sha256(repr(traits).encode()).hexdigest()

    @cached_property
    def operations(self) -> frozenset[tuple[Op, Type]]:
        """Each operation that occurs, with its result's type."""
        functions = (self.lift, self.combine, self.finish)
        return frozenset((node.op, node.type) for f in functions for node in f.nodes)

    @cached_property
    def operations_in_order(self) -> tuple[tuple[Op, Type], ...]:
        return tuple(sorted(self.operations, key=repr))

    @cached_property
    def uses_index(self) -> bool:
        return self.lift.uses(len(self.inputs))

    @cached_property
    def uses_counts(self) -> bool:
        return any(self.combine.uses(2 * len(self.state) + side) for side in (0, 1))

    @cached_property
    def simple(self) -> tuple[Op, ...] | None:
        """Per field, the one commutative operation that combine is, if it is that for all."""
        nodes, ops = self.combine.nodes, []
        for field, result in enumerate(self.combine.results):
            node = nodes[result]
            operands = {(nodes[arg].op, nodes[arg].value) for arg in node.args}
            sides = {(Op.ARG, field), (Op.ARG, field + len(self.state))}
            if node.op not in (Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR) or operands != sides:
                return None
            ops.append(node.op)
        return tuple(ops)

    @cached_property
    def on_integers(self) -> bool:
        """It is `simple` on integers, so its states have no order even if lift reads the index."""
        return self.simple is not None and set(self.state) <= {Type.I32, Type.I64}

    @cached_property
    def padding(self) -> tuple[int, ...] | None:
        """Per field, a constant that may stand in for an absent operand; only if `simple`."""
        return None if self.simple is None else tuple(map(_neutral, self.simple, self.state))

    @cached_property
    def emitting(self) -> Program:
        """Without finish: one output per field of the state."""
        finish = trace(
            self.finish.params,
            lambda *args: [stored(x, x.dtype) for x in args[: len(self.state)]],
        )
        return replace(self, outputs=tuple(field.dtype for field in self.state), finish=finish)

    @cached_property
    def consuming(self) -> Program:
        """Without lift: one input per field of the state. Indices are plain I64 in it."""
        state = stored_types(self.state)
        return replace(
            self,
            inputs=tuple(field.dtype for field in state),
            lift=trace([*state, Type.INDEX, *self.params], lambda *args: args[: len(state)]),
            combine=_without_indices(self.combine),
            finish=_without_indices(self.finish),
            consumes=True,
        )

    @cached_property
    def empty(self) -> Program:
        """The consumer that takes every element for the identity, and so reads nothing."""
        consuming, identity = self.consuming, constants(self.identity, self.state)
        return replace(consuming, lift=trace(consuming.lift.params, lambda *_: identity))


def trace_functions(
    inputs: Sequence[torch.dtype], params: Sequence[Type], *bodies: Callable[..., Sequence[Scalar]]
) -> tuple[Function, Function, Function]:
    """A program's lift, combine and finish, from Python functions that take the same arguments."""
    lift = trace([*(LOAD_TYPES[dtype] for dtype in inputs), Type.INDEX, *params], bodies[0])
    state = lift.result_types
    combine = trace([*state, *state, Type.I64, Type.I64, *params], bodies[1])
    return lift, combine, trace([*state, Type.I64, *params], bodies[2])


def stored_types(types: Sequence[Type]) -> list[Type]:
    """The types as tensors hold them: an index is an I64."""
    return [Type.I64 if type is Type.INDEX else type for type in types]


def constants(encoded: Sequence[int], types: Sequence[Type]) -> list[Scalar]:
    return [Scalar(Op.CONST, t, value=v) for v, t in zip(encoded, stored_types(types), strict=True)]


def _without_indices(function: Function) -> Function:
    return trace(stored_types(function.params), lambda *args: inline(function, *args))


def extremes(type: Type) -> tuple[float, float]:
    """The least and greatest value of a type."""
    if type.is_float:
        return -math.inf, math.inf
    if type is Type.BOOL:
        return 0, 1
    return torch.iinfo(type.dtype).min, torch.iinfo(type.dtype).max


def _neutral(op: Op, type: Type) -> int:
    least, greatest = extremes(type)
    ones = 1 if type is Type.BOOL else -1
    neutral = {Op.ADD: -0.0, Op.MUL: 1, Op.MIN: greatest, Op.MAX: least, Op.AND: ones, Op.OR: 0}
    return encode(neutral[op], type)
