"""The backward pass of attention, which computes each block's weights again."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.attention.bands import prepare_extents
from reduce_runtime._ops.nn.attention.blocks import (
    Operands,
    Options,
    Part,
    block_limits,
    dot_products,
    parts,
    prepare_guard,
    shaped,
    softmax,
    weighted_sums,
)
from reduce_runtime._ops.nn.matmul import launch
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.planner import ceil_pow2
from reduce_runtime._runtime.prepared import execute

_ADD = Formula("attention", lambda a, b: a + b, listed=False)


class _Partial(NamedTuple):
    """The gradients of keys and of values, summed over an aligned range of queries."""

    #: The keys that those queries see. The sums of the others are 0, and are not written.
    keys: slice
    sums: Sequence[Tensor]


class _Backward:
    """The unrounded gradients of the query, the key, the value and perhaps a float mask.

    A key's is the tree over all queries, in which those that do not see it are zeros. All scratch
    is reused, since blocks of ever new sizes would leave the allocator's heap full of holes.
    """

    def __init__(self, x: Operands, gradient: Tensor, options: Options, outs: Tensors) -> None:
        self.options = options
        self.guards = [prepare_guard(t, options)(t) for t in (x.key, x.query, gradient)]
        self.scratch = outs[0].new_empty((4 + len(outs[3:]), block_limits(x)[1])).unbind()
        self.wide = outs[0].new_empty((2, block_limits(x)[1])).unbind()
        self.spare: dict[Any, list[Sequence[Tensor]]] = collections.defaultdict(list)

    def run(self, part: Part, gradient: Tensor, outs: Tensors) -> None:
        leaves = (self._block(part, block, gradient, outs) for block in part.blocks)

        def tree(size: int) -> _Partial | None:
            if size == 1:
                return next(leaves, None)
            left, right = tree(size // 2), tree(size // 2)
            return self._added(left, right) if left and right else left or right

        if found := tree(ceil_pow2(len(part.blocks))):
            for out, summed in zip(outs[1:3], found.sums, strict=True):
                out[..., found.keys, :] = summed[..., found.keys, :]
            self.spare[outs[1].shape].append(found.sums)

    def _block(self, part: Part, block: range, gradient: Tensor, outs: Tensors) -> _Partial | None:
        """Write the gradients of its queries and bias, and return its share of the others."""
        x, options, found = part.operands, self.options, list(part.bands(block))
        if not found:
            return None
        queries = slice(block.start, block.stop)
        keys = slice(min([b.keys.start for b in found]), max([b.keys.stop for b in found]))
        shape = (*gradient.shape[:-2], len(block), keys.stop - keys.start)
        is_packed = found[0].queries == queries and found[0].order is None and not found[0].slides
        pairs = [] if is_packed else [shaped(memory, *shape).fill_(-0.0) for memory in self.wide]
        for band in found:
            query, key = x.query[..., band.queries, :], band.of_keys(x.key)
            dots, of_weights, *packed = (
                shaped(memory, *query.shape[:-1], band.size) for memory in self.scratch
            )
            launch(*dot_products(query, key, dots, options))
            seed = gradient[..., band.queries, :]
            launch(*dot_products(seed, band.of_keys(x.value), of_weights, options))
            launch(*softmax(band, x, (dots, of_weights), packed, options))
            launch(
                *weighted_sums(
                    packed[0], key, outs[0][..., band.queries, :], self.guards[0], options
                )
            )
            for some, whole in zip(packed, pairs, strict=False):
                band.spread(some, whole, block.start, keys.start)
            if outs[3:]:
                band.spread(packed[2], outs[3], 0, 0)
        spare = self.spare[outs[1].shape]
        sums = spare.pop() if spare else [out.new_empty(out.shape) for out in outs[1:3]]
        factors = zip(pairs or packed, (x.query, gradient), sums, self.guards[1:], strict=False)
        for weights, rows, out, guard in factors:
            launch(
                *weighted_sums(
                    weights.mT, rows[..., None, queries, :], out[..., keys, :], guard, options
                )
            )
        return _Partial(keys, sums)

    def _added(self, a: _Partial, b: _Partial) -> _Partial:
        keys = slice(min(a.keys.start, b.keys.start), max(a.keys.stop, b.keys.stop))
        call = Call(_ADD, (), True, None, (), self.options.backend)
        for left, right in zip(a.sums, b.sums, strict=True):
            right[..., keys.start : b.keys.start, :] = 0
            right[..., b.keys.stop : keys.stop, :] = 0
            shared = right[..., a.keys, :]
            execute(call, (left[..., a.keys, :], shared), (shared,))
        self.spare[a.sums[0].shape].append(a.sums)
        return _Partial(keys, b.sums)


def differentiate(x: Operands, gradient: Tensor, options: Options, outs: Tensors) -> None:
    for out in outs:
        out.zero_()
    backward = _Backward(x, gradient, options, outs)
    extents = prepare_extents(x.mask, x.shape, options.causal, options.backend)(x.mask)
    for part in parts(x, extents):
        backward.run(part, gradient[part.place], [out[part.place] for out in outs])
