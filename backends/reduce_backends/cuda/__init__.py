"""`cuda`, which runs Triton kernels on NVIDIA GPUs, and `cuda-sim`, which interprets them."""

from reduce_backends.common.deferred import Deferred
from reduce_runtime.plugin import Backend, hookimpl


@hookimpl
def reduce_runtime_backends() -> list[Backend]:
    return [
        Deferred("cuda", "cuda", "hardware", f"{__name__}.device:CudaBackend"),
        Deferred("cuda-sim", "cpu", "emulation", f"{__name__}.sim:CudaSimBackend"),
    ]
