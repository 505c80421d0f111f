"""A reduction as an operation: a schedule of one step, with a rule for its derivative."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch.compiler import is_compiling

from reduce_runtime._compiler import formula
from reduce_runtime._compiler.formula import Dims, Value, current, selected, total
from reduce_runtime._compiler.schedule import Schedule, Step
from reduce_runtime._compiler.specialize import Source, Specialized, Tracer, specialize
from reduce_runtime._ops.core.derivatives import Differentiable
from reduce_runtime._ops.core.ranges import is_plain
from reduce_runtime._ops.core.reduction_interface import Interface, check_call
from reduce_runtime._ops.core.scheduled_op import Compiled, Result, Typing, broadcast_shape
from reduce_runtime._reduction import Ranged, Reduction
from reduce_runtime._runtime.call import OPERATIONS, Call, Plain
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._warn import warn
from reduce_runtime.scalar import Complex, Scalar
from reduce_runtime.scalar._dtypes import cast
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._value import convert, default_float


class Row:
    """One row of a call, as a derivative sees it: in the compute type, without what is masked."""

    def __init__(
        self, inputs: Sequence[Value], results: Sequence[Value], params: Sequence[Scalar], mask: Any
    ) -> None:
        self.inputs = [selected(mask, x) for x in inputs]
        self.x, self.results, self.params, self.mask = self.inputs[0], results, params, mask

    def count(self, chosen: Scalar | None = None) -> Scalar:
        """How many elements it has, or how many of them are chosen, as a float."""
        if self.mask is not None:
            chosen = self.mask if chosen is None else chosen & self.mask
        return convert(formula.count(chosen), default_float.get())

    def position(self) -> Scalar:
        return formula.position()

    def reduce(self, record: Reduce, value: Value) -> Value:
        return record.over(value, where=self.mask)[0]

    is_plain = staticmethod(is_plain)


#: `rule(row, g)` takes a result's gradient to that of one element of an input.
Rule = Callable[[Row, Value], Value]


def conjugate(x: Value) -> Value:
    return x.conj() if isinstance(x, Complex) else x


def _add(terms: Sequence[Value]) -> Value:
    return sum(terms[1:], terms[0])


@dataclass(frozen=True, eq=False)
class Reduce(Differentiable):
    """A reduction's *record*: its definition, its derivative, and how it is called."""

    reduction: Reduction
    interface: Interface
    #: A custom one has none, since its key depends on the dtypes.
    key: str = ""
    #: For each floating result, a rule for each input, with torch's conventions.
    derivative: Sequence[Sequence[Rule]] = ()
    #: Other definitions: "dtype" when `dtype=` is given, "uint64", and "out=" with its dtype.
    variants: Mapping[str, Reduction] = field(default_factory=dict)
    #: The definition to use where a mask or a group may leave no element, if it is another.
    masked: Reduction | None = None

    contiguous = True

    @cached_property
    def checks_once(self) -> bool:  # type: ignore[override]
        return not (self.params and (self.interface.choose or self.interface.needs_elements))

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.reduction.name

    @property
    def params(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.reduction.params

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        shape = broadcast_shape(inputs[:-1] if call.masked else inputs)
        call = check_call(self, call, shape, inputs[0].dtype, out[0].dtype if out else None)
        to_real = call.dtype is not None and not call.dtype.is_complex and call.dtype != torch.bool
        if to_real and any(x.is_complex() for x in inputs) and not is_compiling():
            warn(
                f"{self.name}(): converting a complex input to {call.dtype} discards the "
                "imaginary part"
            )
        return call

    def specialized(self, call: Call, inputs: Tensors) -> Specialized:
        values = inputs[:-1] if call.masked else inputs
        sources = [Source(x.dtype, x.is_conj(), x.is_neg(), call.dtype) for x in values]
        return specialize((call.masked and self.masked) or self.reduction, tuple(sources))

    def compile(
        self, sources: tuple[Source, ...], varying: tuple[Dims, ...], dims: Dims, typing: Typing
    ) -> Compiled:
        """Its program is the one step as it stands, so there is no formula to trace and cut."""
        masked = typing.masked
        values = [x._replace(taken_as=typing.taken_as) for x in sources[: len(sources) - masked]]
        program, dtypes = specialize((masked and self.masked) or self.reduction, tuple(values))
        inputs, outputs = len(program.inputs), len(program.outputs)
        reads, writes = range(inputs), range(inputs + masked, inputs + masked + outputs)
        params, mask = map(formula.Param, range(len(program.params))), inputs if masked else None
        step = Step(program, dims, frozenset(), tuple(reads), tuple(writes), mask, tuple(params))
        return Compiled(Schedule((), (step,)), [(dtype, dims) for dtype in dtypes])

    def plain(self, call: Call, inputs: Tensors) -> Plain | None:
        ranged = self.reduction
        if not (isinstance(ranged, Ranged) and ranged.needed(call.dtype or inputs[0].dtype)):
            return None
        return Plain(self.plain_form, ranged.least_trusted)

    @cached_property
    def plain_form(self) -> Reduce:
        """The record of its plain definition."""
        ranged = self.reduction
        return replace(self, reduction=ranged.plain_form) if isinstance(ranged, Ranged) else self

    def in_place(self, call: Call, inputs: Tensors) -> bool:
        return False

    def over(self, *values: Value, params: Sequence[Scalar] = (), where: Any = None) -> list[Value]:
        """Within a formula: its results for each row, unrounded and with their derivative."""

        def pullback(grads: list[Value | None], results: list[Value]) -> list[Value]:
            return self.element_gradients(Row(values, results, params, where), grads)

        record = self.plain_form if self.plain_form is not self and is_plain() else self
        return formula.over(
            record.reduction, *values, params=params, where=where, pullback=pullback
        )

    def _tracer(self, typing: Typing) -> Tracer:
        dtypes = typing.dtypes[: len(typing.dtypes) - typing.masked]
        return Tracer(self.reduction, tuple(Source(d, taken_as=typing.taken_as) for d in dtypes))

    def number_types(self, typing: Typing) -> tuple[Type, Sequence[Type]]:
        tracer = self._tracer(typing)
        return tracer.float, specialize(self.reduction, tracer.sources).program.params

    def evaluate(self, inputs: list[Value], params: list[Scalar], typing: Typing) -> list[Result]:
        tracer, mask = self._tracer(typing), inputs[-1] if typing.masked else None
        dtypes = specialize(self.reduction, tracer.sources).results
        results = self.traced_results(tracer, inputs[: len(tracer.sources)], params, mask)
        constant = current.get().constant(*inputs) | current.get().dims
        return [Result(y, dtype, constant) for y, dtype in zip(results, dtypes, strict=True)]

    def traced_results(
        self, tracer: Tracer, values: list[Value], params: list[Scalar], mask: Scalar | None
    ) -> list[Value]:
        """Its results, as a formula that can be differentiated."""
        return self.over(*_computed(tracer, values), params=params, where=mask)

    def element_gradients(self, row: Row, grads: Sequence[Value | None]) -> list[Value]:
        """The gradient of one element of each input, from those of the row's results."""
        pairs = [pair for pair in zip(self.derivative, grads, strict=False) if pair[1] is not None]
        inputs = range(len(row.inputs))
        return [selected(row.mask, _add([rules[k](row, g) for rules, g in pairs])) for k in inputs]

    def element_tangents(self, row: Row, tangents: Mapping[int, Value]) -> Iterator[Value]:
        """What one element adds to the tangent of each result, from its inputs' tangents."""
        for rules in self.derivative:
            terms = [
                rules[k](row, t)  # vecdot conjugates its first input, so that rule does too
                if self.interface.inputs == 2 and k == 0
                else conjugate(rules[k](row, conjugate(t)))
                for k, t in tangents.items()
            ]
            yield selected(row.mask, _add(terms))

    def push_forward(
        self,
        inputs: list[Value],
        tangents: dict[int, Value],
        params: list[Scalar],
        typing: Typing,
        spanned: Dims,
    ) -> list[Result]:
        """A built-in's rule, applied to a tangent and summed, is its forward derivative."""
        if not self.derivative:
            return super().push_forward(inputs, tangents, params, typing, spanned)
        tracer, results = self._tracer(typing), self.evaluate(inputs, params, typing)
        mask = inputs[-1] if typing.masked else None
        row = Row(_computed(tracer, inputs), [y.value for y in results], params, mask)
        moves = {
            k: selected(mask, _computed(tracer, [t] * len(inputs))[k]) for k, t in tangents.items()
        }
        pushed = []
        for term, y in zip(self.element_tangents(row, moves), results, strict=False):
            value = total(term)
            drops = isinstance(value, Complex) and not y.dtype.is_complex
            pushed.append(y._replace(value=value.real if drops else value))
        return pushed


def _computed(tracer: Tracer, values: Sequence[Value]) -> list[Value]:
    """The inputs as lift receives them."""
    return [
        cast(cast(x, s.dtype, s.taken_as or s.dtype), s.taken_as or s.dtype, tracer.compute)
        for x, s in zip(values, tracer.sources, strict=False)
    ]


#: The built-in records, by the names of their public functions.
REDUCTIONS: dict[str, Reduce] = {}


def built_in(
    reduction: Reduction, key: str = "", kind: type[Reduce] = Reduce, **fields: Any
) -> Reduce:
    """Make and list a record, from its fields and its interface's.

    Without a key of its own, it is that of a public function.
    """
    of_record = {name: fields.pop(name) for name in fields.keys() & Reduce.__annotations__}
    interface = Interface(**{"aten": () if key else (reduction.name,), **fields})
    record = kind(reduction, interface, key or reduction.name, **of_record)
    OPERATIONS[record.key] = record
    if not key:
        REDUCTIONS[record.key] = record
    for name, variant in record.variants.items():
        key = f"{record.key}:{name}"
        OPERATIONS[key] = replace(record, reduction=variant, key=key, variants={}, masked=None)
    return record
