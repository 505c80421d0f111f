"""The pass that copies a tile of a tensor whose runs are strided into a dense temporary.

A *line* is one run. Each row has `Pass.elements` lines here, and the tensor holds the same
element of neighbouring lines side by side.
"""

from __future__ import annotations

from llvmlite import ir

from reduce_kernels.llvm.builder import Code, Int
from reduce_kernels.llvm.fused.operands import Operands

#: How many elements of a run lie between those that are copied and those that are prefetched.
_AHEAD = 32


def transpose_tile(code: Code, header: Int, tile: Int) -> None:
    v = Operands(code, header, tile)
    side, width, stride = v.lanes, v.dtypes[0].itemsize, v.run_strides[0]
    lines = v.rows * v.header.elements
    pitch = code.select(v.header.elements > 1, v.header.run * width, v.row_strides[1])
    with v.runs() as (first, end, (source, target)):
        size = end - first
        with code.either((lines >= side) & (size >= side)) as (squares, elements):
            # The last square of each side overlaps the one before.
            with squares, code.loop(size, side) as top, code.loop(lines, side) as left:
                line, at = code.min(left, lines - side), code.min(top, size - side)
                addresses = [source + (at + k) * stride + line * width for k in range(side)]
                for address in addresses:
                    code.prefetch(address + stride * _AHEAD)
                square = [code.read(address, v.bits(width)) for address in addresses]
                for k, vector in enumerate(code.transposed(square)):
                    code.write(target + (line + k) * pitch + at * width, vector)
            with elements, code.loop(size) as at, code.loop(lines) as line:
                element = code.read(source + at * stride + line * width, ir.IntType(8 * width))
                code.write(target + line * pitch + at * width, element)
