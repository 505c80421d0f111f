"""Tensor reductions, and the layers built on them, with the same bits everywhere."""

import importlib
import sys
from typing import TYPE_CHECKING

from reduce_runtime import functional, scalar
from reduce_runtime._ops import (
    all,
    amax,
    amin,
    aminmax,
    any,
    argmax,
    argmin,
    count_nonzero,
    logsumexp,
    map,
    max,
    mean,
    min,
    nanmean,
    nansum,
    prod,
    reduce,
    std,
    std_mean,
    sum,
    var,
    var_mean,
    vecdot,
    vector_norm,
)
from reduce_runtime._ops.explain import plan
from reduce_runtime._ops.nn.matmul import matmul
from reduce_runtime._ops.nn.softmax import log_softmax, softmax
from reduce_runtime._ops.sequences.groups import reduce_by
from reduce_runtime._ops.sequences.scans import cummax, cummin, cumprod, cumsum, logcumsumexp, scan
from reduce_runtime._override import Override, override
from reduce_runtime._reduction import Reduction
from reduce_runtime._runtime.registry import BackendError, FallbackWarning, backends, use_backend

__version__ = "0.3.0"

__all__ = [
    "Accumulator",
    "BackendError",
    "FallbackWarning",
    "Override",
    "Reduction",
    "all",
    "amax",
    "amin",
    "aminmax",
    "any",
    "argmax",
    "argmin",
    "backends",
    "count_nonzero",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "functional",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "map",
    "matmul",
    "max",
    "mean",
    "min",
    "nanmean",
    "nansum",
    "override",
    "plan",
    "prod",
    "reduce",
    "reduce_by",
    "scalar",
    "scan",
    "softmax",
    "std",
    "std_mean",
    "sum",
    "use_backend",
    "var",
    "var_mean",
    "vecdot",
    "vector_norm",
]

# A pickle from version 0.1, of a model that holds `rr.sum` say, names these modules.
for _module in ("", ".custom", ".extremes", ".linalg", ".moments", ".totals", ".truth"):
    sys.modules[f"{__name__}._functions{_module}"] = sys.modules[__name__]

if TYPE_CHECKING:
    from reduce_runtime import distributed as distributed
    from reduce_runtime._accumulator import Accumulator
else:

    def __getattr__(name: str) -> object:
        if name == "Accumulator":
            return importlib.import_module("reduce_runtime._accumulator").Accumulator
        if name == "distributed":  # on first use, since torch may be built without it
            return importlib.import_module("reduce_runtime.distributed")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
