"""Sums, means and products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from reduce_runtime._arguments import SIGNATURES
from reduce_runtime._functions.forms import Dims, apply_masked, resolve_aliases
from reduce_runtime._gate import apply


def sum(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    where: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The sum over `dims`, of the elements that `where` selects."""
    if aliases:
        dims, keepdim = resolve_aliases("sum", dims, keepdim, aliases)
    if where is not None:
        return apply_masked("sum", input, dims, keepdim, dtype, where, out, backend)
    return apply(SIGNATURES["sum"], input, dims, keepdim, dtype, (), out, backend)[0]


def mean(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    where: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The sum over `dims` of the elements that `where` selects, divided once by their count."""
    if aliases:
        dims, keepdim = resolve_aliases("mean", dims, keepdim, aliases)
    if where is not None:
        return apply_masked("mean", input, dims, keepdim, dtype, where, out, backend)
    return apply(SIGNATURES["mean"], input, dims, keepdim, dtype, (), out, backend)[0]


def prod(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The product over `dims`."""
    if aliases:
        dims, keepdim = resolve_aliases("prod", dims, keepdim, aliases)
    return apply(SIGNATURES["prod"], input, dims, keepdim, dtype, (), out, backend)[0]


def nansum(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The sum with each NaN taken as zero."""
    if aliases:
        dims, keepdim = resolve_aliases("nansum", dims, keepdim, aliases)
    return apply(SIGNATURES["nansum"], input, dims, keepdim, dtype, (), out, backend)[0]


def nanmean(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The mean of the elements that are not NaN."""
    if aliases:
        dims, keepdim = resolve_aliases("nanmean", dims, keepdim, aliases)
    return apply(SIGNATURES["nanmean"], input, dims, keepdim, dtype, (), out, backend)[0]


def logsumexp(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    where: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """log(sum(exp(x))) of the elements that `where` selects, without overflow."""
    if aliases:
        dims, keepdim = resolve_aliases("logsumexp", dims, keepdim, aliases)
    if where is not None:
        return apply_masked("logsumexp", input, dims, keepdim, None, where, out, backend)
    return apply(SIGNATURES["logsumexp"], input, dims, keepdim, None, (), out, backend)[0]
