"""What the host tells the walk. Sizes are in elements, and strides and offsets in bytes.

The table holds a `Table`, an `Operand` for each input and output, the program's parameters and the
lists of axes. Such a list holds (size, stride) pairs, innermost first.
"""

from __future__ import annotations

from typing import NamedTuple

#: The most rows in a tile.
MOST_ROWS = 128
#: A wide tile has up to `MOST_COLUMNS` columns, in strips of a cache line of float32. A panel holds
#: `PANEL` elements of each, which is half of a first-level cache.
MOST_COLUMNS, STRIP, PANEL = 128, 16, 32


class Table(NamedTuple):
    fold: int  # addresses of the program's loops
    finish: int
    params_at: int
    inputs: int
    operands: int
    start: int
    length: int
    index_base: int
    total: int  # what finish is told of the length
    rows: int
    columns: int
    # A task takes this many rows and columns, and folds them `depth` elements at a time.
    task_rows: int
    task_columns: int
    depth: int
    tile_columns: int
    strip: int  # a tile's columns are folded in multiples of this many
    unit: int  # the elements that a counter counts as one: 1, or `PANEL`
    tasks: int
    workers: int
    # A worker's memory starts with a Cursor for each operand.
    worker_bytes: int
    counters_at: int
    counter_bytes: int  # of one tile
    # If each batch has a slice: the number of the first tensor of `Slices`, and whether they have
    # an order. At `slices_at` is a list of the batch's axes, with three strides for those tensors.
    slices: int
    ordered: int
    slices_at: int


#: The three ways through a contraction.
ROWS, COLUMNS, REDUCED = range(3)


class Operand(NamedTuple):
    """An operand's share of a tile is some *lines*. Vectors run along a line."""

    tensor: int  # its number in the call
    copy: int  # address of the loop that moves lines to or from its buffer
    width: int  # of an element
    buffer_width: int
    staged: int  # it is copied to its buffer once for all the tiles of a task
    # Which of the three ways leads from line to line, and which along a line.
    across: int
    along: int
    # Lists of axes.
    batch_at: int
    across_at: int
    along_at: int
    # In a worker's memory: the buffer, whose lines are `pitch` apart, and each line's offset.
    buffer_at: int
    pitch: int
    offsets_at: int
    # How far on to prefetch, by what is folded next: another tile, `depth` or task.
    next_tile: int
    next_depth: int
    next_task: int


class Cursor(NamedTuple):
    """Where an operand's share of the present tile is: in the tensor, or in its buffer."""

    address: int
    pitch: int
    ahead: int  # how far on to prefetch
    base: int  # of the task's batch in the tensor
    listed: int  # the line that the offsets start with


class Reading(NamedTuple):
    """All that shapes `fold`, beside the program."""

    #: Each input's `Operand.across` and `Operand.along`.
    ways: tuple[tuple[int, int], ...]
    #: Lift runs along the reduced axis, which saves shuffles if there are few rows.
    dots: bool
    #: The tile is wide, and is folded by `panels`.
    panels: bool = False


def is_staged(across: int, along: int, panels: bool) -> bool:
    """Whether an input is widened into its buffer, where elements of rows are cheap to broadcast.

    A wide tile uses each element of a row so often that it can read dense rows where they lie.
    """
    return along == ROWS or (across == ROWS and not panels)
