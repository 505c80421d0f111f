"""A stream with masks, in which each output has its own count and so its own tree."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reduce_runtime._accumulator.blocks import Block, Tree
from reduce_runtime._accumulator.request import Form
from reduce_runtime._compiler.derived import as_maps, choose, state_mapping
from reduce_runtime._compiler.program import Program
from reduce_runtime._runtime.defaults.masks import pack
from reduce_runtime._runtime.defaults.views import as_bits
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import operands
from reduce_runtime.scalar._trace import inline
from reduce_runtime.scalar._value import Scalar


class Counters(NamedTuple):
    """A binary counter for each output. Nothing here is written again."""

    #: How many elements each output has had.
    counts: Tensor
    #: Level k is the state of 2^k elements where bit k of the count is set, and zeros elsewhere.
    levels: Sequence[Tensors]

    @classmethod
    def of(cls, form: Form, blocks: Sequence[Block], device: torch.device) -> Counters:
        """From the blocks of a stream that starts at 0 and has had no mask."""
        count, states = sum(block.size for block in blocks), {b.size: b.state for b in blocks}
        zeros = _zeros(form, device)
        levels = [states.get(1 << k, zeros) for k in range(count.bit_length())]
        return cls(torch.full((form.outputs,), count, device=device), levels)

    def to(self, device: torch.device, copy: bool = False) -> Counters:
        levels = [[field.to(device, copy=copy) for field in level] for level in self.levels]
        return Counters(self.counts.to(device, copy=copy), levels)

    def push(
        self, form: Form, inputs: Tensors, mask: Tensor, position: int, backend: str | None
    ) -> Counters:
        """With the selected elements of a chunk, whose first element has index `position`.

        Level by level, the new blocks follow the one that an output holds, and join in pairs.
        """
        tree, dims, outputs = form.tree(backend), form.call.dims, form.outputs
        lift, join = as_maps(form.reading(inputs)).lift, _pairing(form.program)
        first = position if form.program.uses_index else None
        moved = [
            x.movedim(dims, tuple(range(len(dims)))).reshape(-1, outputs)
            for x in pack(operands(inputs), mask, dims, first)
        ]
        length, counts = len(moved[0]), self.counts + moved.pop(len(form.program.inputs)).sum(0)
        if first is None:
            moved.append(counts.expand(length, outputs))  # an index that is never read

        def next_level(program: Program, sources: Tensors) -> list[Tensor]:
            # Row 0 is for the block that the level holds already, and the last row is padding.
            state = tree.new_state((len(sources[0]) + 2) * outputs, mask.device)
            rows = [field.view(-1, outputs) for field in state]
            tree.map(program, sources, [field[1:-1] for field in rows])
            return rows

        rows, levels = next_level(lift, moved), list(self.levels)
        levels += [_zeros(form, mask.device)] * ((position + length).bit_length() - len(levels))
        for k, held in enumerate(levels):
            before, after = self.counts >> k, counts >> k
            added = (after - before)[None]
            if added.is_cpu and not added.any():  # asking a device would stall its stream
                break
            for field, old in zip(rows, held, strict=True):
                field[0] = old
            unpaired = after & 1 == 1
            levels[k] = [(as_bits(f).gather(0, added)[0] * unpaired).view(f.dtype) for f in rows]
            pairs = (len(rows[0]) - 1) // 2
            neighbours = [field[at::2][:pairs] for at in range(3) for field in rows]
            numbers = [x.expand(pairs, outputs) for x in (before & 1, counts.new_full((), 1 << k))]
            rows = next_level(join, neighbours + numbers)
        return Counters(counts, levels)

    def finish(self, tree: Tree, results: Tensors) -> None:
        """Write the flat, real results."""
        maps, counts = as_maps(tree.program), self.counts
        state: Tensors = [field.zero_() for field in tree.new_state(len(counts), counts.device)]
        for k, level in enumerate(self.levels):
            sources = [*level, *state, counts & 1 << k, counts & (1 << k) - 1]
            state = tree.new_state(len(counts), counts.device)
            tree.map(maps.combine, sources, state)
        tree.map(maps.finish, [*state, counts], results)


def _zeros(form: Form, device: torch.device) -> Tensors:
    return [torch.zeros(form.outputs, dtype=f.dtype, device=device) for f in form.program.state]


@functools.lru_cache(maxsize=256)
def _pairing(program: Program) -> Program:
    """Of three neighbours, join the first two if the level held a block, and else the last two."""
    n, state = len(program.state), [type.dtype for type in program.state]

    def join(*args: Scalar) -> list[Scalar]:
        held, size, *params = args[3 * n :]
        pair = choose(held != 0, args[: 2 * n], args[n : 3 * n])
        return inline(program.combine, *pair, size, size, *params)

    return state_mapping(program, [*state * 3, torch.int64, torch.int64], join)
