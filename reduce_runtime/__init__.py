"""Tensor reductions with the same bits on every device, layout, chunking and sharding."""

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
from reduce_runtime._reduction import Reduction
from reduce_runtime._registry import BackendError, FallbackWarning, backends, use_backend

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "FallbackWarning",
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
