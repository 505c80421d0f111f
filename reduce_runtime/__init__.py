"""Tensor reductions with the same bits on every device, layout, chunking and sharding."""

import importlib
from typing import TYPE_CHECKING

from reduce_runtime import scalar
from reduce_runtime._explain import plan
from reduce_runtime._functions import (
    all,
    amax,
    amin,
    aminmax,
    any,
    argmax,
    argmin,
    count_nonzero,
    logsumexp,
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
from reduce_runtime._override import Override, override
from reduce_runtime._reduction import Reduction
from reduce_runtime._registry import BackendError, FallbackWarning, backends, use_backend

__version__ = "0.1.0"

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
    "logsumexp",
    "max",
    "mean",
    "min",
    "nanmean",
    "nansum",
    "override",
    "plan",
    "prod",
    "reduce",
    "scalar",
    "std",
    "std_mean",
    "sum",
    "use_backend",
    "var",
    "var_mean",
    "vecdot",
    "vector_norm",
]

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
