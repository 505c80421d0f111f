"""torch's rules for a reduction's arguments. Nothing here touches data."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from reduce_runtime import _definitions as defs
from reduce_runtime._call import Call
from reduce_runtime._reduction import Reduction


def check_tensor(name: str, argument: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}(): {argument} must be a Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        layout = "nested" if value.is_nested else value.layout
        raise NotImplementedError(
            f"{name}(): {argument} is a {layout} tensor; pass a dense one, as from .to_dense()"
        )


def check_dims(name: str, dims: Any, rank: int, empty_means_all: bool = True) -> tuple[int, ...]:
    """The reduced dims, ascending. A 0-d tensor takes dim 0 or -1 and has none to reduce."""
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


@dataclass(frozen=True, eq=False)
class Signature:
    """What one public function accepts, and the definition that it runs."""

    reduction: Reduction
    #: It takes only floating and complex dtypes.
    inexact: bool = False
    complex: bool = True
    #: torch refuses to reduce no elements, since it has no identity.
    needs_elements: bool = False
    empty_dims_mean_all: bool = True
    #: The definition to use when `dtype=` is given, if that is another.
    with_dtype: Reduction | None = None
    #: Integer inputs are taken as float32.
    promotes: bool = False
    #: The dtype of `out` acts as `dtype=`.
    out_sets_dtype: bool = False

    def check(
        self,
        shape: Sequence[int],
        input_dtype: torch.dtype,
        dims: Any,
        keepdim: Any,
        dtype: Any,
        params: tuple[Any, ...],
        backend: str | None,
    ) -> Call:
        name = self.reduction.name
        if not isinstance(keepdim, bool):
            raise TypeError(f"{name}(): keepdim must be True or False, got {keepdim!r}")
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise TypeError(f"{name}(): dtype must be a torch.dtype, got {dtype!r}")
        reduced = check_dims(name, dims, len(shape), self.empty_dims_mean_all)
        taken = dtype or input_dtype
        if self.promotes and not (taken.is_floating_point or taken.is_complex):
            dtype = taken = torch.float32
        if self.inexact and not (taken.is_floating_point or taken.is_complex):
            raise RuntimeError(f"{name}(): needs a floating or complex dtype, got {taken}")
        if (taken.is_complex and not self.complex) or (
            self.needs_elements and taken == torch.uint64
        ):
            raise NotImplementedError(f"{name}(): {taken} is not supported; pass a real tensor")
        if self.needs_elements:
            for dim in reduced:
                if shape[dim] == 0:
                    error = RuntimeError if dims is None else IndexError
                    raise error(f"{name}(): dim {dim} has size 0; it needs at least one element")
        reduction = self.with_dtype if dtype and self.with_dtype else self.reduction
        return Call(reduction, reduced, keepdim, dtype, tuple(map(float, params)), backend)


def _total(reduction: Reduction, complex: bool = True) -> Signature:
    typed = replace(reduction, result_dtype=defs.same)
    return Signature(reduction, complex=complex, with_dtype=typed, out_sets_dtype=True)


def _extreme(reduction: Reduction) -> Signature:
    return Signature(reduction, complex=False, needs_elements=True)


#: By the name of the public function; vector_norm's are in NORMS.
SIGNATURES = {
    signature.reduction.name: signature
    for signature in [
        _total(defs.SUM),
        _total(defs.PROD),
        _total(defs.NANSUM, complex=False),
        Signature(defs.MEAN, inexact=True, out_sets_dtype=True),
        Signature(defs.NANMEAN, inexact=True, complex=False),
        *map(_extreme, (defs.AMAX, defs.AMIN, defs.AMINMAX)),
        *map(_extreme, (defs.MAX, defs.MIN, defs.ARGMAX, defs.ARGMIN)),
        Signature(defs.ANY, empty_dims_mean_all=False),
        Signature(defs.ALL, empty_dims_mean_all=False),
        Signature(defs.COUNT_NONZERO),
        *(Signature(r, inexact=True) for r in (defs.VAR, defs.STD, defs.VAR_MEAN, defs.STD_MEAN)),
        Signature(defs.LOGSUMEXP, promotes=True, complex=False),
        Signature(defs.NORM_P, inexact=True),
        Signature(defs.VECDOT, inexact=True),
    ]
}
NORMS = {
    ord: Signature(reduction, inexact=True, needs_elements=math.isinf(ord))
    for ord, reduction in defs.NORMS.items()
}
