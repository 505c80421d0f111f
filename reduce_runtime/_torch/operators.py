"""The operator behind every public function, with its real, fake and batched kernels."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._runtime import prepared
from reduce_runtime._runtime.call import Call, operation_of
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.memory import runs_own_operators
from reduce_runtime._runtime.registry import chosen

#: A `Call` in a schema. Exported programs store it, so it may only gain defaulted arguments. A
#: backend of None leaves the choice to whatever `use_backend` is in force when the kernel runs.
OPTIONS = "str key, int[] dims, bool keepdim, ScalarType? dtype, float[] params, str? backend"

# `integers` has pairs of a place in `params` and its value, for those that a float would round.
LIBRARY = torch.library.Library("reduce_runtime", "DEF")
LIBRARY.define(
    f"reduce(Tensor[] inputs, Tensor? mask, {OPTIONS}, int[] integers=[]) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
REDUCE = torch.ops.reduce_runtime.reduce.default

#: torch.jit.trace runs a graph on any tensors. So its keys start with the traced ranks, and then
#: with the dims and parameters as the user gave them, which each run checks again.
_RANK, _GIVEN = "@rank ", "@given "


def untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, dynamo would otherwise try to compile the kernel's own frames."""
    if _private.has("set_frame_strategy", "FrameStrategy", "FrameAction"):
        skip = _private.FrameAction.SKIP
        _private.set_frame_strategy(kernel.__code__, _private.FrameStrategy(skip, skip))
        return kernel
    # Older torch. This imports dynamo at the first call.
    return _private.disable_dynamo(kernel) if _private.has("disable_dynamo") else kernel


def dispatch(call: Call, inputs: Tensors, given: Call | None = None) -> list[Tensor]:
    """Call the operator. `given` is the call before its check."""
    values = list(inputs[:-1] if call.masked else inputs)
    dtypes = [x.dtype for x in values]
    key = call.operation.key_for(call.dtype, *dtypes)
    if not torch.compiler.is_compiling() and torch.jit.is_tracing():
        if given is not None:
            fields = (given.dims, given.params, given.dtype is not None)
            text = json.dumps(fields, separators=(",", ":"), default=_as_number)
            key = f"{_GIVEN}{text} {given.operation.key_for(call.dtype, *dtypes)}"
        key = f"{_RANK}{','.join([str(x.ndim) for x in values])} {key}"
    mask = inputs[-1] if call.masked else None
    params, integers = list(call.params), []
    for place, value in enumerate(call.params):
        if isinstance(value, int) and not -(2**53) < value < 2**53:
            params[place] = 0.0
            integers += [place, value]
        else:
            params[place] = float(value)
    options = (list(call.dims), call.keepdim, call.dtype, params, call.backend)
    return REDUCE(values, mask, key, *options, *([integers] if integers else []))


def _as_number(value: Any) -> float:
    return value.item() if hasattr(value, "item") else float(value)


def parse(inputs: Tensors, mask: Tensor | None, key: str, *options: Any) -> tuple[Call, Tensors]:
    """The inverse of `dispatch`. A graph may meet other tensors than it was traced with."""
    dims, keepdim, dtype, floats, backend, *optional = options
    integers = dict(zip(optional[0][::2], optional[0][1::2], strict=True)) if optional else {}
    params = [integers.get(place, value) for place, value in enumerate(floats)]
    ranks = traced = [x.ndim for x in inputs]
    if key.startswith(_RANK):
        _, numbers, key = key.split(" ", 2)
        traced = [int(number) for number in numbers.split(",")]
    given = None
    if key.startswith(_GIVEN):
        _, given, key = key.split(" ", 2)
    operation, rank = operation_of(key, dtype, [x.dtype for x in inputs]), max(ranks)
    name, tensors = operation.name, [*inputs, *([] if mask is None else [mask])]
    # A stored trace may hold only the highest rank.
    for before, now in zip(traced, ranks if traced[1:] else [rank], strict=False):
        if before != now:
            raise RuntimeError(
                f"{name}(): its dims were fixed when it was traced with a {before}-d input, but "
                f"this one is {now}-d; trace it again"
            )
    for tensor in tensors:
        if tensor.device != inputs[0].device:
            raise RuntimeError(f"{name}(): inputs are on {inputs[0].device} and {tensor.device}")
    call = Call(operation, tuple(dims), keepdim, dtype, tuple(params), backend, mask is not None)
    if given is not None:
        return _checked_again(call, given, tensors), tensors
    if list(dims) != [dim for dim in range(rank) if dim in dims]:
        raise IndexError(f"{name}(): dims {dims} are not ascending dims of a {rank}-d tensor")
    if len(params) != len(operation.params):
        raise TypeError(f"{name}(): takes parameters {operation.params}, got {params}")
    return call, tensors


def _checked_again(call: Call, given: str, tensors: Tensors) -> Call:
    dims, params, has_dtype = json.loads(given)
    if call.masked:
        shape, mask = torch.broadcast_tensors(*tensors[:-1])[0].shape, tensors[-1]
        if mask.dtype != torch.bool or torch.broadcast_tensors(*tensors)[0].shape != shape:
            raise RuntimeError(
                f"{call.operation.name}(): where must be bool and broadcast to the input's "
                f"{tuple(shape)}, got {mask.dtype} of {tuple(mask.shape)}"
            )
    dims, dtype = tuple(dims) if isinstance(dims, list) else dims, call.dtype if has_dtype else None
    return call.operation.check(
        call.but(dims=dims, dtype=dtype, params=tuple(params)), tensors, None
    )


@untraced
def _real(*arguments: Any) -> list[Tensor]:
    with _private.DisableTorchFunction():
        call, tensors = parse(*arguments)
        for tensor in tensors:
            if runs_own_operators(tensor):
                raise NotImplementedError(
                    f"{call.operation.name}(): a {type(tensor).__name__} did not unwrap itself "
                    "for the operator reduce_runtime::reduce; pass the plain tensor that it "
                    "stands for"
                )
        if call.backend is None:
            call = call.but(backend=chosen.get())
        return list(prepared.execute(call, tensors))


def _fake(*arguments: Any) -> list[Tensor]:
    call, tensors = parse(*arguments)
    return list(call.operation.allocate(call, tensors))


def _over_batch(call: Call, pairs: Sequence[tuple[Tensor, int | None]]) -> list[Tensor]:
    """The batch is one more kept dim, which no result's bits depend on."""
    size = next(x.shape[dim] for x, dim in pairs if dim is not None)
    tensors = [x.unsqueeze(0) if dim is None else x.movedim(dim, 0) for x, dim in pairs]
    results = dispatch(*call.operation.batched(call, tensors))
    return [y if y.shape[0] == size else y.expand(size, *y.shape[1:]) for y in results]


@untraced
def _batched(*arguments: Any) -> list[Tensor]:
    """With torch.library.register_vmap, a Hessian would trip an assertion in torch 2.5."""
    level, (call, tensors) = _private.functorch_level(), parse(*arguments)
    pairs = [_private.unwrap_batched(x, level) for x in tensors]
    keys = _private.DispatchKeySet(torch.DispatchKey.FuncTorchBatched)
    with _private.ExcludeDispatchKeyGuard(keys):
        if all(dim is None for _, dim in pairs):
            return REDUCE(*arguments)
        results = _over_batch(call, pairs)
    return [_private.add_batch_dim(result, 0, level) for result in results]


@untraced
def _legacy_batched(*arguments: Any) -> list[Tensor]:
    """For the older vmap, which `autograd.grad(is_grads_batched=True)` uses."""
    call, tensors = parse(*arguments)
    for level in range(1, 64):
        # A tensor that is not batched at this level comes back as a batch of the given size, 0.
        unwrapped = [_private.legacy_unwrap_batched(x, level, 0, 0) for x in tensors]
        if any(y.shape[0] for y in unwrapped):
            pairs = [
                (y, 0) if y.shape[0] else (x, None) for x, y in zip(tensors, unwrapped, strict=True)
            ]
            return [_private.legacy_add_batch_dim(y, 0, level) for y in _over_batch(call, pairs)]
    raise RuntimeError(f"{call.operation.name}(): a batch of gradients must not be empty")


LIBRARY.impl("reduce", _real, "CompositeExplicitAutograd")
torch.library.register_fake(REDUCE, _fake, lib=LIBRARY)
LIBRARY.impl("reduce", _batched, "FuncTorchBatched")
LIBRARY.impl("reduce", _legacy_batched, "Batched")
