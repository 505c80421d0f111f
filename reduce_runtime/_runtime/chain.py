"""Several launches over the same rows, which a backend may run as one pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from reduce_runtime._runtime.launch import Kernel, Launch, Tensors
from reduce_runtime._runtime.memory import views


class Link(NamedTuple):
    """One launch of a chain, and the slot of each of its inputs and outputs."""

    launch: Launch
    reads: tuple[int, ...]
    writes: tuple[int, ...]


class Temporary(NamedTuple):
    """A dense tensor that one link writes and only later links read."""

    dtype: torch.dtype
    elements: int


class Slices(NamedTuple):
    """Each row's own part of a chain's one dim, as data on the device.

    The chain's last inputs are int64: `starts`, `lengths` and perhaps an `order`. Element j of a
    row lies at `start + j` along the dim, or with an order at `order[start + j]`. A slice is never
    empty, and its elements form a tree of their own. A map writes only within the slices.

    The chain's programs use no index, no count and no `offset_inputs`.
    """

    #: For each of those inputs, a stride for each dim. Along the chain's, it is 1 for an order.
    strides: tuple[tuple[int, ...], ...]
    #: No slice is longer, and the dim is no shorter.
    longest: int


@dataclass(frozen=True)
class Chain:
    """Links that run in order. A *row* is the elements that differ only along `dims`.

    Each link's launch has the chain's `shape`, or that shape with `dims` set to 1, and it reduces
    either `dims` or nothing. A link reads of earlier links only what they wrote for the same row,
    so the chain may be run a few rows at a time.

    Slots number the inputs, then the outputs, then the temporaries. A slot stands for the address
    of its first element; the strides are those in each launch. Later links may read an output.
    """

    shape: tuple[int, ...]
    dims: tuple[int, ...]
    links: tuple[Link, ...]
    inputs: int
    outputs: int
    temporaries: tuple[Temporary, ...] = ()
    #: A chain that has them goes to `Backend.prepare_slices`, and never to `prepare_chain`.
    slices: Slices | None = None

    @classmethod
    def of(cls, launch: Launch, slices: Slices | None = None) -> Chain:
        """One launch alone, for tensors that give only addresses."""
        reads, outputs = len(launch.program.inputs), len(launch.program.outputs)
        inputs = reads + len(slices.strides) if slices else reads
        link = Link(launch, tuple(range(reads)), tuple(range(inputs, inputs + outputs)))
        return cls(launch.shape, launch.dims, (link,), inputs, outputs, (), slices)

    @property
    def device(self) -> torch.device:
        return self.links[0].launch.device

    @property
    def bounds(self) -> range:
        """The slots of the tensors of `slices`, if it has any."""
        return range(self.inputs - (len(self.slices.strides) if self.slices else 0), self.inputs)

    @property
    def params(self) -> tuple[int, ...]:
        """Those of each link in turn."""
        return tuple([value for link in self.links for value in link.launch.params])

    def param_slices(self) -> list[slice]:
        """Each link's part of `params`."""
        ends = itertools.accumulate([len(link.launch.params) for link in self.links], initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def with_params(self, params: Sequence[Any]) -> Chain:
        pairs = zip(self.links, self.param_slices(), strict=True)
        links = [x._replace(launch=x.launch.with_params(params[own])) for x, own in pairs]
        return replace(self, links=tuple(links))


def link_by_link(chain: Chain, prepare: Callable[[Launch], Kernel]) -> Kernel:
    """The definition of a chain: each launch in turn, on whole tensors."""
    device, kernels = chain.device, [prepare(link.launch) for link in chain.links]
    links = list(zip(kernels, chain.links, chain.param_slices(), strict=True))

    def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
        scratch = [torch.empty(n, dtype=dtype, device=device) for dtype, n in chain.temporaries]
        slots = [*inputs, *outputs, *scratch]
        for run, (launch, reads, writes), own in links:
            kept = [1 if dim in launch.dims else size for dim, size in enumerate(launch.shape)]
            strides = list(launch.input_strides)
            for k in launch.program.offset_inputs:  # their tensors have one element
                strides[k] = (0,) * len(launch.shape)
            run(
                views([slots[k] for k in reads], launch.shape, strides),
                views([slots[k] for k in writes], kept, launch.output_strides),
                *params[own],
            )

    return kernel
