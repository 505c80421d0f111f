"""The tensors that a step's digests cover."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._override.audit.moves import nodes_behind
from reduce_runtime._record.places import Places
from reduce_runtime._record.values import Taken, named


def results(result: Any, name: str = "result", depth: int = 3) -> list[tuple[str, Tensor]]:
    """What a module returned. Beside a tensor, other objects are caches and timings as a rule."""
    found, others = [], []
    for path, x in named(name, result):
        if isinstance(x, Tensor):
            found.append((path, x))
        elif isinstance(x, np.ndarray) and x.dtype.kind in "biufc" and x.dtype.char not in "gG":
            found.append(
                (path, torch.from_numpy(np.array(x, x.dtype.newbyteorder("="), order="C")))
            )
        elif depth and dataclasses.is_dataclass(x) and not isinstance(x, type):
            fields = {field.name: getattr(x, field.name, None) for field in dataclasses.fields(x)}
            found += results(fields, path, depth - 1)
        elif depth and isinstance(x, torch.distributions.Distribution):
            found += results(vars(x), path, depth - 1)
        else:
            others.append((path, x))
    for path, x in () if found else others:
        if isinstance(x, (int, float, str, list, tuple, np.generic)):
            found.append((path, torch.tensor(list(str(x).encode(errors="replace")), device="cpu")))
        elif depth and hasattr(x, "__dict__"):
            found += results(vars(x), path, depth - 1)
    return found


def leaves(roots: Any) -> list[Tensor]:
    """Those that a backward pass from these tensors reaches."""
    return [node.variable for node in nodes_behind(roots) if hasattr(node, "variable")]


def weights(optimizer: torch.optim.Optimizer, places: Places, detailed: bool) -> Iterator[Taken]:
    """Its gradients and weights. An optimizer that uses no gradients may update any."""
    every = [x for group in optimizer.param_groups for x in group["params"]]
    for k, x in enumerate([x for x in every if x.requires_grad or x.grad is not None] or every):
        name = places.label_of(x) or f"weight {k}"
        if x.grad is not None:
            yield places.take(f"gradient of {name}", x.grad)
        yield places.take(name, x)
        state = optimizer.state.get(x, {}) if detailed else {}
        places.label((f"{key} of {name}", y) for key, y in state.items() if isinstance(y, Tensor))
