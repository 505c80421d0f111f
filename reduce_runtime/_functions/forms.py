"""What the public functions share in mapping torch's call forms onto the gate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from reduce_runtime._arguments import SIGNATURES, Signature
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


def _backend(name: str | None) -> str | None:
    """A compiled graph asks for the chosen backend each time it runs."""
    return name if name is not None or is_compiling() else chosen.get()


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
    signature, backend = SIGNATURES[name], _backend(backend)
    return run(*check_call(signature, input, dims, keepdim, dtype, (), out, backend, where=where))[
        0
    ]


def apply_several(
    signature: Signature,
    inputs: Sequence[Tensor],
    dims: Dims,
    keepdim: bool,
    dtype: torch.dtype | None,
    params: tuple[float, ...],
    out: Any,
    backend: str | None,
) -> tuple[Tensor, ...]:
    first, others, backend = inputs[0], tuple(inputs[1:]), _backend(backend)
    return run(
        *check_call(signature, first, dims, keepdim, dtype, params, out, backend, others=others)
    )
