"""How an operand's part of a tile lies in the Unified Buffer. All strides here are in bytes."""

from __future__ import annotations

from typing import NamedTuple

import torch

from reduce_runtime.plugin import ceil_div

BLOCK_BYTES = 32
REPEAT_LANES = 64

# `Format` of device/tiling.h. Any other input is copied in as plain bits.
_FORMATS, COMPUTED = {torch.float16: 1, torch.bfloat16: 2}, 3


def round_up(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit


class Shape(NamedTuple):
    """A tile: `width` outputs by `depth` steps of the reduced index."""

    #: Lanes are [step][output] as in the RA pattern, and not [output][step] as in AR.
    columns: bool
    width: int
    depth: int
    #: The outputs form this many rows along a second kept axis. If there are several, the lanes
    #: are in the AR pattern and all sizes are powers of two.
    height: int = 1

    @property
    def across(self) -> int:
        """The outputs in one row."""
        return self.width // self.height

    @property
    def lanes(self) -> int:
        return round_up(self.width * self.depth, REPEAT_LANES)

    @property
    def slot(self) -> int:
        """The lanes for one value of each output."""
        return round_up(self.width, REPEAT_LANES)


class CopyAxes(NamedTuple):
    """The two axes along which a tile is copied."""

    outputs: int
    #: The size of the innermost reduced axis, whose elements are evenly spaced.
    run: int
    #: Whether there are other reduced axes, so that a tile may meet several runs.
    broken: bool
    start: int


class Input(NamedTuple):
    """In each row, element (output, step) is at `output * kept_pitch + step * step_pitch`."""

    bytes: int
    format: int
    #: That is already the order of the lanes, and they need no gather.
    direct: bool
    offset: int
    #: From one row of outputs to the next, or 0 if they all read the same elements.
    row_pitch: int
    kept_pitch: int
    step_pitch: int
    #: If not 0, each run starts this far after the last, and its steps count from there.
    run_pitch: int
    #: One burst covers the axis, gaps and all, so its pitch is its stride.
    kept_in_burst: bool
    step_in_burst: bool


class Output(NamedTuple):
    bytes: int
    offset: int
    #: `bytes` if the outputs are neighbours; else each has a block, for a burst of its own.
    pitch: int
    #: From one block's states to the next's, in the first launch of a split.
    block_stride: int


def computed_layout(offset: int) -> tuple[Input, int]:
    """For an input whose value is its offset. Nothing is copied, but no buffer may be empty."""
    return Input(8, COMPUTED, True, offset, 0, 0, 0, 0, False, False), BLOCK_BYTES


def input_layout(
    dtype: torch.dtype, down: int, kept: int, step: int, shape: Shape, axes: CopyAxes, offset: int
) -> tuple[Input, int]:
    """The layout with the longest bursts for an input of these strides, and its bytes."""
    size, width, depth = dtype.itemsize, shape.across, shape.depth
    outputs, run = min(width, axes.outputs), min(depth, axes.run)
    if outputs == 1:
        kept = 0

    def line(count: int, stride: int) -> int:
        return round_up((count - 1) * stride + size, BLOCK_BYTES)

    span = (outputs - 1) * kept + (run - 1) * step + size
    across = 0 < kept <= BLOCK_BYTES and not 0 < step <= kept
    burst = outputs * kept if across else run * step
    run_pitch = 0
    if not axes.broken and burst < BLOCK_BYTES and span <= 4 * outputs * run * size:
        # Short rows or few columns, close together: the whole tile is one burst.
        kept_pitch, step_pitch, in_burst = kept, step, (True, True)
        total = line(depth, step) + (width - 1) * kept
    elif across:
        repeated = not step and not axes.broken
        kept_pitch, step_pitch = kept, 0 if repeated else line(width, kept)
        in_burst = (True, repeated)
        total = (depth - 1) * step_pitch + line(width, kept)
    else:
        close = step <= BLOCK_BYTES
        step_pitch = step if close else BLOCK_BYTES
        row = line(depth, step_pitch)
        # A burst must start a block of the buffer.
        starts = (axes.run * step_pitch, axes.start * step_pitch, depth * step_pitch)
        if axes.broken and (not step or any(start % BLOCK_BYTES for start in starts)):
            run_pitch = line(run, step_pitch)
            row = (ceil_div(depth - 1, run) + 1) * run_pitch
        kept_pitch, in_burst = row if kept else 0, (not kept, close)
        total = (width - 1) * kept_pitch + row

    row_pitch = round_up(total, BLOCK_BYTES) if down and shape.height > 1 else 0
    total += (shape.height - 1) * row_pitch
    minor, major = (kept_pitch, step_pitch) if shape.columns else (step_pitch, kept_pitch)
    minors, majors = (width, depth) if shape.columns else (depth, width)
    direct = (
        (size == 4 or dtype in _FORMATS)
        and not run_pitch
        and (minors == 1 or minor == size)
        and (majors == 1 or major == minors * size)
        and (shape.height == 1 or row_pitch == width * depth * size)
    )
    pitches = row_pitch, kept_pitch, step_pitch, run_pitch
    layout = Input(size, _FORMATS.get(dtype, 0), direct, offset, *pitches, *in_burst)
    # A broadcast input has few bytes, but Gather wants a repeat of them, and a block for each
    # further repeat.
    gathered = 4 * REPEAT_LANES + (shape.lanes // REPEAT_LANES - 1) * BLOCK_BYTES
    return layout, round_up(max(total, shape.lanes * size if direct else gathered), BLOCK_BYTES)


def output_layout(
    dtype: torch.dtype, kept: int, block_stride: int, shape: Shape, offset: int
) -> tuple[Output, int]:
    size = dtype.itemsize
    # Each row is a burst, and a burst must start a block of the buffer.
    dense = kept == size and (shape.height == 1 or shape.across * size % BLOCK_BYTES == 0)
    pitch = size if dense or shape.width == 1 else BLOCK_BYTES
    total = max(4 * shape.slot, round_up(shape.width * pitch, BLOCK_BYTES))
    return Output(size, offset, pitch, block_stride), total
