"""A result's error, by arithmetic that shares nothing with the reductions' definitions.

Sums and products of floats are exact here. Quotients, roots and logarithms have 40 digits.
"""

from __future__ import annotations

import decimal
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

from reduce_conformance.cases.operations.reductions import NORM_ORDERS, RANGED
from reduce_conformance.run.guarded_call import Trial

_UNLIMITED = decimal.Context(prec=100_000)
_CLOSE = decimal.Context(prec=40)
#: Elements to take from one case. Its first row is taken whole, unless it is 32 times as long.
_ELEMENTS, _COSTLY_ELEMENTS = 2400, 64
_COSTLY = ("logsumexp", "logsumexp.where", "prod", "vector_norm.3")

#: The real and imaginary parts of a row, or its one part.
_Parts = list[list[Decimal]]


@dataclass(frozen=True)
class _Truth:
    value: Decimal
    #: The error allowed before the last rounding, in units of the accumulator's roundoff.
    bound: Decimal


def _total(terms: Any) -> Decimal:
    return sum(terms, Decimal(0))


def _levels(terms: Sequence[Any]) -> int:
    return (len(terms) - 1).bit_length()


def _sum(terms: list[Decimal], count: int = 1, levels: int | None = None) -> _Truth:
    levels = _levels(terms) if levels is None else levels
    magnitude = (levels + 2) * _total(map(abs, terms))
    return _Truth(_CLOSE.divide(_total(terms), count), _CLOSE.divide(magnitude, count))


def _relative(value: Decimal, units: float) -> _Truth:
    return _Truth(value, abs(value) * Decimal(units))


def _means(x: _Parts) -> list[_Truth]:
    return [_sum(part, len(part)) for part in x]


def _spread(x: _Parts, root: bool = False, correction: int = 1) -> list[_Truth]:
    n = len(x[0])
    squares = _total(n * _total(v * v for v in part) - _total(part) ** 2 for part in x)
    variance = _CLOSE.divide(squares, n * (n - correction))
    return [_relative(_CLOSE.sqrt(variance) if root else variance, 32)]


def _product(x: _Parts) -> list[_Truth]:
    """The contract bounds no product; this is the textbook bound, of a rounding for each factor."""
    if len(x) == 1:
        return [_relative(math.prod(x[0], start=Decimal(1)), len(x[0]))]
    re, im = Decimal(1), Decimal(0)
    for a, b in zip(*x, strict=True):
        re, im = re * a - im * b, re * b + im * a
    bound = 3 * len(x[0]) * _CLOSE.sqrt(re * re + im * im)
    return [_Truth(re, bound), _Truth(im, bound)]


def _dot(x: _Parts, y: _Parts) -> list[_Truth]:
    def times(a: list[Decimal], b: list[Decimal], sign: int = 1) -> list[Decimal]:
        return [sign * p * q for p, q in zip(a, b, strict=True)]

    if len(x) == 1:
        return [_sum(times(x[0], y[0]))]
    terms = times(x[0], y[0]) + times(x[1], y[1]), times(x[0], y[1]) + times(x[1], y[0], -1)
    return [_sum(part, levels=_levels(x[0])) for part in terms]


def _logsumexp(x: _Parts) -> list[_Truth]:
    top = max(x[0])
    value = top + _CLOSE.ln(_total(_CLOSE.exp(max(v - top, Decimal(-200))) for v in x[0]))
    return [_Truth(value, (_levels(x[0]) + 8) * max(abs(value), Decimal(1)))]


def _norm(x: _Parts, order: float) -> list[_Truth]:
    squares = [_total(v * v for v in element) for element in zip(*x, strict=True)]
    units = _levels(squares) + 2.0
    if order == 0:
        return [_relative(Decimal(sum(map(bool, squares))), 0)]
    if order == 2:
        return [_relative(_CLOSE.sqrt(_total(squares)), units)]
    sizes = [abs(v) for v in x[0]] if len(x) == 1 else list(map(_CLOSE.sqrt, squares))
    if math.isinf(order):
        return [_relative(max(sizes) if order > 0 else min(sizes), 2 * (len(x) - 1))]
    value = _CLOSE.power(_total(size ** int(order) for size in sizes), _CLOSE.divide(1, int(order)))
    if order != 1 and value:
        units += max(abs(math.log(size)) for size in sizes if size)
    return [_relative(value, units)]


def _norm_of(order: float) -> Callable[[_Parts], list[_Truth]]:
    return lambda x: _norm(x, order)


_ROUNDED: dict[str, Callable[..., list[_Truth]]] = {
    **dict.fromkeys(("sum", "nansum"), lambda x: [_sum(part) for part in x]),
    **dict.fromkeys(("mean", "nanmean"), _means),
    "prod": _product,
    "var": _spread,
    "var.population": lambda x: _spread(x, correction=0),
    "std": lambda x: _spread(x, root=True),
    "var_mean": lambda x: _spread(x) + _means(x),
    "std_mean": lambda x: _spread(x, root=True) + _means(x),
    "logsumexp": _logsumexp,
    "vecdot": _dot,
    "vector_norm": _norm_of(2),
    **{f"vector_norm.{name}": _norm_of(order) for name, order in NORM_ORDERS.items()},
}


def _search(row: list[Any], best: Callable[..., Any]) -> list[Any]:
    """The first NaN or else the first best value, and its place."""
    at = next((i for i, v in enumerate(row) if v != v), None)
    at = row.index(best(row)) if at is None else at
    return [row[at], at]


_UNROUNDED: dict[str, Callable[[list[Any]], list[Any]]] = {
    "amax": lambda row: _search(row, max)[:1],
    "amin": lambda row: _search(row, min)[:1],
    "aminmax": lambda row: _search(row, min)[:1] + _search(row, max)[:1],
    "max": lambda row: _search(row, max),
    "min": lambda row: _search(row, min),
    "argmax": lambda row: _search(row, max)[1:],
    "argmin": lambda row: _search(row, min)[1:],
    "any": lambda row: [any(row)],
    "all": lambda row: [all(row)],
    "count_nonzero": lambda row: [sum(map(bool, row))],
}
_WRAPPING: dict[str, Callable[[list[int]], int]] = {"sum": sum, "nansum": sum, "prod": math.prod}


def _split(row: list[Any]) -> list[list[Any]]:
    return [[v.real for v in row], [v.imag for v in row]] if isinstance(row[0], complex) else [row]


def _in_range(operation: str, parts: list[list[Any]]) -> bool:
    """Whether the bounds apply. For most, nothing on the way may overflow or underflow."""
    sizes = [abs(v) for part in parts for v in part if v]
    ranged = operation in RANGED and len(parts) == 1
    low, high = (0, math.inf) if ranged else (2.0**-30, 2.0**30)
    if not all(low < size < high for size in sizes):
        return False
    if operation == "prod" and not ranged:
        moduli = [math.hypot(*element) for element in zip(*parts, strict=True)]
        return sum(abs(math.log2(modulus)) for modulus in moduli if modulus) < 100
    return len(parts[0]) > 1 or not operation.startswith(("var", "std"))


def _shares(
    operation: str, rows: list[list[Any]], results: list[Any], dtype: torch.dtype
) -> Iterator[float]:
    """For one output, each result's error as a share of what is allowed."""
    if operation.endswith(".where"):
        operation, rows = operation.removesuffix(".where"), [list(itertools.compress(*rows))]
    elif operation == "nansum":
        rows = [[v if v == v else type(v)() for v in rows[0]]]
    elif operation == "nanmean":
        rows = [[v for v in rows[0] if v == v]]
    if not rows[0] or (operation == "logsumexp" and dtype.is_complex):
        return
    if operation in _UNROUNDED:
        for want, got in zip(_UNROUNDED[operation](rows[0]), results, strict=True):
            yield 0 if want == got or (want != want and got != got) else math.inf
        return
    if not (dtype.is_floating_point or dtype.is_complex):
        yield math.inf if (_WRAPPING[operation](rows[0]) - results[0]) % 2**64 else 0
        return
    inputs = [_split(row) for row in rows]
    if not all(_in_range(operation, parts) for parts in inputs):
        return
    info = torch.finfo(dtype)
    roundoff = Decimal(min(info.eps, torch.finfo(torch.float32).eps) / 2)
    truths = _ROUNDED[operation](*([list(map(Decimal, part)) for part in x] for x in inputs))
    actual = [part[0] for result in results for part in _split([result])]
    for truth, got in zip(truths, actual, strict=True):
        allowed = truth.bound * roundoff
        if info.bits == 16:
            allowed += max(abs(truth.value) + allowed, Decimal(info.tiny)) * Decimal(info.eps / 2)
        subnormal = info.bits > 16 and 0 < abs(truth.value) < info.tiny
        if subnormal or abs(truth.value) + allowed > info.max:
            continue
        error = abs(Decimal(got) - truth.value) if math.isfinite(got) else None
        if error is None or (error and not allowed):
            yield math.inf
        else:
            yield float(_CLOSE.divide(error, allowed)) if error else 0


def error(trial: Trial, outputs: Sequence[Tensor]) -> float | None:
    """The worst error in the first rows, as a share of its bound. None where no bound applies."""
    name, first = trial.operation, trial.inputs[0]
    if name.removesuffix(".where") not in _ROUNDED | _UNROUNDED or not first.numel():
        return None
    length = math.prod(first.shape[dim] for dim in trial.dims)
    budget = _COSTLY_ELEMENTS if name in _COSTLY else _ELEMENTS
    if length > 32 * budget:
        return None
    count, last = max(budget // length, 1), tuple(range(-len(trial.dims), 0))
    inputs = [
        x.movedim(trial.dims, last).reshape(-1, length)[:count].tolist() for x in trial.inputs
    ]
    results = [output.reshape(-1)[:count].tolist() for output in outputs]
    with decimal.localcontext(_UNLIMITED):
        shares = [
            share
            for rows, row in zip(zip(*inputs, strict=True), zip(*results, strict=True), strict=True)
            for share in _shares(name, list(rows), list(row), outputs[0].dtype)
        ]
    return max(shares, default=None)
