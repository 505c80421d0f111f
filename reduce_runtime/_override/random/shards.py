"""Where a rank's shard lies in a DTensor, while an operator draws for it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.random.streams import Counters


def _chunk(places: Any, count: int, number: int) -> Any:
    each = -(-len(places) // count)
    return places[number * each : (number + 1) * each]


def _listed(places: range | Tensor, device: torch.device | str) -> Tensor:
    if isinstance(places, range):
        return torch.arange(places.start, places.start + len(places), device=device)
    return places.to(device, non_blocking=True)


def _places(size: int, cuts: Sequence[tuple[int, int, int]]) -> range | Tensor:
    """A rank's indices in a dim. A cut has its number of parts, the rank's, and a split factor."""
    ordered: list[tuple[int, int, int]] = []
    for count, rank, runs in reversed(cuts):
        # FSDP2's strided shard stands for a plain cut that comes after the tensor-parallel ones.
        parts = list(itertools.accumulate([cut[0] for cut in ordered], operator.mul, initial=1))
        at, runs = (parts.index(runs), 1) if runs in parts else (0, runs)
        ordered.insert(at, (count, rank, runs))
    places: range | Tensor = range(size)
    for count, rank, runs in ordered:
        mine = [_chunk(_chunk(places, runs, k), count, rank) for k in range(runs)]
        places = torch.cat([_listed(run, "cpu") for run in mine]) if runs > 1 else mine[0]
    return places


class Part:
    def __init__(self, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> None:
        self.mesh, self.shape, self.inside = mesh, shape, mesh.get_coordinate() is not None
        cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
        for cut, count, rank in zip(
            placements, mesh.shape, mesh.get_coordinate() or (), strict=False
        ):
            if hasattr(cut, "dim"):
                cuts[cut.dim].append((count, rank, getattr(cut, "split_factor", 1)))
        self.places = list(map(_places, shape, cuts))

    def _from_first_rank(self, x: Tensor) -> Tensor:
        """Ranks often have seeds of their own, and replicas must not differ."""
        if not self.inside or x.is_meta:
            return x
        return torch.distributed.tensor.distribute_tensor(x, self.mesh).to_local().to(x.device)

    def of(self, whole: Tensor) -> Tensor:
        x = self._from_first_rank(whole)
        for dim, places in enumerate(self.places):
            x = x if len(places) == x.shape[dim] else x.index_select(dim, _listed(places, x.device))
        return x

    def counters(self, key: int, shape: Sequence[int], device: torch.device) -> Counters:
        """A complex draw has one more dim. A shard of another size only keeps in step."""
        keys = self._from_first_rank(torch.full((), key, dtype=torch.int64, device=device))
        terms: list[Tensor] = []
        stride, zero = 1, keys.new_zeros(())
        for dim, size in reversed(list(enumerate(shape))):
            known = dim < len(self.shape) and len(self.places[dim]) == size
            places = _listed(self.places[dim] if known else range(size), device)
            terms.append(places.view(-1, *[1] * len(terms)) * stride)
            stride *= self.shape[dim] if known else size
        return Counters(keys, sum(terms[1:], zero), terms[0] if terms else zero)


current: ContextVar[Part | None] = ContextVar("reduce_runtime.part", default=None)
