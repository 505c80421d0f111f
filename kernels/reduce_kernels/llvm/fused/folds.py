"""The pass that leaves each row's state, for a combine that may be padded.

An *item* is one vector of elements: neighbours in a row, or the same element of neighbouring rows.
A *group* of a few items is folded in registers, and pushed onto a binary counter, the *stack*. Its
level n holds the result of 2^n items. Along a row, merging two vectors combines neighbouring
lanes, so each lane of level n stands for 2^n neighbouring elements.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from llvmlite import ir

from reduce_kernels.llvm.builder import I64, Code, Int, Number, moved
from reduce_kernels.llvm.fused.operands import Operands, Window
from reduce_kernels.llvm.fused.table import DENSE, SPLAT
from reduce_kernels.llvm.vectors import State, depth_first
from reduce_runtime.plugin import Type


def fold_tile(code: Code, header: Int, tile: Int) -> None:
    kind = _Across if code.module.options.across else _Along
    if kind is _Along and code.module.program.order_free:  # type: ignore[union-attr]
        kind = _AnyOrder
    kind(code, header, tile).fold()


class _Fold(Operands):
    #: Elements of a row in an item.
    item: int

    def __init__(self, code: Code, header: Int, tile: Int) -> None:
        super().__init__(code, header, tile)
        assert self.program.padding is not None
        self.padding = list(map(self.constant, self.program.padding, self.program.state))
        self.inputs = range(len(self.program.inputs))
        self.stack, self.index_base = self.tile.private, self.header.index_base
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

    def merge(self, a: State, b: State) -> State:
        return self.combine(a, b, 0, 0)

    def tree(self, leaf: Callable[[int], State], size: int) -> State:
        return depth_first(leaf, lambda a, b, _: self.combine(a, b, 0, 0), 0, size)

    def slot(self, level: Number, lane: Int) -> Int:
        return self.width * (level + self.items) + lane

    def top(self, position: Int, items: int) -> Int:
        """The level at which the group of items that starts here comes to rest."""
        return (~((position - self.start) // self.item | items - 1)).trailing_zeros()

    def push(self, state: State, lane: Int, level: Number, top: Int) -> None:
        def merge(below: Int, *state: ir.Value) -> State:
            return self.merge(self.load(self.stack, self.slot(below, lane)), list(state))

        self.store(self.stack, self.slot(top, lane), self.code.carry(level, top, state, merge))

    def close(self, lane: Int, least: int) -> State:
        """Merge what the stack holds, from the lowest level up."""
        items = (self.stop - self.start).ceil_div(self.item).round_up(least)
        lowest = items.trailing_zeros()

        def merge(level: Int, *state: ir.Value) -> State:
            held = ((items - 1 >> level) & 1 != 0).ir
            left = self.choose(held, self.load(self.stack, self.slot(level, lane)), state)
            return self.merge(left, self.choose(held, state, self.padding))

        state = self.load(self.stack, self.slot(lowest, lane))
        return self.code.carry(lowest, (items * 2 - 1).log2(), state, merge)

    def put_states(self, lane: Int, state: State, window: Window | None) -> None:
        for k, field in enumerate(state, len(self.inputs)):
            size = self.dtypes[k].itemsize
            bits = self.builder.bitcast(self.to_memory(field), self.bits(size))
            self.put(k, self.origins[k] + lane * size, bits, window)


class _Across(_Fold):
    item = 1

    def _push(self, starts: list[Int], position: Int, items: int) -> None:
        top = self.top(position, items)
        rows = [moved(starts, self.run_strides, n) for n in range(items)]

        def body(lane: Int, window: Window | None) -> None:
            def leaf(n: int) -> State:
                addresses = moved(rows[n], self.lane_strides, lane)
                for k in self.inputs:
                    self.prefetch(k, addresses[k])
                elements = [self.fetch(k, addresses[k], window) for k in self.inputs]
                return self.lift(elements, self.spread(self.index_base + position + n))

            self.push(self.tree(leaf, items), lane, items.bit_length() - 1, top)

        self.sweep(self.rows, body)

    def push_groups(self, addresses: list[Int], position: Int, size: Int) -> None:
        with self.code.loop(size, self.items) as done:
            self._push(moved(addresses, self.run_strides, done), position + done, self.items)

    def push_ragged(self, addresses: list[Int], position: Int, end: Int) -> Number:
        self._push(addresses, position, 1)
        return 1

    def write_states(self) -> None:
        self.sweep(self.rows, lambda lane, end: self.put_states(lane, self.close(lane, 1), end))


class _Along(_Fold):
    def __init__(self, code: Code, header: Int, tile: Int) -> None:
        super().__init__(code, header, tile)
        self.item = self.lanes
        # Then a 32-bit word holds two neighbours, of which a shift or a mask widens either.
        self.packed = all(
            self.kinds[k] == SPLAT or (self.kinds[k], self.dtypes[k]) == (DENSE, torch.bfloat16)
            for k in self.inputs
        )

    def merge(self, a: State, b: State) -> State:
        left, right = (self.pick(a, b, range(odd, 2 * self.lanes, 2)) for odd in (0, 1))
        return self.combine(left, right, 0, 0)

    def lift_at(self, elements: State, position: Int, step: int = 1) -> State:
        lanes = self.vector(I64)(list(range(0, step * self.lanes, step)))
        return self.lift(elements, self.builder.add(self.spread(self.index_base + position), lanes))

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
        def pairs(first: int) -> tuple[State, list[int]]:
            a, b = leaf(first // self.lanes), leaf(first // self.lanes + 1)
            evens = list(range(0, 2 * self.lanes, 2)) if packed else self.near_evens
            if not packed:
                a, b = (self.pick(a, b, [k + odd for k in evens]) for odd in (0, 1))
            return self.combine(a, b, 0, 0), [first + k for k in evens]

        return self.fold_neighbours(pairs, self.items, lambda a, b, _: self.combine(a, b, 0, 0))

    def push_groups(self, addresses: list[Int], position: Int, size: Int) -> None:
        with self.code.loop(self.rows) as row:
            group = self.groups(addresses, row)
            with self.code.loop(size, self.items * self.lanes) as done:
                state = self.fold_group(group(done, position + done), self.packed)
                top = self.top(position + done, self.items)
                self.push(state, row * self.lanes, self.items.bit_length() - 1, top)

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
        top = self.top(position, self.items)
        blank = code.allocate(whole * self.program.state_bytes)
        for first in range(0, whole, lanes):
            self.store(blank, first, self.padding)
        others = code.select(skipped == 0, blank, self.stack)
        pitch = code.select(skipped == 0, 0, whole)
        starts = moved(addresses, self.lane_strides, -skipped)
        with code.loop(self.rows) as row:
            group, states = moved(starts, self.row_strides, row), []
            for first, window in zip(range(0, whole, lanes), windows, strict=True):
                at = moved(group, self.lane_strides, first)
                lifted = self.lift_window(at, position - skipped + first, window)
                before = self.load(others, row * pitch + first)
                states.append(self.choose(window.mask, lifted, before))
            with code.either(complete) as (last_run, more_runs):
                with last_run:
                    state = self.fold_group(states.__getitem__, packed=False)
                    self.push(state, row * lanes, self.items.bit_length() - 1, top)
                with more_runs:
                    for n, state in enumerate(states):
                        self.store(self.stack, row * whole + n * lanes, state)
        return size

    def write_states(self) -> None:
        with self.code.loop(self.width, self.lanes) as lane:
            self.store(self.stack, lane, self.close(lane, self.items))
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
            pair = self.load(stack, lane * 2), self.load(stack, second)
            self.store(stack, lane, self.merge(*pair))
        self.sweep(self.rows, lambda lane, end: self.put_states(lane, self.load(stack, lane), end))


class _AnyOrder(_Along):
    """Along a row, if order cannot change the result: a running vector replaces the stack."""

    def fold(self) -> None:
        with self.code.loop(self.width, self.lanes) as lane:
            self.store(self.stack, lane, self.padding)
        code, size = self.code, self.items * self.lanes
        with self.runs() as (first, end, starts), code.loop(self.rows) as row:
            group, whole = self.groups(starts, row), (end - first) & -size

            def many(done: Int, *state: ir.Value) -> State:
                return self.combine(list(state), self.tree(group(done, first), self.items), 0, 0)

            def one(done: Int, *state: ir.Value) -> State:
                window = Window(0, end - first - done)
                addresses = moved(moved(starts, self.row_strides, row), self.lane_strides, done)
                lifted = self.lift_window(addresses, first, window)
                combined = self.combine(list(state), lifted, 0, 0)
                return self.choose(self.mask(window), combined, state)

            state = code.carry(0, whole, self.load(self.stack, row * self.lanes), many, size)
            state = code.carry(whole, end - first, state, one, self.lanes)
            self.store(self.stack, row * self.lanes, state)
        self.write_lanes()
