"""Calls that torch must see: gradients, tracing, transforms and subclasses."""

from __future__ import annotations

import pkgutil

import torch
from torch import Tensor

from reduce_runtime._runtime import out as rules_of_out
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._torch import autograd, operators

autograd.register()


def run(
    call: Call, inputs: Tensors, out: Tensors | None, given: Call | None = None
) -> tuple[Tensor, ...]:
    """Run a checked call through the operator. Dynamo traces this function."""
    name, tensors = call.operation.name, [*inputs, *(out or ())]
    for tensor in tensors:
        # By its attributes, since importing the class takes a second.
        if hasattr(tensor, "device_mesh") and hasattr(tensor, "placements"):
            return pkgutil.resolve_name("reduce_runtime.distributed._dtensor:run")(
                call, inputs, out
            )
    if out is not None and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise RuntimeError(
            f"{name}(): out= does not support automatic differentiation, but one of the "
            "arguments requires grad; call it without out=, or under torch.no_grad()"
        )
    results = operators.dispatch(call, inputs, given if out is None else None)
    if out is None:
        return tuple(results)
    if not torch.compiler.is_compiling():
        rules_of_out.check(name, out, [result.dtype for result in results], results[0].device)
    elif [(x.dtype, x.device) for x in out] != [(x.dtype, x.device) for x in results]:
        raise RuntimeError(f"{name}(): out must have the dtype and device of each result")
    elif len({id(x) for x in out}) < len(out):
        raise RuntimeError(f"{name}(): two tensors of out share memory; pass separate ones")
    return rules_of_out.fill(name, out, results)
