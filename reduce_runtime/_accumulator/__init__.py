"""Reducing a tensor chunk by chunk, with the bits of one call on the whole."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from reduce_runtime._accumulator import checkpoint
from reduce_runtime._accumulator.counters import Counters
from reduce_runtime._accumulator.progress import Progress
from reduce_runtime._accumulator.reader import Chunk, Reader
from reduce_runtime._accumulator.request import Form, bind, difference, parse
from reduce_runtime._accumulator.stack import Stack, rows_at_risk
from reduce_runtime._reduction import Reduction
from reduce_runtime._runtime.execute import launch_of
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import operands
from reduce_runtime._runtime.registry import chosen, find
from reduce_runtime._runtime.sequences import prepare_scan


class Accumulator:
    """Takes consecutive chunks along the first reduced dim, and holds O(log R) states.

    A method that raises leaves it as it was. One thread at a time may use it.

    Args:
        reduction: The name of a reduction, such as "sum", or a `Reduction`.
        dims: The dims to reduce, or None for all.
        start: The position of its first chunk in the whole, along the first reduced dim.
        keepdim, dtype, backend: As in the one-shot call.
        options: The reduction's own numbers: `correction`, `ord`, or a `Reduction`'s params.
    """

    def __init__(
        self,
        reduction: str | Reduction,
        dims: int | tuple[int, ...] | list[int] | None = 0,
        start: int = 0,
        *,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
        backend: str | None = None,
        **options: Any,
    ) -> None:
        self._request = parse(reduction, dims, keepdim, dtype, options)
        start = check_count("start", start)
        if backend is not None:
            find(backend)
        self._backend = backend
        self._held = Progress(start, start)

    @property
    def start(self) -> int:
        """The position of its first chunk."""
        return self._held.start

    @property
    def stop(self) -> int:
        """The position of its next chunk."""
        return self._held.stop

    def update(self, chunk: Any, *others: Any, where: Any = None) -> Accumulator:
        """Take in the next chunk of each input, or only the elements that `where` selects.

        They are tensors on any device or NumPy arrays, they broadcast, and they are not kept.
        """
        if is_dynamo_compiling():
            return torch.compiler.disable(self.update)(chunk, *others, where=where)
        held, backend = self._held, self._backend or chosen.get()
        # Reading a large chunk evicts the interpreter from the CPU cache, so Python runs slowly
        # here. Skip the checks when the chunk has the previous one's layout.
        reader = None if others or where is not None else held.reader
        if reader and (length := reader.length_of(chunk, backend)):
            self._push(reader, (chunk,), self._stop_after(length, reader.form), held.device, False)
        else:
            self._take(self._check("update", (chunk, *others), where, backend), backend)
        return self

    def scan(self, chunk: Any, *others: Any) -> Any:
        """Take in the next chunk as `update` does, and return its part of the whole's scan."""
        if is_dynamo_compiling():
            return torch.compiler.disable(self.scan)(chunk, *others)
        held, backend = self._held, self._backend or chosen.get()
        checked = self._check("scan", (chunk, *others), None, backend)
        form, shape, place = checked.form, checked.inputs[0].shape, checked.inputs[0].device
        for refused, why in [
            (len(form.call.dims) > 1, f"runs along one dim, not {form.call.dims}"),
            (held.start, f"needs every earlier position, but this stream starts at {held.start}"),
            (held.counters, "cannot follow a chunk that had a mask"),
        ]:
            if refused:
                raise ValueError(f"scan(): a scan {why}")
        results = [torch.empty(shape, dtype=dtype, device=place) for dtype in form.results]
        if shape.numel():
            inputs, outputs = operands(checked.inputs), operands(results)
            strides = (tuple(x.stride() for x in side) for side in (inputs, outputs))
            launch = launch_of(form.call, form.reading(checked.inputs), place, (*shape,), *strides)
            stack = held.stack
            if stack is None or stack.device != place or form.plain:
                stack = Stack(form, held.blocks(place), held.stop, place)
            prepare_scan(launch, False, backend)(inputs, outputs, stack.fields, held.stop)
        scanned = Progress(0, 0, form, checked.device, checked.arrays).wrap(results, shape)
        self._take(checked, backend)
        return scanned

    def _check(self, name: str, inputs: tuple[Any, ...], where: Any, backend: str | None) -> Chunk:
        """The chunk, on the device that will compute its states."""
        chunk = Chunk.of(name, self._request, inputs, where)
        self._check_fits("the chunk", chunk.form, RuntimeError)
        if where is not None and self.start:
            raise ValueError(
                f"{name}(): with a mask, a stream must start at 0, not {self.start}: an element's "
                "place in the tree depends on how many were selected before it"
            )
        place = chunk.form.tree(backend).state_device(chunk.device)
        return chunk if place == chunk.device else chunk.to(place)

    def _stop_after(self, length: int, form: Form) -> int:
        stop = self._held.stop + length
        if (end := stop * form.per_position) >> 63:
            raise OverflowError(f"update(): a stream holds under 2^63 elements, not {end}")
        return stop

    def _take(self, chunk: Chunk, backend: str | None) -> None:
        held, (form, inputs, mask, device, arrays) = self._held, chunk
        stop, first = self._stop_after(chunk.length, form), inputs[0]
        position, place = held.stop * form.per_position, first.device
        after = Progress(held.start, stop, form, device, arrays)
        if mask is not None or held.counters:
            counters = held.counters or Counters.of(form, held.blocks(place, copy=True), place)
            if first.numel():
                mask = first.new_ones((), dtype=torch.bool) if mask is None else mask
                mask = mask.expand(first.shape)
                counters = counters.to(place).push(form, inputs, mask, position, backend)
            self._held = after._replace(counters=counters)
        elif not first.numel():
            self._held = after._replace(separate=held.separate, stack=held.stack)
        elif (reader := chunk.reader(backend)).stacked:
            self._push(reader, operands(inputs), stop, device, arrays)
        else:
            tree = form.tree(backend)
            added = tree.blocks_of(reader.launch, operands(inputs), position)
            joined = tree.extend(held.blocks(place, copy=bool(held.stack)), added)
            self._held = after._replace(separate=joined)

    def _push(
        self, reader: Reader, inputs: Tensors, stop: int, device: torch.device, arrays: bool
    ) -> None:
        held, form = self._held, reader.form
        each, stack = form.per_position, held.stack
        origin, position, end = held.start * each, held.stop * each, stop * each
        errors = reader.range_errors
        if stack is None or end - origin >= stack.capacity or stack.device != reader.device:
            blocks = None if errors is None else held.plain_blocks()
            if blocks is None or form.plain is None:
                stack = Stack(form, held.blocks(reader.device), end - origin, reader.device)
            else:
                stack = Stack(form.plain, blocks, end - origin, reader.device)
        rows = rows_at_risk(origin, position, end)
        saved, pushed = stack.save(rows) if rows else [], stack
        try:
            done = len(stack.fields) == len(form.program.state)
            if done:
                reader.push(inputs, stack.fields, origin, position, end - position)
            elif errors is not None:
                before = errors[0]
                reader.push_plain(inputs, stack.fields, origin, position, end - position)
                done = errors[0] == before
            if not done:  # the plain states left the range, so go on with the whole ones
                if rows:
                    stack.restore(rows, saved)
                pushed = Stack(form, held.blocks(reader.device), end - origin, reader.device)
                reader.push(inputs, pushed.fields, origin, position, end - position)
            again = reader if device == reader.device else None
            self._held = Progress(held.start, stop, form, device, arrays, (), pushed, None, again)
        except BaseException:  # out of memory, say, or an interrupt
            self._held = held
            if rows:
                stack.restore(rows, saved)
            raise

    def merge(self, following: Accumulator) -> Accumulator:
        """Take in the accumulator that starts where this one stops. That one is not changed."""
        if not isinstance(following, Accumulator):
            raise TypeError(f"merge(): expected an Accumulator, got {type(following).__name__}")
        mine, theirs = mergeable(self), mergeable(following)
        check_adjacent("this accumulator", mine.stop, "the other", theirs.start)
        known = mine if mine.form else theirs
        if known.form is None:
            return self
        form = mine.form or bind(self._request, known.form.shape, known.form.dtypes)
        other = theirs.form or bind(following._request, form.shape, form.dtypes)
        if form.key != other.key:
            raise ValueError(f"the other accumulator does not fit: {difference(form, other)}")
        tree = form.tree(self._backend or chosen.get())
        place = tree.state_device(known.device)
        joined = tree.extend(*(side.blocks(place, bool(side.stack)) for side in (mine, theirs)))
        self._held = Progress(mine.start, theirs.stop, form, known.device, known.arrays, joined)
        return self

    def result(self) -> Any:
        """What the one-shot call returns for the chunks so far, on the last one's device.

        With `start` > 0 they keep their places in the whole: indices count from its beginning,
        and floats are rounded as its tree rounds them.
        """
        held, backend = self._held, self._backend or chosen.get()
        if (form := held.form) is None:
            raise RuntimeError(
                "result(): there has been no chunk to give a shape and dtype; an empty one will do"
            )
        if not (held.stop - held.start) * form.per_position * form.outputs:
            return held.result_of_nothing(held.stop - held.start, backend)
        tree = form.tree(backend)
        place = tree.state_device(held.device)
        results = [torch.empty(form.outputs, dtype=d, device=place) for d in form.results]
        if held.counters:
            held.counters.to(place).finish(form.tree(backend, masked=True), operands(results))
        else:
            tree.finish(held.blocks(place), operands(results))
        return held.wrap(results)

    def state_dict(self) -> dict[str, Any]:
        """A copy of its state on the CPU, which `torch.load(weights_only=True)` can read."""
        return checkpoint.save(self._request, self._held)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint of the same reduction, whose `start` replaces its own."""
        loaded = checkpoint.load(self._request, state_dict)
        if loaded.form:
            self._check_fits("the checkpoint", loaded.form, ValueError)
        self._held = loaded

    def _check_fits(self, what: str, form: Form, error: type[Exception]) -> None:
        if (mine := self._held.form) and mine.key != form.key:
            raise error(f"{what} does not fit the chunks so far: {difference(mine, form)}")

    def __reduce__(self) -> tuple[Any, ...]:
        request = self._request
        arguments = {"keepdim": request.keepdim, "dtype": request.dtype, "backend": self._backend}
        build: Any = type(self)
        fresh = functools.partial(build, **arguments, **dict(request.options))
        return fresh, (request.reduction, request.dims), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"<Accumulator {self._held.form or self._request}, {self.start} to {self.stop}>"


def mergeable(accumulator: Accumulator) -> Progress:
    if accumulator._held.counters:
        raise ValueError(
            "merge(): a stream with masks cannot be merged, since an element's place in the tree "
            "depends on how many were selected before it; give all chunks to one accumulator"
        )
    return accumulator._held


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not 0 <= (count := operator.index(value)) < 2**63:
        raise ValueError(f"{name} must be from 0 to 2^63 - 1, got {count}")
    return count


def check_adjacent(left: str, stop: int, right: str, start: int) -> None:
    if stop != start:
        raise ValueError(
            f"merge(): {left} stops at {stop} and {right} starts at {start}, which leaves "
            f"{'a gap' if start > stop else 'an overlap'}; it must start at {stop}"
        )
