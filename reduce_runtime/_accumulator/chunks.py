"""Checking a chunk, and preparing the update that chunks like it share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reduce_runtime import _cache
from reduce_runtime._accumulator.request import Request, Spec, bind
from reduce_runtime._ops.core.arguments import check_tensor, check_tensors
from reduce_runtime._ops.core.arrays import as_tensor
from reduce_runtime._runtime import execute, memory
from reduce_runtime._runtime.defaults.blocks import Push
from reduce_runtime._runtime.launch import Launch, Tensors
from reduce_runtime._runtime.planner import ceil_pow2
from reduce_runtime._runtime.ranges import range_errors

#: States up to this size share a stack with spare rows, onto which a backend pushes a chunk in
#: one call. Larger ones are allocated one by one: launches cost little beside them, and rows a lot.
STACKED_BYTES = 1 << 20


def check_data(name: str, tensor: Any) -> Tensor:
    """A tensor or an array as data that a kernel can read, with nothing for autograd to follow."""
    if isinstance(tensor, np.ndarray):
        return as_tensor(tensor)
    check_tensor(name, "the input", tensor)
    if memory.runs_own_operators(tensor) or tensor.is_meta or not memory.has_storage(tensor):
        raise TypeError(
            f"{name}(): needs a tensor with data of its own, not a meta, fake, batched or wrapped "
            f"one (got {type(tensor).__name__} on {tensor.device}); of a DTensor, pass .to_local()"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name}(): the input requires grad, but no gradient flows through a stream or between "
            "ranks; pass tensor.detach(), or call it under torch.no_grad()"
        )
    if not memory.has_memory(tensor):
        raise RuntimeError(f"{name}(): the storage is smaller than the tensor; was it freed?")
    return tensor.detach().as_subclass(Tensor)


class Chunk(NamedTuple):
    """Checked inputs of one shape, and their mask."""

    spec: Spec
    inputs: Sequence[Tensor]
    mask: Tensor | None
    #: Where the caller had them, and whether as NumPy arrays.
    device: torch.device
    arrays: bool

    @classmethod
    def check(cls, name: str, request: Request, values: Sequence[Any], where: Any = None) -> Chunk:
        """`values` holds the inputs, or one sequence of them."""
        if len(values) == 1 and isinstance(values[0], (tuple, list)) and values[0]:
            values = values[0]
        values = [*values] if where is None else [*values, where]
        tensors = [check_data(name, x) for x in values]
        if len(tensors) > 1:
            check_tensors(name, tensors, None, where is not None)
            tensors = list(torch.broadcast_tensors(*tensors))
        mask, first = None if where is None else tensors.pop(), tensors[0]
        spec = bind(request, tuple(first.shape), tuple(x.dtype for x in tensors))
        return cls(spec, tensors, mask, first.device, not any(map(torch.is_tensor, values)))

    @property
    def length(self) -> int:
        return self.inputs[0].shape[self.spec.axis]

    def to(self, device: torch.device) -> Chunk:
        mask = None if self.mask is None else self.mask.to(device)
        return self._replace(inputs=[x.to(device) for x in self.inputs], mask=mask)

    def prepare_update(self, backend: str | None) -> PreparedUpdate:
        spec, shortest, longest = self.spec, self.length, self.length
        (first, *others), inner = self.inputs, spec.call.dims[1:]
        # Lengths up to the same power of two share an update, if the planner is sure to make the
        # dim whose length varies the outermost reduced axis.
        if longest and all(
            not others and 0 < first.stride(d) <= first.stride(spec.axis) for d in inner
        ):
            longest = ceil_pow2(longest)
            shortest = longest // 2 + 1
        kept = _cache.entry(spec, shortest, longest, *[_layout(x, backend) for x in self.inputs])
        if not kept:
            kept.append(PreparedUpdate(spec, self.inputs, range(shortest, longest + 1), backend))
        return kept[0]


def _layout(x: Tensor, backend: str | None) -> tuple[Any, ...]:
    """All that decides how an input is read, but its shape. `is_cpu` is quicker than `device`."""
    return x.stride(), x.dtype, x.is_cpu or x.device, x.is_conj(), x.is_neg(), backend


class PreparedUpdate:
    """The work of an update that chunks of one layout and of similar lengths share."""

    def __init__(self, spec: Spec, inputs: Tensors, lengths: range, backend: str | None) -> None:
        first, strides = inputs[0], tuple(x.stride() for x in memory.operands(inputs))
        self.spec, self.device, self._backend = spec, first.device, backend
        self.stacked = spec.outputs * spec.program.state_bytes <= STACKED_BYTES
        shape = spec.chunk_shape(lengths[-1])
        self.launch, self._plain_launch = (
            execute.launch_of(
                spec.call, x.program_for(inputs).emitting, self.device, shape, strides
            )
            for x in (spec, spec.plain or spec)
        )
        #: `Backend.range_errors`, if chunks may be pushed in the plain form.
        self.range_errors = None
        if spec.plain and spec.call.operation.reduction.widens_exactly:
            self.range_errors = range_errors(backend, self.device)

        # For `length_of`. Only a lone, real input with no lazy flag goes to a kernel as it is.
        self._layout = _layout(first, backend) if len(strides) == 1 and not first.is_neg() else None
        self._lengths, self._axis, self._others = lengths, spec.axis, list(spec.shape)
        del self._others[spec.axis]
        self._width, self._stride = first.itemsize, first.stride(spec.axis)
        self._reach = memory.span(spec.chunk_shape(1), first.stride()) - self._stride

    @functools.cached_property
    def push(self) -> Push:
        return self._prepare(self.launch)

    @functools.cached_property
    def push_plain(self) -> Push:
        return self._prepare(self._plain_launch)

    def _prepare(self, launch: Launch) -> Push:
        return execute.backend_for(self._backend, self.device, launch.program).prepare_push(launch)

    def length_of(self, chunk: Any, backend: str | None) -> int:
        """The length of a chunk that can be pushed with no further check, or else 0."""
        if type(chunk) is not Tensor or chunk.requires_grad:
            return 0
        try:
            if _layout(chunk, backend) != self._layout:
                return 0
            others = list(chunk.shape)
            length = others.pop(self._axis)
            stored = memory.stores(chunk, self._width, self._reach + length * self._stride)
        except RuntimeError:  # it has no strided memory
            return 0
        return length if stored and others == self._others and length in self._lengths else 0
