"""The fold of a wide tile, for processors with only 16 vector registers.

There a square of columns is small, and each product needs another instruction to broadcast the
row's element. So the parts are swapped: eight elements of one row stay in registers, and the
columns pass over them as operands in memory. They come from a *panel*, a copy of `PANEL` elements
of each column, which stays in the first-level cache while all the rows use it.

The program has two inputs and one field, all float32, and reads neither indices nor counts. The
tile's counter counts panels, and a shorter rest counts as one more.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from reduce_kernels.llvm.builder import CACHE_LINE, I64, Code, Int
from reduce_kernels.llvm.contraction.loops import Input, counter_of, inputs_of, steps, tile_at
from reduce_kernels.llvm.contraction.table import MOST_COLUMNS, PANEL, REDUCED, STRIP
from reduce_kernels.llvm.frame import Carry, Counter
from reduce_kernels.llvm.vectors import State, Vectors, depth_first

#: A strip's share of the panel: a cache line for each element, and for each level of a counter.
_STRIP_BYTES = CACHE_LINE * (PANEL + PANEL.bit_length())
#: How far ahead the rows are prefetched.
_ROWS_AHEAD = 4


def fold_panels(
    code: Code, params: Int, cursors: Int, tile: Int, done: Int, size: Int, _index: Int
) -> None:
    """As `loops.fold`."""
    p, (counter, rows, vectors) = Vectors(code, params), tile_at(tile)
    wide, inputs, lanes = p.widened(STRIP // p.lanes), inputs_of(p, cursors), p.lanes
    (by_column, by_row), strips = sorted(inputs, key=lambda x: x.by_row), vectors * lanes // STRIP
    panel = code.allocate(MOST_COLUMNS // STRIP * _STRIP_BYTES + CACHE_LINE).round_up(CACHE_LINE)

    def line(address: Int, k: int) -> ir.Value:
        """Given integer addresses, LLVM would step a register of its own for each line."""
        return code.builder.gep(code.pointer(address, wide.vector(ir.FloatType())), [I64(k)])

    def pack(at: Int, first: Int, step: int, v: Int) -> None:
        to = panel + v * lanes // STRIP * _STRIP_BYTES + v * lanes % STRIP * 4 + first * CACHE_LINE
        for k, vector in enumerate(by_column.moved(v * lanes).columns(at + first, step)):
            code.write(to + k * CACHE_LINE, vector)

    def hold(row: Int, at: Int, first: int, step: int) -> State:
        elements = [by_row.element(row, at, first + k) for k in range(step)]
        return [code.shuffle(x, x, range(STRIP)) for x in elements]

    def subtree(held: State, address: Int, first: int) -> State:
        def leaf(k: int) -> State:
            columns = code.builder.load(line(address, first + k))
            return wide.lift([held[k] if x.by_row else columns for x in inputs], None)

        return depth_first(leaf, lambda a, b, half: wide.combine(a, b, half, half), 0, len(held))

    def of_tile(row: Int, strip: Int) -> Counter:
        return counter_of(wide, counter, rows * strips, row * strips + strip)

    def of_panel(strip: Int) -> Counter:
        return counter_of(wide, panel + strip * _STRIP_BYTES + PANEL * CACHE_LINE, 1, 0)

    whole = size & -PANEL
    with code.when(whole > 0), code.loop(whole, PANEL) as at:
        if by_column.along == REDUCED:
            with code.loop(vectors) as v, code.loop(PANEL, lanes) as k:
                pack(at, k, lanes, v)
        else:
            with code.loop(PANEL, lanes) as k, code.loop(vectors) as v:
                pack(at, k, lanes, v)
        prefetch = _prefetch(by_column, vectors * lanes, at, size, rows)
        carry = Carry.at((done + at) // PANEL)
        with code.loop(rows) as row:
            prefetch(row)
            # The next panel's part of this row would be evicted before its turn.
            soon, later = (
                by_row.in_row(row + _ROWS_AHEAD - n, at, k) for n, k in ((0, 0), (rows, PANEL))
            )
            for offset in () if by_row.staged else range(0, PANEL * by_row.width, CACHE_LINE):
                code.prefetch(code.select(row + _ROWS_AHEAD < rows, soon, later) + offset)
            # The panel's own counter is unrolled: this loop has no time for branches.
            for first in range(0, PANEL, lanes):
                held = hold(row, at, first, lanes)
                with code.loop(strips) as strip:
                    address, level = panel + strip * _STRIP_BYTES, lanes.bit_length() - 1
                    state = subtree(held, address, first)
                    while first >> level & 1:
                        left = code.builder.load(line(address, PANEL + level))
                        state, level = wide.combine([left], state, 0, 0), level + 1
                    if first + lanes < PANEL:
                        code.builder.store(state[0], line(address, PANEL + level))
                    else:
                        of_tile(row, strip).push(state, carry)

    with code.when(whole < size):
        for k, step in steps(p, size - whole):
            with code.loop(vectors) as v:
                pack(whole, k, step, v)
        carry = Carry.at((done + whole) // PANEL)
        with code.loop(rows) as row:
            for k, step in steps(p, size - whole):
                held, within = hold(row, whole + k, 0, step), Carry.at(k, step)
                with code.loop(strips) as strip:
                    address = panel + strip * _STRIP_BYTES + k * CACHE_LINE
                    of_panel(strip).push(subtree(held, address, 0), within)
            with code.loop(strips) as strip:
                of_tile(row, strip).push(of_panel(strip).total(size - whole), carry)


def _prefetch(x: Input, columns: Int, at: Int, size: Int, rows: Int) -> Callable[[Int], None]:
    """Each row asks for its share of the memory that the next panel is copied from."""
    code, lengthwise = x.p.code, x.along == REDUCED
    step = x.width if lengthwise else x.pitch
    first = x.address + code.select(at + PANEL < size, (at + PANEL) * step, x.ahead)
    inner, near, far = PANEL, x.pitch, CACHE_LINE
    if lengthwise:
        inner, near, far = PANEL * x.width // CACHE_LINE, CACHE_LINE, x.pitch
    share = (columns * (PANEL * x.width)).ceil_div(rows * CACHE_LINE)

    def prefetch(row: Int) -> None:
        with code.loop(row * share + share, start=row * share) as n:
            code.prefetch(first + n % inner * near + n // inner * far)

    return prefetch
