"""Attention's forward and second derivatives, made of differentiable operations.

They hold a few tensors with an element for each query and key. A `d_` marks a tangent.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import selected, total
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.nn.attention.blocks import Operands, Options
from reduce_runtime._ops.nn.attention.masks import SEEN, floor_of, key_limits
from reduce_runtime._ops.nn.matmul import matmul
from reduce_runtime._ops.nn.softmax import probability
from reduce_runtime._ops.random.distributions import bernoulli
from reduce_runtime._ops.random.streams import Counters, draw
from reduce_runtime._reduction import accumulator
from reduce_runtime.scalar import Scalar


def _weigh(*pairs: Scalar, scale: Scalar, boost: Scalar) -> list[Scalar]:
    """The weights and their tangent.

    Given also the weights' gradient and its tangent, the tangent of the weights, the dot products'
    gradient and its tangent, and the tangent of the bias's gradient.
    """
    seen, keep, dots, d_dots, bias, d_bias, *gradient = pairs

    def dropped(x: Scalar) -> Scalar:
        return selected(seen & keep, x * boost)

    def centred(x: Scalar) -> Scalar:
        return selected(seen, x - total(x * p, seen))

    p = probability(dots * scale + bias, seen)
    d_p = p * centred(selected(seen, d_dots * scale + d_bias))
    if not gradient:
        return [dropped(p), dropped(d_p)]
    g, d_g = centred(dropped(gradient[0])), dropped(gradient[1])
    d_scores = selected(seen, d_p * g + p * (centred(d_g) - total(d_p * g, seen)))
    return [dropped(d_p), p * g * scale, d_scores * scale, d_scores]


_NAME = "scaled_dot_product_attention"
_WEIGH = Formula(_NAME, _weigh, "attention_weights", ("scale", "boost"), whole=True)
_MIX = Formula(_NAME, lambda w, seen, x: total(w * selected(seen, x), seen), "attention_mix")


class Dense:
    """The tangents that follow from those of the query, the key, the value and a float mask.

    They are unrounded, and span the whole batch. A pair that is not seen has no place in any sum.
    """

    def __init__(
        self, x: Operands, tangents: Sequence[Tensor | None], options: Options, grouped: bool
    ) -> None:
        self.options, self.grouped, wide = options, grouped, accumulator(x.query.dtype)
        zero, true = x.query.new_zeros((), dtype=wide), x.query.new_ones((), dtype=torch.bool)
        mask = true if x.mask is None else x.mask
        given = [*x[:3], mask if mask.is_floating_point() else zero]
        moved = [
            torch.zeros_like(primal) if d is None else d
            for primal, d in zip(given, [*tangents, None], strict=False)
        ]
        self.q, self.k, self.v, bias = (t.to(wide) for t in given)
        self.d_q, self.d_k, self.d_v, d_bias = (t.to(wide) for t in moved)
        queries, keys = x.shape[-2:]
        limits = key_limits(1 if options.causal else keys, queries, zero.device)
        mask = mask.detach().expand(*mask.shape[:-2], queries, keys)
        (self.seen,) = self._apply(SEEN, (mask, limits), -1, True, floor_of(mask))
        dots = self._dots(self.q, self.k)
        d_dots = self._dots(self.d_q, self.k) + self._dots(self.q, self.d_k)
        keep = true if x.keep is None else x.keep
        if x.random_keys is not None:
            (keep,) = draw(bernoulli, Counters._make(x[-3:]), (zero,), torch.bool, options.keeping)
        self.pairs = (self.seen, keep, dots, d_dots, bias, d_bias)

    def of_result(self) -> Tensor:
        w, d_w = self._weigh()
        return self._over_keys(d_w, self.v) + self._over_keys(w, self.d_v)

    def of_gradients(self, seed: Tensor) -> list[Tensor]:
        """Those of the four inputs' gradients, for this gradient of the result."""
        seed = seed.to(self.q.dtype)
        d_w, g, d_g, d_bias = self._weigh(self._dots(seed, self.v), self._dots(seed, self.d_v))
        of_query = self._over_keys(d_g, self.k) + self._over_keys(g, self.d_k)
        of_key = self._over_queries(d_g, self.q) + self._over_queries(g, self.d_q)
        return [of_query, of_key, self._over_queries(d_w, seed), d_bias]

    def _apply(self, formula: Formula, inputs: Any, dim: int, keepdim: bool, *params: float) -> Any:
        return apply(formula, inputs, dim, keepdim, None, params, None, self.options.backend)

    def _weigh(self, *gradient: Tensor) -> Any:
        options = self.options
        return self._apply(_WEIGH, (*self.pairs, *gradient), -1, True, options.scale, options.boost)

    def _by_head(self, function: Any, by_key: Tensor, *by_query: Tensor) -> Tensor:
        """`function(*by_query, by_key)`, where groups of heads may share one of `by_key`."""
        if not self.grouped:
            return function(*by_query, by_key)
        split = [x.unflatten(-3, (by_key.shape[-3], -1)) for x in by_query]
        return function(*split, by_key.unsqueeze(-3)).flatten(-4, -3)

    def _dots(self, by_query: Tensor, by_key: Tensor) -> Tensor:
        backend = self.options.backend
        return self._by_head(lambda a, b: matmul(a, b.mT, backend=backend), by_key, by_query)

    def _mix(self, weights: Tensor, seen: Tensor, rows: Tensor) -> Tensor:
        inputs = (weights.unsqueeze(-1), seen.unsqueeze(-1), rows.unsqueeze(-3))
        return self._apply(_MIX, inputs, -2, False)[0]

    def _over_keys(self, weights: Tensor, rows: Tensor) -> Tensor:
        return self._by_head(self._mix, rows, weights, self.seen.expand(weights.shape))

    def _over_queries(self, weights: Tensor, rows: Tensor) -> Tensor:
        return self._mix(weights.mT, self.seen.mT, rows)
