"""From a public function's arguments to a checked call and its tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling

from reduce_runtime._arguments import Signature, check_tensor
from reduce_runtime._backend import Tensors
from reduce_runtime._call import Call
from reduce_runtime._warn import warn


def check_call(
    signature: Signature,
    input: Any,
    dims: Any,
    keepdim: Any,
    dtype: Any,
    params: tuple[Any, ...],
    out: Any,
    backend: str | None,
    *,
    others: tuple[Any, ...] = (),
    where: Any = None,
) -> tuple[Call, Tensors, Tensors | None]:
    """The arguments of `_gate.run`. Inputs stay unbroadcast, so that their gradients are ours."""
    name = signature.reduction.name
    inputs = (input, *others)
    check_tensor(name, "input", input)
    shape = input.shape
    for tensor in others:
        check_tensor(name, "input", tensor)
        _check_device(name, "another input", tensor, input)
    if others and (is_compiling() or any(tensor.shape != shape for tensor in others)):
        shape = torch.broadcast_tensors(*inputs)[0].shape
    if where is not None:
        _check_mask(name, where, input)
        inputs = (input, where)
    outs = None if out is None else tuple(out) if isinstance(out, (tuple, list)) else (out,)
    for tensor in outs or ():
        check_tensor(name, "out", tensor)
    call = signature.check(
        shape,
        input.dtype,
        dims,
        keepdim,
        dtype,
        params,
        backend,
        out_dtype=outs[0].dtype if outs else None,
        masked=where is not None,
    )
    to_real = call.dtype is not None and not call.dtype.is_complex and call.dtype != torch.bool
    if to_real and any(x.is_complex() for x in inputs) and not is_compiling():
        warn(f"{name}(): converting a complex input to {call.dtype} discards the imaginary part")
    return call, inputs, outs


def _check_device(name: str, argument: str, tensor: torch.Tensor, input: torch.Tensor) -> None:
    if tensor.device != input.device:
        raise RuntimeError(
            f"{name}(): {argument} is on {tensor.device}, but must be on {input.device}"
        )


def _check_mask(name: str, mask: Any, input: torch.Tensor) -> None:
    check_tensor(name, "where", mask)
    _check_device(name, "where", mask, input)
    if mask.dtype != torch.bool:
        raise RuntimeError(f"{name}(): where must be a bool tensor, got {mask.dtype}; use .bool()")
    extra = input.dim() - mask.dim()
    if extra < 0 or any(n != 1 and n != input.shape[extra + d] for d, n in enumerate(mask.shape)):
        raise RuntimeError(
            f"{name}(): where has shape {tuple(mask.shape)}, which does not broadcast to the "
            f"input's {tuple(input.shape)}"
        )
