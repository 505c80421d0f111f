"""Telling quickly that a tensor is like one that a call has run on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._runtime import memory
from reduce_runtime._runtime.modes import is_unwatched
from reduce_runtime._runtime.registry import backends

#: An input's number, `is_like`, `stores`, and the width and reach to give that. A plain tuple
#: unpacks fastest.
Guard: TypeAlias = tuple[int, Callable[[Any], bool], Callable[[Tensor, int, int], bool], int, int]


def guard(number: int, model: Tensor, backend: str | None) -> Guard:
    stores = _stores_on_cpu() if model.is_cpu and backend in (None, "cpu") else memory.stores
    return number, _is_like(model), stores, model.element_size(), memory.reach_of(model)


def _is_like(model: Tensor) -> Callable[[Any], bool]:
    """Whether a tensor has this one's type, layout and flags, and torch is in the same modes.

    It must not be given a nested tensor, on which torch's guard ends the process.
    """
    if _private.has("TensorGuards"):
        return _private.TensorGuards(
            model, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check

    def traits(x: Tensor) -> tuple[Any, ...]:
        flags = (x.requires_grad, x.is_conj(), x.is_neg(), is_unwatched(x))
        return x.layout, x.shape, x.stride(), x.dtype, x.device, flags

    kind, expected = type(model), traits(model)
    return lambda x: type(x) is kind and x.layout is torch.strided and traits(x) == expected


@functools.cache
def _stores_on_cpu() -> Callable[[Tensor, int, int], bool]:
    """`stores`, or the CPU backend's compiled form of it, which saves a tenth of a small sum."""
    cpu = [backend for backend in backends() if backend.name == "cpu" and backend.available]
    return (getattr(cpu[0], "stores", None) if cpu else None) or memory.stores
