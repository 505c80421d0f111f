"""What the card and its model share: tiling, scratch, and the calls to the C entry point."""

from __future__ import annotations

import abc
import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from reduce_backends.ascend.tiling import BufferOverflow, Chip, Tiling, tile
from reduce_backends.native_build import LaunchError
from reduce_kernels.ascendc import source
from reduce_runtime.plugin import (
    LOAD_TYPES,
    Backend,
    Kernel,
    Launch,
    Limits,
    Program,
    Split,
    Tensors,
    Type,
)


@dataclass(frozen=True)
class Stage:
    """One kernel launch, but for its addresses and its stream."""

    label: str
    library: ctypes.CDLL
    tiling: bytes
    cores: int

    def launch(self, inputs: Tensors, outputs: Tensors, stream: int | None) -> None:
        addresses = [tensor.data_ptr() for tensor in (*inputs, *outputs)]
        operands, message = struct.pack(f"{len(addresses)}Q", *addresses), ctypes.c_char_p()
        error = self.library.reduce_launch(
            self.tiling, operands, self.cores, ctypes.c_void_p(stream), ctypes.byref(message)
        )
        if error:
            text = (message.value or b"no message").decode(errors="replace")
            raise LaunchError(f"{self.label} failed with error {error}: {text}")


class Launcher(Backend):
    """A backend that runs reduce.asc. Each has its own compiler and streams."""

    api_version = 1
    dtypes = frozenset(LOAD_TYPES) - {torch.float64}
    types = frozenset(Type) - {Type.F64}

    @abc.abstractmethod
    def chip(self, device: torch.device) -> Chip: ...

    @abc.abstractmethod
    def load(self, files: dict[str, str]) -> ctypes.CDLL: ...

    @abc.abstractmethod
    def bind(self, stage: Stage, device: torch.device) -> Kernel: ...

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        if why := super().unsupported(program, device):
            return why
        try:
            # The deepest cache, and an input that has to be gathered.
            strides = ((64,),) * len(program.inputs), ((0,),) * len(program.outputs)
            self._tilings(Launch(program, device, (2**56,), (0,), *strides, 0, 2**56, 2**56))
        except BufferOverflow as error:
            return str(error)
        return None

    def limits(self, device: torch.device) -> Limits:
        return self.chip(device).limits

    def split(self, launch: Launch) -> Split:
        return tile(launch, self.chip(launch.device)).split

    def prepare(self, launch: Launch) -> Kernel:
        program, device, tilings = launch.program, launch.device, self._tilings(launch)
        label = f"{program.name}: backend {self.name!r}"
        stages = []
        for tiling in tilings:
            library = self._library(tiling.launch.program, tiling.axis_room)
            cores = min(tiling.tasks, self.chip(device).cores)
            stage = Stage(label, library, tiling.pack(launch.elements), cores)
            stages.append(self.bind(stage, device))
        if len(stages) == 1:
            return stages[0]
        emit, merge = stages
        slots = tilings[0].split.blocks * launch.plan.outputs

        def kernel(inputs: Tensors, outputs: Tensors) -> None:
            # Freed while the kernels are only queued: torch reuses it only later on this stream.
            states = [torch.empty(slots, dtype=f.dtype, device=device) for f in program.state]
            emit(inputs, states)
            merge(states, outputs)

        return kernel

    @cached_property
    def _library(self) -> Callable[[Program, int], ctypes.CDLL]:
        """Spares each new shape the rendering and hashing of its program's source."""
        return lru_cache(1024)(lambda program, axes: self.load(source.kernel_files(program, axes)))

    def _tilings(self, launch: Launch) -> list[Tiling]:
        """The first launch, and after a split the second, which is never split again."""
        chip = self.chip(launch.device)
        first = tile(launch, chip)
        if first.split.blocks == 1:
            return [first]
        return [first, tile(launch.merging(first.split, blocks_first=True), chip, splits=False)]
