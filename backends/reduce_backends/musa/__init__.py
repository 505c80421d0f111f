"""Moore Threads GPUs: one kernel source, built by mcc, by the host's compiler or by nvcc."""

from reduce_backends.common.deferred import Deferred
from reduce_runtime.plugin import Backend, hookimpl


@hookimpl
def reduce_runtime_backends() -> list[Backend]:
    return [
        Deferred("musa", "musa", "hardware", f"{__name__}.backend:MusaBackend"),
        Deferred("musa-sim", "cpu", "emulation", f"{__name__}.sim:EmulatorBackend"),
        # A real GPU, but only as a stand-in for a MUSA card, and so only when it is named.
        Deferred("musa-nvcc", "cuda", "emulation", f"{__name__}.backend:NvccBackend"),
    ]
