"""Calls on DTensors, with the bits of the call on their `full_tensor()`.

A gradient is a call on DTensors too, so it comes here and keeps its bits in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from reduce_runtime._ops.core import dispatch
from reduce_runtime._ops.core.scheduled_op import with_dims
from reduce_runtime._runtime import out as rules_of_out
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import has_memory
from reduce_runtime._runtime.planner import ceil_div
from reduce_runtime._torch.autograd import Runner, record
from reduce_runtime.distributed._peers import Peers, raising_dist_errors
from reduce_runtime.distributed._sharded_call import ShardedCall, Sharding, narrowed


@torch.compiler.disable
def run(call: Call, inputs: Tensors, out: Sequence[Any] | None) -> tuple[Tensor, ...]:
    """A plain tensor among the inputs counts as replicated. The results are DTensors."""
    name, tensors = call.operation.name, [*inputs, *(out or ())]
    mesh, *others = {x.device_mesh for x in tensors if isinstance(x, DTensor)}
    if others:
        raise RuntimeError(
            f"{name}(): its DTensors must be on one mesh, got {mesh} and {others[0]}"
        )
    if mesh.get_coordinate() is None:
        raise NotImplementedError(f"{name}(): this rank is not in the DTensor's {mesh}")
    records = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if out is not None and records:
        raise RuntimeError(f"{name}(): out= does not support automatic differentiation")
    sharded: list[Any] = [x if isinstance(x, DTensor) else _replicated(x, mesh) for x in inputs]
    if not ShardedCall.can_run(call):
        with raising_dist_errors():
            wholes = [x.full_tensor() for x in sharded]
        results: tuple[Any, ...] = tuple(_replicated(y, mesh) for y in dispatch.run(call, wholes))
        _check_out(name, out, results)
    else:
        runner = _OnMesh(call, sharded)
        _check_out(name, out, runner.sharded.results)
        results = record(Runner(call, runner.run), (), *sharded) if records else runner.run(sharded)
    if out is None:
        return results
    with raising_dist_errors():
        for target, result in zip(out, results, strict=True):
            target.copy_(result.redistribute(placements=target.placements))
    return tuple(out)


class _OnMesh:
    """Chooses which dims stay sharded."""

    def __init__(self, call: Call, inputs: Sequence[DTensor]) -> None:
        self.call, self._mesh = call, inputs[0].device_mesh
        wholes = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in inputs]
        self.sharded = ShardedCall(call, wholes, inputs[0].device)
        #: For each dim of the mesh that shards the call, the dim that it cuts, from the end.
        self._cut: dict[int, int] = {}
        for x in inputs:
            local = x.to_local()
            if type(local) is Tensor and (local.is_meta or not has_memory(local)):
                raise NotImplementedError(f"{call.operation.name}(): a shard holds no data")
        # The largest input is the costliest to move.
        for x in sorted(filter(_is_regular, inputs), key=Tensor.numel, reverse=True):
            for axis, placement in enumerate(x.placements):
                if isinstance(placement, Shard) and axis not in self._cut:
                    dim, taken = placement.dim % x.ndim - x.ndim, self._cut.values()
                    if x.shape[dim] > 1 and dim not in taken and self.sharded.allows(dim):
                        self._cut[axis] = dim

    def run(self, inputs: Sequence[DTensor]) -> tuple[Tensor, ...]:
        shardings = {}
        for axis, dim in self._cut.items():
            peers, size = (
                Peers(self._mesh.get_group(axis), inputs[0].device),
                self.sharded.shape[dim],
            )
            each = ceil_div(size, peers.size)  # as torch.chunk cuts
            shardings[dim] = Sharding(peers, [min(k * each, size) for k in range(peers.size + 1)])
        with torch.no_grad(), raising_dist_errors():
            shards = self.sharded.run([self._shard(x, shardings) for x in inputs], shardings)
        return tuple(map(self._wrap, shards, self.sharded.results))

    def _shard(self, x: DTensor, shardings: dict[int, Sharding]) -> Tensor:
        """Its part on this rank, after gathering what may not stay sharded."""
        kept = {
            axis: dim
            for axis, dim in self._cut.items()
            if _is_regular(x) and x.ndim >= -dim and x.shape[dim] > 1
            if x.placements[axis] in (Shard(dim), Shard(dim + x.ndim))
        }
        placements = [p if axis in kept else Replicate() for axis, p in enumerate(x.placements)]
        if tuple(placements) != x.placements:
            x = x.redistribute(placements=placements)
        local = x.to_local()
        local = getattr(local, "wait", local.detach)()  # it may be a collective's pending result
        expected = narrowed(torch.empty(x.shape, device="meta"), shardings).shape
        local = narrowed(local, {d: s for d, s in shardings.items() if d not in kept.values()})
        if local.shape != expected:
            raise RuntimeError(
                f"{self.call.operation.name}(): this rank's shard has shape {tuple(local.shape)}, "
                f"but DTensor's way of cutting {tuple(x.shape)} gives it {tuple(expected)}"
            )
        return local

    def _wrap(self, shard: Tensor, whole: Tensor) -> Tensor:
        call, sizes = self.call, with_dims(self.call, whole).shape
        placements: list[Placement] = [Replicate()] * self._mesh.ndim
        for axis, dim in self._cut.items():
            if sizes[dim] != 1:
                dropped = 0 if call.keepdim else sum(d < dim + len(sizes) for d in call.dims)
                placements[axis] = Shard(dim + len(sizes) - dropped)
        return DTensor.from_local(
            shard, self._mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
        )


def without_partials(value: Any) -> Any:
    """Arguments in which each DTensor with a Partial placement is replicated."""
    if isinstance(value, (list, tuple)):
        return type(value)(map(without_partials, value))
    if isinstance(value, DTensor) and any(p.is_partial() for p in value.placements):
        return value.redistribute(placements=[Replicate()] * len(value.placements))
    return value


def _is_regular(x: DTensor) -> bool:
    """It has no partial values, and each shard is one range of its dim."""
    return all(type(placement) in (Shard, Replicate) for placement in x.placements)


def _replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _check_out(name: str, out: Sequence[Any] | None, results: Tensors) -> None:
    if out is None:
        return
    if not all(isinstance(x, DTensor) for x in out):
        raise RuntimeError(f"{name}(): an input is a DTensor, so out must be one too")
    if [(x.shape, x.dtype) for x in out] != [(y.shape, y.dtype) for y in results]:
        wanted = ", ".join(f"{y.dtype} {tuple(y.shape)}" for y in results)
        raise RuntimeError(f"{name}(): a DTensor cannot be resized, so out must be {wanted}")
    if any(placement.is_partial() for x in out for placement in x.placements):
        raise NotImplementedError(f"{name}(): out must not have a Partial placement")
    shards = [x.to_local().detach() for x in out]
    rules_of_out.check(name, shards, [x.dtype for x in shards], shards[0].device)
