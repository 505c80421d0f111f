"""The backward pass of attention, which computes each block's weights again."""

from __future__ import annotations

import collections
from typing import Any

from torch import Tensor

from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.attention.blocks import (
    Block,
    Cutter,
    Operands,
    Options,
    Place,
    Tree,
    Views,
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
from reduce_runtime._ops.nn.matmul import launch
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Kernel, Tensors
from reduce_runtime._runtime.memory import reach_of
from reduce_runtime._runtime.prepared import execute

_ADD = Formula("attention", lambda a, b: a + b, listed=False)
#: The dot products, their gradient, the weights and their gradient.
_BUFFERS = 4


def prepare_backward(views: Views, options: Options, inputs: Tensors, results: Tensors) -> Kernel:
    """After the operands, `views` gives the result's gradient and the gradients to write."""
    cutter = Cutter(views(inputs, results)[0], options, _BUFFERS)

    def kernel(inputs: Tensors, results: Tensors) -> None:
        x, (gradient, *outs) = views(inputs, results)
        queries, keys = x.shape[-2:]
        for out in results if cutter.masked or (options.causal and queries < keys) else ():
            out.zero_()
        _Backward(cutter, x, gradient, outs)

    return kernel


class _Backward:
    """Writes the unrounded gradients of the query, the key, the value and perhaps a float mask.

    A key's is the tree over all queries, in which those that do not see it are zeros. All scratch
    is reused, since blocks of ever new sizes would leave the allocator's heap full of holes.
    """

    def __init__(self, cutter: Cutter, x: Operands, gradient: Tensor, outs: Tensors) -> None:
        self.options, self.x, self.gradient, self.outs = cutter.options, x, gradient, outs
        cut, self.tensors = cutter.cut(x.mask)
        hides = cutter.masked or self.options.causal
        factors = (x.key, x.query, gradient)
        self.guards = [hides and prepare_guard(t, self.options)(t) for t in factors]
        self.scratch = outs[0].new_empty(_BUFFERS, cut.scores)
        self.spare: dict[Any, list[Tensors]] = collections.defaultdict(list)
        for place, tree in cut.parts:
            self._sum(tree, place, [out[place] for out in outs[1:3]], zeros=True)

    def _sum(self, tree: Tree, place: Place, sums: Tensors, zeros: bool = False) -> slice:
        """Write the gradients of keys and values over these queries, and return the keys.

        The other keys' gradients are 0. They are not written, unless `zeros` says that they are.
        """
        if tree is None:
            return slice(0, 0)
        if isinstance(tree, Block):
            self._block(tree, place, sums)
            return tree.keys
        # Under a causal mask the right half is the deeper tree, and has all the left half's keys.
        right, spare = self._sum(tree[1], place, sums, zeros), self.spare[sums[0].shape]
        others = spare.pop() if spare else [x.new_empty(x.shape) for x in sums]
        left = self._sum(tree[0], place, others)
        keys = slice(min(left.start, right.start), max(left.stop, right.stop))
        call = Call(_ADD, (), True, None, (), self.options.backend)
        for total, other in zip(sums, others, strict=True):
            for start, stop in (keys.start, right.start), (right.stop, keys.stop):
                if start < stop and not zeros:
                    total[..., start:stop, :] = 0
            shared = total[..., left, :]
            execute(call, (shared, other[..., left, :]), (shared,))
        spare.append(others)
        return keys

    def _block(self, block: Block, place: Place, sums: Tensors) -> None:
        x, options, (queries, keys, uneven, _) = self.x, self.options, block
        query, seed, of_query = (
            rows(t, place, queries) for t in (x.query, self.gradient, self.outs[0])
        )
        key, value = (rows(t, place, keys) for t in (x.key, x.value))
        shape = (*query.shape[:-1], keys.stop - keys.start)
        dots, of_weights, of_dots, weights = (shaped(memory, *shape) for memory in self.scratch)
        given, slices = pairs(block, place, x, self.tensors, options)
        if slices:  # the softmax writes only within them
            self.scratch[2:, : reach_of(dots)] = -0.0
        launch(*dot_products(query, key, dots, options))
        launch(*dot_products(seed, value, of_weights, options))
        outs = (of_dots, weights, *[rows(t, place, queries)[..., keys] for t in self.outs[3:]])
        launch(*softmax(dots, {"gradient": of_weights} | given, outs, slices, options))
        launch(*weighted_sums(of_dots, key, of_query, slices, uneven and self.guards[0], options))
        for factor, by_query, out, guard in zip(
            outs, (query, seed), sums, self.guards[1:], strict=False
        ):
            launch(*weighted_sums(factor.mT, by_query, out[..., keys, :], (), guard, options))
