"""Largest and smallest elements, and where they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from reduce_runtime._arguments import SIGNATURES, WHOLE, check_tensor
from reduce_runtime._functions.forms import Dims, apply_masked, resolve_aliases
from reduce_runtime._gate import apply


class _Found(NamedTuple):
    values: Tensor
    indices: Tensor


class _Bounds(NamedTuple):
    min: Tensor
    max: Tensor


# Before 2.7, dynamo builds torch's own named results with the wrong first field.
_OLD_DYNAMO = torch.__version__ < "2.7"


def _named(name: str, first: Tensor, second: Tensor) -> Any:
    if _OLD_DYNAMO and torch.compiler.is_dynamo_compiling():
        return _Bounds(first, second) if name == "aminmax" else _Found(first, second)
    return getattr(torch.return_types, name)((first, second))


def amax(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    where: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The largest element that `where` selects; NaN wins."""
    if aliases:
        dims, keepdim = resolve_aliases("amax", dims, keepdim, aliases)
    if where is not None:
        return apply_masked("amax", input, dims, keepdim, None, where, out, backend)
    return apply(SIGNATURES["amax"], input, dims, keepdim, None, (), out, backend)[0]


def amin(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    where: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The smallest element that `where` selects; NaN wins."""
    if aliases:
        dims, keepdim = resolve_aliases("amin", dims, keepdim, aliases)
    if where is not None:
        return apply_masked("amin", input, dims, keepdim, None, where, out, backend)
    return apply(SIGNATURES["amin"], input, dims, keepdim, None, (), out, backend)[0]


def aminmax(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Sequence[Tensor] | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> torch.return_types.aminmax:
    """amin and amax in one pass."""
    if aliases:
        dims, keepdim = resolve_aliases("aminmax", dims, keepdim, aliases)
    low, high = apply(SIGNATURES["aminmax"], input, dims, keepdim, None, (), out, backend)
    return _named("aminmax", low, high)


def argmax(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The position of the first NaN or largest element, row-major over `dims`."""
    if aliases:
        dims, keepdim = resolve_aliases("argmax", dims, keepdim, aliases)
    return apply(SIGNATURES["argmax"], input, dims, keepdim, None, (), out, backend)[0]


def argmin(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The position of the first NaN or smallest element, row-major over `dims`."""
    if aliases:
        dims, keepdim = resolve_aliases("argmin", dims, keepdim, aliases)
    return apply(SIGNATURES["argmin"], input, dims, keepdim, None, (), out, backend)[0]


@overload
def max(
    input: Tensor,
    dims: int | Sequence[int],
    keepdim: bool = ...,
    *,
    out: Sequence[Tensor] | None = ...,
    backend: str | None = ...,
) -> torch.return_types.max: ...
@overload
def max(
    input: Tensor,
    dims: Tensor | None = ...,
    keepdim: bool = ...,
    *,
    other: Tensor | None = ...,
    out: Tensor | None = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def max(
    input: Tensor,
    *,
    dim: int | Sequence[int],
    keepdim: bool = ...,
    out: Sequence[Tensor] | None = ...,
    backend: str | None = ...,
) -> torch.return_types.max: ...
def max(
    input: Tensor,
    dims: Any = None,
    keepdim: Any = ...,
    *,
    other: Tensor | None = None,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Any:
    """The largest element; with `dims`, values and indices; with a tensor, elementwise."""
    results = _search("max", input, dims, keepdim, other, out, backend, aliases)
    return results[0] if len(results) == 1 else _named("max", *results)


@overload
def min(
    input: Tensor,
    dims: int | Sequence[int],
    keepdim: bool = ...,
    *,
    out: Sequence[Tensor] | None = ...,
    backend: str | None = ...,
) -> torch.return_types.min: ...
@overload
def min(
    input: Tensor,
    dims: Tensor | None = ...,
    keepdim: bool = ...,
    *,
    other: Tensor | None = ...,
    out: Tensor | None = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def min(
    input: Tensor,
    *,
    dim: int | Sequence[int],
    keepdim: bool = ...,
    out: Sequence[Tensor] | None = ...,
    backend: str | None = ...,
) -> torch.return_types.min: ...
def min(
    input: Tensor,
    dims: Any = None,
    keepdim: Any = ...,
    *,
    other: Tensor | None = None,
    out: Any = None,
    backend: str | None = None,
    **aliases: Any,
) -> Any:
    """The smallest element; with `dims`, values and indices; with a tensor, elementwise."""
    results = _search("min", input, dims, keepdim, other, out, backend, aliases)
    return results[0] if len(results) == 1 else _named("min", *results)


def _search(
    name: str,
    input: Tensor,
    dims: Any,
    keepdim: Any,
    other: Tensor | None,
    out: Any,
    backend: str | None,
    aliases: dict[str, Any],
) -> tuple[Tensor, ...]:
    # As in torch, a tensor in second place is a dim only if keepdim follows it.
    if keepdim is ... and other is None and dims is not None and isinstance(dims, Tensor):
        dims, other = None, dims
    if other is not None:
        if dims is not None or keepdim is not ... or aliases:
            raise TypeError(f"{name}(): takes either another tensor or dims and keepdim, not both")
        return apply(WHOLE[name], _paired(name, input, other), 0, False, None, (), out, backend)
    if keepdim is ...:
        keepdim = False
    if aliases:
        dims, keepdim = resolve_aliases(name, dims, keepdim, aliases)
    signature = WHOLE[name] if dims is None else SIGNATURES[name]
    return apply(signature, input, dims, keepdim, None, (), out, backend)


def _paired(name: str, input: Tensor, other: Tensor) -> Tensor:
    """Both tensors along a new dim: torch.maximum's zeros and NaNs differ between devices."""
    check_tensor(name, "input", input)
    check_tensor(name, "other", other)
    dtype = input.dtype
    if other.dtype != dtype:  # torch.result_type, which dynamo cannot trace
        a, b = (x.new_zeros((0,) if x.dim() else ()) for x in (input, other))
        dtype = (a * b).dtype
    device = other.device if input.is_cpu else input.device
    pair = [x.to(device if x.is_cpu and not x.dim() else x.device, dtype) for x in (input, other)]
    return torch.stack(torch.broadcast_tensors(*pair))
