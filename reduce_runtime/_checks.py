"""From a public function's arguments to a checked call and its tensors."""

from __future__ import annotations

from typing import Any

from reduce_runtime._arguments import Signature, check_tensor
from reduce_runtime._backend import Tensors
from reduce_runtime._call import Call


def check_call(
    signature: Signature,
    input: Any,
    dims: Any,
    keepdim: Any,
    dtype: Any,
    params: tuple[Any, ...],
    out: Any,
    backend: str | None,
) -> tuple[Call, Tensors, Tensors | None]:
    """The arguments of `_gate.run`."""
    name = signature.reduction.name
    check_tensor(name, "input", input)
    outs = None if out is None else tuple(out) if isinstance(out, (tuple, list)) else (out,)
    for tensor in outs or ():
        check_tensor(name, "out", tensor)
    if outs and dtype is None and signature.out_sets_dtype:
        dtype = outs[0].dtype
    call = signature.check(input.shape, input.dtype, dims, keepdim, dtype, params, backend)
    return call, (input,), outs
