"""`cuda`, without Triton's compiler and the driver."""

import functools

from reduce_backends.cuda import device
from stand_in import backends

device._newer_assembler = lambda capability: None


def _emulate(variant, programs, arguments):
    from reduce_backends.cuda import sim

    memory = sim.Memory.__new__(sim.Memory)
    memory._readable = memory._writable = [(0, 1 << 63)]
    sim.process.run((variant, programs, arguments[:-1]), memory)


@functools.cache
def _launcher(variant):
    backends.compile()

    def launcher(programs, y, z, stream, *arguments):
        backends.start(lambda: _emulate(variant, programs, arguments))

    return launcher


@backends.computed
class Backend(device.CudaBackend):
    def probe(self):
        return None

    def load(self, variant, device):
        return _launcher(variant), ()
