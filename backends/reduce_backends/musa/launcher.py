"""What the three builds share: tiling, scratch, and the calls to the C entry point."""

from __future__ import annotations

import abc
import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass

import torch

from reduce_backends.musa import geometry
from reduce_backends.musa.tiling import MAX_STATE_BYTES, Card, padded_state_bytes, tile
from reduce_backends.native_build import LaunchError
from reduce_backends.scratch import Scratch
from reduce_kernels.musa import source
from reduce_runtime.plugin import Backend, Launch, Limits, Program, Split, Tensors

#: `run(inputs, outputs, stream)` queues a launch's kernels on the current device.
Run = Callable[[Tensors, Tensors, int], None]
#: `reduce_launch` in reduce.mu.
_Entry = Callable[[bytes, bytes, int, int], bytes | None]


@dataclass(frozen=True)
class _Stage:
    """One kernel of a launch. Each but the last leaves states for the next."""

    entry: _Entry
    geometry: bytes
    pointers: struct.Struct
    grid: int
    #: Where each field of its states starts in the scratch.
    offsets: tuple[int, ...]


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
        return tile(launch, self.card(launch.device)).split

    def compile(self, launch: Launch) -> Run:
        stages, scratch_bytes = self._stages(launch)
        device, label = launch.device, f"{launch.program.name}: backend {self.name!r}"

        def run(inputs: Tensors, outputs: Tensors, stream: int) -> None:
            base = 0
            if scratch_bytes:
                # Freed on return, while the kernels are only queued. That is safe: torch's
                # allocator hands it out again only to later work on this same stream.
                scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
                base = scratch.data_ptr()
            read = [input.data_ptr() for input in inputs]
            written = [output.data_ptr() for output in outputs]
            for stage in stages:
                states = [base + offset for offset in stage.offsets]
                pointers = stage.pointers.pack(*read, *written, *states)
                if error := stage.entry(stage.geometry, pointers, stage.grid, stream):
                    raise LaunchError(f"{label} failed to launch: {error.decode(errors='replace')}")
                read = states

        return run

    def _entry(self, program: Program, variant: source.Variant, device: torch.device) -> _Entry:
        key = (program.digest, variant, device)
        if key not in self._entries:
            entry = self.load(source.sources(program, variant), device)["reduce_launch"]
            entry.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_void_p]
            entry.restype = ctypes.c_char_p
            self._entries[key] = entry
        return self._entries[key]

    def _stages(self, launch: Launch) -> tuple[list[_Stage], int]:
        card, stages, scratch, total = self.card(launch.device), [], Scratch(), launch.elements
        while True:
            program, tiling = launch.program, tile(launch, card)
            more = tiling.split.blocks > 1
            offsets = scratch.reserve(program, more * tiling.split.blocks * launch.plan.outputs)
            entry = self._entry(program, tiling.variant, launch.device)
            pointers = struct.Struct(f"{len(program.inputs + program.outputs) + len(offsets)}P")
            words = geometry.pack(launch, tiling, total)
            stages.append(_Stage(entry, words, pointers, tiling.grid, offsets))
            if not more:
                return stages, scratch.size
            columns = tiling.variant.skeleton == "columns"
            launch = launch.merging(tiling.split, blocks_first=columns)
