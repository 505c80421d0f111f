"""Running a user's own reduction."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from reduce_runtime._arguments import Signature, check_number
from reduce_runtime._functions.forms import Dims, resolve_aliases
from reduce_runtime._gate import apply
from reduce_runtime._reduction import Reduction

# The gate remembers calls by their signature's identity.
_signature_of = functools.lru_cache(maxsize=256)(Signature)


def reduce(
    reduction: Reduction,
    input: Tensor | Sequence[Tensor],
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    backend: str | None = None,
    **params: Any,
) -> Any:
    """Run a custom reduction on a tensor, or on several that broadcast.

    Each of the reduction's parameters is a keyword argument. The result is a tensor, or a tuple
    of them if finish returns several values.
    """
    if not isinstance(reduction, Reduction):
        raise TypeError(
            f"reduce(): the first argument must be an rr.Reduction, not {type(reduction).__name__}"
        )
    name = reduction.name
    values: tuple[float, ...] = ()
    for key in reduction.params:
        if key not in params:
            raise TypeError(f"{name}(): its parameter {key!r} is missing; pass {key}=<number>")
        values += (check_number(name, key, params.pop(key)),)
    if params:
        dims, keepdim = resolve_aliases(name, dims, keepdim, params)
    signature = Signature(reduction) if is_compiling() else _signature_of(reduction)
    inputs: tuple[Any, ...] = tuple(input) if isinstance(input, (tuple, list)) else (input,)
    if not inputs:
        raise TypeError(f"{name}(): input must be a Tensor or a sequence of them, got {input!r}")
    results = apply(signature, inputs[0], dims, keepdim, dtype, values, out, backend, inputs[1:])
    return results[0] if len(results) == 1 else results
