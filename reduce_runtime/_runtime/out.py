"""torch's rules for `out=`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch

from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import has_storage, is_addressed, reach_of
from reduce_runtime._warn import warn


def check(name: str, out: Tensors, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    if len(out) != len(dtypes):
        raise TypeError(f"{name}(): out must be {len(dtypes)} tensor(s), got {len(out)}")
    for tensor, dtype in zip(out, dtypes, strict=True):
        if tensor.device != device:
            raise RuntimeError(f"{name}(): out is on {tensor.device}, but must be on {device}")
        if tensor.dtype != dtype:
            raise RuntimeError(f"{name}(): out has dtype {tensor.dtype}, but must have {dtype}")
        if getattr(tensor, "read_only", False):
            raise RuntimeError(
                f"{name}(): an array that is written must be writable, in native byte order, "
                "with no negative stride"
            )
        if _overlaps_itself(tensor):
            raise RuntimeError(
                f"{name}(): several elements of out share one memory location (shape "
                f"{tuple(tensor.shape)}, strides {tensor.stride()}); pass out.clone()"
            )
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                f"{name}(): out is an inference tensor; write it under torch.inference_mode()"
            )
    if any(_share_memory(*pair) for pair in itertools.combinations(out, 2)):
        raise RuntimeError(f"{name}(): two tensors of out share memory; pass separate ones")


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Exactly, since the columns of one matrix make a good `out`. NumPy reads no element."""
    if not all(
        has_storage(x) and is_addressed(x) and x.untyped_storage().device.type != "meta"
        for x in (a, b)
    ):
        return a is b and a.numel() > 0
    mine, theirs = _extent(a), _extent(b)
    near = a.numel() and b.numel() and mine.start < theirs.stop and theirs.start < mine.stop
    return bool(near) and np.shares_memory(_addresses(a), _addresses(b))


def _addresses(x: torch.Tensor) -> np.ndarray:
    width = x.element_size()
    interface = {
        "version": 3,
        "data": (x.data_ptr(), True),
        "typestr": f"V{width}",
        "shape": tuple(x.shape),
        "strides": tuple(width * stride for stride in x.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    axes = sorted((s, n) for n, s in zip(tensor.shape, tensor.stride(), strict=True) if n > 1)
    reach, nested = 0, True
    for stride, size in axes:
        nested = nested and stride > reach
        reach += stride * (size - 1)
    if nested or tensor.numel() > reach + 1:
        return not nested
    # Interleaved axes may or may not collide: only listing the offsets tells.
    offsets = np.zeros(1, np.int64)
    for stride, size in axes:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return len(np.unique(offsets)) < len(offsets)


def _extent(tensor: torch.Tensor) -> range:
    start = tensor.data_ptr()
    return range(start, start + reach_of(tensor) * tensor.element_size())


def overlaps(out: Tensors, inputs: Tensors, same_is_safe: bool) -> bool:
    """Whether a kernel that writes `out` could change what it has yet to read."""
    for y in out:
        mine = _extent(y)
        for x in inputs:
            theirs = mine if x is y else _extent(x)
            if mine.start < theirs.stop and theirs.start < mine.stop:
                same = x is y or (mine, y.shape, y.stride()) == (theirs, x.shape, x.stride())
                if not (same and same_is_safe):
                    return True
    return False


def fill(name: str, out: Tensors, results: Tensors) -> tuple[torch.Tensor, ...]:
    """Copy finished results into `out`, resizing it as torch does."""
    for tensor, result in zip(out, results, strict=True):
        if tensor.shape != result.shape and hasattr(tensor, "source_array"):
            raise RuntimeError(
                f"{name}(): out is an array of shape {tuple(tensor.shape)}, but must have "
                f"{tuple(result.shape)}"
            )
    for tensor, result in zip(out, results, strict=True):
        if tensor.shape != result.shape:
            if tensor.numel():
                warn(
                    f"{name}(): out was resized from {tuple(tensor.shape)} to "
                    f"{tuple(result.shape)}; resize it to zero elements first to silence this"
                )
            tensor.resize_(result.shape)
    for tensor, result in zip(out, results, strict=True):
        tensor.copy_(result)
    return tuple(out)
