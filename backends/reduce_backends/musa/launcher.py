"""What the three builds share: tiling, and the calls to the C entry point."""

from __future__ import annotations

import abc
import ctypes
import struct
from collections.abc import Callable

import torch

from reduce_backends.common.native_build import LaunchError
from reduce_backends.common.stages import Addresses, Run, Schedule, Stage, Start
from reduce_backends.musa import geometry
from reduce_backends.musa.tiling import MAX_STATE_BYTES, Card, Tiling, padded_state_bytes, tile
from reduce_kernels.musa import source
from reduce_runtime.plugin import Backend, Launch, Limits, Program, Split

#: `reduce_launch` in reduce.mu.
_Entry = Callable[[bytes, bytes, int, int], bytes | None]


class Launcher(Backend):
    """A backend that runs reduce.mu. Each has its own compiler and streams."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, source.Variant, torch.device], _Entry] = {}

    @abc.abstractmethod
    def card(self, device: torch.device) -> Card: ...

    @abc.abstractmethod
    def load(self, sources: dict[str, str], device: torch.device) -> ctypes.CDLL: ...

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        if (size := padded_state_bytes(program)) > MAX_STATE_BYTES:
            return f"its state takes {size} bytes, and shared memory has room for {MAX_STATE_BYTES}"
        return super().unsupported(program, device)

    def limits(self, device: torch.device) -> Limits:
        return self.card(device).limits

    def split(self, launch: Launch) -> Split:
        return self._schedule(launch).split

    def compile(self, launch: Launch) -> Run:
        """The function that queues a launch's kernels on the current device."""
        schedule = self._schedule(launch)
        return schedule.runner([self._start(stage) for stage in schedule.stages])

    def _schedule(self, launch: Launch) -> Schedule[Tiling]:
        card = self.card(launch.device)
        return Schedule(launch, lambda launch, merging: tile(launch, card))

    def _entry(self, program: Program, variant: source.Variant, device: torch.device) -> _Entry:
        key = (program.digest, variant, device)
        if key not in self._entries:
            entry = self.load(source.sources(program, variant), device)["reduce_launch"]
            entry.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_void_p]
            entry.restype = ctypes.c_char_p
            self._entries[key] = entry
        return self._entries[key]

    def _start(self, stage: Stage[Tiling]) -> Start:
        program, tiling = stage.launch.program, stage.tiling
        entry = self._entry(program, tiling.variant, stage.launch.device)
        words, label = geometry.pack(stage), f"{program.name}: backend {self.name!r}"
        written = len(stage.fields or program.outputs)
        unused = max(len(program.state), len(program.outputs)) - written
        pointers = struct.Struct(f"{len(program.inputs) + written}Q{8 * unused}x").pack

        def start(inputs: Addresses, outputs: Addresses, stream: int) -> None:
            if error := entry(words, pointers(*inputs, *outputs), tiling.grid, stream):
                raise LaunchError(f"{label} failed to launch: {error.decode(errors='replace')}")

        return start
