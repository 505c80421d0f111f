"""The kernel. Reductions, maps, contractions and chains are `_run_links` with different tiles.

The arguments of `run` are those of `Variant.signature`:

    sizes, input_strides, output_strides    for each walk, one for each of its axes
    extents         how much of each walk there is; the reduced one's begins at `start`
    span            the positions of one segment
    block_stride    how far apart two blocks' states lie in scratch
    unit, tail      as in `tree`
    scalars         for each link: finish's count, the first element's index, and the parameters
"""
# mypy: disable-error-code="no-untyped-def, assignment, misc, var-annotated, annotation-unchecked"
# Triton reads annotations, grows tuples as it unrolls loops, and has no * in them and no zip.
# ruff: noqa: RUF005

import triton
import triton.language as tl

from reduce_kernels.triton.memory import load, sliced, store
from reduce_kernels.triton.tree import (
    combine,
    halve,
    is_right,
    join_steps,
    positions,
    select,
    sides,
    spread,
)


@triton.jit
def _frame(first_program, sizes, extents, start, span, TILE: tl.constexpr):
    """This program's tile of outputs and aligned block of the range, and that block's number."""
    program = first_program + tl.program_id(0)
    span = span.to(tl.int32)
    origins = ()
    for walk in tl.static_range(TILE.reduced - 1, -1, -1):
        tiles = (extents[walk] - 1 >> len(TILE.places[walk])) + 1
        rest = program // tiles
        origins = ((program - rest * tiles) * TILE.size(walk),) + origins
        program = rest
    origins += (program * (span * TILE.segments),)
    lasts = ()
    for walk in tl.static_range(len(origins)):
        lasts += (tl.minimum(extents[walk] - 1 - origins[walk], 2**30).to(tl.int32),)
    if TILE.least > 1:  # tells the compiler which masks always hold
        lasts = lasts[: TILE.reduced] + (tl.maximum(lasts[TILE.reduced], TILE.least - 1),)
    return (sizes, origins, lasts, start, span), program


@triton.jit
def _operands(pointers, strides):
    operands = ()
    for k in tl.static_range(len(pointers)):
        operands += ((pointers[k], strides[k]),)
    return operands


@triton.jit
def _read(values, LINK: tl.constexpr):
    chosen = ()
    for k in tl.static_range(len(LINK.reads)):
        chosen += (values[LINK.reads[k]],)
    return chosen


@triton.jit
def _map(values, scalars, LINK: tl.constexpr):
    scope = (scalars[1], scalars)
    state = LINK.code.lift(_read(values, LINK), tl.full((), 0, tl.int32), scope)
    return LINK.code.finish(state, scalars[0], scope)


@triton.jit
def _refresh(values, context, at, LINKS: tl.constexpr, V: tl.constexpr, MASKED: tl.constexpr):
    """The values of the inputs and of the first `LINKS` links, at another step of the rows."""
    inputs, frame, scalars = context
    fresh = ()
    for k in tl.static_range(len(inputs)):
        if V.inputs[k].moves[V.tile.reduced] and V.needed_at[k] <= LINKS:
            fresh += (load(inputs[k], frame, at, V.inputs[k], MASKED),)
        else:
            fresh += (values[k],)
    for k in tl.static_range(LINKS):
        if V.links[k].kind == "map":
            fresh += _map(fresh, scalars[k], V.links[k])
        else:
            for _ in tl.static_range(tl.constexpr(V.links[k].code.results)):
                fresh += (values[len(fresh)],)
    return fresh


@triton.jit
def _fold(arguments, at, K: tl.constexpr, V: tl.constexpr, MASKED: tl.constexpr):
    """Link K's state of one step of each segment."""
    values, context, block = arguments
    span, end, scope = block
    CODE: tl.constexpr = V.links[K].code
    TILE: tl.constexpr = V.tile
    if TILE.depth > 0:
        values = _refresh(values, context, at, K, V, MASKED)
    by_thread, by_register = positions(span, 0, TILE)
    position = at + by_thread + by_register
    state = CODE.lift(_read(values, V.links[K]), -position if V.reverse else position, scope)
    if MASKED and CODE.simple:
        by_thread, by_register = positions(span, TILE.grain_levels, TILE)
        state = select(by_register <= end[0] - at - by_thread, state, CODE.blank())
    state = spread(state, 0, TILE)
    for level in tl.static_range(tl.constexpr(TILE.step_levels)):
        state = halve(state, at, span, end, scope, level, CODE, TILE, MASKED)
    return state


@triton.jit
def _step(arguments, stack, at, K: tl.constexpr, V: tl.constexpr):
    TILE: tl.constexpr = V.tile
    span, end, _ = arguments[2]
    if TILE.masked == "last" and at + (TILE.segments - 1) * span + TILE.step - 1 <= end[0]:
        state = _fold(arguments, at, K, V, False)
    else:
        state = _fold(arguments, at, K, V, TILE.masked != "none")
    return state


@triton.jit
def _reduce(values, context, unit, tail, K: tl.constexpr, V: tl.constexpr):
    """Link K's results for the block. Every row reduction of every kernel is this one."""
    CODE: tl.constexpr = V.links[K].code
    TILE: tl.constexpr = V.tile
    frame, scalars = context[1], context[2]
    origins, lasts, span = frame[1], frame[2], frame[4]
    origin, last = origins[TILE.reduced], lasts[TILE.reduced]
    if not CODE.consumes:  # as constants, these make constants of a whole subtree's weights
        unit = tl.full((), 1, tl.int64)
        tail = unit
    end = (last, unit, tail)
    scope = (scalars[K][1] + (-origin if V.reverse else origin), scalars[K])
    zero = tl.full((), 0, tl.int32)
    block = (span, end, scope)
    state, _ = join_steps(_step, (values, context, block), block, (), zero, K, V)
    for level in tl.static_range(tl.constexpr(TILE.step_levels), tl.constexpr(TILE.levels)):
        state = halve(state, zero, span, end, scope, level, CODE, TILE, True)
    return CODE.finish(state, scalars[K][0], scope)


@triton.jit
def _run_links(inputs, outputs, frame, shift, unit, tail, scalars, V: tl.constexpr):
    """Each program runs all the links on one aligned block of the range, for a tile of rows.

    If the block is one step, every value stays in registers. Otherwise only each row's values do.
    Each reduction then sweeps the rows again, and so does the writing of the elements' results.
    """
    TILE: tl.constexpr = V.tile
    context, at = (inputs, frame, scalars), tl.full((), 0, tl.int32)
    values = ()
    for _ in tl.static_range(len(inputs)):
        values += (at,)  # holds a value's place until it is loaded
    for k in tl.static_range(len(V.links)):
        for n in tl.static_range(len(inputs)):
            if V.needed_at[n] == k and (TILE.depth == 0 or not V.inputs[n].moves[TILE.reduced]):
                loaded = load(inputs[n], frame, at, V.inputs[n], TILE.masked != "none")
                values = values[:n] + (loaded,) + values[n + 1 :]
        if V.links[k].kind == "reduce":
            values += _reduce(values, context, unit, tail, k, V)
        elif TILE.depth == 0 or V.links[k].kind == "row":
            values += _map(values, scalars[k], V.links[k])
        else:
            for _ in tl.static_range(tl.constexpr(V.links[k].code.results)):
                values += (at,)

    for k in tl.static_range(len(outputs)):
        if TILE.depth == 0 or not V.outputs[k].moves[TILE.reduced]:
            output = (outputs[k][0] + shift, outputs[k][1])
            store(output, frame, at, values[V.stores[k]], V.outputs[k])
    if V.sweeps:
        while at <= tl.minimum(frame[2][TILE.reduced], frame[4] - 1):
            fresh = _refresh(values, context, at, len(V.links), V, True)
            for k in tl.static_range(len(outputs)):
                if V.outputs[k].moves[TILE.reduced]:
                    store(outputs[k], frame, at, fresh[V.stores[k]], V.outputs[k])
            at += TILE.step


@triton.jit
def _extend(left, prefix, position, size, unit, scope, V: tl.constexpr):
    """Put a whole subtree of `size` before prefixes that lie in the next subtree of that size."""
    within = position & (size - 1)
    joined = combine(left, prefix, size * unit, (within + 1) * unit, scope, V.links[0].code)
    if V.links[0].kind == "nodes":
        joined = select(within == size - 1, joined, prefix)
    return spread(joined, 0, V.tile)


@triton.jit
def _scan_step(arguments, stack, at, K: tl.constexpr, V: tl.constexpr):
    """Write the results of one step, and return its state."""
    CODE: tl.constexpr = V.links[0].code
    TILE: tl.constexpr = V.tile
    INPUTS: tl.constexpr = len(V.links[0].reads)
    inputs, outputs, frame, block, block_stride, unit, scope = arguments
    span = frame[4]
    loaded = ()
    for k in tl.static_range(INPUTS):
        loaded += (load(inputs[k], frame, at, V.inputs[k], True),)
    by_thread, by_register = positions(span, 0, TILE)
    position = at + by_thread + by_register
    whole = frame[1][TILE.reduced] + position
    prefix = spread(
        CODE.lift(loaded, (-whole if V.reverse else whole).to(tl.int32), scope), 0, TILE
    )

    # Sklansky's network. What lies past the range's end reaches no prefix inside it.
    state = prefix
    for level in tl.static_range(tl.constexpr(TILE.levels)):
        size = tl.full((), 1 << level, tl.int32)
        left, right = sides(state, level, TILE)
        joined = _extend(left, prefix, position, size, unit, scope, V)
        prefix = select(is_right(level, TILE), joined, prefix)
        state = spread(combine(left, right, size * unit, size * unit, scope, CODE), level + 1, TILE)
    for slot in tl.static_range(len(stack)):
        size = tl.full((), TILE.step << slot, tl.int32)
        if at & size != 0:
            prefix = _extend(stack[slot], prefix, position, size, unit, scope, V)
    if len(inputs) > INPUTS:
        while block > 0:
            node = ()
            for k in tl.static_range(INPUTS, len(inputs)):
                operand = (inputs[k][0] + (block - 1) * block_stride, inputs[k][1])
                node += (load(operand, frame, at, V.inputs[k], True),)
            blocks = block & -block
            prefix = _extend(
                CODE.restore(node, scope), prefix, whole, blocks * span, unit, scope, V
            )
            block -= blocks

    results = CODE.finish(prefix, whole + 1, scope)
    for k in tl.static_range(len(outputs)):
        store(outputs[k], frame, at, results[k], V.outputs[k])
    return state


@triton.jit
def _scan(inputs, outputs, frame, block, block_stride, unit, scalars, V: tl.constexpr):
    """Each program finishes every prefix that ends in its block, for a tile of rows.

    If there are several blocks, the last inputs are the fields of their *nodes*. Node j is the
    largest whole subtree that ends with block j, as in a Fenwick tree, so the blocks before any
    block are a few nodes. A link of the kind "nodes" makes them from the blocks' states.
    """
    TILE: tl.constexpr = V.tile
    if not V.links[0].code.consumes:
        unit = tl.full((), 1, tl.int64)
    end, scope = (frame[2][TILE.reduced], unit, unit), (scalars[0][1], scalars[0])
    arguments = (inputs, outputs, frame, block, block_stride, unit, scope)
    join_steps(_scan_step, arguments, (frame[4], end, scope), (), tl.full((), 0, tl.int32), 0, V)


@triton.jit
def run(
    inputs,
    outputs,
    first_program,
    sizes,
    input_strides,
    output_strides,
    extents,
    start,
    span,
    block_stride,
    unit,
    tail,
    scalars,
    V: tl.constexpr,
):
    frame, block = _frame(first_program, sizes, extents, start, span, V.tile)
    inputs, outputs = _operands(inputs, input_strides), _operands(outputs, output_strides)
    if V.slices > 0:
        frame = sliced(frame, inputs, V)
    if V.links[0].kind == "scan" or V.links[0].kind == "nodes":
        _scan(inputs, outputs, frame, block, block_stride, unit, scalars, V)
    else:
        _run_links(inputs, outputs, frame, block * block_stride, unit, tail, scalars, V)
