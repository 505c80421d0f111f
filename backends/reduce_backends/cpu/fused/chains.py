"""Turning a chain into one phase, whose temporaries hold a tile and not a whole tensor."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import torch

from reduce_backends.cpu.fused import tiling
from reduce_backends.cpu.fused.table import TableWriter, copying, dense
from reduce_backends.cpu.fused.tiling import SINGLE, Job, Tiles, size_of
from reduce_kernels.llvm.fused.maps import map_tile
from reduce_kernels.llvm.fused.transposes import transpose_tile
from reduce_runtime.plugin import Chain, Launch, Link, Slices

#: Strides and a place.
Operand: TypeAlias = "tuple[tuple[int, ...], int]"

#: A fold over runs shorter than this is faster if they are first copied together.
JOINED_RUN = 256


def add_chain(writer: TableWriter, chain: Chain, workers: int) -> None:
    """A phase for as many of the first links as gain by it, and phases for each of the rest."""
    links, tensors = chain.links, chain.inputs + chain.outputs
    fused, places = len(links), {slot: slot for slot in range(tensors)}
    while True:
        for slot in {k for _, reads, writes in links[fused:] for k in reads + writes} - set(places):
            dtype, elements = chain.temporaries[slot - tensors]
            places[slot] = writer.share(elements * dtype.itemsize)
        tiles, fusible = _fusible(chain, links[:fused], places, writer.lanes, workers)
        if fusible == fused:
            break
        fused = fusible
    if tiles:
        fusion = _Fusion(writer, chain, tiles, places)
        writer.start_phase([x.program for x, _, _ in links if x.stop > 1], tiles)
        passes = [word for link in links[:fused] for word in fusion.passes(link)]
        writer.end_phase(passes, tiles, workers)
    for launch, reads, writes in links[fused:]:
        useful = min(workers, tiling.cost(launch) // tiling.WORKER_COST) or 1
        writer.add_launch(launch, [places[slot] for slot in reads + writes], useful)


def add_slices(writer: TableWriter, chain: Chain, slices: Slices, workers: int) -> None:
    """One phase for all the links."""
    places = {slot: slot for slot in range(chain.inputs + chain.outputs)}
    given = [strides for x in chain.links for slot, _, strides in _operands(x) if slot in places]
    tiles = tiling.of_slices(
        chain.shape, chain.dims[0], given, slices.strides, writer.lanes, workers
    )
    fusion = _Fusion(writer, chain, tiles, places)
    writer.start_phase([x.program for x, _, _ in chain.links if x.stop > 1], tiles)
    words = [word for link in chain.links for word in fusion.passes(link)]
    for axis in tiles.axes:
        words += [*[0 if axis == SINGLE else s[axis[1]] for s in slices.strides], 0][:3]
    writer.end_phase(words, tiles, workers, (chain.bounds.start, int(len(chain.bounds) > 2)))


def _fusible(
    chain: Chain, links: Sequence[Link], whole: Container[int], lanes: int, workers: int
) -> tuple[Tiles | None, int]:
    """The tiles for these links, and how many links they suit. `whole` slots are tensors."""
    # If one link alone has the elements, as before a bias, its own tiles suit it better.
    if sum([link.launch.shape == chain.shape for link in links]) < 2:
        return None, 0
    given = [strides for link in links for slot, _, strides in _operands(link) if slot in whole]
    tiles = tiling.of_chain(chain.shape, chain.dims, given, lanes, workers)
    if tiles is None:
        return None, 0
    # So do those of a link that would have to scatter its rows.
    for number, (launch, _, writes) in enumerate(links):
        written = zip(writes, launch.output_strides, strict=True)
        if any(slot in whole and _transposed_lines(chain, tiles, s) for slot, s in written):
            return tiles, number
    return tiles, len(links)


def _operands(link: Link) -> Iterator[tuple[int, torch.dtype, tuple[int, ...]]]:
    launch, reads, writes = link
    dtypes = launch.program.inputs + launch.program.outputs
    return zip(reads + writes, dtypes, launch.input_strides + launch.output_strides, strict=True)


def _transposed_lines(chain: Chain, tiles: Tiles, strides: tuple[int, ...]) -> int:
    if tiles.across:
        return 0
    return tiling.transposed_lines(strides, chain.shape, chain.dims, tiles.axes[0])


class _Fusion:
    def __init__(
        self, writer: TableWriter, chain: Chain, tiles: Tiles, places: dict[int, int]
    ) -> None:
        """`places` has the slots that are whole tensors."""
        self.writer, self.chain, self.tiles, self.places = writer, chain, tiles, places
        #: What each thread holds a tile of: temporaries by slot, and copies of tensors.
        self.held: dict[int, Operand] = {}
        self.copies: list[tuple[Operand, Operand]] = []

    def passes(self, link: Link) -> list[int]:
        launch, chain, tiles, held = link.launch, self.chain, self.tiles, self.held
        on_elements, folds = launch.shape == chain.shape, launch.stop > 1
        copies, operands = [], []
        for k, (slot, dtype, strides) in enumerate(_operands(link)):
            if slot not in self.places:
                held[slot] = held.get(slot) or self._hold(dtype, on_elements and not folds)
                operands.append(held[slot])
                continue
            tensor = (strides, self.places[slot])
            copy = next((copy for original, copy in self.copies if original == tensor), None)
            stored = slot in link.reads and k not in launch.program.offset_inputs
            if copy is None and on_elements and stored and not tiles.sliced:
                lines = _transposed_lines(chain, tiles, strides)
                if lines or (folds and self._has_short_runs(strides)):
                    copy = self._hold(dtype, whole=True)
                    self.copies.append((tensor, copy))
                    copies += self._copy(launch, dtype, tensor, copy, lines)
            operands.append(copy or tensor)
        job = Job(launch, launch.program, [s for s, _ in operands], [k for _, k in operands], folds)
        row = tiling.row_axes(job, chain.shape, chain.dims) if on_elements else [SINGLE]
        across, sliced = tiles.across or not on_elements, tiles.sliced and on_elements
        own = Tiles(
            tiles.axes, row, across, tiles.rows, sliced=sliced, ordered=tiles.ordered and sliced
        )
        return copies + self.writer.passes(job, own)

    def _hold(self, dtype: torch.dtype, whole: bool) -> Operand:
        """Memory for a tile's whole rows, in their logical order, or else for a number a row."""
        tiles, dims = self.tiles, self.chain.dims if whole else ()
        length = size_of(tiles.row) if whole else 1
        strides = dense(self.chain.shape, dims[::-1], tiles.rows if tiles.across else 1)
        if tiles.axes[0] != SINGLE:
            strides[tiles.axes[0][1]] = 1 if tiles.across else length
        return tuple(strides), self.writer.keep(tiles.rows * length * dtype.itemsize)

    def _has_short_runs(self, strides: tuple[int, ...]) -> bool:
        (run, _), *outer = tiling.merged(self.chain.shape, reversed(self.chain.dims), [strides])
        ragged = bool(outer) and run < JOINED_RUN and run % (4 * self.writer.lanes) > 0
        fits = self.tiles.rows * size_of(self.tiles.row) <= tiling.SECOND_CACHE_ELEMENTS
        return ragged and fits and not self.tiles.across

    def _copy(
        self, launch: Launch, dtype: torch.dtype, source: Operand, target: Operand, lines: int
    ) -> list[int]:
        """The pass that copies a tile, and transposes it if a row has `lines`."""
        strides, places = (source[0], target[0]), (source[1], target[1])
        row = tiling.merged(self.chain.shape, reversed(self.chain.dims), strides)
        job = Job(replace(launch, count=lines, params=()), copying(dtype), strides, places, False)
        tiles = self.tiles._replace(row=row[:1] if lines > 1 else row)
        return self.writer.one_pass(transpose_tile if lines else map_tile, job, tiles)
