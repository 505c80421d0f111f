"""What the host tells the driver, and what the driver keeps: records of 64-bit words.

The table is a Table, a Tiling, the Offsets, the Passes, an Operand for each input and output, the
program's parameters, and two lists of axes. Strides and offsets are in bytes.
"""

from __future__ import annotations

from typing import NamedTuple

from reduce_kernels.llvm.builder import Code, Int, Number, Record
from reduce_kernels.llvm.frame import Axes

#: A fold turns this many neighbouring elements into one state, in registers.
FOLD = 8


class Table(NamedTuple):
    """One launch. A *tile* is the outputs that are reduced together: layers of lanes."""

    state_bytes: int
    inputs: int
    operands: int
    consumes: int
    pushes: int  # the outputs are the rows of a caller's stack
    start: int
    length: int  # a push may take fewer
    slice: int  # elements in one step of the outermost reduced axis, if it pushes
    index_base: int
    unit: int
    total: int  # the count that finish receives
    lanes: int  # of the whole launch
    layers: int
    pads: int  # the ragged end of a row may be padded to a power of two
    reduced_at: int  # with a stride for each operand
    kept_at: int  # in tiles, with a stride for each operand, and the lanes and layers of a step


class Tiling(NamedTuple):
    """The host's choices. None changes a bit."""

    workers: int
    ahead: int  # about how far ahead to prefetch
    lane_axis: int  # in `Plan.kept`; layers lie along the axis before it
    lanes: int
    chunk: int  # the most elements of one output that pass through the work buffer at once
    layers: int = 1
    columns: int = False  # vectors run across lanes; otherwise along the reduced axis
    piece: int = 0  # the most that are copied at once, where vectors run along the reduced axis
    dense: int = False  # long runs of the reduced axis can be read in place
    streams: int = 1  # places that a fold along the reduced axis reads from by turns
    along: int = False  # columns prefetch along their own rows, and not in later ones
    # A transposed view is first folded into states of `prefold` elements; see `transposed`.
    prefold: int = 0
    line: int = 0  # elements in a line
    lines: int = 0  # lines that lie side by side in memory
    band: int = 0  # lines that one task takes
    windows: int = 0  # windows of `prefold` elements that one task takes
    tiles: int = 1
    block: int = 0  # the most of an output's elements that one task takes, or 0 for all


class Offsets(NamedTuple):
    """Where buffers lie: first within a worker's part of the workspace, then within the whole."""

    folded: int
    work: int
    slots: int
    carries: int
    slot_bytes: int
    worker_bytes: int
    cuts: int
    scratch: int
    prefolded: int


class Passes(NamedTuple):
    """The addresses of the program's functions in `passes`, or 0 for those that go uncalled."""

    lift: int
    merge: int
    finish: int
    fold_columns: int
    fold_rows: int
    halve: int
    fold_padded: int
    resume: int
    move: int
    fold_skewed: int
    keep_blocks: int


class Operand(NamedTuple):
    width: int  # bytes in an element
    span: int  # bytes from the first element to the end of the last
    slice_stride: int
    lane_stride: int
    layer_stride: int
    staging_at: int
    read_ahead: int  # how far ahead to prefetch when reading rows in place
    copy_ahead: int  # and when copying


class Call(NamedTuple):
    table: int
    workspace: int
    addresses: int  # of each operand's first element
    # The call's elements stand at tree positions from `position` on. The caller's stack holds
    # those from `origin` up to there. Both are 0 unless the launch pushes.
    origin: int
    position: int
    stop: int
    short: int  # steps of the outermost reduced axis that the inputs lack
    cuts: int  # how many blocks the range is split into


class Place(NamedTuple):
    """The start of a worker's part of the workspace. A Cursor for each operand follows."""

    table: int
    call: int
    tile: int
    lanes: int
    layers: int
    width: int  # lanes, rounded up to whole vectors
    folded_start: int  # the positions whose states are in the buffer `Offsets.folded`
    folded_stop: int


class Cursor(NamedTuple):
    """Where a worker stands in one operand. Passes read and write through all but `tile`."""

    tile: int
    address: int
    row_stride: int
    layer_stride: int
    ahead: int  # from what is being read to what will be soon


def records(table: Int) -> list[Record]:
    """The Table at this address, and its Tiling, Offsets and Passes."""
    chain = [Record(Table, table)]
    for layout in (Tiling, Offsets, Passes):
        chain.append(Record(layout, chain[-1].after))
    return chain


class Worker:
    """Typed access to all that can be reached from a Place."""

    def __init__(self, code: Code, address: Int) -> None:
        self.code, self.vector, self.place = code, code.module.target.vector, Record(Place, address)
        self.table, self.tiling, self.offsets, self.passes = records(self.place.table)
        self.call = Record(Call, self.place.call)

    def operand(self, k: Number) -> Record:
        return Record(Operand, self.passes.after, k)

    def cursor(self, k: Number) -> Record:
        return Record(Cursor, self.place.after, k)

    def end(self, k: Int) -> Int:
        """The address after input `k`'s last element."""
        operand, base = self.operand(k), self.code.load(self.call.addresses, k)
        return base + operand.span - self.call.short * operand.slice_stride

    def reduced(self, k: Number = 0) -> Axes:
        return Axes(self.table.at + self.table.reduced_at, self.table.operands, [k])

    def locate(self, k: Int, element: Int) -> Int:
        """The address in input `k` of one element of the tile's first output."""
        return self.reduced(k).locate([self.cursor(k).tile], element)[0]

    def run(self, name: str, *arguments: Number) -> None:
        """Call one of the program's passes."""
        self.code.call(getattr(self.passes, name), self.place.at, *arguments)
