"""Gradients of a global batch whose bits do not depend on how many ranks share it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch.distributed import ProcessGroup, ReduceOp

from reduce_runtime._accumulator import Accumulator
from reduce_runtime._accumulator.chunks import check_data
from reduce_runtime.distributed._collectives import all_reduce
from reduce_runtime.distributed._peers import Peers, Summary, device_of
from reduce_runtime.distributed._shards import merge, shard_range

#: Small parameters share a stream up to this size, which saves messages and changes no bit.
BUCKET_BYTES = 16 << 20


def accumulate_gradients(
    parameters: Iterable[torch.Tensor], micro_batches: int, group: ProcessGroup | None = None
) -> Iterator[int]:
    """Yield this rank's share of `range(micro_batches)`; run one backward pass for each.

        for index in accumulate_gradients(model.parameters(), 12):
            loss_of(index).backward()
        optimizer.step()

    When the loop ends, each `.grad` on every rank holds the sum of all micro-batches' gradients,
    in the tree over their indices, in place of what it held before. A gradient that some
    micro-batches lack counts as zero there, and one that all lack is None. Every rank must run
    the loop to its end.
    """
    if isinstance(parameters, Iterator):
        parameters = list(parameters)
    peers = Peers(group, device_of(parameters)).drain()
    buckets: list[_Bucket] = []

    def prepare() -> Summary:
        start = shard_range(micro_batches, group).start
        buckets.extend(_Bucket(members, start) for members in _sort_into_buckets(parameters))
        layout = [(b.dtype, [tuple(p.shape) for p in b.members]) for b in buckets]
        sizes = [size for bucket in buckets for size in bucket.sizes]
        text = f"{micro_batches} micro-batches for {len(sizes)} parameters of {sum(sizes)} elements"
        return Summary((int(micro_batches), layout), text)

    peers.agree("accumulate_gradients", prepare)
    trained = [parameter for bucket in buckets for parameter in bucket.members]
    for parameter in trained:
        parameter.grad = None
    seen = [False] * len(trained)
    for index in shard_range(micro_batches, group):
        yield index
        seen = [was or p.grad is not None for was, p in zip(seen, trained, strict=True)]
        for bucket in buckets:
            bucket.take()

    flags = torch.tensor(seen, dtype=torch.int32, device=peers.wire())
    all_reduce(flags, ReduceOp.MAX, group)
    while buckets:  # so that each bucket's states are freed as its gradients are made
        buckets.pop().give(group)
    for parameter, flag in zip(trained, flags.tolist(), strict=True):
        if not flag:
            parameter.grad = None


def _grad_dtype(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def _sort_into_buckets(parameters: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    buckets: list[list[torch.Tensor]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[torch.Tensor], int]] = {}
    if isinstance(parameters, (torch.Tensor, torch.nn.Module)):
        raise TypeError("parameters must be an iterable of tensors, such as model.parameters()")
    for parameter in {id(parameter): parameter for parameter in parameters}.values():
        with torch.no_grad():
            check_data("accumulate_gradients", parameter)
        if not parameter.requires_grad:
            continue
        kind = _grad_dtype(parameter), parameter.device
        members, size = filling.get(kind, ([], 0))
        if not members or size + parameter.nbytes > BUCKET_BYTES:
            members, size = [], 0
            buckets.append(members)
        members.append(parameter)
        filling[kind] = members, size + parameter.nbytes
    if not buckets:
        raise ValueError(
            "no parameter requires grad; model.parameters() can be read only once, so call it anew"
        )
    return buckets


class _Bucket:
    """Parameters of one dtype and device, whose gradients are one row of a stream."""

    def __init__(self, members: list[torch.Tensor], start: int) -> None:
        self.members, self.sizes = members, [parameter.numel() for parameter in members]
        self.dtype, self.device = _grad_dtype(members[0]), members[0].device
        nothing = torch.empty((0, sum(self.sizes)), dtype=self.dtype, device=self.device)
        self.total = Accumulator("sum", 0, start).update(nothing)

    @torch.no_grad()
    def take(self) -> None:
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        parts = [
            zero.expand(p.numel()) if p.grad is None else p.grad.to_dense().reshape(-1)
            for p in self.members
        ]
        self.total.update((torch.cat(parts) if len(parts) > 1 else parts[0])[None])
        for parameter in self.members:
            parameter.grad = None

    @torch.no_grad()
    def give(self, group: ProcessGroup | None) -> None:
        parts = merge(self.total, group).split(self.sizes)
        for parameter, part in zip(self.members, parts, strict=True):
            # With the parameter's strides, as autograd makes them and fused optimizers need them.
            gradient = torch.empty_like(parameter, dtype=self.dtype)
            parameter.grad = gradient.copy_(part.view(parameter.shape))
