"""Largest and smallest elements, and where they are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, overload

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._compiler.formula import Value, is_integral
from reduce_runtime._compiler.specialize import as_list
from reduce_runtime._ops.core.arguments import Dims, check_tensor, resolve_aliases
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.reduction_interface import (
    Returned,
    function_of,
    ordered,
    published,
    wider,
)
from reduce_runtime._ops.core.reduction_op import Reduce, Row, built_in
from reduce_runtime._reduction import Reduction, same
from reduce_runtime.scalar import Scalar, isnan, maximum, minimum, where
from reduce_runtime.scalar._ir import LOAD_TYPES


def _as_loaded(dtype: torch.dtype) -> torch.dtype:
    """The narrowest compute type that holds every value, for reductions that only compare."""
    return LOAD_TYPES[dtype].dtype


AMAX = Reduction(
    name="amax",
    identity=-math.inf,
    combine=maximum,
    dtype=_as_loaded,
    result_dtype=same,
    order_free=True,
)
AMIN = replace(AMAX, name="amin", identity=math.inf, combine=minimum)
#: max(t) and min(t): amax and amin, but for how torch differentiates them at a NaN.
MAX_ALL, MIN_ALL = replace(AMAX, name="max"), replace(AMIN, name="min")
AMINMAX = replace(
    AMAX,
    name="aminmax",
    identity=(math.inf, -math.inf),
    lift=lambda x: (x, x),
    combine=lambda a, b: (minimum(a[0], b[0]), maximum(a[1], b[1])),
)


def _search(name: str, identity: float, holds: Callable[[Scalar, Scalar], Scalar]) -> Reduction:
    def combine(a: Any, b: Any) -> Any:
        keep = holds(a[0], b[0])
        if a[0].type.is_float:
            keep = keep | isnan(a[0])
        return where(keep, a[0], b[0]), where(keep, a[1], b[1])

    return Reduction(
        name=name,
        identity=(identity, 0),
        lift=lambda x, index: (x, index),
        combine=combine,
        dtype=_as_loaded,
        result_dtype=(same, torch.int64),
    )


MAX = _search("max", -math.inf, lambda a, b: a >= b)
MIN = _search("min", math.inf, lambda a, b: a <= b)
ARGMAX = replace(MAX, name="argmax", finish=lambda state: state[1], result_dtype=torch.int64)
ARGMIN = replace(MIN, name="argmin", finish=lambda state: state[1], result_dtype=torch.int64)


def unsigned(extreme: Reduction) -> Reduction:
    """For uint64, which loads as int64: with the top bit flipped, signed order is its order."""
    top = -(2**63)

    def finish(state: Any) -> Any:
        if isinstance(state, Scalar):
            return state ^ top
        second = state[1] ^ top if extreme is AMINMAX else state[1]
        return extreme.finish((state[0] ^ top, second))

    if extreme.lift in (MAX.lift, MIN.lift):
        return replace(extreme, lift=lambda x, index: (x ^ top, index), finish=finish)
    return replace(extreme, lift=lambda x: extreme.lift(x ^ top), finish=finish)


def _within_dtype(extreme: Reduction) -> Reduction:
    """With nothing selected, a narrow integer gives its own limit, not that of its load type."""

    def identity(dtype: torch.dtype) -> Any:
        if not is_integral(dtype) or dtype in (torch.bool, torch.uint64):
            return extreme.identity
        limits = {-math.inf: torch.iinfo(dtype).min, math.inf: torch.iinfo(dtype).max}
        return [limits.get(number, number) for number in as_list(extreme.identity)]

    return replace(extreme, identity=identity)


def shared(row: Row, g: Value, ties: Scalar) -> Value:
    """The gradient, shared evenly among the elements that tie."""
    count = row.count(ties)
    return g / (count if row.mask is None else maximum(count, 1)) * ties


def _tie_rule(row: Row, g: Scalar, result: int = 0) -> Value:
    return shared(row, g, row.x == row.results[result])


def _tie_or_nan_rule(row: Row, g: Scalar) -> Value:
    return shared(row, g, (row.x == row.results[0]) | isnan(row.x))


def _index_rule(row: Row, g: Scalar) -> Value:
    return where(row.position() == row.results[1], g, 0)


def _out_keeping_order(input: torch.dtype, out: torch.dtype) -> torch.dtype | None:
    """Converting first gives the converted extreme, unless the conversion wraps."""
    holds = is_integral(input) and out.is_signed and wider(out, input)
    keeps = out.is_floating_point or input == torch.bool or holds
    return out if keeps and not input.is_complex else None


def _extreme(reduction: Reduction, key: str = "", **rules: Any) -> Reduce:
    return built_in(
        reduction,
        key,
        check_dtype=ordered,
        needs_elements=lambda: True,
        variants={"uint64": unsigned(reduction)},
        masked=_within_dtype(reduction),
        **rules,
    )


AMAXES, AMINS = (_extreme(r, derivative=[[_tie_rule]]) for r in (AMAX, AMIN))
_AMINMAXES = _extreme(
    AMINMAX, derivative=[[_tie_rule], [partial(_tie_rule, result=1)]], named="aminmax"
)
_ARGMAXES, _ARGMINS = (_extreme(r, empty_errors=(IndexError,) * 2) for r in (ARGMAX, ARGMIN))
#: max and min without dims, which give no indices.
_WHOLES = {
    r.name: _extreme(
        r, f"{r.name}_all", derivative=[[_tie_or_nan_rule]], out_dtype=_out_keeping_order
    )
    for r in (MAX_ALL, MIN_ALL)
}

amax = function_of(AMAXES, "The largest element that `where` selects; NaN wins.")
amin = function_of(AMINS, "The smallest element that `where` selects; NaN wins.")


def aminmax(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    where: Tensor | None = None,
    out: Sequence[Tensor] | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> torch.return_types.aminmax:
    """amin and amax in one pass."""
    if aliases:
        dims, keepdim = resolve_aliases("aminmax", dims, keepdim, aliases)
    results = apply(_AMINMAXES, (input,), dims, keepdim, None, (), out, backend, where)
    return _AMINMAXES.interface.wrap(results)


argmax = function_of(
    _ARGMAXES, "The position of the first NaN or largest element, row-major over `dims`."
)
argmin = function_of(
    _ARGMINS, "The position of the first NaN or smallest element, row-major over `dims`."
)


class _MaxOrMin(Protocol[Returned]):
    @overload
    def __call__(
        self,
        input: Tensor,
        dims: int | Sequence[int],
        keepdim: bool = ...,
        *,
        where: Tensor | None = ...,
        out: Sequence[Tensor] | None = ...,
        backend: str | None = ...,
    ) -> Returned: ...
    @overload
    def __call__(
        self,
        input: Tensor,
        dims: Tensor | None = ...,
        keepdim: bool = ...,
        *,
        other: Tensor | None = ...,
        where: Tensor | None = ...,
        out: Tensor | None = ...,
        backend: str | None = ...,
    ) -> Tensor: ...
    @overload
    def __call__(
        self,
        input: Tensor,
        *,
        dim: int | Sequence[int],
        keepdim: bool = ...,
        where: Tensor | None = ...,
        out: Sequence[Tensor] | None = ...,
        backend: str | None = ...,
    ) -> Returned: ...


def _max_or_min(search: Reduction, doc: str) -> Any:
    """List its record, and return its public function."""
    name = search.name
    record = _extreme(
        search,
        derivative=[[_index_rule]],
        named=name,
        choose=lambda dims, _: _WHOLES[name] if dims is None else None,
    )

    def function(
        input: Tensor,
        dims: Any = None,
        keepdim: Any = ...,
        *,
        other: Tensor | None = None,
        where: Tensor | None = None,
        out: Any = None,
        backend: str | None = None,
        **aliases: Any,
    ) -> Any:
        # As in torch, a tensor in second place is a dim only if keepdim follows it.
        if keepdim is ... and other is None and dims is not None and _is_other(input, dims):
            dims, other = None, dims
        if other is not None:
            if dims is not None or keepdim is not ... or aliases or where is not None:
                raise TypeError(
                    f"{name}(): takes either another tensor or dims and keepdim, not both"
                )
            return _elementwise(name, input, other, out=out, backend=backend)[0]
        if keepdim is ...:
            keepdim = False
        if aliases:
            dims, keepdim = resolve_aliases(name, dims, keepdim, aliases)
        return record.interface.wrap(
            apply(record, (input,), dims, keepdim, None, (), out, backend, where)
        )

    return published(function, name, doc)


_FORMS = "with `dims`, values and indices; with a tensor, elementwise."
max: _MaxOrMin[torch.return_types.max] = _max_or_min(MAX, f"The largest element; {_FORMS}")
min: _MaxOrMin[torch.return_types.min] = _max_or_min(MIN, f"The smallest element; {_FORMS}")


def _is_other(input: Any, second: Any) -> bool:
    return isinstance(second, Tensor) or (
        isinstance(second, np.ndarray) and (second.ndim > 0 or isinstance(input, np.ndarray))
    )


@takes_arrays
def _elementwise(name: str, input: Tensor, other: Tensor, out: Any, backend: str | None) -> Any:
    """Both tensors along a new dim: torch.maximum's zeros and NaNs differ between devices."""
    check_tensor(name, "input", input)
    check_tensor(name, "other", other)
    dtype = input.dtype
    if other.dtype != dtype:  # torch.result_type, which dynamo cannot trace
        a, b = (x.new_zeros((0,) if x.dim() else ()) for x in (input, other))
        dtype = (a * b).dtype
    device = other.device if input.is_cpu else input.device
    pair = [x.to(device if x.is_cpu and not x.dim() else x.device, dtype) for x in (input, other)]
    both = torch.stack(torch.broadcast_tensors(*pair))
    return apply(_WHOLES[name], (both,), 0, False, None, (), out, backend)
