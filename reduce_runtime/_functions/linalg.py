"""The reductions of torch.linalg."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._arguments import NORMS, SIGNATURES, check_number, check_tensor
from reduce_runtime._functions.forms import Dims, resolve_aliases
from reduce_runtime._gate import apply

# Looked up here, since dynamo cannot guard on a key of inf.
_LARGEST, _SMALLEST = NORMS[math.inf], NORMS[-math.inf]


def vector_norm(
    input: Tensor | None = None,
    ord: float = 2,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The `ord`-norm over `dims`. The input may also be named `x`, as torch's is."""
    if aliases:
        if input is None:
            input = aliases.pop("x", None)
        dims, keepdim = resolve_aliases("vector_norm", dims, keepdim, aliases)
    if type(ord) is not int:
        ord = check_number("vector_norm", "ord", ord)
    params: tuple[float, ...] = ()
    if ord == 2 or ord == 1 or ord == 0:
        signature = NORMS[int(ord)]
    elif abs(ord) == math.inf:
        signature = _LARGEST if ord > 0 else _SMALLEST
    else:
        signature, params = SIGNATURES["vector_norm"], (ord,)
    return apply(signature, input, dims, keepdim, dtype, params, out, backend)[0]


def vecdot(
    x: Tensor,
    y: Tensor,
    *,
    dim: int | Sequence[int] = -1,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The sum of conj(x) * y over `dim` of their broadcast shape, with no temporary."""
    dims: Dims = dim
    for key, value in aliases.items():
        if key not in ("dims", "axis"):
            raise TypeError(f"vecdot() got an unexpected keyword argument {key!r}")
        if dim != -1 or len(aliases) > 1:
            raise TypeError("vecdot(): give only one of dims, dim and axis")
        dims = value
    if dims is None:
        raise TypeError("vecdot(): dim must be an int or a tuple of ints, got None")
    check_tensor("vecdot", "x", x)
    check_tensor("vecdot", "y", y)
    if x.dtype != y.dtype:
        raise RuntimeError(f"vecdot(): x is {x.dtype} and y is {y.dtype}; they must have one dtype")
    return apply(SIGNATURES["vecdot"], x, dims, False, None, (), out, backend, (y,))[0]
