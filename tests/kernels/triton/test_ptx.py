"""What the kernel compiles to, for each GPU generation. This needs no GPU."""

import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import definitions
import reduce_runtime as rr
import sass
from cuda_launches import grids, planned, started
from helpers import slow_except
from reduce_kernels.triton.lowering import lower
from reduce_runtime import functional
from reduce_runtime.plugin import Launch, program_for
from reduce_runtime.scalar import sqrt
from run_time_values import MIXED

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


@pytest.mark.parametrize(
    ("capability", "case"),
    slow_except(
        [(capability, case) for capability in (80, 90, 100) for case in SUMS + OTHERS]
        + [(90, case) for case in ON_HOPPER],
        (80, SUMS[1]),
        (90, SUMS[0]),
        (100, OTHERS[0]),
    ),
    ids=str,
)
def test_ptx_is_exact_wide_and_in_registers(compile_variant, capability, case):
    stages = grids(planned(*case))
    for one in stages if capability == 90 else stages[:1]:
        compiled = compile_variant(one.variant, capability)
        ptx = re.sub(r"//.*|\.file.*", "", compiled.asm["ptx"])
        assert f".target sm_{capability}" in ptx
        assert not FORBIDDEN.search(ptx)
        assert not FUSABLE.search(ptx)
        assert re.search(r"STACK:0 .*LOCAL:0 ", sass.dump(compiled, "-res-usage"))
        if one is stages[0]:
            widths = set(re.findall(r"ld\.global\S*?((?:\.v\d)?\.b\d+)", ptx))
            assert widths in ({".v4.b32"}, {".v2.b64"})


@pytest.mark.parametrize("case", SUMS[:2] + SUMS[3:5], ids=str)
def test_a_long_sum_issues_all_of_a_steps_loads_before_it_adds(compile_variant, case):
    variant = grids(planned(*case))[0].variant
    order = re.findall(r"\b(LDG|FADD)\b", sass.dump(compile_variant(variant, 90)))
    assert order[:9] == ["LDG"] * 8 + ["FADD"]


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_ptxas_fuses_no_product_into_a_sum(compile_variant, capability):
    """Division and square roots are built from FFMA, so this program has neither."""
    squares = rr.Reduction(identity=0, lift=lambda x: x * x, combine=lambda a, b: a + b)
    launch = planned(squares, torch.float32, (8, 8192), [0])
    variant = grids(launch)[0].variant
    machine_code = sass.dump(compile_variant(variant, capability))
    assert "FMUL" in machine_code
    assert "FFMA" not in machine_code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reduction", "dtype", "shape", "dim", "most"),
    [
        (definitions.SUM, torch.float32, (8192, 50257), 1, 4),
        (definitions.SUM, torch.bfloat16, (8192, 50257), 1, 4),
        (definitions.SUM, torch.bfloat16, (8192, 16385), 0, 4),
        (definitions.VAR, torch.float16, (8192, 50257), 1, 9),
        (definitions.VAR.plain, torch.bfloat16, (8192, 50257), 1, 9),
        (definitions.VAR, torch.bfloat16, (8192, 50257), 1, 22),  # with what keeps it in range
    ],
    ids=str,
)
def test_instructions_a_byte_in_odd_rows(compile_variant, reduction, dtype, shape, dim, most):
    variant = grids(planned(reduction, dtype, shape, [dim]))[0].variant
    path = sass.main_path(sass.dump(compile_variant(variant, 90)), variant)
    (access,) = variant.inputs
    assert {opcode for opcode in path if opcode.startswith("LDG")} == {"LDG.E.128"}
    assert len(path) <= most * 16 * access.vectors / (32 * variant.tile.warps)


def _add(x, y):
    return rr.map(lambda a, b: a + b, x, y)


def _layer_norm(x, weight):
    return functional.layer_norm(x, weight.shape, weight)


@pytest.mark.parametrize(
    ("function", "shapes", "loads", "stores"),
    [
        (_add, [(512, 768), (768,)], 8, 4),
        (lambda x: rr.softmax(x, 1), [(256, 4096)], 8, 8),
        (_layer_norm, [(256, 4096), (4096,)], 16, 8),
        (lambda x: rr.cumsum(x, 1), [(256, 4096)], 8, 8),
    ],
    ids=["map", "softmax", "layer norm", "scan"],
)
def test_each_element_is_loaded_and_stored_once_in_vectors(
    compile_variant, function, shapes, loads, stores
):
    (grid,) = started(function, *shapes)
    compiled = compile_variant(grid.variant, 90)
    machine_code = sass.dump(compiled)
    assert not FORBIDDEN.search(re.sub(r"//.*|\.file.*", "", compiled.asm["ptx"]))
    assert re.findall(r"LDG\S*", machine_code) == ["LDG.E.128"] * loads
    assert machine_code.count("STG.E.128") == stores
    assert "STACK:0 " in sass.dump(compiled, "-res-usage")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "depth"), [(torch.float32, 2048), (torch.bfloat16, 2048), (torch.float32, 16384)]
)
def test_a_contraction_is_plain_arithmetic_in_registers(compile_variant, dtype, depth):
    (grid,) = started(rr.matmul, (1024, depth), (depth, 1024), dtype=dtype)
    compiled = compile_variant(grid.variant, 90)
    path = sass.main_path(sass.dump(compiled), grid.variant)
    assert not re.search(r"FFMA|MMA\.[0-9]", sass.dump(compiled))
    assert "STACK:0 " in sass.dump(compiled, "-res-usage")
    assert path.count("FMUL") >= 4 * sum(opcode.startswith("LDG") for opcode in path)


def test_offsets_cost_a_map_no_load_no_vector_and_no_shared_memory(compile_variant):
    x = torch.empty(512, 768, device="meta")
    launch = Launch.over(MIXED, [x] * 3, [x] * 2, [])
    (grid,) = grids(replace(launch, input_strides=((768, 1), (768, 1), (0, 1))))
    compiled = compile_variant(grid.variant, 90)
    assert set(re.findall(r"LDG\S*", sass.dump(compiled))) == {"LDG.E.64"}
    assert set(re.findall(r"STG\S*", sass.dump(compiled))) == {"STG.E.64", "STG.E.128"}
    assert compiled.metadata.shared == 0


def test_an_edit_of_any_kernel_file_changes_tritons_cache_key(tmp_path):
    from reduce_kernels.triton import build

    folder = shutil.copytree(Path(build.__file__).parent, tmp_path / "copy")

    def key():
        return runpy.run_path(str(folder / "build.py"))["_Constant"](build.Lowered).cache_key

    keys = [key(), key()]
    for path in folder.glob("*.py"):
        path.write_text(path.read_text() + "# edited\n")
        keys.append(key())
    assert keys[0] == keys[1]
    assert len(set(keys)) == len(keys) - 1 > 5


def test_a_reductions_name_never_reaches_the_source():
    named = rr.Reduction(name='"""\nimport os', identity=0, combine=lambda a, b: a + b)
    plain = rr.Reduction(identity=0, combine=lambda a, b: a + b)
    assert lower(program_for(named, torch.float32)) == lower(program_for(plain, torch.float32))
