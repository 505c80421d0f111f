"""A launch's run-time values, as the words of `Geometry` in operands.muh."""

from __future__ import annotations

import struct

from reduce_backends.common.stages import Stage
from reduce_backends.musa.tiling import Tiling
from reduce_runtime.plugin import Axis, ceil_div


def divisor(size: int) -> tuple[int, int, int]:
    """The size, multiplier and shift with which `quotient` is exact below 2^63."""
    shift = (size - 1).bit_length()
    return size, ceil_div(1 << 63 + shift, size), shift


def pack(stage: Stage[Tiling]) -> bytes:
    launch, tiling = stage.launch, stage.tiling
    plan, variant, kept = launch.plan, tiling.variant, tiling.kept
    words = [
        *(launch.start, launch.length, launch.index_base, launch.unit),
        *(stage.elements, launch.count),
        *(plan.outputs, tiling.split.block, tiling.split.blocks),
        *(tiling.lanes.bit_length() - 1, tiling.groups.bit_length() - 1, tiling.steps),
        *(tiling.wide, tiling.deep, len(kept), len(plan.reduced)),
        *divisor(tiling.tiles),
        *divisor(tiling.vectors),
        *divisor(tiling.bands),
        *_axes(kept, variant.kept_axes),
        *_axes(plan.reduced, variant.reduced_axes),
        *launch.params,
        0,
    ]
    return struct.pack(f"{len(words)}Q", *(word % 2**64 for word in words))


def _axes(axes: tuple[Axis, ...], room: int) -> list[int]:
    words = [word for axis in reversed(axes) for word in (*divisor(axis.size), *axis.strides)]
    return words + [0] * (len(words) // len(axes) * (room - len(axes)))
