"""Loading an operand's part of a tile as a cube, and storing a cube.

An `operand` is (pointer, strides), with a tuple of strides for each walk. A `frame` is the
program's part of the work, as (sizes, origins, lasts, start, span): for each walk its axes' sizes,
its first index, and its last index counted from there; where the range starts on the reduced walk;
and the distance between segments. With an order, `start` is the address of the range's first entry
in it. `at` is a step's position in its segment.
"""
# mypy: disable-error-code="no-untyped-def, assignment, misc, var-annotated, annotation-unchecked"
# Triton reads annotations, grows tuples as it unrolls loops, and has no * in them and no zip.
# ruff: noqa: RUF005

import triton
import triton.language as tl


@triton.jit
def _offset(index, sizes, strides, WALK: tl.constexpr, ACCESS: tl.constexpr):
    """Of an index that is row-major over a walk's axes."""
    sizes, strides = sizes[WALK], strides[WALK]
    if ACCESS.flat[WALK]:
        sizes, strides = sizes[len(sizes) - 1 :], strides[len(sizes) - 1 :]
    if len(sizes) > 1 and not ACCESS.tile.wide:
        index = index.to(tl.uint32)  # a 64-bit division is a subroutine
    offset = 0
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        digit = index
        if axis > 0:
            index = index // sizes[axis].to(index.dtype)
            digit -= index * sizes[axis].to(index.dtype)
        if ACCESS.along == WALK and axis == len(sizes) - 1:
            offset += digit.to(tl.int64)
        else:
            offset += digit.to(tl.int64) * strides[axis]
    return offset


@triton.jit
def _index(number, WALK: tl.constexpr, REGISTERS: tl.constexpr, ACCESS: tl.constexpr):
    """One part of each vector's index on a walk. The registers' part compiles to constants."""
    FIELDS: tl.constexpr = ACCESS.fields(WALK, REGISTERS)
    index = 0
    for k in tl.static_range(len(FIELDS)):
        index += (number >> FIELDS[k][0] & FIELDS[k][1]) << FIELDS[k][2]
    return index


@triton.jit
def _locate(operand, frame, at, ACCESS: tl.constexpr, MASKED: tl.constexpr):
    """For each vector: its address; that of its row's part of the tile; how many elements of the
    row follow its first; and whether it is inside the operand, in the one thread that stores it.

    Past the end of a walk, the address is that of the last vector again. ptxas would spread masked
    loads through the arithmetic, and leave only two or three in flight.
    """
    TILE: tl.constexpr = ACCESS.tile
    pointer, strides = operand
    sizes, origins, lasts, start, span = frame
    number = tl.arange(0, ACCESS.vectors)
    pointers = tl.broadcast_to(pointer, (ACCESS.vectors,))
    rows, following, inside = pointers, number, number >= 0
    for walk in tl.static_range(len(sizes)):
        by_thread = _index(number, walk, False, ACCESS)
        if ACCESS.moves[walk]:
            origin, by_register = origins[walk], _index(number, walk, True, ACCESS)
            if walk == TILE.reduced:
                if not TILE.ordered:
                    origin += start
                if TILE.segments > 1:
                    by_thread += (by_thread >> TILE.step_levels) * (span - TILE.step)
                by_thread += at
            index, last = by_thread + by_register, lasts[walk]
            inside &= index <= last
            if walk == ACCESS.along:
                last &= -ACCESS.vector
            if MASKED or walk != TILE.reduced:
                index = tl.minimum(index, last)
            if TILE.ordered and walk == TILE.reduced:
                offset = _offset(tl.load(start + origin + index), sizes, strides, walk, ACCESS)
            elif MASKED or walk != TILE.reduced or not ACCESS.flat[walk]:
                offset = _offset(origin + index, sizes, strides, walk, ACCESS)
            else:  # added last, the registers' part is a constant in each load
                offset = _offset(origin + by_thread, sizes, strides, walk, ACCESS)
                offset += _offset(by_register, sizes, strides, walk, ACCESS)
            pointers += offset
            if walk == ACCESS.along:
                rows += origin
                following = lasts[walk] - index + 0 * number
            else:
                rows += offset
        else:
            inside &= by_thread == 0
    return pointers, rows, following, inside


@triton.jit
def sliced(frame, inputs, V: tl.constexpr):
    """The frame for the slice of this program's rows. Its block may lie past that slice's end."""
    sizes, origins, lasts, _, span = frame
    entries = ()
    for k in tl.static_range(len(inputs) - V.slices, len(inputs)):
        entries += (inputs[k][0] + _offset(origins[0], sizes, inputs[k][1], 0, V.inputs[k]),)
    start, last = tl.load(entries[0]), tl.load(entries[1]) - 1 - origins[V.tile.reduced]
    if V.tile.ordered:
        start = entries[2] + start
    return sizes, origins, lasts[: V.tile.reduced] + (last.to(tl.int32),), start, span


@triton.jit
def _vectors(pointers, WIDTH: tl.constexpr):
    """The address of each element of aligned vectors."""
    pointers = pointers[:, None] + tl.arange(0, WIDTH)[None, :]
    BYTES: tl.constexpr = WIDTH * pointers.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of(pointers, (BYTES, BYTES))


@triton.jit
def _nears_end(frame, at, WALK: tl.constexpr, MARGIN: tl.constexpr, TILE: tl.constexpr):
    """Whether this step comes within `MARGIN` of a walk's last index."""
    _, _, lasts, _, span = frame
    reach = TILE.size(WALK)
    if WALK == TILE.reduced:  # noqa: SIM300
        reach = at + (TILE.segments - 1) * span + TILE.step
    return lasts[WALK] < reach + MARGIN


@triton.jit
def _nears_edge(frame, at, ACCESS: tl.constexpr):
    """Whether an aligned vector of this step may reach outside the operand.

    Rows are at least two vectors apart, so only the ends of the first and last row can.
    """
    TILE: tl.constexpr = ACCESS.tile
    origins = frame[1]
    first, last = tl.full((), ACCESS.shifted, tl.int1), tl.full((), 1, tl.int1)
    for walk in tl.static_range(len(origins)):
        if ACCESS.moves[walk]:
            first &= origins[walk] + at * (walk == TILE.reduced) == 0
            last &= _nears_end(frame, at, walk, 2 * ACCESS.vector * (walk == ACCESS.along), TILE)
    return first | last


@triton.jit
def _load_words(pointers, WORD: tl.constexpr, WORDS: tl.constexpr):
    """Aligned vectors of two or four words, as a tensor for each word."""
    words = tl.load(_vectors(pointers.to(tl.pointer_type(WORD)), WORDS))
    if WORDS == 2:
        first, second = tl.split(words)
        words = (first, second)
    else:
        even, odd = tl.split(tl.reshape(words, (pointers.shape[0], 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        words = (first, second, third, fourth)
    return words


@triton.jit
def _drop(words, condition, COUNT: tl.constexpr):
    """The words without their first `COUNT` if `condition`, and else without their last."""
    kept = ()
    for k in tl.static_range(len(words) - COUNT):
        kept += (tl.where(condition, words[k + COUNT], words[k]),)
    return kept


@triton.jit
def _load_shifted(pointers, rows, WORD: tl.constexpr, WORDS: tl.constexpr, ACCESS: tl.constexpr):
    """The words of a vector at any address, cut from the two aligned vectors that hold it."""
    skew = rows.to(tl.int64).to(tl.int32) & ACCESS.vector * ACCESS.itemsize - 1
    pointers -= skew // ACCESS.itemsize
    words = _load_words(pointers, WORD, WORDS) + _load_words(pointers + ACCESS.vector, WORD, WORDS)
    if WORDS == 4:
        words = _drop(words, skew & 8 != 0, 2)
    words = _drop(words, skew & WORD.primitive_bitwidth // 8 != 0, 1)
    shifted = ()
    for k in tl.static_range(WORDS):
        word = words[k]
        if ACCESS.itemsize < 4:
            pair = words[k + 1].to(tl.uint64) << 32 | word.to(tl.uint64)
            word = (pair >> (8 * (skew & 3)).to(tl.uint64)).to(WORD)
        shifted += (word,)
    return shifted


@triton.jit
def _load_ragged(located, frame, at, ACCESS: tl.constexpr):
    """The words of vectors in rows of any length, without touching a byte outside the operand."""
    pointers, rows, following, _ = located
    WORD: tl.constexpr = tl.uint64 if ACCESS.itemsize == 8 else tl.uint32
    PARTS: tl.constexpr = WORD.primitive_bitwidth // 8 // ACCESS.itemsize
    WORDS: tl.constexpr = ACCESS.vector // PARTS
    if _nears_edge(frame, at, ACCESS):
        words = ()
        for k in tl.static_range(WORDS):
            word = tl.full(pointers.shape, 0, WORD)
            for part in tl.static_range(PARTS):
                element = tl.load(pointers + (k * PARTS + part), k * PARTS + part <= following, 0)
                word |= element.to(WORD) << 8 * ACCESS.itemsize * part
            words += (word,)
    elif ACCESS.shifted:
        words = _load_shifted(pointers, rows, WORD, WORDS, ACCESS)
    else:
        words = _load_words(pointers, WORD, WORDS)
    if WORDS == 4:
        words = (tl.join(words[0], words[2]), tl.join(words[1], words[3]))
    return tl.join(words[0], words[1])


@triton.jit
def load(operand, frame, at, ACCESS: tl.constexpr, MASKED: tl.constexpr):
    """Unless `MASKED`, the step lies wholly inside the range."""
    if ACCESS.computed:  # counted from 0 in place of a pointer, an address is an offset
        operand = (tl.full((), 0, tl.int64), operand[1])
    located = _locate(operand, frame, at, ACCESS, MASKED)
    pointers = located[0]
    if ACCESS.computed:
        bits = pointers
    elif ACCESS.cut and MASKED:
        part = tl.arange(0, ACCESS.vector)[None, :]
        bits = tl.load(_vectors(pointers, ACCESS.vector), part <= located[2][:, None], 0)
    elif ACCESS.ragged and not ACCESS.cut:
        bits = _load_ragged(located, frame, at, ACCESS)
    elif ACCESS.itemsize == 2 and ACCESS.vector > 2:  # from words, widening takes one instruction
        bits = tl.load(_vectors(pointers.to(tl.pointer_type(tl.uint32)), ACCESS.vector // 2))
    elif ACCESS.vector > 1:
        bits = tl.load(_vectors(pointers, ACCESS.vector))
    else:
        bits = tl.load(pointers)
    if bits.dtype.primitive_bitwidth > 8 * ACCESS.itemsize:
        bits = tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16))
    if bits.dtype.primitive_bitwidth > 8 * ACCESS.itemsize:
        bits = tl.join(bits.to(tl.uint8), (bits >> 8).to(tl.uint8))
    return tl.permute(tl.reshape(bits, ACCESS.dealt_shape), ACCESS.to_cube)


@triton.jit
def store(operand, frame, at, cube, ACCESS: tl.constexpr):
    TILE: tl.constexpr = ACCESS.tile
    pointers, _, following, inside = _locate(operand, frame, at, ACCESS, True)
    bits = tl.permute(tl.broadcast_to(cube, ACCESS.cube), ACCESS.from_cube)
    if ACCESS.vector == 1:
        tl.store(pointers, tl.reshape(bits, (ACCESS.vectors,)), inside)
    else:
        bits, inside = tl.reshape(bits, (ACCESS.vectors, ACCESS.vector)), inside[:, None]
        part = tl.arange(0, ACCESS.vector)[None, :]
        if ACCESS.shifted:  # Triton hands neighbouring elements to neighbouring lanes
            tl.store(pointers[:, None] + part, bits, inside & (part <= following[:, None]))
        elif ACCESS.ragged and _nears_end(frame, at, ACCESS.along, 0, TILE):
            tl.store(_vectors(pointers, ACCESS.vector), bits, inside & (part <= following[:, None]))
        else:
            tl.store(_vectors(pointers, ACCESS.vector), bits, inside)
