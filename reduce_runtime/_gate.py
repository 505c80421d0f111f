"""The one gate: plain eager tensors go straight to a launch, all else through a torch operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, empty_like
from torch._C import (
    _are_functorch_transforms_active,
    _has_torch_function_unary,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from reduce_runtime import _execute, _torch
from reduce_runtime._arguments import Signature
from reduce_runtime._backend import Tensors
from reduce_runtime._call import Call
from reduce_runtime._checks import check_call
from reduce_runtime._registry import chosen
from reduce_runtime._shortcut import find as find_shortcut

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_SEQUENCES = (tuple, list)
_all_ints = frozenset([int]).issuperset


def is_plain(tensor: Any) -> bool:
    """Whether nothing in torch wants to see, record or transform operations on this tensor."""
    return type(tensor) in _PLAIN_TYPES and not (
        is_dynamo_compiling()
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
    others: tuple[Any, ...] = (),
) -> tuple[Tensor, ...]:
    """Check and run a call. One seen before skips to its kernel."""
    if not is_plain(input):
        # A compiled graph asks for the chosen backend each time it runs.
        if backend is None and not is_compiling():
            backend = chosen.get()
    else:
        if backend is None:
            backend = chosen.get()
        # Only exact types may be looked up: 1.0 and True are equal to 1, and must not pass for it.
        kind = type(dims)
        shortcut = None
        try:
            if (
                (kind is int or dims is None or (kind in _SEQUENCES and _all_ints(map(type, dims))))
                and type(keepdim) is bool
                and (not others or _alike(others, input))
            ):
                found = find_shortcut(
                    signature,
                    1 + len(others),
                    input.shape,
                    input.stride(),
                    input.dtype,
                    input.is_cpu or input.device,
                    tuple(dims) if kind is list else dims,
                    keepdim,
                    dtype,
                    backend,
                    params,
                    params and tuple(map(type, params)),
                )
                if found and found.reads(input) and (not others or all(map(found.reads, others))):
                    shortcut = found
        except (TypeError, RuntimeError):
            pass  # bad or unhashable arguments, or no strided memory: the checks below tell
        if shortcut and out is None:
            model = shortcut.model
            results = shortcut.allocate() if model is None else (empty_like(model),)
            shortcut.kernel((input, *others) if others else (input,), results)
            return results
        if shortcut and not others and is_plain(out) and shortcut.writes(out, input):
            shortcut.kernel((input,), (out,))
            torch.autograd.graph.increment_version(out)
            return (out,)
    return run(
        *check_call(signature, input, dims, keepdim, dtype, params, out, backend, others=others)
    )


def _alike(tensors: tuple[Any, ...], model: Tensor) -> bool:
    layout = (model.shape, model.stride(), model.dtype, model.device)
    return all(is_plain(x) and (x.shape, x.stride(), x.dtype, x.device) == layout for x in tensors)
