"""Logical values laid out in memory, with guard bytes around and between them."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from reduce_conformance.bits import from_raw, raw

_GUARD_BYTES = 512
_Shape = tuple[int, ...]


def _nested(shape: _Shape, order: Sequence[int] = (), step: int = 1, gap: int = 0) -> _Shape:
    """Strides for dims that lie in `order`, outermost first, with a gap after each run."""
    strides = [0] * len(shape)
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step = step * max(shape[dim], 1) + gap
    return tuple(strides)


#: Each layout's strides in elements.
LAYOUTS: dict[str, Callable[[_Shape], _Shape]] = {
    "contiguous": _nested,
    "transposed": lambda shape: _nested(shape, range(len(shape))[::-1]),
    "channels-last": lambda shape: _nested(shape, (0, *range(2, len(shape)), 1)),
    "stepped": lambda shape: _nested(shape, step=3, gap=1),
    "sliced": lambda shape: _nested(shape, gap=3),
    "expanded": lambda shape: (0, *_nested(shape[1:])),
    "overlapping": lambda shape: (1,) * len(shape),
    # One element past an aligned address.
    "unaligned": _nested,
    # In host memory the next byte cannot be read, so even a read that is discarded shows.
    "fenced": _nested,
    # The first dim reaches past 2^32 bytes.
    "far": _nested,
}
#: In these, elements share memory.
SHARING = {"expanded", "overlapping"}
#: The dims that a layout needs, if any.
_LEAST_RANK = {"channels-last": 2, "far": 1}


def representable(values: Tensor, layout: str) -> Tensor:
    """Values that the layout can hold: where elements share memory, they become equal."""
    if layout not in SHARING:
        return values
    shape = tuple(values.shape)
    return from_raw(
        raw(values.contiguous().as_strided(shape, LAYOUTS[layout](shape))), values.dtype
    )


def _before_a_fence(size: int) -> Tensor:
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, pages + mmap.PAGESIZE)
    buffer = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=pages - size)
    fence = ctypes.c_void_p(buffer.data_ptr() + size)
    if ctypes.CDLL(None, use_errno=True).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0):
        raise OSError(ctypes.get_errno(), "cannot protect a guard page")
    return buffer


class Guarded:
    """`tensor` holds the values on a device, and every other byte of its storage is `guard`."""

    def __init__(self, values: Tensor, layout: str, guard: int, device: torch.device) -> None:
        self._shape, self._dtype, width = tuple(values.shape), values.dtype, values.element_size()
        strides = LAYOUTS[layout](self._shape)
        self._byte_strides = tuple(stride * width for stride in strides)
        self._start = _GUARD_BYTES + (width if layout == "unaligned" else 0)
        last = sum((n - 1) * s for n, s in zip(self._shape, self._byte_strides, strict=True))
        end = self._start + (last + width if values.numel() else 0)
        if layout == "fenced" and device.type == "cpu":
            host = _before_a_fence(end)
        else:
            host = torch.empty(end + _GUARD_BYTES, dtype=torch.uint8)
        host.numpy()[:] = guard
        self._elements(host.numpy())[...] = raw(values)
        self._before = host.numpy().copy()
        self._buffer = host.to(device)
        typed = self._buffer.view(self._dtype)
        self.tensor = typed.as_strided(self._shape, strides, self._start // width)

    def _elements(self, memory: np.ndarray) -> np.ndarray:
        opaque = f"V{self._dtype.itemsize}"
        return np.ndarray(self._shape, opaque, memory, self._start, self._byte_strides)

    def refill(self, other: Guarded) -> Guarded:
        """Take the bytes of another with the same size and layout, and keep this memory."""
        self._buffer.copy_(other._buffer)
        self._before = other._before
        return self

    def read(self) -> Tensor:
        return from_raw(self._elements(self._buffer.cpu().numpy()), self._dtype)

    def stray_write(self, writable: bool) -> int | None:
        """The offset from the first element of a byte that changed and should not have."""
        after = self._buffer.cpu().numpy().copy()
        if writable:
            self._elements(after)[...] = self._elements(self._before)
        changed = np.flatnonzero(after != self._before)
        return int(changed[0]) - self._start if len(changed) else None


class Far:
    """Values spread over 4 GiB. It has no guards, so that a host touches only a few pages."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        shape = tuple(values.shape)
        step = 2**32 // values.element_size() // max(shape[0] - 1, 1) + 4096
        strides = (step, *_nested(shape[1:]))
        self.tensor = torch.empty_strided(shape, strides, dtype=values.dtype, device=device)
        for target, source in zip(self.tensor, values, strict=True):
            target.copy_(source)

    def read(self) -> Tensor:
        return torch.stack([row.cpu() for row in self.tensor])

    def stray_write(self, writable: bool) -> None:
        return None


def place(values: Tensor, layout: str, guard: int, device: torch.device) -> Guarded | Far:
    if values.ndim < (least := _LEAST_RANK.get(layout, 0)):
        raise ValueError(f"the layout {layout} needs {least} or more dims, not {values.ndim}")
    return Far(values, device) if layout == "far" else Guarded(values, layout, guard, device)
