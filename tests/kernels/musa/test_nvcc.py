"""The kernels through a real GPU compiler. Nothing here runs them."""

import re
import shutil

import pytest
import torch

import definitions as builtin
from musa_helpers import FINGERPRINT, SUM, run, shape_only
from patterns import AFFINE, MATMUL, PRODUCT
from reduce_backends.common.launcher import LaunchError
from reduce_backends.common.toolchain import BuildError
from reduce_backends.musa.backend import NvccBackend
from reduce_backends.musa.tiling import Card, tile
from reduce_kernels.musa import source
from reduce_runtime.plugin import Launch, Reduction, program_for, scalar
from run_time_values import MIXED

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")

H100 = Card(multiprocessors=132)
STRICT = "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error"
# ptxas may still fuse an add or a multiply that names no rounding.
INEXACT = r"\b(?:fma|mad)\.\S*f(?:32|64)|\b(?:add|sub|mul)\.f(?:32|64)|\.approx|\.full|\.ftz"
VARIANCE = program_for(builtin.VAR_MEAN, torch.float64)

PROGRAMS = {
    "sum": SUM,
    "sum merge": SUM.consuming,
    "sum bfloat16": program_for(builtin.SUM, torch.bfloat16),
    "sum int8": program_for(builtin.SUM, torch.int8),
    "any": program_for(builtin.ANY, torch.bool),
    "max float16": program_for(builtin.MAX, torch.float16),
    "std": program_for(builtin.STD, torch.float32),
    "var_mean float64": VARIANCE,
    "logsumexp": program_for(builtin.LOGSUMEXP, torch.float32),
    "vecdot complex64": program_for(builtin.VECDOT, torch.complex64, torch.complex64),
    "custom merge": program_for(FINGERPRINT, torch.int32).consuming,
}


def build(program, dims, *flags):
    """What the backend's own command line gives with `flags` in the place of `-shared`."""
    x = torch.empty(16, 512, 1024, device="meta")
    return build_launch(shape_only(program, x, dims), *flags)


def build_launch(launch, *flags):
    program, variant = launch.program, tile(launch, H100).variant
    backend = NvccBackend()
    arguments = [argument for argument in backend.arguments(9, 0) if argument != "-shared"]
    files = source.sources(program, variant)
    return backend.compiler.build([*arguments, *flags], files)


def assemble(ptx):
    nvcc = NvccBackend().compiler
    return nvcc.build(["kernel.ptx", "-arch=sm_90", "-cubin", STRICT], {"kernel.ptx": ptx})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dims"),
    [(name, dims) for name in PROGRAMS for dims in ([2], [1])] + [("sum", [0, 2])],
    ids=str,
)
def test_no_contraction_atomics_or_spills(name, dims):
    ptx = build(PROGRAMS[name], dims, "-ptx").decode()
    assert not re.findall(INEXACT, ptx)
    assert not re.findall(r"\b(?:atom|red)\.", ptx)
    assert assemble(ptx).startswith(b"\x7fELF")
    if name in ("sum", "sum bfloat16"):
        assert len(re.findall(r"ld\.global\S*\.(?:v4\..32|v2\..64)", ptx)) == source.LOADS


def broadcast(program, shapes, dims):
    inputs = torch.broadcast_tensors(*(torch.empty(shape, device="meta") for shape in shapes))
    out = inputs[0].sum(dims) if dims else inputs[0].contiguous()
    return Launch.over(program, inputs, [out] * len(program.outputs), dims)


MAX_PLUS = Reduction(identity=0, lift=lambda a, b: a + b, combine=scalar.maximum)
MATRICES = [(512, 1, 1024), (768, 1024)]
PATTERNS = {
    "matmul": (MATMUL, MATRICES, [2]),
    "matmul float64": (program_for(PRODUCT, *[torch.float64] * 2), MATRICES, [2]),
    "max-plus": (program_for(MAX_PLUS, *[torch.float32] * 2), MATRICES, [2]),
    "map": (AFFINE, [(512, 768), (512, 1), (768,)], []),
    "offsets": (MIXED, [(512, 768), (512, 768), (768,)], []),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_contractions_and_maps_are_exact_and_do_not_spill(name):
    launch = broadcast(*PATTERNS[name])
    assert tile(launch, H100).variant.skeleton == ("contraction" if launch.dims else "map")
    ptx = build_launch(launch, "-ptx").decode()
    assert not re.findall(INEXACT, ptx)
    assert assemble(ptx).startswith(b"\x7fELF")
    if name == "map":
        wide = re.findall(r"(ld|st)\.global\S*\.(?:v4\..32|v2\..64)", ptx)
        assert wide == ["ld", "ld", "st"]


def test_the_checks_can_fail():
    assert re.findall(INEXACT, build(VARIANCE, [1], "-ptx", "--fmad=true").decode())
    ptx = build(VARIANCE, [1], "-ptx").decode()
    with pytest.raises(BuildError, match="spill"):
        assemble(ptx.replace(".maxntid 256", ".maxnreg 24\n//"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the launch would succeed")
@pytest.mark.slow
def test_the_library_loads_and_gives_the_runtimes_own_error():
    class NoCard(NvccBackend):
        def card(self, device):
            return H100

        def load(self, sources, device):
            return self.compiler.load(self.arguments(9, 0), sources)

        def queue(self, entry, arguments, stream):
            entry(arguments, stream)

        def prepare(self, launch):
            return lambda inputs, outputs: self.compile(launch)(inputs, outputs, 0, ())

    with pytest.raises(LaunchError, match=r"'musa-nvcc' failed to launch, .*(driver|device)"):
        run(NoCard(), SUM, [torch.ones(4, 100)], [1])
