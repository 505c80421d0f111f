"""Reducing a tensor whose consecutive slices lie on the ranks of a group."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.distributed import ProcessGroup

from reduce_runtime._accumulator import (
    Accumulator,
    check_adjacent,
    check_count,
    plain,
    result_of_nothing,
    shaped,
)
from reduce_runtime._accumulator.request import Form, bind
from reduce_runtime._accumulator.stretch import Stretch, home
from reduce_runtime._reduction import Reduction
from reduce_runtime._registry import chosen
from reduce_runtime.distributed._exchange import exchange
from reduce_runtime.distributed._link import Claim, Link, deal

#: What a rank says of its states: it has seen no chunk, or sends from the host or from a device.
_NO_CHUNK, _FROM_HOST, _FROM_DEVICE = range(3)


def shard_range(n: int, group: ProcessGroup | None = None) -> range:
    """This rank's share of `range(n)`. Shares are consecutive, and differ by at most one."""
    link = Link(group)
    return deal(range(check_count("n", n)), link.size, link.rank)


def reduce_shards(
    reduction: str | Reduction,
    shard: torch.Tensor,
    dims: int | tuple[int, ...] | list[int] | None = 0,
    group: ProcessGroup | None = None,
    **arguments: Any,
) -> Any:
    """On every rank, the one-shot result for the shards joined along the first reduced dim.

    Shards are in rank order and of any lengths. Keyword arguments are those of `Accumulator`.
    """
    link, name = Link(group), "reduce_shards"

    def describe() -> Claim:
        request = Accumulator(reduction, dims, 0, **arguments)._request
        form = bind(request, tuple(plain(name, shard).shape), shard.dtype)
        return _claim(form, (shard.shape[form.axis], 0, 0))

    start = sum(length for length, _, _ in link.agree(name, describe)[: link.rank])
    accumulator = Accumulator(reduction, dims, start, **arguments)
    backend = accumulator._backend or chosen.get()
    offers = link.agree(name, lambda: _offer(link, accumulator.update(shard)._held, backend))
    return _merge(link, accumulator._held, offers, backend)


def merge(accumulator: Accumulator, group: ProcessGroup | None = None) -> Any:
    """On every rank, the result of all the ranks' accumulators, which are not changed.

    Rank 0's starts at 0, and each other starts where the one before it stops.
    """
    link = Link(group)

    def describe() -> Claim:
        if not isinstance(accumulator, Accumulator):
            raise TypeError(f"merge(): expected an Accumulator, got {type(accumulator).__name__}")
        return _offer(link, accumulator._held, accumulator._backend or chosen.get())

    offers = link.agree("merge", describe)
    held, backend = accumulator._held, accumulator._backend or chosen.get()
    if any(kind == _NO_CHUNK for _, _, kind in offers):
        known = [
            seen for seen in link.share(held.form and (held.form.shape, held.form.dtype)) if seen
        ]
        if not known:
            raise RuntimeError(
                "merge(): no rank has had a chunk to give a shape and dtype; an empty one will do"
            )

        def follow_the_others() -> Claim:
            nonlocal held
            if held.form is None:
                held = held._replace(form=bind(accumulator._request, *known[0]), device=link.wire())
            return _offer(link, held, backend)

        offers = link.agree("merge", follow_the_others)
    return _merge(link, held, offers, backend)


def _claim(form: Form, numbers: tuple[int, int, int]) -> Claim:
    keepdim = form.call.keepdim
    return Claim((form.key, keepdim), f"{form}{' with keepdim' * keepdim}", numbers)


def _offer(link: Link, held: Stretch, backend: str | None) -> Claim:
    if held.form is None:
        return Claim(None, "no chunk", (held.start, held.stop, _NO_CHUNK))
    on_host = link.wire(home(held.form, held.device, backend)).type == "cpu"
    return _claim(held.form, (held.start, held.stop, _FROM_HOST if on_host else _FROM_DEVICE))


def _merge(link: Link, held: Stretch, offers: list[Any], backend: str | None) -> Any:
    form = held.form
    assert form is not None
    if first := offers[0][0]:
        raise ValueError(f"merge(): rank 0 starts at {first}, which leaves a gap; it must be 0")
    for rank, (left, right) in enumerate(itertools.pairwise(offers)):
        check_adjacent(f"rank {rank}", left[1], f"rank {rank + 1}", right[0])
    bounds = [0, *(stop for _, stop, _ in offers)]
    if not bounds[-1] * form.step * form.outputs:
        return result_of_nothing(form, bounds[-1], held.device, backend)
    place = home(form, held.device, backend)
    wire = link.wire(place if all(kind == _FROM_DEVICE for _, _, kind in offers) else None)
    results = exchange(link, form, held.blocks(place), bounds, wire, place, backend)
    return shaped(form, results, held.device)
