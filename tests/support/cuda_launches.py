"""Programs and launches for the CUDA backend's tests."""

import contextlib
from unittest import mock

import torch

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_backends.cuda.grids import launch_stages
from reduce_backends.cuda.job import Job
from reduce_backends.cuda.sim import CudaSimBackend
from reduce_backends.cuda.tiling import Gpu
from reduce_conformance.reference import ReferenceBackend
from reduce_runtime._runtime import registry
from reduce_runtime.plugin import Launch, program_for


def _mix(a, b, na, nb, salt):
    return (
        a[0] * 0.75 - b[0] * salt,
        a[1] * 3 + b[1] * 5 + na * 7 + nb * nb + b[2].to(torch.int64),
        a[2],
    )


#: Neither commutes nor associates, and shows any wrong operand, count, index or parameter.
WITNESS = rr.Reduction(
    name="witness",
    identity=(0, 0, 0),
    lift=lambda x, index: (x, 1, index),
    combine=_mix,
    finish=lambda state, count: (state[0], state[1] + count, state[2]),
    params=("salt",),
)
#: Likewise for two inputs.
PAIRS = rr.Reduction(
    name="pairs",
    identity=0,
    lift=lambda a, b, index: a * b + index.to(torch.int64).to(torch.float32),
    combine=lambda a, b, na, nb: a * 0.75 - b + (na * 3 + nb).to(torch.float32),
)
MINUS_A_HALF = 0xBF000000
H100 = Gpu(132)


def launch_of(program, inputs, dims, **options):
    """A launch, and outputs for it that start out poisoned."""
    shape = [size for dim, size in enumerate(inputs[0].shape) if dim not in dims]
    device = inputs[0].device
    outputs = [torch.full(shape, 77, device=device).to(dtype) for dtype in program.outputs]
    params = (MINUS_A_HALF,) * len(program.params)
    return Launch.over(program, inputs, outputs, dims, params=params, **options), outputs


def planned(reduction, dtype, shape, dims):
    """The launch for a contiguous tensor that is never allocated."""
    x = torch.empty(shape, dtype=dtype, device="meta")
    return launch_of(program_for(reduction, dtype), [x], dims)[0]


def grids(launch, gpu=H100, aligned=True):
    """The grid of each stage."""
    operands = len(launch.input_strides + launch.output_strides)
    stages, _ = launch_stages(Job.for_launch(launch, (aligned,) * operands), gpu)
    return [stage.tiling for stage in stages]


@contextlib.contextmanager
def using(backend):
    """Run the public functions on a backend that is not installed."""
    installed = (*registry.backends(), backend)
    with mock.patch.object(registry, "_installed", lambda: installed), rr.use_backend(backend.name):
        yield


class _Planner(CudaSimBackend):
    """Tiles for an H100, and lists the grids in place of running them."""

    name = "cuda-planner"

    def __init__(self):
        self.seen = []

    def probe(self):
        return None  # it needs no Triton

    def gpu(self, launch):
        return H100

    def allocate(self, size, device, stream):
        return torch.empty(size, dtype=torch.uint8)

    def _start(self, request, job, gpu):
        return lambda *_: self.seen.append(request)


_PLANNER = _Planner()


def started(function, *shapes, dtype=torch.float32, backward=False):
    """The grids that a call would start on an H100, or that its backward pass would."""
    inputs = [torch.empty(shape, dtype=dtype, requires_grad=backward) for shape in shapes]
    with using(_PLANNER):
        _PLANNER.seen = []
        result = function(*inputs)
        if backward:
            _PLANNER.seen = []
            torch.autograd.grad(result, inputs, torch.empty_like(result))
    return _PLANNER.seen


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    gradients = torch.autograd.grad(result, inputs, values(result.shape, result.dtype, seed=9))
    return [result.detach(), *gradients]


def assert_like_reference(kernel, launch, inputs, outputs):
    expected = [torch.empty_like(output) for output in outputs]
    ReferenceBackend().prepare(launch)(inputs, expected)
    kernel(inputs, outputs)
    assert_same_bits(outputs, expected, launch.plan)
