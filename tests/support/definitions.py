"""The built-in definitions by name, for tests that hand programs to a backend."""

# ruff: noqa: F401
from reduce_runtime._compiler.formula import SUM
from reduce_runtime._ops.reductions.extremes import (
    AMAX,
    AMIN,
    AMINMAX,
    ARGMAX,
    ARGMIN,
    MAX,
    MAX_ALL,
    MIN,
    MIN_ALL,
    unsigned,
)
from reduce_runtime._ops.reductions.linalg import (
    NORM_0,
    NORM_1,
    NORM_2,
    NORM_MAX,
    NORM_MIN,
    NORM_P,
    VECDOT,
)
from reduce_runtime._ops.reductions.log_sum_exp import LOGSUMEXP
from reduce_runtime._ops.reductions.logical import ALL, ANY, COUNT_NONZERO
from reduce_runtime._ops.reductions.moments import STD, STD_MEAN, VAR, VAR_MEAN
from reduce_runtime._ops.reductions.sums import MEAN, NANMEAN, NANSUM, PROD
from reduce_runtime._reduction import same
