"""Turning a variant into something that Triton runs."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from reduce_kernels.triton import _private, kernel
from reduce_kernels.triton.variant import Lowered, Variant

# Triton keys its cache on the source of the functions that it compiles. It knows nothing of the
# plain Python that they call or that feeds them, so each constant's key covers this whole package.
_SOURCES = hashlib.sha256(
    repr([(p.name, p.read_bytes()) for p in sorted(Path(__file__).parent.glob("*.py"))]).encode()
).hexdigest()
# The registers of a multiprocessor, which one program's threads must share.
_REGISTERS = 64 * 1024


class _Constant:
    """A compile-time argument with the attributes of `value`, and some of them replaced."""

    def __init__(self, value: Any, **replaced: Any) -> None:
        #: Triton keys its cache on this, and names the kernel's helpers by the repr.
        self.cache_key = hashlib.sha256(repr((value, _SOURCES)).encode()).hexdigest()
        vars(self).update(vars(value), **replaced)

    def __repr__(self) -> str:
        return f"constant_{self.cache_key[:16]}"


@functools.cache
def _code(lowered: Lowered) -> _Constant:
    """A lowered program's flags, and its functions as Triton functions."""
    # Triton tells functions apart by their module's name, and reads their source back by `inspect`.
    module = repr(_Constant(lowered))
    filename = f"<reduce-runtime {module}>"
    lines = lowered.source.splitlines(keepends=True)
    linecache.cache[filename] = (len(lowered.source), None, lines, filename)
    scope = {"__name__": module, "triton": triton, "tl": tl}
    exec(compile(lowered.source, filename, "exec"), scope)
    return _Constant(lowered, **scope)


@functools.cache
def constant_for(variant: Variant, wrap: Callable[[Any], Any]) -> _Constant:
    """The kernel's last argument. `wrap` is applied to the parts that it passes on."""
    return _Constant(
        variant,
        tile=wrap(variant.tile),
        inputs=tuple(map(wrap, variant.inputs)),
        outputs=tuple(map(wrap, variant.outputs)),
        links=tuple(wrap(_Constant(link, code=wrap(_code(link.code)))) for link in variant.links),
        sweeps=variant.sweeps,
        needed_at=variant.needed_at,
    )


def compile_variant(variant: Variant, capability: int) -> Any:
    """PTX and a cubin for a compute capability such as 90. This needs no GPU."""
    constant = constant_for(variant, tl.constexpr)  # Triton 3.6 wraps only numbers itself
    signature = variant.signature | {"V": "constexpr"}
    return triton.compile(
        _private.get("ASTSource")(kernel.run, signature, {"V": constant}),
        target=_private.get("GPUTarget")("cuda", capability, 32),
        options={
            "num_warps": variant.tile.warps,
            # Left to itself, ptxas saves registers by keeping only three or four loads in flight.
            "maxnreg": min(255, _REGISTERS // (32 * variant.tile.warps)),
            "enable_fp_fusion": False,
            "enable_reflect_ftz": False,
            "sanitize_overflow": False,  # the algebra's integers wrap
        },
    )
