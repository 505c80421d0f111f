"""The one gate: plain eager tensors go straight to a launch, all else through a torch operator."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_torch_function_unary,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from reduce_runtime import _execute, _torch
from reduce_runtime._arguments import Signature
from reduce_runtime._backend import Kernel, Tensors
from reduce_runtime._call import Call
from reduce_runtime._checks import check_call
from reduce_runtime._registry import chosen
from reduce_runtime._specialize import Source, specialize

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_SEQUENCES = (tuple, list)
_INT = frozenset([int])


def is_plain(tensor: Any) -> bool:
    """Whether nothing in torch wants to see, record or transform operations on this tensor."""
    return type(tensor) in _PLAIN_TYPES and not (
        is_compiling()
        or (tensor.requires_grad and torch.is_grad_enabled())
        or _has_torch_function_unary(tensor)
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    )


def run(call: Call, inputs: Tensors, out: Tensors | None = None) -> tuple[Tensor, ...]:
    """Run a checked call on inputs of one shape and device."""
    if all(
        is_plain(x) and not x.is_meta and torch._C._has_storage(x) for x in (*inputs, *(out or ()))
    ):
        return _execute.execute(call, inputs, out)
    return _torch.run(call, inputs, out)


def apply(
    signature: Signature,
    input: Any,
    dims: Any,
    keepdim: Any,
    dtype: Any,
    params: tuple[Any, ...],
    out: Any,
    backend: str | None,
) -> tuple[Tensor, ...]:
    """Check and run a call of one input. A call seen before skips to its kernel."""
    if not is_plain(input):
        if backend is None and not is_compiling():
            backend = chosen.get()
    else:
        if backend is None:
            backend = chosen.get()
        # Only exact ints may be looked up: 1.0 and True are equal to 1, and must not pass for it.
        kind = type(dims)
        if out is None and (
            kind is int or dims is None or (kind in _SEQUENCES and _INT.issuperset(map(type, dims)))
        ):
            try:
                shortcut = _shortcuts(
                    signature,
                    input.shape,
                    input.stride(),
                    input.dtype,
                    input.is_cpu or input.device,
                    tuple(dims) if kind is list else dims,
                    keepdim,
                    dtype,
                    backend,
                    *params,
                )
                room = input.untyped_storage().nbytes()
            except (TypeError, RuntimeError):
                pass  # bad or unhashable arguments, or no strided memory: the checks below tell
            else:
                # The storage may have been freed or shrunk under the tensor.
                if (
                    shortcut
                    and input.storage_offset() * shortcut.width + shortcut.reach <= room
                    and input.data_ptr()
                    and not input.is_neg()
                ):
                    results = shortcut.allocate()
                    shortcut.kernel((input,), results)
                    return results
    return run(*check_call(signature, input, dims, keepdim, dtype, params, out, backend))


@dataclass(frozen=True, slots=True)
class _Shortcut:
    kernel: Kernel
    allocate: Callable[[], tuple[Tensor, ...]]
    #: The bytes of an element, and of the whole input.
    width: int
    reach: int


@functools.lru_cache(maxsize=1024, typed=True)
def _shortcuts(
    signature: Signature,
    shape: torch.Size,
    strides: tuple[int, ...],
    input_dtype: torch.dtype,
    cpu_or_device: Any,
    dims: Any,
    keepdim: Any,
    dtype: Any,
    backend: str | None,
    *params: Any,
) -> _Shortcut | None:
    """All the work of a call that depends on neither addresses nor data, done once."""
    device = torch.device("cpu") if cpu_or_device is True else cpu_or_device
    call = signature.check(shape, input_dtype, dims, keepdim, dtype, params, backend)
    typed = specialize(call.reduction, (Source(input_dtype, taken_as=call.dtype),))
    if device.type == "meta" or any(d.is_complex for d in (input_dtype, *typed.results)):
        return None
    launch = _execute.fresh_launch(call, typed.program, device, tuple(shape), (strides,))
    kernel = _execute.prepare(launch, backend)
    width = input_dtype.itemsize
    allocate = _allocator(call.result_shape(tuple(shape)), typed.results, device)
    return _Shortcut(kernel, allocate, width, width * _execute.span(shape, strides))


def _allocator(
    shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> Callable[[], tuple[Tensor, ...]]:
    def allocate() -> tuple[Tensor, ...]:
        return tuple([torch.empty(shape, dtype=dtype, device=device) for dtype in dtypes])

    if device.type != "cpu" or len(dtypes) > 1 or math.prod(shape) > 1024:
        return allocate
    # With no keywords to parse, this saves a sixth of a small call.
    (model,), empty_like = allocate(), torch.empty_like
    return lambda: (empty_like(model),)
