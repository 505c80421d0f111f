"""Reductions that ask only whether elements are zero."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from reduce_runtime._arguments import SIGNATURES
from reduce_runtime._functions.forms import Dims, resolve_aliases
from reduce_runtime._gate import apply


def any(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """Whether any element is nonzero."""
    if aliases:
        dims, keepdim = resolve_aliases("any", dims, keepdim, aliases)
    return apply(SIGNATURES["any"], input, dims, keepdim, None, (), out, backend)[0]


def all(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """Whether every element is nonzero."""
    if aliases:
        dims, keepdim = resolve_aliases("all", dims, keepdim, aliases)
    return apply(SIGNATURES["all"], input, dims, keepdim, None, (), out, backend)[0]


def count_nonzero(
    input: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """How many elements are nonzero."""
    if aliases:
        dims, keepdim = resolve_aliases("count_nonzero", dims, keepdim, aliases)
    return apply(SIGNATURES["count_nonzero"], input, dims, keepdim, None, (), out, backend)[0]
