"""`cuda`: compiling for a GPU and launching on it."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch

from reduce_backends.common import progress
from reduce_backends.common.stages import Run
from reduce_backends.cuda.backend import INSTALL, TritonBackend, triton_missing
from reduce_backends.cuda.job import Job
from reduce_backends.cuda.tiling import Gpu
from reduce_kernels.triton import _private as triton_private
from reduce_kernels.triton.variant import Variant
from reduce_runtime import _private
from reduce_runtime.plugin import Kernel, Launch, Limits, Program, Tensors, Unsupported

# Triton supports nothing older, and nothing older has a maximum in which NaN wins.
_OLDEST_CAPABILITY = 80


@functools.cache
def _capability(device: torch.device) -> int:
    properties = torch.cuda.get_device_properties(device)
    return 10 * properties.major + properties.minor


@functools.cache
def _gpu(device: torch.device) -> Gpu:
    return Gpu(torch.cuda.get_device_properties(device).multi_processor_count)


@functools.cache
def _newer_assembler(capability: int) -> str | None:
    """A driver loads only code from an assembler of its own major version of CUDA, or an older."""
    assembler, driver = triton_private.get("get_ptxas")(capability).version, ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    if int(assembler.partition(".")[0]) <= driver.value // 1000:
        return None
    return (
        f"triton {triton_private.version()} assembles with CUDA {assembler}, and the driver is "
        f"for CUDA {driver.value // 1000} (update the driver, {INSTALL})"
    )


@functools.cache
def _load(variant: Variant, device: torch.device) -> tuple[Any, Any, tuple[Any, ...]]:
    """Kept for good: Triton unloads a dropped kernel, which a CUDA graph may still hold."""
    from triton import OutOfResources

    from reduce_kernels.triton.build import compile_variant

    with torch.cuda.device(device.index):
        with progress.compiling():
            compiled = compile_variant(variant, _capability(device))
        try:
            return compiled, *triton_private.load(compiled)
        except (RuntimeError, OutOfResources) as error:
            raise Unsupported.from_driver(f"the driver rejects its kernel: {error}") from error


class CudaBackend(TritonBackend):
    name = "cuda"
    device_type = "cuda"

    def probe(self) -> str | None:
        missing = [triton_missing()]
        if torch.version.cuda is None:
            missing.append(f"torch {torch.__version__} was built without CUDA")
        elif not torch.cuda.is_available():
            missing.append("torch finds no NVIDIA GPU and driver")
        if any(missing):
            return "; ".join(filter(None, missing))
        try:
            for name in triton_private.COMPILER | triton_private.DEVICE:
                triton_private.get(name)
            _private.cuda_raw_stream  # noqa: B018
        except (triton_private.MissingApi, _private.MissingApi) as error:
            return str(error)
        if triton_private.get("interpreting"):
            return "TRITON_INTERPRET is set, so Triton will not compile"
        triton_private.get("driver").active  # noqa: B018 - raises if it cannot build its C launcher
        return None

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        if _capability(device) < _OLDEST_CAPABILITY:
            return f"it needs compute capability 8.0, and {device} has {_capability(device) / 10}"
        return _newer_assembler(_capability(device)) or super().unsupported(program, device)

    def limits(self, device: torch.device) -> Limits:
        return _gpu(device).limits

    def describe(self, device: torch.device) -> dict[str, str]:
        return {
            "device": torch.cuda.get_device_properties(device).name,
            "capability": str(_capability(device) / 10),
            "cuda": str(torch.version.cuda),
            "triton": triton_private.version(),
        }

    def gpu(self, launch: Launch) -> Gpu:
        return _gpu(launch.device)

    def load(self, variant: Variant, device: torch.device) -> tuple[Any, tuple[Any, ...]]:
        return _load(variant, device)[1:]

    def bind(self, run: Run, job: Job) -> Kernel:
        current_device = torch.cuda.current_device
        # torch.cuda.current_stream builds an object, at several microseconds.
        current_stream = _private.cuda_raw_stream
        index = job.device.index

        def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
            if current_device() == index:
                run(inputs, outputs, current_stream(index), params)
            else:
                with torch.cuda.device(index):
                    run(inputs, outputs, current_stream(index), params)

        return kernel
