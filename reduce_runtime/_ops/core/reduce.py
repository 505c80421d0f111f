"""The record of a reduction: its definition, torch's rules for its arguments, its derivative."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from reduce_runtime import _private
from reduce_runtime._cache import memoized
from reduce_runtime._compiler import formula
from reduce_runtime._compiler.formula import Dims, Value, current, is_integral, selected, total
from reduce_runtime._compiler.program import Program
from reduce_runtime._compiler.schedule import Schedule, Step
from reduce_runtime._compiler.specialize import Source, Specialized, Tracer, parts_of, specialize
from reduce_runtime._ops.core.arguments import check_dims, check_dtype, check_keepdim, check_number
from reduce_runtime._ops.core.ranges import is_plain
from reduce_runtime._ops.core.traced import Result, Traced, Typing, broadcast_shape
from reduce_runtime._reduction import Ranged, Reduction
from reduce_runtime._runtime.call import OPERATIONS, READERS, Call, Outline, Plain
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._warn import warn
from reduce_runtime.scalar import Complex, Scalar
from reduce_runtime.scalar._dtypes import cast
from reduce_runtime.scalar._ir import Op, Type
from reduce_runtime.scalar._value import convert, default_float

# Before 2.7, dynamo builds torch's own named results with the wrong first field.
_OLD_DYNAMO = torch.__version__ < "2.7"
_Found, _Bounds = namedtuple("_Found", "values indices"), namedtuple("_Bounds", "min max")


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


def wider(dtype: torch.dtype, other: torch.dtype) -> bool:
    return dtype.is_complex == other.is_complex and dtype.itemsize > other.itemsize


@dataclass(frozen=True, eq=False)
class Reduce(Traced):
    """All that is known of one reduction. A custom one has only its definition."""

    reduction: Reduction
    key: str = ""
    #: For each floating result, a rule for each input, with torch's conventions.
    derivative: Sequence[Sequence[Rule]] = ()
    #: The operators of aten that take the public function's arguments and mean the same.
    aten: tuple[str, ...] = ()

    #: How many inputs the public function has.
    inputs: int = 1
    #: The public function has `dtype=`.
    takes_dtype: bool = False
    #: Its parameters' values, where the caller may leave them out.
    defaults: Mapping[str, float] = field(default_factory=dict)
    #: The class of its results in `torch.return_types`, if they have names.
    named: str | None = None
    #: The record to use in its place: `choose(dims, params)`, for the dims as they were given.
    choose: Callable[[Any, Sequence[float]], Reduce | None] | None = None
    #: It computes only on floating and complex dtypes.
    inexact: bool = False
    #: `dtype=` does not excuse an integer input.
    inexact_input: bool = False
    #: `dtype=` may only add precision.
    only_widens: bool = False
    complex: bool = True
    #: Integer inputs are taken as float32.
    promotes: bool = False
    #: torch refuses to reduce no elements, since it has no identity: a function of the params.
    needs_elements: Callable[..., bool] | None = None
    #: What it raises then: over all dims, and over named ones.
    empty_errors: tuple[type[Exception], type[Exception]] = (RuntimeError, IndexError)
    empty_dims_mean_all: bool = True
    #: Other definitions: "dtype" when `dtype=` is given, "uint64", and "out=" with its dtype.
    variants: Mapping[str, Reduction] = field(default_factory=dict)
    #: The definition to use where a mask or a group may leave no element, if it is another.
    masked: Reduction | None = None
    #: From the dtypes of the input and of `out` to the `dtype=` that they imply, if any.
    out_dtype: Callable[[torch.dtype, torch.dtype], torch.dtype | None] | None = None

    contiguous = True

    @functools.cached_property
    def checks_once(self) -> bool:  # type: ignore[override]
        return not (self.params and (self.choose or self.needs_elements))

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.reduction.name

    @property
    def params(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.reduction.params

    def take_params(self, keywords: dict[str, Any]) -> tuple[float, ...]:
        """Its parameters' values, which are removed from the keywords."""
        values = []
        if "correction" in self.defaults and "ddof" in keywords and "correction" not in keywords:
            keywords["correction"] = keywords.pop("ddof")
        for param in self.params:
            value = keywords.pop(param, None)
            if value is None and param not in self.defaults:
                raise TypeError(
                    f"{self.name}(): its parameter {param!r} is missing; pass {param}=<number>"
                )
            values.append(
                check_number(self.name, param, self.defaults[param] if value is None else value)
            )
        return tuple(values)

    def wrap(self, results: tuple[Tensor, ...]) -> Any:
        """The results as the public function returns them."""
        if len(results) == 1:
            return results[0]
        if self.named is None:
            return results
        if _OLD_DYNAMO and is_dynamo_compiling():
            return (_Bounds if self.named == "aminmax" else _Found)(*results)
        return getattr(torch.return_types, self.named)(results)

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        shape = broadcast_shape(inputs[:-1] if call.masked else inputs)
        call = self.bind(call, shape, inputs[0].dtype, out[0].dtype if out else None)
        to_real = call.dtype is not None and not call.dtype.is_complex and call.dtype != torch.bool
        if to_real and any(x.is_complex() for x in inputs) and not is_compiling():
            warn(
                f"{self.name}(): converting a complex input to {call.dtype} discards the "
                "imaginary part"
            )
        return call

    def bind(
        self, given: Call, shape: Sequence[int], input: torch.dtype, out: torch.dtype | None = None
    ) -> Call:
        """`check`, for inputs of this shape and dtype, and an `out` of that dtype."""
        name, dims, dtype = self.name, given.dims, given.dtype
        check_keepdim(name, given.keepdim)
        params = tuple([check_number(name, "a parameter", value) for value in given.params])
        record = (self.choose and self.choose(dims, params)) or self
        if dtype is None and out is not None and record.out_dtype is not None:
            dtype = record.out_dtype(input, out)
        dtype = record._check_dtype(input, check_dtype(name, dtype))
        reduced = check_dims(name, dims, len(shape), record.empty_dims_mean_all)
        if record.needs_elements and record.needs_elements(*params) and not given.masked:
            named = dims is not None and not (isinstance(dims, (tuple, list)) and not dims)
            for dim in reduced:
                if is_compiling():  # a size that depends on data is checked later
                    _private.check(shape[dim] != 0)
                elif shape[dim] == 0:
                    error = record.empty_errors[1 if named else 0]
                    raise error(f"{name}(): dim {dim} has size 0; it needs at least one element")
        if record.variants:
            applying = [
                "dtype" if dtype is not None else "",
                "uint64" if (dtype or input) == torch.uint64 else "",
                f"out={out}",
            ]
            for variant in applying:
                if variant in record.variants:
                    record = OPERATIONS[f"{record.key}:{variant}"]  # type: ignore[assignment]
                    break
        params = params if record.params else ()
        return Call(record, reduced, given.keepdim, dtype, params, given.backend, given.masked)

    def _check_dtype(self, input: torch.dtype, dtype: torch.dtype | None) -> torch.dtype | None:
        name, taken = self.name, dtype or input
        if self.promotes and is_integral(taken):
            if dtype is None:
                return torch.float32
        elif self.inexact_input and is_integral(input):
            raise RuntimeError(
                f"{name}(): input must be floating or complex, got {input}; use .float()"
            )
        if self.inexact and is_integral(taken):
            raise RuntimeError(
                f"{name}(): needs a floating or complex dtype, got {taken}; pass one as dtype="
            )
        if taken.is_complex and not self.complex:
            raise NotImplementedError(f"{name}(): {taken} has no order; pass a real tensor")
        if self.only_widens and taken != input and not wider(taken, input):
            raise RuntimeError(
                f"{name}(): dtype {taken} must be the input's {input}, or a wider "
                f"{'complex' if input.is_complex else 'floating'} one"
            )
        return dtype

    def specialized(self, call: Call, inputs: Tensors) -> Specialized:
        values = inputs[:-1] if call.masked else inputs
        sources = [Source(x.dtype, x.is_conj(), x.is_neg(), call.dtype) for x in values]
        return specialize((call.masked and self.masked) or self.reduction, tuple(sources))

    def schedule(self, call: Call, inputs: Tensors) -> Schedule:
        rank, program = max([x.ndim for x in inputs]), self.specialized(call, inputs).program
        return _one_step(program, call.dims, rank, call.masked)

    def outlines(self, call: Call, inputs: Tensors) -> list[Outline]:
        shape, device = call.result_shape(broadcast_shape(inputs)), inputs[0].device
        return [Outline(shape, dtype, device) for dtype in self.specialized(call, inputs).results]

    def plain(self, call: Call, inputs: Tensors) -> Plain | None:
        ranged = self.reduction
        if not (isinstance(ranged, Ranged) and ranged.needed(call.dtype or inputs[0].dtype)):
            return None
        return Plain(self.alone, ranged.least_trusted)

    @functools.cached_property
    def alone(self) -> Reduce:
        """The record of its plain definition."""
        ranged = self.reduction
        return replace(self, reduction=ranged.alone) if isinstance(ranged, Ranged) else self

    def in_place(self, call: Call, inputs: Tensors) -> bool:
        return False

    def key_for(self, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
        """A custom reduction's key holds a digest of its code, as graphs outlive a process."""
        if self.key:
            return self.key
        if is_dynamo_compiling():
            return _key_by_id(id(self.reduction), taken_as, *dtypes)
        sources = tuple(Source(dtype, taken_as=taken_as) for dtype in dtypes)
        key = custom_key(self.name, specialize(self.reduction, sources))
        OPERATIONS.setdefault(key, self)
        return key

    def over(self, *values: Value, params: Sequence[Scalar] = (), where: Any = None) -> list[Value]:
        """Within a formula: its results for each row, unrounded and with their derivative."""

        def pullback(grads: list[Value | None], results: list[Value]) -> list[Value]:
            return self.element_gradients(Row(values, results, params, where), grads)

        record = self.alone if self.alone is not self and is_plain() else self
        return formula.over(
            record.reduction, *values, params=params, where=where, pullback=pullback
        )

    def _tracer(self, typing: Typing) -> Tracer:
        dtypes = typing.dtypes[: len(typing.dtypes) - typing.masked]
        return Tracer(self.reduction, tuple(Source(d, taken_as=typing.taken_as) for d in dtypes))

    def float_type(self, typing: Typing) -> Type:
        return self._tracer(typing).float

    def param_types(self, typing: Typing) -> list[Type]:
        return list(specialize(self.reduction, self._tracer(typing).sources).program.params)

    def evaluate(self, inputs: list[Value], params: list[Scalar], typing: Typing) -> list[Result]:
        tracer = self._tracer(typing)
        typed = specialize(self.reduction, tracer.sources)
        mask = inputs[-1] if typing.masked else None
        values = inputs[: len(tracer.sources)]
        if self.derivative:
            results = self.over(*_computed(tracer, values), params=params, where=mask)
        elif set(typed.program.simple or [None]) == {Op.ADD}:
            # So that a NaN which the mask leaves out cannot spoil a gradient.
            parts = [selected(mask, part) for part in parts_of(values)]
            state = tracer.lift(*parts, formula.position(), *params)
            sums = [total(field, mask) for field in state]
            results = tracer.finished(*sums, formula.count(mask), *params)
        else:
            raise NotImplementedError(
                f"{self.name}(): a custom reduction has no derivative unless its combine adds each "
                "field; detach its inputs, or call it in a torch.autograd.Function that has one"
            )
        constant = current.get().constant(*inputs) | current.get().dims
        return [Result(y, dtype, constant) for y, dtype in zip(results, typed.results, strict=True)]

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
                if self.inputs == 2 and k == 0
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


@memoized
def _one_step(program: Program, dims: tuple[int, ...], rank: int, masked: bool) -> Schedule:
    inputs = len(program.inputs)
    step = Step(
        program,
        dims=frozenset(dim - rank for dim in dims),
        constant=frozenset(),
        reads=tuple(range(inputs)),
        writes=tuple(range(inputs + masked, inputs + masked + len(program.outputs))),
        mask=inputs if masked else None,
        params=tuple(map(formula.Param, range(len(program.params)))),
    )
    return Schedule((), (step,))


def _computed(tracer: Tracer, values: Sequence[Value]) -> list[Value]:
    """The inputs as lift receives them."""
    return [
        cast(cast(x, s.dtype, s.taken_as or s.dtype), s.taken_as or s.dtype, tracer.compute)
        for x, s in zip(values, tracer.sources, strict=False)
    ]


#: The built-in records, by the names of their public functions.
REDUCTIONS: dict[str, Reduce] = {}


def built_in(
    reduction: Reduction, key: str = "", kind: type[Reduce] = Reduce, **rules: Any
) -> Reduce:
    """Make and list a record. Without a key of its own, it is that of a public function."""
    if not key:
        rules.setdefault("aten", (reduction.name,))
    record = OPERATIONS[key or reduction.name] = kind(reduction, key or reduction.name, **rules)
    if not key:
        REDUCTIONS[record.key] = record
    for name, variant in record.variants.items():
        own = f"{record.key}:{name}"
        OPERATIONS[own] = replace(record, reduction=variant, key=own, variants={}, masked=None)
    return record


_custom = functools.lru_cache(maxsize=256)(Reduce)


def record_of(reduction: Any) -> Reduce:
    """The record of a built-in's name, or of a `Reduction`."""
    if isinstance(reduction, Reduction):
        return Reduce(reduction) if is_compiling() else _custom(reduction)
    if not isinstance(reduction, str):
        raise TypeError(f"reduction must be a name such as 'sum' or a Reduction, got {reduction!r}")
    if reduction not in REDUCTIONS:
        raise ValueError(
            f"unknown reduction {reduction!r}; choose from {', '.join(sorted(REDUCTIONS))}"
        )
    return REDUCTIONS[reduction]


def custom_key(name: str, typed: Specialized) -> str:
    code = (typed.program.digest, typed.program.identity, typed.results)
    return f"{name}#{hashlib.sha256(repr(code).encode()).hexdigest()[:32]}"


def _definitions() -> Iterator[Reduction]:
    return (value for value in gc.get_objects() if issubclass(type(value), Reduction))


@_private.constant_while_compiling
def _key_by_id(number: int, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
    """Run once, while dynamo traces. Its older versions guard an id but cannot pass an object."""
    for reduction in _definitions():
        if id(reduction) == number:
            return _custom(reduction).key_for(taken_as, *dtypes)
    raise RuntimeError("reduce(): create the rr.Reduction outside the compiled function")


def namesakes(key: str) -> list[Reduction]:
    """The definitions in this process that have the name in a custom reduction's key."""
    return [reduction for reduction in _definitions() if reduction.name == key.rpartition("#")[0]]


def _read_custom(key: str, taken_as: torch.dtype | None, dtypes: Sequence[torch.dtype]) -> Any:
    """For a graph from another process."""
    for candidate in namesakes(key):
        with contextlib.suppress(TypeError, RuntimeError):  # it may take other inputs
            _custom(candidate).key_for(taken_as, *dtypes)
    if key not in OPERATIONS:
        raise RuntimeError(
            f"this program uses the reduction {key!r}, which is not defined here; create the "
            "rr.Reduction that it was exported with, unchanged, before running it"
        )
    return OPERATIONS[key]


READERS[""] = _read_custom
