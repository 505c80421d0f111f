"""Tensors as bits: digests, equality, and what to say when two differ."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._catalogue import dtype_name


def raw(tensor: Tensor) -> np.ndarray:
    """A CPU tensor's elements as opaque bytes, which no NaN or missing NumPy dtype can upset."""
    if tensor.dtype == torch.bool:
        tensor = tensor.view(torch.uint8)  # a copy of bools would turn any nonzero byte into 1
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor)
    data = dense.view(torch.uint8).numpy()
    return data.view(f"V{tensor.element_size()}").reshape(tuple(tensor.shape))


def from_raw(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(array.size, dtype=dtype)
    tensor.view(torch.uint8).numpy().view(array.dtype).reshape(array.shape)[...] = array
    return tensor.view(array.shape)


def as_real(tensor: Tensor) -> Tensor:
    """A real tensor: a complex one gains a last dim of two."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def words(tensor: Tensor) -> np.ndarray:
    """The bits of each real part, as unsigned integers."""
    real = as_real(tensor)
    return raw(real).view(f"u{real.element_size()}")


def digest(outputs: Sequence[Tensor]) -> str:
    """16 hex digits that stand for the outputs' dtypes, shapes and bits."""
    state = hashlib.sha256()
    for output in outputs:
        state.update(f"{dtype_name(output.dtype)}{list(output.shape)}".encode())
        array = words(output)
        state.update(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return state.hexdigest()[:16]


def _ordinal(word: int, width: int) -> int:
    """A float's place in the order of all floats, where -0.0 and +0.0 are neighbours."""
    sign = 1 << (width - 1)
    return sign - word - 1 if word & sign else word


def difference(
    expected: Sequence[Tensor], actual: Sequence[Tensor], labels: Sequence[str] = ()
) -> str | None:
    """The first element whose bits differ, in words, or None."""
    for number, (want, got) in enumerate(zip(expected, actual, strict=True)):
        label = labels[number] if labels else f"result {number}" if len(expected) > 1 else "result"
        if (want.dtype, want.shape) != (got.dtype, got.shape):
            return (
                f"{label}: expected {want.dtype} {list(want.shape)}, "
                f"actual {got.dtype} {list(got.shape)}"
            )
        wanted, gotten = words(want), words(got)
        wrong = np.argwhere(wanted != gotten)
        if not len(wrong):
            continue
        at, width = tuple(wrong[0].tolist()), 8 * wanted.itemsize
        a, b = int(wanted[at]), int(gotten[at])
        x, y = as_real(want)[at].item(), as_real(got)[at].item()
        if x != x or y != y:
            distance = "NaN has no distance in ulp"
        elif isinstance(x, float):
            distance = f"{abs(_ordinal(a, width) - _ordinal(b, width)):,} ulp apart"
        else:
            distance = f"{abs(x - y):,} apart"
        others = f"; {len(wrong):,} of {wanted.size:,} differ" if wanted.size > 1 else ""
        later = zip(
            labels[number + 1 :], expected[number + 1 :], actual[number + 1 :], strict=False
        )
        also = ", ".join(name for name, *pair in later if digest(pair[:1]) != digest(pair[1:]))
        others += also and f"; also wrong: {also}"
        return (
            f"{label}{list(at) or ''}: expected 0x{a:0{width // 4}x} ({x!r}), "
            f"actual 0x{b:0{width // 4}x} ({y!r}), {distance}{others}"
        )
    return None
