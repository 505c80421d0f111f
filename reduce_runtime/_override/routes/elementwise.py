"""The `elementwise` group: the operators that are not one exactly rounded IEEE operation."""

from __future__ import annotations

import functools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._override.audit import exact
from reduce_runtime._override.audit.ledger import thread, with_serving
from reduce_runtime._override.operators import NUMBERS
from reduce_runtime._override.routes import complex_numbers, functions, ranges
from reduce_runtime._override.routes.functions import Function
from reduce_runtime._override.routes.ranges import rounded
from reduce_runtime._override.routes.route import MEAN, NONE, Check, Route, Serve, edited
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.out import fill
from reduce_runtime.scalar._remainder import floor_divide, fmod, remainder
from reduce_runtime.scalar._rounding import trunc

aten = torch.ops.aten

#: What an argument is to a formula, unless it is None or text, which the function gets as it is.
_INPUT, _PARAMETER = range(2)


@functools.cache
def _serving(
    name: str, function: Function, keywords: tuple[str, ...], roles: tuple[Any, ...], dtype: Any
) -> Serve:
    """A formula for arguments in these roles, and the function that applies it to them."""

    def with_atens_arguments(*inputs: Any, **params: Any) -> Any:
        sources = {_INPUT: iter(inputs), _PARAMETER: iter(params.values())}
        values = [next(sources[role]) if role in sources else role for role in roles]
        positional = len(values) - len(keywords)
        named = dict(zip(keywords, values[positional:], strict=True))
        return function(*values[:positional], **named)

    inputs, numbers = ([k for k, r in enumerate(roles) if r == x] for x in (_INPUT, _PARAMETER))
    key, names = f"aten::{name}{keywords}{roles}{dtype}", tuple(f"number {k}" for k in numbers)
    formula = Formula(name, with_atens_arguments, key, names, (), lambda *_: dtype, whole=True)
    compute = accumulator(dtype)

    def serve(*args: Any, out: Any = None, **kwargs: Any) -> Tensor:
        values = (*args, *kwargs.values()) if kwargs else args
        tensors = tuple([values[k] for k in inputs])
        params = tuple([float(values[k]) for k in numbers]) if numbers else ()
        if out is None or out.dtype is dtype:
            return apply(formula, tensors, (), True, compute, params, out)[0]
        (result,) = apply(formula, tensors, (), True, compute, params)
        return fill(name, [out], [rounded(result, out.dtype)])[0]

    return serve


def _promoted(tensors: list[Tensor]) -> torch.dtype:
    """torch's rule: tensors without dims count only if their kind is above that of the others."""

    def common(some: list[Tensor]) -> torch.dtype:
        return functools.reduce(torch.promote_types, [x.dtype for x in some], torch.bool)

    with_dims, every = common([x for x in tensors if x.ndim]), common(tensors)
    return with_dims if with_dims.is_floating_point and not every.is_complex else every


def prepare(name: str, function: Function, closed: bool, /, *args: Any, **kwargs: Any) -> Serve:
    """What serves calls whose arguments are like these."""
    values = (*args, *kwargs.values())
    tensors = [x for x in values if isinstance(x, Tensor)]
    dtype = _promoted(tensors)
    if dtype.is_complex or complex in map(type, values):
        return complex_numbers.SERVED.get(name, _decline_complex)
    if not dtype.is_floating_point and closed and float not in map(type, values):
        return not_ours
    on_cpu = all(x.is_cpu for x in tensors)

    def role(x: Any) -> Any:
        if isinstance(x, Tensor):  # beside a device's tensors, one on the CPU is a number
            return _PARAMETER if x.is_cpu and not on_cpu else _INPUT
        return _PARAMETER if type(x) in NUMBERS else x

    giving = partial(_serving, name, function, tuple(kwargs), tuple(map(role, values)))
    if dtype.is_floating_point:
        return giving(dtype)
    return lambda *args, out=None, **kw: giving(torch.get_default_dtype())(*args, **kw, out=out)


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False, out: Any = None) -> Tensor:
    return edited(x, out, aten.copy_, rounded(source, x.dtype), non_blocking)


def not_ours(*args: Any, out: Any = None, **kwargs: Any) -> Any:
    return NotImplemented


def _decline_complex(*args: Any, out: Any = None, **kwargs: Any) -> Any:
    raise NotImplementedError("it has complex numbers")


def _now(name: str, function: Function, *args: Any) -> Tensor:
    return prepare(name, function, False, *args)(*args)


def _prepare_elementary(name: str, x: Tensor) -> Serve:
    serve = prepare(name, functions.ELEMENTARY[name], False, x)
    # torch's gradients of these read only the result, so a program may go on to change x in place.
    if name not in ("exp", "exp2", "expm1", "sqrt", "rsqrt", "tanh", "sigmoid") or (
        x.itemsize > 2 and name != "expm1" and not x.is_complex()
    ):
        return serve

    def on_a_copy(x: Tensor, out: Any = None) -> Tensor:
        return serve(x.clone() if x.requires_grad and torch.is_grad_enabled() else x, out=out)

    return on_a_copy


def _quotient(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return trunc(a / b) if rounding_mode else a / b


def _prepare_division(a: Any, b: Any, **mode: Any) -> Serve:
    return prepare("div", _quotient, any(mode.values()), a, b, **mode)


def _round(x: Tensor, decimals: int) -> Tensor:
    function = functions.round_to_multiple if decimals < 0 else functions.round_to_fraction
    return _now(function.__name__, function, x, float(f"1e{abs(decimals)}"))


def _are_integers(a: Any, b: Any, out: Any = None) -> bool:
    """A rehearsal of these would divide by 0."""
    return not torch.result_type(a, b).is_floating_point


def _copysign(x: Tensor, y: Tensor | float) -> Tensor:
    """A NaN counts as positive. It is the only Python number that gets here."""
    return x.copysign(y.nan_to_num() if isinstance(y, Tensor) else 0.0)


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    cos, sin = (_now(name, functions.ELEMENTARY[name], angle) for name in ("cos", "sin"))
    return torch.complex(size * cos, size * sin)


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    if x.shape[dim] % 2:
        raise RuntimeError(f"glu(): dim {dim} must have an even size, got {x.shape[dim]}")
    return x.chunk(2, dim)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    return _now("glu", functions.gated, *_halves(x, dim))


def _glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = _halves(x, dim)
    grad = grad.expand_as(gate)
    halves = (
        _now("glu", functions.gated, grad, gate),
        _now("glu_backward", functions.gate_gradient, grad, value, gate),
    )
    return torch.cat(halves, dim)


def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """The second result is for the gradient, which only torch's CPU kernel computes from it."""
    kept = _now("exp", functions.ELEMENTARY["exp"], -x.abs()) if x.is_cpu else x.new_empty(0)
    return _now("log_sigmoid", functions.log_sigmoid, x), kept


def _log_sigmoid_backward(grad: Tensor, x: Tensor, kept: Tensor) -> Tensor:
    return _now("log_sigmoid_backward", functions.log_sigmoid_backward, grad, x)


def _shrink_backward(grad: Tensor, x: Tensor, bound: float) -> Tensor:
    """A NaN passes the gradient on, where torch's vector loop gives 0 and its tail does not."""
    if grad.dtype is x.dtype is torch.float32 and abs(bound) < 1e38:  # the same, but vectorized
        return aten.threshold_backward(grad, x.abs(), bound)
    return torch.where(x.abs() <= bound, 0, grad)


def _with_plain_mask(down: Serve, grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Ascend's dropout packs its mask into bits, in an order that only its own kernel knows."""
    if mask.dtype is torch.uint8 and mask.device.type == "npu" and not thread.serving:
        ones = grad.new_ones(grad.shape)
        kept = with_serving(True, aten.native_dropout_backward, ones, mask, 2.0) != 0
        return grad * kept * scale
    return down(grad, mask, scale)


def _loss_routes(name: str, loss: Function, slope: Function) -> dict[str, Route]:
    at = 3 if name == "binary_cross_entropy" else 2

    def split(args: Any) -> tuple[int, tuple[Any, ...]]:
        return args[at] if len(args) > at else MEAN, (*args[:at], *args[at + 1 :])

    def forward(*args: Any) -> Any:
        reduction, rest = split(args)
        if reduction != NONE:
            return NotImplemented
        if name == "binary_cross_entropy":
            for what, p in zip(("input", "target"), rest, strict=False):
                if not ((p >= 0) & (p <= 1)).all():
                    raise RuntimeError(f"{name}(): all of {what} should be between 0 and 1")
        losses = _now(name, loss, *rest)
        # Unlike the other losses, torch's does not take on the dtype of a wider target.
        return rounded(losses, rest[0].dtype) if name == "huber_loss" else losses

    def gradient(grad: Any, count: Any, *rest: Any) -> Any:
        return grad * slope(*rest) / count

    def backward(grad: Tensor, *args: Any) -> Tensor:
        reduction, rest = split(args)
        count = rest[0].numel() if reduction == MEAN else 1
        return _now(f"{name}_backward", gradient, grad, count, *rest)

    return {name: _route(forward), f"{name}_backward": _route(backward)}


def _uniform(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    """torch's `rand`, which is the same on every processor, scaled by our arithmetic."""
    if (low, high) == (0, 1) or not x.is_floating_point():
        return NotImplemented
    if not (low <= high and max(-low, high, high - low) <= torch.finfo(x.dtype).max):
        return NotImplemented  # torch raises its own error
    drawn = with_serving(False, torch.empty_like(x).uniform_, generator=generator)
    result = _now("uniform", functions.stretched, drawn, float(low), float(high))
    return result.masked_fill_(result == high, low)  # rounding may have reached the open end


_route = partial(Route, by_shard=True)
prepared_route = partial(_route, prepares=True)

ROUTES = {
    **{
        name: prepared_route(partial(_prepare_elementary, name), above_autograd=True)
        for name in functions.ELEMENTARY
    },
    **{
        name: prepared_route(
            partial(prepare, name, function, name in functions.CLOSED),
            leaves=exact.SOMETIMES.get(name),
        )
        for name, function in (functions.FLOATING | functions.CLOSED).items()
    },
    **{
        name: route
        for loss, pair in functions.LOSSES.items()
        for name, route in _loss_routes(loss, *pair).items()
    },
    **{
        f.__name__: prepared_route(partial(prepare, f.__name__, f, False), leaves=_are_integers)
        for f in (fmod, remainder, floor_divide)
    },
    "div": prepared_route(_prepare_division, leaves=exact.division),
    "round": _route(_round, leaves=exact.SOMETIMES["round"]),
    **{
        name: _route(complex_numbers.SERVED[name], leaves=exact.SOMETIMES[name])
        for name in ("abs", "sgn", "reciprocal")
    },
    "signbit": _route(lambda x: x.nan_to_num().signbit(), leaves=exact.SOMETIMES["signbit"]),
    "copysign": _route(_copysign, leaves=exact.SOMETIMES["copysign"]),
    "polar": _route(_polar),
    "glu": _route(_glu),
    "glu_backward": _route(_glu_backward),
    "log_sigmoid_forward": _route(_log_sigmoid),
    "log_sigmoid_backward": _route(_log_sigmoid_backward),
    **dict.fromkeys(["hardshrink_backward", "softshrink_backward"], _route(_shrink_backward)),
    "uniform": _route(_uniform, check=Check.NONE),
    **ranges.ROUTES,
}
ROUTES["native_dropout_backward"] = ROUTES["native_dropout_backward"]._replace(
    around=_with_plain_mask
)
if "copy" not in exact.ALWAYS:
    ROUTES["copy"] = _route(_copy, check=Check.NONE, leaves=exact.SOMETIMES["copy"])
