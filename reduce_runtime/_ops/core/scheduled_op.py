"""Operations that run as a schedule of launches, which is cut from the trace of a formula."""

from __future__ import annotations

import abc
import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reduce_runtime._cache import entry, memoized
from reduce_runtime._compiler import formula
from reduce_runtime._compiler.formula import EVERY_DIM, Dims, Value, current
from reduce_runtime._compiler.schedule import Cutter, Schedule, Slot
from reduce_runtime._compiler.specialize import (
    Source,
    check_dtypes,
    load,
    parts_of,
    real_dtypes,
    setting,
    tracing,
)
from reduce_runtime._runtime import execute
from reduce_runtime._runtime.call import Call, Operation, Outline, Plain
from reduce_runtime._runtime.launch import Kernel, Tensors
from reduce_runtime._runtime.memory import operands
from reduce_runtime._runtime.registry import choose
from reduce_runtime._runtime.steps import prepare_steps
from reduce_runtime.scalar import Scalar
from reduce_runtime.scalar._dtypes import PARTS
from reduce_runtime.scalar._ir import LOAD_TYPES, Type


class Typing(NamedTuple):
    """What a trace knows of a call's tensors and arguments."""

    dtypes: tuple[torch.dtype, ...]
    #: As in `Call`.
    taken_as: torch.dtype | None
    masked: bool


class Result(NamedTuple):
    value: Value
    dtype: torch.dtype
    #: The dims in which it has size 1. Along any other, it is repeated if need be.
    constant: Dims


class Compiled(NamedTuple):
    schedule: Schedule
    #: Each result's dtype and constant dims.
    results: list[tuple[torch.dtype, Dims]]
    #: The formula asked `is_plain()`, and so has a plain form too.
    ranged: bool = False


class _Allocation(NamedTuple):
    """How to make a result for inputs of any size."""

    dtype: torch.dtype
    #: For each of its dims, the dim of the call whose size it has, or None for a size of 1.
    dims: list[int | None]
    #: The inputs whose layout it may follow, and the dims along which they must have a stride.
    models: list[int]
    varying: Dims


class Scheduled(Operation):
    """An operation that can say what it computes in the scalar algebra."""

    takes_params = checks_once = True
    #: A result is laid out row by row. Otherwise it follows an input of its shape.
    contiguous: bool = False
    #: So many of the last inputs give each row a slice of the call's one dim, as in `Slices`.
    slices: int = 0
    _is_plain = False

    @abc.abstractmethod
    def evaluate(self, inputs: list[Value], params: list[Scalar], typing: Typing) -> list[Result]:
        """Trace it, on one value for each input."""

    @abc.abstractmethod
    def number_types(self, typing: Typing) -> tuple[Type, Sequence[Type]]:
        """The type of a Python float with no traced number beside it, and that of each param."""

    @memoized
    def compile(
        self, sources: tuple[Source, ...], varying: tuple[Dims, ...], dims: Dims, typing: Typing
    ) -> Compiled:
        """For inputs that vary along those dims, in a call that reduces `dims`."""
        check_dtypes(self.name, [*typing.dtypes, *([typing.taken_as] if typing.taken_as else [])])
        trace, (floats, types) = formula.Trace(dims, self._is_plain), self.number_types(typing)
        slots = [
            Slot(dtype, EVERY_DIM - along)
            for source, along in zip(sources, varying, strict=True)
            for dtype in real_dtypes([source.dtype])
        ]
        leaves = [
            (formula.Operand(k, s.constant), LOAD_TYPES[s.dtype]) for k, s in enumerate(slots)
        ]
        parts = iter([trace.leaf(*leaf) for leaf in leaves])
        params = [trace.leaf(formula.Param(k), type) for k, type in enumerate(types)]
        with setting(current, trace), tracing(floats):
            results = self.evaluate([load(source, parts) for source in sources], params, typing)
        check_dtypes(self.name, [y.dtype for y in results])
        stored = [
            (part, Slot(PARTS.get(y.dtype, y.dtype), y.constant))
            for y in results
            for part in parts_of([y.value])
        ]
        schedule = Cutter(self.name, trace, slots, stored).schedule()
        return Compiled(schedule, [(y.dtype, y.constant) for y in results], trace.ranged)

    def for_any_size(self, call: Call, inputs: Tensors) -> _AnySize:
        traits: list[Any] = []
        for x in inputs:
            traits += x.dtype, x.is_conj(), x.is_neg()
            for size in x.shape:  # a symbolic size is not compared, which would tie a graph to it
                traits.append(type(size) is int and size == 1)
        if not (kept := entry(self, call.dims, call.keepdim, call.dtype, call.masked, *traits)):
            kept.append(_AnySize(self, call, inputs))
        return kept[0]

    def schedule(self, call: Call, inputs: Tensors) -> Schedule:
        return self.for_any_size(call, inputs).compiled.schedule

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        return self.for_any_size(call, inputs).allocate(call, inputs)

    def outlines(self, call: Call, inputs: Tensors) -> list[Outline]:
        shape, device = self.shape_of(call, inputs), inputs[0].device
        return [
            Outline(tuple([1 if dim is None else shape[dim] for dim in y.dims]), y.dtype, device)
            for y in self.for_any_size(call, inputs).allocations
        ]

    def shape_of(self, call: Call, inputs: Tensors) -> Sequence[int]:
        """The shape of the whole call. It raises if the inputs' sizes do not fit together."""
        return broadcast_shape(inputs)

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        return self.for_any_size(call, inputs).prepare(call, inputs, results)

    def plain(self, call: Call, inputs: Tensors) -> Plain | None:
        return Plain(self.plain_form) if self.for_any_size(call, inputs).compiled.ranged else None

    @cached_property
    def plain_form(self) -> Any:
        """The same operation, without what only keeps it in range."""
        twin = copy.copy(self)
        vars(twin)["_is_plain"] = True
        return twin

    def in_place(self, call: Call, inputs: Tensors) -> bool:
        (_, (step, *others)), _, ranged = self.for_any_size(call, inputs).compiled
        if ranged or others or step.dims or any(x.is_complex() for x in inputs):
            return False
        return choose(call.backend, inputs[0].device, step.program)[0].maps_in_place


class _AnySize:
    """An operation for inputs of these dtypes and ranks, with sizes of 1 in the same dims."""

    def __init__(self, operation: Scheduled, call: Call, inputs: Tensors) -> None:
        rank, varying = max([x.ndim for x in inputs]), tuple([_varying(x.shape) for x in inputs])
        sources = tuple([Source(x.dtype, x.is_conj(), x.is_neg()) for x in inputs])
        reduced = frozenset([dim - rank for dim in call.dims])
        typing = Typing(tuple([x.dtype for x in inputs]), call.dtype, call.masked)
        self.compiled = operation.compile(sources, varying, reduced, typing)
        self.shape_of, self.allocations = operation.shape_of, list[_Allocation]()
        self.slices = operation.slices
        kept = [dim for dim in range(-rank, 0) if call.keepdim or dim not in reduced]
        for dtype, constant in self.compiled.results:
            sized = frozenset().union(*varying) - constant
            dims = [dim if dim in sized else None for dim in kept]
            along = frozenset([k for k, dim in enumerate(dims, -len(dims)) if dim is not None])
            models = [k for k, x in enumerate(inputs) if (x.ndim, varying[k]) == (len(dims), along)]
            models = [] if operation.contiguous else models
            self.allocations.append(_Allocation(dtype, dims, models, along))
        dtypes = [*typing.dtypes, *[y.dtype for y in self.allocations]]
        self.needs_views = any(x.is_neg() for x in inputs) or any(x.is_complex for x in dtypes)

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        shape, results = self.shape_of(call, inputs), []
        for dtype, dims, models, varying in self.allocations:
            sizes = [1 if dim is None else shape[dim] for dim in dims]
            model = _model(call, [inputs[k] for k in models], sizes, varying) if models else None
            if model is None or model.is_contiguous():
                results.append(inputs[0].new_empty(sizes, dtype=dtype))
            else:
                results.append(torch.empty_like(model, dtype=dtype))
        return tuple(results)

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        schedule = self.compiled.schedule
        if not self.needs_views:
            return prepare_steps(schedule, call, inputs, results, self.slices)
        kernel = prepare_steps(schedule, call, operands(inputs), operands(results), self.slices)
        return execute.on_operands(kernel, inputs, results)


@memoized
def interned(kind: Any, *fields: Any) -> Any:
    """One operation for these fields, since the cache knows an operation by its identity."""
    return kind(*fields)


def broadcast_shape(inputs: Tensors) -> torch.Size:
    return inputs[0].shape if len(inputs) == 1 else torch.broadcast_tensors(*inputs)[0].shape


def with_dims(call: Call, result: Tensor) -> Tensor:
    """A result as it is with `keepdim`."""
    for dim in () if call.keepdim else call.dims:
        result = result.unsqueeze(dim)
    return result


def _varying(shape: Sequence[int]) -> Dims:
    return frozenset([d for d, n in enumerate(shape, -len(shape)) if type(n) is not int or n != 1])


def _model(call: Call, models: Tensors, sizes: list[int], varying: Dims) -> Tensor | None:
    """The first that has a result's sizes, and is not itself broadcast."""
    for x in models:
        # With dims dropped, an input of the result's rank may lack other dims than it does.
        if call.dims and not call.keepdim and str(list(x.shape)) != str(sizes):
            continue
        strides = x.stride()
        if all(type(strides[dim]) is not int or strides[dim] for dim in varying):
            return x
    return None
