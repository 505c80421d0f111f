"""Tracing a Reduction into a Program, for the dtypes of one call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from reduce_runtime._cache import memoized
from reduce_runtime._compiler.program import Program, extremes, trace_functions
from reduce_runtime._reduction import DtypeRule, Ranged, Reduction, accumulator
from reduce_runtime.scalar import Complex, Scalar, TraceError
from reduce_runtime.scalar._derivative import outlining
from reduce_runtime.scalar._dtypes import PARTS, cast, stored
from reduce_runtime.scalar._ir import LOAD_TYPES, Function, Type
from reduce_runtime.scalar._trace import trace
from reduce_runtime.scalar._value import constant, convert, default_float

_DTYPES = "use bool, an integer, float16, bfloat16, float32, float64 or a complex dtype"
_COMPUTE_DTYPES = {type.dtype for type in Type} | {torch.complex64, torch.complex128}


class Source(NamedTuple):
    """How one input tensor's memory is read: its dtype, and torch's lazy flags."""

    dtype: torch.dtype
    conjugated: bool = False
    negated: bool = False
    #: Converted to this first, as by `dtype=`.
    taken_as: torch.dtype | None = None


class Specialized(NamedTuple):
    """A program and its results' dtypes. A complex input or result is two of its operands."""

    program: Program
    results: tuple[torch.dtype, ...]


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def tracing(floats: Type, stand_in: Callable[..., Scalar] | None = None) -> Iterator[None]:
    """Set all that a trace depends on, since it may start while another is under way.

    `floats` is the type of a lone Python float. `stand_in` replaces the elementary functions.
    """
    tokens = default_float.set(floats), outlining.set(stand_in)
    try:
        yield
    finally:
        default_float.reset(tokens[0])
        outlining.reset(tokens[1])


def real_dtypes(dtypes: Sequence[torch.dtype]) -> tuple[torch.dtype, ...]:
    return tuple(part for d in dtypes for part in ([PARTS[d]] * 2 if d in PARTS else [d]))


@memoized
def specialize(
    reduction: Reduction, sources: tuple[Source, ...], stand_in: Callable[..., Scalar] | None = None
) -> Specialized:
    tracer = Tracer(reduction, sources)
    if isinstance(reduction, Ranged) and not reduction.needed(tracer.dtype):
        return specialize(reduction.plain_form, sources)
    inputs = real_dtypes([source.dtype for source in sources])
    params = (Type.I64 if tracer.real is Type.BOOL else tracer.real,) * len(reduction.params)
    with tracing(tracer.float, stand_in):
        functions = trace_functions(inputs, params, tracer.lift, tracer.combine, tracer.finish)
    promise = reduction.order_free
    promised = promise(tracer.compute) if callable(promise) else promise
    order_free = bool(promised) and not functions[0].uses(len(inputs))
    outputs, identity = real_dtypes(tracer.results), tracer.identity()
    program = Program(reduction.name, inputs, outputs, params, *functions, identity, order_free)
    return Specialized(program, tuple(tracer.results))


@memoized
def widening(reduction: Ranged, sources: tuple[Source, ...]) -> Function:
    """`function(*plain_state, *params) -> state`."""
    tracer = Tracer(reduction.plain_form, sources)
    plain = specialize(reduction.plain_form, sources).program

    def widen(*arguments: Scalar) -> list[Scalar]:
        rest = iter(arguments)
        fields = as_list(tracer.rebuild(rest))
        return parts_of(reduction.widen(fields, **dict(zip(reduction.params, rest, strict=True))))

    with tracing(tracer.float):
        trace(plain.lift.params, tracer.lift)  # so that it knows which fields are complex
        return trace([*plain.state, *plain.params], widen)


def load(source: Source, parts: Iterator[Scalar]) -> Scalar | Complex:
    """An input's element, from the one or two real values that its memory holds."""
    x: Scalar | Complex = next(parts)
    if source.dtype in PARTS:
        assert isinstance(x, Scalar)
        x = Complex(x, -next(parts) if source.conjugated else next(parts))
    if source.negated:
        x = -x
        if isinstance(x, Scalar) and not x.type.is_float:
            x = cast(convert(x, Type.I64), torch.int64, source.dtype)
    return cast(x, source.dtype, source.taken_as or source.dtype)


def check_dtypes(name: str, dtypes: Sequence[torch.dtype]) -> None:
    for dtype in real_dtypes(dtypes):
        if dtype not in LOAD_TYPES:
            raise NotImplementedError(f"{name}(): {dtype} is unsupported; {_DTYPES}")


def program_for(reduction: Reduction, *dtypes: torch.dtype) -> Program:
    """A definition's program for inputs of these dtypes, as a backend's self-test needs."""
    return specialize(reduction, tuple(map(Source, dtypes))).program


def promote(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """torch's promotion, which refuses the wide unsigned integers; they promote as int64."""
    if a == b or torch.bool in (a, b):
        return b if a == torch.bool else a
    wide = (torch.uint16, torch.uint32, torch.uint64)
    return torch.promote_types(torch.int64 if a in wide else a, torch.int64 if b in wide else b)


def _resolve(rule: DtypeRule, dtype: torch.dtype) -> torch.dtype | None:
    return rule(dtype) if callable(rule) else rule


def as_list(state: Any) -> list[Any]:
    return list(state) if isinstance(state, (tuple, list)) else [state]


def parts_of(fields: Sequence[Scalar | Complex]) -> list[Scalar]:
    return [x for f in fields for x in ((f.real, f.imag) if isinstance(f, Complex) else (f,))]


def from_parts(parts: Iterable[Any], complexes: Iterable[bool], join: Any = Complex) -> list[Any]:
    """The inverse of `parts_of`, given which values are complex."""
    rest = iter(parts)
    return [join(next(rest), next(rest)) if two else next(rest) for two in complexes]


def traced(source: str, value: Any) -> Scalar | Complex:
    """What a user's function returned. A Python number becomes a constant."""
    if isinstance(value, (Scalar, Complex)):
        return value
    if isinstance(value, int):
        return constant(value, Type.BOOL if isinstance(value, bool) else Type.I64)
    if isinstance(value, (float, complex)):
        real, imag = (constant(part, default_float.get()) for part in (value.real, value.imag))
        return real if isinstance(value, float) else Complex(real, imag)
    raise TraceError(
        f"{source} must return a traced value, a Python number or a flat tuple of them, "
        f"got {value!r}"
    )


def _describe(field: Scalar | Complex) -> str:
    return f"complex {field.real.type.value}" if isinstance(field, Complex) else field.type.value


def _like(number: complex, model: Scalar | Complex) -> Scalar | Complex:
    if isinstance(model, Complex):
        return model.like(number)
    if number.imag:
        raise TraceError(f"a real field of the state cannot hold {number}; make it complex in lift")
    type = Type.I64 if model.type is Type.INDEX else model.type
    if isinstance(number, float) and math.isinf(number):
        number = extremes(type)[number > 0]
    return constant(number.real, type)


class Tracer:
    """Adapts a definition's functions to the flat signatures of a Program."""

    def __init__(self, reduction: Reduction, sources: tuple[Source, ...]) -> None:
        self.reduction, self.sources = reduction, sources
        taken = [source.taken_as or source.dtype for source in sources]
        check_dtypes(reduction.name, [*taken, *(source.dtype for source in sources)])
        self.dtype = functools.reduce(promote, taken)
        self.compute = _resolve(reduction.dtype, self.dtype) or accumulator(self.dtype)
        if self.compute not in _COMPUTE_DTYPES:
            raise TraceError(
                f"{reduction.name}: cannot compute in {self.compute}; choose bool, int32, int64, "
                "float32, float64, complex64 or complex128"
            )
        if self.dtype in PARTS and self.compute not in (*PARTS, torch.bool):
            raise TraceError(
                f"{reduction.name}: computing {self.dtype} inputs in {self.compute} would drop "
                "their imaginary parts; pass input.real, or choose a complex dtype"
            )
        self.real = LOAD_TYPES[PARTS.get(self.compute, self.compute)]
        self.float = self.real if self.real.is_float else Type.F32
        self.state: Any = None  # what lift returned, the model of every state
        self.model: list[Scalar | Complex] = []
        self.results: list[torch.dtype] = []

    def lift(self, *arguments: Scalar) -> list[Scalar]:
        rest = iter(arguments)
        inputs = [
            cast(load(source, rest), source.taken_as or source.dtype, self.compute)
            for source in self.sources
        ]
        self.state = self._call("lift", inputs, ["index"], rest)
        self.model = [self._traced("lift", field) for field in as_list(self.state)]
        if not self.model:
            raise TraceError(f"{self.reduction.name}: lift must return at least one field")
        return parts_of(self.model)

    def combine(self, *arguments: Scalar) -> list[Scalar]:
        rest = iter(arguments)
        sides = [self.rebuild(rest), self.rebuild(rest)]
        fields = self._matched("combine", self._call("combine", sides, ["na", "nb"], rest))
        for number, (field, model) in enumerate(zip(fields, self.model, strict=True)):
            if _describe(field) != _describe(model):
                raise TraceError(
                    f"{self.reduction.name}: field {number} of the state is {_describe(model)} "
                    f"from lift but {_describe(field)} from combine; a state keeps its types, so "
                    "convert it in lift or in combine, as in x.to(torch.float64), x.like(1) or "
                    "index.to(torch.int64)"
                )
        return parts_of(fields)

    def finished(self, *arguments: Scalar) -> list[Scalar | Complex]:
        """The results before they are rounded."""
        rest = iter(arguments)
        returned = self._call("finish", [self.rebuild(rest)], ["count"], rest)
        return [self._traced("finish", value) for value in as_list(returned)]

    def finish(self, *arguments: Scalar) -> list[Scalar]:
        values = self.finished(*arguments)
        rules = self.reduction.result_dtype
        rules = rules if isinstance(rules, tuple) else (rules,) * len(values)
        if not values or len(rules) != len(values):
            raise TraceError(
                f"{self.reduction.name}: finish returned {len(values)} results; it must return "
                "at least one, and as many as a tuple in result_dtype has entries"
            )
        outputs = []
        for value, rule in zip(values, rules, strict=True):
            dtype = _resolve(rule, self.dtype) or self._natural_dtype(value)
            if dtype not in LOAD_TYPES and dtype not in PARTS:
                raise TraceError(f"{self.reduction.name}: a result cannot be {dtype}; {_DTYPES}")
            if isinstance(value, Complex) != (dtype in PARTS):
                raise TraceError(
                    f"{self.reduction.name}: finish returned {_describe(value)} for a result "
                    f"of {dtype}; return its .real, its abs(), or rr.scalar.Complex(x, y)"
                )
            self.results.append(dtype)
            outputs += [stored(part, PARTS.get(dtype, dtype)) for part in parts_of([value])]
        return outputs

    def identity(self) -> tuple[int, ...]:
        identity = self.reduction.identity
        numbers = as_list(identity(self.dtype) if callable(identity) else identity)
        if not all(isinstance(number, (int, float, complex)) for number in numbers):
            raise TraceError(f"{self.reduction.name}: the identity must be Python numbers")
        return tuple(x.value for x in parts_of(self._matched("the identity", numbers)))

    def _call(self, role: str, values: list[Any], extras: list[str], rest: Iterator[Any]) -> Any:
        function: Callable[..., Any] = getattr(self.reduction, role)
        offered = dict(zip([*extras, *self.reduction.params], rest, strict=True))
        try:
            signature = inspect.signature(function)
            named = {name: offered[name] for name in signature.parameters if name in offered}
            signature.bind(*values, **named)
        except (TypeError, ValueError) as error:
            raise TraceError(
                f"{self.reduction.name}: {role} must be a Python function of {len(values)} "
                f"value(s), then by name any of {', '.join(offered)} ({error}); in place of "
                "Python's, math's and torch's functions use those of rr.scalar"
            ) from None
        return function(*values, **named)

    def _traced(self, role: str, value: Any) -> Scalar | Complex:
        return traced(f"{self.reduction.name}: {role}", value)

    def _matched(self, role: str, state: Any) -> list[Scalar | Complex]:
        fields = as_list(state)
        if len(fields) != len(self.model):
            raise TraceError(
                f"{self.reduction.name}: lift gives a state of {len(self.model)} field(s) but "
                f"{role} gives {len(fields)}; give each the same fields"
            )
        return [
            _like(f, model) if isinstance(f, (int, float, complex)) else self._traced(role, f)
            for f, model in zip(fields, self.model, strict=True)
        ]

    def rebuild(self, rest: Iterator[Scalar]) -> Any:
        fields = from_parts(rest, [isinstance(model, Complex) for model in self.model])
        if hasattr(self.state, "_make"):
            return self.state._make(fields)
        return tuple(fields) if isinstance(self.state, (tuple, list)) else fields[0]

    def _natural_dtype(self, value: Scalar | Complex) -> torch.dtype:
        precision = PARTS.get(self.dtype, self.dtype)
        if isinstance(value, Complex):
            return self.dtype if self.dtype in PARTS else value.real.dtype.to_complex()
        return precision if value.type.is_float and precision.is_floating_point else value.dtype
