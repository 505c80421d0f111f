"""torch's optimizers and their helpers choose a formula by the device. Here each has one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from reduce_runtime import _private
from reduce_runtime._override.audit.watch import wrap


def begin(undo: contextlib.ExitStack) -> None:
    for module in [x for name, x in sys.modules.copy().items() if name.startswith("torch.optim.")]:
        for foreach, loop in _private.optimizer_forms(module):
            # This costs no speed, since each `_foreach_` operator is served as a loop too.
            wrap(undo, module, foreach, lambda _, *args, loop=loop, **kwargs: loop(*args, **kwargs))
        if hasattr(module, name := _private.place_of("capturable_devices")[1]):
            wrap(undo, module, name, lambda devices, **options: [*devices(**options), "cpu"])
    wrap(undo, *_private.place_of("swa_foreach_devices"), lambda _: [])
    wrap(undo, *_private.place_of("group_gradients"), _in_fixed_order)


def _in_fixed_order(group_tensors: Callable[..., Any], lists: list[list[torch.Tensor]]) -> Any:
    """Gradients' norms are added group by group, and torch orders those by a hash of the device.

    The group that appears last goes first, as in torch unless two hashes collide.
    """
    groups = group_tensors(lists)
    return {key: groups[key] for key in reversed({(x.device, x.dtype): 0 for x in lists[0]})}
