"""Moore Threads GPUs: one kernel source, built by mcc, by the host's compiler or by nvcc."""

from reduce_backends.musa.emulator import EmulatorBackend
from reduce_backends.musa.gpu import MusaBackend, NvccBackend
from reduce_runtime.plugin import Backend, hookimpl


@hookimpl
def reduce_runtime_backends() -> list[Backend]:
    return [MusaBackend(), EmulatorBackend(), NvccBackend()]
