"""Running a user's own reduction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.core.arguments import Dims, as_inputs, resolve_aliases
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.reduce import record_of
from reduce_runtime._reduction import Reduction


def reduce(
    reduction: Reduction,
    input: Tensor | Sequence[Tensor],
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    where: Tensor | None = None,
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
    name, record = reduction.name, record_of(reduction)
    values = record.take_params(params)
    if params:
        dims, keepdim = resolve_aliases(name, dims, keepdim, params)
    inputs = as_inputs(name, input)
    return record.wrap(apply(record, inputs, dims, keepdim, dtype, values, out, backend, where))
