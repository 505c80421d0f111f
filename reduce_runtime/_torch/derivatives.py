"""The built-ins' derivatives, with torch's conventions.

A rule takes a result's gradient to an input's, element by element. The same rule applied to a
tangent and summed is the forward derivative. Rules are made of elementwise operations and of our
operator alone, and broadcast only through `Site.spread`, so they can be differentiated in turn
without a reduction of torch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from reduce_runtime import _definitions as defs
from reduce_runtime._arguments import BUILT_INS
from reduce_runtime._reduction import Reduction, accumulator
from reduce_runtime._torch.keys import key_of
from reduce_runtime._torch.operators import REDUCE, Options, broadcast


class Site:
    """One call, as its rules see it: in the accumulator's dtype, with the reduced dims kept."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        mask: Tensor | None,
        results: Sequence[Tensor],
        options: Options,
    ) -> None:
        self.inputs, self.mask, self.results, self.options = inputs, mask, results, options
        self.shape = broadcast(inputs, mask)[0].shape
        self.taken = options.dtype or torch.promote_types(inputs[0].dtype, inputs[-1].dtype)

    def input(self, number: int) -> Tensor:
        x = cast(self.inputs[number], self.taken)
        return self.spread(x.to(accumulator(self.taken)))

    @cached_property
    def x(self) -> Tensor:
        return self.input(0)

    def result(self, number: int = 0) -> Tensor:
        """A result that was rounded to 16 bits is computed again."""
        saved = self.results[number]
        if saved.dtype == accumulator(saved.dtype):
            return self.spread(self.kept(saved))
        options = self.options._replace(keepdim=True, dtype=None)
        return self.spread(REDUCE([self.x], self.mask, *options)[number])

    def kept(self, result: Tensor) -> Tensor:
        for dim in () if self.options.keepdim else self.options.dims:
            result = result.unsqueeze(dim)
        return result

    def reduce(self, reduction: Reduction, x: Tensor) -> Tensor:
        return self.run(reduction, [x], self.options.dims)

    def run(self, reduction: Reduction, inputs: list[Tensor], dims: Sequence[int]) -> Tensor:
        options = Options(key_of(reduction, None), dims, True, None, [], self.options.backend)
        return REDUCE(inputs, None, *options)[0]

    def spread(self, x: Tensor) -> Tensor:
        """`x` at the call's shape. torch's expand would sum its own gradient."""
        if torch.is_grad_enabled() and x.shape != self.shape and x.dtype != torch.int64:
            return self.run(defs.VECDOT, [x.new_ones(()).expand(self.shape), x], [])
        return x.expand(self.shape)

    def selected(self, x: Tensor) -> Tensor:
        return x if self.mask is None else torch.where(self.mask, x, x.new_zeros(()))

    def count(self, chosen: Tensor | None = None) -> Tensor:
        """A tensor, since some devices divide by a number through its reciprocal."""
        dtype = accumulator(self.taken).to_real()
        if chosen is None and self.mask is None:
            length = math.prod(self.shape[dim] for dim in self.options.dims)
            return self.inputs[0].new_full((), length, dtype=dtype)
        chosen = self.mask if chosen is None else self.selected(chosen)
        assert chosen is not None
        return self.reduce(defs.COUNT_NONZERO, chosen.expand(self.shape)).to(dtype)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.real if x.is_complex() and not dtype.is_complex else x).to(dtype)


def _ratio(x: Tensor, y: Tensor) -> Tensor:
    """x / y, but 0 where y is, with no NaN in its own derivative."""
    return torch.where(y == 0, 0, x / torch.where(y == 0, 1, y))


def _sum(site: Site, g: Tensor) -> Tensor:
    return site.spread(g)


def _mean(site: Site, g: Tensor) -> Tensor:
    return site.spread(g / site.count().clamp(min=1))


def _nansum(site: Site, g: Tensor) -> Tensor:
    return site.spread(g) * ~site.x.isnan()


def _nanmean(site: Site, g: Tensor) -> Tensor:
    return _nansum(site, g / site.count(~site.x.isnan()))


def _prod(site: Site, g: Tensor) -> Tensor:
    """The product of the other elements is that of the nonzero ones, times that of the zeros.

    One zero is its own sum, which keeps its derivative. Two have a zero derivative.
    """
    zero = site.x == 0
    nonzero, zeros = torch.where(zero, 1, site.x), torch.where(zero, site.x, 0)
    others = site.count(zero) - zero.to(torch.int8)
    lone = site.spread(site.reduce(defs.SUM, zeros)) - zeros
    of_zeros = torch.where(others == 0, 1, torch.where(others == 1, lone, 0))
    of_nonzero = site.spread(site.reduce(defs.PROD, nonzero)) / nonzero
    return site.spread(g) * (of_nonzero * of_zeros).conj()


def _shared(site: Site, g: Tensor, ties: Tensor) -> Tensor:
    return site.spread(g / site.count(ties).clamp(min=0 if site.mask is None else 1)) * ties


def _extreme(site: Site, g: Tensor, result: int = 0) -> Tensor:
    return _shared(site, g, site.x == site.kept(site.results[result]))


def _extreme_or_nan(site: Site, g: Tensor) -> Tensor:
    return _shared(site, g, (site.x == site.kept(site.results[0])) | site.x.isnan())


def _indexed(site: Site, g: Tensor) -> Tensor:
    sizes = [size if dim in site.options.dims else 1 for dim, size in enumerate(site.shape)]
    positions = torch.arange(math.prod(sizes), device=g.device).view(sizes)
    return torch.where(positions == site.kept(site.results[1]), site.spread(g), 0)


def _half_var(site: Site, g: Tensor) -> Tensor:
    freedom = (site.count() - site.options.params[0]).clamp(min=0)
    return site.spread(g / freedom) * (site.x - site.spread(site.reduce(defs.MEAN, site.x)))


def _var(site: Site, g: Tensor) -> Tensor:
    return _half_var(site, 2 * g)


def _std(site: Site, g: Tensor) -> Tensor:
    return _half_var(site, _ratio(site.spread(g), site.result()))


def _logsumexp(site: Site, g: Tensor) -> Tensor:
    return site.spread(g) * site.selected(site.x - site.result()).exp().conj()


def _norm_0(site: Site, g: Tensor) -> Tensor:
    return g.new_zeros(()).expand(site.shape)


def _norm_1(site: Site, g: Tensor) -> Tensor:
    return site.spread(g) * site.x.sgn()


def _norm_2(site: Site, g: Tensor) -> Tensor:
    return site.spread(g) * _ratio(site.x, site.result())


def _norm_extreme(site: Site, g: Tensor, extreme: Reduction) -> Tensor:
    size = site.x.detach().abs()  # torch's complex abs need not equal ours, so it is searched anew
    return _shared(site, g, (size == site.reduce(extreme, size)) | size.isnan()) * site.x.sgn()


def _norm_p(site: Site, g: Tensor) -> Tensor:
    share = _ratio(site.x.abs(), site.result())
    power = torch.where(share == 0, 1, share) ** (site.options.params[0] - 1)
    return torch.where(share == 0, 0, _norm_1(site, g) * power)


Rule = Callable[[Site, Tensor], Tensor]

#: By a definition, or else by its name, the rule for each result and input.
_RULES: dict[Reduction | str, Sequence[Sequence[Rule]]] = {
    "sum": [[_sum]],
    "mean": [[_mean]],
    "nansum": [[_nansum]],
    "nanmean": [[_nanmean]],
    "prod": [[_prod]],
    "amax": [[_extreme]],
    "amin": [[_extreme]],
    "aminmax": [[_extreme], [partial(_extreme, result=1)]],
    "max": [[_extreme_or_nan]],
    "min": [[_extreme_or_nan]],
    defs.MAX: [[_indexed]],
    defs.MIN: [[_indexed]],
    "var": [[_var]],
    "std": [[_std]],
    "var_mean": [[_var], [_mean]],
    "std_mean": [[_std], [_mean]],
    "logsumexp": [[_logsumexp]],
    defs.NORM_0: [[_norm_0]],
    defs.NORM_1: [[_norm_1]],
    defs.NORM_2: [[_norm_2]],
    defs.NORM_MAX: [[partial(_norm_extreme, extreme=defs.AMAX)]],
    defs.NORM_MIN: [[partial(_norm_extreme, extreme=defs.AMIN)]],
    defs.NORM_P: [[_norm_p]],
    "vecdot": [
        [
            lambda site, g: site.spread(g.conj()) * site.input(1),
            lambda site, g: site.spread(g) * site.input(0),
        ]
    ],
}


def _rules(key: str) -> Sequence[Sequence[Rule]]:
    if key not in BUILT_INS:
        raise NotImplementedError(
            f"{key.rpartition('#')[0]}(): a custom reduction has no derivative; detach its inputs, "
            "or call it in a torch.autograd.Function that has one"
        )
    return _RULES.get(BUILT_INS[key]) or _RULES[BUILT_INS[key].name]


def is_linear(key: str) -> bool:
    """Whether the rules read only the inputs' shapes and dtypes, and no result."""
    return key in BUILT_INS and BUILT_INS[key].name in ("sum", "mean")


def _add(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def gradient(site: Site, number: int, grads: Sequence[Tensor | None]) -> Tensor:
    """The gradient of one input, from those of the results."""
    x = site.inputs[number]
    terms = [
        rules[number](site, site.kept(g).to(accumulator(g.dtype)))
        for rules, g in zip(_rules(site.options.key), grads, strict=False)
        if g is not None
    ]
    total, extra = site.selected(_add(terms)), len(site.shape) - x.ndim
    sizes = [1] * extra + list(x.shape)
    if dims := [dim for dim, size in enumerate(sizes) if size != site.shape[dim]]:
        total = site.run(defs.SUM, [total], dims)
    return cast(total.squeeze(tuple(range(extra))), x.dtype)


def tangents(site: Site, incoming: Sequence[Tensor | None]) -> list[Tensor]:
    """The tangent of each differentiable result, from those of the inputs."""
    key, outgoing = site.options.key, []
    for rules, result in zip(_rules(key), site.results, strict=False):
        terms = []
        for number, (rule, t) in enumerate(zip(rules, incoming, strict=True)):
            if t is not None:
                t = site.selected(site.spread(cast(t, site.taken).to(accumulator(site.taken))))
                conjugated = BUILT_INS[key].name == "vecdot" and number == 0
                terms.append(rule(site, t) if conjugated else rule(site, t.conj()).conj())
        total = site.reduce(defs.SUM, site.selected(_add(terms)))
        outgoing.append(cast(total.reshape(result.shape), result.dtype))
    return outgoing
