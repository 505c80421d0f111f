"""The `random` group.

torch's CPU kernels judge the arguments, on one element and with a generator of their own. So every
device raises the same errors, and does so before the program's generator has moved.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from reduce_runtime import _ops
from reduce_runtime._ops.random import categorical, distributions, gradients, rejection
from reduce_runtime._ops.random.streams import counters, draw
from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._override.operators import names, tensors_in
from reduce_runtime._override.random.generators import check_not_captured, on_host
from reduce_runtime._override.random.rows import refuse_by_row, stream_for
from reduce_runtime._override.routes import elementwise, indexing
from reduce_runtime._override.routes.route import Check, Route, Serve
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime import out as rules_of_out
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.modes import is_unwatched
from reduce_runtime._runtime.registry import BackendError

aten = torch.ops.aten

_JUDGE = Generator()
_MAIN = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DROPOUT = "dropout has no stream for each row; call model.eval() first"


def _blank(x: Tensor, value: float = 1) -> Tensor:
    return torch.full((min(x.numel(), 1),), value, device="cpu").to(x.dtype)


def _require(holds: Any, operator: Serve, *args: Any) -> None:
    """Unless it holds for every element, raise what the operator does on the CPU."""
    if isinstance(holds, Tensor):
        check_not_captured(holds.device)  # reading it would wait for the device
        holds = holds.all()
    if not holds:
        operator(*[x.cpu() if isinstance(x, Tensor) else x for x in args], generator=_JUDGE)
        raise RuntimeError(f"{operator.__name__}(): an argument is out of its range")


def _checked_out(name: str, out: Tensor | None, like: Tensor, dtype: Any = None) -> Any:
    if out is not None:
        if 0 in out.stride():  # torch has an error for an expanded tensor
            torch.empty_strided(out.shape, out.stride(), device="cpu").neg_()
        rules_of_out.check(name, [out], [dtype or out.dtype], like.device)
    return out


def _drawn(function: Serve, x: Tensor, generator: Any, *operands: Any) -> Tensor:
    """Overwrite `x`. The operands are tensors that broadcast to it, and then numbers."""
    tensors = tensors_in(operands)
    stream = stream_for(x.shape, x.device, generator)
    return draw(function, stream, (x, *tensors), x.dtype, *operands[len(tensors) :], out=x)[0]


@functools.lru_cache(maxsize=256)
def _last_below(high: float, low: float, dtype: torch.dtype) -> float:
    ends = torch.tensor([high, low], dtype=torch.float64, device="cpu")
    high_end, low_end = ends.to(accumulator(dtype)).to(dtype)
    return float(torch.nextafter(high_end, low_end))


def _uniform(x: Tensor, low: float = 0, high: float = 1) -> tuple[float, ...]:
    return low, high - low, _last_below(high, low, x.dtype.to_real())


def _normal(x: Tensor, mean: float = 0, std: float = 1) -> tuple[float, ...]:
    return mean, std / math.sqrt(2) if x.is_complex() else std


def _exponential(x: Tensor, rate: float = 1) -> tuple[float, ...]:
    limits = torch.finfo(x.dtype)
    return rate, limits.tiny * limits.eps * (rate < math.inf)


def _geometric(x: Tensor, p: float) -> tuple[float, ...]:
    if x.is_floating_point():
        return p, math.inf
    most = torch.iinfo(x.dtype).max
    return p, most - (most >> 24)  # which float32 holds


#: From a call's tensor and arguments to the numbers that its function in `distributions` takes.
_NUMBERS: dict[str, Callable[..., Sequence[float]]] = {
    "uniform": _uniform,
    "normal": _normal,
    "exponential": _exponential,
    "geometric": _geometric,
    "log_normal": lambda x, mean=1, std=2: (mean, std),
    "cauchy": lambda x, median=0, scale=1: (median, scale),
    "bernoulli": lambda x, p=0.5: (p,),
}


@functools.lru_cache(maxsize=256)
def _judge(name: str, count: int, dtype: torch.dtype, *args: float) -> None:
    getattr(torch.empty(count, dtype=dtype, device="cpu"), f"{name}_")(*args, generator=_JUDGE)


def _fill(name: str, x: Tensor, *args: float, generator: Any = None, out: Any = None) -> Tensor:
    _judge(name, min(x.numel(), 1), x.dtype, *args)
    _checked_out(name, out, x, x.dtype)
    y = x if out is x and not x.is_conj() else torch.empty_like(x)
    real = torch.view_as_real(y) if y.is_complex() else y
    _drawn(getattr(distributions, name), real, generator, *_NUMBERS[name](x, *args))
    return y if out is None or out is y else rules_of_out.fill(name, [out], [y])[0]


def _normal_of(mean: Any, std: Any = 1.0, *, generator: Any = None, out: Any = None) -> Tensor:
    """One or both are tensors, and the first of those gives the dtype and the device."""
    first = tensors_in(mean, std)[0]
    blanks = [_blank(x) if isinstance(x, Tensor) else x for x in (mean, std)]
    torch.normal(*blanks, generator=_JUDGE)
    if isinstance(std, Tensor):
        _require(std >= 0, torch.normal, 0.0, std)
    shape = torch.broadcast_tensors(*tensors_in(mean, std))[0].shape
    like = first if _checked_out("normal", out, first) is None else out
    _blank(like).normal_(generator=_JUDGE)
    y, wide = like.new_empty(shape), accumulator(like.dtype.to_real())
    mean, std = (
        x.to(y.device) if isinstance(x, Tensor) else y.new_full((), x, dtype=wide)
        for x in (mean, std)
    )
    if y.is_complex():
        unit = torch.view_as_real(_fill("normal", y, generator=generator))
        y = torch.view_as_complex(unit * std.to(wide)[..., None]).add_(mean)
    else:
        _drawn(distributions.normal, y, generator, mean, std)
    return y if out is None else rules_of_out.fill("normal", [out], [y])[0]


def _bernoulli(x: Tensor, p: Tensor, *, generator: Any = None, out: Any = None) -> Tensor:
    _blank(x).bernoulli_(_blank(p).resize_(min(x.numel(), 1)).zero_(), generator=_JUDGE)
    p = p.to(x.device).expand_as(x)
    _require((p >= 0) & (p <= 1), torch.bernoulli, p)
    y = torch.empty_like(x) if _checked_out("bernoulli", out, x) is None else out
    return _drawn(distributions.bernoulli, y, generator, p)


def _bernoulli_out(p: Tensor, *, generator: Any = None, out: Tensor) -> Tensor:
    y = _checked_out("bernoulli", out, p).new_empty(p.shape)
    return rules_of_out.fill("bernoulli", [out], [_bernoulli(y, p, generator=generator, out=y)])[0]


def _multinomial(
    weights: Tensor,
    count: int,
    replacement: bool = False,
    *,
    generator: Any = None,
    out: Any = None,
) -> Tensor:
    fits = weights.ndim in (1, 2) and weights.dtype in _MAIN and 0 < weights.shape[-1] <= 2**24
    fits = fits and count > 0 and (replacement or count <= weights.shape[-1])
    _require(fits, torch.multinomial, weights, count, replacement)
    if _checked_out("multinomial", out, weights) is not None:
        torch.multinomial(_blank(weights), 1, generator=_JUDGE, out=_blank(out))
    least, largest = _ops.aminmax(weights, dim=-1, keepdim=True)
    good = (least >= 0) & (largest > 0) & (largest < math.inf)
    _require(good, torch.multinomial, weights, count, replacement)
    if weights.ndim == 1:
        refuse_by_row("multinomial needs a row of weights for each seed", generator)
    if replacement and count > 1:
        stream = stream_for((*weights.shape[:-1], count), weights.device, generator)
        y = categorical.with_replacement(stream, weights, largest, count)
    else:
        stream = stream_for(weights.shape, weights.device, generator)
        paces = categorical.paces(stream, weights)
        y = indexing.topk(paces, count)[1] if count > 1 else _ops.argmax(paces, -1, keepdim=True)
    y = y.contiguous()
    return y if out is None else rules_of_out.fill("multinomial", [out], [y])[0]


def _by_rejection(sample: Serve, operator: Serve, *args: Any, generator: Any = None) -> Tensor:
    """These take their generator by position too. Unlike torch's CPU kernels, all take 16 bits."""
    tensors = tensors_in(args)
    x, generator = tensors[0], (*args[len(tensors) :], generator)[0]
    alike = all(y.dtype is x.dtype and y.device == x.device for y in tensors)
    _require(alike and x.dtype in _MAIN, operator, *tensors)
    if sample is rejection.poisson:
        _require(x >= 0, operator, x)
    if sample is rejection.dirichlet and x.ndim == 1:
        refuse_by_row("a Dirichlet draw needs a row of concentrations for each seed", generator)
    shape = torch.broadcast_tensors(*tensors)[0].shape
    return sample(stream_for(shape, x.device, generator), *tensors).contiguous()


def _shape_gradient(operator: Serve, at: int, *tensors: Tensor) -> Tensor:
    """The sample is the tensor at this place. As in drawing it, 16 bits are taken too."""
    x = tensors[at]
    if x.dtype not in _MAIN or any(y.dtype is not x.dtype for y in tensors):
        operator(*map(_blank, tensors))
    return gradients.of_sample(x, *tensors[:at], *tensors[at + 1 :]).contiguous()


def _dropped(x: Tensor, keeping: float, generator: Any = None) -> tuple[Tensor, ...]:
    refuse_by_row(_DROPOUT, generator)
    stream, scale = stream_for(x.shape, x.device, generator), 1 / keeping if keeping else 0
    return draw(distributions.dropout, stream, (x,), (x.dtype, torch.bool), keeping, scale)


def _native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, ...]:
    if train is False or not x.numel():
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not (0 <= p <= 1 and x.dtype in _MAIN):
        torch.native_dropout(_blank(x), p, True)
    return _dropped(x, 1 - p)


def _fused_dropout(x: Tensor, keeping: float, generator: Any = None) -> tuple[Tensor, ...]:
    _blank(x).bernoulli_(keeping, generator=_JUDGE)
    y, kept = _dropped(x, keeping, generator)
    return y, kept.view(torch.uint8)


def _draws_nothing(x: Tensor, p: float, train: bool) -> bool:
    return not (train and 0 < p < 1 and x.numel() and x.layout is torch.strided)


def _dropout(x: Tensor, p: float, train: bool, out: Any = None) -> Tensor:
    """A CPU would take it apart in another way than a GPU, and round in between."""
    if not x.is_floating_point():
        _blank(x).bernoulli_(generator=_JUDGE).div_(1 - p)
    if _checked_out("dropout", out, x) is not None and x.is_leaf and x.requires_grad:
        x.mul_(1)  # autograd may refuse
    y = with_serving(False, torch.native_dropout, x, p, True)[0]
    return y if out is None else with_serving(False, out.copy_, y)


def _other_dropout(*args: Any, out: Any = None) -> Any:
    """torch builds these from `bernoulli_`, alike on every device."""
    refuse_by_row(_DROPOUT)
    return NotImplemented


def attention_dropout(stored: Serve, query: Tensor, shape: Sequence[int], p: float) -> Tensors:
    """It replaces `stored`, whose mask of the same pairs a tracer or a transform needs to see."""
    refuse_by_row(_DROPOUT)
    if not is_unwatched(query):
        return with_serving(False, stored, query, shape, p)
    return counters(with_serving(True, stream_for, shape, query.device, None), shape, query.device)


def _rrelu(
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Tensor:
    if not training:
        return with_serving(False, aten.leaky_relu, x, (low + high) / 2)
    _require(
        x.dtype in _MAIN and x.shape == noise.shape, aten.rrelu_with_noise, x, noise, 0, 1, True
    )
    _blank(x).uniform_(low, high, generator=_JUDGE)
    stream = stream_for(x.shape, x.device, generator)
    y, slopes = draw(distributions.rrelu, stream, (x,), x.dtype, low, high - low)
    noise.data.copy_(slopes)  # autograd has saved it already
    return y


def _integers(x: Tensor, generator: Any, fill: Serve, count: int) -> Tensor:
    """By torch's CPU kernel, in row-major order. It takes one or two words for each of `count`."""
    check_not_captured(x.device)
    direct = _checked_out("random_", x, x).is_cpu and x.is_contiguous()
    y = x if direct else torch.empty(x.shape, dtype=x.dtype, device="cpu")
    on_host(x.device, generator, partial(fill, y), [count, 2 * count, 0])
    return x if direct else x.copy_(y, non_blocking=True)


def _random(x: Tensor, *bounds: Any, generator: Any = None, out: Any = None) -> Any:
    if out is not x:
        return NotImplemented
    return _integers(x, generator, lambda y, g: y.random_(*bounds, generator=g), x.numel())


def _randperm(n: int, *, generator: Any, out: Tensor) -> Tensor:
    def fill(y: Tensor, generator: Generator) -> Tensor:
        return torch.randperm(n, generator=generator, out=y)

    y = out if out.shape == (n,) else out.new_empty(max(n, 0))
    _integers(y, generator, fill, n if n >= (2**32 - 1) // 20 else max(n - 1, 0))
    return out if y is out else out.resize_(n).copy_(y)


def _on_plain_tensors(serve: Serve) -> Route:
    @functools.wraps(serve)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for x in tensors_in(args, kwargs):
            if x.layout is not torch.strided or x.is_nested or x.is_quantized:
                raise BackendError("it has a sparse, nested or quantized tensor")
        return serve(*args, **kwargs)

    return Route(checked, check=Check.OWN)


_composite = partial(
    Route,
    above_autograd=True,
    above_vmap=True,
    leaves=_draws_nothing,
    check=Check.OWN,
    counted=False,
)
_SERVED: dict[str, Serve] = {
    **{name: partial(_fill, name) for name in _NUMBERS.keys() - {"normal", "bernoulli"}},
    "normal.default": partial(_fill, "normal"),
    **{
        f"normal.{types}{form}": _normal_of
        for types in ("Tensor_Tensor", "Tensor_float", "float_Tensor")
        for form in ("", "_out")
    },
    **dict.fromkeys(("bernoulli.float", "bernoulli.p"), partial(_fill, "bernoulli")),
    "bernoulli.Tensor": _bernoulli,
    "bernoulli.out": _bernoulli_out,
    "multinomial": _multinomial,
    "_standard_gamma": partial(_by_rejection, rejection.gamma, aten._standard_gamma),
    "_sample_dirichlet": partial(_by_rejection, rejection.dirichlet, aten._sample_dirichlet),
    "_standard_gamma_grad": partial(_shape_gradient, aten._standard_gamma_grad, 1),
    "_dirichlet_grad": partial(_shape_gradient, aten._dirichlet_grad, 0),
    "poisson": partial(_by_rejection, rejection.poisson, torch.poisson),
    "binomial": partial(_by_rejection, rejection.binomial, torch.binomial),
    "native_dropout": _native_dropout,
    "_fused_dropout": _fused_dropout,
    "rrelu_with_noise": _rrelu,
    "random": _random,
    "randperm.generator_out": _randperm,
}
_GRADIENT = elementwise.ROUTES["native_dropout_backward"]._replace(around=None, check=Check.NONE)
ROUTES = {
    **{name: _on_plain_tensors(serve) for name, serve in _SERVED.items()},
    "dropout": _composite(_dropout),
    **dict.fromkeys(
        names("alpha_dropout feature_dropout feature_alpha_dropout"), _composite(_other_dropout)
    ),
    # Ascend's kernel would take our mask for packed bits.
    "native_dropout_backward": _GRADIENT,
    "_masked_scale": _GRADIENT,
}
#: torch builds their other overloads from those above.
BUILT_FROM_PARTS = names("""
    rand rand_like randn randn_like randint randint_like randperm random normal normal_functional
    bernoulli rrelu_with_noise_functional rrelu_with_noise_backward
""")
