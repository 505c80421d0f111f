"""The forward pass of attention."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.nn.attention.blocks import (
    SLICES,
    Block,
    Cutter,
    Operands,
    Options,
    Place,
    Views,
    blocks_of,
    pairs,
    rows,
)
from reduce_runtime._ops.nn.attention.launches import (
    dot_products,
    prepare_guard,
    shaped,
    softmax,
    weighted_sums,
)
from reduce_runtime._ops.nn.matmul import kernel_of
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.launch import Kernel, Tensors

#: The most blocks whose kernels a call remembers.
_MOST_REMEMBERED = 256


def _prepare_block(
    tensors: dict[str, Tensor], slices: Tensors, memory: Tensor, guard: bool, options: Options
) -> Callable[..., None]:
    """A kernel that reads only addresses: of two buffers, then these tensors, then the slices."""
    out, query, key, value, *_ = tensors.values()
    scores = shaped(memory, *out.shape[:-1], key.shape[-2])  # the dots and the weights lie alike
    given, bounds = dict(list(tensors.items())[4:]), len(tensors) - 1
    multiply = kernel_of(*dot_products(query, key, scores, options))
    weigh = kernel_of(*softmax(scores, given, (scores,), slices, options))
    mix = kernel_of(*weighted_sums(scores, value, out, slices, guard, options))

    def kernel(dots: Tensor, weights: Tensor, out: Tensor, *inputs: Tensor) -> None:
        multiply(inputs[:2], (dots,))
        weigh((dots, *inputs[3:]), (weights,))
        mix((weights, inputs[2], *inputs[bounds:]), (out,))

    return kernel


def _of_block(x: Operands, out: Tensor, place: Place, block: Block) -> dict[str, Tensor]:
    by_query = [rows(t, place, block.queries) for t in (out, x.query)]
    by_key = [rows(t, place, block.keys) for t in (x.key, x.value)]
    return dict(zip(("out", "query", "key", "value"), by_query + by_key, strict=True))


def prepare_forward(views: Views, options: Options, inputs: Tensors, results: Tensors) -> Kernel:
    """The blocks' kernels and offsets are remembered, and run again while the cut is the same."""
    x, (out,) = views(inputs, results)
    cutter, dtype = Cutter(x, options, buffers=2), accumulator(x.query.dtype)
    new = functools.partial(torch.empty, dtype=dtype, device=x.query.device)
    if len(inputs) == 3 and not options.causal and (scores := cutter.one_block()):
        # A step of decoding is so, and has a new length each time.
        operands = {"out": out, "query": x.query, "key": x.key, "value": x.value}
        whole = _prepare_block(operands, (), new(scores), False, options)
        return lambda inputs, results: whole(new(scores), new(scores), *results, *inputs)

    names = [name for name, tensor in x._asdict().items() if tensor is not None]
    needs_guard = prepare_guard(x.value, options)
    remembered: tuple[Any, bool, list[Any]] = (None, False, [])

    def kernel(inputs: Tensors, results: Tensors) -> None:
        nonlocal remembered
        cut, tensors = cutter.cut(inputs[3] if cutter.masked else None)
        tensors = dict(zip(names, inputs, strict=True), out=results[0], **tensors)
        scratch, guard = (new(cut.scores), new(cut.scores)), cut.uneven and needs_guard(inputs[2])
        if cutter.reads:  # a block with no keys is left out
            results[0].zero_()
        known, guarded, steps = remembered
        if cut is known and guard == guarded:
            for run, offsets in steps:
                run(*scratch, *[_moved(tensors[name], offset) for name, offset in offsets])
            return
        (x, (out,)), steps, repeats = views(inputs, results), [], True
        for place, tree in cut.parts:
            for block in blocks_of(tree):
                given, slices = pairs(block, place, x, tensors, options)
                given = _of_block(x, out, place, block) | given
                run = _prepare_block(given, slices, scratch[0], guard and block.uneven, options)
                run(*scratch, *given.values(), *slices)
                if repeats := repeats and block.slices != "gaps":
                    given.update(zip(SLICES, slices, strict=False))
                    offsets = [
                        (k, t.storage_offset() - tensors[k].storage_offset())
                        for k, t in given.items()
                    ]
                    steps.append((run, offsets))
        if repeats and len(steps) <= _MOST_REMEMBERED:
            remembered = (cut, guard, steps)

    return kernel


def _moved(x: Tensor, offset: int) -> Tensor:
    return x.as_strided((), (), x.storage_offset() + offset) if offset else x
