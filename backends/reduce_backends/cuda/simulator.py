"""`cuda-sim`: the GPU's kernel and host code on CPU tensors, under Triton's interpreter."""

from __future__ import annotations

from typing import Any

import torch

from reduce_backends.common.stages import Addresses, Run, Start
from reduce_backends.cuda.backend import TritonBackend, triton_missing
from reduce_backends.cuda.tiling import TINY, Gpu
from reduce_backends.cuda.work import Work
from reduce_backends.cuda.worker import Memory, interpreter
from reduce_kernels.triton import _private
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
        return {"device": "Triton's interpreter", "triton": _private.version()}

    def gpu(self, launch: Launch) -> Gpu:
        tiny = launch.length * launch.plan.outputs <= _MOST_ELEMENTS_FOR_TINY
        return TINY if tiny else Gpu(multiprocessors=1)

    def load(
        self, variant: Variant, device: torch.device, programs: int, arguments: tuple[Any, ...]
    ) -> Start:
        def start(inputs: Addresses, outputs: Addresses, memory: Memory) -> None:
            interpreter.run((variant, programs, (inputs, outputs, *arguments)), memory)

        return start

    def allocate(self, size: int, device: torch.device, stream: Memory) -> torch.Tensor:
        return stream.allocate(size)

    def bind(self, run: Run, work: Work) -> Kernel:
        return lambda inputs, outputs: run(inputs, outputs, Memory(work, inputs, outputs))
