"""The pass that leaves each row's state, for a combine that may be padded.

An *item* is one vector of elements: neighbours in a row, or the same element of neighbouring rows.
A *group* of a few items is folded in registers, and pushed onto a binary counter, the *stack*. Its
level n holds the result of 2^n items. Along a row, merging two vectors combines neighbouring
lanes, so each lane of level n stands for 2^n neighbouring elements.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch

from reduce_kernels.llvm.builder import WORD, Code, Int, Number, moved
from reduce_kernels.llvm.frame import Buffer, Carry, Counter
from reduce_kernels.llvm.fused.operands import Operands, Window
from reduce_kernels.llvm.fused.table import DENSE, SPLAT
from reduce_kernels.llvm.vectors import State, depth_first
from reduce_runtime.plugin import Type


def fold_tile(code: Code, header: Int, tile: Int) -> None:
    kind = _Across if code.module.options.across else _Along
    if kind is _Along and code.module.program.order_free:  # type: ignore[union-attr]
        kind = _AnyOrder
    if code.module.options.abreast:
        kind = _Abreast
    kind(code, header, tile).fold()


def fold_short_runs(code: Code, header: Int, tile: Int) -> None:
    _AcrossRuns(code, header, tile).fold()


class _Fold(Operands):
    #: Elements of a row in an item.
    item: int

    def __init__(self, code: Code, header: Int, tile: Int) -> None:
        super().__init__(code, header, tile)
        assert self.program.padding is not None
        self.padding = self.constants(self.program.padding)
        self.inputs = range(len(self.program.inputs))
        self.stack, self.index_base = Buffer(self, self.tile.private), self.header.index_base
        self.width = self.rows.round_up(self.lanes) if self.across else self.rows * self.lanes

    def fold(self) -> None:
        code, size = self.code, self.item * self.items
        with self.runs() as (first, end, starts):
            position = code.var(first)
            with code.while_(lambda: position < end):
                at = position.now()
                addresses = moved(starts, self.run_strides, at - first)
                whole = code.select((at - self.start) & size - 1 == 0, (end - at) & -size, 0)
                with code.either(whole > 0) as (aligned, ragged):
                    with aligned:
                        self.push_groups(addresses, at, whole)
                        position.set(at + whole)
                    with ragged:
                        position.set(at + self.push_ragged(addresses, at, end))
        self.write_states()

    def push_groups(self, addresses: list[Int], position: Int, size: Int) -> None:
        """Push `size` elements of each row, which are whole and aligned groups of items."""
        raise NotImplementedError

    def push_ragged(self, addresses: list[Int], position: Int, end: Int) -> Number:
        """Push some of what lies before `end` or the next whole group. Returns how much."""
        raise NotImplementedError

    def write_states(self) -> None:
        raise NotImplementedError

    def join(self, a: State, b: State, *_counts: Number) -> State:
        """Combine lane by lane. A combine that may be padded has no use for counts."""
        return self.combine(a, b, 0, 0)

    def merge(self, a: State, b: State, *_counts: Number) -> State:
        """Combine two levels of the stack."""
        return self.join(a, b)

    def counter(self, lane: Int) -> Counter:
        """Below its levels, the stack has room for a group that waits for its next run."""
        return Counter(self.stack, self.width, self.width * self.items + lane, self.merge)

    def carry(self, position: Int, items: int) -> Carry:
        """That of the group of items in which this position lies."""
        return Carry.at((position - self.start) // self.item & -items, items)

    def put_states(self, states: Callable[[Int], State]) -> None:
        """Write `states(lane)` for each vector of rows."""

        def body(lane: Int, window: Window | None) -> None:
            for k, field in enumerate(states(lane), len(self.inputs)):
                bits = self.to_bits(field, self.dtypes[k])
                self.put(k, self.origins[k] + lane * self.widths[k], bits, window)

        self.sweep(self.rows, body)


class _Across(_Fold):
    item = 1

    def _push(self, rows: list[list[Int]], position: Int) -> None:
        """`rows` has the addresses of each item of a group."""
        carry = self.carry(position, len(rows))
        splats = [
            [self.fetch(k, row[k]) if self.kinds[k] == SPLAT else None for k in self.inputs]
            for row in rows
        ]

        def body(lane: Int, window: Window | None) -> None:
            def leaf(n: int) -> State:
                addresses = moved(rows[n], self.lane_strides, lane)
                for k in self.inputs:
                    self.prefetch(k, addresses[k])
                elements = [
                    splats[n][k] or self.fetch(k, addresses[k], window) for k in self.inputs
                ]
                return self.lift(elements, self.spread(self.index_base + position + n))

            self.counter(lane).push(depth_first(leaf, self.join, 0, len(rows)), carry)

        self.sweep(self.rows, body)

    def push_groups(self, addresses: list[Int], position: Int, size: Int) -> None:
        with self.code.loop(size, self.items) as done:
            starts = moved(addresses, self.run_strides, done)
            rows = [moved(starts, self.run_strides, n) for n in range(self.items)]
            self._push(rows, position + done)

    def push_ragged(self, addresses: list[Int], position: Int, end: Int) -> Number:
        self._push([addresses], position)
        return 1

    def write_states(self) -> None:
        length = self.stop - self.start
        self.put_states(lambda lane: self.counter(lane).total(length))


class _AcrossRuns(_Across):
    """For short runs, as in a window. The addresses of items wait until they make a group."""

    def prefetch(self, k: int, address: Int, vectors: int = 1) -> None:
        """Windows overlap, so nearly all that they read is in the cache."""

    def fold(self) -> None:
        code, last, size = self.code, self.items - 1, WORD * len(self.dtypes)
        waiting = code.allocate(size * self.items)

        def held(slot: Number) -> list[Int]:
            return [code.load(waiting + size * slot, k) for k in range(len(self.dtypes))]

        with self.runs() as (first, end, starts), code.loop(end, start=first) as position:
            slot = (position - self.start) & last
            addresses = moved(starts, self.run_strides, position - first)
            code.store(waiting + size * slot, *addresses)
            with code.when(slot == last):
                self._push([held(n) for n in range(self.items)], position - last)
        left = (self.stop - self.start) & last
        with code.when(left > 0), code.loop(left) as slot:
            self._push([held(slot)], self.stop - left + slot)
        self.write_states()


class _Along(_Fold):
    def __init__(self, code: Code, header: Int, tile: Int) -> None:
        super().__init__(code, header, tile)
        self.item = self.lanes
        # Then a 32-bit word holds two neighbours, of which a shift or a mask widens either.
        self.packed = all(
            self.kinds[k] == SPLAT or (self.kinds[k], self.dtypes[k]) == (DENSE, torch.bfloat16)
            for k in self.inputs
        )

    def merge(self, a: State, b: State, *_counts: Number) -> State:
        return self.combine(*self.unzip(a, b), 0, 0)

    def lift_at(self, elements: State, position: Int, step: int = 1) -> State:
        return self.lift(elements, self.ramp(self.index_base + position, step))

    def groups(self, starts: list[Int], row: Int) -> Callable[[Int, Int], Callable[[int], State]]:
        """For the group at an offset and position in a row, the function that lifts each item.

        If words are packed, items 0 and 1 are the even and the odd elements of both, and so on.
        """
        starts = moved(starts, self.row_strides, row)
        splats = [self.fetch(k, starts[k]) if self.kinds[k] == SPLAT else None for k in self.inputs]

        def group(offset: Int, position: Int) -> Callable[[int], State]:
            addresses = moved(starts, self.lane_strides, offset)
            for k in self.inputs:
                self.prefetch(k, addresses[k], self.items)

            def leaf(n: int) -> State:
                first = (n & -2 if self.packed else n) * self.lanes
                at = moved(addresses, self.lane_strides, first)
                if not self.packed:
                    elements = [splats[k] or self.fetch(k, at[k]) for k in self.inputs]
                    return self.lift_at(elements, position + first)
                elements = [
                    splats[k] or self.unpack(self.read(at[k], Type.I32), n & 1) for k in self.inputs
                ]
                return self.lift_at(elements, position + (first + (n & 1)), 2)

            return leaf

        return group

    def fold_group(self, leaf: Callable[[int], State], packed: bool) -> State:
        if self.program.on_integers:
            return depth_first(leaf, self.join, 0, self.items)
        return self.fold_vectors(leaf, self.items, packed)

    def fold_vectors(self, leaf: Callable[[int], State], count: int, packed: bool = False) -> State:
        """Each lane of the result stands for `count` neighbouring lanes of the leaves."""

        def pairs(first: int) -> tuple[State, list[int]]:
            a, b = leaf(first // self.lanes), leaf(first // self.lanes + 1)
            evens = list(range(0, 2 * self.lanes, 2)) if packed else self.near_evens
            if not packed:
                a, b = (self.pick(a, b, [k + odd for k in evens]) for odd in (0, 1))
            return self.join(a, b), [first + k for k in evens]

        return self.fold_neighbours(pairs, count, self.join)

    def push_groups(self, addresses: list[Int], position: Int, size: Int) -> None:
        with self.code.loop(self.rows) as row:
            group = self.groups(addresses, row)
            with self.code.loop(size, self.items * self.lanes) as done:
                state = self.fold_group(group(done, position + done), self.packed)
                self.counter(row * self.lanes).push(state, self.carry(position + done, self.items))

    def lift_window(self, addresses: list[Int], position: Int, window: Window) -> State:
        for k in self.inputs:
            self.prefetch(k, addresses[k])
        return self.lift_at([self.fetch(k, addresses[k], window) for k in self.inputs], position)

    def push_ragged(self, addresses: list[Int], position: Int, end: Int) -> Number:
        """The rest of the group is padding. If a run follows, the group waits under the stack."""
        code, lanes, whole = self.code, self.lanes, self.items * self.lanes
        skipped = (position - self.start) & whole - 1
        size = code.min(whole - skipped, end - position)
        windows = [Window(skipped - k, skipped + size - k) for k in range(0, whole, lanes)]
        windows = [window._replace(mask=self.mask(window)) for window in windows]
        complete = (skipped + size == whole) | (end == self.stop)
        carry = self.carry(position, self.items)
        blank = Buffer(self, code.allocate(whole * self.program.state_bytes))
        for first in range(0, whole, lanes):
            blank[first] = self.padding
        others = Buffer(self, code.select(skipped == 0, blank.address, self.stack.address))
        pitch = code.select(skipped == 0, 0, whole)
        starts = moved(addresses, self.lane_strides, -skipped)
        with code.loop(self.rows) as row:
            group, states = moved(starts, self.row_strides, row), []
            for first, window in zip(range(0, whole, lanes), windows, strict=True):
                at = moved(group, self.lane_strides, first)
                lifted = self.lift_window(at, position - skipped + first, window)
                states.append(self.choose(window.mask, lifted, others[row * pitch + first]))
            with code.either(complete) as (last_run, more_runs):
                with last_run:
                    state = self.fold_group(states.__getitem__, packed=False)
                    self.counter(row * lanes).push(state, carry)
                with more_runs:
                    for n, state in enumerate(states):
                        self.stack[row * whole + n * lanes] = state
        return size

    def write_states(self) -> None:
        """Merge the stack from its lowest level up. An empty level counts as padding."""
        items = (self.stop - self.start).ceil_div(self.item).round_up(self.items)
        lowest, levels = items.trailing_zeros(), (items * 2 - 1).log2()
        with self.code.loop(self.width, self.lanes) as lane:
            at = self.counter(lane).at

            def merge(level: Int, state: State) -> State:
                held = ((items - 1 >> level) & 1 != 0).ir
                left = self.choose(held, self.stack[at(level)], state)
                return self.merge(left, self.choose(held, state, self.padding))

            self.stack[lane] = self.code.carry(lowest, levels, self.stack[at(lowest)], merge)
        self.write_lanes()

    def write_lanes(self) -> None:
        """From a vector for each row, at the start of the stack, to a lane for each."""
        code, lanes, stack = self.code, self.lanes, self.stack
        with (
            code.loop(lanes.bit_length() - 1) as halved,
            code.loop(self.width >> halved + 1, lanes) as lane,
        ):
            # Stale states beyond the last vector could overflow or underflow.
            second = code.min(lane * 2 + lanes, ((self.width >> halved) - 1) & -lanes)
            stack[lane] = self.merge(stack[lane * 2], stack[second])
        self.put_states(stack.__getitem__)


class _Abreast(_Along):
    """Along as many rows at once as a vector has lanes.

    Folding an item of each leaves a lane for each row. So the stack needs no shuffles, and those
    rows share the cost of a ragged end.
    """

    merge = _Fold.merge

    def __init__(self, code: Code, header: Int, tile: Int) -> None:
        super().__init__(code, header, tile)
        self.width = self.rows.round_up(self.lanes)
        #: A lane takes this many neighbouring rows in turn, so that it reads one long stream.
        self.turns = self.width // self.lanes

    def counter(self, lane: Int) -> Counter:
        return Counter(self.stack, self.width, self.width * self.lanes + lane, self.merge)

    def _rows(self, starts: list[Int], lane: Int) -> list[list[Int]]:
        """Lanes beyond the last row repeat it."""
        rows = [
            self.code.min(lane // self.lanes + self.turns * n, self.rows - 1)
            for n in range(self.lanes)
        ]
        return [moved(starts, self.row_strides, row) for row in rows]

    def push_groups(self, addresses: list[Int], position: Int, size: Int) -> None:
        code, lanes = self.code, self.lanes
        with code.loop(self.width, lanes) as lane:
            rows = self._rows(addresses, lane)
            with code.loop(size, self.items * lanes) as done:
                here = [moved(row, self.lane_strides, done) for row in rows]
                for row, k in itertools.product(here, self.inputs):
                    self.prefetch(k, row[k], self.items)

                def item(n: int) -> State:
                    def leaf(row: int) -> State:
                        at = moved(here[row], self.lane_strides, n * lanes)
                        elements = [self.fetch(k, at[k]) for k in self.inputs]
                        return self.lift_at(elements, position + done + n * lanes)

                    return self.fold_vectors(leaf, lanes)

                state = depth_first(item, self.join, 0, self.items)
                self.counter(lane).push(state, self.carry(position + done, self.items))

    def push_ragged(self, addresses: list[Int], position: Int, end: Int) -> Number:
        """One item, or a part of one. If a run follows, that waits under the stack."""
        code, lanes = self.code, self.lanes
        skipped = (position - self.start) & lanes - 1
        size = code.min(lanes - skipped, end - position)
        window = Window(skipped, skipped + size)
        window, carry = window._replace(mask=self.mask(window)), self.carry(position, 1)
        complete = (skipped + size == lanes) | (end == self.stop)
        padded = self.builder.not_(self.first(skipped))
        starts = moved(addresses, self.lane_strides, -skipped)
        with code.loop(self.width, lanes) as lane:
            states = []
            for n, at in enumerate(self._rows(starts, lane)):
                others = self.choose(padded, self.padding, self.stack[(lane + n) * lanes])
                lifted = self.lift_window(at, position - skipped, window)
                states.append(self.choose(window.mask, lifted, others))
            with code.either(complete) as (last_run, more_runs):
                with last_run:
                    self.counter(lane).push(self.fold_vectors(states.__getitem__, lanes), carry)
                with more_runs:
                    for n, state in enumerate(states):
                        self.stack[(lane + n) * lanes] = state
        return size

    def write_states(self) -> None:
        code, items = self.code, (self.stop - self.start).ceil_div(self.item)
        with code.loop(self.turns) as turn:
            state = self.counter(turn * self.lanes).total(items)
            window = Window(0, (self.rows - turn).ceil_div(self.turns))
            for k, field in enumerate(state, len(self.inputs)):
                width, held = self.widths[k], code.allocate(self.lanes * self.widths[k])
                code.write(held, self.to_bits(field, self.dtypes[k]))
                self.copy_lanes(
                    k, window, self.origins[k] + turn * width, self.turns * width, held, width
                )


class _AnyOrder(_Along):
    """Along a row, if order cannot change the result: a running vector replaces the stack."""

    def fold(self) -> None:
        with self.code.loop(self.width, self.lanes) as lane:
            self.stack[lane] = self.padding
        code, size = self.code, self.items * self.lanes
        with self.runs() as (first, end, starts), code.loop(self.rows) as row:
            group, whole = self.groups(starts, row), (end - first) & -size

            def many(done: Int, state: State) -> State:
                return self.join(state, depth_first(group(done, first), self.join, 0, self.items))

            def one(done: Int, state: State) -> State:
                window = Window(0, end - first - done)
                addresses = moved(moved(starts, self.row_strides, row), self.lane_strides, done)
                lifted = self.lift_window(addresses, first, window)
                return self.choose(self.mask(window), self.join(state, lifted), state)

            state = code.carry(0, whole, self.stack[row * self.lanes], many, size)
            self.stack[row * self.lanes] = code.carry(whole, end - first, state, one, self.lanes)
        self.write_lanes()
