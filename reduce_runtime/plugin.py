"""All that a backend plugin needs.

A plugin is a module in the entry-point group `reduce_runtime` that implements one hook:

    @hookimpl
    def reduce_runtime_backends():
        return [MyBackend()]
"""

from reduce_runtime import scalar
from reduce_runtime._backend import API_VERSION, Backend, Kernel, Push, Tensors
from reduce_runtime._ir import BITS_DTYPES, CONVERSIONS, LOAD_TYPES, Function, Node, Op, Type
from reduce_runtime._launch import Launch
from reduce_runtime._planner import Axis, Limits, Plan, Split, ceil_div, ceil_pow2, floor_pow2
from reduce_runtime._program import Program
from reduce_runtime._reduction import Reduction
from reduce_runtime._registry import hookimpl
from reduce_runtime._specialize import program_for

__all__ = [
    "API_VERSION",
    "BITS_DTYPES",
    "CONVERSIONS",
    "LOAD_TYPES",
    "Axis",
    "Backend",
    "Function",
    "Kernel",
    "Launch",
    "Limits",
    "Node",
    "Op",
    "Plan",
    "Program",
    "Push",
    "Reduction",
    "Split",
    "Tensors",
    "Type",
    "ceil_div",
    "ceil_pow2",
    "floor_pow2",
    "hookimpl",
    "program_for",
    "scalar",
]
