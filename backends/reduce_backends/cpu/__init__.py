"""The `cpu` backend: LLVM code with explicit vectors, on torch's thread pool."""

from reduce_backends.cpu.backend import CpuBackend
from reduce_runtime.plugin import Backend, hookimpl


@hookimpl
def reduce_runtime_backends() -> list[Backend]:
    return [CpuBackend()]
