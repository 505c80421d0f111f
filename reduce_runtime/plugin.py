"""All that a backend plugin needs.

A plugin is a module in the entry-point group `reduce_runtime` that implements one hook:

    @hookimpl
    def reduce_runtime_backends():
        return [MyBackend()]
"""

from reduce_runtime import scalar
from reduce_runtime._compiler.derived import unselected
from reduce_runtime._compiler.program import Program
from reduce_runtime._compiler.specialize import program_for
from reduce_runtime._reduction import Reduction
from reduce_runtime._runtime.backend import API_VERSION, Backend
from reduce_runtime._runtime.chain import Chain, Link, Slices, Temporary
from reduce_runtime._runtime.defaults.blocks import Push
from reduce_runtime._runtime.defaults.groups import Groups
from reduce_runtime._runtime.defaults.scans import Scan
from reduce_runtime._runtime.launch import Kernel, Launch, Recipe, Tensors
from reduce_runtime._runtime.planner import (
    Axis,
    Contraction,
    Limits,
    Plan,
    Split,
    ceil_div,
    ceil_pow2,
    floor_pow2,
)
from reduce_runtime._runtime.registry import Unsupported, hookimpl
from reduce_runtime.scalar._ir import BITS_DTYPES, CONVERSIONS, LOAD_TYPES, Function, Node, Op, Type

__all__ = [
    "API_VERSION",
    "BITS_DTYPES",
    "CONVERSIONS",
    "LOAD_TYPES",
    "Axis",
    "Backend",
    "Chain",
    "Contraction",
    "Function",
    "Groups",
    "Kernel",
    "Launch",
    "Limits",
    "Link",
    "Node",
    "Op",
    "Plan",
    "Program",
    "Push",
    "Recipe",
    "Reduction",
    "Scan",
    "Slices",
    "Split",
    "Temporary",
    "Tensors",
    "Type",
    "Unsupported",
    "ceil_div",
    "ceil_pow2",
    "floor_pow2",
    "hookimpl",
    "program_for",
    "scalar",
    "unselected",
]
