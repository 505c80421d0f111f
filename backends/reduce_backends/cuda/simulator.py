"""`cuda-sim`: the GPU's kernel and host code on CPU tensors, under Triton's interpreter."""

from __future__ import annotations

from typing import Any

import torch

from reduce_backends.cuda.backend import Grid, Run, TritonBackend, triton_missing, triton_version
from reduce_backends.cuda.tiling import TINY, Gpu
from reduce_backends.cuda.worker import Memory, interpreter
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Kernel, Launch, Limits

# The interpreter's cost is per operation, not per element, so larger inputs get a real GPU's tiles.
_MOST_ELEMENTS_FOR_TINY = 320


class CudaSimBackend(TritonBackend):
    """In place of a stream, its grids are handed the memory that they may touch."""

    name = "cuda-sim"
    device_type = "cpu"
    kind = "emulation"

    def probe(self) -> str | None:
        return triton_missing()

    def limits(self, device: torch.device) -> Limits:
        return TINY.limits

    def describe(self, device: torch.device) -> dict[str, str]:
        return {"device": "Triton's interpreter", "triton": triton_version()}

    def gpu(self, launch: Launch) -> Gpu:
        tiny = launch.length * launch.plan.outputs <= _MOST_ELEMENTS_FOR_TINY
        return TINY if tiny else Gpu(multiprocessors=1)

    def grid(
        self, variant: Variant, device: torch.device, programs: int, arguments: tuple[Any, ...]
    ) -> Grid:
        def grid(inputs: tuple[int, ...], outputs: tuple[int, ...], memory: Memory) -> None:
            interpreter.run((variant, programs, (inputs, outputs, *arguments)), memory)

        return grid

    def allocate(self, size: int, device: torch.device, stream: Memory) -> torch.Tensor:
        """Poisoned, so that a state that no program wrote shows."""
        stream.scratch.append(super().allocate(size, device, stream).fill_(0x7B))
        return stream.scratch[-1]

    def bind(self, run: Run, device: torch.device) -> Kernel:
        return lambda inputs, outputs: run(inputs, outputs, Memory(inputs, outputs))
