"""A matrix product whose operands are cut along the summed dim."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from reduce_runtime._accumulator.chunks import check_data
from reduce_runtime._ops.core.arguments import check_tensors
from reduce_runtime._ops.core.arrays import call_on_arrays, has_arrays
from reduce_runtime._ops.nn.matmul import PRODUCT, matmul, product_views
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.registry import chosen, find
from reduce_runtime._torch.autograd import Runner, record
from reduce_runtime.distributed._peers import Peers, Summary, device_of
from reduce_runtime.distributed._sharded_call import ShardedCall, Sharding

_NAME = "matmul_shards"


def matmul_shards(
    input: Tensor, other: Tensor, group: ProcessGroup | None = None, *, backend: str | None = None
) -> Tensor:
    """On every rank, `rr.matmul` of the shards joined along the summed dim, in rank order.

    Shards may have any lengths. If the result's gradient is the same on every rank, each shard
    gets its part of the unsharded gradient.
    """
    if has_arrays(input, other):
        return call_on_arrays(matmul_shards, input, other, group, backend=backend)
    peers, backend = Peers(group, device_of(input)).drain(), backend or chosen.get()

    def describe() -> Summary:
        with torch.no_grad():
            _, _, dim = _checked(check_data(_NAME, input), check_data(_NAME, other), backend)
        shapes = _resized(input, -1, "*"), _resized(other, dim, "*")
        text = f"{input.dtype} operands of {shapes[0]} and {shapes[1]}"
        return Summary(text, text, (input.shape[-1], 0, 0))

    bounds = [0, *accumulate(length for length, _, _ in peers.agree(_NAME, describe))]
    if peers.size == 1 or not bounds[-1]:
        return matmul(input, other, backend=backend)
    call, views, dim = _checked(input, other, backend)
    # A size of 1 would pass for a dim that is broadcast. Only `bounds` counts the elements.
    shapes = [_resized(x, dim, max(bounds[-1], 2)) for x in views]
    wholes = [torch.empty(shape, dtype=input.dtype, device="meta") for shape in shapes]
    sharded, by = ShardedCall(call, wholes, input.device), {dim: Sharding(peers, bounds)}
    # To autograd it is the product of this rank's shards, whose gradients need no other rank.
    return record(Runner(call, lambda shards: tuple(sharded.run(shards, by))), (), *views)[0]


def _checked(input: Tensor, other: Tensor, backend: str | None) -> tuple[Call, Tensors, int]:
    """The call, its inputs, and the summed dim of those and of `other`, counted from the end."""
    dim: Any
    views, dim = product_views(_NAME, input, other)
    check_tensors(_NAME, views, None, masked=False)
    if backend is not None:
        find(backend)
    return PRODUCT.check(Call(PRODUCT, dim, backend=backend), views, None), views, dim


def _resized(x: Tensor, dim: int, size: Any) -> tuple[Any, ...]:
    return tuple(size if d == dim else x.shape[d] for d in range(-x.ndim, 0))
