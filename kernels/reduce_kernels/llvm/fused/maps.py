"""The pass that writes `finish(lift(x))` of each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from reduce_kernels.llvm.builder import Code, Int, moved
from reduce_kernels.llvm.fused.operands import Operands, Window
from reduce_kernels.llvm.fused.table import SPLAT


def map_tile(code: Code, header: Int, tile: Int) -> None:
    narrow = Operands(code, header, tile)
    # One vector's operations wait for each other, so the main loop interleaves several vectors.
    wide = narrow.widened(narrow.items)
    with narrow.runs() as (first, end, starts):
        if narrow.across:
            lines, width, strides = end - first, narrow.rows, narrow.run_strides
        else:
            lines, width, strides = narrow.rows, end - first, narrow.row_strides
        whole = width & -wide.lanes
        with code.loop(lines) as line:
            addresses = moved(starts, strides, line)
            with code.when(whole > 0):
                body = _body(wide, addresses)
                with code.loop(whole, wide.lanes) as lane:
                    body(lane, None)
            with code.when(whole < width):
                body = _body(narrow, addresses)
                with code.loop(width, narrow.lanes, whole) as lane:
                    body(lane, Window(0, width - lane))


def _body(v: Operands, starts: list[Int]) -> Callable[[Int, Window | None], None]:
    """Compute here all that is the same along the line, and return the code for the rest."""
    program, inputs = v.program, len(v.program.inputs)
    index, count = v.spread(v.header.index_base), v.spread(v.header.elements)

    def evaluate(elements: list[Any], known: Any = (None, None)) -> tuple[list[Any], list[Any]]:
        lifted = v.evaluate(program.lift, [*elements, index, *v.params], known[0])
        state = [lifted[result] for result in program.lift.results]
        return lifted, v.evaluate(program.finish, [*state, count, *v.params], known[1])

    splats = [v.fetch(k, starts[k]) if v.kinds[k] == SPLAT else None for k in range(inputs)]
    invariant = evaluate(splats)

    def body(lane: Int, window: Window | None) -> None:
        addresses = moved(starts, v.lane_strides, lane)
        for k, address in enumerate(addresses):
            v.prefetch(k, address)
        elements = [splats[k] or v.fetch(k, addresses[k], window) for k in range(inputs)]
        _, values = evaluate(elements, invariant)
        for k, result in enumerate(program.finish.results, inputs):
            v.put(k, addresses[k], values[result], window)

    return body
