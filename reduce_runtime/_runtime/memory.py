"""What a tensor's memory holds, how far it reaches, and other views of it."""

from __future__ import annotations

from collections.abc import Sequence
from operator import mul

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime.scalar._ir import BITS_DTYPES

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a view reaches over."""
    return 0 if 0 in shape else 1 + sum(map(mul, shape, strides)) - sum(strides)


def reach_of(tensor: Tensor) -> int:
    return tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())


def stores(tensor: Tensor, width: int, reach: int) -> bool:
    """Whether `reach` elements of `width` bytes, from the tensor's first on, are in its storage.

    Storage can be freed or shrunk under a tensor, as sharded training does.
    """
    return not reach or (
        (tensor.storage_offset() + reach) * width <= tensor.untyped_storage().nbytes()
        and tensor.data_ptr() != 0
    )


def is_addressed(tensor: Tensor) -> bool:
    """Whether its device gives addresses at all."""
    return tensor.is_cpu or tensor.device.type not in ("lazy", "xla")


def has_memory(tensor: Tensor) -> bool:
    return stores(tensor, tensor.element_size(), reach_of(tensor)) if is_addressed(tensor) else True


def has_storage(tensor: Tensor) -> bool:
    """False for a batched tensor, and for any other that only wraps one."""
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def runs_own_operators(tensor: Tensor) -> bool:
    """Whether its class takes over torch's operators, as a DTensor's or a fake tensor's does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def operands(tensors: Tensors) -> list[Tensor]:
    """Real views of the tensors' memory as it is. The program applies the lazy flags."""
    views: list[Tensor] = []
    for tensor in tensors:
        if tensor.is_conj():
            tensor = tensor.detach().conj()
        if tensor.is_neg():
            tensor = _private.neg_view(tensor.detach())
        views += torch.view_as_real(tensor).unbind(-1) if tensor.is_complex() else [tensor]
    return views


def unrepeated(x: Tensor, dims: int) -> Tensor:
    """Of its first `dims` dims, those that are broadcast get size 1."""
    return x[tuple([slice(None if stride else 1) for stride in x.stride()[:dims]])]


def on_cpu(tensor: Tensor) -> Tensor:
    """A copy in which what was broadcast is still stored once."""
    return unrepeated(tensor, tensor.ndim).cpu().expand(tensor.shape)


def views(
    tensors: Sequence[Tensor], shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Tensors that give only an address, with the shape and strides that a launch states."""
    return [x.detach().as_strided(shape, s) for x, s in zip(tensors, strides, strict=True)]


def as_bits(tensor: Tensor) -> Tensor:
    """Moved as integers, a dtype needs no kernel of its own and no bit of it can change."""
    return tensor.view(BITS_DTYPES[tensor.element_size()])
