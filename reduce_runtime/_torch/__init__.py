"""Calls that torch must see: gradients, tracing, transforms and subclasses."""

from __future__ import annotations

import torch
from torch import Tensor

from reduce_runtime import _out
from reduce_runtime._backend import Tensors
from reduce_runtime._call import Call
from reduce_runtime._torch import autograd, keys, operators

autograd.register()


def run(call: Call, inputs: Tensors, out: Tensors | None) -> tuple[Tensor, ...]:
    """Run a checked call through the operator. Dynamo traces this function."""
    name, tensors = call.reduction.name, [*inputs, *(out or ())]
    for tensor in tensors:
        # By its attributes, since importing the class takes a second.
        if hasattr(tensor, "device_mesh") and hasattr(tensor, "placements"):
            raise NotImplementedError(
                f"{name}(): a DTensor holds one shard of its values; pass its .to_local() to "
                "rr.distributed.reduce_shards, or reduce its .full_tensor()"
            )
    if out is not None and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise RuntimeError(
            f"{name}(): out= does not support automatic differentiation, but one of the "
            "arguments requires grad; call it without out=, or under torch.no_grad()"
        )
    values = list(inputs[:-1] if call.masked else inputs)
    results = operators.REDUCE(
        values,
        inputs[-1] if call.masked else None,
        keys.key_of(call.reduction, call.dtype, *[x.dtype for x in values]),
        list(call.dims),
        call.keepdim,
        call.dtype,
        list(call.params),
        call.backend,
    )
    if out is None:
        return tuple(results)
    if not torch.compiler.is_compiling():
        _out.check(name, out, [result.dtype for result in results], results[0].device)
    elif [(x.dtype, x.device) for x in out] != [(x.dtype, x.device) for x in results]:
        raise RuntimeError(f"{name}(): out must have the dtype and device of each result")
    return _out.fill(name, out, results)
