"""What the kernel compiles to, for each GPU generation. This needs no GPU."""

import re
import subprocess

import pytest
import torch

import reduce_runtime as rr
from cuda_launches import planned
from reduce_backends.cuda.passes import Schedule
from reduce_backends.cuda.tiling import Gpu
from reduce_kernels.triton.lowering import lower
from reduce_runtime import _definitions as definitions
from reduce_runtime.plugin import program_for
from reduce_runtime.scalar import sqrt

triton = pytest.importorskip("triton", minversion="3.6")

#: Invites each thing that the contract forbids.
TEMPTING = rr.Reduction(
    identity=0,
    lift=lambda x: sqrt(x * x + 1) / (x - 3),
    combine=lambda a, b: a * b + a,
    finish=lambda total, count: sqrt(total / count),
)
FORBIDDEN = re.compile(r"\b(fma|mad)\.\S*f(16|32|64)|\.approx|\.full|\.ftz|\b(atom|red)\.")
# Without a rounding mode, ptxas would be free to fuse these.
FUSABLE = re.compile(r"\b(add|sub|mul)\.f(32|64)")

SUMS = [
    (definitions.SUM, dtype, shape, dims)
    for dtype in (torch.float32, torch.bfloat16)
    for shape, dims in (((8192, 16384), [1]), ((8192, 16384), [0]), ((2**22, 32), [1]))
]
OTHERS = [
    (TEMPTING, torch.float32, (4096, 8), [1]),
    (TEMPTING, torch.float64, (4096, 8), [1]),
    (definitions.MAX, torch.float32, (8192, 8192), [0]),
]
ON_HOPPER = [
    (definitions.SUM, torch.float32, (2**28,), [0]),
    (definitions.SUM, torch.int8, (8192, 8192), [0]),
    (definitions.SUM, torch.float32, (32, 64, 3136), [0, 2]),
    (definitions.VAR_MEAN, torch.float32, (8192, 8192), [0]),
    (definitions.LOGSUMEXP, torch.float32, (8192, 8192), [1]),
]


@pytest.fixture(scope="module")
def compile_variant(tmp_path_factory):
    from reduce_kernels.triton.build import compile_variant

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield compile_variant


def cuobjdump(compiled, option):
    command = [
        triton.knobs.nvidia.cuobjdump.path,
        option,
        compiled.metadata_group[f"{compiled.name}.cubin"],
    ]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("capability", "case"),
    [(capability, case) for capability in (80, 90, 100) for case in SUMS + OTHERS]
    + [(90, case) for case in ON_HOPPER],
    ids=str,
)
def test_ptx_is_exact_wide_and_in_registers(compile_variant, capability, case):
    passes = Schedule(planned(*case), Gpu(132), aligned=True).passes
    for one in passes if capability == 90 else passes[:1]:
        compiled = compile_variant(one.variant, capability)
        ptx = re.sub(r"//.*|\.file.*", "", compiled.asm["ptx"])
        assert f".target sm_{capability}" in ptx
        assert not FORBIDDEN.search(ptx)
        assert not FUSABLE.search(ptx)
        assert re.search(r"STACK:0 .*LOCAL:0 ", cuobjdump(compiled, "-res-usage"))
        if one is passes[0]:
            widths = set(re.findall(r"ld\.global\S*?((?:\.v\d)?\.b\d+)", ptx))
            assert widths in ({".v4.b32"}, {".v2.b64"})


@pytest.mark.parametrize("case", SUMS[:2] + SUMS[3:5], ids=str)
def test_a_long_sum_issues_all_of_a_steps_loads_before_it_adds(compile_variant, case):
    variant = Schedule(planned(*case), Gpu(132), aligned=True).passes[0].variant
    order = re.findall(r"\b(LDG|FADD)\b", cuobjdump(compile_variant(variant, 90), "-sass"))
    assert order[:9] == ["LDG"] * 8 + ["FADD"]


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_ptxas_fuses_no_product_into_a_sum(compile_variant, capability):
    """Division and square roots are built from FFMA, so this program has neither."""
    squares = rr.Reduction(identity=0, lift=lambda x: x * x, combine=lambda a, b: a + b)
    launch = planned(squares, torch.float32, (8, 8192), [0])
    variant = Schedule(launch, Gpu(132), aligned=True).passes[0].variant
    machine_code = cuobjdump(compile_variant(variant, capability), "-sass")
    assert "FMUL" in machine_code
    assert "FFMA" not in machine_code


def test_a_reductions_name_never_reaches_the_source():
    named = rr.Reduction(name='"""\nimport os', identity=0, combine=lambda a, b: a + b)
    plain = rr.Reduction(identity=0, combine=lambda a, b: a + b)
    assert lower(program_for(named, torch.float32)) == lower(program_for(plain, torch.float32))
