"""A reduced stretch of a stream, and how one more chunk extends it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from reduce_runtime import _execute
from reduce_runtime._accumulator.blocks import Block, extend, new_state
from reduce_runtime._accumulator.request import Form
from reduce_runtime._accumulator.stack import Stack
from reduce_runtime._backend import Backend, Tensors
from reduce_runtime._planner import aligned_blocks, ceil_pow2
from reduce_runtime._program import Program
from reduce_runtime._specialize import Source, specialize

CPU = torch.device("cpu")

#: States up to this size share a stack with spare rows, onto which a backend pushes a chunk in
#: one call. Larger ones are allocated one by one: launches cost little beside them, and rows a lot.
STACKED_BYTES = 1 << 20


class Stretch(NamedTuple):
    """Positions `start` to `stop` along the first reduced dim, as the states of aligned blocks."""

    start: int
    stop: int
    #: None until the first chunk.
    form: Form | None = None
    #: Where results go. The states are on the CPU instead if no backend serves it.
    device: torch.device = CPU
    #: The states are either `loose`, and never written again, or the first rows of `stack`.
    loose: Sequence[Block] = ()
    stack: Stack | None = None
    #: What pushed the last chunk onto `stack`, and will likely do for the next.
    step: Step | None = None

    def blocks(self, device: torch.device, copy: bool = False) -> list[Block]:
        """The states. Without `copy`, the next update may overwrite them."""
        blocks = list(self.loose)
        if self.form and self.stack:
            spans = aligned_blocks(self.start * self.form.step, self.stop * self.form.step)
            rows = self.stack.states(len(spans))
            blocks = [Block(*span, row) for span, row in zip(spans, rows, strict=True)]
        return [block.to(device, copy) for block in blocks]


def home(form: Form, device: torch.device, backend: str | None) -> torch.device:
    """Where the states of data on `device` are computed and kept."""
    return CPU if _execute.select(backend, device, form.program.emitting)[1] else device


@functools.lru_cache(maxsize=256)
def _choose(
    form: Form, device: torch.device, conjugated: bool, negated: bool, backend: str | None
) -> tuple[Program, Backend, bool]:
    source = Source(form.dtype, conjugated, negated, form.call.dtype)
    program = specialize(form.call.reduction, (source,)).program.emitting
    return program, *_execute.select(backend, device, program)


def _layout(chunk: torch.Tensor, backend: str | None) -> tuple[Any, ...]:
    """All that decides how a chunk is read, but its shape. True is the CPU, and quick to get."""
    device = chunk.is_cpu or chunk.device
    return chunk.stride(), chunk.dtype, device, chunk.is_conj(), chunk.is_neg(), backend


class Step:
    """The work of an update that chunks of one layout and of similar lengths share."""

    def __init__(self, form: Form, layout: tuple[Any, ...], shortest: int, longest: int) -> None:
        strides, dtype, device, conjugated, negated, self.backend = self.layout = layout
        self.form, self.shortest, self.longest = form, shortest, longest
        self.device = device = CPU if device is True else device
        program, runner, self.through_cpu = _choose(form, device, conjugated, negated, self.backend)
        self.as_is = not (dtype.is_complex or negated)
        self.stacked = form.outputs * program.state_bytes <= STACKED_BYTES
        self._axis, self._others = form.axis, list(form.shape)
        del self._others[form.axis]
        self._width, self._stride = dtype.itemsize, strides[form.axis]
        self._reach = _execute.span(form.chunk(1), strides) - self._stride
        views = (tuple(2 * s for s in strides),) * 2 if dtype.is_complex else (strides,)
        self.launch = _execute.fresh_launch(form.call, program, device, form.chunk(longest), views)
        if self.stacked and 0 not in self.launch.shape and not self.through_cpu:
            self.push = runner.prepare_push(self.launch)

    def measure(self, chunk: Any, backend: str | None) -> int:
        """The length of a plain chunk that this step can read, or else 0."""
        if type(chunk) is not torch.Tensor or chunk.requires_grad:
            return 0
        try:
            if _layout(chunk, backend) != self.layout:
                return 0
            others = list(chunk.shape)
            length = others.pop(self._axis)
            reach = (chunk.storage_offset() + self._reach + length * self._stride) * self._width
            stored = chunk.data_ptr() and reach <= chunk.untyped_storage().nbytes()
        except RuntimeError:  # it has no strided memory
            return 0
        fits = others == self._others and self.shortest <= length <= self.longest
        return length if stored and fits else 0

    def loosely(self, held: Stretch, chunk: torch.Tensor) -> Sequence[Block]:
        """The blocks of `held` and the chunk together."""
        pieces = self._pieces(_execute.operands([chunk]), held.stop * self.form.step)
        return extend(self.form, held.blocks(self.device, bool(held.stack)), pieces, self.backend)

    def _pieces(self, inputs: Tensors, position: int) -> Iterator[Block]:
        form, whole = self.form, replace(self.launch, shape=tuple(inputs[0].shape))
        base = position if whole.program.uses_index else 0  # so that launches repeat
        for start, size in aligned_blocks(position, position + whole.shape[form.axis] * form.step):
            first = start - position
            launch = replace(whole, start=first, stop=first + size, count=size, index_base=base)
            state = new_state(form.program, form.outputs, self.device)
            _execute.prepare(launch, self.backend)(inputs, [f.view(form.kept) for f in state])
            yield Block(start, size, state)


steps = functools.lru_cache(maxsize=1024)(Step)


def step_for(form: Form, chunk: torch.Tensor, backend: str | None) -> Step:
    length, strides = chunk.shape[form.axis], chunk.stride()
    shortest = longest = length
    # Otherwise the planner may walk another reduced dim outside the one whose length varies.
    if length and all(0 < strides[dim] <= strides[form.axis] for dim in form.call.dims[1:]):
        longest = ceil_pow2(length)
        shortest = longest // 2 + 1
    return steps(form, _layout(chunk, backend), shortest, longest)
