"""Reducing a tensor chunk by chunk, with the bits of one call on the whole."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from reduce_runtime._accumulator import checkpoint
from reduce_runtime._accumulator.chunks import Chunk, PreparedUpdate
from reduce_runtime._accumulator.counters import Counters
from reduce_runtime._accumulator.progress import Progress, Stack, rows_at_risk
from reduce_runtime._accumulator.request import Spec, bind, difference, parse
from reduce_runtime._reduction import Reduction
from reduce_runtime._runtime.execute import launch_of, prepare_scan
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import operands
from reduce_runtime._runtime.registry import chosen, find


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
        self._progress = Progress(start, start)

    @property
    def start(self) -> int:
        """The position of its first chunk."""
        return self._progress.start

    @property
    def stop(self) -> int:
        """The position of its next chunk."""
        return self._progress.stop

    def update(self, chunk: Any, *others: Any, where: Any = None) -> Accumulator:
        """Take in the next chunk of each input, or only the elements that `where` selects.

        They are tensors on any device or NumPy arrays, they broadcast, and they are not kept.
        """
        if is_dynamo_compiling():
            return torch.compiler.disable(self.update)(chunk, *others, where=where)
        progress, backend = self._progress, self._backend or chosen.get()
        # Reading a large chunk evicts the interpreter from the CPU cache, so Python runs slowly
        # here. Skip the checks when the chunk has the previous one's layout.
        last = None if others or where is not None else progress.last_update
        if last and (length := last.length_of(chunk, backend)):
            self._push(last, (chunk,), self._stop_after(length, last.spec), progress.device, False)
        else:
            self._take(self._check("update", (chunk, *others), where, backend), backend)
        return self

    def scan(self, chunk: Any, *others: Any) -> Any:
        """Take in the next chunk as `update` does, and return its part of the whole's scan."""
        if is_dynamo_compiling():
            return torch.compiler.disable(self.scan)(chunk, *others)
        progress, backend = self._progress, self._backend or chosen.get()
        checked = self._check("scan", (chunk, *others), None, backend)
        spec, shape, place = checked.spec, checked.inputs[0].shape, checked.inputs[0].device
        if len(spec.call.dims) > 1:
            raise ValueError(f"scan(): a scan runs along one dim, not {spec.call.dims}")
        if self.start:
            raise ValueError(
                "scan(): a scan needs every earlier position, but this stream starts at "
                f"{self.start}"
            )
        if progress.counters:
            raise ValueError("scan(): a scan cannot follow a chunk that had a mask")
        results = [torch.empty(shape, dtype=dtype, device=place) for dtype in spec.results]
        if shape.numel():
            inputs, outputs = operands(checked.inputs), operands(results)
            strides = (tuple(x.stride() for x in side) for side in (inputs, outputs))
            program = spec.program_for(checked.inputs)
            launch = launch_of(spec.call, program, place, (*shape,), *strides)
            stack = progress.stack
            if stack is None or stack.device != place or stack.plain:
                stack = Stack(spec, progress.blocks(place), progress.stop, place, False)
            prepare_scan(launch, False, backend)(inputs, outputs, stack.fields, progress.stop)
        scanned = spec.wrap(results, shape, checked.device, checked.arrays)
        self._take(checked, backend)
        return scanned

    def _check(self, name: str, inputs: tuple[Any, ...], where: Any, backend: str | None) -> Chunk:
        """The chunk, on the device that will compute its states."""
        chunk = Chunk.check(name, self._request, inputs, where)
        self._check_fits("the chunk", chunk.spec, RuntimeError)
        if where is not None and self.start:
            raise ValueError(
                f"{name}(): with a mask, a stream must start at 0, not {self.start}: an element's "
                "place in the tree depends on how many were selected before it"
            )
        place = chunk.spec.state_device(chunk.device, backend)
        return chunk if place == chunk.device else chunk.to(place)

    def _stop_after(self, length: int, spec: Spec) -> int:
        stop = self._progress.stop + length
        if (end := stop * spec.per_position) >> 63:
            raise OverflowError(f"update(): a stream holds under 2^63 elements, not {end}")
        return stop

    def _take(self, chunk: Chunk, backend: str | None) -> None:
        """Add a checked chunk to the counters, the stack or the separate blocks."""
        progress, (spec, inputs, mask, device, arrays) = self._progress, chunk
        stop, first = self._stop_after(chunk.length, spec), inputs[0]
        position, place = progress.stop * spec.per_position, first.device
        after = Progress(progress.start, stop, spec, device, arrays)
        if mask is not None or progress.counters:
            if (counters := progress.counters) is None:
                counters = Counters.from_blocks(spec, progress.blocks(place, copy=True), place)
            if first.numel():
                mask = first.new_ones((), dtype=torch.bool) if mask is None else mask
                mask = mask.expand(first.shape)
                counters = counters.to(place).push(spec, inputs, mask, position, backend)
            self._progress = after._replace(counters=counters)
        elif not first.numel():
            self._progress = after._replace(separate=progress.separate, stack=progress.stack)
        elif (update := chunk.prepare_update(backend)).stacked:
            self._push(update, operands(inputs), stop, device, arrays)
        else:
            tree = spec.tree(backend)
            added = tree.blocks_of(update.launch, operands(inputs), position)
            joined = tree.extend(progress.blocks(place, copy=bool(progress.stack)), added)
            self._progress = after._replace(separate=joined)

    def _push(
        self, update: PreparedUpdate, inputs: Tensors, stop: int, device: torch.device, arrays: bool
    ) -> None:
        """Overwrite the stack with the states up to `stop`. A failure puts the old rows back."""
        progress, spec, place = self._progress, update.spec, update.device
        each, stack, errors = spec.per_position, progress.stack, update.range_errors
        origin, position, end = progress.start * each, progress.stop * each, stop * each
        if stack is None or end - origin >= stack.capacity or stack.device != place:
            plain = None if errors is None else progress.plain_blocks(spec)
            blocks = progress.blocks(place) if plain is None else plain
            stack = Stack(spec, blocks, end - origin, place, plain is not None)
        rows = rows_at_risk(origin, position, end)
        saved, pushed = stack.save(rows) if rows else [], stack
        try:
            if done := not stack.plain:
                update.push(inputs, stack.fields, origin, position, end - position)
            elif errors is not None:
                before = errors[0]
                update.push_plain(inputs, stack.fields, origin, position, end - position)
                done = errors[0] == before
            if not done:  # the plain states left the range, or this backend could not tell
                if rows:
                    stack.restore(rows, saved)
                pushed = Stack(spec, progress.blocks(place), end - origin, place, False)
                update.push(inputs, pushed.fields, origin, position, end - position)
            last = update if device == place else None
            self._progress = Progress(
                progress.start, stop, spec, device, arrays, (), pushed, None, last
            )
        except BaseException:  # out of memory, say, or an interrupt
            self._progress = progress
            if rows:
                stack.restore(rows, saved)
            raise

    def merge(self, following: Accumulator) -> Accumulator:
        """Take in the accumulator that starts where this one stops. That one is not changed."""
        mine, theirs = mergeable(self), mergeable(following)
        check_adjacent("this accumulator", mine.stop, "the other", theirs.start)
        known = mine if mine.spec else theirs
        if known.spec is None:
            return self
        spec = mine.spec or bind(self._request, known.spec.shape, known.spec.dtypes)
        other = theirs.spec or bind(following._request, spec.shape, spec.dtypes)
        if spec.key != other.key:
            raise ValueError(f"the other accumulator does not fit: {difference(spec, other)}")
        backend = self._backend or chosen.get()
        tree, place = spec.tree(backend), spec.state_device(known.device, backend)
        joined = tree.extend(*(side.blocks(place, bool(side.stack)) for side in (mine, theirs)))
        self._progress = Progress(mine.start, theirs.stop, spec, known.device, known.arrays, joined)
        return self

    def result(self) -> Any:
        """What the one-shot call returns for the chunks so far, on the last one's device.

        With `start` > 0 they keep their places in the whole: indices count from its beginning,
        and floats are rounded as its tree rounds them.
        """
        if self._progress.spec is None:
            raise RuntimeError(
                "result(): there has been no chunk to give a shape and dtype; an empty one will do"
            )
        return self._progress.result(self.stop - self.start, self._backend or chosen.get())

    def state_dict(self) -> dict[str, Any]:
        """A copy of its state on the CPU, which `torch.load(weights_only=True)` can read."""
        return checkpoint.save(self._request, self._progress)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint of the same reduction, whose `start` replaces its own."""
        loaded = checkpoint.load(self._request, state_dict)
        if loaded.spec:
            self._check_fits("the checkpoint", loaded.spec, ValueError)
        self._progress = loaded

    def _check_fits(self, what: str, spec: Spec, error: type[Exception]) -> None:
        if (mine := self._progress.spec) and mine.key != spec.key:
            raise error(f"{what} does not fit the chunks so far: {difference(mine, spec)}")

    def __reduce__(self) -> tuple[Any, ...]:
        request = self._request
        arguments = {"keepdim": request.keepdim, "dtype": request.dtype, "backend": self._backend}
        build: Any = type(self)
        fresh = functools.partial(build, **arguments, **dict(request.options))
        return fresh, (request.reduction, request.dims), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        what = self._progress.spec or self._request.text
        return f"<Accumulator {what}, {self.start} to {self.stop}>"


def mergeable(accumulator: Any) -> Progress:
    if not isinstance(accumulator, Accumulator):
        raise TypeError(f"merge(): expected an Accumulator, got {type(accumulator).__name__}")
    if accumulator._progress.counters:
        raise ValueError(
            "merge(): a stream with masks cannot be merged, since an element's place in the tree "
            "depends on how many were selected before it; give all chunks to one accumulator"
        )
    return accumulator._progress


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
