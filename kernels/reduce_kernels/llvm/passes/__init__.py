"""The vector loops of one program.

A buffer of states holds whole vectors, one field after another: states 0 to V - 1, then V to
2V - 1, and so on. A pass rounds its count up to whole vectors, and the spare lanes hold garbage
that no real lane ever meets. Every subtree that a pass builds is full, so none needs a mask.
"""

from __future__ import annotations

from llvmlite import ir

from reduce_kernels.llvm.builder import Module
from reduce_kernels.llvm.passes import columns, rows, states
from reduce_kernels.llvm.table import PASSES, TRANSPOSED_PASSES
from reduce_kernels.llvm.target import Variant
from reduce_runtime.plugin import Program


def build(program: Program, variant: Variant) -> ir.Module:
    """The module that exports PASSES."""
    module, bodies = Module(variant, program), vars(columns) | vars(rows) | vars(states)
    for name in PASSES:
        if variant.transposed or name not in TRANSPOSED_PASSES:
            module.define(bodies[name], exported=True)
    return module.ir
