"""A stream with masks, in which each output has its own count and so its own tree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reduce_runtime._accumulator.request import Spec
from reduce_runtime._cache import memoized
from reduce_runtime._compiler.derived import as_maps, choose, state_mapping
from reduce_runtime._compiler.program import Program
from reduce_runtime._runtime.defaults.blocks import Block, Tree
from reduce_runtime._runtime.defaults.masks import pack
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import as_bits, operands
from reduce_runtime.scalar._trace import inline
from reduce_runtime.scalar._value import Scalar


class Counters(NamedTuple):
    """A binary counter for each output. Its tensors are never written again."""

    #: How many elements each output has had.
    counts: Tensor
    #: Level k is the state of 2^k elements where bit k of the count is set, and zeros elsewhere.
    levels: Sequence[Tensors]

    @classmethod
    def from_blocks(cls, spec: Spec, blocks: Sequence[Block], device: torch.device) -> Counters:
        """For a stream that starts at 0 and has had no mask."""
        count, states = sum(block.size for block in blocks), {b.size: b.state for b in blocks}
        zeros = _zeros(spec, device)
        levels = [states.get(1 << k, zeros) for k in range(count.bit_length())]
        return cls(torch.full((spec.outputs,), count, device=device), levels)

    def to(self, device: torch.device, copy: bool = False) -> Counters:
        levels = [[field.to(device, copy=copy) for field in level] for level in self.levels]
        return Counters(self.counts.to(device, copy=copy), levels)

    def push(
        self, spec: Spec, inputs: Tensors, mask: Tensor, position: int, backend: str | None
    ) -> Counters:
        """The counters after the selected elements of a chunk that starts at element `position`.

        At each level, an output's new blocks are lined up behind the one that it holds, if any.
        Neighbours are joined into the next level's new blocks, and an odd last block stays.
        """
        tree, dims, outputs = spec.tree(backend), spec.call.dims, spec.outputs
        lift, join = as_maps(spec.program_for(inputs)).lift, _pairing(spec.program)
        first = position if spec.program.uses_index else None
        moved = [
            x.movedim(dims, tuple(range(len(dims)))).reshape(-1, outputs)
            for x in pack(operands(inputs), mask, dims, first)
        ]
        length, counts = len(moved[0]), self.counts + moved.pop(len(spec.program.inputs)).sum(0)
        if first is None:
            moved.append(counts.expand(length, outputs))  # an index that is never read

        def next_level(program: Program, sources: Tensors) -> list[Tensor]:
            # Row 0 is for the block that the level holds already, and the last row is padding.
            state = tree.new_state((len(sources[0]) + 2) * outputs, mask.device)
            rows = [field.view(-1, outputs) for field in state]
            tree.map(program, sources, [field[1:-1] for field in rows])
            return rows

        rows, levels = next_level(lift, moved), list(self.levels)
        levels += [_zeros(spec, mask.device)] * ((position + length).bit_length() - len(levels))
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


def _zeros(spec: Spec, device: torch.device) -> Tensors:
    return [torch.zeros(spec.outputs, dtype=f.dtype, device=device) for f in spec.program.state]


@memoized
def _pairing(program: Program) -> Program:
    """Of three neighbours, join the first two if the level held a block, and else the last two."""
    n, state = len(program.state), [type.dtype for type in program.state]

    def join(*args: Scalar) -> list[Scalar]:
        held, size, *params = args[3 * n :]
        pair = choose(held != 0, args[: 2 * n], args[n : 3 * n])
        return inline(program.combine, *pair, size, size, *params)

    return state_mapping(program, [*state * 3, torch.int64, torch.int64], join)
