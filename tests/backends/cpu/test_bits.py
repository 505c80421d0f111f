"""The CPU backend equals the reference, whatever the view, thread count or instruction set."""

import dataclasses
import random

import pytest
import torch

import definitions as defs
import launches
import reduce_runtime as rr
from cpu_walks import GeneralWalk
from helpers import assert_same_bits, values
from reduce_backends.cpu import CpuBackend, jit
from reduce_backends.cpu.general import tiling
from reduce_conformance.reference import ReferenceBackend
from reduce_kernels.llvm.target import Target
from reduce_runtime._runtime.planner import aligned_blocks
from reduce_runtime.plugin import Backend, Launch, program_for

CPU, GENERAL, REFERENCE = CpuBackend(), GeneralWalk(), ReferenceBackend()
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def check(backend, launch, inputs):
    expected = launches.run(REFERENCE, launch, inputs)
    context = f"{launch.shape} {launch.input_strides} {launch.dims} {launch.start}:{launch.stop}"
    assert_same_bits(launches.run(backend, launch, inputs), expected, context)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("sum", dtype) for dtype in [*FLOATS, *INTEGERS, torch.bool]),
        *((name, dtype) for name in ("mean", "argmax") for dtype in FLOATS[1:3]),
        ("amax", torch.float32),
        ("amax", torch.bool),
        ("amin", torch.float64),
        ("amin", torch.int16),
        ("argmax", torch.uint8),
        ("var_mean", torch.float64),
        ("logsumexp", torch.float32),
    ],
)
def test_random_views_dims_and_threads(name, dtype):
    rng, function, pool = (
        random.Random(f"{name}{dtype}"),
        getattr(rr, name),
        values((60_010,), dtype),
    )
    for _ in range(60):
        x = launches.random_view(rng, pool)
        dims = launches.random_dims(rng, x)
        torch.set_num_threads(rng.choice([1, 2, 3]))
        options = {"correction": 0} if name == "var_mean" else {}
        expected = function(x, dims, backend="reference", **options)
        assert_same_bits(function(x, dims, **options), expected, f"{x.shape} {x.stride()} {dims}")


@pytest.mark.parametrize("form", ["whole", "emitting", "consuming"])
def test_random_launches_with_two_inputs_and_outputs(form):
    program = launches.scramble()
    program, rng = getattr(program, form, program), random.Random(form)
    for _ in range(300):
        torch.set_num_threads(rng.choice([1, 2, 3]))
        check(CPU, *launches.random_launch(rng, program))


@pytest.mark.parametrize("seed", range(2))
def test_transposed_views_with_long_lines(seed):
    rng = random.Random(seed)
    program = [launches.scramble(), program_for(defs.SUM, torch.float32)][seed]
    for _ in range(25):
        shape = (rng.randint(1, 3), rng.randint(1, 3), rng.randint(520, 2100), rng.randint(2, 40))
        inputs = [values(shape, dtype)[:, :, 1:].permute(0, 3, 1, 2) for dtype in program.inputs]
        dims = rng.choice([(1, 2, 3), (0, 1, 2, 3), (1, 3)])
        outputs = launches.outputs_for(program, inputs[0].shape, dims)
        launch = Launch.over(program, inputs, outputs, dims, index_base=7)
        assert tiling.Tiler(launch, CPU.target.vector).tile(2).prefold
        torch.set_num_threads(rng.choice([1, 2, 3]))
        check(GENERAL, launch, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_short_row_length(dtype):
    pool = values((37 * 300,), dtype)
    for length in range(1, 300):
        x = pool[: 37 * length].view(37, length)
        launch = Launch.over(program_for(defs.SUM, dtype), [x], [x.new_empty(37)], [1])
        check(CPU, launch, [x])
        check(GENERAL, launch, [x])


def test_the_native_push_equals_the_default_one():
    program, rng = launches.scramble().emitting, random.Random(0)
    for _ in range(40):
        origin = position = rng.choice([0, rng.randrange(2**40)])
        width = rng.choice([1, 3, 20])
        stacks = [[torch.zeros(48, width, dtype=d) for d in program.outputs] for _ in range(2)]
        for _ in range(3):
            length = rng.choice([1, rng.randint(1, 200), rng.randint(1, 60_000 // width)])
            inputs = [values((length, width), dtype, length) for dtype in program.inputs]
            launch = Launch.over(program, inputs, [field[0] for field in stacks[0]], [0])
            most = rng.choice([length, rng.randint(length, 2 * length)])
            launch = dataclasses.replace(launch, shape=(most, width), stop=most, count=most)
            torch.set_num_threads(rng.choice([1, 2, 3]))
            CPU.prepare_push(launch)(inputs, stacks[0], origin, position, length)
            Backend.prepare_push(REFERENCE, launch)(inputs, stacks[1], origin, position, length)
            position += length
            held = len(aligned_blocks(origin, position))
            assert_same_bits(*([field[:held] for field in stack] for stack in stacks))


@dataclasses.dataclass(frozen=True)
class Lanes(Target):
    """LLVM splits a vector that is wider than the registers."""

    vector: int = 0


def test_the_other_vector_width():
    backend, rng = GeneralWalk(), random.Random(0)
    (other,) = set(tiling.READING) - {jit.host().vector}
    backend.target = Lanes(*dataclasses.astuple(jit.host()), other)
    for program in [program_for(defs.SUM, torch.bfloat16), launches.scramble()]:
        for _ in range(100):
            check(backend, *launches.random_launch(rng, program))


@pytest.mark.slow
@pytest.mark.skipif(not jit.host().has("avx2"), reason="needs an x86-64 processor with AVX2")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx2,+f16c"), ("x86-64", "")])
def test_older_instruction_sets(cpu, features):
    backend, rng = CpuBackend(), random.Random(cpu)
    backend.target = dataclasses.replace(jit.host(), cpu=cpu, features=features)
    sums = [program_for(defs.SUM, dtype) for dtype in FLOATS]
    for program in [*sums, program_for(defs.ARGMAX, torch.float32), launches.scramble()]:
        for _ in range(30):
            launch, inputs = launches.random_launch(rng, program, most=20_000)
            if not tiling.Tiler(launch, 8).is_transposed or program is sums[2]:
                check(backend, launch, inputs)
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)[:, None]
    check(backend, Launch.over(sums[0], [halves], [halves[:, 0]], [1]), [halves])


@pytest.mark.parametrize("runs", [(2, 3), (4, 4), (7, 7), (9, 15)])
def test_short_runs_are_grouped_across_their_ends(runs):
    x = values((runs[0], 3, runs[1], 203))
    assert_same_bits(rr.sum(x, (0, 2)), rr.sum(x, (0, 2), backend="reference"))
