"""All the work of a plain call that depends on neither addresses nor data, done once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _execute
from reduce_runtime._arguments import Signature
from reduce_runtime._backend import Kernel
from reduce_runtime._specialize import Source, specialize


@dataclass(frozen=True, slots=True)
class Shortcut:
    kernel: Kernel
    allocate: Callable[[], tuple[Tensor, ...]]
    #: A small lone result on the CPU. `empty_like` has no keywords to parse, and so is quicker.
    model: Tensor | None
    #: The bytes of an element, and of the whole of an input.
    width: int
    reach: int
    #: The shape, dtype and device of the result, if there is just one.
    result: tuple[tuple[int, ...], torch.dtype, torch.device] | None

    def reads(self, input: Tensor) -> bool:
        """Whether its memory holds its values. Storage can be freed or shrunk under a tensor."""
        return (
            input.storage_offset() * self.width + self.reach <= input.untyped_storage().nbytes()
            and input.data_ptr() != 0
            and not input.is_neg()
        )

    def writes(self, out: Tensor, input: Tensor) -> bool:
        """Whether `out` is as a new result would be, and lies apart from the input."""
        if out.layout is not torch.strided or out.is_nested or not out.is_contiguous():
            return False
        start, size, source = out.data_ptr(), out.nbytes, input.data_ptr()
        return (
            (out.shape, out.dtype, out.device) == self.result
            and start != 0
            and not source - size < start < source + self.reach
            and out.storage_offset() * out.itemsize + size <= out.untyped_storage().nbytes()
            and not (out.is_neg() or out.is_inference())
        )


@functools.lru_cache(maxsize=1024)
def find(
    signature: Signature,
    inputs: int,
    shape: torch.Size,
    strides: tuple[int, ...],
    input_dtype: torch.dtype,
    cpu_or_device: Any,
    dims: Any,
    keepdim: bool,
    dtype: Any,
    backend: str | None,
    params: tuple[Any, ...],
    param_types: tuple[type, ...],
) -> Shortcut | None:
    """For `inputs` tensors that are all alike. True stands for the CPU, as it hashes faster.

    `param_types` keeps equal numbers of different types apart, at less cost than a typed cache.
    """
    device = torch.device("cpu") if cpu_or_device is True else cpu_or_device
    call = signature.check(shape, input_dtype, dims, keepdim, dtype, params, backend)
    typed = specialize(call.reduction, (Source(input_dtype, taken_as=call.dtype),) * inputs)
    if device.type == "meta" or any(d.is_complex for d in (input_dtype, *typed.results)):
        return None
    launch = _execute.fresh_launch(call, typed.program, device, tuple(shape), (strides,) * inputs)
    result_shape = call.result_shape(shape)

    def allocate() -> tuple[Tensor, ...]:
        return tuple(
            [torch.empty(size=result_shape, dtype=d, device=device) for d in typed.results]
        )

    small = device.type == "cpu" and len(typed.results) == 1 and math.prod(result_shape) <= 1024
    return Shortcut(
        kernel=_execute.prepare(launch, backend),
        allocate=allocate,
        model=allocate()[0] if small else None,
        width=input_dtype.itemsize,
        reach=input_dtype.itemsize * _execute.span(shape, strides),
        result=(result_shape, typed.results[0], device) if len(typed.results) == 1 else None,
    )
