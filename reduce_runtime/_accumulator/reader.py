"""Checking a chunk, and the launch that chunks like it share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._accumulator.blocks import CPU
from reduce_runtime._accumulator.request import Form, Request, bind
from reduce_runtime._compiler.program import Program
from reduce_runtime._ops.core.arguments import check_tensor, check_tensors
from reduce_runtime._ops.core.arrays import as_tensor
from reduce_runtime._runtime import execute, memory
from reduce_runtime._runtime.backend import Push
from reduce_runtime._runtime.launch import Launch
from reduce_runtime._runtime.planner import ceil_pow2
from reduce_runtime._runtime.ranges import range_errors

#: States up to this size share a stack with spare rows, onto which a backend pushes a chunk in
#: one call. Larger ones are allocated one by one: launches cost little beside them, and rows a lot.
STACKED_BYTES = 1 << 20


def plain(name: str, tensor: Any) -> Tensor:
    """A tensor or an array as data that a kernel can read, with nothing for autograd to follow."""
    if isinstance(tensor, np.ndarray):
        return as_tensor(tensor)
    check_tensor(name, "the input", tensor)
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wraps or tensor.is_meta or not memory.has_storage(tensor):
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

    form: Form
    inputs: Sequence[Tensor]
    mask: Tensor | None
    #: Where the caller had them, and whether as NumPy arrays.
    device: torch.device
    arrays: bool

    @classmethod
    def of(cls, name: str, request: Request, given: Sequence[Any], where: Any = None) -> Chunk:
        """`given` holds the inputs, or one sequence of them."""
        if len(given) == 1 and isinstance(given[0], (tuple, list)) and given[0]:
            given = given[0]
        given = [*given] if where is None else [*given, where]
        tensors = [plain(name, x) for x in given]
        if len(tensors) > 1:
            check_tensors(name, tensors, None, where is not None)
            tensors = list(torch.broadcast_tensors(*tensors))
        mask, first = None if where is None else tensors.pop(), tensors[0]
        form = bind(request, tuple(first.shape), tuple(x.dtype for x in tensors))
        return cls(form, tensors, mask, first.device, not any(map(torch.is_tensor, given)))

    @property
    def length(self) -> int:
        return self.inputs[0].shape[self.form.axis]

    def to(self, device: torch.device) -> Chunk:
        mask = None if self.mask is None else self.mask.to(device)
        return self._replace(inputs=[x.to(device) for x in self.inputs], mask=mask)

    def reader(self, backend: str | None) -> Reader:
        form, shortest, longest = self.form, self.length, self.length
        (first, *others), inner = self.inputs, form.call.dims[1:]
        # Otherwise the planner may walk another reduced dim outside the one whose length varies.
        if longest and all(
            not others and 0 < first.stride(d) <= first.stride(form.axis) for d in inner
        ):
            longest = ceil_pow2(longest)
            shortest = longest // 2 + 1
        layouts = tuple(_layout(x, backend) for x in self.inputs)
        plain = form.plain and form.plain.reading(self.inputs)
        return _readers(form, form.reading(self.inputs), plain, layouts, shortest, longest)


def _layout(x: Tensor, backend: str | None) -> tuple[Any, ...]:
    """All that decides how an input is read, but its shape. True is the CPU, and quick to get."""
    return x.stride(), x.dtype, x.is_cpu or x.device, x.is_conj(), x.is_neg(), backend


class Reader:
    """The work of an update that chunks of one layout and of similar lengths share."""

    def __init__(
        self,
        form: Form,
        program: Program,
        plain: Program | None,
        layouts: tuple[tuple[Any, ...], ...],
        shortest: int,
        longest: int,
    ) -> None:
        strides, dtype, device, _, _, backend = layouts[0]
        self.form, self.device = form, CPU if device is True else device
        self.stacked = form.outputs * program.state_bytes <= STACKED_BYTES
        real_strides = []
        for own, own_dtype, *_ in layouts:
            real_strides += [tuple(2 * s for s in own)] * 2 if own_dtype.is_complex else [own]
        shape, self._backend = form.chunk(longest), backend
        self.launch, self._plain_launch = (
            execute.launch_of(form.call, one.emitting, self.device, shape, tuple(real_strides))
            for one in (program, plain or program)
        )
        #: `Backend.range_errors`, if chunks may be pushed in the plain form.
        self.range_errors = None
        if plain and form.call.operation.reduction.widens_exactly:
            self.range_errors = range_errors(backend, self.device)

        self._lengths = range(shortest, longest + 1)
        # Only a lone input whose memory holds its values goes to a kernel as it is.
        self._layout = layouts[0] if len(real_strides) == 1 and not layouts[0][4] else None
        self._axis, self._others = form.axis, list(form.shape)
        del self._others[form.axis]
        self._width, self._stride = dtype.itemsize, strides[form.axis]
        self._reach = memory.span(form.chunk(1), strides) - self._stride

    @functools.cached_property
    def push(self) -> Push:
        return self._prepare(self.launch)

    @functools.cached_property
    def push_plain(self) -> Push:
        return self._prepare(self._plain_launch)

    def _prepare(self, launch: Launch) -> Push:
        return execute.backend_for(self._backend, self.device, launch.program).prepare_push(launch)

    def length_of(self, chunk: Any, backend: str | None) -> int:
        """The length of a plain tensor that this can read with no other check, or else 0."""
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


_readers = functools.lru_cache(maxsize=1024)(Reader)
