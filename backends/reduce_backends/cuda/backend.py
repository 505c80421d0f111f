"""The host side that a GPU and the simulator share: variants, scratch and the order of passes."""

from __future__ import annotations

import abc
import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from reduce_backends.cuda.passes import Pass, Schedule
from reduce_backends.cuda.tiling import VECTOR_BYTES, Gpu
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Backend, Kernel, Launch, Split, Tensors

#: `grid(programs, stream, arguments)` starts one grid of a kernel.
Grid: TypeAlias = Callable[[int, Any, tuple[Any, ...]], None]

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
    install = "pip install 'reduce-runtime[triton]'"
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
    def load(self, variant: Variant, device: torch.device) -> Grid:
        """Compile a variant, or find it compiled."""

    @abc.abstractmethod
    def bind(self, run: Run, device: torch.device) -> Kernel:
        """Call `run` with the device current, and with its stream."""

    def allocate(self, size: int, device: torch.device, stream: Any) -> torch.Tensor:
        """Scratch. torch reuses it only in the stream's order, so it may be dropped at once."""
        return torch.empty(size, dtype=torch.uint8, device=device)

    def split(self, launch: Launch) -> Split:
        work = Schedule(launch, self.gpu(launch), aligned=True)
        return Split(work.split.block, work.split.blocks, work.scratch_bytes)

    def prepare(self, launch: Launch) -> Kernel:
        gpu, device, allocate = self.gpu(launch), launch.device, self.allocate

        @functools.cache
        def loaded(aligned: bool) -> tuple[int, list[tuple[Pass, Grid]]]:
            work = Schedule(launch, gpu, aligned)
            return work.scratch_bytes, [(p, self.load(p.variant, device)) for p in work.passes]

        def run(inputs: Tensors, outputs: Tensors, stream: Any) -> None:
            sources, misaligned = tuple([input.data_ptr() for input in inputs]), 0
            for source in sources:
                misaligned |= source % VECTOR_BYTES
            scratch_bytes, passes = loaded(not misaligned)
            if scratch_bytes:
                scratch = allocate(scratch_bytes, device, stream)
                base = scratch.data_ptr()
            for one, grid in passes:
                if one.fields:
                    targets = tuple([base + field for field in one.fields])
                else:
                    targets = tuple([output.data_ptr() for output in outputs])
                for first in range(0, one.programs, gpu.grid):
                    programs = min(gpu.grid, one.programs - first)
                    grid(programs, stream, (sources, targets, first, *one.arguments))
                sources = targets

        return self.bind(run, device)
