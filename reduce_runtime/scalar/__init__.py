"""What a map, lift, combine and finish may compute with, beside Python's operators."""

from reduce_runtime.scalar._complex import Complex, isnan, where
from reduce_runtime.scalar._derivative import index
from reduce_runtime.scalar._exponentials import erf, exp2, expm1, sigmoid, tanh
from reduce_runtime.scalar._math import exp, hypot, log, log1p, log2, pow, rsqrt
from reduce_runtime.scalar._trig import cos, sin
from reduce_runtime.scalar._value import Scalar, TraceError, maximum, minimum, sqrt

__all__ = [
    "Complex",
    "Scalar",
    "TraceError",
    "cos",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "hypot",
    "index",
    "isnan",
    "log",
    "log1p",
    "log2",
    "maximum",
    "minimum",
    "pow",
    "rsqrt",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "where",
]
