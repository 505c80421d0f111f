"""What lift, combine and finish may compute with, beside Python's operators."""

from reduce_runtime.scalar._complex import Complex, isnan, where
from reduce_runtime.scalar._math import exp, hypot, log, pow
from reduce_runtime.scalar._value import Scalar, TraceError, maximum, minimum, sqrt

__all__ = [
    "Complex",
    "Scalar",
    "TraceError",
    "exp",
    "hypot",
    "isnan",
    "log",
    "maximum",
    "minimum",
    "pow",
    "sqrt",
    "where",
]
