"""The kernel. Short rows, long rows, columns and gathers are this one walk with different tiles.

A state is a tuple of tensors of shape (outputs, segments, n). Positions count from the start of
the program's block. `end` is (last, unit, tail): the position of the range's last element, the
count that an element stands for, and the count that the last one does.
"""
# mypy: disable-error-code="no-untyped-def, assignment, misc, var-annotated, annotation-unchecked"
# Triton reads annotations, grows tuples as it unrolls loops, and has neither * in them nor zip.
# ruff: noqa: RUF005

import triton
import triton.language as tl


@triton.jit
def _offsets(index, walk, CONTIGUOUS: tl.constexpr, WIDE: tl.constexpr):
    """Per operand, the offset of a row-major index. `walk` is the sizes, then each's strides."""
    AXES: tl.constexpr = len(walk[0])
    if AXES > 1 and not WIDE:
        index = index.to(tl.uint32)  # a 64-bit division is a subroutine
    digits = ()
    for axis in tl.static_range(AXES - 1, 0, -1):
        size = walk[0][axis].to(index.dtype)
        quotient = index // size
        digits = ((index - quotient * size).to(tl.int64),) + digits
        index = quotient
    digits = (index.to(tl.int64),) + digits
    offsets = ()
    for operand in tl.static_range(1, len(walk)):
        offset = digits[AXES - 1]
        if not CONTIGUOUS:
            offset *= walk[operand][AXES - 1]
        for axis in tl.static_range(AXES - 1):
            offset += digits[axis] * walk[operand][axis]
        offsets += (offset,)
    return offsets


@triton.jit
def _select(condition, chosen, other):
    fields = ()
    for k in tl.static_range(len(chosen)):
        fields += (tl.where(condition, chosen[k], other[k]),)
    return fields


@triton.jit
def _sides(pairs):
    """The two elements along the last axis.

    `tl.split` would go through shared memory. An integer sum with zero moves bits in registers
    and shuffles, and is the same in either order.
    """
    if pairs.dtype.is_floating():
        bits = pairs.to(tl.int64 if pairs.dtype == tl.float64 else tl.int32, bitcast=True)
    else:
        bits = pairs.to(tl.int64 if pairs.dtype == tl.int64 else tl.int32)
    first = tl.where(tl.arange(0, 2) == 0, bits, 0)
    left, right = tl.sum(first, 3), tl.sum(bits ^ first, 3)
    BITCAST: tl.constexpr = pairs.dtype.is_floating()
    return left.to(pairs.dtype, bitcast=BITCAST), right.to(pairs.dtype, bitcast=BITCAST)


@triton.jit
def _join(left, right, room, size, end, scope, CODE: tl.constexpr, MASKED: tl.constexpr):
    """Combine subtrees of `size` positions. The range ends `room` after the right one's start."""
    last, unit, tail = end
    weights = ()
    if CODE.weighted:
        weights = CODE.weigh(size * unit, size * unit, scope)
        if MASKED:
            short = CODE.weigh(size * unit, (last & (size - 1)) * unit + tail, scope)
            weights = _select(room < size, short, weights)
    joined = CODE.combine(left, right, weights, scope)
    if MASKED and not CODE.simple:
        joined = _select(room < 0, left, joined)
    return [tl.broadcast_to(field, left[0].shape) for field in joined]


@triton.jit
def _halve(state, room, size, end, scope, CODE: tl.constexpr, MASKED: tl.constexpr):
    """One level of the tree along the last axis, whose entries are subtrees of `size`."""
    OUTPUTS: tl.constexpr = state[0].shape[0]
    SEGMENTS: tl.constexpr = state[0].shape[1]
    PAIRS: tl.constexpr = state[0].shape[2] // 2
    pairs = [tl.reshape(field, (OUTPUTS, SEGMENTS, PAIRS, 2)) for field in state]
    if CODE.simple:
        # tl.reduce hands odd lanes (right, left), so only a combine that commutes may use it.
        halved = tl.reduce(_tuple(pairs), 3, CODE.commuted)
    else:
        sides = [_sides(field) for field in pairs]
        left, right = [side[0] for side in sides], [side[1] for side in sides]
        if MASKED:
            room -= (2 * tl.arange(0, PAIRS)[None, None, :] + 1) * size
        halved = _join(left, right, room, size, end, scope, CODE, MASKED)
    return _tuple(halved)


@triton.jit
def _tuple(fields):
    """A comprehension is a tuple when compiled, but a list when interpreted."""
    result = ()
    for k in tl.static_range(len(fields)):
        result += (fields[k],)
    return result


@triton.jit
def _in_order(field, TILE: tl.constexpr):
    """From the order of the load to (outputs, segments, step). No value changes its thread."""
    field = tl.reshape(
        tl.broadcast_to(field, (TILE.elements,)),
        (
            TILE.rounds,
            TILE.repeats,
            TILE.run,
            TILE.segments,
            TILE.groups,
            TILE.spread,
            TILE.abreast,
            TILE.vector,
        ),
    )
    if TILE.columns:
        field = tl.permute(field, (0, 4, 6, 7, 3, 1, 5, 2))
    else:
        field = tl.permute(field, (0, 4, 6, 3, 1, 5, 2, 7))
    return tl.reshape(field, (TILE.outputs, TILE.segments, TILE.step))


@triton.jit
def _load_and_fold(
    source, at, room, end, scope, CODE: tl.constexpr, TILE: tl.constexpr, MASKED: tl.constexpr
):
    """The state of the step at position `at` of each segment."""
    rows, reduced, origin, by_thread, by_load, lane = source
    # `by_load` is a constant in each register. Added last, it costs none across the steps.
    by_thread += at // TILE.along
    place = by_thread + by_load
    index = origin + by_thread + by_load
    position = place * TILE.along
    if not TILE.columns:
        position += lane
    present = position <= end[0]
    if MASKED and not TILE.ragged:
        # Past the end, read the last vector again. ptxas would spread masked loads through the
        # arithmetic, and leave only two or three in flight.
        present = place <= end[0] // TILE.along
        index = origin + tl.minimum(place, end[0] // TILE.along)
    offsets = _offsets(index, reduced, TILE.dense, TILE.wide)
    loaded = ()
    for k in tl.static_range(len(rows)):
        pointers = rows[k] + offsets[k] * TILE.vector + lane
        loaded += (tl.load(pointers, present, 0) if MASKED and TILE.ragged else tl.load(pointers),)
    state = CODE.lift(loaded, position, scope)
    if MASKED and CODE.simple:
        state = _select(present, state, CODE.blank())
    state = [_in_order(field, TILE) for field in state]
    for level in tl.static_range(tl.constexpr(TILE.step_levels)):
        state = _halve(state, room, tl.full((), 1 << level, tl.int32), end, scope, CODE, MASKED)
    return _tuple(state)


@triton.jit
def _step(source, at, span, room, end, scope, CODE: tl.constexpr, TILE: tl.constexpr):
    if TILE.unmasked:
        if at + (TILE.segments - 1) * span + (TILE.step - 1) <= end[0]:
            state = _load_and_fold(source, at, room - at, end, scope, CODE, TILE, False)
        else:
            state = _load_and_fold(source, at, room - at, end, scope, CODE, TILE, True)
    else:
        state = _load_and_fold(source, at, room - at, end, scope, CODE, TILE, True)
    return state


@triton.jit
def _walk(source, span, room, end, scope, CODE: tl.constexpr, TILE: tl.constexpr):
    """The state of each segment: its steps, joined through a binary counter in registers."""
    blank = [tl.broadcast_to(field, (TILE.outputs, TILE.segments, 1)) for field in CODE.blank()]
    stack = ()
    for _ in tl.static_range(tl.constexpr(TILE.depth)):
        stack += (_tuple(blank),)
    final = tl.minimum(end[0], span - 1) & -TILE.step
    at = tl.full((), 0, tl.int32)
    while at <= final:
        state = _step(source, at, span, room, end, scope, CODE, TILE)
        if CODE.any_order:
            if at > 0:
                state = _tuple(_join(stack[0], state, room - at, span, end, scope, CODE, True))
            stack = (state,)
        else:
            # The stack holds a subtree for each bit of `at`, the smallest on top. This step
            # completes those of the lowest run of bits, and the final step takes them all.
            due = tl.where(at == final, at, at & ~(at + TILE.step))
            while due != 0:
                size = due & -due
                after = room - (at & -size)
                state = _tuple(_join(stack[0], state, after, size, end, scope, CODE, True))
                stack = stack[1:] + (stack[TILE.depth - 1],)
                due -= size
            stack = (state,) + stack[: TILE.depth - 1]
        at += TILE.step
    return stack[0]


@triton.jit
def reduce_blocks(
    inputs,
    outputs,
    first_program,
    kept,
    reduced,
    placed,
    block_stride,
    tiles,
    height,
    start,
    length,
    steps,
    count,
    index,
    unit,
    tail,
    params,
    CODE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Each program reduces one aligned block of the range, for one tile of `height` outputs.

    `kept`, `reduced` and `start` locate the inputs in whole vectors, which is how the compiler
    learns that they are aligned. `placed` and `block_stride` locate the outputs in elements.
    """
    program = first_program + tl.program_id(0)
    block = program // tiles
    tile = program - block * tiles
    span = steps.to(tl.int32) * TILE.step
    origin = block * (span * TILE.segments)
    last = tl.minimum(length - 1 - origin, span * TILE.segments).to(tl.int32)
    if not CODE.consumes:  # as constants, these make constants of a whole subtree's weights
        unit = tl.full((), 1, tl.int64)
        tail = unit
    end, scope = (last, unit, tail), (index + origin, params)

    # One axis, because the versions of Triton disagree on which of several goes to the threads.
    element = tl.arange(0, TILE.elements)
    load = element // (TILE.threads * TILE.vector)
    thread = element // TILE.vector % TILE.threads
    group = thread // (TILE.spread * TILE.abreast)
    row = load // (TILE.repeats * TILE.run) * TILE.groups + group % TILE.groups
    row = row * TILE.abreast + thread % TILE.abreast
    by_load = load // TILE.run % TILE.repeats * (TILE.spread * TILE.run) + load % TILE.run
    by_thread = thread // TILE.abreast % TILE.spread * TILE.run
    by_thread += group // TILE.groups * (span // TILE.along)
    # Rows past the last read the last again, and are not stored.
    row = tl.minimum(tile * (TILE.outputs // TILE.across) + row, height // TILE.across - 1)
    offsets = _offsets(row, kept, TILE.across > 1, TILE.wide)
    rows = ()
    for k in tl.static_range(len(inputs)):
        rows += (inputs[k] + offsets[k] * TILE.vector,)
    source = (
        rows,
        reduced,
        start + origin // TILE.along,
        by_thread,
        by_load,
        element % TILE.vector,
    )

    room = last - tl.arange(0, TILE.segments)[None, :, None] * span
    if TILE.depth == 0:
        state = _step(source, tl.full((), 0, tl.int32), span, room, end, scope, CODE, TILE)
    else:
        state = _walk(source, span, room, end, scope, CODE, TILE)
    state = [tl.reshape(field, (TILE.outputs, 1, TILE.segments)) for field in state]
    for level in tl.static_range(tl.constexpr(TILE.segment_levels)):
        room = tl.broadcast_to(last, (1, 1, 1))
        state = _halve(state, room, span << level, end, scope, CODE, True)

    results = CODE.finish([tl.reshape(field, (TILE.outputs,)) for field in state], count, scope)
    output = tile * TILE.outputs + tl.arange(0, TILE.outputs)
    offsets = _offsets(output, placed, False, TILE.wide)
    for k in tl.static_range(len(outputs)):
        bits = results[k].to(outputs[k].dtype.element_ty)
        tl.store(outputs[k] + block * block_stride + offsets[k], bits, output < height)
