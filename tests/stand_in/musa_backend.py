"""`musa`, without the SDK."""

import ctypes

from reduce_backends.musa.backend import MusaBackend
from reduce_backends.musa.sim import EmulatorBackend
from stand_in import backends


@backends.computed
class Backend(backends.Built, MusaBackend):
    emulator = EmulatorBackend()

    def emulate(self, entry, arguments):
        entry(arguments, ctypes.addressof(self.emulator.streams[0]))
