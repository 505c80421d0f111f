"""Code for processors that may not be at hand: compiled and read, not run."""

import re

import pytest
import torch

import definitions as defs
from reduce_backends.cpu import jit
from reduce_kernels.llvm.entry import entry
from reduce_kernels.llvm.fused import folds, maps, transposes, walk
from reduce_kernels.llvm.fused.table import DENSE, SPLAT, STRIDED, Options
from reduce_kernels.llvm.general import driver, passes
from reduce_kernels.llvm.general.table import Passes
from reduce_kernels.llvm.target import Target
from reduce_runtime.plugin import program_for

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# The target, its widest float32 add, and its write to the floating-point control register.
TARGETS = {
    "avx2": (Target(X86, "haswell", "+avx2,+f16c,+fma"), r"vaddps.*%ymm", "ldmxcsr"),
    "avx512": (Target(X86, "skylake-avx512", "+avx512bw,+avx512dq"), r"vaddps.*%zmm", "ldmxcsr"),
    "neon": (Target(ARM, "neoverse-n1", "+neon"), r"fadd\s+v\d+\.4s", r"msr\s+FPCR"),
}
INEXACT = r"\b(vfn?m(add|sub)|vrcp|vrsqrt|fn?ml[as]\b|fn?m(add|sub)\b|frecp|frsqrt)"


def assembly(body, target, *shaping):
    module = jit.parse(body, target, *shaping)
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
        program = program_for(reduction, dtype)
        paddable = program.padding is not None
        names = [name for name in Passes._fields if paddable or name != "fold_padded"]
        text = "".join(assembly(getattr(passes, name), target, program) for name in names)
        assert re.search(wide_add, text)
        assert not re.search(INEXACT, text)
        assert not re.search(r"\t(callq?|bl)\s", text), "a library call would not be linked"


@pytest.mark.parametrize("name", TARGETS)
def test_the_entry_sets_and_restores_the_rounding_mode(name):
    target, _, control = TARGETS[name]
    assert len(re.findall(control, assembly(entry, target, None, 16))) == 2


@pytest.mark.parametrize("name", TARGETS)
def test_steps_use_whole_vectors_beside_a_broadcast_input(name):
    target, wide_add, _ = TARGETS[name]
    program = program_for(defs.VECDOT, torch.bfloat16, torch.float16)
    for body, across, kind in [
        (maps.map_tile, False, STRIDED),
        (folds.fold_tile, False, DENSE),
        (folds.fold_tile, True, DENSE),
    ]:
        variant = program if body is maps.map_tile else program.emitting
        text = assembly(body, target, variant, Options(across, (DENSE, SPLAT, kind), 4))
        assert re.search(wide_add, text)
        assert not re.search(INEXACT, text)
        assert not re.search(r"\t(callq?|bl)\s", text), "a library call would not be linked"


@pytest.mark.parametrize("name", TARGETS)
def test_rows_side_by_side_use_whole_vectors(name):
    target, wide_add, _ = TARGETS[name]
    options = Options(False, (DENSE, DENSE), 2, abreast=True)
    text = assembly(folds.fold_tile, target, program_for(defs.SUM, torch.float32).emitting, options)
    assert re.search(wide_add, text)
    assert not re.search(r"\t(callq?|bl)\s", text), "a library call would not be linked"


def test_the_walks_compile_for_neon():
    copy = program_for(defs.SUM, torch.float32), Options(False, (STRIDED, DENSE), 4)
    assert "zip1" in assembly(transposes.transpose_tile, TARGETS["neon"][0], *copy)
    assert "torch_parallel_for" in assembly(walk.run_phases, TARGETS["neon"][0])
    assert "torch_parallel_for" in assembly(driver.reduce, TARGETS["neon"][0], None, True)
