"""`cuda`, which runs Triton kernels on NVIDIA GPUs, and `cuda-sim`, which interprets them.

Every program loads every plugin, so the three modules imported here put off their own imports.
"""

from reduce_backends.cuda.device import CudaBackend
from reduce_backends.cuda.simulator import CudaSimBackend
from reduce_runtime.plugin import Backend, hookimpl


@hookimpl
def reduce_runtime_backends() -> list[Backend]:
    return [CudaBackend(), CudaSimBackend()]
