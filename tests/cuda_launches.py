"""Programs and launches for the CUDA backend's tests."""

import torch

import reduce_runtime as rr
from helpers import assert_same_bits
from reduce_conformance.reference import ReferenceBackend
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
MINUS_A_HALF = 0xBF000000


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


def assert_like_reference(kernel, launch, inputs, outputs):
    expected = [torch.empty_like(output) for output in outputs]
    ReferenceBackend().prepare(launch)(inputs, expected)
    kernel(inputs, outputs)
    assert_same_bits(outputs, expected, launch.plan)
