"""Ranges and windows. The host computes each element in float64, and rounds it once."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._override.audit import exact
from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._override.operators import Operator
from reduce_runtime._override.routes.route import Check, Route, Serve
from reduce_runtime._runtime.capture import table_on

aten = torch.ops.aten


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)` as on x86. To float16 that is by way of float32, where Arm rounds once."""
    if exact.may_leave_range(x, dtype):
        between = exact.INTEGER_BY_WAY_OF[dtype]
        least, x = float(torch.iinfo(between).min), x.detach() if x.itemsize > 2 else x.float()
        x = torch.where(x.abs() < -least, x, least).to(between)
    return (x.float() if dtype is torch.float16 else x).to(dtype)


def _is_whole_range(*bounds: Any, dtype: Any = None, out: Any = None, **options: Any) -> bool:
    dtype = dtype if out is None else out.dtype
    return not dtype.is_floating_point if dtype else float not in map(type, bounds)


def _filled(result: Tensor, values: Tensor) -> Tensor:
    return result.copy_(table_on(result.device, rounded(values, result.dtype)).view(result.shape))


def _places(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float64, device="cpu")


def _arange(*bounds: Any, **options: Any) -> Tensor:
    """Element i is start + i * step in float64, rounded once. The CPU always has float64."""
    result = aten.arange(*bounds, **options)
    if not result.is_cpu and all(type(n) is int and abs(n) <= 2**24 for n in bounds):
        # float32 holds these, so the device needs no copy from the host, which would wait.
        return result.copy_(torch.arange(*bounds, device=result.device).view(result.shape))
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    return _filled(result, _places(result.numel()).mul_(step).add_(start))


def _evenly(start: float, end: float, steps: int, half: float) -> Tensor:
    """Each half counts from its own end, so both ends are exact."""
    step, values = (end - start) / max(steps - 1, 1), _places(steps)
    values[: math.ceil(half)].mul_(step).add_(start)
    values[math.ceil(half) :].sub_(steps - 1).mul_(step).add_(end)
    return values


def _on_host(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Its calls are served, and not by a backend that the program chose for its device."""
    return Context().run(with_serving, False, function, *args)


def _spaced(operator: Any, start: Any, end: Any, steps: int, *base: float, **options: Any) -> Any:
    result = operator(start, end, steps, *base, **options)
    if result.is_complex():
        return NotImplemented
    half = steps / 2
    # As torch's kernels for a CPU without fused multiply-add.
    if not result.is_floating_point() and (operator is aten.linspace or steps > 1):
        start, end, half = int(start), int(end), max(steps // 2, 1)
    values = _evenly(float(start), float(end), steps, half)
    if operator is aten.logspace:
        values = _on_host(torch.pow, base[0] if base else 10.0, values)
    return _filled(result, values)


def _kaiser(length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> Tensor:
    result = aten.ones([length], **options)
    if not result.is_floating_point():
        raise RuntimeError(f"kaiser_window() expects a floating dtype, got {result.dtype}")

    def window(places: Tensor) -> Tensor:
        """The scaled function does not overflow."""
        top = places.new_full((), abs(beta))
        x = ((1 - places) * (1 + places)).sqrt() * top
        return aten.special_i0e(x) / aten.special_i0e(top) * (x - top).exp()

    steps = length + periodic
    places = _evenly(-1, 1, steps, steps / 2)[:length]
    return _filled(result, _on_host(window, places)) if length > 1 else result


def _frequencies(name: str, *args: Any, **options: Any) -> Tensor:
    """torch makes these of a range and a product."""
    return Operator(f"aten::{name}{'.out' * ('out' in options)}").run_generic(*args, **options)


def _with_out(serve: Serve, *first: Any) -> Serve:
    """An `out` sets the dtype and the device, so it is handed on."""

    def serving(*args: Any, out: Any = None, **options: Any) -> Any:
        return serve(*first, *args, **(options if out is None else {"out": out}))

    return serving


_route = partial(Route, check=Check.NONE, by_shard=True)

ROUTES = {
    "arange": _route(_with_out(_arange), leaves=_is_whole_range),
    "linspace": _route(_with_out(_spaced, aten.linspace)),
    "logspace": _route(_with_out(_spaced, aten.logspace)),
    "kaiser_window": _route(_with_out(_kaiser)),
    **{
        name: _route(_with_out(with_serving, False, _frequencies, name), counted=False)
        for name in ("fft_fftfreq", "fft_rfftfreq")
    },
}
