"""The `norms` group."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private, functional
from reduce_runtime._ops.core.dispatch import reshaped
from reduce_runtime._ops.nn import norms
from reduce_runtime._override.routes.route import from_parts, on_top
from reduce_runtime._runtime.launch import Tensors


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Tensor:
    if x.numel() == 0:  # torch then computes nothing, and checks no shapes
        return NotImplemented
    return functional.batch_norm(x, mean, variance, weight, bias, *rest[:3])


def _native(results: Tensors, shape: Sequence[int], weight: Any, bias: Any) -> tuple[Tensor, ...]:
    """The result, the mean and the scale. As on torch's CPU, these have the parameters' dtype."""
    y, *statistics = results
    dtype = next(x.dtype for x in (weight, bias, y) if x is not None)
    if not statistics:
        return y, y.new_empty(0, dtype=dtype), y.new_empty(0, dtype=dtype)
    mean, rest, scale = (x.view(shape) for x in statistics)
    return y, (mean + rest).to(dtype), scale.to(dtype, copy=True)


def _detached(results: Tensors) -> Tensors:
    """In torch, only group norm's statistics have a derivative."""
    return results[0], *(x.detach() for x in results[1:])


def _native_layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    results = norms.layer_norm_and_statistics(x, shape, weight, bias, eps, None)
    return _native(_detached(results), results[1].shape, weight, bias)


def _native_group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    batch, channels, area, groups, eps = sizes
    rows = x.reshape(batch, channels, area)
    y, *statistics = norms.group_norm_and_statistics(rows, groups, weight, bias, eps, None)
    return _native((reshaped(y, x.shape), *statistics), (batch, groups), weight, bias)


def _native_batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    running = rest[:-3] or (None, None)
    results = norms.batch_norm_and_statistics(x, *running, weight, bias, *rest[-3:], None)  # type: ignore[call-arg]
    return _native(_detached(results), x.shape[1:2], weight, running[0] if bias is None else bias)


def _with_reserve(training: bool, x: Tensor, *rest: Any) -> Any:
    """The last result is cuDNN's workspace."""
    return *_native_batch_norm(x, *rest[:4], training, *rest[4:]), x.new_empty(0, dtype=torch.uint8)


ROUTES = {
    # The last argument of torch's operators chooses cuDNN.
    "layer_norm": on_top(lambda *args: functional.layer_norm(*args[:5])),
    "group_norm": on_top(lambda *args: functional.group_norm(*args[:5])),
    "batch_norm": on_top(_batch_norm),
    "rms_norm": on_top(functional.rms_norm),
    "native_layer_norm": on_top(_native_layer_norm),
    "native_group_norm": on_top(_native_group_norm),
    **dict.fromkeys(["native_batch_norm", "_native_batch_norm_legit"], on_top(_native_batch_norm)),
    "_batch_norm_with_update.default": on_top(partial(_with_reserve, True)),
    "_batch_norm_no_update.default": on_top(partial(_with_reserve, False)),
    "batch_norm_backward": from_parts(
        lambda *args: torch.ops.aten.native_batch_norm_backward(*args[:-1])
    ),
    **{
        name: from_parts(_private.decompositions[getattr(torch.ops.aten, name).default])
        for name in (f"native_{kind}_norm_backward" for kind in ("layer", "group", "batch"))
    },
    "_weight_norm": from_parts(
        lambda v, g, dim=0: v * (g / torch.norm_except_dim(v, 2, dim)), above_autograd=True
    ),
}
