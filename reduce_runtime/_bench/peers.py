"""One case, as each library spells it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import reduce_runtime as rr
from reduce_runtime._bench.cases import Case

_NUMPY: dict[str, Callable[..., Any]] = {
    "var": lambda x, axis: np.var(x, axis=axis, ddof=1),
    "std": lambda x, axis: np.std(x, axis=axis, ddof=1),
    "vector_norm": np.linalg.norm,
}


def _dim(case: Case) -> int | tuple[int, ...]:
    dims = case.layout.dims
    return dims[0] if len(dims) == 1 else dims


def ours(case: Case, backend: str | None) -> Callable[..., Any]:
    function, dim = getattr(rr, case.reduction), _dim(case)
    return lambda *inputs: function(*inputs, dim=dim, backend=backend)


def stock(case: Case) -> Callable[..., Any]:
    home = torch.linalg if case.reduction in ("vector_norm", "vecdot") else torch
    function, dim = getattr(home, case.reduction), _dim(case)
    return lambda *inputs: function(*inputs, dim=dim)


def compiled(case: Case) -> Callable[..., Any]:
    torch.compiler.reset()  # or its limit on recompilation would turn later cases into eager ones
    return torch.compile(stock(case), dynamic=False)


def numpy(case: Case) -> Callable[..., Any] | None:
    """None where NumPy lacks the dtype or the function."""
    function, dim = _NUMPY.get(case.reduction) or getattr(np, case.reduction, None), _dim(case)
    if function is None or case.dtype == torch.bfloat16 or case.reduction == "vecdot":
        return None
    return lambda input: function(input.numpy(), axis=dim)
