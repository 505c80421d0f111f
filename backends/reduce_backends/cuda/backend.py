"""The host side that a GPU and the simulator share: from grids to functions of tensors."""

from __future__ import annotations

import abc
import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from reduce_backends.common import stages
from reduce_backends.common.stages import Addresses, Run, Scratch, Start
from reduce_backends.cuda.access import VECTOR_BYTES
from reduce_backends.cuda.schedule import Grid, chain_grid, scan_grids, schedule
from reduce_backends.cuda.tiling import Gpu
from reduce_backends.cuda.work import Work, fuse
from reduce_kernels.triton import _private
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Backend, Chain, Kernel, Launch, Scan, Split, Tensors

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
    prepare, usual = functools.cache(prepare), None

    def kernel(inputs: Tensors, outputs: Tensors) -> None:
        nonlocal usual
        addresses = (*map(_address, inputs), *map(_address, outputs))
        if math.gcd(*addresses) % VECTOR_BYTES:
            return prepare(tuple(not at % VECTOR_BYTES for at in addresses))(inputs, outputs)
        usual = usual or prepare((True,) * len(addresses))
        return usual(inputs, outputs)

    return kernel


def _picking(kernel: Kernel, slots: Sequence[int], reads: int) -> Kernel:
    """The kernel of a chain, from one whose operands are in these slots."""

    def picked(inputs: Tensors, outputs: Tensors) -> None:
        given = (*inputs, *outputs)
        operands = [given[slot] for slot in slots]
        kernel(operands[:reads], operands[reads:])

    return picked


class TritonBackend(Backend):
    api_version = 1
    maps_in_place = True

    @abc.abstractmethod
    def gpu(self, launch: Launch) -> Gpu:
        """The numbers to tile this launch by."""

    @abc.abstractmethod
    def load(
        self, variant: Variant, device: torch.device, programs: int, arguments: tuple[Any, ...]
    ) -> Start:
        """Compile a variant, or find it compiled, and fix all its arguments but the addresses."""

    @abc.abstractmethod
    def bind(self, run: Run, work: Work) -> Kernel:
        """Call `run` with the work's device current, and with its stream."""

    def allocate(self, size: int, device: torch.device, stream: Any) -> torch.Tensor:
        return stages.allocate(size, device, stream)

    def _start(self, grid: Grid, gpu: Gpu) -> Start:
        device, programs, arguments = grid.work.device, grid.programs, grid.arguments
        parts = [
            self.load(grid.variant, device, min(gpu.grid, programs - first), (first, *arguments))
            for first in range(0, programs, gpu.grid)
        ]

        def start(inputs: Addresses, outputs: Addresses, stream: Any) -> None:
            for part in parts:
                part(inputs, outputs, stream)

        return parts[0] if len(parts) == 1 else start

    def split(self, launch: Launch) -> Split:
        aligned = (True,) * len(launch.input_strides + launch.output_strides)
        return schedule(launch, self.gpu(launch), aligned).split

    def prepare(self, launch: Launch) -> Kernel:
        """Like every kernel here, it takes only addresses from its tensors."""
        gpu = self.gpu(launch)

        def prepare(aligned: tuple[bool, ...]) -> Kernel:
            plan = schedule(launch, gpu, aligned)
            starts = [self._start(stage.tiling.grid, gpu) for stage in plan.stages]
            return self.bind(plan.runner(starts, self.allocate), Work.of(launch, aligned))

        return _by_alignment(prepare)

    def prepare_chain(self, chain: Chain) -> Kernel:
        if len(chain.links) == 1 and not chain.temporaries:
            ((launch, reads, writes),) = chain.links
            kernel, slots = self.prepare(launch), (*reads, *writes)
            in_order = slots == tuple(range(chain.inputs + chain.outputs))
            return kernel if in_order else _picking(kernel, slots, len(reads))
        link_by_link = super().prepare_chain
        if (fused := fuse(chain)) is None:
            return link_by_link(chain)
        work, slots = fused
        gpu = self.gpu(max(work.launches, key=lambda launch: math.prod(launch.shape)))

        def prepare(aligned: tuple[bool, ...]) -> Kernel:
            grid = chain_grid(replace(work, aligned=tuple(aligned[k] for k in slots)), gpu)
            if grid is None:
                return link_by_link(chain)
            start = self._start(grid, gpu)

            def run(inputs: Tensors, outputs: Tensors, stream: Any) -> None:
                start(tuple(map(_address, inputs)), tuple(map(_address, outputs)), stream)

            return _picking(self.bind(run, work), slots, work.inputs)

        return _by_alignment(prepare)

    def prepare_scan(self, launch: Launch, reverse: bool) -> Scan:
        gpu = self.gpu(launch)
        level_by_level = functools.cache(functools.partial(super().prepare_scan, launch, reverse))

        def prepare(aligned: tuple[bool, ...]) -> Kernel:
            if not (grids := scan_grids(launch, reverse, gpu, aligned)):
                return lambda inputs, outputs: level_by_level()(inputs, outputs, (), 0)
            *first, last = (self._start(grid, gpu) for grid in grids)
            scratch, blocks = Scratch(), grids[0].work.length // grids[0].block
            fields = [scratch.reserve(launch.program, blocks * launch.plan.outputs) for _ in first]

            def run(inputs: Tensors, outputs: Tensors, stream: Any) -> None:
                sources = tuple(map(_address, inputs))
                if first:
                    memory = self.allocate(scratch.size, launch.device, stream)
                    states, nodes = (tuple(_address(memory) + at for at in f) for f in fields)
                    first[0](sources, states, stream)
                    first[1](states, nodes, stream)
                    sources += nodes
                last(sources, tuple(map(_address, outputs)), stream)

            return self.bind(run, Work.of(launch, aligned))

        kernel = _by_alignment(prepare)

        def scan(inputs: Tensors, outputs: Tensors, stack: Tensors, position: int) -> None:
            if position:  # a stream's later chunk, whose subtrees are not aligned with any tile
                return level_by_level()(inputs, outputs, stack, position)
            return kernel(inputs, outputs)

        return scan
