"""What a case can call: the public reductions here, `parts` below them and `composed` above."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import reduce_runtime as rr

Dims = tuple[int, ...]
#: `call(inputs, dims, out, backend)` returns a tensor or several. `out` may be None.
Call = Callable[[Sequence[Tensor], Dims, Any, str], Any]

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
COMPLEX = (torch.complex64, torch.complex128)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
DTYPES = (*FLOATS, *COMPLEX, *SIGNED, *UNSIGNED, torch.bool)

_ORDERED = tuple(dtype for dtype in DTYPES if not dtype.is_complex)
_INEXACT = (*FLOATS, *COMPLEX)

#: Each public reduction, and the dtypes that it takes.
FAMILY = {
    "sum": DTYPES,
    "mean": _INEXACT,
    "prod": DTYPES,
    "nansum": DTYPES,
    "nanmean": _INEXACT,
    **dict.fromkeys(("amax", "amin", "aminmax", "max", "min", "argmax", "argmin"), _ORDERED),
    **dict.fromkeys(("any", "all", "count_nonzero"), DTYPES),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _INEXACT),
    "logsumexp": DTYPES,
    "vector_norm": _INEXACT,
    "vecdot": _INEXACT,
}
#: torch reduces one dim at a time in these.
ONE_DIM = ("prod", "aminmax", "max", "min", "argmax", "argmin", "vecdot")
NORM_ORDERS = {"0": 0, "1": 1, "3": 3, "inf": math.inf, "-inf": -math.inf}
#: These keep their bounds for all finite real inputs.
RANGED = (
    *("mean", "mean.where", "nanmean", "prod", "vector_norm", "vector_norm.3"),
    *("var", "var.population", "std", "var_mean", "std_mean"),
)
MASKED = ("sum", "mean", "amax", "amin", "logsumexp")
#: What `dtype=` is tried with, from which dtypes.
CASTS = {
    torch.float16: (torch.float32, torch.float64, torch.int32),
    torch.bfloat16: (torch.float32, torch.int64),
    torch.float32: (torch.float16, torch.float64, torch.uint64, torch.bool),
    torch.float64: (torch.float32, torch.int64),
    torch.int8: (torch.float32, torch.int32),
    torch.int64: (torch.float32, torch.float64),
}
_SIBLINGS = {"var.": "var.population", "var.population": "var"}
_REPEATS = 2**16


class Unsupported(Exception):
    """The backend declines this call."""


def tensors(returned: Any) -> tuple[Tensor, ...]:
    return (returned,) if isinstance(returned, Tensor) else tuple(returned)


@dataclass(frozen=True)
class Operation:
    #: The reduction, then a dot and the variant if it is one: "vector_norm.inf".
    name: str
    call: Call
    dtypes: tuple[torch.dtype, ...]
    #: The dtype of each input after the first; None stands for the case's own.
    further_inputs: tuple[torch.dtype | None, ...] = ()
    #: The same through torch's own operator, as `native(inputs, dims)`.
    native: Callable[[Sequence[Tensor], Dims], Any] | None = None
    #: What messages call each output.
    labels: tuple[str, ...] = ()
    #: An operation that runs the same program with other parameters.
    sibling: str | None = None
    #: Where inputs broadcast: a letter for each axis, then the letters that each input has, as in
    #: "MKN,MK,KN". With no letters, as in ",all,reduced", any axes will do.
    signature: str = ""
    #: Whether the results have the "kept" axes, start with the first one ("batched"), or neither.
    outputs: Literal["kept", "batched", "any"] = "kept"
    #: Whether it is plain torch under the override, which one thread at a time may enter.
    overrides: bool = False
    #: For a composed operation, its axes and its values in the corpus. The first are the usual.
    samples: tuple[str, ...] = ()
    values: tuple[str, ...] = ("moderate",)

    def constant(self, input: int, rank: int, dims: Dims) -> Dims:
        """The axes that an input does not have. It has size 1 along them."""
        letters, *inputs = self.signature.split(",")
        own = inputs[input] if inputs else "all"
        if own in ("all", "reduced"):
            return tuple(dim for dim in range(rank) if own == "reduced" and dim not in dims)
        return tuple(dim for dim, letter in enumerate(letters) if letter not in own)


def _public(name: str, variant: str = "", **options: Any) -> Operation:
    def invoke(module: Any, inputs: Sequence[Tensor], dims: Dims, **more: Any) -> Any:
        dim = dims[0] if len(dims) == 1 else dims
        return getattr(module, name)(*inputs, dim=dim, **options, **more)

    def native(inputs: Sequence[Tensor], dims: Dims) -> Any:
        return invoke(torch.linalg if name.startswith("vec") else torch, inputs, dims)

    return Operation(
        f"{name}.{variant}" if variant else name,
        lambda inputs, dims, out, backend: invoke(rr, inputs, dims, out=out, backend=backend),
        FAMILY[name],
        further_inputs=(None,) if name == "vecdot" else (),
        native=native,
        sibling=_SIBLINGS.get(f"{name}.{variant}"),
    )


def _masked(name: str) -> Operation:
    def call(inputs: Sequence[Tensor], dims: Dims, out: Any, backend: str) -> Any:
        return getattr(rr, name)(inputs[0], dims, where=inputs[1], out=out, backend=backend)

    return Operation(f"{name}.where", call, FLOATS, further_inputs=(torch.bool,))


def _cast(target: torch.dtype) -> Operation:
    return Operation(
        f"cast.{str(target).removeprefix('torch.')}",
        lambda inputs, dims, out, backend: rr.sum(
            inputs[0], dims, dtype=target, out=out, backend=backend
        ),
        CASTS[target],
        native=lambda inputs, dims: torch.sum(inputs[0], dims, dtype=target),
    )


def _long(name: str, dtype: torch.dtype, scale: int, dense: bool = False) -> Operation:
    """Each element 2^16 times over, for more than 2^32 in all.

    That is too many for the reference. But the repeats are a subtree, and scaling by a power of
    two is exact, so the result is `scale` times that of the elements taken once.
    """

    def call(inputs: Sequence[Tensor], dims: Dims, out: Any, backend: str) -> Any:
        x, function = inputs[0], getattr(rr, name)
        if backend == "reference":
            result = function(x, backend=backend) * scale
            return result if out is None else out.copy_(result)
        repeated = x[..., None].expand(*x.shape, _REPEATS)
        return function(repeated.contiguous() if dense else repeated, out=out, backend=backend)

    return Operation(f"{name}.{'dense' if dense else 'repeated'}", call, (dtype,))


LONG = (
    _long("argmax", torch.uint8, _REPEATS),
    _long("argmax", torch.uint8, _REPEATS, dense=True),
    _long("sum", torch.float32, _REPEATS),
    _long("nanmean", torch.float32, 1),
)


def public_operations() -> Iterator[Operation]:
    yield from map(_public, FAMILY)
    yield from (_public("vector_norm", name, ord=ord) for name, ord in NORM_ORDERS.items())
    yield _public("var", "population", correction=0)
    yield from map(_masked, MASKED)
    yield from map(_cast, CASTS)
    yield from LONG
