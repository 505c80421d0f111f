"""`cuda`: compiling for a GPU and launching on it."""

from __future__ import annotations

import functools
from typing import Any

import torch

from reduce_backends.cuda.backend import Grid, Run, TritonBackend, triton_missing, triton_version
from reduce_backends.cuda.tiling import Gpu
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Kernel, Launch, Limits, Program, Tensors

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
def _load(variant: Variant, device: torch.device) -> Any:
    """Kept for good: Triton unloads a dropped kernel, which a CUDA graph may still hold."""
    from reduce_kernels.triton.build import compile_variant

    compiled = compile_variant(variant, _capability(device))
    compiled._init_handles()  # loads it on the current device
    return compiled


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
        import triton

        if triton.knobs.runtime.interpret:
            return "TRITON_INTERPRET is set, so Triton will not compile"
        triton.runtime.driver.active  # noqa: B018 - raises if Triton cannot build its C launcher
        return None

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        if _capability(device) < _OLDEST_CAPABILITY:
            return f"it needs compute capability 8.0, and {device} has {_capability(device) / 10}"
        return super().unsupported(program, device)

    def limits(self, device: torch.device) -> Limits:
        return _gpu(device).limits

    def describe(self, device: torch.device) -> dict[str, str]:
        return {
            "device": torch.cuda.get_device_properties(device).name,
            "capability": str(_capability(device) / 10),
            "cuda": str(torch.version.cuda),
            "triton": triton_version(),
        }

    def gpu(self, launch: Launch) -> Gpu:
        return _gpu(launch.device)

    def grid(
        self, variant: Variant, device: torch.device, programs: int, arguments: tuple[Any, ...]
    ) -> Grid:
        """Calls the launcher as torch.compile does; `kernel[grid]` would specialise every call."""
        compiled = _load(variant, device)
        launcher = compiled.run
        kernel = (compiled.function, compiled.packed_metadata, None, None, None)  # and no hooks
        rest = (*arguments, None, None)  # the constexprs have places, but no values

        def grid(inputs: tuple[int, ...], outputs: tuple[int, ...], stream: Any) -> None:
            launcher(programs, 1, 1, stream, *kernel, inputs, outputs, *rest)

        return grid

    def bind(self, run: Run, device: torch.device) -> Kernel:
        current_device = torch.cuda.current_device
        # torch.cuda.current_stream builds an object, at several microseconds.
        current_stream = torch._C._cuda_getCurrentRawStream
        index = device.index

        def kernel(inputs: Tensors, outputs: Tensors) -> None:
            if current_device() == index:
                run(inputs, outputs, current_stream(index))
            else:
                with torch.cuda.device(index):
                    run(inputs, outputs, current_stream(index))

        return kernel
