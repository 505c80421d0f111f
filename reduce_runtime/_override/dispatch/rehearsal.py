"""Asking torch's kernel about a call without giving it the call: is it wrong, and what strides?"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._compiler.specialize import as_list
from reduce_runtime._out_of_memory import suppress_unless_out_of_memory
from reduce_runtime._override.dispatch.miniature import Miniature
from reduce_runtime._override.operators import Operator, device_of
from reduce_runtime._override.routes.route import Fit
from reduce_runtime._runtime.capture import is_capturing

#: What torch and the routes raise for a call that they do not take.
ERRORS = (RuntimeError, TypeError, ValueError, IndexError)
#: For each result, its dims from the innermost in memory to the outermost.
Orders = list[list[int]]


def shrink(operator: Operator, args: Any, kwargs: Any, fit: Fit | None = None) -> Miniature | None:
    """None if the call cannot be rehearsed. Only aten's operators are known to have no effects."""
    try:
        return Miniature(operator, args, kwargs, fit) if operator.namespace == "aten" else None
    except NotImplementedError:
        return None


def is_watched(device: torch.device) -> bool:
    """Whether a mode or a transform would see a rehearsal, or a device's graph would capture it."""
    return _private.dispatch_modes() or _private.transforms_active() or is_capturing(device)


def rehearse(miniature: Miniature) -> tuple[Orders, bool]:
    """The results' orders, and whether they hold for the whole kind. A wrong call raises."""
    with suppress_unless_out_of_memory(*ERRORS):
        return _orders(miniature.run(miniature.operator.call)), True
    # The message must name the real sizes. torch raises it in its checks, before any work.
    return _orders(miniature.run(miniature.operator.call, full_size=True)), False


def fails(miniature: Miniature, function: Callable[..., Any]) -> bool:
    with suppress_unless_out_of_memory(*ERRORS):
        miniature.run(function)
        return False
    return True


def check_unserved(operator: Operator, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise torch's error for a wrong call of an operator that has no route.

    Nothing fits its miniature, which could then crash a kernel. So meta tensors find the fault.
    """
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    miniature = shrink(operator, args, kwargs)
    if (
        miniature
        and needs_values.isdisjoint(operator.tags)
        and not is_watched(device_of(args, kwargs))
    ):
        try:
            miniature.run(operator.call, full_size=True, device="meta")
            return
        except NotImplementedError:  # it has no meta kernel
            return
        except ERRORS:
            pass
        miniature.run(operator.call, full_size=True)


def _orders(results: Any) -> Orders:
    strides = [x.stride() if isinstance(x, Tensor) else () for x in as_list(results)]
    return [
        [] if 0 in steps else sorted(range(len(steps)), key=lambda dim: (steps[dim], -dim))
        for steps in strides
    ]


def other_strides(results: Any, orders: Orders) -> list[list[int] | None]:
    """For each result, the strides that torch would give it, if they are not its own."""
    wanted: list[list[int] | None] = []
    for x, order in zip(as_list(results), orders, strict=True):
        strides, step, differs = [0] * len(order), 1, False
        if order and x is not None and x.ndim == len(order):
            shape, ours = x.shape, x.stride()
            for dim in order:
                differs = differs or (ours[dim] != step and shape[dim] > 1)
                strides[dim], step = step, step * shape[dim]
        wanted.append(strides if differs and step else None)
    return wanted


def restride(results: Any, strides: list[list[int] | None]) -> Any:
    copies = [
        x if wanted is None else x.new_empty_strided(x.shape, wanted).copy_(x)
        for x, wanted in zip(as_list(results), strides, strict=True)
    ]
    return copies[0] if isinstance(results, Tensor) else tuple(copies)
