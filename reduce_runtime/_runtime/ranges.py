"""Running a call's plain form first, on a backend that can tell when that left the range."""

from __future__ import annotations

from collections.abc import Callable

import torch

from reduce_runtime._runtime import registry
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Kernel, Tensors


def in_range(call: Call, inputs: Tensors) -> Callable[[Call, Tensors, Tensors], Kernel]:
    """The operation's `prepare`. The whole definition is compiled only once some input needs it."""
    operation = call.operation
    errors = range_errors(call.backend, inputs[0].device)
    if errors is None or (plain := operation.plain(call, inputs)) is None:
        return operation.prepare
    in_place = operation.in_place(call, inputs)  # then an attempt could destroy its own input

    def prepare(call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        attempt = plain.operation.prepare(call.but(operation=plain.operation), inputs, results)
        least, whole = plain.least_trusted, None

        def kernel(inputs: Tensors, results: Tensors, *params: float) -> None:
            nonlocal whole
            before = errors[0]
            if not (in_place and inputs[0].data_ptr() == results[0].data_ptr()):
                attempt(inputs, results, *params)
                if errors[0] == before:
                    return
                if least is not None and _trusted(results, least(*params or call.params)):
                    return
            whole = whole or operation.prepare(call, inputs, results)
            whole(inputs, results, *params)

        return kernel

    return prepare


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
