"""The public reductions: torch's call forms, mapped onto the gate."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from reduce_runtime._arguments import NORMS, SIGNATURES, Signature, check_tensor
from reduce_runtime._gate import apply, run
from reduce_runtime._reduction import Reduction
from reduce_runtime._registry import chosen

Dims: TypeAlias = "int | Sequence[int] | None"


def _aliases(name: str, dims: Dims, keepdim: bool, others: dict[str, Any]) -> tuple[Dims, bool]:
    for key, value in others.items():
        if key in ("dim", "axis"):
            if dims is not None:
                raise TypeError(f"{name}(): give only one of dims, dim and axis")
            dims = value
        elif key == "keepdims":
            keepdim = value
        else:
            raise TypeError(f"{name}() got an unexpected keyword argument {key!r}")
    return dims, keepdim


def sum(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The sum over `dims`."""
    if aliases:
        dims, keepdim = _aliases("sum", dims, keepdim, aliases)
    return apply(SIGNATURES["sum"], input, dims, keepdim, dtype, (), out, backend)[0]


def mean(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The sum over `dims`, divided once by the count."""
    if aliases:
        dims, keepdim = _aliases("mean", dims, keepdim, aliases)
    return apply(SIGNATURES["mean"], input, dims, keepdim, dtype, (), out, backend)[0]


def prod(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The product over `dims`."""
    if aliases:
        dims, keepdim = _aliases("prod", dims, keepdim, aliases)
    return apply(SIGNATURES["prod"], input, dims, keepdim, dtype, (), out, backend)[0]


def nansum(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The sum with each NaN taken as zero."""
    if aliases:
        dims, keepdim = _aliases("nansum", dims, keepdim, aliases)
    return apply(SIGNATURES["nansum"], input, dims, keepdim, dtype, (), out, backend)[0]


def nanmean(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The mean of the elements that are not NaN."""
    if aliases:
        dims, keepdim = _aliases("nanmean", dims, keepdim, aliases)
    return apply(SIGNATURES["nanmean"], input, dims, keepdim, dtype, (), out, backend)[0]


def amax(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The largest element; NaN wins."""
    if aliases:
        dims, keepdim = _aliases("amax", dims, keepdim, aliases)
    return apply(SIGNATURES["amax"], input, dims, keepdim, None, (), out, backend)[0]


def amin(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The smallest element; NaN wins."""
    if aliases:
        dims, keepdim = _aliases("amin", dims, keepdim, aliases)
    return apply(SIGNATURES["amin"], input, dims, keepdim, None, (), out, backend)[0]


def argmax(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The position of the first NaN or largest element."""
    if aliases:
        dims, keepdim = _aliases("argmax", dims, keepdim, aliases)
    return apply(SIGNATURES["argmax"], input, dims, keepdim, None, (), out, backend)[0]


def argmin(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The position of the first NaN or smallest element."""
    if aliases:
        dims, keepdim = _aliases("argmin", dims, keepdim, aliases)
    return apply(SIGNATURES["argmin"], input, dims, keepdim, None, (), out, backend)[0]


def any(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """Whether any element is nonzero."""
    if aliases:
        dims, keepdim = _aliases("any", dims, keepdim, aliases)
    return apply(SIGNATURES["any"], input, dims, keepdim, None, (), out, backend)[0]


def all(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """Whether every element is nonzero."""
    if aliases:
        dims, keepdim = _aliases("all", dims, keepdim, aliases)
    return apply(SIGNATURES["all"], input, dims, keepdim, None, (), out, backend)[0]


def count_nonzero(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """How many elements are nonzero."""
    if aliases:
        dims, keepdim = _aliases("count_nonzero", dims, keepdim, aliases)
    return apply(SIGNATURES["count_nonzero"], input, dims, keepdim, None, (), out, backend)[0]


def logsumexp(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    if aliases:
        dims, keepdim = _aliases("logsumexp", dims, keepdim, aliases)
    return apply(SIGNATURES["logsumexp"], input, dims, keepdim, None, (), out, backend)[0]


def aminmax(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Any:
    """amin and amax in one pass."""
    if aliases:
        dims, keepdim = _aliases("aminmax", dims, keepdim, aliases)
    return torch.return_types.aminmax(
        apply(SIGNATURES["aminmax"], input, dims, keepdim, None, (), out, backend)
    )


def max(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Any:
    """amax, or with `dims` the values and their indices."""
    if aliases:
        dims, keepdim = _aliases("max", dims, keepdim, aliases)
    if dims is None:
        return amax(input, out=out, backend=backend)
    return torch.return_types.max(
        apply(SIGNATURES["max"], input, dims, keepdim, None, (), out, backend)
    )


def min(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Any:
    """amin, or with `dims` the values and their indices."""
    if aliases:
        dims, keepdim = _aliases("min", dims, keepdim, aliases)
    if dims is None:
        return amin(input, out=out, backend=backend)
    return torch.return_types.min(
        apply(SIGNATURES["min"], input, dims, keepdim, None, (), out, backend)
    )


def var(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    correction: float = 1,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The variance."""
    if aliases:
        dims, keepdim = _aliases("var", dims, keepdim, aliases)
    return apply(SIGNATURES["var"], input, dims, keepdim, None, (correction,), out, backend)[0]


def var_mean(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    correction: float = 1,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> tuple[Tensor, ...]:
    """var and mean in one pass."""
    if aliases:
        dims, keepdim = _aliases("var_mean", dims, keepdim, aliases)
    return apply(SIGNATURES["var_mean"], input, dims, keepdim, None, (correction,), out, backend)


def std(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    correction: float = 1,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The standard deviation."""
    if aliases:
        dims, keepdim = _aliases("std", dims, keepdim, aliases)
    return apply(SIGNATURES["std"], input, dims, keepdim, None, (correction,), out, backend)[0]


def std_mean(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    correction: float = 1,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> tuple[Tensor, ...]:
    """std and mean in one pass."""
    if aliases:
        dims, keepdim = _aliases("std_mean", dims, keepdim, aliases)
    return apply(SIGNATURES["std_mean"], input, dims, keepdim, None, (correction,), out, backend)


def vector_norm(
    input: Tensor,
    ord: float = 2,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The `ord`-norm over `dims`."""
    if aliases:
        dims, keepdim = _aliases("vector_norm", dims, keepdim, aliases)
    signature, params = (NORMS[ord], ()) if ord in NORMS else (SIGNATURES["vector_norm"], (ord,))
    return apply(signature, input, dims, keepdim, dtype, params, out, backend)[0]


def vecdot(
    x: Tensor, y: Tensor, *, dim: int = -1, out: Any = None, backend: str | None = None
) -> Tensor:
    """The sum of conj(x) * y over one dim, with no temporary."""
    return _several(SIGNATURES["vecdot"], (x, y), dim, False, None, (), out, backend)[0]


def _several(
    signature: Signature,
    inputs: Sequence[Tensor],
    dims: Dims,
    keepdim: bool,
    dtype: torch.dtype | None,
    params: tuple[float, ...],
    out: Any,
    backend: str | None,
) -> tuple[Tensor, ...]:
    name = signature.reduction.name
    for input in inputs:
        check_tensor(name, "input", input)
        if input.device != inputs[0].device:
            raise RuntimeError(f"{name}(): inputs are on {inputs[0].device} and {input.device}")
    inputs = torch.broadcast_tensors(*inputs)
    call = signature.check(
        inputs[0].shape, inputs[0].dtype, dims, keepdim, dtype, params, backend or chosen.get()
    )
    return run(call, inputs, (out,) if isinstance(out, Tensor) else out)


_signature_of = functools.lru_cache(maxsize=256)(Signature)


def reduce(
    reduction: Reduction,
    input: Tensor | Sequence[Tensor],
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Any = None,
    backend: str | None = None,
    **params: Any,
) -> Any:
    """Run a custom reduction on a tensor, or on several that broadcast."""
    values = tuple(params.pop(name) for name in reduction.params)
    dims, keepdim = _aliases(reduction.name, dims, keepdim, params)
    signature = _signature_of(reduction)
    if isinstance(input, (tuple, list)):
        results = _several(signature, input, dims, keepdim, dtype, values, out, backend)
    else:
        results = apply(signature, input, dims, keepdim, dtype, values, out, backend)
    return results[0] if len(results) == 1 else results
