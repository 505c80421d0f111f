"""The CPU's walks for scans, masks and groups, against the compositions on the reference."""

import itertools
import random
import re

import pytest
import torch

from guard_pages import GuardedWorkspace, guarded
from helpers import assert_same_bits, slow_except, values
from reduce_backends.cpu import jit, native, sequences
from reduce_kernels.llvm.sequences.tiles import Form
from reduce_kernels.llvm.target import Target
from reduce_runtime._ops.core.reduction_op import REDUCTIONS
from reduce_runtime._runtime import registry
from reduce_runtime.plugin import Groups, Launch, program_for
from sequences import PROGRAMS, grouped, masked, over, scanned

SHAPES = [(1,), (70,), (4099,), (3, 2500), (40, 3), (130, 19), (2, 65, 35), (5, 1, 16), (9, 300)]


@pytest.fixture(params=slow_except(["hash", "mean", "sum-8"], "mean"))
def program(request, monkeypatch):
    """Small inputs are cut as large ones are. A name that ends in 8 runs with 8 lanes.

    The workspace, like each input, ends where unreadable memory begins.
    """
    name, _, lanes = request.param.partition("-")
    monkeypatch.setattr(sequences, "_TASK", 64)
    monkeypatch.setattr(native, "KEPT_BYTES", 0)
    monkeypatch.setattr(native, "Workspace", GuardedWorkspace)
    if lanes:
        if not (jit.host().has("avx2") and jit.host().vector == 16):
            pytest.skip("this processor has one width")
        narrow = Target(jit.host().triple, "haswell", "+avx2,+f16c")
        monkeypatch.setattr(registry.find("cpu"), "target", narrow)
    yield PROGRAMS[name]


def inputs(program):
    """Each shape along each dim, dense or with gaps, on one thread or three."""
    rng = random.Random(0)
    for shape in SHAPES:
        for dim in range(len(shape)):
            gap = rng.choice([1, 1, 1, 2])
            torch.set_num_threads(1 if rng.random() < 0.3 else 3)
            yield rng, guarded(values((*shape, gap), program.inputs[0])[..., 0]), dim


def agree(run, program, x, *arguments):
    got, want = (run(backend, program, x, *arguments) for backend in ("cpu", "reference"))
    assert_same_bits(got, want, f"{x.shape} {x.stride()} {arguments}")


def test_scans(program):
    for rng, x, dim in inputs(program):
        for position in {0, rng.randrange(x.shape[dim]), (x.shape[dim] - 1) & 2048}:
            agree(scanned, program, x, dim, position)
        agree(scanned, program, x, dim, 0, True)


def test_masks(program):
    for rng, x, dim in inputs(program):
        for share in (0, 0.002, 0.5, 1):
            sizes = [n if d == dim or rng.random() < 0.7 else 1 for d, n in enumerate(x.shape)]
            mask = values(sizes, torch.uint8, 1).int() < 256 * share
            agree(
                masked, program, x, guarded(mask), tuple({dim, 0} if rng.random() < 0.3 else {dim})
            )


def test_groups(program):
    for rng, x, dim in inputs(program):
        for size, most in ((1, 0), (3, 2), (40, 20), (300, 299)):
            sizes = [n if d == dim or rng.random() < 0.3 else 1 for d, n in enumerate(x.shape)]
            keys = values(sizes, torch.uint8, 1).int().clamp(max=most)
            agree(grouped, program, x, guarded(keys.long() if size > 1 else keys), size, dim)


@pytest.fixture
def workspaces(monkeypatch):
    """The sizes that kernels ask for. None is compiled or run."""
    sizes = []
    monkeypatch.setattr(jit, "address", lambda *_: 0)
    monkeypatch.setattr(native.Table, "bind", lambda table: sizes.append(table.workspace_bytes))
    return sizes


@pytest.mark.parametrize("name", ["sum", "var_mean", "argmax"])
def test_a_mask_takes_a_hundredth_of_the_input_and_a_mebibyte_a_thread(name, workspaces):
    program = program_for(REDUCTIONS[name].reduction, torch.bfloat16)
    for shape, dims, flipped in itertools.product(
        [(1, 2**30), (2**29, 2), (2**24, 64), (2**15, 2**15)], [(0,), (1,), (0, 1)], (False, True)
    ):
        x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        x = x.T if flipped else x
        if x.numel() > x.sum(dims).numel():
            launch = Launch.over(program, [x], [x.sum(dims)] * len(program.outputs), dims)
            registry.find("cpu").prepare_groups(Groups(launch, x.stride()))
            assert workspaces.pop() <= x.nbytes // 100 + torch.get_num_threads() * 2**20


@pytest.mark.parametrize("size", [2, 1000, 10**6])
@pytest.mark.parametrize("width", [1, 64])
def test_scratch_grows_with_groups_plus_elements(size, width, workspaces):
    x, y = (torch.empty(n, width, device="meta") for n in (10**6, size))
    groups = Groups(over(PROGRAMS["sum"], x, [y], (0,)), (1, 0), torch.int64, size)
    registry.find("cpu").prepare_groups(groups)
    assert workspaces.pop() <= 8 * len(x) + 16 * size + torch.get_num_threads() * 2**20


@pytest.mark.parametrize("across", [False, True])
def test_the_walks_compile_for_arm(across):
    target, floats = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), torch.float32
    for walk, dtypes in [
        (sequences.scan, (floats, floats, torch.uint8)),
        (sequences.masked, (floats, torch.bool, floats)),
        (sequences.grouped, (floats, torch.int64, floats)),
    ]:
        module = jit.parse(walk, target, PROGRAMS["sum"], Form(across, dtypes, (1, 1, None)))
        assert re.search(r"fadd\s+v\d+\.4s", jit.machine(target).emit_assembly(module))
