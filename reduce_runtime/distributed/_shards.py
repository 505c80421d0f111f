"""Reducing a tensor whose consecutive slices lie on the ranks of a group."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

from torch.distributed import ProcessGroup

from reduce_runtime._accumulator import Accumulator, check_adjacent, check_count, mergeable
from reduce_runtime._accumulator.chunks import Chunk
from reduce_runtime._accumulator.progress import Progress
from reduce_runtime._accumulator.request import Spec, bind, dtypes_named
from reduce_runtime._reduction import Reduction
from reduce_runtime._runtime.registry import chosen
from reduce_runtime.distributed._exchange import exchange
from reduce_runtime.distributed._peers import Peers, Summary, device_of

#: What a rank says of its states: it has seen no chunk, or sends from the host or from a device.
_NO_CHUNK, _FROM_HOST, _FROM_DEVICE = range(3)


def shard_range(n: int, group: ProcessGroup | None = None) -> range:
    """This rank's share of `range(n)`. Shares are consecutive, and differ by at most one."""
    peers = Peers(group)
    return even_share(range(check_count("n", n)), peers.size, peers.rank)


def reduce_shards(
    reduction: str | Reduction,
    shard: Any,
    dims: int | tuple[int, ...] | list[int] | None = 0,
    group: ProcessGroup | None = None,
    **arguments: Any,
) -> Any:
    """On every rank, the one-shot result for the shards joined along the first reduced dim.

    Shards are in rank order and of any lengths. A shard is a tensor, or a tuple with one for each
    input. Keyword arguments are those of `Accumulator`.
    """
    peers, name = Peers(group, device_of(shard)).drain(), "reduce_shards"

    def describe() -> Summary:
        request = Accumulator(reduction, dims, 0, **arguments)._request
        chunk = Chunk.check(name, request, [shard])
        return _summary(chunk.spec, (chunk.length, 0, 0))

    start = sum(length for length, _, _ in peers.agree(name, describe)[: peers.rank])
    accumulator = Accumulator(reduction, dims, start, **arguments)
    backend = accumulator._backend or chosen.get()
    positions = peers.agree(
        name, lambda: _positions(peers, accumulator.update(shard)._progress, backend)
    )
    return _merge(peers, accumulator._progress, positions, backend)


def merge(accumulator: Accumulator, group: ProcessGroup | None = None) -> Any:
    """On every rank, the result of all the ranks' accumulators, which are not changed.

    Rank 0's starts at 0, and each other starts where the one before it stops.
    """
    device = accumulator._progress.device if isinstance(accumulator, Accumulator) else None
    peers = Peers(group, device).drain()

    def describe() -> Summary:
        return _positions(peers, mergeable(accumulator), accumulator._backend or chosen.get())

    positions = peers.agree("merge", describe)
    progress, backend = accumulator._progress, accumulator._backend or chosen.get()
    if any(kind == _NO_CHUNK for _, _, kind in positions):
        mine = progress.spec and (progress.spec.shape, progress.spec.dtype_names)
        known = [(tuple(seen[0]), dtypes_named(seen[1])) for seen in peers.share(mine) if seen]
        if not known:
            raise RuntimeError(
                "merge(): no rank has had a chunk to give a shape and dtype; an empty one will do"
            )

        def follow_the_others() -> Summary:
            nonlocal progress
            if progress.spec is None:
                progress = progress._replace(
                    spec=bind(accumulator._request, *known[0]), device=peers.wire()
                )
            return _positions(peers, progress, backend)

        positions = peers.agree("merge", follow_the_others)
    return _merge(peers, progress, positions, backend)


def _summary(spec: Spec, numbers: tuple[int, int, int]) -> Summary:
    keepdim = spec.call.keepdim
    return Summary((spec.key, keepdim), f"{spec}{' with keepdim' * keepdim}", numbers)


def _positions(peers: Peers, progress: Progress, backend: str | None) -> Summary:
    if progress.spec is None:
        return Summary(None, "no chunk", (progress.start, progress.stop, _NO_CHUNK))
    on_host = peers.wire(progress.spec.state_device(progress.device, backend)).type == "cpu"
    return _summary(
        progress.spec, (progress.start, progress.stop, _FROM_HOST if on_host else _FROM_DEVICE)
    )


def _merge(peers: Peers, progress: Progress, positions: list[Any], backend: str | None) -> Any:
    spec = progress.spec
    assert spec is not None
    if first := positions[0][0]:
        raise ValueError(f"merge(): rank 0 starts at {first}, which leaves a gap; it must be 0")
    for rank, (left, right) in enumerate(itertools.pairwise(positions)):
        check_adjacent(f"rank {rank}", left[1], f"rank {rank + 1}", right[0])
    bounds = [0, *(stop * spec.per_position for _, stop, _ in positions)]
    from_devices = all(kind == _FROM_DEVICE for _, _, kind in positions)
    wire = peers.wire(spec.state_device(progress.device, backend) if from_devices else None)
    return progress.result(positions[-1][1], backend, partial(exchange, peers, bounds, wire))


def even_share(items: range, parts: int, part: int) -> range:
    """One of `parts` consecutive slices, whose lengths differ by at most one, the longer first."""
    each, extra = divmod(len(items), parts)
    return items[part * each + min(part, extra) : (part + 1) * each + min(part + 1, extra)]
