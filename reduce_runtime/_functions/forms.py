"""What the public functions share in mapping torch's call forms onto the gate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from reduce_runtime._arguments import SIGNATURES
from reduce_runtime._checks import check_call
from reduce_runtime._gate import run
from reduce_runtime._registry import chosen

Dims: TypeAlias = int | Sequence[int] | None


def resolve_aliases(
    name: str, dims: Dims, keepdim: bool, aliases: dict[str, Any]
) -> tuple[Dims, bool]:
    """Fold torch's `dim`, and NumPy's `axis` and `keepdims`, into `dims` and `keepdim`."""
    for key, value in aliases.items():
        if key in ("dim", "axis"):
            if dims is not None:
                raise TypeError(f"{name}(): give only one of dims, dim and axis")
            dims = value
        elif key == "keepdims":
            if keepdim is not False:
                raise TypeError(f"{name}(): give only one of keepdim and keepdims")
            keepdim = value
        else:
            raise TypeError(f"{name}() got an unexpected keyword argument {key!r}")
    return dims, keepdim


def apply_masked(
    name: str,
    input: Tensor,
    dims: Dims,
    keepdim: bool,
    dtype: torch.dtype | None,
    where: Tensor,
    out: Tensor | None,
    backend: str | None,
) -> Tensor:
    if backend is None and not is_compiling():
        backend = chosen.get()
    checked = check_call(
        SIGNATURES[name], input, dims, keepdim, dtype, (), out, backend, where=where
    )
    return run(*checked)[0]
