"""The special functions of the `elementwise` group. These expressions decide the bits."""

from __future__ import annotations

import functools
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import scalar as s
from reduce_runtime._override.routes.elementwise import prepare, prepared_route
from reduce_runtime._override.routes.functions import Function
from reduce_runtime._override.routes.route import Route, from_parts
from reduce_runtime._reduction import accumulator
from reduce_runtime.scalar import Scalar, _gamma, _normal, where
from reduce_runtime.scalar._bessel import bessel_i
from reduce_runtime.scalar._rounding import rint
from reduce_runtime.scalar._trig import cos_sin_pi

#: Above this, n! overflows float64, and torch has no finite result.
_HIGHEST_ORDER = 170


def _sinc(x: Scalar) -> Scalar:
    """Whole turns are taken off exactly, so it is 0 at every other whole number than 0."""
    t = x - 2 * rint(x * 0.5)
    sine = cos_sin_pi(where(abs(t) > 0.5, 1 - abs(t), abs(t)))[1]
    return where(abs(x) < 2.0**-40, 1, where(t < 0, -sine, sine) / (x * math.pi))


@functools.cache
def _of_order(n: int) -> Function:
    if n > _HIGHEST_ORDER:
        raise NotImplementedError(f"its order is above {_HIGHEST_ORDER}")
    return partial(_gamma.polygamma, n)


def _polygamma(first: Any, second: Any, out: Any = None) -> Tensor:
    """The form in place takes the tensor first."""
    x, n = (first, second) if isinstance(first, Tensor) else (second, first)
    if n < 0:
        raise RuntimeError("polygamma(n, x) does not support negative n.")
    return prepare(f"polygamma {n}", _of_order(n), False, x)(x, out=out)


def _mvlgamma(x: Tensor, p: int) -> Tensor:
    dtype = torch.result_type(x, 1.0)
    halves = torch.arange(p, dtype=accumulator(dtype), device=x.device) * 0.5
    terms = (x.to(halves.dtype)[..., None] - halves).lgamma()
    return (terms.sum(-1) + p * (p - 1) / 4 * _gamma.LOG_PI).to(dtype)


_FUNCTIONS: dict[str, Function] = {
    "lgamma": _gamma.lgamma,
    "digamma": _gamma.digamma,
    "special_zeta": _gamma.zeta,
    **dict.fromkeys(["i0", "special_modified_bessel_i0"], partial(bessel_i, 0, False)),
    **dict.fromkeys(["special_i1", "special_modified_bessel_i1"], partial(bessel_i, 1, False)),
    "special_i0e": partial(bessel_i, 0, True),
    "special_i1e": partial(bessel_i, 1, True),
    "special_erfcx": _normal.erfcx,
    "special_ndtri": _normal.ndtri,
    "special_entr": lambda x: where(x < 0, -math.inf, where(x == 0, 0, -x * s.log(x))),
    "sinc": _sinc,
}

ROUTES = {
    **{name: prepared_route(partial(prepare, name, f, False)) for name, f in _FUNCTIONS.items()},
    "polygamma": Route(_polygamma, by_shard=True),
    "mvlgamma": from_parts(_mvlgamma),
}
