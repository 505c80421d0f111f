"""Shared by the tests of the Ascend backend and of its kernels."""

import torch

import reduce_runtime as rr
from helpers import assert_same_bits
from reduce_backends.ascend.sim import ModelBackend
from reduce_backends.ascend.tiling import Chip
from reduce_conformance.reference import ReferenceBackend
from reduce_runtime.plugin import Launch

ATLAS_A2 = Chip(cores=40)

#: Any change of order, of a count, of an index or of an input changes the result.
FINGERPRINT = rr.Reduction(
    identity=(0, 0),
    lift=lambda x, y, index: (x.to(torch.int64) + (y << 20), index.to(torch.int64)),
    combine=lambda a, b, na, nb: (
        (a[0] ^ a[0] >> 29) * 0x1E3779B97F4A7C15 + b[0] + na * 3 + nb * 7,
        a[1] * 3 + b[1],
    ),
    finish=lambda state, count: (state[0] + count, state[1], state[0] >> 8, state[0] >> 16),
    result_dtype=(torch.int64, torch.int32, torch.int16, torch.uint8),
)


def results(backend, program, inputs, dims, spacing=1, **launch):
    """The outputs of one launch; each lies `spacing` elements from the next."""
    shape = [size for dim, size in enumerate(inputs[0].shape) if dim not in dims]
    whole = [torch.full((*shape, spacing), 1, dtype=dtype) for dtype in program.outputs]
    outputs = [x[..., 0] for x in whole]
    backend.prepare(Launch.over(program, inputs, outputs, dims, **launch))(inputs, outputs)
    assert all((x[..., 1:] == 1).all() for x in whole), "a store reached between the outputs"
    return outputs


def check(backend, program, inputs, dims, **launch):
    assert_same_bits(
        results(backend, program, inputs, dims, **launch),
        results(ReferenceBackend(), program, inputs, dims, **launch),
        f"{[(x.shape, x.stride()) for x in inputs]} over {dims} with {launch}",
    )


class Counting(ModelBackend):
    """Keeps the model's counts of each launch."""

    def __init__(self, chip):
        super().__init__(chip)
        self.launches = []

    def record(self, counts):
        self.launches.append(counts)
