"""The host side that a GPU and the simulator share: variants, scratch and the order of passes."""

from __future__ import annotations

import abc
import functools
import importlib.metadata
import importlib.util
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from reduce_backends.cuda.passes import Pass, Schedule
from reduce_backends.cuda.tiling import VECTOR_BYTES, Gpu
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Backend, Kernel, Launch, Split, Tensors

#: `grid(inputs, outputs, stream)` starts one grid of a kernel on these addresses.
Grid: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], Any], None]

#: `run(inputs, outputs, stream)` starts every pass of a launch.
Run: TypeAlias = Callable[[Tensors, Tensors, Any], None]

_OLDEST_TRITON = (3, 6)


def triton_version() -> str:
    """Without importing it, which takes a second. Nightly torch ships it under another name."""
    for name in ("triton", "pytorch-triton"):
        for distribution in importlib.metadata.distributions(name=name):
            return distribution.version
    return "unknown"


def triton_missing() -> str | None:
    install = "pip install 'triton>=3.6'"
    if importlib.util.find_spec("triton") is None:
        return f"triton is not installed ({install})"
    version = triton_version()
    if version != "unknown" and tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        return f"triton {version} is older than 3.6, which comes with torch 2.11 ({install})"
    return None


class TritonBackend(Backend):
    api_version = 1

    @abc.abstractmethod
    def gpu(self, launch: Launch) -> Gpu:
        """The numbers to tile this launch by."""

    @abc.abstractmethod
    def grid(
        self, variant: Variant, device: torch.device, programs: int, arguments: tuple[Any, ...]
    ) -> Grid:
        """Compile a variant, or find it compiled, and fix all its arguments but the addresses."""

    @abc.abstractmethod
    def bind(self, run: Run, device: torch.device) -> Kernel:
        """Call `run` with the device current, and with its stream."""

    def allocate(self, size: int, device: torch.device, stream: Any) -> torch.Tensor:
        """Scratch. torch reuses it only in the stream's order, so it may be dropped at once."""
        return torch.empty(size, dtype=torch.uint8, device=device)

    def split(self, launch: Launch) -> Split:
        work = Schedule(launch, self.gpu(launch), aligned=True)
        return Split(work.split.block, work.split.blocks, work.scratch.size)

    def prepare(self, launch: Launch) -> Kernel:
        gpu, device, allocate = self.gpu(launch), launch.device, self.allocate
        address = torch.Tensor.data_ptr

        @functools.cache
        def loaded(aligned: bool) -> tuple[int, list[tuple[tuple[int, ...], list[Grid]]]]:
            work = Schedule(launch, gpu, aligned)
            return work.scratch.size, [(one.fields, grids(one)) for one in work.passes]

        def grids(one: Pass) -> list[Grid]:
            return [
                self.grid(one.variant, device, min(gpu.grid, one.programs - n), (n, *one.arguments))
                for n in range(0, one.programs, gpu.grid)
            ]

        def run(inputs: Tensors, outputs: Tensors, stream: Any) -> None:
            sources = tuple(map(address, inputs))
            scratch_bytes, passes = loaded(not math.gcd(*sources) % VECTOR_BYTES)
            if scratch_bytes:
                scratch = allocate(scratch_bytes, device, stream)
                base = address(scratch)
            for fields, pass_grids in passes:
                targets = tuple(map(base.__add__, fields) if fields else map(address, outputs))
                for grid in pass_grids:
                    grid(sources, targets, stream)
                sources = targets

        return self.bind(run, device)
