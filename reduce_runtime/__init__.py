"""Tensor reductions, and the layers built on them, with the same bits everywhere."""

import importlib
import inspect
import sys
from typing import TYPE_CHECKING

from reduce_runtime import _stored, functional, scalar
from reduce_runtime._ops.explain import plan
from reduce_runtime._ops.maps import map
from reduce_runtime._ops.nn.matmul import matmul
from reduce_runtime._ops.nn.softmax import log_softmax, softmax
from reduce_runtime._ops.reductions.custom import reduce
from reduce_runtime._ops.reductions.digests import digest
from reduce_runtime._ops.reductions.extremes import amax, amin, aminmax, argmax, argmin, max, min
from reduce_runtime._ops.reductions.linalg import vecdot, vector_norm
from reduce_runtime._ops.reductions.log_sum_exp import logsumexp
from reduce_runtime._ops.reductions.logical import all, any, count_nonzero
from reduce_runtime._ops.reductions.moments import std, std_mean, var, var_mean
from reduce_runtime._ops.reductions.sums import mean, nanmean, nansum, prod, sum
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
    "digest",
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
    "record",
    "reduce",
    "reduce_by",
    "scalar",
    "scan",
    "seed_rows",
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

# A pickle names a function by its `__module__`. With the public one there, private ones can move.
for _package in (sys.modules[__name__], functional):
    for _name in _package.__all__:
        if inspect.isfunction(_function := vars(_package).get(_name)):
            _function.__module__ = _package.__name__

_stored.register()

if TYPE_CHECKING:
    from reduce_runtime import distributed as distributed
    from reduce_runtime._accumulator import Accumulator
    from reduce_runtime._override.random.rows import seed_rows
    from reduce_runtime._record.recorder import record
else:

    def __getattr__(name: str) -> object:
        if name == "Accumulator":
            return importlib.import_module("reduce_runtime._accumulator").Accumulator
        if name == "seed_rows":  # its import computes, and so fixes torch's instruction set
            return importlib.import_module("reduce_runtime._override.random.rows").seed_rows
        if name == "record":
            return importlib.import_module("reduce_runtime._record.recorder").record
        if name == "distributed":  # on first use, since torch may be built without it
            return importlib.import_module("reduce_runtime.distributed")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
