"""The public reductions: torch's call forms, mapped onto the gate.

Each function spells out its own few lines, since a shared wrapper would cost a small call a frame.
"""

from reduce_runtime._functions.custom import reduce
from reduce_runtime._functions.extremes import amax, amin, aminmax, argmax, argmin, max, min
from reduce_runtime._functions.linalg import vecdot, vector_norm
from reduce_runtime._functions.moments import std, std_mean, var, var_mean
from reduce_runtime._functions.totals import logsumexp, mean, nanmean, nansum, prod, sum
from reduce_runtime._functions.truth import all, any, count_nonzero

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
