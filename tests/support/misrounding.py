"""A plugin of backends that each get last bits wrong in one program, forward or backward."""

import torch

from reduce_conformance.reference import ReferenceBackend
from reduce_runtime.plugin import hookimpl

FAULTS = [
    *("gelu", "gelu_backward-back", "layer_norm", "layer_norm-back", "linear-back"),
    *("_fused_adam", "normal"),
]


class Misrounding(ReferenceBackend):
    def __init__(self, name):
        self.name = name

    def prepare(self, launch):
        kernel = super().prepare(launch)

        def misround(inputs, outputs, *params):
            kernel(inputs, outputs, *params)
            name = launch.program.name + "-back" * bool(torch._C._current_autograd_node())
            if name == self.name and outputs[0].dtype is torch.float32:
                outputs[0].detach().view(torch.int32).numpy()[...] ^= 1

        return misround


@hookimpl
def reduce_runtime_backends():
    return list(map(Misrounding, FAULTS))
