"""`rr.map`: a user's function of each element.

A function is known by its *key*: its trace as text, with elementary functions left as calls. So
equal lambdas share one kernel, a changed variable is noticed, and a stored graph holds all that is
needed to run the map again.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from reduce_runtime import _private, _torch
from reduce_runtime._cache import memoized
from reduce_runtime._compiler.formula import Value, current, float_type, is_integral, position
from reduce_runtime._compiler.specialize import (
    as_list,
    check_dtypes,
    from_parts,
    parts_of,
    real_dtypes,
    traced,
    tracing,
)
from reduce_runtime._ops.core.arguments import check_number, check_tensors
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._runtime.call import READERS, Call
from reduce_runtime.scalar import Complex, Scalar, TraceError
from reduce_runtime.scalar._derivative import FUNCTIONS
from reduce_runtime.scalar._ir import LOAD_TYPES, Op, Type
from reduce_runtime.scalar._trace import argument, flatten
from reduce_runtime.scalar._value import constant, convert, floating

_WORD = "@map"
_to_json = json.JSONEncoder(separators=(",", ":"), default=str, check_circular=False).encode


@takes_arrays
def map(
    function: Callable[..., Any],
    *inputs: Tensor,
    result_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    backend: str | None = None,
    **params: float,
) -> Any:
    """Apply a function of `rr.scalar` values to each element of inputs that broadcast.

    Each further keyword is a number that the function receives by that name. The result is a
    tensor, or a tuple of them if the function returns several values.
    """
    if not callable(function) or not inputs:
        raise TypeError("map(): takes a function, and then at least one tensor")
    check_tensors("map", inputs, None, masked=False)
    numbers = tuple([check_number("map", name, value) for name, value in params.items()])
    wanted = tuple(result_dtype) if isinstance(result_dtype, (tuple, list)) else result_dtype
    rank = max([x.ndim for x in inputs])
    described: Any = tuple(params), wanted, rank, *[x.dtype for x in inputs]
    if is_dynamo_compiling():
        call = Call(_Named(_guarded_key(function, *described)), (), True, None, numbers, backend)
        results = _torch.run(call, inputs, None if out is None else as_list(out))
    else:
        formula = formula_of(_key(function, *described))
        results = apply(formula, inputs, (), True, None, numbers, out, backend)
    return results[0] if len(results) == 1 else results


class _Named:
    """All that a graph needs of a map. Dynamo could not trace the making of its formula."""

    name = "map"

    def __init__(self, key: str) -> None:
        self.key = key

    def key_for(self, *dtypes: Any) -> str:
        return self.key


class MapTrace:
    """A function of elements as it is being traced. It may gain inputs on the way."""

    def __init__(self, dtypes: Sequence[torch.dtype], params: int) -> None:
        self.floats = float_type(dtypes)
        #: Beside integers alone, a parameter is an integer too.
        self._integral = all(is_integral(dtype) for dtype in dtypes)
        self._arguments: list[Scalar] = []
        self._parts: list[Scalar] = []
        self._index: list[Scalar] = []
        self._called: dict[str, int] = {}
        self.inputs = self.add_inputs(dtypes)
        self.params = self._add([Type.I64 if self._integral else self.floats] * params)

    def _add(self, types: Sequence[Type]) -> list[Scalar]:
        added = [argument(k, type) for k, type in enumerate(types, len(self._arguments))]
        self._arguments += added
        return added

    def add_inputs(self, dtypes: Sequence[torch.dtype]) -> list[Value]:
        parts = self._add([LOAD_TYPES[dtype] for dtype in real_dtypes(dtypes)])
        self._parts += parts
        return from_parts(parts, [dtype.is_complex for dtype in dtypes])

    def stand_in(self, name: str, *operands: Any) -> Scalar:
        """Record `exp` and its like as CONST nodes with arguments, without expanding them."""
        if name == "index":
            self._index = self._index or self._add([Type.I64])
            return self._index[0]
        type = floating(name, operands[0]).type
        args = tuple([x if isinstance(x, Scalar) else convert(x, type) for x in operands])
        if name == "hypot" and any(x.type is Type.F64 for x in args):
            type = Type.F64
        return Scalar(Op.CONST, type, args, self._called.setdefault(name, len(self._called)))

    def key(self, results: Sequence[Value], dtypes: Any = None, rank: int = 0) -> str:
        """That of the map which gives these results. Stored graphs hold it, so it cannot change."""
        nodes, places = flatten(parts_of(results), self._arguments)
        # In a key, arguments are numbered in this order, whenever they were added.
        numbers = {x.value: k for k, x in enumerate([*self._parts, *self.params, *self._index])}
        called, listed = list(self._called), []
        for node in nodes:
            name = called[node.value] if node.op is Op.CONST and node.args else node.op.value
            value = numbers[node.value] if node.op is Op.ARG else node.value
            listed.append((name, node.type.value, value, *node.args))
        fields = {
            "params": len(self.params),
            "whole": self._integral,
            "nodes": listed,
            "results": places,
            "complex": [isinstance(y, Complex) for y in results],
            "dtypes": dtypes,
        }
        if self._index:  # it counts along this many last dims, and so not along those of vmap
            fields["rank"] = rank
        return f"{_WORD} {_to_json(fields)}"


@_private.constant_while_compiling
def _guarded_key(function: Callable[..., Any], *described: Any) -> str:
    """Dynamo cannot see which variables the function reads, so each call traces it again."""
    key = _key(function, *described)
    _private.recompile_unless(lambda now: _key(now, *described) == key, "function", function)
    return key


def _key(
    function: Callable[..., Any], names: tuple[str, ...], wanted: Any, rank: int, *dtypes: Any
) -> str:
    check_dtypes("map", dtypes)
    if not all(dtype is None or isinstance(dtype, torch.dtype) for dtype in as_list(wanted)):
        raise TypeError(f"map(): result_dtype must be a torch.dtype or several, got {wanted!r}")
    trace = MapTrace(dtypes, len(names))
    with tracing(trace.floats, trace.stand_in):
        returned = function(*trace.inputs, **dict(zip(names, trace.params, strict=True)))
        results = [traced("map(): the function", y) for y in as_list(returned)]
    return trace.key(results, wanted, rank)


@memoized
def formula_of(key: str) -> Formula:
    fields = json.loads(key.removeprefix(_WORD))
    names = tuple(f"parameter {k}" for k in range(fields["params"]))

    def function(*inputs: Any, **params: Scalar) -> list[Any]:
        arguments, values = [*parts_of(inputs), *params.values()], list[Scalar]()
        if "rank" in fields:
            dims = frozenset(range(-fields["rank"], 0)) - current.get().constant(*inputs)
            arguments.append(position(dims=dims) if dims else constant(0, Type.I64))
        for name, type, value, *places in fields["nodes"]:
            args = tuple(values[place] for place in places)
            if name == Op.ARG.value:
                values.append(arguments[value])
            else:
                called = FUNCTIONS.get(name)
                values.append(
                    called(*args) if called else Scalar(Op(name), Type(type), args, value)
                )
            if values[-1].type is not Type(type):
                raise TraceError(
                    f"map(): it was traced for {type}, not {values[-1].dtype}; trace it again"
                )
        return from_parts([values[place] for place in fields["results"]], fields["complex"])

    def dtype_of(name: str | None) -> torch.dtype | None:
        return getattr(torch, name.removeprefix("torch.")) if name else None

    stored = fields["dtypes"]
    wanted = [dtype_of(name) for name in stored] if isinstance(stored, list) else dtype_of(stored)
    integers = names if fields["whole"] else ()
    return Formula(
        "map", function, key, names, integers, lambda *_: wanted, whole=True, listed=False
    )


READERS[_WORD] = lambda rest, taken_as, dtypes: formula_of(f"{_WORD} {rest}")
