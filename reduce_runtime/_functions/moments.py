"""Variances and standard deviations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from reduce_runtime._arguments import SIGNATURES, check_number
from reduce_runtime._functions.forms import Dims, resolve_aliases
from reduce_runtime._gate import apply
from reduce_runtime._warn import warn


def var(
    input: Tensor,
    dims: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The squared deviations from the mean, over the count less `correction` (by default 1)."""
    return _moments("var", input, dims, unbiased, keepdim, correction, out, backend, aliases)[0]


def std(
    input: Tensor,
    dims: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The square root of `var`, taken before any narrowing."""
    return _moments("std", input, dims, unbiased, keepdim, correction, out, backend, aliases)[0]


def var_mean(
    input: Tensor,
    dims: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Sequence[Tensor] | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> tuple[Tensor, Tensor]:
    """The bits of `var` and of `mean`, in one pass."""
    spread, mean = _moments(
        "var_mean", input, dims, unbiased, keepdim, correction, out, backend, aliases
    )
    return spread, mean


def std_mean(
    input: Tensor,
    dims: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Sequence[Tensor] | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> tuple[Tensor, Tensor]:
    """The bits of `std` and of `mean`, in one pass."""
    spread, mean = _moments(
        "std_mean", input, dims, unbiased, keepdim, correction, out, backend, aliases
    )
    return spread, mean


def _moments(
    name: str,
    input: Tensor,
    dims: Any,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
    out: Any,
    backend: str | None,
    aliases: dict[str, Any],
) -> tuple[Tensor, ...]:
    if unbiased is None and isinstance(dims, bool) and not aliases:  # var(input, unbiased)
        dims, unbiased = None, dims
    if aliases:
        dims, keepdim = resolve_aliases(name, dims, keepdim, aliases)
    if unbiased is not None:
        if not isinstance(unbiased, bool):
            raise TypeError(f"{name}(): unbiased must be True or False, got {unbiased!r}")
        if correction is not None:
            raise TypeError(f"{name}(): give only one of unbiased and correction")
        correction = int(unbiased)
    elif correction is None:
        correction = 1
    elif type(correction) is not int:
        correction = check_number(name, "correction", correction)
    results = apply(SIGNATURES[name], input, dims, keepdim, None, (correction,), out, backend)
    if not is_compiling():
        count, outputs = input.numel(), results[0].numel()
        # A symbolic size is not compared, which would tie a trace to it.
        if type(count) is int and correction >= 0 and count <= correction * outputs:
            warn(
                f"{name}(): degrees of freedom is <= 0; correction, here {correction}, should be "
                "less than the number of elements reduced"
            )
    return results
