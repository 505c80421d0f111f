"""Running an operation's launches on shards. A launch that reduces a sharded dim sends states."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import Count, Dims
from reduce_runtime._compiler.schedule import Step
from reduce_runtime._ops.core.scheduled_op import Scheduled, with_dims
from reduce_runtime._runtime import execute, prepared
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.defaults.blocks import Tree
from reduce_runtime._runtime.defaults.groups import Groups
from reduce_runtime._runtime.execute import prepare_groups
from reduce_runtime._runtime.launch import Launch, Tensors
from reduce_runtime._runtime.memory import operands
from reduce_runtime._runtime.planner import contiguous_strides
from reduce_runtime._runtime.registry import chosen
from reduce_runtime._runtime.steps import step_params
from reduce_runtime.distributed._exchange import exchange
from reduce_runtime.distributed._peers import Peers


class Sharding(NamedTuple):
    """How a dim is cut: rank k of the group holds positions `bounds[k]` to `bounds[k + 1]`."""

    peers: Peers
    bounds: Sequence[int]

    @property
    def mine(self) -> range:
        return range(*self.bounds[self.peers.rank : self.peers.rank + 2])


#: By dim, counted from the end.
Shardings = Mapping[int, Sharding]


class ShardedCall:
    """A reduction or a formula, on whole inputs that meta tensors describe."""

    def __init__(self, call: Call, wholes: Tensors, device: torch.device) -> None:
        self.call = call.but(backend=call.backend or chosen.get())
        self.shape = torch.broadcast_tensors(*wholes)[0].shape
        #: Meta tensors too.
        self.results = call.operation.allocate(call, wholes)
        self._schedule = call.operation.schedule(call, wholes)
        slots, steps = self._schedule
        on_cpu = any(execute.select(self.call.backend, device, step.program)[1] for step in steps)
        self._place = torch.device("cpu") if on_cpu else device
        #: The dims along which it reduces, counts or numbers the elements.
        self._needs_whole = frozenset[int]().union(
            *(step.dims for step in steps),
            *(p.dims for step in steps for p in step.params if isinstance(p, Count)),
            *(slot.positions or () for slot in slots),
        )

    @staticmethod
    def can_run(call: Call) -> bool:
        """Other operations, such as scans and convolutions, make their launches themselves."""
        return isinstance(call.operation, Scheduled)

    def allows(self, sharded: int) -> bool:
        """Whether a dim can stay sharded: each rank must hold one range of each tree."""
        for step in self._schedule.steps:
            reduced = [dim for dim in sorted(step.dims) if self.shape[dim] != 1]
            if sharded in (reduced[1:] if step.mask is None else reduced):
                return False
        return 0 not in self.shape

    def run(self, shards: Tensors, shardings: Shardings) -> list[Tensor]:
        """This rank's part of each result. An input is cut along each sharded dim that it has."""
        call, device, (slots, steps) = self.call, shards[0].device, self._schedule
        if self._needs_whole.isdisjoint(shardings):
            return list(prepared.execute(call, shards))
        place, rank = self._place, len(self.shape)

        def sizes(constant: Dims) -> list[int]:
            local = {dim: len(sharding.mine) for dim, sharding in shardings.items()}
            return [1 if d in constant else local.get(d, self.shape[d]) for d in range(-rank, 0)]

        results = []
        for whole in self.results:
            constant = frozenset(d for d in range(-rank, 0) if with_dims(call, whole).shape[d] == 1)
            results.append(torch.empty(sizes(constant), dtype=whole.dtype, device=place))
        tensors = operands([*(x.to(place).resolve_conj().resolve_neg() for x in shards), *results])
        for dtype, constant, positions in slots[len(tensors) :]:
            tensors.append(torch.empty(sizes(constant), dtype=dtype, device=place))
            if positions is not None:
                self._number(tensors[-1], positions, shardings)
        for step in steps:
            expanded = [x.expand(sizes(step.constant)) for x in (tensors[k] for k in step.reads)]
            mask = None if step.mask is None else tensors[step.mask].expand(expanded[0].shape)
            self._launch(step, expanded, mask, [tensors[k] for k in step.writes], shardings)
        return [(y if call.keepdim else y.squeeze(call.dims)).to(device) for y in results]

    def _number(self, shard: Tensor, dims: Dims, shardings: Shardings) -> None:
        """Fill this rank's part of a tensor with each element's row-major position over `dims`."""
        shard.zero_()
        stride = 1
        for dim in sorted(dims.intersection(range(-len(self.shape), 0)), reverse=True):
            mine = shardings[dim].mine if dim in shardings else range(self.shape[dim])
            along = torch.arange(mine.start, mine.stop, device=shard.device)
            shard += along.view(-1, *[1] * (-dim - 1)) * stride
            stride *= self.shape[dim]

    def _launch(
        self, step: Step, inputs: Tensors, mask: Tensor | None, outputs: Tensors, cuts: Shardings
    ) -> None:
        call, shape, program = self.call, self.shape, step.program
        params = execute.encode_params(program, step_params(step, call.params, shape))
        dims = [dim + len(shape) for dim in sorted(step.dims)]
        launch = Launch.over(program, inputs, outputs, dims, params=params)
        dims = [dim for dim in dims if shape[dim] != 1]
        if mask is not None:
            prepare_groups(Groups(launch, mask.stride()), call.backend)([*inputs, mask], outputs)
        elif not dims or dims[0] - len(shape) not in cuts:
            execute.prepare(launch, call.backend)(inputs, outputs)
        elif outputs[0].numel():
            peers, bounds = cuts[dims[0] - len(shape)]
            tree = Tree(program, params, lambda launch: execute.prepare(launch, call.backend))
            wire = peers.wire(launch.device)
            code = f"{program.digest[:8]}{list(params)}"
            text = f"{program.name} ({code}) of {tuple(shape)} over dims {tuple(dims)}"
            peers.drain().compare_and_gather(program.name, text, torch.empty(0, device=wire))
            states = (contiguous_strides(launch.shape, launch.dims),) * len(program.state)
            emitting = replace(
                launch, program=program.emitting, dims=(*dims,), output_strides=states
            )
            bounds = [bound * math.prod(shape[dim] for dim in dims[1:]) for bound in bounds]
            blocks = list(tree.blocks_of(emitting, inputs, bounds[peers.rank]))
            exchange(peers, bounds, wire, tree, blocks, outputs)


def narrowed(tensor: Tensor, shardings: Shardings) -> Tensor:
    """This rank's part of a tensor that is whole along these dims, or else broadcast."""
    for dim, sharding in shardings.items():
        if tensor.ndim >= -dim and tensor.shape[dim] != 1:
            tensor = tensor.narrow(dim, sharding.mine.start, len(sharding.mine))
    return tensor
