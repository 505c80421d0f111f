"""Merging the ranks' states, with the outputs sliced among the ranks.

Each rank receives every rank's blocks for its own slice of the outputs, joins and finishes them,
and sends the results to all. A larger group takes no more collectives, and no more launches.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from reduce_runtime._runtime.defaults.blocks import Block, Tree
from reduce_runtime._runtime.launch import Launch, Tensors
from reduce_runtime._runtime.planner import aligned_blocks, ceil_div
from reduce_runtime.distributed._peers import Peers


def exchange(
    peers: Peers,
    bounds: Sequence[int],
    wire: torch.device,
    tree: Tree,
    blocks: list[Block],
    results: Tensors,
) -> None:
    """Write the real results, given the blocks of elements `bounds[rank]` to `bounds[rank + 1]`."""
    spans = [aligned_blocks(start, stop) for start, stop in itertools.pairwise(bounds)]
    outputs, place = results[0].numel(), results[0].device
    width = ceil_div(outputs, peers.size)
    sent, received = [len(blocks) * width] * peers.size, [len(theirs) * width for theirs in spans]
    fields = []
    for k, field in enumerate(tree.program.state):
        states = [block.state[k] for block in blocks]
        message = _by_rank(states, peers.size, width, field.dtype, wire)
        fields.append(peers.all_to_all(message, sent, received).view(-1, width).to(place))
    slices = [result.new_empty(width) for result in results]
    _finish(tree, list(itertools.chain(*spans)), fields, slices)
    for result, mine in zip(results, slices, strict=True):
        result.copy_(peers.all_gather(mine.to(wire)).view(-1)[:outputs].view(result.shape))


def _by_rank(
    states: list[Tensor], ranks: int, width: int, dtype: torch.dtype, wire: torch.device
) -> Tensor:
    """For each rank in turn, its slice of every state. Zeros fill the last slices."""
    if len(states) == 1 and len(states[0]) == ranks * width:
        return states[0].to(wire)
    message = torch.empty((ranks, len(states), width), dtype=dtype, device=wire)
    for row, state in zip(message.unbind(1), states, strict=True):
        if missing := ranks * width - len(state):
            state = torch.nn.functional.pad(state, (0, missing))
        row.copy_(state.view(ranks, width))
    return message.view(-1)


def _finish(tree: Tree, spans: list[tuple[int, int]], fields: Tensors, results: Tensors) -> None:
    """Row k of each field is the state of `spans[k]`. The rows are overwritten."""
    if len({size for _, size in spans}) == 1:
        program, unit = tree.program.consuming, spans[0][1]
        launch = Launch.over(program, fields, results, [0], unit=unit, params=tree.params)
        tree.prepare(launch)(fields, results)
        return
    # By size and start, the row that holds each block. One launch joins all siblings of a size.
    levels: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for row, (start, size) in enumerate(spans):
        levels[size][start] = row
    blocks = []
    while levels:
        size = min(levels)
        rows = levels.pop(size)
        starts = [start for start in rows if start + size in rows and not start & size]
        if starts:
            sides = [[rows.pop(start + offset) for start in starts] for offset in (0, size)]
            levels[2 * size].update(zip(starts, sides[0], strict=True))
            indices = torch.tensor(sides, device=fields[0].device)
            left, right = (
                Block(at, size, tuple(f.index_select(0, side).view(-1) for f in fields))
                for at, side in zip((0, size), indices, strict=True)
            )
            for field, new in zip(fields, tree.join(left, right).state, strict=True):
                field.index_copy_(0, indices[0], new.view(len(starts), -1))
        blocks += [Block(at, size, tuple(f[row] for f in fields)) for at, row in rows.items()]
    tree.finish(blocks[::-1], results)
