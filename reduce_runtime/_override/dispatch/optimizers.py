"""torch's optimizers and their helpers choose a formula by the device. Here each has one."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from reduce_runtime import _private
from reduce_runtime._ops.core import dispatch
from reduce_runtime._override.audit.ledger import count_served
from reduce_runtime._override.audit.watch import wrap
from reduce_runtime._override.operators import names
from reduce_runtime._override.routes import training
from reduce_runtime._override.routes.route import Serve
from reduce_runtime._runtime.modes import is_unwatched

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
#: Those that the fused step knows. Any other, such as one that a later torch adds, must be off.
_ADAM_OPTIONS = names("lr beta1 beta2 eps weight_decay decoupled_weight_decay amsgrad maximize")
_outline = attrgetter("dtype", "shape", "device", "layout")


def begin(undo: contextlib.ExitStack) -> None:
    adam, _, loop = _private.fused_optimizer("adam")
    wrap(undo, adam, loop.__name__, _adam_loop)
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
    return count_served(fused.__name__)


def _adam_loop(loop: Serve, *lists: Any, **options: Any) -> None:
    """On the CPU the fused step stands in for it, unless something watches its operators."""
    weights, written = lists[0], [x for xs in (lists[0], *lists[2:]) for x in xs]
    if not (
        weights
        and dispatch.watcher is None
        and all(
            _is_usual(x) if name in _ADAM_OPTIONS else x is None or x is False
            for name, x in options.items()
        )
        and not torch.is_grad_enabled()
        and all(is_unwatched(w) and w.is_cpu and w.dtype in _DTYPES for w in weights)
        and all(type(n) is torch.Tensor and n.is_cpu and not n.ndim for n in lists[5])
        and all(_is_plain(x, w) for xs in lists[1:5] for x, w in zip(xs, weights, strict=False))
        # The fused step takes them in another order, so what it writes must share no memory.
        and len(set(map(_storage, written)) - set(map(_storage, lists[1]))) == len(written)
    ):
        return loop(*lists, **options)
    training.adam(*lists, **options)
    # Count what the loop would. Its plain `mul_` and `add_` are served only in 16 bits.
    decay, decoupled = options["weight_decay"], options["decoupled_weight_decay"]
    served = ["lerp_", "addcmul_", "sqrt", "div", "addcdiv_", *["maximum"] * bool(lists[4])]
    served += ["add"] * (decay not in (0, 1) and not decoupled)
    narrow = ["mul_", "add_", *["mul_"] * bool(decay and decoupled)]
    return count_served(*served * len(weights), *narrow * sum(w.itemsize == 2 for w in weights))


def _is_usual(x: Any) -> bool:
    """The loop refuses a step size that overflows float32. That can be 2^53 times `lr`."""
    return type(x) in (float, int, bool) and abs(x) < 2**64


def _storage(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _is_plain(x: torch.Tensor | None, weight: torch.Tensor) -> bool:
    x = weight if x is None else x
    like = _outline(x) == _outline(weight)
    return like and x.is_floating_point() and type(x) in (torch.Tensor, torch.nn.Parameter)


def _in_fixed_order(group_tensors: Callable[..., Any], lists: list[list[torch.Tensor]]) -> Any:
    """Gradients' norms are added group by group, and torch orders those by a hash of the device.

    The group that appears last goes first, as in torch unless two hashes collide.
    """
    groups = group_tensors(lists)
    return {key: groups[key] for key in reversed({(x.device, x.dtype): 0 for x in lists[0]})}
