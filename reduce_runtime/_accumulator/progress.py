"""What a stream has reduced so far, and the results of that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reduce_runtime._accumulator.blocks import CPU, Block
from reduce_runtime._accumulator.counters import Counters
from reduce_runtime._accumulator.reader import Reader
from reduce_runtime._accumulator.request import Form
from reduce_runtime._accumulator.stack import Stack
from reduce_runtime._runtime import prepared
from reduce_runtime._runtime.defaults.views import as_bits
from reduce_runtime._runtime.planner import aligned_blocks


class Progress(NamedTuple):
    """Positions `start` to `stop` along the first reduced dim, as the states of aligned blocks."""

    start: int
    stop: int
    #: None until the first chunk.
    form: Form | None = None
    #: Where results go. The states are on the CPU instead if no backend serves it.
    device: torch.device = CPU
    #: The last chunk was of NumPy arrays, and so are the results.
    arrays: bool = False
    #: The states are in one of three places: in separate tensors that are never written again, in
    #: the first rows of a stack, or, once a chunk has had a mask, in counters.
    separate: Sequence[Block] = ()
    stack: Stack | None = None
    counters: Counters | None = None
    #: What pushed the last chunk onto `stack`, and will likely do for the next.
    reader: Reader | None = None

    def spans(self) -> list[tuple[int, int]]:
        """The start and size of each block, in elements."""
        each = self.form.per_position if self.form else 0
        return aligned_blocks(self.start * each, self.stop * each)

    def blocks(self, device: torch.device, copy: bool = False) -> list[Block]:
        """The states. Without `copy`, the next update may overwrite them."""
        blocks = self._stored()
        if self.form and self._is_plain():
            blocks = [b._replace(state=self.form.widened(b.state, "cpu")) for b in blocks]
        return [block.to(device, copy) for block in blocks]

    def _stored(self) -> list[Block]:
        if not self.stack:
            return list(self.separate)
        spans = self.spans()
        rows = self.stack.states(len(spans))
        return [Block(*span, row) for span, row in zip(spans, rows, strict=True)]

    def _is_plain(self) -> bool:
        stack, form = self.stack, self.form
        return bool(stack and form and len(stack.fields) < len(form.program.state))

    def plain_blocks(self) -> list[Block] | None:
        """The states in the plain form on the CPU, unless they hold more than those would."""
        if self._is_plain() or not (self.form and self.form.plain):
            return self._stored()
        blocks, fields = self.blocks(CPU), len(self.form.plain.program.state)
        for block in blocks:
            pairs = zip(block.state, self.form.widened(block.state[:fields], "cpu"), strict=True)
            if not all(torch.equal(as_bits(a), as_bits(b)) for a, b in pairs):
                return None
        return [block._replace(state=block.state[:fields]) for block in blocks]

    def wrap(self, results: Sequence[Tensor], shape: Sequence[int] | None = None) -> Any:
        """Flat results as the one-shot call returns them, or in another shape."""
        assert self.form is not None
        shape = shape or self.form.call.result_shape(self.form.shape)
        shaped: list[Any] = [result.view(shape).to(self.device) for result in results]
        return self.form.request.wrap(tuple(x.numpy() if self.arrays else x for x in shaped))

    def result_of_nothing(self, length: int, backend: str | None) -> Any:
        """The result, or the error, of the one-shot call on a whole that has no elements."""
        assert self.form is not None
        form, masked = self.form, self.counters is not None
        call = form.request.call(form.chunk(length), form.dtypes[0], masked)
        dtypes = form.dtypes + (torch.bool,) * masked
        nothing = [torch.empty(form.chunk(length), dtype=d, device=self.device) for d in dtypes]
        return self.wrap(prepared.execute(call.but(backend=backend), nothing))
