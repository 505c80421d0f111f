"""Shared by the tests of the MUSA kernels, their host and the self-test."""

import torch

from helpers import assert_same_bits
from reduce_backends.musa.sim import EmulatorBackend
from reduce_conformance.reference import ReferenceBackend
from reduce_runtime.plugin import Launch, Reduction, program_for

SUM = program_for(Reduction(identity=0, combine=lambda a, b: a + b), torch.float32)

#: Neither commutes nor associates, and shows every element, index and count.
FINGERPRINT = Reduction(
    name="fingerprint",
    identity=(0, 0),
    lift=lambda x, index: (x * 7919 + index.to(torch.int64), x.to(torch.int32)),
    combine=lambda a, b, na, nb: (a[0] * 1000003 + b[0] * 31 + na * 17 + nb, a[1] * 3 - b[1]),
    finish=lambda state, count: (state[0] + count, state[1]),
)


class Planted(EmulatorBackend):
    """The emulator, on source in which `old` is replaced by `new`."""

    def __init__(self, old, new):
        super().__init__()
        self.old, self.new, self.planted = old, new, False

    def load(self, sources, device):
        changed = {name: text.replace(self.old, self.new) for name, text in sources.items()}
        self.planted |= changed != sources
        return super().load(changed, device)


def _outputs(program, x, dims):
    kept = [size for dim, size in enumerate(x.shape) if dim not in dims]
    return [torch.zeros(kept, dtype=dtype, device=x.device) for dtype in program.outputs]


def shape_only(program, x, dims):
    """The launch whose inputs are all laid out as the meta tensor `x` is."""
    return Launch.over(program, [x] * len(program.inputs), _outputs(program, x, dims), dims)


def run(backend, program, inputs, dims, **options):
    outputs = _outputs(program, inputs[0], dims)
    backend.prepare(Launch.over(program, inputs, outputs, dims, **options))(inputs, outputs)
    return tuple(outputs)


def check(backend, program, inputs, dims, **options):
    assert_same_bits(
        run(backend, program, inputs, dims, **options),
        run(ReferenceBackend(), program, inputs, dims, **options),
        f"{inputs[0].shape} with strides {inputs[0].stride()} over {dims}, {options}",
    )
