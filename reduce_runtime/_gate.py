"""The one gate: plain eager tensors go straight to a launch, all else through a torch operator."""

from __future__ import annotations

import functools
from collections.abc import Callable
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
from reduce_runtime._backend import Tensors
from reduce_runtime._call import Call
from reduce_runtime._checks import check_call
from reduce_runtime._registry import chosen
from reduce_runtime._specialize import Source, specialize

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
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
    plain = is_plain(input)
    if backend is None and (plain or not is_compiling()):
        backend = chosen.get()
    if plain and out is None:
        key = tuple(dims) if type(dims) is list else dims
        # 1.0 and True are equal to 1 in a tuple, and must not pass for it.
        if type(key) is not tuple or _INT.issuperset(map(type, key)):
            try:
                shortcut = _shortcuts(
                    signature,
                    input.shape,
                    input.stride(),
                    input.dtype,
                    input.device,
                    key,
                    keepdim,
                    dtype,
                    backend,
                    *params,
                )
                room = input.untyped_storage().nbytes()
            except (TypeError, RuntimeError):
                pass  # bad or unhashable arguments, or no strided memory: the checks below tell
            else:
                if shortcut and not input.is_neg() and (results := shortcut(input, room)):
                    return results
    return run(*check_call(signature, input, dims, keepdim, dtype, params, out, backend))


@functools.lru_cache(maxsize=1024, typed=True)
def _shortcuts(
    signature: Signature,
    shape: torch.Size,
    strides: tuple[int, ...],
    input_dtype: torch.dtype,
    device: torch.device,
    dims: Any,
    keepdim: Any,
    dtype: Any,
    backend: str | None,
    *params: Any,
) -> Callable[[Tensor, int], tuple[Tensor, ...] | None] | None:
    """All the work of a call that depends on neither addresses nor data, done once."""
    call = signature.check(shape, input_dtype, dims, keepdim, dtype, params, backend)
    typed = specialize(call.reduction, (Source(input_dtype, taken_as=call.dtype),))
    if device.type == "meta" or any(d.is_complex for d in (input_dtype, *typed.results)):
        return None
    launch = _execute.fresh_launch(call, typed.program, device, tuple(shape), (strides,))
    kernel = _execute.prepare(launch, backend)
    reach, width = _execute.span(shape, strides), input_dtype.itemsize
    result_shape, empty = call.result_shape(tuple(shape)), torch.empty

    def shortcut(input: Tensor, room: int) -> tuple[Tensor, ...] | None:
        if (input.storage_offset() + reach) * width > room or not input.data_ptr():
            return None
        results = tuple([empty(result_shape, dtype=d, device=device) for d in typed.results])
        kernel((input,), results)
        return results

    return shortcut
