"""What maps and folds share: finding a tile's elements, and moving vectors of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from reduce_kernels.llvm.builder import CACHE_LINE, PAGE, WORD, Code, Int, Number, Record, moved
from reduce_kernels.llvm.frame import Axes, ordered_runs, runs
from reduce_kernels.llvm.fused.table import DENSE, PRIVATE, SPLAT, Pass, Tile
from reduce_kernels.llvm.vectors import Vectors


class Window(NamedTuple):
    """The lanes of a vector whose elements exist. It may reach past either end, or be empty."""

    start: Number
    stop: Number
    mask: ir.Value = None


class Operands(Vectors):
    """The inputs and then the outputs of a pass. Here, strides are in bytes.

    One of `Program.offset_inputs` is walked as bytes from address 0, so its address is its value.
    """

    def __init__(self, code: Code, header: Int, tile: Int) -> None:
        self.header, self.tile = Record(Pass, header), Record(Tile, tile)
        super().__init__(code, self.header.after)
        self.across, self.kinds, self.items, self.sliced, _, self.prefetches = code.module.options
        self.dtypes = self.program.inputs + self.program.outputs
        self.offsets = self.program.offset_inputs
        self.widths = [1 if k in self.offsets else d.itemsize for k, d in enumerate(self.dtypes)]
        self.rows, self.start = self.tile.rows, self.tile.start
        self.stop = code.min(self.tile.stop, self.header.length)
        if self.sliced:
            self.start, self.stop = self.tile.slice_start, self.tile.slice_stop

        size = WORD * len(self.dtypes)
        places = self.header.after + WORD * len(self.params)
        axes = places + 3 * size
        self._outer = Axes(axes + size * self.tile.rank, len(self.dtypes))
        self.ahead = [stride * self.header.ahead for stride in self._strides(places + size)]
        run, rows = self._strides(places + 2 * size), self._strides(axes)
        #: From one lane to the next, from one element of a run to the next, and between rows.
        self.lane_strides: list[Number] = [
            {SPLAT: 0, DENSE: self.widths[k]}.get(self.kinds[k], stride)
            for k, stride in enumerate(rows if self.across else run)
        ]
        self.run_strides = run if self.across else self.lane_strides
        self.row_strides = rows

        def advance(axis: Int, offsets: list[Int]) -> list[Int]:
            coordinate = code.load(self.tile.after, axis)
            return moved(offsets, self._strides(axes + size * axis), coordinate)

        offsets = code.carry(0, self.tile.rank, [0] * len(self.dtypes), advance)
        self.origins = [
            offset if k in self.offsets else self._locate(code.load(places, k), offset)
            for k, offset in enumerate(offsets)
        ]

    def _strides(self, at: Int) -> list[Int]:
        return [self.code.load(at, k) * width for k, width in enumerate(self.widths)]

    def _locate(self, place: Int, offset: Int) -> Int:
        code, tile = self.code, self.tile
        tensor = code.load(tile.arguments, code.max(place, 0))
        shared = code.select(place < 0, tile.workspace + ~place, tensor) + offset
        private = (place < 0) & (~place & PRIVATE != 0)
        return code.select(private, tile.private + (~place - PRIVATE), shared)

    @contextlib.contextmanager
    def runs(self) -> Iterator[tuple[Int, Int, list[Int]]]:
        """Where each run starts and stops within the row, and its addresses in the first row."""
        code, run, ahead = self.code, self.header.run, list(self.ahead)
        if self.sliced:  # its rows have one axis
            with ordered_runs(self.start, self.stop, run, self.tile.order) as (first, end, place):
                yield first, end, moved(self.origins, self.run_strides, place)
            return
        zeros = [code.constant(0)] * len(self.dtypes)
        with runs(self.start, self.stop, run) as (first, end):
            number, skipped = divmod(first, run)
            offsets = code.branch(
                self.header.outer_rank == 0,
                lambda: zeros,
                lambda: self._outer.locate(zeros, number),
            )
            starts = [
                at + n * w for at, n, w in zip(self.origins, offsets, self.widths, strict=True)
            ]
            addresses = moved(starts, self.run_strides, skipped)
            # Prefetching that follows runs goes on from a tile's last to the next tile's first.
            wraps = (self.header.ahead == 1) & (end == self.header.length)
            for k, next_tile in enumerate(moved(self.origins, self.row_strides, self.rows)):
                wrapped = code.select(ahead[k] == 0, 0, next_tile - addresses[k])
                self.ahead[k] = code.select(wraps, wrapped, ahead[k])
            yield first, end, addresses

    def sweep(self, width: Int, body: Callable[[Int, Window | None], None]) -> None:
        """`body(lane, window)` for each vector of `width` elements. Only the last has a window."""
        code, whole = self.code, width & -self.lanes
        with code.when(whole > 0), code.loop(whole, self.lanes) as lane:
            body(lane, None)
        with code.when(whole < width):
            body(whole, Window(0, width - whole))

    def mask(self, window: Window | None) -> ir.Value:
        if window is None or window.mask:
            return window and window.mask
        below = self.first(window.stop)
        if isinstance(window.start, int):
            return below
        return self.builder.and_(below, self.builder.not_(self.first(window.start)))

    def prefetch(self, k: int, address: Int, vectors: int = 1) -> None:
        if self.prefetches and self.kinds[k] == DENSE and k not in self.offsets:
            for line in range(0, vectors * self.lanes * self.dtypes[k].itemsize, CACHE_LINE):
                self.code.prefetch(address + self.ahead[k] + line)

    def fetch(self, k: int, address: Int, window: Window | None = None) -> ir.Value:
        """A vector of input `k`. Lanes outside the window are 0, and so cannot overflow."""
        code, dtype, kind = self.code, self.dtypes[k], self.kinds[k]
        if k in self.offsets:
            offsets = self.builder.add(self.spread(address), self.multiples(self.lane_strides[k]))
            return self.zero_outside(offsets, self.mask(window))
        if kind == SPLAT:
            return self.element(address, dtype)
        if kind == DENSE and (window is None or self.target.masks_loads(dtype.itemsize)):
            return self.elements(address, dtype, self.mask(window))
        size, source = self.lanes * dtype.itemsize, code.var(address)
        staged: Any = contextlib.nullcontext()
        if window and kind == DENSE:
            # A vector within one page cannot fault if one of its elements exists.
            absent = (code.constant(window.start) >= self.lanes) | (code.constant(window.stop) <= 0)
            staged = code.when(absent | ((address & PAGE - 1) > PAGE - size))
        with staged:
            source.set(code.allocate(size))
            self.copy_lanes(k, window, source.now(), dtype.itemsize, address, self.lane_strides[k])
        bits = self.read_bits(source, self.bits(dtype.itemsize))
        return self.widen(self.zero_outside(bits, self.mask(window)), dtype)

    def put(self, k: int, address: Int, result: ir.Value, window: Window | None = None) -> None:
        dtype = self.dtypes[k]
        if self.kinds[k] == DENSE and (window is None or self.target.has_masks):
            return self.write(address, result, dtype, self.mask(window))
        code, buffer = self.code, self.code.allocate(self.lanes * dtype.itemsize)
        whole = code.constant(window.stop if window and self.kinds[k] == DENSE else 0) >= self.lanes
        self.write(code.select(whole, address, buffer), result, dtype)
        with code.when(~whole):
            self.copy_lanes(k, window, address, self.lane_strides[k], buffer, dtype.itemsize)

    def copy_lanes(
        self, k: int, window: Window | None, to: Int, to_step: Number, at: Int, step: Number
    ) -> None:
        code, type = self.code, ir.IntType(8 * self.dtypes[k].itemsize)
        start, stop, _ = window or Window(0, self.lanes)
        start, stop = code.max(code.constant(start), 0), code.min(code.constant(stop), self.lanes)
        at_once = 1 if window else 4
        with code.when(start < stop), code.loop(stop, at_once, start) as first:
            for lane in (first + n for n in range(at_once)):
                code.write(to + lane * to_step, code.read(at + lane * step, type))
