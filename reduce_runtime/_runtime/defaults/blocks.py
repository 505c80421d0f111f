"""The states of aligned blocks, for streams and shards: computing, joining and finishing them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import torch

from reduce_runtime._cache import memoized
from reduce_runtime._compiler.derived import mapping, state_mapping
from reduce_runtime._compiler.program import Program
from reduce_runtime._runtime.launch import Kernel, Launch, Tensors
from reduce_runtime._runtime.planner import aligned_blocks, ceil_div
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._trace import inline

#: `push(inputs, stack, origin, position, length)`; see `Backend.prepare_push`.
Push: TypeAlias = Callable[[Tensors, Tensors, int, int, int], None]


class Block(NamedTuple):
    """The state of `size` elements from `start` on: per field, a flat tensor of the outputs."""

    start: int
    size: int
    state: tuple[torch.Tensor, ...]

    def to(self, device: torch.device, copy: bool = False) -> Block:
        return self._replace(state=tuple(field.to(device, copy=copy) for field in self.state))


class Tree(NamedTuple):
    """Launches on the states of one program. No method changes a state that it is given."""

    program: Program
    params: tuple[int, ...]
    prepare: Callable[[Launch], Kernel]

    def new_state(self, outputs: int, device: torch.device) -> tuple[torch.Tensor, ...]:
        return tuple(torch.empty(outputs, dtype=f.dtype, device=device) for f in self.program.state)

    def blocks_of(self, launch: Launch, inputs: Tensors, position: int) -> Iterator[Block]:
        """The aligned blocks of inputs whose first element is at `position` in the whole.

        The launch emits states into contiguous outputs. The inputs give its shape.
        """
        shape, (axis, *inner) = tuple(inputs[0].shape), launch.dims
        kept = [size for dim, size in enumerate(shape) if dim not in launch.dims]
        row = math.prod(shape[dim] for dim in inner)
        for start, size in aligned_blocks(position, position + shape[axis] * row):
            # Only the rows that it touches, since backends have quicker walks for a whole range.
            skipped, first = divmod(start - position, row)
            part = [x.narrow(axis, skipped, ceil_div(first + size, row)) for x in inputs]
            piece = replace(
                launch,
                shape=tuple(part[0].shape),
                start=first,
                stop=first + size,
                count=size,
                index_base=(start - first) * launch.program.uses_index,  # so that launches repeat
            )
            state = self.new_state(math.prod(kept), launch.device)
            self.prepare(piece)(part, [field.view(kept) for field in state])
            yield Block(start, size, state)

    def extend(self, blocks: Iterable[Block], following: Iterable[Block]) -> list[Block]:
        """The aligned blocks of two neighbouring ranges together."""
        joined = list(blocks)
        for block in following:
            while joined and joined[-1].size == block.size and block.start & block.size:
                block = self.join(joined.pop(), block)
            joined.append(block)
        return joined

    def finish(self, blocks: Sequence[Block], results: Tensors) -> None:
        """Write the flat, real results of a range that is not empty."""
        blocks = list(blocks)
        while len(blocks) > 1:
            # The pair whose boundary has the fewest trailing zeros meets lowest in the tree.
            at = min(range(1, len(blocks)), key=lambda k: blocks[k].start & -blocks[k].start)
            blocks[at - 1 : at + 1] = [self.join(blocks[at - 1], blocks[at])]
        _, count, state = blocks[0]
        count *= self.program.finish.uses(len(state))  # so that launches repeat
        self.map(_finish_as_map(self.program), state, results, count)

    def join(self, left: Block, right: Block) -> Block:
        counts = (left.size, right.size) if self.program.uses_counts else (0, 0)
        state = self.new_state(len(left.state[0]), left.state[0].device)
        self.map(_combine_as_map(self.program), left.state + right.state, state, *counts)
        return Block(left.start, left.size + right.size, state)

    def map(self, program: Program, inputs: Tensors, outputs: Tensors, *counts: int) -> None:
        """Launch a program that reduces nothing. Its parameters are `counts`, then the tree's."""
        launch = Launch.over(program, inputs, outputs, (), params=counts + self.params)
        self.prepare(launch)(inputs, outputs)


@memoized
def _combine_as_map(program: Program) -> Program:
    """Unlike a consuming launch, it takes two states where they lie, and of any two sizes."""
    counting = replace(program, params=(Type.I64, Type.I64, *program.params))
    state = [field.dtype for field in program.state]
    return state_mapping(counting, state * 2, partial(inline, program.combine))


@memoized
def _finish_as_map(program: Program) -> Program:
    counting = replace(program, params=(Type.I64, *program.params))
    state = [field.dtype for field in program.state]
    return mapping(counting, state, program.outputs, partial(inline, program.finish))


def block_by_block(launch: Launch, prepare: Callable[[Launch], Kernel]) -> Push:
    """The definition of a push: a launch for each aligned block of the chunk, and for each join."""
    tree = Tree(launch.program, launch.params, memoized(prepare))

    def push(inputs: Tensors, stack: Tensors, origin: int, position: int, length: int) -> None:
        rows = list(zip(*(field.view(len(field), -1) for field in stack), strict=True))
        before = [Block(*span, rows[k]) for k, span in enumerate(aligned_blocks(origin, position))]
        after = tree.extend(before, tree.blocks_of(launch, inputs, position))
        for row, block in zip(rows, after, strict=False):
            if block.state is not row:
                for field, state in zip(row, block.state, strict=True):
                    field.copy_(state)

    return push
