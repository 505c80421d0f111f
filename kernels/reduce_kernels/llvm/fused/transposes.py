"""The pass that copies a tile of a tensor whose runs are strided into a dense temporary.

A *line* is one run. Each row has `Pass.elements` lines here, and the tensor holds the same
element of neighbouring lines side by side.
"""

from __future__ import annotations

from reduce_kernels.llvm.builder import Code, Int
from reduce_kernels.llvm.copies import Grid, by_elements, by_squares
from reduce_kernels.llvm.fused.operands import Operands

#: How many elements of a run lie between those that are copied and those that are prefetched.
_AHEAD = 32


def transpose_tile(code: Code, header: Int, tile: Int) -> None:
    v = Operands(code, header, tile)
    side, width, lines = v.lanes, v.widths[0], v.rows * v.header.elements
    pitch = code.select(v.header.elements > 1, v.header.run * width, v.row_strides[1])
    with v.runs() as (first, end, (source, target)):
        size, grids = (
            end - first,
            (Grid(target, width, pitch), Grid(source, v.run_strides[0], width)),
        )
        with code.either((lines >= side) & (size >= side)) as (squares, elements):
            with squares:
                by_squares(code, width, side, size, lines, *grids, v.run_strides[0] * _AHEAD)
            with elements:
                by_elements(code, width, size, lines, *grids)
