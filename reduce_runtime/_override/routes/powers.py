"""Powers and logarithms in the `elementwise` group. These expressions decide the bits."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from torch import Tensor

from reduce_runtime import scalar as s
from reduce_runtime._override.routes.elementwise import Serve, not_ours, prepare, prepared_route
from reduce_runtime._override.routes.functions import Function
from reduce_runtime.scalar import Scalar, maximum, where
from reduce_runtime.scalar._math import signed_pow

#: `pow` by its exponent. Any other is `signed_pow`.
_POWERS: dict[float, Function] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: s.sqrt,
    -0.5: s.rsqrt,
}


def _prepare_power(base: Any, exponent: Any) -> Serve:
    general = prepare("pow", signed_pow, True, base, exponent)
    if type(exponent) not in (int, float) or general is not_ours:
        return general
    special = {n: prepare(f"pow {n}", f, False, base) for n, f in _POWERS.items()}

    def serve(base: Tensor, exponent: float, out: Any = None) -> Tensor:
        if exponent in special:
            return special[exponent](base, out=out)
        return general(base, exponent, out=out)

    return serve


def _logaddexp(a: Scalar, b: Scalar, exp: Function = s.exp, scale: float = 1) -> Scalar:
    return maximum(a, b) + s.log1p(exp(where(a == b, 0, -abs(a - b)))) * scale


_LOGARITHMS: dict[str, Function] = {
    "log10": lambda x: s.log(x) * math.log10(math.e),
    "logaddexp": _logaddexp,
    "logaddexp2": lambda a, b: _logaddexp(a, b, s.exp2, math.log2(math.e)),
}

ROUTES = {
    "pow": prepared_route(_prepare_power),
    **{name: prepared_route(partial(prepare, name, f, False)) for name, f in _LOGARITHMS.items()},
}
