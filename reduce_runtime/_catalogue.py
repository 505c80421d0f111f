"""The operations that conformance checks and the benchmarks time, each beside torch's.

`getattr(OURS, name)` and `getattr(TORCH, name)` take the same arguments.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

import reduce_runtime as rr
from reduce_runtime._ops.sequences import scatter
from reduce_runtime.scalar import exp, sigmoid, tanh
from reduce_runtime.scalar._exponentials import gelu, silu

FLOAT32, BFLOAT16 = (torch.float32,), (torch.bfloat16,)
#: The dtypes of most models, which get the most cases.
MAIN = FLOAT32 + BFLOAT16
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INEXACT = (*FLOATS, torch.complex64, torch.complex128)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
DTYPES = (*_INEXACT, *_SIGNED, *_UNSIGNED, torch.bool)
_ORDERED = tuple(dtype for dtype in DTYPES if not dtype.is_complex)

#: Each public reduction, and the dtypes that it takes.
REDUCTIONS = {
    "sum": DTYPES,
    "mean": _INEXACT,
    "prod": DTYPES,
    "nansum": DTYPES,
    "nanmean": _INEXACT,
    **dict.fromkeys(("amax", "amin", "aminmax", "max", "min", "argmax", "argmin"), _ORDERED),
    **dict.fromkeys(("any", "all", "count_nonzero"), DTYPES),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _INEXACT),
    "logsumexp": DTYPES,
    "vector_norm": _INEXACT,
    "vecdot": _INEXACT,
}
#: The scalar functions that are timed as maps.
ACTIVATIONS = {"exp": exp, "tanh": tanh, "sigmoid": sigmoid, "silu": silu, "gelu": gelu}
_LINALG = ("vector_norm", "vecdot")
_SCANS = ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")

OURS, TORCH = SimpleNamespace(), SimpleNamespace()
for _our_module, _torch_module, _names in [
    (rr, torch, [*REDUCTIONS.keys() - _LINALG, *_SCANS, "softmax", "log_softmax", "matmul"]),
    (rr, torch.linalg, _LINALG),
    (rr.functional, F, rr.functional.__all__),
    (scatter, torch, ["index_add", "scatter_add"]),
    (scatter, torch.ops.aten, ["embedding_dense_backward"]),
]:
    for _name in _names:
        setattr(OURS, _name, getattr(_our_module, _name))
        setattr(TORCH, _name, getattr(_torch_module, _name))
for _name, _function in ACTIVATIONS.items():
    setattr(OURS, _name, partial(rr.map, _function))
    setattr(TORCH, _name, getattr(torch, _name, None) or getattr(F, _name))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensors(returned: Any) -> tuple[torch.Tensor, ...]:
    """An operation's results, whether it has one or several."""
    return (returned,) if isinstance(returned, torch.Tensor) else tuple(returned)
