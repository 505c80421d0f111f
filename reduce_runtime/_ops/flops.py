"""What torch's `FlopCounterMode` counts for our operator: as much as for the ones it replaces."""

from __future__ import annotations

import math
import sys
from importlib.machinery import ModuleSpec
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.core.derivatives import Gradient, Tangent
from reduce_runtime._ops.nn.convolution import OUTPUT, WEIGHT
from reduce_runtime._ops.nn.matmul import broadcast
from reduce_runtime._torch.operators import parse

_COUNTER = "torch.utils.flop_counter"


def _products(operation: Any) -> list[tuple[int, int, int]]:
    """The matmuls in a formula. Each is the numbers of its result and of its two operands."""
    if not isinstance(operation, (Gradient, Tangent)):
        return [(0, 0, 1)] if operation.name in ("matmul", "linear", "addmm") else []
    primal, seeded, products = operation.primal, operation.seeded, []
    results = len(getattr(primal, "needed", ())) or 1
    for y, *operands in _products(primal):
        for x, other in (operands, operands[::-1]):
            if isinstance(operation, Tangent) and x in seeded:
                products.append((y, other, operation.inputs + seeded.index(x)))
            elif x in operation.needed and y in seeded:
                seed = operation.inputs + results + seeded.index(y)
                products.append((operation.needed.index(x), other, seed))
    return products


def _count(*arguments: Any, out_val: list[Tensor]) -> int:
    call, inputs = parse(*arguments)
    operation, y = call.operation, out_val[0]
    if products := _products(operation):
        size = math.prod(broadcast(operation.name, "operands of", *[x.shape for x in inputs]))
        return 2 * size * len(products) if inputs[1].ndim > 1 else 0  # torch counts no `mv`
    key = getattr(operation, "key", "")
    # Average pooling convolves with an expanded 1, and torch does not count that.
    if key.startswith("convolution") and any(inputs[WEIGHT].stride()[-operation.rank - 2 :]):
        first = -operation.rank - 2
        outputs = y if operation.wanted == OUTPUT else inputs[OUTPUT]
        # For the weight's gradient, torch counts the input channels of all groups.
        groups = int(call.params[-1]) if operation.wanted == WEIGHT else 1
        sizes = (*y.shape[:first], *outputs.shape[first:], *inputs[WEIGHT].shape[first + 1 :])
        return 2 * groups * math.prod(sizes)
    if key == "attention" or key.startswith("attention_gradient"):
        (keys, features), values = inputs[1].shape[-2:], inputs[2].shape[-1]
        pairs = math.prod(y.shape[:-1]) * keys
        if key == "attention":
            return 2 * pairs * (features + values)
        # torch's fused kernels for CUDA also count the scores, which they compute again.
        return 2 * pairs * ((3 if y.is_cuda else 2) * features + 2 * values)
    return 0


def _register(counter: Any) -> None:
    counter.register_flop_formula(torch.ops.reduce_runtime.reduce, get_raw=True)(_count)


class _OnImport:
    """Registers once the counter is imported. Importing it here would import Triton too."""

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name != _COUNTER:
            return None
        specs = (x.find_spec(name, *arguments) for x in sys.meta_path if x is not self)
        spec: Any = next(filter(None, specs))
        load = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            load(module)
            _register(module)

        spec.loader.exec_module = exec_module
        return spec


def register() -> None:
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _OnImport())
