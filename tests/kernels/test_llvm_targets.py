"""Code for processors that may not be at hand: compiled and read, not run."""

import re

import pytest
import torch

from reduce_backends.cpu import jit
from reduce_kernels.llvm import driver, passes
from reduce_kernels.llvm.target import Target, Variant
from reduce_runtime import _definitions as defs
from reduce_runtime.plugin import program_for

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# The target, its widest float32 add, and its write to the floating-point control register.
TARGETS = {
    "avx2": (Target(X86, "haswell", "+avx2,+f16c,+fma"), r"vaddps.*%ymm", "ldmxcsr"),
    "avx512": (Target(X86, "skylake-avx512", "+avx512bw,+avx512dq"), r"vaddps.*%zmm", "ldmxcsr"),
    "neon": (Target(ARM, "neoverse-n1", "+neon"), r"fadd\s+v\d+\.4s", r"msr\s+FPCR"),
}
INEXACT = r"\b(vfn?m(add|sub)|vrcp|vrsqrt|fn?ml[as]\b|fn?m(add|sub)\b|frecp|frsqrt)"


def assembly(source, target):
    module = jit.parse(source, target)
    module.verify()
    return jit.machine(target).emit_assembly(module)


@pytest.mark.parametrize("name", TARGETS)
def test_passes_use_whole_vectors_and_exact_arithmetic(name):
    target, wide_add, _ = TARGETS[name]
    for reduction, dtype in [
        (defs.SUM, torch.bfloat16),
        (defs.STD, torch.float16),
        (defs.LOGSUMEXP, torch.float32),
    ]:
        text = assembly(passes.build(program_for(reduction, dtype), Variant(target, True)), target)
        assert re.search(wide_add, text)
        assert not re.search(INEXACT, text)
        assert not re.search(r"\t(callq?|bl)\s", text), "a library call would not be linked"


@pytest.mark.parametrize("name", TARGETS)
def test_the_driver_sets_and_restores_the_rounding_mode(name):
    target, _, control = TARGETS[name]
    assert len(re.findall(control, assembly(driver.build(Variant(target, True)), target))) == 2
