"""Opening files that releases 0.1 and 0.2 wrote. Nothing that is written now needs this module.

A checkpoint states its version, so `_accumulator/checkpoint.py` reads every version itself.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._compiler.specialize import Source, specialize
from reduce_runtime._ops.reductions.custom import custom_key, namesakes, record_of
from reduce_runtime._runtime.call import OPERATIONS, READERS, Outline, Saved
from reduce_runtime._torch.operators import LIBRARY, OPTIONS, parse, untraced
from reduce_runtime.scalar._derivative import FUNCTIONS
from reduce_runtime.scalar._math import FORMATS, exp_parts, times_power_of_two
from reduce_runtime.scalar._value import Scalar, floating, where

#: A pickle of a model that holds `rr.softmax`, say, names the module that defined it then.
_FORMER_MODULES = """
    _explain _registry _runtime.groups distributed._all_reduce distributed._wrappers
    _functions _functions.custom _functions.extremes _functions.linalg _functions.moments
    _functions.totals _functions.truth
    _ops.attention _ops.convolution _ops.custom _ops.extremes _ops.groups _ops.linalg _ops.losses
    _ops.matmul _ops.moments _ops.norms _ops.scans _ops.softmax
"""


class _FormerModule(ModuleType):
    """Has the public names, wherever they are defined now."""

    def __getattr__(self, name: str) -> Any:
        if name in ("all_reduce", "ddp_hook", "use_in_fsdp"):
            return getattr(importlib.import_module("reduce_runtime.distributed"), name)
        for public in ("", ".functional", ".plugin"):
            if name in (package := importlib.import_module(f"reduce_runtime{public}")).__all__:
                return getattr(package, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def trace_as_released(name: str, *arguments: Any) -> Scalar:
    """An elementary function's code in those releases. Only `exp` differs, and not in its bits."""
    if name != "exp":
        function: Any = FUNCTIONS[name]
        return function.__wrapped__(*arguments)
    x = floating("exp", *arguments)
    low, high = FORMATS[x.type].exp_range
    clamped = where(x > low, where(x < high, x, high), low)
    return where(x == x, times_power_of_two(*exp_parts(clamped)), x)


_read_current_key = READERS[""]


def _read_key(key: str, taken_as: torch.dtype | None, dtypes: Sequence[torch.dtype]) -> Any:
    """An exported program names a custom reduction by a digest of the code that it traced to."""
    sources = tuple(Source(dtype, taken_as=taken_as) for dtype in dtypes)
    for reduction in namesakes(key):
        # A namesake may not trace with these inputs.
        with contextlib.suppress(TypeError, RuntimeError, KeyError):
            traced = specialize(reduction, sources, trace_as_released)
            if custom_key(reduction.name, traced) == key:
                return OPERATIONS.setdefault(key, record_of(reduction))
    return _read_current_key(key, taken_as, dtypes)


@untraced
def _reduce_backward(
    grads: list[Tensor | None],
    number: int,
    inputs: list[Tensor],
    mask: Tensor | None,
    results: list[Tensor],
    *options: Any,
) -> Tensor:
    """The gradient of input `number`, as a backward graph that 0.1 exported or cached calls it."""
    call, operands = parse(inputs, mask, *options)
    tensors = [*operands, *results]
    outlines = [Outline(x.shape, x.dtype, x.device) for x in tensors]
    saved = Saved(call, len(operands), outlines, dict(enumerate(tensors)))
    with torch.no_grad():
        needed = [k == number for k in range(len(operands))]
        return call.operation.gradients(saved, grads, needed)[number].contiguous()


def _fake_backward(grads: Any, number: int, inputs: list[Tensor], *rest: Any) -> Tensor:
    return inputs[number].new_empty(inputs[number].shape)


def register() -> None:
    for module in _FORMER_MODULES.split():
        name = f"reduce_runtime.{module}"
        sys.modules[name] = _FormerModule(name)
    READERS[""] = _read_key
    LIBRARY.define(
        "reduce_backward(Tensor?[] grads, int number, Tensor[] inputs, Tensor? mask, "
        f"Tensor[] results, {OPTIONS}) -> Tensor"
    )
    LIBRARY.impl("reduce_backward", _reduce_backward, "CompositeExplicitAutograd")
    torch.library.register_fake("reduce_runtime::reduce_backward", _fake_backward, lib=LIBRARY)
