"""The windows of a convolution, as strided views of its zero-padded input.

Images are tensors whose dims end in (image, channel, *sides), with one sweep for each side.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

#: The elements that are padded at a time. On the CPU they stay in a cache.
_CPU_SLAB, _DEVICE_SLAB = 1 << 20, 1 << 24


class Sweep(NamedTuple):
    """How windows move along one side."""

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


def last_dims(*index: Any) -> Any:
    """An index for the last dims of a tensor."""
    return ..., *index


def slab_size(x: Tensor) -> int:
    return _CPU_SLAB if x.is_cpu else _DEVICE_SLAB


def new_images(x: Tensor, sides: Sequence[int], channels_last: bool = False) -> Tensor:
    """An empty tensor like `x`, but with these sides."""
    *batch, channels = x.shape[: -len(sides)]
    if channels_last:
        return x.new_empty(*batch, *sides, channels).movedim(-1, -len(sides) - 1)
    return x.new_empty(*batch, channels, *sides)


def windows(
    x: Tensor, sweeps: Sequence[Sweep], counts: Sequence[int], channels_last: bool = False
) -> Tensor:
    """Dims end in (image, channel, *counts, *taps). It copies only to pad or to lay out."""
    rank, sizes = len(sweeps), [s.reach(count) for s, count in zip(sweeps, counts, strict=True)]
    inside = [
        slice(max(-sweep.before, 0), max(size - sweep.before, 0))
        for sweep, size in zip(sweeps, sizes, strict=True)
    ]
    x = x[last_dims(*inside)]
    if list(x.shape[-rank:]) != sizes or (channels_last and x.stride(-rank - 1) != 1):
        padded = new_images(x, sizes, channels_last).zero_()
        starts = zip([max(sweep.before, 0) for sweep in sweeps], x.shape[-rank:], strict=True)
        padded[last_dims(*[slice(start, start + size) for start, size in starts])] = x
        x = padded
    pairs = list(zip(sweeps, x.stride()[-rank:], strict=True))
    steps = *(a.stride * s for a, s in pairs), *(a.dilation * s for a, s in pairs)
    return x.as_strided(
        (*x.shape[:-rank], *counts, *(sweep.taps for sweep in sweeps)),
        (*x.stride()[:-rank], *steps),
    )


def flat_windows(elements: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """From the elements of each window along each side, those of each window in a flat image.

    The dims of each, and of the result, end in (window, tap).
    """
    places = elements[0]
    for within, size in zip(elements[1:], sizes[1:], strict=True):
        places = places[..., :, None, :, None] * size + within[..., None, :, None, :]
        places = places.flatten(-4, -3).flatten(-2)
    return places


def slabs(
    x: Tensor, sweeps: Sequence[Sweep], y: Tensor, channels_last: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """The windows of some images or of some rows of one, and the part of `y` that they give."""
    (down, *across), rank = sweeps, len(sweeps)
    images, _, height, *widths = y.shape[-rank - 2 :]
    row = math.prod([*x.shape[: -rank - 2], x.shape[-rank - 1], *map(Sweep.reach, across, widths)])
    rows = max(slab_size(x) // (row * down.stride), 1)
    step = max(rows // height, 1)
    for image in range(0, images, step):
        some, results = (t.narrow(-rank - 2, image, min(step, images - image)) for t in (x, y))
        for top in range(0, height, rows):
            part = results.narrow(-rank, top, min(rows, height - top))
            moved = down._replace(before=down.before - top * down.stride)
            yield windows(some, (moved, *across), part.shape[-rank:], channels_last), part
