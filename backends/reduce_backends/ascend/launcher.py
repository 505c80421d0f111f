"""What the card and its model share: tiling, and the calls to the C entry point."""

from __future__ import annotations

import abc
import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch

from reduce_backends.ascend.tiling import BufferOverflow, Chip, Tiling, tile
from reduce_backends.common import stages
from reduce_backends.common.native_build import LaunchError
from reduce_backends.common.stages import Addresses, Allocate, Run, Schedule, Stage, Start
from reduce_kernels.ascendc import source
from reduce_runtime.plugin import LOAD_TYPES, Backend, Launch, Limits, Program, Split, Type


@dataclass(frozen=True)
class Entry:
    """`reduce_launch` of reduce.asc, with all its arguments but the addresses and the stream."""

    label: str
    library: ctypes.CDLL
    tiling: bytes
    cores: int

    def __call__(self, inputs: Addresses, outputs: Addresses, stream: int) -> None:
        operands = struct.pack(f"{len(inputs) + len(outputs)}Q", *inputs, *outputs)
        message = ctypes.c_char_p()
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
    def start(self, entry: Entry, inputs: Addresses, outputs: Addresses, stream: Any) -> None:
        """Queue one stage. `stream` is what the function from `compile` was given."""

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        if why := super().unsupported(program, device):
            return why
        # The deepest cache, and an input that has to be gathered. A map has no combine to cache.
        n = 2**56 if any(node.args for node in program.combine.nodes) else 1
        strides = ((64,),) * len(program.inputs), ((0,),) * len(program.outputs)
        try:
            self._schedule(Launch(program, device, (n,), (0,), *strides, 0, n, n))
        except BufferOverflow as error:
            return str(error)
        return None

    def limits(self, device: torch.device) -> Limits:
        return self.chip(device).limits

    def split(self, launch: Launch) -> Split:
        return self._schedule(launch).split

    def compile(self, launch: Launch, allocate: Allocate = stages.allocate) -> Run:
        """The function that queues a launch's kernels."""
        schedule = self._schedule(launch)
        return schedule.runner([self._start(stage) for stage in schedule.stages], allocate)

    def _schedule(self, launch: Launch) -> Schedule[Tiling]:
        chip = self.chip(launch.device)
        return Schedule(launch, lambda launch, merging: tile(launch, chip, splits=not merging))

    def _start(self, stage: Stage[Tiling]) -> Start:
        tiling = stage.tiling
        label = f"{stage.launch.program.name}: backend {self.name!r}"
        library = self._library(tiling.launch.program, tiling.axis_room)
        cores = min(tiling.tasks, self.chip(stage.launch.device).cores)
        return partial(self.start, Entry(label, library, tiling.pack(stage.elements), cores))

    @cached_property
    def _library(self) -> Callable[[Program, int], ctypes.CDLL]:
        """Spares each new shape the rendering and hashing of its program's source."""
        return lru_cache(1024)(lambda program, axes: self.load(source.kernel_files(program, axes)))
