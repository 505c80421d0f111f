"""Turning a variant into something that Triton runs."""

from __future__ import annotations

import functools
import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from reduce_kernels.triton.kernel import reduce_blocks
from reduce_kernels.triton.variant import Lowered, Variant


class Code:
    """The kernel's `CODE`: a lowered program's flags, and its functions as Triton functions."""

    def __init__(self, lowered: Lowered) -> None:
        #: Triton keys its cache on this, and names the kernel's helpers by the repr.
        self.cache_key = hashlib.sha256(repr(lowered).encode()).hexdigest()
        # Triton reads a function's source back through `inspect`.
        filename = f"<reduce-runtime {self.cache_key}>"
        lines = lowered.source.splitlines(keepends=True)
        linecache.cache[filename] = (len(lowered.source), None, lines, filename)
        functions: dict[str, Any] = {}
        scope = {"__name__": "scalar", "triton": triton, "tl": tl}
        exec(compile(lowered.source, filename, "exec"), scope, functions)
        vars(self).update(vars(lowered), **functions)

    def __repr__(self) -> str:
        return f"code_{self.cache_key[:16]}"


code_for = functools.cache(Code)


def compile_variant(variant: Variant, capability: int) -> CompiledKernel:
    """PTX and a cubin for a compute capability such as 90. This needs no GPU."""
    constants = {"CODE": code_for(variant.code), "TILE": variant.tile}
    signature = variant.signature | dict.fromkeys(constants, "constexpr")
    aligned = range(len(variant.code.inputs) if variant.tile.vector > 1 else 0)
    attributes = {(0, k): [["tt.divisibility", 16]] for k in aligned}
    return triton.compile(
        ASTSource(reduce_blocks, signature, constants, attributes),
        target=GPUTarget("cuda", capability, 32),
        options={
            "num_warps": variant.tile.warps,
            # Left to itself, ptxas saves registers by keeping only three or four loads in flight.
            "maxnreg": 255,
            "enable_fp_fusion": False,
            "enable_reflect_ftz": False,
            "sanitize_overflow": False,  # the algebra's integers wrap
        },
    )
