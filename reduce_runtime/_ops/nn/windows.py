"""The windows of a convolution, as strided views of its zero-padded input.

Images are tensors whose dims end in (image, channel, row, column).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

#: The elements that are padded at a time. On the CPU they stay in a cache.
_CPU_SLAB, _DEVICE_SLAB = 1 << 20, 1 << 24


class Sweep(NamedTuple):
    """How windows move along the rows or the columns."""

    taps: int
    stride: int
    dilation: int
    #: The zeros before the first element. If negative, the elements that are skipped.
    before: int

    def reach(self, windows: int) -> int:
        """From the first element of the first window to the end of the last."""
        return (windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def phases(self, size: int) -> Iterator[tuple[slice, slice, Sweep]]:
        """The transpose. Elements that lie a stride apart are met by the same taps.

        Yields such elements, their taps in the flipped kernel, and their sweep over the windows.
        """
        common = math.gcd(self.stride, self.dilation)
        for first in range(min(self.stride, size)):
            # Where a window starts whose flipped tap k meets the first element.
            starts = [first + self.before - k * self.dilation for k in reversed(range(self.taps))]
            if taps := [k for k, start in enumerate(starts) if start % self.stride == 0]:
                yield (
                    slice(first, None, self.stride),
                    slice(taps[0], None, self.stride // common),
                    Sweep(len(taps), 1, self.dilation // common, -starts[taps[0]] // self.stride),
                )


def slab_size(x: Tensor) -> int:
    return _CPU_SLAB if x.is_cpu else _DEVICE_SLAB


def windows(x: Tensor, sweeps: Sequence[Sweep], counts: Sequence[int]) -> Tensor:
    """Dims end in (image, channel, row, column, tap's row, tap's column). It copies only to pad."""
    sizes = [sweep.reach(count) for sweep, count in zip(sweeps, counts, strict=True)]
    inside = [
        slice(max(-sweep.before, 0), max(size - sweep.before, 0))
        for sweep, size in zip(sweeps, sizes, strict=True)
    ]
    x = x[..., inside[0], inside[1]]
    if list(x.shape[-2:]) != sizes:
        padded = x.new_zeros((*x.shape[:-2], *sizes))
        top, left = (max(sweep.before, 0) for sweep in sweeps)
        padded[..., top : top + x.shape[-2], left : left + x.shape[-1]] = x
        x = padded
    pairs = list(zip(sweeps, x.stride()[-2:], strict=True))
    return x.as_strided(
        (*x.shape[:-2], *counts, *(sweep.taps for sweep in sweeps)),
        (*x.stride()[:-2], *(a.stride * s for a, s in pairs), *(a.dilation * s for a, s in pairs)),
    )


def slabs(x: Tensor, sweeps: Sequence[Sweep], y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The windows of some images or of some rows of one, and the part of `y` that they give."""
    (down, across), (images, _, height, width) = sweeps, y.shape[-4:]
    row = math.prod(x.shape[:-4]) * x.shape[-3] * across.reach(width) * down.stride
    rows = max(slab_size(x) // row, 1)
    step = max(rows // height, 1)
    for image in range(0, images, step):
        for top in range(0, height, rows):
            part = y[..., image : image + step, :, top : top + rows, :]
            moved = down._replace(before=down.before - top * down.stride)
            some = x[..., image : image + step, :, :, :]
            yield windows(some, (moved, across), part.shape[-2:]), part
