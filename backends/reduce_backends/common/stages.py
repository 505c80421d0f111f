"""Split, scratch and merge, for every backend that queues kernels on a device.

A *stage* is one kernel of a launch. A stage that splits the reduced range into blocks writes the
state of each block to scratch, and the next stage merges those states. The last stage does not
split, and writes the launch's outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import torch

from reduce_runtime.plugin import Launch, Program, Split, Tensors, ceil_div

Addresses: TypeAlias = tuple[int, ...]

#: `start(inputs, outputs, stream)` queues one stage. If it splits, its outputs are state fields.
Start: TypeAlias = Callable[[Addresses, Addresses, Any], None]

#: `run(inputs, outputs, stream)` queues all the stages of a launch.
Run: TypeAlias = Callable[[Tensors, Tensors, Any], None]

#: `allocate(size, device, stream)` returns that many bytes of scratch.
Allocate: TypeAlias = Callable[[int, torch.device, Any], torch.Tensor]

# Each field starts where the widest load may.
_ALIGNMENT = 16


class Tiling(Protocol):
    """What this module needs to know of a backend's choices for one stage."""

    @property
    def split(self) -> Split: ...

    @property
    def blocks_first(self) -> bool:
        """How the stage lays out its states, as for `Launch.merging`."""


T = TypeVar("T", bound=Tiling)


@dataclass(frozen=True)
class Stage(Generic[T]):
    #: As it was tiled. If the tiling splits it, the kernel must emit states in place of results.
    launch: Launch
    tiling: T
    #: What combine's counts add up to, which is the first stage's `launch.elements`.
    elements: int
    #: Where each field of its states starts in the scratch. The last stage has none.
    fields: tuple[int, ...]


class Scratch:
    """Lays out states in one allocation of `size` bytes."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, program: Program, states: int) -> tuple[int, ...]:
        """Where each field of this many states starts."""
        offsets = []
        for field in program.state:
            offsets.append(self.size)
            self.size += ceil_div(states * field.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
        return tuple(offsets)


def allocate(size: int, device: torch.device, stream: Any) -> torch.Tensor:
    """torch hands freed memory only to later work on the same stream, so the caller may drop the
    scratch while its kernels are still queued."""
    return torch.empty(size, dtype=torch.uint8, device=device)


class Schedule(Generic[T]):
    """The stages of a launch. `tile(launch, merging)` is told whether that launch is a merge."""

    def __init__(self, launch: Launch, tile: Callable[[Launch, bool], T]) -> None:
        self.stages: list[Stage[T]] = []
        scratch, elements = Scratch(), launch.elements
        while (tiling := tile(launch, bool(self.stages))).split.blocks > 1:
            fields = scratch.reserve(launch.program, tiling.split.blocks * launch.plan.outputs)
            self.stages.append(Stage(launch, tiling, elements, fields))
            launch = launch.merging(tiling.split, blocks_first=tiling.blocks_first)
        self.stages.append(Stage(launch, tiling, elements, ()))
        first = self.stages[0].tiling.split
        #: The first stage's blocks, with the scratch of all the stages.
        self.split = Split(first.block, first.blocks, scratch.size)

    def runner(self, starts: Sequence[Start], allocate: Allocate = allocate) -> Run:
        """The function that allocates the scratch and calls each stage's `start` in turn."""
        *splitting, (last, _) = zip(starts, (stage.fields for stage in self.stages), strict=True)
        size, device = self.split.scratch_bytes, self.stages[0].launch.device
        address = torch.Tensor.data_ptr

        def run(inputs: Tensors, outputs: Tensors, stream: Any) -> None:
            sources = tuple(map(address, inputs))
            if splitting:
                scratch = allocate(size, device, stream)
                for start, fields in splitting:
                    states = tuple(map(address(scratch).__add__, fields))
                    start(sources, states, stream)
                    sources = states
            last(sources, tuple(map(address, outputs)), stream)

        return run
