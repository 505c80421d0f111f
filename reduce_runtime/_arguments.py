"""torch's rules for a reduction's arguments. Nothing here touches data."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from reduce_runtime import _definitions as defs
from reduce_runtime._call import Call
from reduce_runtime._reduction import Reduction

_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.cdouble}


def check_tensor(name: str, argument: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}(): {argument} must be a Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        layout = "nested" if value.is_nested else value.layout
        method = ".to_padded_tensor(0)" if value.is_nested else ".to_dense()"
        raise NotImplementedError(
            f"{name}(): {argument} is a {layout} tensor; pass a dense one, as from {method}"
        )


def check_number(name: str, argument: str, value: Any) -> float:
    """A real number in any form that torch takes for one: Python's, NumPy's or a 0-d tensor."""
    if isinstance(value, torch.Tensor):
        if value.dim() or value.requires_grad:
            raise TypeError(f"{name}(): {argument} must be a number, or a 0-d tensor without grad")
        value = value.item()
    if isinstance(value, complex):
        raise RuntimeError(f"{name}(): {argument} must be a real number, got {value!r}")
    if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name}(): {argument} must be a number, got {value!r}")
    return float(value) + 0.0  # -0.0 equals 0.0 as a cache key, so it must act as 0.0


def check_dims(name: str, dims: Any, rank: int, empty_means_all: bool = True) -> tuple[int, ...]:
    """The reduced dims, ascending. A 0-d tensor takes dim 0 or -1 and has none to reduce."""
    if type(dims) is int and -rank <= dims < rank:
        return (dims % rank,)
    listed = list(dims) if isinstance(dims, (tuple, list)) else [dims]
    if dims is None or (not listed and empty_means_all):
        return tuple(range(rank))
    bound, seen = max(rank, 1), []
    for dim in listed:
        if isinstance(dim, bool) or not hasattr(dim, "__index__"):
            raise TypeError(f"{name}(): dims must be an int or a tuple of ints, got {dims!r}")
        dim = operator.index(dim)
        if not -bound <= dim < bound:
            raise IndexError(
                f"{name}(): dim {dim} is out of range for a {rank}-d tensor; expected "
                f"{-bound} to {bound - 1}"
            )
        if dim % bound in seen:
            raise RuntimeError(f"{name}(): dim {dim % bound} appears twice in dims={dims!r}")
        seen.append(dim % bound)
    return tuple(sorted(seen)) if rank else ()


def _inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _wider(dtype: torch.dtype, other: torch.dtype) -> bool:
    return dtype.is_complex == other.is_complex and dtype.itemsize > other.itemsize


@dataclass(frozen=True, eq=False)
class Signature:
    """What one public function accepts, and the definition that it runs."""

    reduction: Reduction
    #: It computes only on floating and complex dtypes.
    inexact: bool = False
    #: `dtype=` does not excuse an integer input.
    inexact_input: bool = False
    #: `dtype=` may only add precision.
    only_widens: bool = False
    complex: bool = True
    #: Integer inputs are taken as float32.
    promotes: bool = False
    #: torch refuses to reduce no elements, since it has no identity.
    needs_elements: bool = False
    #: What it raises then: over all dims, and over named ones.
    empty_errors: tuple[type[Exception], type[Exception]] = (RuntimeError, IndexError)
    empty_dims_mean_all: bool = True
    #: The definitions to use instead when `dtype=` is given, for uint64, and by `out`'s dtype.
    with_dtype: Reduction | None = None
    unsigned: Reduction | None = None
    by_out: Mapping[torch.dtype, Reduction] = field(default_factory=dict)
    #: From the dtypes of the input and of `out` to the `dtype=` that they imply, if any.
    out_dtype: Callable[[torch.dtype, torch.dtype], torch.dtype | None] | None = None

    def check(
        self,
        shape: Sequence[int],
        input_dtype: torch.dtype,
        dims: Any,
        keepdim: Any,
        dtype: Any,
        params: tuple[Any, ...],
        backend: str | None,
        *,
        out_dtype: torch.dtype | None = None,
        masked: bool = False,
    ) -> Call:
        reduction, name = self.reduction, self.reduction.name
        if not isinstance(keepdim, bool):
            raise TypeError(f"{name}(): keepdim must be True or False, got {keepdim!r}")
        if dtype is None and out_dtype is not None and self.out_dtype is not None:
            dtype = self.out_dtype(input_dtype, out_dtype)
        dtype = self._check_dtype(input_dtype, dtype)
        values = tuple([check_number(name, "a parameter", value) for value in params])
        reduced = check_dims(name, dims, len(shape), self.empty_dims_mean_all)
        if (self.needs_elements and not masked) or (reduction is defs.NORM_P and values[0] < 0):
            named = dims is not None and not (isinstance(dims, (tuple, list)) and not dims)
            for dim in reduced:
                if torch.compiler.is_compiling():  # a size that depends on data is checked later
                    torch._check(shape[dim] != 0)
                elif shape[dim] == 0:
                    error = self.empty_errors[1 if named else 0]
                    raise error(f"{name}(): dim {dim} has size 0; it needs at least one element")
        if dtype is not None and self.with_dtype is not None:
            reduction = self.with_dtype
        elif (dtype or input_dtype) == torch.uint64 and self.unsigned is not None:
            reduction = self.unsigned
        elif out_dtype is not None and out_dtype in self.by_out:
            reduction = self.by_out[out_dtype]
        return Call(reduction, reduced, keepdim, dtype, values, backend, masked)

    def _check_dtype(self, input_dtype: torch.dtype, dtype: Any) -> torch.dtype | None:
        name = self.reduction.name
        if dtype is not None and not isinstance(dtype, torch.dtype):
            if not isinstance(dtype, type) or dtype not in _PYTHON_DTYPES:
                raise TypeError(f"{name}(): dtype must be a torch.dtype, got {dtype!r}")
            dtype = _PYTHON_DTYPES[dtype]
        taken = dtype or input_dtype
        if self.promotes and not _inexact(taken):
            return torch.float32
        if self.inexact_input and not _inexact(input_dtype):
            raise RuntimeError(
                f"{name}(): input must be floating or complex, got {input_dtype}; use .float()"
            )
        if self.inexact and not _inexact(taken):
            raise RuntimeError(
                f"{name}(): needs a floating or complex dtype, got {taken}; pass one as dtype="
            )
        if taken.is_complex and not self.complex:
            raise NotImplementedError(f"{name}(): {taken} has no order; pass a real tensor")
        if self.only_widens and taken != input_dtype and not _wider(taken, input_dtype):
            raise RuntimeError(
                f"{name}(): dtype {taken} must be the input's {input_dtype}, or a wider "
                f"{'complex' if input_dtype.is_complex else 'floating'} one"
            )
        return dtype


def _any_out(input: torch.dtype, out: torch.dtype) -> torch.dtype | None:
    return out


def _out_of_inexact(input: torch.dtype, out: torch.dtype) -> torch.dtype | None:
    return out if _inexact(input) and _inexact(out) else None


def _out_keeping_parts(input: torch.dtype, out: torch.dtype) -> torch.dtype | None:
    return out if out.is_complex or (out.is_floating_point and not input.is_complex) else None


def _precision_of_out(input: torch.dtype, out: torch.dtype) -> torch.dtype | None:
    if not input.is_complex:
        return out if out.is_floating_point else None
    return {torch.float32: torch.complex64, torch.float64: torch.complex128}.get(out)


def _out_keeping_order(input: torch.dtype, out: torch.dtype) -> torch.dtype | None:
    """Converting first gives the converted extreme, unless the conversion wraps."""
    wider = not _inexact(input) and out.is_signed and _wider(out, input)
    keeps = out.is_floating_point or input == torch.bool or wider
    return out if keeps and not input.is_complex else None


def _total(reduction: Reduction) -> Signature:
    typed = replace(reduction, result_dtype=defs.same)
    return Signature(reduction, with_dtype=typed, out_dtype=_any_out)


def _extreme(reduction: Reduction, **rules: Any) -> Signature:
    unsigned = defs.unsigned(reduction)
    return Signature(reduction, complex=False, needs_elements=True, unsigned=unsigned, **rules)


def _truth(reduction: Reduction) -> Signature:
    by_out = {dtype: replace(reduction, result_dtype=dtype) for dtype in (torch.bool, torch.uint8)}
    return Signature(reduction, empty_dims_mean_all=False, by_out=by_out)


def _norm(reduction: Reduction) -> Signature:
    return Signature(
        reduction,
        inexact=True,
        inexact_input=True,
        only_widens=True,
        needs_elements=reduction in (defs.NORM_MAX, defs.NORM_MIN),
        empty_errors=(RuntimeError, RuntimeError),
    )


#: By the name of the public function; vector_norm's own orders are in NORMS.
SIGNATURES = {
    signature.reduction.name: signature
    for signature in [
        *map(_total, (defs.SUM, defs.PROD, defs.NANSUM)),
        Signature(defs.MEAN, inexact=True, out_dtype=_out_of_inexact),
        Signature(defs.NANMEAN, inexact=True, inexact_input=True, out_dtype=_out_of_inexact),
        *map(_extreme, (defs.AMAX, defs.AMIN, defs.AMINMAX, defs.MAX, defs.MIN)),
        *(_extreme(r, empty_errors=(IndexError, IndexError)) for r in (defs.ARGMAX, defs.ARGMIN)),
        *map(_truth, (defs.ANY, defs.ALL)),
        Signature(defs.COUNT_NONZERO),
        *(
            Signature(r, inexact_input=True, out_dtype=_precision_of_out)
            for r in (defs.VAR, defs.STD, defs.VAR_MEAN, defs.STD_MEAN)
        ),
        Signature(defs.LOGSUMEXP, promotes=True, out_dtype=_out_keeping_parts),
        _norm(defs.NORM_P),
        Signature(defs.VECDOT, inexact_input=True),
    ]
}
NORMS = {ord: _norm(reduction) for ord, reduction in defs.NORMS.items()}
#: max and min without dims, which give no indices.
WHOLE = {r.name: _extreme(r, out_dtype=_out_keeping_order) for r in (defs.MAX_ALL, defs.MIN_ALL)}


def _variants(key: str, signature: Signature) -> dict[str, Reduction]:
    variants = {
        key: signature.reduction,
        f"{key}:dtype": signature.with_dtype,
        f"{key}:uint64": signature.unsigned,
        **{f"{key}:out={dtype}": reduction for dtype, reduction in signature.by_out.items()},
    }
    return {name: reduction for name, reduction in variants.items() if reduction is not None}


#: Every built-in definition that a Call can hold. Exported graphs store these keys.
BUILT_INS = {
    name: reduction
    for pattern, table in (("{}", SIGNATURES), ("vector_norm_{}", NORMS), ("{}_all", WHOLE))
    for key, signature in table.items()
    for name, reduction in _variants(pattern.format(key), signature).items()
}
