"""The register-blocked walk equals the reference, and stays inside its tensors."""

import dataclasses
import math
import random
import re
from functools import partial

import pytest
import torch

import definitions as defs
import launches
import reduce_runtime as rr
from guard_pages import guarded
from helpers import assert_same_bits, values
from reduce_backends.cpu import contraction, jit, native
from reduce_backends.cpu.backend import CpuBackend
from reduce_conformance.reference import ReferenceBackend
from reduce_kernels.llvm import peak
from reduce_kernels.llvm.contraction import loops, panels
from reduce_kernels.llvm.contraction.table import COLUMNS, REDUCED, ROWS, Reading
from reduce_kernels.llvm.target import Target
from reduce_runtime.plugin import Chain, Launch, program_for

REFERENCE = ReferenceBackend()
#: Small enough for a wide tile, and no two operands of it can change places unnoticed.
LOPSIDED = rr.Reduction(
    identity=0, lift=lambda x, y: x * (y + 4), combine=lambda s, t: s * 0.75 + t
)


def operand(rng, shape, constant, dtype):
    """A view in any order of dims, perhaps with gaps, that repeats along the dims `constant`."""
    own = [1 if dim in constant else size for dim, size in enumerate(shape)]
    order = rng.sample(range(len(own)), len(own)) if rng.random() < 0.6 else range(len(own))
    step, gap = rng.choice([1, 1, 1, 2]), rng.choice([0, 0, 3])
    *outer, last = (own[dim] for dim in order)
    x = values((*outer, last * step + gap), dtype, seed=rng.randrange(99))[
        ..., : last * step : step
    ]
    return guarded(x.permute([list(order).index(dim) for dim in range(len(own))])).expand(shape)


def random_contraction(rng, program):
    """Dim 0 is a batch, 1 and 2 are rows, 3 and 4 columns, and 5 and 6 are reduced."""
    while True:
        sizes = [[1, 2, 3, 8, 16, 32, rng.randint(1, n)] for n in (9, 150, 300, 5000)]
        shape = [rng.choice([1, 1, 3])]
        for choices in (sizes[0] + sizes[1], sizes[2][3:], sizes[2] + sizes[3][-1:]):
            shape += [rng.choice([1, 1, 1, 2, 5]), rng.choice(choices)]
        if math.prod(shape) < 400_000 and shape[6] > 1:
            break
    sides = rng.sample([(3, 4), (1, 2)], 2) if program.uses_index else [(3, 4), (1, 2)]
    inputs = [operand(rng, shape, *pair) for pair in zip(sides, program.inputs, strict=True)]
    outputs = [operand(rng, shape[:5], (), dtype) for dtype in program.outputs]
    launch = Launch.over(program, inputs, outputs, (5, 6), index_base=rng.choice([0, 2**33]))
    if rng.random() < 0.3:
        start = rng.randrange(launch.stop)
        stop = rng.randint(start + 1, launch.stop)
        launch = dataclasses.replace(launch, start=start, stop=stop, count=stop - start)
    return launch, inputs, outputs


def check(program, target, trials):
    rng, served = random.Random(program.name + str(program.inputs)), 0
    for _ in range(trials):
        torch.set_num_threads(rng.choice([1, 2, 3]))
        launch, inputs, outputs = random_contraction(rng, program)
        if contraction.suits(launch, target):
            kernel = native.kernel(partial(contraction.table, Chain.of(launch), target))
            served += 1
            expected = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in outputs]
            REFERENCE.prepare(launch)(inputs, expected)
            kernel(inputs, outputs)
            assert_same_bits(outputs, expected, f"{launch.shape} {launch.input_strides}")
    assert served > 0.9 * trials


@pytest.fixture(autouse=True)
def _threads_for_small_work(monkeypatch):
    monkeypatch.setattr(contraction, "_THREAD_WORK", 50_000)


@pytest.mark.parametrize("zen", [False, True])
def test_any_program_keeps_its_order_counts_and_indices(zen, monkeypatch):
    monkeypatch.setattr(Target, "is_zen", zen)
    check(launches.scramble(), jit.host(), 150)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products(dtype):
    check(program_for(defs.VECDOT, dtype, dtype), jit.host(), 80)


@pytest.mark.skipif(not jit.host().has("avx2"), reason="needs AVX2")
def test_states_of_half_precision_products_with_eight_lanes():
    target = Target(jit.host().triple, "haswell", "+avx2,+f16c")
    check(program_for(defs.VECDOT, torch.float16, torch.float16).emitting, target, 50)


@pytest.mark.skipif(not jit.host().has("avx2"), reason="needs AVX2")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [(), (0,), (1,), (0, 1)])
def test_wide_tiles_equal_narrow_ones(dtype, transposed, monkeypatch):
    host = jit.host()
    target = host if host.vector == 8 else Target(host.triple, "haswell", "+avx2,+f16c")
    torch.set_num_threads(2)
    for rows, columns, length in [(4, 32, 5), (130, 272, 96), (33, 141, 319), (9, 48, 1061)]:
        a, b = (values((n, length), dtype, seed=n) for n in (rows, columns))
        a[0], b[0] = -0.0, 1.0  # no zero may pad a panel
        a[1, -1], a[2, 0], a[3] = math.inf, math.nan, a[3] * 2.0**-130
        a, b = (guarded(x.T.contiguous().T if k in transposed else x) for k, x in enumerate((a, b)))
        inputs, results = torch.broadcast_tensors(a[:, None], b), []
        for least in (contraction._WIDE_ROWS, math.inf):
            results.append([guarded(torch.empty(rows, columns, dtype=dtype))])
            launch = Launch.over(program_for(LOPSIDED, dtype, dtype), inputs, results[-1], (2,))
            with monkeypatch.context() as patch:
                patch.setattr(contraction, "_WIDE_ROWS", least)
                assert contraction._is_wide(launch, target, rows, columns) == (least <= rows)
                kernel = native.kernel(partial(contraction.table, Chain.of(launch), target))
            kernel(inputs, results[-1])
        assert_same_bits(*results, f"{launch.shape}")


@pytest.mark.parametrize(
    "target",
    [
        Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+f16c,+fma"),
        Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    ],
    ids=["avx2", "neon"],
)
def test_the_loops_compile_without_fused_arithmetic_or_library_calls(target):
    program = program_for(defs.VECDOT, torch.float16, torch.float16)
    for body, options in [
        (loops.fold, Reading(((ROWS, REDUCED), (COLUMNS, REDUCED)), dots=False)),
        (panels.fold_panels, Reading(((ROWS, REDUCED), (COLUMNS, REDUCED)), False, panels=True)),
        (loops.copy, (torch.float16, "widened")),
        (loops.finish, None),
    ]:
        text = jit.machine(target).emit_assembly(jit.parse(body, target, program, options))
        assert not re.search(r"\t(vfn?m(add|sub)\w*|fn?ml[as]|fn?m(add|sub)|callq?|bl)\s", text)


@pytest.mark.parametrize("features", ["+avx,+avx2,+fma", "+avx,+avx512bw,+avx512dq", "+sse2"])
def test_the_peak_is_that_of_separate_multiplies_and_adds_in_registers(features):
    target = Target("x86_64-unknown-linux-gnu", "x86-64", features)
    text = jit.machine(target).emit_assembly(jit.parse(peak.multiply_and_add, target))
    found = re.findall(r"\tv?(mul|add)ps\t%[^(]*?\n", text)
    assert found.count("mul") == found.count("add") == 14
    CpuBackend()._multiply_and_add(3 * peak.TASK)
