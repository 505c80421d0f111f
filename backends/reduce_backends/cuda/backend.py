"""The host side that a GPU and the simulator share: from grids to functions of tensors."""

from __future__ import annotations

import abc
import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from reduce_backends.common.stages import (
    Run,
    Scratch,
    Stage,
    StagedBackend,
    Start,
    Words,
    picking,
)
from reduce_backends.cuda.access import VECTOR_BYTES
from reduce_backends.cuda.grids import Grid, Request, Tiled, launch_stages, scan_grids, tile_chain
from reduce_backends.cuda.job import Job
from reduce_backends.cuda.tiling import Gpu
from reduce_kernels.triton import _private
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Chain, Kernel, Launch, Recipe, Scan, Tensors

#: Each CUDA build of torch pins a Triton whose assembler suits the drivers that it supports.
#: Triton 3.6 assembles with CUDA 12, which those of CUDA 13 load too.
INSTALL = (
    "use a CUDA build of torch 2.11 or later with the triton that it pins, "
    "or pip install 'triton==3.6.*'"
)

_address = torch.Tensor.data_ptr


def triton_missing() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return f"triton is not installed ({INSTALL})"
    version = _private.version()
    if version != "unknown" and tuple(map(int, version.split(".")[:2])) < (3, 6):
        return f"triton {version} is older than 3.6 ({INSTALL})"
    return None


def _by_alignment(prepare: Callable[[tuple[bool, ...]], Kernel]) -> Kernel:
    """Tile and compile for each pattern of aligned operands when it is first met."""
    usual: Kernel | None = None
    unusual: dict[tuple[bool, ...], Kernel] = {}

    def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
        nonlocal usual
        addresses = (*map(_address, inputs), *map(_address, outputs))
        if math.gcd(*addresses) % VECTOR_BYTES:
            if (aligned := tuple(not at % VECTOR_BYTES for at in addresses)) not in unusual:
                unusual[aligned] = prepare(aligned)
            return unusual[aligned](inputs, outputs, *params)
        usual = usual or prepare((True,) * len(addresses))
        return usual(inputs, outputs, *params)

    return kernel


class TritonBackend(StagedBackend):
    """Its kernels take only addresses from their tensors."""

    maps_in_place = True

    @abc.abstractmethod
    def gpu(self, launch: Launch) -> Gpu:
        """The numbers to tile this launch by."""

    @abc.abstractmethod
    def load(self, variant: Variant, device: torch.device) -> tuple[Any, tuple[Any, ...]]:
        """Compile a variant, or find it compiled. The result is as for `_private.load`."""

    @abc.abstractmethod
    def bind(self, run: Run, job: Job) -> Kernel:
        """Call `run` with the job's device current, and with its stream."""

    def _start(self, request: Request, job: Job, gpu: Gpu) -> Start:
        """Calls the launcher as torch.compile does. `kernel[grid]` would specialise on values."""
        variant, programs, arguments, usual = request
        launcher, handles = self.load(variant, job.device)
        parts = [(first, min(gpu.grid, programs - first)) for first in range(0, programs, gpu.grid)]

        def start(inputs: Words, outputs: Words, stream: Any, params: Words) -> None:
            scalars = request.with_params(params) if params else usual
            for first, count in parts:
                # The constexpr has a place, but no value.
                launcher(
                    count, 1, 1, stream, *handles, inputs, outputs, first, *arguments, scalars, None
                )

        return start

    def _kernel(self, job: Job, requests: Sequence[Request], scratch: Scratch) -> Kernel:
        starts = [self._start(request, job, self.gpu(job.launches[0])) for request in requests]
        return self.bind(self.runner(starts, scratch, job.device, rereads=job.traits.scans), job)

    def stages(self, launch: Launch) -> tuple[list[Stage[Grid]], Scratch]:
        aligned = (True,) * len(launch.input_strides + launch.output_strides)
        return launch_stages(Job.for_launch(launch, aligned), self.gpu(launch))

    def prepare(self, launch: Launch) -> Kernel:
        return self.prepare_chain(Chain.of(launch))

    def prepare_chain(self, chain: Chain) -> Kernel:
        finish, *arguments = self.recipe(chain)
        return finish(*arguments)

    prepare_slices = prepare_chain

    def recipe(self, chain: Chain) -> Recipe:
        aligned = (True,) * (chain.inputs + chain.outputs)
        return self._chain_kernel, chain, tile_chain(chain, aligned, self.gpu)

    def _chain_kernel(self, chain: Chain, usual: Tiled | None) -> Kernel:
        default = super().prepare_slices if chain.slices else super().prepare_chain

        def prepare(aligned: tuple[bool, ...]) -> Kernel:
            # The bounds of slices are never loaded in vectors.
            matter = [*aligned[: chain.bounds.start], *aligned[chain.inputs :]]
            if not (tiled := usual if all(matter) else tile_chain(chain, aligned, self.gpu)):
                return default(chain)
            job, slots, requests, scratch = tiled
            return picking(self._kernel(job, requests, scratch), chain, slots, job.inputs)

        return _by_alignment(prepare)

    def prepare_scan(self, launch: Launch, reverse: bool) -> Scan:
        gpu = self.gpu(launch)
        level_by_level = functools.cache(functools.partial(super().prepare_scan, launch, reverse))

        def prepare(aligned: tuple[bool, ...]) -> Kernel:
            job = Job.for_launch(launch, aligned, "scan")
            if not (grids := scan_grids(job, reverse, gpu)):
                return lambda inputs, outputs, *params: level_by_level()(
                    inputs, outputs, (), 0, *params
                )
            scratch, blocks = Scratch(), grids[0].job.length // grids[0].block
            for _ in grids[:-1]:
                scratch.reserve(launch.program, blocks * launch.plan.outputs)
            return self._kernel(job, [grid.request for grid in grids], scratch)

        kernel = _by_alignment(prepare)

        def scan(
            inputs: Tensors, outputs: Tensors, stack: Tensors, position: int, *params: int
        ) -> None:
            if position:  # a stream's later chunk, whose subtrees are not aligned with any tile
                return level_by_level()(inputs, outputs, stack, position, *params)
            return kernel(inputs, outputs, *params)

        return scan
