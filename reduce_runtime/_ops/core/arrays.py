"""NumPy arrays in the place of tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

F = TypeVar("F", bound=Callable[..., Any])


class _Writable:
    """An array's memory without its read-only flag, which torch warns of. We only read it."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def _is_viewable(array: np.ndarray) -> bool:
    whole_steps = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return whole_steps and array.dtype.isnative and array.flags.aligned


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A view. Only what torch cannot describe is copied: negative strides or swapped bytes."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass its .data, and where=~mask")
    if array.dtype.kind not in "biufc":
        raise TypeError(f"an array must hold numbers or bools, not {array.dtype}")
    if not _is_viewable(array):
        array = np.array(array, array.dtype.newbyteorder("="))
    return torch.from_numpy(array if array.flags.writeable else np.asarray(_Writable(array)))


def _leaves(values: Any) -> list[Any]:
    return [x for v in values for x in (v if isinstance(v, (tuple, list)) else (v,))]


def _converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A tensor or an array, or a tuple or list of them, of whatever class."""
    if isinstance(value, (tuple, list)):
        return getattr(type(value), "_make", type(value))([convert(x) for x in value])
    return convert(value)


def has_arrays(*values: Any) -> bool:
    return any(isinstance(x, np.ndarray) for x in _leaves(values))


def call_on_arrays(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Call it on tensors. The results are arrays, unless an argument was a tensor already."""
    any_tensor = any(isinstance(x, torch.Tensor) for x in _leaves([*arguments, *named.values()]))

    def to_tensor(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        tensor: Any = as_tensor(x)
        tensor.source_array = x  # as `out`, it is returned, and cannot be resized
        tensor.read_only = not (x.flags.writeable and _is_viewable(x))
        return tensor

    def to_array(y: Any) -> Any:
        if not isinstance(y, torch.Tensor) or hasattr(y, "source_array"):
            return getattr(y, "source_array", y)
        return y if any_tensor else y.numpy()

    tensors = [_converted(x, to_tensor) for x in arguments]
    keywords = {key: _converted(x, to_tensor) for key, x in named.items()}
    return _converted(function(*tensors, **keywords), to_array)


def takes_arrays(function: F) -> F:
    """For a public function that looks at its tensors before `apply` does."""

    @functools.wraps(function)
    def public(*arguments: Any, **named: Any) -> Any:
        try:
            return function(*arguments, **named)
        except NotATensor:
            if is_dynamo_compiling() or not has_arrays(*arguments, *named.values()):
                raise
        return call_on_arrays(function, *arguments, **named)

    return cast(F, public)


class NotATensor(TypeError):
    """An argument that must be a tensor is something else, perhaps an array."""
