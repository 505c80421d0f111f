"""Groups.

Along a row, each group has a buffer and a stack in scratch. An element's state goes to its group's
buffer, which is folded onto the stack whenever it holds a block. Across rows that share their keys,
a counting sort lists each group's elements, and those are pushed on one stack.

Each group has two words: where its part of scratch or of the list starts, and its count so far.
"""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from reduce_kernels.llvm.builder import I64, WORD, Code, Int, moved
from reduce_kernels.llvm.frame import Carry, Counter
from reduce_kernels.llvm.sequences.tiles import AHEAD, Tile, each_tile

#: The states in a group's buffer. With 1,000 groups of float32, all buffers fit the second cache.
BLOCK = 128
#: The elements that are lifted before they go to their buffers.
BATCH = 256


def grouped(code: Code, table: Int, workspace: Int, arguments: Int) -> None:
    each_tile(code, grouped_tile, table, workspace, arguments)


def _count_on(code: Code, words: Int) -> tuple[Int, Int]:
    """Add one to a group's count, and give its words as they were."""
    first, count = code.load(words), code.load(words, 1)
    code.store(words + WORD, count + 1)
    return first, count


def _enroller(t: Tile) -> Callable[[Int], tuple[Int, Int]]:
    """`_count_on`, as a function of an element's number."""
    code, last, table = t.code, (t.tiling.groups - 1).ir, t.word(0)
    keys, stride, width = t.bases()[t.key], t.strides[t.key], t.form.dtypes[t.key].itemsize

    def enrol(element: Int) -> tuple[Int, Int]:
        # The caller has checked the keys, but another thread could still write to them. That is
        # also why places are bounded below.
        key = t.builder.zext(code.read(keys + element * stride, ir.IntType(8 * width)), I64)
        group = t.builder.select(t.builder.icmp_unsigned("<", key, last), key, last)
        return _count_on(code, table + Int(code, group) * (2 * WORD))

    return enrol


def grouped_tile(code: Code, at: Int) -> None:
    t = Tile(code, at)

    def rows() -> None:
        code.call(lay_out, at)
        tasks = t.tiling.groups.ceil_div(t.tiling.block)
        if t.form.across:
            code.call(list_members, at)
            t.deal(push_groups, tasks * t.place.rows.ceil_div(t.tiling.slot))
        else:
            t.deal(fill_buffers, t.tiling.parts)
            t.deal(fold_groups, tasks)

    rows() if t.form.across else t.row_by_row(rows)


def lay_out(code: Code, at: Int) -> None:
    """Give each group `tiling.room` places, or if that is 0 count how many it needs."""
    t = Tile(code, at)
    enrol, first, stop, room = _enroller(t), t.word(0), t.word(2 * t.tiling.groups), t.tiling.room
    with code.when(room == 0):
        with code.loop(stop, 2 * WORD, first) as words:
            code.store(words + WORD, 0)
        with code.loop(t.table.length) as element:
            enrol(element)

    def step(words: Int, place: Int) -> Int:
        count = code.load(words, 1)
        if not t.form.across:
            count = code.min(count, (count // BLOCK | 1).log2() + (BLOCK + 1))
        code.store(words, place, 0)
        return place + code.select(room == 0, count, room)

    code.carry(first, stop, 0, step, 2 * WORD)


def _stack(t: Tile, first: Int) -> Counter:
    """A group's counter. It follows the group's buffer, and has no levels below a block's."""
    return Counter(t.shared(), 1, first + (BLOCK - (BLOCK.bit_length() - 1)))


def fill_buffers(code: Code, helper: Int, part: Int, at: Int) -> None:
    """For one part of the groups: vectors pick out a batch of its elements, and a scalar loop
    then moves each to its group's buffer."""
    t = Tile(code, at)
    bases, lifted, buffers, builder = t.bases(), t.private(helper), t.shared(), t.builder
    length, share = t.table.length, t.tiling.groups.ceil_div(t.tiling.parts)
    lowest = part * share
    span, table = code.max(code.min(share, t.tiling.groups - lowest), 0), t.word(2 * lowest)
    targets = code.allocate(WORD * (BATCH + t.lanes))  # the address of each one's group's words

    def find(element: Int, held: Int) -> list[Int]:
        addresses, count = moved(bases, t.strides, element), length - element
        for steps in (AHEAD, AHEAD + t.lanes // 2):
            t.prefetch(addresses, t.key + 1, steps)
        state, keys = t.lifted(addresses, element, count), t.fetch(t.key, addresses, count)
        groups = builder.sub(builder.sext(keys, t.vector(I64)), t.spread(lowest))
        in_part = builder.and_(builder.icmp_unsigned("<", groups, t.spread(span)), t.below(count))
        words = builder.add(builder.mul(groups, t.spread(2 * WORD)), t.spread(table))
        lifted.append(held, state, in_part)
        t.pack(targets + WORD * held, words, in_part)
        return [element + t.lanes, held + t.flags(in_part).bit_count()]

    def place(number: Int, _first: Int, _count: Int) -> list[Int]:
        first, count = _count_on(code, code.load(targets, number))
        buffers.copy(first + (count & BLOCK - 1), lifted, number)
        return [number + 1, first, count + 1]

    def batch(element: Int) -> list[Int]:
        element, held = code.repeat(
            [element, 0], lambda next, held: (next < length) & (held <= BATCH - t.lanes), find
        )

        def until_full(number: Int) -> list[Int]:
            """The call stays out of the inner loop, which then keeps its values in registers."""
            number, first, count = code.repeat(
                [number, 0, 1], lambda n, _, count: (n < held) & ((count & BLOCK - 1) != 0), place
            )
            with code.when((count & BLOCK - 1) == 0):
                code.call(flush, at, first, count - BLOCK)
            return [number]

        code.repeat([0], lambda number: number < held, until_full)
        return [element]

    code.repeat([0], lambda element: element < length, batch)


def flush(code: Code, at: Int, first: Int, position: Int) -> None:
    t = Tile(code, at)
    stack, buffers, carry = _stack(t, first), t.shared(), Carry.at(position, BLOCK)
    state = stack.precede(carry.blocks, buffers.fold(first, code.constant(BLOCK)), BLOCK)
    buffers.store_lane(stack.at(carry.level), state)


def _each_group(t: Tile, task: Int, body: Callable[[list[Int], Int, Int], None]) -> None:
    """`body(addresses, first, count)` with the outputs at each group of a task."""
    code, tiling = t.code, t.tiling
    bases, words, start = t.bases(), t.word(0), task * tiling.block
    with code.loop(code.min(start + tiling.block, tiling.groups), start=start) as group:
        first, count = (code.load(words, 2 * group + k) for k in range(2))
        with code.when(count > (0 if t.form.update else -1)):
            outputs = moved(bases, t.strides, group)[t.key + 1 :]
            body(bases[: t.key + 1] + outputs, first, count)


def fold_groups(code: Code, _helper: Int, task: Int, at: Int) -> None:
    t = Tile(code, at)
    buffers = t.shared()

    def fold(addresses: list[Int], first: Int, count: Int) -> None:
        stack, held = _stack(t, first), count & BLOCK - 1
        last = code.select(held > 0, held, count & -count)
        flushed = code.select(
            (held == 0) & (count > 0), stack.at((count | 1 << 62).trailing_zeros()), first
        )
        state = stack.precede(count - last, buffers.fold(flushed, held), last)
        t.conclude_row(addresses, state, count)

    _each_group(t, task, fold)


def list_members(code: Code, at: Int) -> None:
    t = Tile(code, at)
    members, enrol, length = t.word(2 * t.tiling.groups), _enroller(t), t.table.length
    with code.loop(length) as element:
        first, count = enrol(element)
        code.store(members + WORD * code.min(first + count, length - 1), element)


def push_groups(code: Code, helper: Int, number: Int, at: Int) -> None:
    """Some groups, for as many rows as a stack has room for."""
    t = Tile(code, at)
    states, slot, last = t.private(helper), t.tiling.slot, t.table.length - 1
    members, tasks = t.word(2 * t.tiling.groups), t.tiling.groups.ceil_div(t.tiling.block)
    start = number // tasks * slot
    rows = code.min(slot, t.place.rows - start)

    def member(place: Int) -> Int:
        return code.max(code.min(code.load(members, code.min(place, last)), last), 0)

    def push(addresses: list[Int], first: Int, count: Int) -> None:
        addresses, distance = moved(addresses, t.row_strides, start), AHEAD // 2
        with code.when(count > 0), code.loop(count) as position:
            element = member(first + position)
            later = member(first + position + (rows + distance) // rows)
            line, carry = moved(addresses, t.strides, element), Carry.at(position)
            with code.loop(rows, t.lanes) as row:
                here = moved(line, t.row_strides, row)
                t.prefetch(here, t.key, later - element)
                Counter(states, slot, row).push(t.lifted(here, element, rows - row), carry)
        with code.either(count > 0) as branches:
            for branch, some in zip(branches, (True, False), strict=True):
                with branch, code.loop(rows, t.lanes) as row:
                    state = Counter(states, slot, row).total(count) if some else t.nothing()
                    here = moved(addresses, t.row_strides, row)
                    t.conclude(here, state, t.spread(count), rows - row)

    _each_group(t, number % tasks, push)
