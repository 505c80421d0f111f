"""The public reductions, with their options."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_conformance.cases.operations.operation import Dims, Operation, along_dims
from reduce_runtime._catalogue import FLOATS, REDUCTIONS, dtype_name
from reduce_runtime._runtime import registry

#: torch reduces one dim at a time in these.
ONE_DIM = ("prod", "aminmax", "max", "min", "argmax", "argmin", "vecdot")
NORM_ORDERS = {"0": 0, "1": 1, "3": 3, "inf": math.inf, "-inf": -math.inf}
#: These keep their bounds for all finite real inputs.
RANGED = (
    *("mean", "mean.where", "nanmean", "prod", "vector_norm", "vector_norm.3"),
    *("var", "var.population", "std", "var_mean", "std_mean"),
)
#: What `dtype=` is tried with, from which dtypes.
_CASTS = {
    torch.float16: (torch.float32, torch.float64, torch.int32),
    torch.bfloat16: (torch.float32, torch.int64),
    torch.float32: (torch.float16, torch.float64, torch.uint64, torch.bool),
    torch.float64: (torch.float32, torch.int64),
    torch.int8: (torch.float32, torch.int32),
    torch.int64: (torch.float32, torch.float64),
}
_SIBLINGS = {"var": "var.population", "var.population": "var"}
_REPEATS = 2**16


def _public(name: str, **options: Any) -> Operation:
    reduction = name.partition(".")[0]
    return Operation(
        name,
        along_dims(reduction, **options),
        dtypes=REDUCTIONS[reduction],
        further_inputs=(None,) if name == "vecdot" else (),
        sibling=_SIBLINGS.get(name),
    )


def _long(name: str, dtype: torch.dtype, scale: int, dense: bool = False) -> Operation:
    """Each element 2^16 times over, for more than 2^32 in all.

    That is too many for the reference. But the repeats are a subtree, and scaling by a power of
    two is exact, so the result is `scale` times that of the elements taken once.
    """

    def function(library: Any, dims: Dims, x: Tensor, out: Tensor | None) -> Tensor:
        if registry.chosen.get() == "reference":
            result = getattr(library, name)(x) * scale
            return result if out is None else out.copy_(result)
        repeated = x[..., None].expand(*x.shape, _REPEATS)
        return getattr(library, name)(repeated.contiguous() if dense else repeated, out=out)

    variant = "dense" if dense else "repeated"
    return Operation(f"{name}.{variant}", function, dtypes=(dtype,), native=False)


LONG = (
    _long("argmax", torch.uint8, _REPEATS),
    _long("argmax", torch.uint8, _REPEATS, dense=True),
    _long("sum", torch.float32, _REPEATS),
    _long("nanmean", torch.float32, 1),
)


def operations() -> Iterator[Operation]:
    yield from map(_public, REDUCTIONS)
    yield from (_public(f"vector_norm.{name}", ord=ord) for name, ord in NORM_ORDERS.items())
    yield _public("var.population", correction=0)
    masked = partial(Operation, dtypes=FLOATS, further_inputs=(torch.bool,), native=False)
    for name in ("sum", "mean", "amax", "amin", "logsumexp"):
        yield masked(f"{name}.where", along_dims(name, masked=True))
    for dtype, sources in _CASTS.items():
        yield Operation(f"cast.{dtype_name(dtype)}", along_dims("sum", dtype=dtype), dtypes=sources)
    yield from LONG
