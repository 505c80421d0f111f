"""The operations: for each its definition, its derivative, and torch's forms of calling it."""

from reduce_runtime._ops import flops
from reduce_runtime._ops.custom import reduce
from reduce_runtime._ops.exponentials import logsumexp
from reduce_runtime._ops.extremes import amax, amin, aminmax, argmax, argmin, max, min
from reduce_runtime._ops.linalg import vecdot, vector_norm
from reduce_runtime._ops.maps import map
from reduce_runtime._ops.moments import std, std_mean, var, var_mean
from reduce_runtime._ops.totals import mean, nanmean, nansum, prod, sum
from reduce_runtime._ops.truth import all, any, count_nonzero

flops.register()

__all__ = [
    "all",
    "amax",
    "amin",
    "aminmax",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "logsumexp",
    "map",
    "max",
    "mean",
    "min",
    "nanmean",
    "nansum",
    "prod",
    "reduce",
    "std",
    "std_mean",
    "sum",
    "var",
    "var_mean",
    "vecdot",
    "vector_norm",
]
