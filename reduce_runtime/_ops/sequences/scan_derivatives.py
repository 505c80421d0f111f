"""The derivatives of the built-in reductions' scans.

An element reaches every later result, so its gradient is a sum over those. Each rule factors that
sum into maps and scans that run backwards, which are differentiable in turn.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import Value
from reduce_runtime._ops import maps
from reduce_runtime._ops.core.dispatch import run
from reduce_runtime._ops.core.ranges import by_part
from reduce_runtime._ops.core.reduction_op import Reduce, built_in, conjugate
from reduce_runtime._ops.reductions.linalg import share_power
from reduce_runtime._ops.reductions.sums import MEANS, SUMS
from reduce_runtime._ops.sequences.groups import along_dim, collect, spread
from reduce_runtime._ops.sequences.sequence_op import convert
from reduce_runtime._reduction import Reduction, accumulator
from reduce_runtime._runtime.call import OPERATIONS, Call
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.modes import is_unwatched
from reduce_runtime.scalar import (
    Complex,
    Scalar,
    cos,
    exp,
    isnan,
    log2,
    maximum,
    minimum,
    sin,
    where,
)
from reduce_runtime.scalar._complex import quotient, ratio, unit
from reduce_runtime.scalar._scaling import exponent_of, is_finite, ldexp, smallest_normal


def _exp_between(a: Value, b: Value) -> Value:
    """e^(a - b), which is 1 for equal infinities too."""
    if not isinstance(a, Complex):
        return exp(where((a == b) & (abs(a) == math.inf), 0, a - b))
    return Complex(cos(a.imag - b.imag), sin(a.imag - b.imag)) * _exp_between(a.real, b.real)


def _halves(x: Scalar) -> tuple[Scalar, Scalar]:
    """Two parts that add up to x, each with about half of its digits."""
    high = (x.bitcast() & -(1 << (12 if x.dtype == torch.float32 else 27))).bitcast()
    return high, x - high


def _join_linear(p: Any, q: Any) -> Any:
    """A state is a product of factors, its rounding error so far, and the value of h."""
    product, lost = p[0] * q[0], p[0] * q[1] + p[1] * q[0]
    if isinstance(product, Complex):
        return product, p[1], p[2] * q[0] + q[2]
    (a, b), (c, d) = _halves(p[0]), _halves(q[0])
    lost += ((a * c - product) + a * d + b * c) + b * d
    lost = where(abs(lost) < math.inf, lost, 0)
    return product, lost, p[2] * (q[0] + q[1]) + q[2]


def _recurrence(name: str, **functions: Any) -> Reduce:
    return built_in(
        Reduction(name=name, finish=lambda state: state[-1], **functions), name, inputs=2
    )


#: h[i] = a[i] * h[i - 1] + b[i], of the inputs a and b.
_LINEAR = _recurrence(
    "linear_recurrence",
    identity=(1, 0, 0),
    lift=lambda a, b: (a, a.like(0), b),
    combine=_join_linear,
)
#: h[i] = e^(m[i - 1] - m[i]) * h[i - 1] + b[i], of m and b.
_DECAYING = _recurrence(
    "decaying_recurrence",
    identity=(0, 0),
    lift=lambda m, b: (m, b),
    combine=lambda p, q: (q[0], p[1] * _exp_between(p[0], q[0]) + q[1]),
)

#: h[i] = max(a[i] + h[i - 1], b[i]). Of logarithms, that is the largest term of `_LINEAR`.
_LARGEST_TERM = _recurrence(
    "largest_term",
    identity=(0, -math.inf),
    lift=lambda a, b: (a, b),
    combine=lambda p, q: (p[0] + q[0], maximum(p[1] + q[0], q[1])),
)
#: Whether the products of a row's first nonzero elements lie far apart, or far from 1.
_STRAYS = built_in(
    Reduction(
        name="strays",
        identity=(1, 1, 1),
        lift=lambda x: (where(x == 0, 1, abs(x)),) * 3,
        combine=lambda p, q: (p[0] * q[0], minimum(p[1], p[0] * q[1]), maximum(p[2], p[0] * q[2])),
        finish=lambda state: ~(maximum(state[2], 1) < minimum(state[1], 1) * 2.0**90),
    ),
    "strays",
)


class Prefixes:
    """One scan's inputs in the compute type. "Earlier" and "later" follow its direction."""

    def __init__(
        self, call: Call, inputs: Tensors, scan: Callable[..., Any], reverse: bool
    ) -> None:
        self.call, self.inputs, self.x, self.reverse = call, inputs, inputs[0], reverse
        self.record, (self.dim,), self.scan = call.operation.record, call.dims, scan
        self.key = self.record.key.partition(":")[0]
        self.map = partial(maps.map, backend=call.backend)

    @cached_property
    def results(self) -> Tensors:
        """Computed again, since the stored ones may have been rounded to 16 bits."""
        return self.scan(self.record, *self.inputs)

    def gradients(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        terms = [
            rule(self, convert(g, accumulator(g.dtype), self.call))
            for rule, g in zip(RULES[self.key], grads, strict=False)
            if g is not None
        ]
        total = self.map(lambda a, b: a + b, *terms) if terms[1:] else terms[0]
        return [total] if isinstance(total, Tensor) else list(total)

    def tangent(self, tangents: Tensors) -> Tensor:
        if self.key not in _TANGENTS:
            raise NotImplementedError(
                f"scan(): {self.record.name} has no forward-mode derivative; use reverse mode"
            )
        return _TANGENTS[self.key](self, *tangents)

    def counts(self) -> Tensor:
        numbers = torch.arange(1, self.x.shape[self.dim] + 1, device=self.x.device)
        ordered = numbers.flip(0) if self.reverse else numbers
        return along_dim(ordered, self.dim, self.x.ndim).to(self.x.dtype.to_real())

    def neighbour(self, x: Tensor, fill: float, later: bool = False) -> Tensor:
        """Each element's earlier or later neighbour, and `fill` where it has none."""
        edge = x.new_full((*x.shape[: self.dim], 1, *x.shape[self.dim + 1 :]), fill)
        follows = later != self.reverse
        padded = torch.cat([x, edge] if follows else [edge, x], self.dim)
        return padded.narrow(self.dim, int(follows), x.shape[self.dim])

    def later(self, g: Tensor) -> Tensor:
        """The sum from each element on."""
        return self.scan(SUMS, g, back=True)[0]

    def carried(self, g: Tensor, factors: Tensor) -> Tensor:
        """The gradient of h, if g is its own and h[i] depends on h[i - 1] by `factors[i]`."""
        return self.scan(_LINEAR, self.neighbour(factors, 0, later=True).conj(), g, back=True)[0]


def _mean(p: Prefixes, g: Tensor) -> Tensor:
    return p.later(p.map(lambda g, n: g / n, g, p.counts()))


def _nansum(p: Prefixes, g: Tensor) -> Tensor:
    return p.map(lambda x, h: where(isnan(x), 0, h), p.x, p.later(g))


def _nanmean(p: Prefixes, g: Tensor) -> Tensor:
    (counts,) = p.scan(SUMS, p.map(lambda x: ~isnan(x), p.x))
    return _nansum(p, p.map(lambda g, n: g / maximum(n, 1), g, counts))


def _vecdot(p: Prefixes, g: Tensor) -> Tensors:
    return p.map(lambda x, y, h: (conjugate(h) * y, h * x), *p.inputs, p.later(g))


def _strays(p: Prefixes) -> Tensor | None:
    """The rows whose products need scaling, or None if there are known to be none."""
    if p.x.is_complex():
        return None
    call = Call(_STRAYS, p.call.dims, True, backend=p.call.backend)
    (strays,) = run(call, [p.x.detach().flip(p.dim) if p.reverse else p.x.detach()])
    return _unless_none(strays)


def _unless_none(rows: Tensor) -> Tensor | None:
    """None if no row is flagged. Only a plain CPU tensor is asked, since a device would wait."""
    return None if rows.is_cpu and is_unwatched(rows) and not rows.any() else rows


def _scaled_linear(
    p: Prefixes, strays: Tensor, a: Tensor, b: Tensor, shift: Any = None, back: bool = False
) -> tuple[Tensor, Tensor]:
    """`_LINEAR` of a and b * 2^shift, as values and exponents, rounded as the unscaled scan is.

    In the rows that `strays` flags, each step is scaled so that its largest term is near 1.
    """

    def logarithms(a: Scalar, b: Scalar, shift: Scalar) -> list[Scalar]:
        return [where(is_finite(x), log2(abs(x)), 0) + n for x, n in ((a, 0), (b, shift))]

    def scaled(a: Any, b: Any, shift: Any, size: Any, before: Any, strays: Any) -> list[Scalar]:
        now, then = (where(strays & is_finite(x), x, 0).to(torch.int64) for x in (size, before))
        factor = ldexp(a, then - now)
        # Factors that only multiply a zero must not overflow together.
        idle = strays & (before == -math.inf) & (abs(factor) > 1)
        return [where(idle, 0, factor), ldexp(b, shift - now), now]

    shift = strays.new_zeros((), dtype=torch.int64) if shift is None else shift
    (sizes,) = p.scan(_LARGEST_TERM, *p.map(logarithms, a.detach(), b.detach(), shift), back=back)
    *inputs, exponents = p.map(scaled, a, b, shift, sizes, p.neighbour(sizes, 0, back), strays)
    return p.scan(_LINEAR, *inputs, back=back)[0], exponents


def _factors_before(p: Prefixes) -> tuple[Tensor, Tensor]:
    """The inputs of `_LINEAR` for the product of all that precedes each element."""
    return p.neighbour(p.x, 0), p.neighbour(torch.zeros_like(p.x), 1)


def _prod(p: Prefixes, g: Tensor) -> Tensor:
    if (strays := _strays(p)) is None:
        (before,) = p.scan(_LINEAR, *_factors_before(p))
        return p.map(lambda y, h: conjugate(y) * h, before, p.carried(g, p.x))
    earlier = _scaled_linear(p, strays, *_factors_before(p))
    later = _scaled_linear(p, strays, p.neighbour(p.x, 0, later=True), g, back=True)
    return p.map(lambda y, m, h, n: ldexp(y * h, m + n), *earlier, *later)


def _linear(p: Prefixes, g: Tensor) -> Tensors:
    h = p.carried(g, p.x)
    return p.map(lambda y, h: conjugate(y) * h, p.neighbour(p.results[0], 0), h), h


def _share(x: Value, y: Value, h: Value) -> Value:
    return where(x == -math.inf, 0, _exp_between(x, y) * h)


def _renormalised(p: Prefixes, values: Tensor, conjugated: bool = False) -> Tensor:
    """The values over each prefix's sum of e^(x - y), which is not 1 once a large y is rounded."""

    def divided(value: Value, y: Value, total: Value) -> Value:
        size = abs(y.real if isinstance(y, Complex) else y)
        large = (size > 32) & is_finite(size)
        return where(large, quotient(value, where(large, total, 1)), value)

    (y,) = p.results
    (totals,) = p.scan(_DECAYING, y, p.map(lambda x, y: _share(x, y, 1.0), p.x, y))
    return p.map(divided, values, y, totals.conj() if conjugated else totals)


def _logsumexp(p: Prefixes, g: Tensor) -> Tensor:
    (y,) = p.results
    (h,) = p.scan(_DECAYING, -y.conj(), _renormalised(p, g, conjugated=True), back=True)
    return p.map(_share, p.x.conj(), y.conj(), h)


def _decaying(p: Prefixes, g: Tensor) -> Tensors:
    (h,) = p.scan(_DECAYING, -p.x.conj(), g, back=True)
    tensors = (p.inputs[1], h, p.results[0], g)
    return p.map(lambda b, h, y, g: conjugate(b) * h - conjugate(y) * g, *tensors), h


def _indexed(p: Prefixes, g: Tensor) -> Tensor:
    return collect(p.call, SUMS, [g], p.results[1], g.shape[p.dim])[0]


def _tied(
    p: Prefixes, g: Tensor, result: int = 0, size: Callable[..., Value] = lambda x: x
) -> Tensor:
    """Each result's gradient is shared among the elements so far that equal it."""
    y = p.results[result].detach()

    def flags(x: Value, y: Value, before: Value) -> tuple[Value, Value]:
        unchanged = (y == before) | (isnan(y) & isnan(before))
        return ((size(x) == y) | isnan(x)).to(y.dtype), unchanged.to(y.dtype)

    ties, unchanged = p.map(flags, p.x.detach(), y, p.neighbour(y, 0))
    shares = p.map(lambda g, n: g / n, g, p.scan(_LINEAR, unchanged, ties)[0])
    return p.map(lambda tie, h: where(tie != 0, h, 0), ties, p.carried(shares, unchanged))


def _later_over(
    p: Prefixes, term: Callable[..., Scalar], g: Tensor, y: Tensor, *others: Tensor, **params: Any
) -> tuple[Tensor, Tensor | None]:
    """`later` of `term(g / y, *others)`, with its exponents if some y is too extreme for a sum."""

    def is_extreme(y: Scalar) -> Scalar:
        return (y > 2.0**80) | ((y < 2.0**-80) & (y > 0))

    def scaled(g: Scalar, y: Scalar, strays: Scalar, *rest: Scalar, **params: Scalar) -> Any:
        shift = where(strays, -exponent_of(y), 0).to(torch.int64)
        return y.like(1), term(ratio(g, ldexp(y, shift)), *rest, **params), shift

    call = Call(OPERATIONS["any"], p.call.dims, True, backend=p.call.backend)
    if (strays := _unless_none(*run(call, [p.map(is_extreme, y.detach())]))) is None:
        terms = p.map(
            lambda g, y, *rest, **k: term(ratio(g, y), *rest, **k), g, y, *others, **params
        )
        return p.later(terms), None
    ones, terms, shifts = p.map(scaled, g, y, strays, *others, **params)
    sums, exponents = _scaled_linear(p, strays, ones, terms, shifts, back=True)
    return p.map(lambda h: h + 0, sums), exponents


def _shifted(p: Prefixes, x: Tensor, exponents: Tensor | None) -> Tensor:
    if exponents is None:
        return x
    return p.map(lambda x, n: by_part(lambda part: ldexp(part, n), x), x, exponents)


def _per_freedom(g: Scalar, n: Scalar, correction: Scalar) -> Scalar:
    return ratio(g, maximum(n - correction, 0))


def _half_variance(p: Prefixes, weights: Tensor, exponents: Tensor | None = None) -> Tensor:
    """The sum of w[j] * (x[i] - mean[j]) over j >= i, from deviations alone, so nothing cancels.

    `weights` holds the sums of w from each element on.
    """

    def terms(x: Value, mean: Value, weight: Value, n: Value) -> tuple[Value, Value]:
        term = (x - mean) * weight
        return term + ratio(term, n - 1), ratio(term, n - 1)

    x, means = (_shifted(p, t, exponents) for t in (p.x, *p.scan(MEANS, p.x)))
    direct, drift = p.map(terms, x, means, weights, p.counts())
    return p.map(lambda a, b: a - b, direct, p.later(drift))


def _var(p: Prefixes, g: Tensor) -> Tensor:
    twice = p.map(lambda g, n, c: _per_freedom(2 * g, n, c), g, p.counts(), c=p.call.params[0])
    return _half_variance(p, p.later(twice))


def _std(p: Prefixes, g: Tensor) -> Tensor:
    """A prefix too short to have a deviation passes nothing on."""
    y = p.map(lambda y: where(isnan(y), 0, y), p.results[0])
    weights = _later_over(p, _per_freedom, g, y, p.counts(), correction=p.call.params[0])
    return _half_variance(p, *weights)


def _directed(p: Prefixes, sizes: Tensor) -> Tensor:
    """From the gradient of the elements' absolute values."""
    return p.map(lambda x, h: unit(x) * h, p.x, sizes)


def _two_norm(p: Prefixes, g: Tensor) -> Tensor:
    sums, exponents = _later_over(p, lambda share: share, g, p.results[0])
    return p.map(lambda x, h: x * h, _shifted(p, p.x, exponents), sums)


def _power_norm(p: Prefixes, g: Tensor) -> Tensor:
    def power(x: Value, y: Value, ord: Value) -> Value:
        return share_power(abs(x), y, ord)

    (y,), (ord,) = p.results, p.call.params
    h = p.carried(g, p.map(power, p.neighbour(y, 0), y, ord=ord))
    return _directed(p, p.map(lambda x, y, h, ord: power(x, y, ord) * h, p.x, y, h, ord=ord))


def _extreme_norm(p: Prefixes, g: Tensor) -> Tensor:
    return _directed(p, _tied(p, g, size=abs))


_SEARCHES = ("max", "min", "cummax", "cummin")
#: By a record's key, a rule for each floating result.
RULES: dict[str, list[Callable[[Prefixes, Tensor], Any]]] = {
    "sum": [Prefixes.later],
    "mean": [_mean],
    "nansum": [_nansum],
    "nanmean": [_nanmean],
    "vecdot": [_vecdot],
    "prod": [_prod],
    "logsumexp": [_logsumexp],
    **{key: [_tied] for key in ("amax", "amin")},
    "aminmax": [_tied, partial(_tied, result=1)],
    **{key: [_indexed] for key in _SEARCHES},
    "var": [_var],
    "std": [_std],
    "var_mean": [_var, _mean],
    "std_mean": [_std, _mean],
    "vector_norm": [_power_norm],
    "vector_norm_0": [lambda p, g: torch.zeros_like(p.x)],
    "vector_norm_1": [lambda p, g: _directed(p, p.later(g))],
    "vector_norm_2": [_two_norm],
    "vector_norm_inf": [_extreme_norm],
    "vector_norm_-inf": [_extreme_norm],
    _LINEAR.key: [_linear],
    _DECAYING.key: [_decaying],
}


def _push_linear(p: Prefixes, ta: Tensor, tb: Tensor, first: float = 0) -> Tensor:
    steps = p.map(lambda ta, h, tb: ta * h + tb, ta, p.neighbour(p.results[0], first), tb)
    return p.scan(_LINEAR, p.x, steps)[0]


def _push_prod(p: Prefixes, t: Tensor) -> Tensor:
    if (strays := _strays(p)) is None:
        return _push_linear(p, t, torch.zeros_like(t), first=1)

    def step(t: Scalar, plain: Scalar, before: Scalar, shift: Scalar, strays: Scalar) -> Scalar:
        normal = is_finite(plain) & (abs(plain) >= smallest_normal(plain))
        return t * where(normal | ~strays, ldexp(plain, -shift), before) + 0

    before, shift = _scaled_linear(p, strays, *_factors_before(p))
    steps = p.map(step, t, p.neighbour(p.results[0], 1), before, shift, strays)
    return p.map(ldexp, *_scaled_linear(p, strays, p.x, steps, shift))


def _push_logsumexp(p: Prefixes, t: Tensor) -> Tensor:
    (y,) = p.results
    return _renormalised(p, p.scan(_DECAYING, y, p.map(_share, p.x, y, t))[0])


def _push_decaying(p: Prefixes, tm: Tensor, tb: Tensor) -> Tensor:
    (h,) = p.scan(_DECAYING, p.x, p.map(lambda b, tm, tb: b * tm + tb, p.inputs[1], tm, tb))
    return p.map(lambda h, y, tm: h - y * tm, h, p.results[0], tm)


#: Forward mode, for the scans that torch has, and for those that their gradients use.
_TANGENTS: dict[str, Callable[..., Tensor]] = {
    "sum": lambda p, t: p.scan(SUMS, t)[0],
    "prod": _push_prod,
    "logsumexp": _push_logsumexp,
    **{key: lambda p, t: spread(p.call, t, p.results[1]) for key in _SEARCHES},
    _LINEAR.key: _push_linear,
    _DECAYING.key: _push_decaying,
}
