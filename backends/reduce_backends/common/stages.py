"""Split, scratch and merge, for every backend that queues kernels on a device.

A *stage* is one kernel of a launch. A stage that splits the reduced range into blocks writes the
state of each block to scratch, and the next stage merges those states. The last stage does not
split, and writes the launch's outputs.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import torch

from reduce_runtime.plugin import Backend, Chain, Kernel, Launch, Program, Split, Tensors, ceil_div

Words: TypeAlias = tuple[int, ...]

#: `start(inputs, outputs, stream, params)` queues one stage, given its operands' addresses. If it
#: splits, its outputs are the fields of states. With no params, the launch's own hold.
Start: TypeAlias = Callable[[Words, Words, Any, Words], None]

#: `run(inputs, outputs, stream, params)` queues all the stages of a launch.
Run: TypeAlias = Callable[[Tensors, Tensors, Any, Words], None]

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


@dataclass
class Stage(Generic[T]):
    #: As it was tiled. If the tiling splits it, the kernel must emit states in place of results.
    launch: Launch
    tiling: T


@dataclass
class Scratch:
    """Lays out, in one allocation of `size` bytes, the states of each stage but the last."""

    size: int = 0
    #: For each stage, where each field of its states starts.
    fields: list[list[int]] = dataclasses.field(default_factory=list)

    def reserve(self, program: Program, states: int) -> None:
        self.fields.append([])
        for field in program.state:
            self.fields[-1].append(self.size)
            self.size += ceil_div(states * field.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT


def cut(launch: Launch, tile: Callable[[Launch, bool], T]) -> tuple[list[Stage[T]], Scratch]:
    """The stages of a launch. `tile(launch, merging)` is told whether that launch is a merge."""
    stages, scratch = [Stage(launch, tiling := tile(launch, False))], Scratch()
    while tiling.split.blocks > 1:
        scratch.reserve(launch.program, tiling.split.blocks * launch.plan.outputs)
        launch = launch.merging(tiling.split, blocks_first=tiling.blocks_first)
        stages.append(Stage(launch, tiling := tile(launch, True)))
    return stages, scratch


def picking(kernel: Kernel, chain: Chain, slots: tuple[int, ...], reads: int) -> Kernel:
    """The kernel of a chain, from one whose `reads` inputs and its outputs are in these slots."""
    if (reads, slots) == (chain.inputs, tuple(range(chain.inputs + chain.outputs))):
        return kernel

    def picked(inputs: Tensors, outputs: Tensors, *params: int) -> None:
        tensors = (*inputs, *outputs)
        operands = [tensors[slot] for slot in slots]
        kernel(operands[:reads], operands[reads:], *params)

    return picked


class StagedBackend(Backend):
    """Its kernels are given their sizes, strides and parameters as arguments."""

    api_version = 1
    takes_params = True
    computes_offsets = True

    @abc.abstractmethod
    def stages(self, launch: Launch) -> tuple[list[Stage[Any]], Scratch]:
        """What `cut` gives for this backend's tiling."""

    def split(self, launch: Launch) -> Split:
        (first, *_), scratch = self.stages(launch)
        return Split(first.tiling.split.block, first.tiling.split.blocks, scratch.size)

    def allocate(self, size: int, device: torch.device, stream: Any) -> torch.Tensor:
        """torch hands freed memory only to later work on the same stream, so the caller may drop
        the scratch while its kernels are still queued."""
        return torch.empty(size, dtype=torch.uint8, device=device)

    def runner(
        self, starts: Sequence[Start], scratch: Scratch, device: torch.device, rereads: bool = False
    ) -> Run:
        """The function that allocates the scratch and starts each stage on the one before's states.

        With `rereads`, the last stage takes the inputs again, in front of those states.
        """
        splitting, last = list(zip(starts[:-1], scratch.fields, strict=True)), starts[-1]
        address = torch.Tensor.data_ptr

        def run(inputs: Tensors, outputs: Tensors, stream: Any, params: Words) -> None:
            first = sources = tuple(map(address, inputs))
            if splitting:
                memory = self.allocate(scratch.size, device, stream)
                for start, fields in splitting:
                    states = tuple(map(address(memory).__add__, fields))
                    start(sources, states, stream, params)
                    sources = states
                sources = first + sources if rereads else sources
            last(sources, tuple(map(address, outputs)), stream, params)

        return run
