"""The operations: for each its definition, its derivative, and torch's forms of calling it.

The reductions are named here for the override, which may not import the package above it.
"""

# ruff: noqa: F401

from reduce_runtime._ops import flops
from reduce_runtime._ops.reductions.custom import reduce
from reduce_runtime._ops.reductions.extremes import amax, amin, aminmax, argmax, argmin, max, min
from reduce_runtime._ops.reductions.linalg import vecdot, vector_norm
from reduce_runtime._ops.reductions.log_sum_exp import logsumexp
from reduce_runtime._ops.reductions.logical import all, any, count_nonzero
from reduce_runtime._ops.reductions.moments import std, std_mean, var, var_mean
from reduce_runtime._ops.reductions.sums import mean, nanmean, nansum, prod, sum

flops.register()
