"""torch's optimizers and their helpers choose a formula by the device. Here each has one."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from reduce_runtime import _private
from reduce_runtime._override.audit.ledger import active
from reduce_runtime._override.audit.watch import wrap
from reduce_runtime._override.routes import training
from reduce_runtime._override.routes.route import Serve


def begin(undo: contextlib.ExitStack) -> None:
    for module in [x for name, x in sys.modules.copy().items() if name.startswith("torch.optim.")]:
        for foreach, loop in _private.optimizer_forms(module):
            # This costs no speed, since each `_foreach_` operator is served as a loop too.
            wrap(undo, module, foreach, lambda _, *args, loop=loop, **kwargs: loop(*args, **kwargs))
        if hasattr(module, name := _private.place_of("capturable_devices")[1]):
            wrap(undo, module, name, lambda devices, **options: [*devices(**options), "cpu"])
    for step in (training.adam, training.sgd, training.adagrad):
        module, name, loop = _private.fused_optimizer(step.__name__)
        wrap(undo, module, name, functools.partial(_fused, step, loop))
    wrap(undo, *_private.place_of("swa_foreach_devices"), lambda _: [])
    wrap(undo, *_private.place_of("group_gradients"), _in_fixed_order)


def _fused(step: Serve, loop: Serve, fused: Serve, *lists: Any, **options: Any) -> None:
    """It unscales and skips as `GradScaler` does for the loop, and then has the loop's bits."""
    scale, found = options.pop("grad_scale"), options.pop("found_inf")
    weights, grads = lists[:2]
    if not weights or options.get("has_sparse_grad"):
        return fused(*lists, grad_scale=scale, found_inf=found, **options)  # nothing, or its error
    for grad in grads if scale is not None else ():
        grad.mul_(scale.reciprocal().to(grad.device))
    if found is not None and found.item():
        return None
    if (
        options.get("capturable")
        or len(set(weights)) < len(weights)
        or any(isinstance(x, torch.Tensor) for x in options.values())
        or not all(_is_plain(x, w) for xs in lists[:3] for x, w in zip(xs, weights, strict=False))
    ):
        return loop(*lists, grad_scale=None, found_inf=None, **options)
    step(*lists, **options)
    for counts in active:
        counts.served[fused.__name__] += 1
    return None


def _is_plain(x: torch.Tensor | None, weight: torch.Tensor) -> bool:
    x = weight if x is None else x
    like = (x.dtype, x.shape, x.device) == (weight.dtype, weight.shape, weight.device)
    return like and x.is_floating_point() and type(x) in (torch.Tensor, torch.nn.Parameter)


def _in_fixed_order(group_tensors: Callable[..., Any], lists: list[list[torch.Tensor]]) -> Any:
    """Gradients' norms are added group by group, and torch orders those by a hash of the device.

    The group that appears last goes first, as in torch unless two hashes collide.
    """
    groups = group_tensors(lists)
    return {key: groups[key] for key in reversed({(x.device, x.dtype): 0 for x in lists[0]})}
