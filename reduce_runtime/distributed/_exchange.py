"""Merging the ranks' states, with the outputs sliced among the ranks.

The world size is factored into rounds. Before a round of radix k, each team of consecutive ranks
holds the aligned blocks of its stretch of the data, every member for its own slice of the
outputs. The k ranks of neighbouring teams that share a slice cut it in k and swap the parts, and
so form a team k times as large. Slices shrink by k while a stretch never has more than 2 log2 R
blocks, so the traffic of all rounds is a geometric series. Results return by the same routes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from reduce_runtime._accumulator.blocks import Block, extend, finish
from reduce_runtime._accumulator.request import Form
from reduce_runtime._planner import aligned_blocks
from reduce_runtime.distributed._link import STATES_TAG, Link, deal


class Peer(NamedTuple):
    """One of the ranks that meet in a round."""

    rank: int
    #: The ranks whose data its states stand for, before the round.
    team: range
    #: The outputs that it holds after the round.
    outputs: range


def rounds(rank: int, size: int, outputs: int) -> Iterator[list[Peer]]:
    """For each round, the ranks that `rank` meets, itself among them, in the data's order."""
    team, held = 1, range(outputs)
    while team < size:
        rest = size // team
        radix = next(k for k in (4, *range(2, rest + 1)) if rest % k == 0)
        first = rank - rank % (team * radix)
        teams = [range(first + k * team, first + (k + 1) * team) for k in range(radix)]
        peers = [Peer(t[rank % team], t, deal(held, radix, k)) for k, t in enumerate(teams)]
        yield peers
        team, held = team * radix, peers[rank // team % radix].outputs


def exchange(
    link: Link,
    form: Form,
    blocks: list[Block],
    bounds: Sequence[int],
    wire: torch.device,
    place: torch.device,
    backend: str | None,
) -> list[torch.Tensor]:
    """The flat results, given the blocks of positions `bounds[rank]` to `bounds[rank + 1]`."""
    schedule = list(rounds(link.rank, link.size, form.outputs))
    dtypes = [field.dtype for field in form.program.state]
    held = range(form.outputs)
    for peers in schedule:
        mine = next(peer.outputs for peer in peers if peer.rank == link.rank)
        others = [peer for peer in peers if peer.rank != link.rank]
        spans = {
            peer.rank: aligned_blocks(
                bounds[peer.team.start] * form.step, bounds[peer.team.stop] * form.step
            )
            for peer in others
        }
        inbox = {rank: _Parcel(dtypes, len(spans[rank]), len(mine), wire) for rank in spans}
        link.swap(
            {p.rank: _Parcel.of(dtypes, _cut(blocks, held, p.outputs), wire) for p in others},
            {rank: parcel.bytes for rank, parcel in inbox.items()},
            STATES_TAG,
        )
        own, blocks = _cut(blocks, held, mine), []
        for peer in peers if mine else ():
            following = own
            if peer.rank != link.rank:
                arrived = zip(spans[peer.rank], inbox.pop(peer.rank).rows(), strict=True)
                following = [Block(*span, state).to(place) for span, state in arrived]
            blocks = extend(form, blocks, following, backend)
        held = mine

    results = [torch.empty(form.outputs, dtype=dtype, device=place) for dtype in form.results]
    if held:
        finish(form, blocks, [result[held.start : held.stop] for result in results], backend)
    results = [result.to(wire) for result in results]
    for peers in reversed(schedule):
        for result in results:
            parts = {peer.rank: result[peer.outputs.start : peer.outputs.stop] for peer in peers}
            link.swap(dict.fromkeys(parts, parts[link.rank]), parts, STATES_TAG)
    return results


def _cut(blocks: list[Block], held: range, part: range) -> list[Block]:
    """Of blocks for the outputs `held`, the views of those in `part`."""
    cut = slice(part.start - held.start, part.stop - held.start)
    return [block._replace(state=tuple(field[cut] for field in block.state)) for block in blocks]


class _Parcel:
    """Several states in one message. The widest fields come first, which aligns them all."""

    def __init__(
        self, dtypes: Sequence[torch.dtype], rows: int, outputs: int, device: torch.device
    ) -> None:
        size = rows * outputs
        self.bytes = torch.empty(
            size * sum(dtype.itemsize for dtype in dtypes), dtype=torch.int8, device=device
        )
        fields, at = {}, 0
        for k, dtype in sorted(enumerate(dtypes), key=lambda field: -field[1].itemsize):
            fields[k] = self.bytes[at : at + size * dtype.itemsize].view(dtype).view(rows, outputs)
            at += size * dtype.itemsize
        self._fields = [fields[k] for k in range(len(dtypes))]

    def rows(self) -> Iterator[tuple[torch.Tensor, ...]]:
        return zip(*self._fields, strict=True)

    @classmethod
    def of(
        cls, dtypes: Sequence[torch.dtype], blocks: list[Block], device: torch.device
    ) -> torch.Tensor:
        """The bytes of the blocks' states."""
        parcel = cls(dtypes, len(blocks), len(blocks[0].state[0]) if blocks else 0, device)
        for row, block in zip(parcel.rows(), blocks, strict=True):
            for target, field in zip(row, block.state, strict=True):
                target.copy_(field)
        return parcel.bytes
