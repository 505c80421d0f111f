"""One launch: the logical call that a backend receives, with its plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch

from reduce_runtime._compiler.program import Program
from reduce_runtime._runtime.planner import (
    Limits,
    Plan,
    Split,
    contiguous_strides,
    make_plan,
    split_range,
)

Tensors: TypeAlias = Sequence[torch.Tensor]

#: `kernel(inputs, outputs)`. The tensors are real, have the launch's strides and any alignment,
#: and no output overlaps another operand. It may be called often, and from several threads.
#: See `Backend.takes_params` for the arguments that may follow.
Kernel: TypeAlias = Callable[..., None]

#: A function that returns a kernel, followed by its arguments.
Recipe: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Launch:
    """Everything about a launch but the addresses. It always has elements to reduce.

    For each output, elements `start` to `stop` of the flattened reduced index form a tree of
    their own, so blocks are aligned relative to `start`. Lift sees element r at index
    `index_base + r`. Only `program` may shape generated code without bound; the rest are
    run-time values.
    """

    program: Program
    device: torch.device
    shape: tuple[int, ...]
    #: The reduced dims, ascending.
    dims: tuple[int, ...]
    #: Per operand, a stride in elements for each dim of `shape`. An output's are 0 over `dims`.
    input_strides: tuple[tuple[int, ...], ...]
    output_strides: tuple[tuple[int, ...], ...]
    start: int
    stop: int
    #: The elements that the range stands for, which finish receives. Unless the program consumes
    #: states, that is its length.
    count: int
    index_base: int = 0
    #: For combine's counts, element r stands for `min(unit, count - (r - start) * unit)`
    #: elements if the program consumes states, and for one otherwise.
    unit: int = 1
    #: One constant per entry of `program.params`, encoded as `Node.value` is.
    params: tuple[int, ...] = ()

    @classmethod
    def over(
        cls,
        program: Program,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        dims: Sequence[int],
        *,
        start: int = 0,
        stop: int | None = None,
        count: int | None = None,
        index_base: int = 0,
        unit: int = 1,
        params: tuple[int, ...] = (),
    ) -> Launch:
        """The launch for real inputs of one shape, and outputs with or without the reduced dims."""
        shape, dims = tuple(inputs[0].shape), tuple(sorted(dims))
        stop = math.prod(shape[dim] for dim in dims) if stop is None else stop
        return cls(
            program=program,
            device=inputs[0].device,
            shape=shape,
            dims=dims,
            input_strides=tuple(input.stride() for input in inputs),
            output_strides=tuple(spread(output.stride(), len(shape), dims) for output in outputs),
            start=start,
            stop=stop,
            count=(stop - start) * unit if count is None else count,
            index_base=index_base,
            unit=unit,
            params=params,
        )

    def with_params(self, params: Sequence[int]) -> Launch:
        return replace(self, params=tuple(params))

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def elements(self) -> int:
        """What combine's counts add up to. Only finish sees `count`."""
        return min(self.count, self.length * self.unit) if self.program.consumes else self.length

    @cached_property
    def plan(self) -> Plan:
        whole = self.length == math.prod(self.shape[dim] for dim in self.dims)
        any_order = self.program.order_free and whole and not self.program.uses_counts
        return make_plan(self.shape, self.dims, self.input_strides, self.output_strides, any_order)

    def split(self, limits: Limits, tiles: int) -> Split:
        """The blocks that fill a device whose kernel takes the outputs in `tiles` groups."""
        element_bytes = sum(dtype.itemsize for dtype in self.program.inputs)
        outputs, state_bytes = self.plan.outputs, self.program.state_bytes
        return split_range(self.length, outputs, tiles, element_bytes, state_bytes, limits)

    def merging(self, split: Split, *, blocks_first: bool = False) -> Launch:
        """The second launch of a split, which finishes the states of its blocks.

        Each field is one contiguous tensor of shape (outputs, blocks), or (blocks, outputs) if
        `blocks_first`, with the outputs in row-major order of `plan.kept`.
        """
        kept, program = self.plan.kept, self.program
        at = 0 if blocks_first else len(kept)

        def with_blocks(values: list[int], value: int) -> tuple[int, ...]:
            return (*values[:at], value, *values[at:])

        shape = with_blocks([axis.size for axis in kept], split.blocks)
        return Launch(
            program=program.consuming,
            device=self.device,
            shape=shape,
            dims=(at,),
            input_strides=(contiguous_strides(shape),) * len(program.state),
            output_strides=tuple(
                with_blocks([axis.strides[len(program.inputs) + k] for axis in kept], 0)
                for k in range(len(program.outputs))
            ),
            start=0,
            stop=split.blocks,
            count=self.count,
            unit=self.unit * split.block,
            params=self.params,
        )


def spread(strides: tuple[int, ...], rank: int, dims: tuple[int, ...]) -> tuple[int, ...]:
    """An output's strides over the input's dims, whether or not it keeps the reduced ones."""
    if len(strides) == rank:
        return tuple(0 if dim in dims else stride for dim, stride in enumerate(strides))
    rest = iter(strides)
    return tuple(0 if dim in dims else next(rest) for dim in range(rank))
