"""`ascend`, without CANN."""

from reduce_backends.ascend.backend import AscendBackend
from reduce_backends.ascend.sim import ModelBackend
from reduce_backends.ascend.tiling import BUFFER_BYTES, Chip
from stand_in import backends, npu

_CHIP = Chip(npu.CHIP["vector_core_num"], BUFFER_BYTES)


@backends.computed
class Backend(backends.Built, AscendBackend):
    emulator = ModelBackend(_CHIP)

    def chip(self, device):
        return _CHIP

    def emulate(self, entry, arguments):
        self.emulator.queue(entry, arguments, [(0, 1 << 63, True)])
