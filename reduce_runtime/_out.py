"""torch's rules for `out=`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from reduce_runtime._backend import Tensors
from reduce_runtime._warn import warn


def check(name: str, out: Tensors, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    if len(out) != len(dtypes):
        raise TypeError(f"{name}(): out must be {len(dtypes)} tensor(s), got {len(out)}")
    for tensor, dtype in zip(out, dtypes, strict=True):
        if tensor.device != device:
            raise RuntimeError(f"{name}(): out is on {tensor.device}, but must be on {device}")
        if tensor.dtype != dtype:
            raise RuntimeError(f"{name}(): out has dtype {tensor.dtype}, but must have {dtype}")
        if _overlaps_itself(tensor):
            raise RuntimeError(
                f"{name}(): several elements of out share one memory location (shape "
                f"{tuple(tensor.shape)}, strides {tensor.stride()}); pass out.clone()"
            )
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                f"{name}(): out is an inference tensor; write it under torch.inference_mode()"
            )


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
    if tensor.is_contiguous():
        return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
    last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def writable(out: Tensors, shape: tuple[int, ...], inputs: Tensors) -> bool:
    """Whether a kernel may write straight into `out` while it reads the inputs."""
    others = [_extent(input) for input in inputs]
    for tensor in out:
        if tensor.shape != shape or tensor.is_conj() or tensor.is_neg():
            return False
        mine = _extent(tensor)
        if any(mine.start < other.stop and other.start < mine.stop for other in others):
            return False
        others.append(mine)
    return True


def fill(name: str, out: Tensors, results: Tensors) -> tuple[torch.Tensor, ...]:
    """Copy finished results into `out`, resizing it as torch does."""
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
