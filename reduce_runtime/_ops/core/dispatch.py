"""The one way of a call: look it up, or else check and prepare it; or hand it to torch."""

from __future__ import annotations

from collections.abc import Sequence
from marshal import dumps
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from reduce_runtime import _private, _torch
from reduce_runtime._ops.core.arguments import check_tensors
from reduce_runtime._ops.core.arrays import NotATensor, call_on_arrays, has_arrays
from reduce_runtime._private import in_dual_level
from reduce_runtime._runtime import prepared as preparing
from reduce_runtime._runtime.call import Call, Operation
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.modes import dispatch_modes, is_plain, is_unwatched
from reduce_runtime._runtime.prepared import Prepared, cache
from reduce_runtime._runtime.registry import chosen
from reduce_runtime._torch.autograd import record

_chosen, _cached, _numel = chosen.get, cache.get, Tensor.numel


def apply(
    operation: Operation,
    inputs: tuple[Any, ...],
    dims: Any = (),
    keepdim: Any = True,
    dtype: Any = None,
    params: tuple[Any, ...] = (),
    out: Any = None,
    backend: str | None = None,
    where: Any = None,
) -> tuple[Tensor, ...]:
    """Check and run a call, as its user wrote it. One seen before skips to its kernel."""
    if where is not None:
        inputs = (*inputs, where)
    key: Any = None
    found: Sequence[Prepared] = ()
    try:
        # The guards cover torch's tracers and transforms, but not these. They are dynamo's, and so
        # overlook a dispatch mode that lets compiled code run, such as DebugMode.
        if not (
            is_dynamo_compiling()
            or has_torch_function_unary(inputs[0])
            or dispatch_modes()
            or in_dual_level()
        ):
            # As bytes, True and 1.0 cannot pass for 1, nor -0.0 for 0.0. The commonest call
            # skips that, since it takes a tenth of the time.
            common = keepdim is False and type(dims) is int and not params and where is None
            numbers = dims if common else dumps((dims, keepdim, params, where is None), 2)
            sizes = _numel(inputs[0]) if len(inputs) == 1 else tuple(map(_numel, inputs))
            key = (operation, numbers, dtype, _chosen() if backend is None else backend, sizes)
            if out is not None:
                key += (out.dtype if isinstance(out, Tensor) else out[0].dtype,)
            found = _cached(key, ())
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        key = None  # the checks will tell what is wrong, if anything is
    # `Prepared.accepts` and `run` are spelled out, since a frame costs 3% of a small sum.
    for prepared in found:
        for k, is_like, width, reach in prepared.guards:
            if not (is_like(inputs[k]) and prepared.stores(inputs[k], width, reach)):
                break
        else:
            if out is not None or prepared.requires_grad or not (allocate := prepared.allocate):
                return _run(prepared, inputs, None if out is None else _listed(out))
            results = (allocate(),)
            prepared.kernel(inputs, results)
            return results
    return _first(
        Call(operation, dims, keepdim, dtype, params, backend, where is not None), inputs, out, key
    )


def _first(given: Call, inputs: tuple[Any, ...], out: Any, key: Any) -> tuple[Tensor, ...]:
    """A call that the cache lacks. If it can skip torch's dispatcher, it is kept under `key`."""
    operation = given.operation
    outs = None if out is None else _listed(out)
    try:
        check_tensors(operation.name, inputs, outs, given.masked)
    except NotATensor:
        if not has_arrays(inputs, out):
            raise
        return call_on_arrays(lambda *tensors, out: _again(given, tensors, out), *inputs, out=out)
    # A compiled graph asks for the chosen backend each time it runs.
    if given.backend is None and not is_compiling() and (backend := _chosen()):
        given = given.but(backend=backend)
    call = operation.check(given, inputs, outs)
    if not all(map(is_unwatched, inputs)):
        return _torch.run(call, inputs, outs, given)
    # A conversion from complex warns, and must go on doing so.
    if call.dtype is not None and any(x.is_complex() for x in inputs):
        return run(call, inputs, outs)
    return _run(*preparing.prepare(call, inputs, key), outs)


def _again(given: Call, tensors: tuple[Tensor, ...], out: Any) -> tuple[Tensor, ...]:
    inputs, where = (tensors[:-1], tensors[-1]) if given.masked else (tensors, None)
    options = (given.dims, given.keepdim, given.dtype, given.params)
    return apply(given.operation, inputs, *options, out, given.backend, where)


def run(call: Call, inputs: Tensors, out: Tensors | None = None) -> tuple[Tensor, ...]:
    """Run a call that is checked already, as a derivative's is."""
    if not all(map(is_unwatched, inputs)):
        return _torch.run(call, inputs, out)
    if call.backend is None and (backend := _chosen()):
        call = call.but(backend=backend)
    return _run(*preparing.find(call, inputs), out)


def reshaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    """`result.view(shape)` that is no view to autograd, which limits in-place edits of views.

    Autograd also misses that such an edit changes `result`, so no derivative may read that.
    """
    if torch.jit.is_tracing():
        return result.view(shape).clone()  # the operator below would record the sizes as constants
    return _private.unsafe_view(result, shape)


def ending_in(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """`x`, whose shape ends in these sizes. `torch.jit.trace` records a check that it still does.

    For the checks that a function makes before `apply`. A trace repeats only the operation's own.
    """
    for dim, size in enumerate(sizes if torch.jit.is_tracing() else (), -len(sizes)):
        x = x.unflatten(dim, (size,))
    return x


def _listed(out: Any) -> tuple[Any, ...]:
    return tuple(out) if isinstance(out, (tuple, list)) else (out,)


def _run(prepared: Prepared, inputs: Tensors, out: Tensors | None) -> tuple[Tensor, ...]:
    records = prepared.requires_grad and is_grad_enabled()
    if out is None:
        return record(prepared, *inputs) if records else prepared.run(inputs)
    if records or not all(
        is_plain(x) and x.layout is torch.strided and not x.is_nested for x in out
    ):
        check_tensors(prepared.call.operation.name, inputs, out, prepared.call.masked)
        return _torch.run(prepared.call, inputs, out)
    return prepared.write(inputs, out)
