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


@functools.lru_cache(maxsize=1024, typed=True)
def find(
    signature: Signature,
    inputs: int,
    shape: torch.Size,
    strides: tuple[int, ...],
    input_dtype: torch.dtype,
    cpu_or_device: Any,
    dims: Any,
    keepdim: Any,
    dtype: Any,
    backend: str | None,
    *params: Any,
) -> Shortcut | None:
    """For `inputs` tensors that are all alike. True stands for the CPU, as it hashes faster."""
    device = torch.device("cpu") if cpu_or_device is True else cpu_or_device
    call = signature.check(shape, input_dtype, dims, keepdim, dtype, params, backend)
    typed = specialize(call.reduction, (Source(input_dtype, taken_as=call.dtype),) * inputs)
    if device.type == "meta" or any(d.is_complex for d in (input_dtype, *typed.results)):
        return None
    launch = _execute.fresh_launch(call, typed.program, device, tuple(shape), (strides,) * inputs)
    result_shape = call.result_shape(shape)
    return Shortcut(
        kernel=_execute.prepare(launch, backend),
        allocate=_allocator(result_shape, typed.results, device),
        width=input_dtype.itemsize,
        reach=input_dtype.itemsize * _execute.span(shape, strides),
        result=(result_shape, typed.results[0], device) if len(typed.results) == 1 else None,
    )


def _allocator(
    shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> Callable[[], tuple[Tensor, ...]]:
    def allocate() -> tuple[Tensor, ...]:
        return tuple([torch.empty(size=shape, dtype=dtype, device=device) for dtype in dtypes])

    if device.type != "cpu" or len(dtypes) > 1 or math.prod(shape) > 1024:
        return allocate
    # With no keywords to parse, this saves a sixth of a small call.
    (model,), empty_like = allocate(), torch.empty_like
    return lambda: (empty_like(model),)
