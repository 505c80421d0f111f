"""What the host tells the walk: records of 64-bit words."""

from __future__ import annotations

from typing import NamedTuple

#: How an operand lies along a vector: one element for all lanes, side by side, or apart.
SPLAT, DENSE, STRIDED = range(3)

#: An operand's *place* is the number of one of the call's tensors, or `~offset` in the workspace.
#: With this bit in the offset, it is in the thread's own part, and holds only the current tile.
PRIVATE = 1


class Options(NamedTuple):
    """What a pass is compiled for, beside its program."""

    #: Vectors run across the rows of a tile; otherwise along each row.
    across: bool
    #: Per input and output.
    kinds: tuple[int, ...]
    #: The vectors that a turn of the main loop takes.
    vectors: int
    #: It takes only the tile's slice of each row.
    sliced: bool = False
    #: A fold along rows takes as many at once as a vector has lanes.
    abreast: bool = False
    #: It asks for its dense operands ahead of their use.
    prefetches: bool = True


class Phase(NamedTuple):
    """The table is a phase after another, and then 0.

    A phase is followed by the number of tasks along each of its axes, and then by its passes. A
    tile's rows lie along the first axis. If rows are cut into blocks, the last axis counts those.
    """

    words: int  # up to the next phase
    tasks: int
    workers: int
    rank: int
    rows: int  # along the first axis
    tile_rows: int
    block: int  # 0 if a task takes whole rows
    private_at: int
    private_bytes: int
    # If each tile has a slice: the number of the first tensor of `Slices`, and whether they have an
    # order. The phase then ends with three strides for those tensors along each of its axes.
    slices: int = 0
    ordered: int = 0


class Pass(NamedTuple):
    """It is followed by the program's parameters, and then by lists with a word per operand.

    Those are the places, the strides that prefetching follows, the strides along a *run* (the
    row's innermost axis), and those along each axis of the phase. Last comes each of the row's
    other axes, innermost first, as a size and a list. Strides are in elements.
    """

    words: int  # up to the next pass
    function: int
    length: int  # elements in a row
    run: int
    outer_rank: int
    ahead: int  # how many strides ahead to prefetch
    elements: int  # the count that finish receives
    index_base: int


class Tile(NamedTuple):
    """One task. It is followed by its coordinate along each axis of the phase."""

    arguments: int
    workspace: int
    private: int  # it starts with the stack of a fold
    rank: int
    rows: int
    start: int  # the part of each row that the task takes
    stop: int
    slice_start: int
    slice_stop: int
    order: int  # as for `ordered_runs`
