"""The definition of a scan in launches: Sklansky's network, one launch for each level.

After level k, an element holds the state of its aligned block of 2^(k+1) up to itself. That is the
lower half's last state combined with its own if it lies in the upper half, and else its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from reduce_runtime._compiler.derived import as_maps
from reduce_runtime._compiler.program import Program
from reduce_runtime._runtime.launch import Kernel, Launch, Tensors
from reduce_runtime._runtime.memory import as_bits, views

#: `scan(inputs, outputs, stack, position, *params)`; see `Backend.prepare_scan`.
Scan: TypeAlias = Callable[..., None]


def level_by_level(launch: Launch, reverse: bool, prepare: Callable[[Launch], Kernel]) -> Scan:
    (dim,), shape, length = launch.dims, launch.shape, launch.length
    lift, combine, finish = as_maps(launch.program)
    prepare = functools.cache(prepare)

    def along(numbers: torch.Tensor) -> torch.Tensor:
        return numbers.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape)

    def run(
        program: Program, params: Sequence[int], inputs: Tensors, outputs: Tensors = ()
    ) -> Tensors:
        outputs = outputs or [inputs[0].new_empty(shape, dtype=d) for d in program.outputs]
        kernel = prepare(Launch.over(program, inputs, outputs, (), params=launch.params))
        kernel(inputs, outputs, *params)
        return outputs

    def scan(
        inputs: Tensors, outputs: Tensors, stack: Tensors, position: int, *params: int
    ) -> None:
        steps = torch.arange(length, device=launch.device)
        # Where each element stands in the tree. Reversing is its own inverse.
        order = steps.flip(0) if reverse else steps
        places = order + position
        state = run(
            lift, params, [*views(inputs, shape, launch.input_strides), along(steps + position)]
        )
        for k in range((position + length - 1).bit_length()):
            half = 1 << k
            lower = (places >> k << k) - 1 - position
            source = order[lower.clamp(min=0)]
            left = [as_bits(x).index_select(dim, source).view(x.dtype) for x in state]
            if position & half:  # the first elements' lower half is a block of the stack
                row, first = (position >> k + 1).bit_count(), min(half - position % half, length)
                for field, held in zip(left, stack, strict=True):
                    block = held[row].view(*shape[:dim], 1, *shape[dim + 1 :])
                    as_bits(field).narrow(dim, 0, first).copy_(as_bits(block))
            counts = along(places & half), along((places & half - 1) + 1)
            state = run(combine, params, [*left, *state, *counts])
        run(
            finish,
            params,
            [*state, along(places + 1)],
            views(outputs, shape, launch.output_strides),
        )

    return scan
