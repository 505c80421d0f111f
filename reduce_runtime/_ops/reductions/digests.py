"""A tensor's digest: a sum, and so in no order, of a mix of each element's bits with its place."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._ops.core.arrays import as_tensor
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.reduction_op import Reduce
from reduce_runtime._ops.reductions.custom import record_of
from reduce_runtime._reduction import Reduction, accumulator
from reduce_runtime._runtime.memory import as_bits
from reduce_runtime.scalar import Scalar, where
from reduce_runtime.scalar._ir import LOAD_TYPES

#: Odd, so each product can be undone. Records store digests, so these never change.
_PLACE, _FAR_PLACE = 0x9E3779B9 - 2**32, 0x6A09E667
#: A shift and a factor for each round. The factors are from the hash-prospector project.
_ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 0x7FEB352D))
#: Up to so many elements, the place of each word fits 32 bits.
_NEAR = 2**31
#: Kernels load these as integers. Without its sign, a NaN is greater than this.
_LAST_NUMBER = {torch.float8_e4m3fn: 0x7E, torch.float8_e5m2: 0x7C}


def _stirred(x: Scalar, shift: int) -> Scalar:
    return x ^ ((x >> shift) & (2 ** (32 - shift) - 1))


def _compute(dtype: torch.dtype) -> torch.dtype:
    wide = accumulator(dtype)
    return torch.int32 if wide is torch.int64 and dtype.itemsize < 8 else wide


@functools.cache
def definition(far: bool, last_number: int | None) -> Reduce:
    """Vector units multiply 32 bits much faster than 64, so there are two sums of 32."""

    def lift(x: Scalar, index: Scalar) -> tuple[Scalar, Scalar]:
        bits = x.bitcast() if x.type.is_float else x
        bits = where((bits & 127) > last_number, -1, bits) if last_number else bits
        words, terms = [bits, bits >> 32] if bits.dtype is torch.int64 else [bits], []
        for number, word in enumerate(words):
            mixed = word.to(torch.int32) + (index.to(torch.int32) * len(words) + number) * _PLACE
            if far:
                mixed += (index.to(torch.int64) * len(words) >> 32).to(torch.int32) * _FAR_PLACE
            for shift, factor in _ROUNDS:
                low = _stirred(mixed, shift)
                mixed = low * factor
            terms.append((low, _stirred(mixed, 16)))
        return functools.reduce(combine, terms)

    def combine(a: Any, b: Any) -> tuple[Scalar, Scalar]:
        return a[0] + b[0], a[1] + b[1]

    def finish(sums: Any) -> Scalar:
        return (sums[1].to(torch.int64) << 32) | (sums[0].to(torch.int64) & (2**32 - 1))

    functions: dict[str, Any] = {"lift": lift, "combine": combine, "finish": finish}
    return record_of(Reduction(name="digest", identity=(0, 0), dtype=_compute, **functions))


def sum_of(x: Tensor, backend: str | None = None) -> Tensor:
    """One int64 on its device, which is not waited for."""
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    operation = definition(x.numel() > _NEAR, _LAST_NUMBER.get(x.dtype))
    x = x if x.dtype in LOAD_TYPES else as_bits(x)
    return apply(operation, (x,), None, False, None, (), None, backend)[0]


@functools.lru_cache(maxsize=1024)
def outline(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def digest_texts(texts: Sequence[object]) -> str:
    return hashlib.sha256(" ".join(map(str, texts)).encode(errors="replace")).hexdigest()[:16]


def digest(tensor: Tensor, *, backend: str | None = None) -> str:
    """16 hex digits that depend on the dtype, the shape, and each element's bits and place.

    They do not depend on the layout, the device or the sharding, and all NaNs count as one. A
    digest finds accidents. It is no defence against forgery, since a collision is easy to make.
    """
    if isinstance(tensor, np.ndarray):
        tensor = as_tensor(tensor)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"digest(): takes a tensor, not {type(tensor).__name__}")
    for kind in ("meta", "nested", "quantized"):
        if getattr(tensor, f"is_{kind}"):
            raise NotImplementedError(f"digest(): takes no {kind} tensor")
    x = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    return digest_texts([outline(x.dtype, x.shape), int(sum_of(x, backend))])
