"""What a stream has reduced so far: where its states lie, and their result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from reduce_runtime._accumulator.chunks import PreparedUpdate
from reduce_runtime._accumulator.counters import Counters
from reduce_runtime._accumulator.request import Spec
from reduce_runtime._runtime import prepared
from reduce_runtime._runtime.defaults.blocks import Block, Tree
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import as_bits, operands
from reduce_runtime._runtime.planner import aligned_blocks

CPU = torch.device("cpu")


class Progress(NamedTuple):
    """Positions `start` to `stop` along the first reduced dim, as the states of aligned blocks."""

    start: int
    stop: int
    #: None until the first chunk.
    spec: Spec | None = None
    #: Where results go. The states are on the CPU instead if no backend serves it.
    device: torch.device = CPU
    #: The last chunk was of NumPy arrays, and so are the results.
    arrays: bool = False
    #: The states are in one of three places: in separate tensors that are never written again, in
    #: the first rows of a stack, or, once a chunk has had a mask, in counters.
    separate: Sequence[Block] = ()
    stack: Stack | None = None
    counters: Counters | None = None
    #: What pushed the last chunk onto `stack`. The next chunk is likely to fit it too.
    last_update: PreparedUpdate | None = None

    def spans(self) -> list[tuple[int, int]]:
        """The start and size of each block, in elements."""
        each = self.spec.per_position if self.spec else 0
        return aligned_blocks(self.start * each, self.stop * each)

    def blocks(self, device: torch.device, copy: bool = False) -> list[Block]:
        """The states, never in the plain form. Without `copy`, an update may overwrite them."""
        blocks = self.stack.blocks(self.spans()) if self.stack else self.separate
        if self.spec and self.stack and self.stack.plain:
            blocks = [b._replace(state=self.spec.widened(b.state, "cpu")) for b in blocks]
        return [block.to(device, copy) for block in blocks]

    def plain_blocks(self, spec: Spec) -> list[Block] | None:
        """The states in the plain form on the CPU, or None if that would lose part of them."""
        if self.stack and self.stack.plain:
            return self.stack.blocks(self.spans())
        assert spec.plain is not None
        blocks, fields = self.blocks(CPU), len(spec.plain.program.state)
        for block in blocks:
            pairs = zip(block.state, spec.widened(block.state[:fields], "cpu"), strict=True)
            if not all(torch.equal(as_bits(a), as_bits(b)) for a, b in pairs):
                return None
        return [block._replace(state=block.state[:fields]) for block in blocks]

    def result(
        self,
        length: int,
        backend: str | None,
        finish: Callable[[Tree, list[Block], Tensors], None] = Tree.finish,
    ) -> Any:
        """What the one-shot call returns, or raises, for a whole of `length` positions.

        `finish` writes the flat, real results. Between ranks it also fetches the others' blocks.
        """
        spec, masked = self.spec, self.counters is not None
        assert spec is not None
        if length * spec.per_position * spec.outputs:
            place = spec.state_device(self.device, backend)
            results: Tensors = [
                torch.empty(spec.outputs, dtype=d, device=place) for d in spec.results
            ]
            if self.counters:
                self.counters.to(place).finish(spec.tree(backend, masked), operands(results))
            else:
                finish(spec.tree(backend), self.blocks(place), operands(results))
        else:
            shape, dtypes = spec.chunk_shape(length), spec.dtypes + (torch.bool,) * masked
            call = spec.request.call(shape, dtypes[0], masked).but(backend=backend)
            empty = [torch.empty(shape, dtype=dtype, device=self.device) for dtype in dtypes]
            results = prepared.execute(call, empty)
        return spec.wrap(results, spec.call.result_shape(spec.shape), self.device, self.arrays)


class Stack:
    """Small states, in the rows of one tensor per field, which a backend's push overwrites.

    It starts with the states of `blocks`, and has rows for fewer elements than `capacity`. They
    may be `plain` states for as long as nothing has overflowed or underflowed.
    """

    def __init__(
        self, spec: Spec, blocks: Sequence[Block], elements: int, device: torch.device, plain: bool
    ) -> None:
        self.device, self.capacity, self.plain = device, 1 << elements.bit_length(), plain
        rows = 2 * elements.bit_length()
        with torch.inference_mode(False):  # later updates write it, in either mode
            self.fields = [
                torch.empty((rows, *spec.kept), dtype=field.dtype, device=device)
                for field in ((plain and spec.plain) or spec).program.state
            ]
            self._flat = [field.view(rows, spec.outputs) for field in self.fields]
        states = zip(*(block.state for block in blocks), strict=True)
        for field, old in zip(self._flat, states, strict=False):
            field[: len(old)] = torch.stack(old)
        # Reading a large chunk evicts torch's dispatcher from the CPU cache. NumPy copies with less
        # code, and so sooner.
        self._on_host = device.type == "cpu"
        self._arrays: list[Any] = [f.numpy() if self._on_host else f for f in self._flat]

    def blocks(self, spans: Sequence[tuple[int, int]]) -> list[Block]:
        rows = zip(*(field[: len(spans)].unbind() for field in self._flat), strict=True)
        return [Block(*span, row) for span, row in zip(spans, rows, strict=True)]

    def save(self, rows: slice) -> list[Any]:
        return [x[rows].copy() if self._on_host else x[rows].clone() for x in self._arrays]

    def restore(self, rows: slice, saved: list[Any]) -> None:
        for array, copy in zip(self._arrays, saved, strict=True):
            array[rows] = copy


def rows_at_risk(origin: int, position: int, stop: int) -> slice | None:
    """The rows in use that a push from `position` to `stop` may overwrite."""
    low = (position ^ stop).bit_length()
    settled = position >> low << low  # no block that ends by `stop` reaches across this
    if settled == position:
        return None
    return slice(_count_blocks(origin, settled), _count_blocks(origin, position))


def _count_blocks(start: int, stop: int) -> int:
    """`len(aligned_blocks(start, stop))`: blocks grow up to the roundest position, then shrink."""
    if stop <= start:
        return 0
    low = (start ^ stop).bit_length() - 1
    peak = stop >> low << low
    return (peak - start).bit_count() + (stop - peak).bit_count()
