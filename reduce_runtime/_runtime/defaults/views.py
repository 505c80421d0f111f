"""Other views of a launch's operands, for the walks that are composed of launches."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from reduce_runtime.scalar._ir import BITS_DTYPES


def views(
    tensors: Sequence[Tensor], shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> list[Tensor]:
    """Tensors that give only an address, with the shape and strides that a launch states."""
    return [x.detach().as_strided(shape, s) for x, s in zip(tensors, strides, strict=True)]


def as_bits(tensor: Tensor) -> Tensor:
    """Moved as integers, a dtype needs no kernel of its own and no bit of it can change."""
    return tensor.view(BITS_DTYPES[tensor.element_size()])
