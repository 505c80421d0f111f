"""Running a call's plain form first, on a backend that can tell when that left the range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from reduce_runtime._runtime import registry
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Kernel, Tensors


def in_range(call: Call, inputs: Tensors) -> tuple[Callable[..., Any], Callable[..., Kernel]]:
    """The operation's `allocate` and `prepare`. All of it is compiled only once that is needed."""
    operation = call.operation
    errors = range_errors(call.backend, inputs[0].device)
    plain = None if errors is None else operation.plain(call, inputs)
    first = (plain.operation if plain else operation).for_any_size(call, inputs)
    if errors is None or plain is None:
        return first.allocate, first.prepare
    in_place = operation.in_place(call, inputs)  # then an attempt could destroy its own input

    def prepare(call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        attempt = first.prepare(call.but(operation=plain.operation), inputs, results)
        least, whole = plain.least_trusted, None

        def kernel(inputs: Tensors, results: Tensors, *params: float) -> None:
            nonlocal whole
            before = errors[0]
            if not (in_place and inputs[0].data_ptr() == results[0].data_ptr()):
                if params:
                    attempt(inputs, results, *params)
                else:  # spelled out, since unpacking adds a twentieth to a small call
                    attempt(inputs, results)
                if errors[0] == before:
                    return
                if least is not None and _trusted(results, least(*params or call.params)):
                    return
            whole = whole or operation.prepare(call, inputs, results)
            whole(inputs, results, *params)

        return kernel

    return first.allocate, prepare


def range_errors(name: str | None, device: torch.device) -> memoryview | None:
    """`Backend.range_errors`, if one backend is sure to run all of a call."""
    if device.type != "cpu":
        return None
    if name is None:
        own = [b for b in registry.backends() if b.device_type == "cpu" and b.kind == "hardware"]
        name = max(own, key=lambda backend: (backend.available, backend.priority)).name
        if name != "cpu":  # it may decline some programs
            return None
    return registry.find(name).range_errors


def _trusted(results: Tensors, least: float) -> bool:
    """Most underflows are of terms that vanish beside the others anyway."""
    finite = all(y.isfinite().all() for y in results)
    return finite and not (least and (results[0] < least).any())
