"""Operations that are traced formulas, and their derivatives, which are formulas too."""

from __future__ import annotations

import abc
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from reduce_runtime._cache import memoized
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
from reduce_runtime._ops.core import dispatch
from reduce_runtime._runtime import execute
from reduce_runtime._runtime.call import (
    READERS,
    Call,
    Operation,
    Outline,
    Plain,
    Saved,
    operation_of,
)
from reduce_runtime._runtime.launch import Kernel, Tensors
from reduce_runtime._runtime.memory import operands
from reduce_runtime._runtime.registry import choose
from reduce_runtime._runtime.steps import prepare_steps
from reduce_runtime.scalar import Complex, Scalar
from reduce_runtime.scalar._derivative import Rule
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


class Traced(Operation):
    """An operation that can say what it computes in the scalar algebra."""

    takes_params = checks_once = True
    #: A result is laid out row by row. Otherwise it follows an input of its shape.
    contiguous: bool = False
    #: The gradient reads a result that was rounded to 16 bits. Otherwise it computes it again.
    reuses_rounded: bool = False

    @abc.abstractmethod
    def evaluate(self, inputs: list[Value], params: list[Scalar], typing: Typing) -> list[Result]:
        """Trace it, on one value for each input."""

    def float_type(self, typing: Typing) -> Type:
        """The type of a Python float that has no traced number beside it."""
        return formula.float_type([typing.taken_as] if typing.taken_as else typing.dtypes)

    def param_types(self, typing: Typing) -> list[Type]:
        return [self.float_type(typing)] * len(self.params)

    def push_forward(
        self,
        inputs: list[Value],
        tangents: dict[int, Value],
        params: list[Scalar],
        typing: Typing,
        spanned: Dims,
    ) -> list[Result]:
        """The results' tangents. A gradient is linear in its seed, so this is its gradient."""
        trace = current.get()
        results = self.evaluate(inputs, params, typing)
        if trace.recover:  # the first results stand in for stored ones
            stored, results = [y.value for y in results], self.evaluate(inputs, params, typing)
            for value, other in trace.recovered(stored):
                trace.replace(value, other)
        results = [y for y in results if not formula.is_integral(y.dtype)]
        seeds = [
            _joined(
                [trace.leaf(formula.Operand(-1, y.constant), x.type) for x in parts_of([y.value])]
            )
            for y in results
        ]
        given = [inputs[number] for number in tangents]
        forward = [(y.value, seed, y.constant) for y, seed in zip(results, seeds, strict=True)]
        grads = formula.gradients(forward, given, spanned)
        triples = zip(grads, tangents.values(), map(trace.constant, given), strict=True)
        pushed = formula.gradients([t for t in triples if t[0] is not None], seeds, spanned)
        return [
            y._replace(value=y.value.like(0) if t is None else t)
            for y, t in zip(results, pushed, strict=True)
        ]

    def _compiled(self, call: Call, inputs: Tensors) -> _Compiled:
        rank = max([x.ndim for x in inputs])
        forms = tuple([(x.dtype, x.is_conj(), x.is_neg(), _varying(x.shape)) for x in inputs])
        dims = tuple([dim - rank for dim in call.dims])
        return _compile(self, forms, dims, call.dtype, call.masked)

    def schedule(self, call: Call, inputs: Tensors) -> Schedule:
        return self._compiled(call, inputs).schedule

    def outlines(self, call: Call, inputs: Tensors) -> list[Outline]:
        shape, device = broadcast_shape(inputs), inputs[0].device
        dims = [d for d in range(-len(shape), 0) if call.keepdim or d + len(shape) not in call.dims]
        return [
            Outline(tuple([1 if dim in constant else shape[dim] for dim in dims]), dtype, device)
            for dtype, constant in self._compiled(call, inputs).results
        ]

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        results = []
        for sizes, dtype, _ in self.outlines(call, inputs):
            model = None if self.contiguous else _model(call, inputs, sizes)
            if model is None or model.is_contiguous():
                results.append(inputs[0].new_empty(sizes, dtype=dtype))
            else:
                results.append(torch.empty_like(model, dtype=dtype))
        return tuple(results)

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        schedule = self.schedule(call, inputs)
        kernel = prepare_steps(schedule, call, operands(inputs), operands(results))
        return execute.on_operands(kernel, inputs, results)

    def plain(self, call: Call, inputs: Tensors) -> Plain | None:
        return Plain(_plain(self)) if self._compiled(call, inputs).ranged else None

    def in_place(self, call: Call, inputs: Tensors) -> bool:
        (_, (step, *others)), _, ranged = self._compiled(call, inputs)
        if ranged or others or step.dims or any(x.is_complex() for x in inputs):
            return False
        return choose(call.backend, inputs[0].device, step.program)[0].maps_in_place

    def saves(self, call: Call, inputs: Tensors, results: Tensors) -> Collection[int]:
        given = [k for k, y in enumerate(results) if not formula.is_integral(y.dtype)]
        needed = [k for k, x in enumerate(inputs) if x.requires_grad]
        kept = [with_dims(call, y.detach()) for y in results]
        tensors = [*inputs, *kept, *(kept[k] for k in given)]
        gradient = _derived(Gradient, call, inputs, given, needed)
        try:
            steps = gradient.schedule(Call(gradient, call.dims), tensors).steps
        except NotImplementedError:  # it has no derivative, which matters only if one is asked for
            return ()
        owners = [k for k, x in enumerate(tensors) for _ in real_dtypes([x.dtype])]
        read = {slot for step in steps for slot in (*step.reads, step.mask)}
        return {k for slot, k in enumerate(owners) if slot in read and k < len(inputs) + len(kept)}

    def gradients(
        self, saved: Saved, grads: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        call, (inputs, results) = saved.call, saved.tensors()
        given = {k: g for k, g in enumerate(grads) if g is not None}
        wanted = [k for k, is_needed in enumerate(needed) if is_needed]
        tensors = [*inputs, *[with_dims(call, y) for y in (*results, *given.values())]]
        gradient = _derived(Gradient, call, inputs, given, wanted)
        computed = dispatch.apply(
            gradient, tuple(tensors), call.dims, True, None, call.params, None, call.backend
        )
        gradients: list[Tensor | None] = [None] * len(inputs)
        for k, g in zip(wanted, computed, strict=True):
            gradients[k] = g if g.ndim == inputs[k].ndim else g.reshape(inputs[k].shape)
        return gradients

    def tangents(self, saved: Saved, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        call, (inputs, results) = saved.call, saved.tensors()
        given = {k: t for k, t in enumerate(tangents) if t is not None}
        tangent = _derived(Tangent, call, inputs, given, ())
        derived = Call(tangent, call.dims, True, None, call.params, call.backend)
        pushed = iter(dispatch.run(derived, [*inputs, *given.values()]))
        return [
            None if formula.is_integral(y.dtype) else next(pushed).reshape(y.shape) for y in results
        ]


def broadcast_shape(inputs: Tensors) -> torch.Size:
    return inputs[0].shape if len(inputs) == 1 else torch.broadcast_tensors(*inputs)[0].shape


def with_dims(call: Call, result: Tensor) -> Tensor:
    """A result as it is with `keepdim`."""
    for dim in () if call.keepdim else call.dims:
        result = result.unsqueeze(dim)
    return result


def _varying(shape: Sequence[int]) -> tuple[int, ...]:
    """A symbolic size is not compared, which would tie a trace to it."""
    return tuple([d - len(shape) for d, n in enumerate(shape) if type(n) is not int or n != 1])


def _model(call: Call, inputs: Tensors, sizes: tuple[int, ...]) -> Tensor | None:
    """The first input that has a result's sizes, and is not itself broadcast."""
    varying = _varying(sizes)
    for x in inputs:
        if x.ndim != len(sizes) or _varying(x.shape) != varying:
            continue
        # With dims dropped, an input of the result's rank may lack other dims than it does.
        if call.dims and not call.keepdim and str(tuple(x.shape)) != str(sizes):
            continue
        strides = x.stride()
        if all(type(strides[dim]) is not int or strides[dim] for dim in varying):
            return x
    return None


def _joined(parts: Sequence[Scalar]) -> Value:
    return Complex(*parts) if parts[1:] else parts[0]


class _Compiled(NamedTuple):
    schedule: Schedule
    #: Each result's dtype and constant dims.
    results: list[tuple[torch.dtype, Dims]]
    #: It has a plain form that is another.
    ranged: bool


@memoized
def _compile(
    operation: Traced,
    forms: tuple[tuple[torch.dtype, bool, bool, tuple[int, ...]], ...],
    dims: tuple[int, ...],
    taken_as: torch.dtype | None,
    masked: bool,
) -> _Compiled:
    """`forms` has each input's dtype, its two lazy flags, and the dims that it varies along."""
    sources, varying = [Source(*form[:3]) for form in forms], [form[3] for form in forms]
    typing = Typing(tuple(source.dtype for source in sources), taken_as, masked)
    check_dtypes(operation.name, [*typing.dtypes, *([taken_as] if taken_as else [])])
    trace = formula.Trace(frozenset(dims))
    slots = [
        Slot(dtype, EVERY_DIM.difference(own))
        for source, own in zip(sources, varying, strict=True)
        for dtype in real_dtypes([source.dtype])
    ]
    parts = [
        trace.leaf(formula.Operand(k, s.constant), LOAD_TYPES[s.dtype]) for k, s in enumerate(slots)
    ]
    params = [trace.leaf(formula.Param(k), t) for k, t in enumerate(operation.param_types(typing))]
    with setting(current, trace), tracing(operation.float_type(typing)):
        rest = iter(parts)
        results = operation.evaluate([load(source, rest) for source in sources], params, typing)
    check_dtypes(operation.name, [y.dtype for y in results])
    stored = [
        (part, Slot(PARTS.get(y.dtype, y.dtype), y.constant))
        for y in results
        for part in parts_of([y.value])
    ]
    schedule = Cutter(operation.name, trace, slots, stored).schedule()
    return _Compiled(schedule, [(y.dtype, y.constant) for y in results], trace.ranged)


@dataclass(frozen=True, eq=False)
class _Plain(Traced):
    """A formula without what only keeps it in range."""

    of: Traced

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.of.name

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        return call

    def float_type(self, typing: Typing) -> Type:
        return self.of.float_type(typing)

    def param_types(self, typing: Typing) -> list[Type]:
        return self.of.param_types(typing)

    def evaluate(self, inputs: list[Value], params: list[Scalar], typing: Typing) -> list[Result]:
        current.get().plain = True
        return self.of.evaluate(inputs, params, typing)


_plain = memoized(_Plain)


@dataclass(frozen=True, eq=False)
class _Derivative(Traced):
    """Its inputs start with those of `of`, for a call of this rank, `dtype=` and mask."""

    word: ClassVar[str]

    of: Traced
    inputs: int
    rank: int
    taken_as: torch.dtype | None
    masked: bool
    #: The numbers of the gradients or tangents that it gets, and of the inputs that need one.
    given: tuple[int, ...]
    needed: tuple[int, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.of.name

    @property
    def params(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.of.params

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        return call

    def key_for(self, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
        dtype = self.taken_as and str(self.taken_as).removeprefix("torch.")
        fields = [self.inputs, self.rank, dtype, self.masked, self.given, self.needed]
        own = self.of.key_for(self.taken_as, *dtypes[: self.inputs - self.masked])
        return f"{self.word} {json.dumps(fields, separators=(',', ':'))} {own}"

    @classmethod
    def read(cls, text: str, _: torch.dtype | None, dtypes: Sequence[torch.dtype]) -> Traced:
        fields, _, key = text.partition(" ")  # type: ignore[assignment]
        inputs, rank, dtype, masked, given, needed = json.loads(fields)
        taken_as = dtype and getattr(torch, dtype)
        of = operation_of(key, taken_as, dtypes[: inputs - masked])
        return _interned(cls, of, inputs, rank, taken_as, masked, tuple(given), tuple(needed))

    def plain(self, call: Call, inputs: Tensors) -> Plain | None:
        """Only the first input's first gradient has a plain form that gives up where it must."""
        first = 0 in self.needed and not isinstance(self.of, _Derivative)
        return super().plain(call, inputs) if first else None

    def _typing(self, typing: Typing) -> Typing:
        return Typing(typing.dtypes[: self.inputs], self.taken_as, self.masked)

    def float_type(self, typing: Typing) -> Type:
        return self.of.float_type(self._typing(typing))

    def param_types(self, typing: Typing) -> list[Type]:
        return self.of.param_types(self._typing(typing))

    def _spanned(self, inputs: list[Value]) -> Dims:
        return frozenset(range(-self.rank, 0)) - current.get().constant(*inputs[: self.inputs])

    def _with_batch(self, inputs: list[Value], constant: Dims) -> Dims:
        """A derivative has the dims that vmap has put in front of the call's own."""
        return constant.intersection(range(-self.rank, 0)) | current.get().constant(*inputs)


class Gradient(_Derivative):
    """Takes the inputs, the results, and the gradients of some results."""

    word = "@gradient"

    def evaluate(self, inputs: list[Value], params: list[Scalar], typing: Typing) -> list[Result]:
        trace, own, spanned = current.get(), inputs[: self.inputs], self._spanned(inputs)
        results = self.of.evaluate(own, params, self._typing(typing))
        grads, taken = inputs[self.inputs + len(results) :], {id(x) for x in parts_of(own)}
        # What the forward pass stored is read, and not computed again.
        reused = []
        for y, saved in zip(results, inputs[self.inputs :], strict=False):
            whole = y.dtype == y.value.dtype or self.of.reuses_rounded
            alike = trace.constant(y.value) & spanned == y.constant & spanned
            if whole and alike and y.value.dtype == saved.dtype:
                for value, stored in zip(parts_of([y.value]), parts_of([saved]), strict=True):
                    if id(value) not in taken and value.type is stored.type:
                        taken.add(id(value))
                        reused.append((value, stored))
        reused += trace.recovered(inputs[self.inputs :])
        for value, stored in reused:
            trace.replace(value, stored)
        seeds = [
            (results[k].value, g, results[k].constant)
            for k, g in zip(self.given, grads, strict=True)
        ]
        found = formula.gradients(seeds, [own[k] for k in self.needed], spanned)
        for value, stored in reused:  # a second derivative flows on through the forward call
            value.rule = Rule((stored,), lambda g, y: [g])
        return [
            Result(
                own[k].like(0) if g is None else g,
                typing.dtypes[k],
                self._with_batch(inputs, trace.constant(own[k])),
            )
            for k, g in zip(self.needed, found, strict=True)
        ]


class Tangent(_Derivative):
    """Takes the inputs, and the tangents of some. It gives those of the floating results."""

    word = "@tangent"

    def evaluate(self, inputs: list[Value], params: list[Scalar], typing: Typing) -> list[Result]:
        own, tangents = (
            inputs[: self.inputs],
            dict(zip(self.given, inputs[self.inputs :], strict=True)),
        )
        pushed = self.of.push_forward(
            own, tangents, params, self._typing(typing), self._spanned(inputs)
        )
        return [y._replace(constant=self._with_batch(inputs, y.constant)) for y in pushed]


@memoized
def _interned(kind: type[_Derivative], *fields: Any) -> _Derivative:
    return kind(*fields)


def _derived(
    kind: type[_Derivative],
    call: Call,
    inputs: Tensors,
    given: Collection[int],
    needed: Sequence[int],
) -> _Derivative:
    how = (len(inputs), max([x.ndim for x in inputs]), call.dtype, call.masked)
    return _interned(kind, call.operation, *how, tuple(given), tuple(needed))


READERS.update({kind.word: kind.read for kind in (Gradient, Tangent)})
