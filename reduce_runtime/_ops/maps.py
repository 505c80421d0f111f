"""`rr.map`: a user's function of each element.

A function is known by its *outline*: what it does to traced values, with elementary functions left
as calls. So equal lambdas share one kernel, a changed variable is noticed, and a stored graph holds
all that is needed to run the map again.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from reduce_runtime import _private, _torch
from reduce_runtime._compiler.formula import current, float_type, position
from reduce_runtime._compiler.specialize import (
    as_list,
    check_dtypes,
    parts_of,
    real_dtypes,
    setting,
    traced,
)
from reduce_runtime._ops.core.arguments import check_number, check_tensors
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formulas import Formula
from reduce_runtime._runtime.call import READERS, Call
from reduce_runtime.scalar import Complex, Scalar, TraceError
from reduce_runtime.scalar._derivative import FUNCTIONS, outlining
from reduce_runtime.scalar._ir import LOAD_TYPES, Op, Type
from reduce_runtime.scalar._trace import argument, flatten
from reduce_runtime.scalar._value import constant, convert, default_float, floating

_WORD = "@map"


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
    key = _key(function, tuple(params), wanted, rank, *[x.dtype for x in inputs])
    if is_dynamo_compiling():
        call = Call(_Named(key), (), True, None, numbers, backend)
        results = _torch.run(call, inputs, None if out is None else as_list(out))
    else:
        results = apply(_formula(key), inputs, (), True, None, numbers, out, backend)
    return results[0] if len(results) == 1 else results


class _Named:
    """All that a graph needs of a map. Dynamo could not trace the making of its formula."""

    name = "map"

    def __init__(self, key: str) -> None:
        self.key = key

    def key_for(self, *dtypes: Any) -> str:
        return self.key


def _values(parts: Sequence[Scalar], complexes: Sequence[bool]) -> list[Any]:
    rest = iter(parts)
    return [Complex(next(rest), next(rest)) if two else next(rest) for two in complexes]


@_private.constant_while_compiling
def _key(
    function: Callable[..., Any], names: tuple[str, ...], wanted: Any, rank: int, *dtypes: Any
) -> str:
    """The outline as text."""
    check_dtypes("map", dtypes)
    if not all(dtype is None or isinstance(dtype, torch.dtype) for dtype in as_list(wanted)):
        raise TypeError(f"map(): result_dtype must be a torch.dtype or several, got {wanted!r}")
    # Beside integers alone, a parameter is an integer too.
    whole = not any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    types = [LOAD_TYPES[dtype] for dtype in real_dtypes(dtypes)]
    types += [Type.I64 if whole else float_type(dtypes)] * len(names)
    arguments, called = [argument(k, type) for k, type in enumerate(types)], dict[str, int]()

    def stand_in(name: str, *operands: Any) -> Scalar:
        """Record `exp` and its like as CONST nodes with arguments, without expanding them."""
        if name == "index":  # one more argument, after the parameters
            arguments[len(types) :] = arguments[len(types) :] or [argument(len(types), Type.I64)]
            return arguments[-1]
        first, *rest = operands
        type = floating(name, first).type
        others = [x if isinstance(x, Scalar) else convert(x, type) for x in rest]
        if name == "hypot" and any(x.type is Type.F64 for x in others):
            type = Type.F64
        return Scalar(Op.CONST, type, (first, *others), called.setdefault(name, len(called)))

    params = dict(zip(names, arguments[len(types) - len(names) :], strict=True))
    with setting(outlining, stand_in), setting(default_float, float_type(dtypes)):
        returned = function(*_values(arguments, [d.is_complex for d in dtypes]), **params)
        results = [traced("map(): the function", y) for y in as_list(returned)]
    nodes, places = flatten(parts_of(results), arguments)
    outline = {
        "params": len(names),
        "whole": whole,
        "nodes": [
            (
                list(called)[n.value] if n.op is Op.CONST and n.args else n.op.value,
                n.type.value,
                n.value,
                *n.args,
            )
            for n in nodes
        ],
        "results": places,
        "complex": [isinstance(y, Complex) for y in results],
        "dtypes": wanted,
    }
    if arguments[len(types) :]:  # the index runs over these dims, and not those that vmap adds
        outline["rank"] = rank
    return f"{_WORD} {json.dumps(outline, separators=(',', ':'), default=str)}"


@functools.lru_cache(maxsize=1024)
def _formula(key: str) -> Formula:
    outline = json.loads(key.removeprefix(_WORD))
    names = tuple(f"parameter {k}" for k in range(outline["params"]))

    def function(*inputs: Any, **params: Scalar) -> list[Any]:
        arguments, values = [*parts_of(inputs), *params.values()], list[Scalar]()
        if "rank" in outline:
            dims = frozenset(range(-outline["rank"], 0)) - current.get().constant(*inputs)
            arguments.append(position(dims=dims) if dims else constant(0, Type.I64))
        for name, type, value, *places in outline["nodes"]:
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
        return _values([values[place] for place in outline["results"]], outline["complex"])

    def dtype_of(name: str | None) -> torch.dtype | None:
        return getattr(torch, name.removeprefix("torch.")) if name else None

    stored = outline["dtypes"]
    wanted = [dtype_of(name) for name in stored] if isinstance(stored, list) else dtype_of(stored)
    integers = names if outline["whole"] else ()
    return Formula(
        "map", function, key, names, integers, lambda *_: wanted, whole=True, listed=False
    )


READERS[_WORD] = lambda rest, taken_as, dtypes: _formula(f"{_WORD} {rest}")
