"""Passes whose vectors run along the reduced axis."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from llvmlite import ir

from reduce_kernels.llvm.builder import (
    CACHE_LINE,
    I32,
    I64,
    Code,
    Int,
)
from reduce_kernels.llvm.general.passes.context import Pass
from reduce_kernels.llvm.general.table import FOLD
from reduce_kernels.llvm.vectors import State, Widen
from reduce_runtime.plugin import Type

#: The address in each input of the vector that begins this many elements into a step.
Addresses: TypeAlias = "Callable[[int], list[Int]]"


@contextlib.contextmanager
def _interleaved(
    code: Code, rows: Int, width: Int, step: int, streams: Int
) -> Iterator[tuple[Int, Int]]:
    """Every step of every row, taken by turns from `streams` places that lie far apart."""
    by_rows = rows >= streams
    row_jump = code.select(by_rows, rows.ceil_div(streams), 0)
    jump = code.select(by_rows, 0, width.ceil_div(streams).round_up(step))
    first_rows, firsts = code.select(by_rows, row_jump, rows), code.select(by_rows, width, jump)
    with code.loop(first_rows) as first_row, code.loop(firsts, step) as first:
        row, at = code.var(first_row), code.var(first)
        with code.while_(lambda: (row < rows) & (at < width)):
            yield row.now(), at.now()
            row.set(row + row_jump)
            at.set(at + jump)


def fold_rows(
    code: Code,
    table: Int,
    cursors: Int,
    buffer: Int,
    pitch: Int,
    rows: Int,
    width: Int,
    index: Int,
    index_mask: Int,
) -> None:
    """Rows of states, `pitch` apart, each of FOLD neighbouring elements.

    Element k of a row is lifted at `index + (k & index_mask)`. The mask is -1 unless the row
    holds several outputs' short blocks.
    """
    p = Pass(code, table)
    builder, sources, step = code.builder, p.sources(cursors), FOLD * p.lanes

    def walk(fold: Callable[[Pass, Addresses, Widen], State]) -> None:
        with _interleaved(code, rows, width, step, p.table.streams) as (row, at):
            starts = [s.address + row * s.row_stride + at * s.dtype.itemsize for s in sources]
            for s, start in zip(sources, starts, strict=True):
                for line in range(0, step * s.dtype.itemsize, CACHE_LINE):
                    code.prefetch(start + s.ahead + line)

            def widen(relative: ir.Value) -> ir.Value:
                within = builder.add(builder.zext(relative, p.vector(I64)), p.spread(at))
                return builder.add(p.spread(index), builder.and_(within, p.spread(index_mask)))

            def addresses(first: int) -> list[Int]:
                return [a + first * s.dtype.itemsize for s, a in zip(sources, starts, strict=True)]

            p.store(buffer, row * pitch + at // FOLD, fold(p, addresses, widen), widen)

    if p.program.order_free:
        with code.when(index_mask == -1):
            walk(_fold_in_any_order)
            code.leave()
    walk(_fold_neighbours)


def fold_padded(
    code: Code,
    table: Int,
    cursors: Int,
    buffer: Int,
    rows: Int,
    size: Int,
    present: Int,
    index: Int,
) -> None:
    """fold_rows for blocks of one to FOLD vectors, of which only `present` elements count.

    That takes a ragged end in one pass rather than one for each of its aligned blocks, but it
    needs a combine that may be padded.
    """
    p = Pass(code, table)
    assert p.program.padding is not None
    builder, sources, shift = code.builder, p.sources(cursors), size.log2()
    padding = list(map(p.constant, p.program.padding, p.program.state))
    last, bound = (p.splat(builder.trunc(value.ir, I32)) for value in (size - 1, present))
    firsts = range(0, FOLD * p.lanes, p.lanes)
    offsets = {
        first: [
            (first >> shift) * s.row_stride + (first & (size - 1)) * s.dtype.itemsize
            for s in sources
        ]
        for first in firsts
    }

    def widen(relative: ir.Value) -> ir.Value:
        return builder.add(
            p.spread(index), builder.zext(builder.and_(relative, last), p.vector(I64))
        )

    def pad(state: State, relative: ir.Value) -> State:
        counts = builder.icmp_signed("<", builder.and_(relative, last), bound)
        return [builder.select(counts, x, y) for x, y in zip(state, padding, strict=True)]

    with code.loop(rows, FOLD * p.lanes >> shift) as row:
        starts = [s.address + row * s.row_stride for s in sources]

        def addresses(first: int) -> list[Int]:
            found = [start + offset for start, offset in zip(starts, offsets[first], strict=True)]
            for source, address in zip(sources, found, strict=True):
                for line in range(0, p.lanes * source.dtype.itemsize, CACHE_LINE):
                    code.prefetch(address + source.ahead + line)
            return found

        p.store(buffer, row * size // FOLD, _fold_neighbours(p, addresses, widen, pad))


def _is_packed(p: Pass) -> bool:
    """Whether a 32-bit word holds two elements, of which a shift or a mask widens either."""
    return all(dtype == torch.bfloat16 for dtype in p.program.inputs)


def _fold_in_any_order(p: Pass, addresses: Addresses, widen: Widen) -> State:
    def leaf(k: int) -> State:
        if _is_packed(p):
            words = [p.read(at, Type.I32) for at in addresses((k & -2) * p.lanes)]
            return p.lift([p.unpack(word, k & 1) for word in words], None)
        return p.lift(list(map(p.elements, addresses(k * p.lanes), p.program.inputs)), None)

    return p.tree(leaf, widen)


def _fold_neighbours(
    p: Pass,
    addresses: Addresses,
    widen: Widen,
    pad: Callable[[State, ir.Value], State] | None = None,
) -> State:
    """FOLD vectors of elements to one of states."""
    code, lanes = p.code, p.lanes
    packed = _is_packed(p)

    def pairs(first: int) -> tuple[State, list[int]]:
        """The first level splits the elements themselves, which are fewer than the fields."""
        evens = list(range(0, 2 * lanes, 2)) if packed else p.near_evens
        sides: tuple[State, State] = ([], [])
        for *both, dtype in zip(
            addresses(first), addresses(first + lanes), p.program.inputs, strict=True
        ):
            if packed:
                if pad:
                    a, b = (code.read(at, ir.VectorType(I32, lanes // 2)) for at in both)
                    words = code.shuffle(a, b, range(lanes))
                else:
                    words = p.read(both[0], Type.I32)
                halves = [p.unpack(words, odd) for odd in (0, 1)]
            else:
                a, b = (p.elements(at, dtype) for at in both)
                halves = [p.shuffle(a, b, [k + odd for k in evens]) for odd in (0, 1)]
            for side, half in zip(sides, halves, strict=True):
                side.append(half)
        states = []
        for odd, side in enumerate(sides):
            relative = p.vector(I32)([first + k + odd for k in evens])
            state = p.lift(side, relative, widen)
            states.append(pad(state, relative) if pad else state)
        return p.combine(states[0], states[1], p.unit, p.unit, widen), [first + k for k in evens]

    return p.fold_neighbours(
        pairs, FOLD, lambda a, b, size: p.combine(a, b, p.unit * size, p.unit * size, widen)
    )


def halve(
    code: Code,
    table: Int,
    target: Int,
    source: Int,
    pitch: Int,
    width: Int,
    results: Int,
    count: Int,
) -> None:
    """target[i] = combine(source[2i], source[2i + 1]).

    The source is rows of `width` states, `pitch` apart: a power of two, and whole vectors.
    """
    p = Pass(code, table)
    shift, gap = width.log2(), pitch - width
    last = (results * 2 - 1) & -p.lanes  # stale states beyond it could overflow or underflow
    with code.loop(results, p.lanes) as at:
        second = code.min(at * 2 + p.lanes, last)
        a, b = (p.load(source, k + (k >> shift) * gap) for k in (at * 2, second))
        left, right = (p.pick(a, b, range(odd, 2 * p.lanes, 2)) for odd in (0, 1))
        p.store(target, at, p.combine(left, right, count, count))
