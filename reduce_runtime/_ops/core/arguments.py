"""torch's rules for the arguments that many functions share. Nothing here touches data."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from reduce_runtime._ops.core.arrays import NotATensor, as_tensor

Dims: TypeAlias = int | Sequence[int] | None

_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.cdouble}


def check_tensor(name: str, argument: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise NotATensor(f"{name}(): {argument} must be a Tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        layout = "nested" if value.is_nested else value.layout
        method = ".to_padded_tensor(0)" if value.is_nested else ".to_dense()"
        raise NotImplementedError(
            f"{name}(): {argument} is a {layout} tensor; pass a dense one, as from {method}"
        )


def check_tensors(
    name: str, inputs: Sequence[Any], out: Sequence[Any] | None, masked: bool
) -> None:
    """The inputs are dense tensors on one device. If `masked`, the last is a mask for the rest."""
    values = inputs[:-1] if masked else inputs
    for number, tensor in enumerate(inputs):
        argument = "where" if number == len(values) else "another input" if number else "input"
        check_tensor(name, argument, tensor)
        if number and tensor.device != inputs[0].device:
            raise RuntimeError(
                f"{name}(): {argument} is on {tensor.device}, but must be on {inputs[0].device}"
            )
    for tensor in out or ():
        check_tensor(name, "out", tensor)
    if masked:
        _check_mask(
            name, inputs[-1], torch.broadcast_tensors(*values)[0] if values[1:] else values[0]
        )


def _check_mask(name: str, mask: torch.Tensor, input: torch.Tensor) -> None:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"{name}(): where must be a bool tensor, got {mask.dtype}; use .bool()")
    extra = input.dim() - mask.dim()
    if extra < 0 or any(n != 1 and n != input.shape[extra + d] for d, n in enumerate(mask.shape)):
        raise RuntimeError(
            f"{name}(): where has shape {tuple(mask.shape)}, which does not broadcast to the "
            f"input's {tuple(input.shape)}"
        )


def check_dtype(name: str, dtype: Any) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        return as_tensor(np.empty(0, dtype)).dtype
    if not isinstance(dtype, type) or dtype not in _PYTHON_DTYPES:
        raise TypeError(f"{name}(): dtype must be a torch.dtype or a NumPy one, got {dtype!r}")
    return _PYTHON_DTYPES[dtype]


def check_floating(name: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise NotImplementedError(
            f"{name}(): needs float16, bfloat16, float32 or float64, got {dtype}; use .float()"
        )


def check_number(name: str, argument: str, value: Any) -> float:
    """A real number in any form that torch takes for one: Python's, NumPy's or a 0-d tensor.

    An integer that fits int64 becomes an int, so that none of its digits is lost. All else floats.
    """
    if isinstance(value, torch.Tensor):
        if value.dim() or value.requires_grad:
            raise TypeError(f"{name}(): {argument} must be a number, or a 0-d tensor without grad")
        value = value.item()
    if isinstance(value, complex):
        raise RuntimeError(f"{name}(): {argument} must be a real number, got {value!r}")
    if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name}(): {argument} must be a number, got {value!r}")
    if isinstance(value, (int, np.integer)) and -(2**63) <= value < 2**63:
        return int(value)
    return float(value)


def check_bool(name: str, argument: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}(): {argument} must be True or False, got {value!r}")


def list_dims(name: str, dims: Any) -> tuple[int, ...]:
    listed = dims if isinstance(dims, (tuple, list)) else [dims]
    for dim in listed:
        if isinstance(dim, bool) or not hasattr(dim, "__index__"):
            raise TypeError(f"{name}(): dims must be an int or a tuple of ints, got {dims!r}")
    return tuple([operator.index(dim) for dim in listed])


def check_dims(name: str, dims: Any, rank: int, empty_means_all: bool = True) -> tuple[int, ...]:
    """The reduced dims, ascending. A 0-d tensor takes dim 0 or -1 and has none to reduce."""
    if type(dims) is int and -rank <= dims < rank:
        return (dims % rank,)
    listed = () if dims is None else list_dims(name, dims)
    if dims is None or (not listed and empty_means_all):
        return tuple(range(rank))
    bound, seen = max(rank, 1), []
    for dim in listed:
        if not -bound <= dim < bound:
            raise IndexError(
                f"{name}(): dim {dim} is out of range for a {rank}-d tensor; expected "
                f"{-bound} to {bound - 1}"
            )
        if dim % bound in seen:
            raise RuntimeError(f"{name}(): dim {dim % bound} appears twice in dims={dims!r}")
        seen.append(dim % bound)
    return tuple(sorted(seen)) if rank else ()


def resolve_aliases(
    name: str, dims: Dims, keepdim: bool, aliases: dict[str, Any], dim: Dims = None
) -> tuple[Dims, bool]:
    """Fold torch's `dim`, and NumPy's `axis` and `keepdims`, into `dims` and `keepdim`."""
    for key, value in (aliases if dim is None else {"dim": dim, **aliases}).items():
        if key in ("dim", "axis"):
            if dims is not None:
                raise TypeError(f"{name}(): give only one of dims, dim and axis")
            dims = value
        elif key == "keepdims":
            if keepdim is not False:
                raise TypeError(f"{name}(): give only one of keepdim and keepdims")
            keepdim = value
        else:
            raise TypeError(f"{name}() got an unexpected keyword argument {key!r}")
    return dims, keepdim


def check_dim(name: str, dim: Any, rank: int) -> int:
    """Counted from the front. A 0-d tensor has dim 0."""
    dims = check_dims(name, check_int(name, "dim", dim), rank)
    return dims[0] if dims else 0


def check_int(name: str, argument: str, value: Any) -> int:
    if not isinstance(value, bool):
        if isinstance(value, (int, torch.SymInt)):
            return value  # type: ignore[return-value]
        if hasattr(value, "__index__"):
            return operator.index(value)
    raise TypeError(f"{name}(): {argument} must be an int, got {value!r}")


def as_inputs(name: str, input: Any) -> tuple[Any, ...]:
    inputs = tuple(input) if isinstance(input, (tuple, list)) else (input,)
    if not inputs:
        raise TypeError(f"{name}(): input must be a Tensor or a sequence of them, got {input!r}")
    return inputs
