"""Layer, RMS, group and batch norm. Each expression here is part of the numerical contract."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reduce_runtime._compiler.formula import count, current, kept, over, total
from reduce_runtime._ops.core.arguments import check_floating, check_tensor
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply, ending_in, reshaped
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.core.ranges import alarming, deviation_in_range, is_huge, is_plain
from reduce_runtime._ops.reductions.extremes import AMAX
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime.scalar import Scalar, maximum, minimum, sqrt, where
from reduce_runtime.scalar._derivative import with_derivative
from reduce_runtime.scalar._math import FORMATS
from reduce_runtime.scalar._scaling import exponent_of, is_finite, power_of_two, smallest_normal


class Affine(NamedTuple):
    """The last step of a norm."""

    weight: Scalar | None
    bias: Scalar | None

    def scaled(self, y: Scalar) -> Scalar:
        return y if self.weight is None else y * self.weight

    def __call__(self, y: Scalar) -> Scalar:
        return self.scaled(y) if self.bias is None else self.scaled(y) + self.bias


def _mean(x: Scalar) -> Scalar:
    return total(x) / count()


def _largest_safe(x: Scalar) -> float:
    """Up to this size, a row's squares add up in range."""
    return 2.0 ** (FORMATS[x.type].bias // 3)


def _near_one(size: Scalar, extreme: Scalar, room: int = 0) -> Scalar:
    """1, or for an `extreme` size the power of two that brings it to about 2^room."""
    unit = where(extreme, power_of_two(room - exponent_of(size), size.type), 1)
    return with_derivative(unit, [], lambda g, y: [])


def _spread(scale: Scalar, mean: Scalar) -> tuple[Scalar, Scalar]:
    """A row's size by its stored statistics, and whether its gradient could leave the range.

    A constant row has no spread to speak of, and must not be scaled until it overflows. A scale
    of 0 loses nothing, and it is what a vector's unused lanes hold, which must raise no alarm.
    """
    size = maximum(1 / scale, minimum(abs(mean), 1))
    return size, ((size > 2.0**24) & (scale != 0)) | (size < 2.0**-24)


def _in_range(
    normalise: Callable[..., list[Scalar]], affine: Affine, x: Scalar, eps: Scalar
) -> list[Scalar]:
    """The result and the statistics, by way of a power of two that scales an extreme row.

    `normalise` gives the result, any means, the scale and the variance.
    """
    if is_plain():
        return normalise(affine, x, eps, plain=True)
    size = maximum(over(AMAX, abs(x))[0], sqrt(abs(eps)) * 2.0**-24)
    extreme = (size > _largest_safe(x)) | ((size < 2.0**-24) & (size > 0))
    unit = _near_one(size, extreme & is_finite(size), FORMATS[x.type].bias // 4)
    small = eps * unit * unit  # it must not vanish, since the row may be constant
    small = where((small == 0) & (eps > 0), smallest_normal(x), small)
    y, *means, scale, variance = normalise(affine, x * unit, small, plain=False)

    def recover(stored: Sequence[Scalar]) -> list[tuple[Scalar, Scalar]]:
        """The backward pass picks its own unit from the statistics, and searches no row again."""
        *stored_means, stored_scale = stored[1 : 2 + len(means)]
        new_unit = _near_one(*_spread(stored_scale, stored_means[0] if means else x.like(0)))
        rescaled = [(m, s * new_unit) for m, s in zip(means, stored_means, strict=True)]
        return [(unit, new_unit), (scale, stored_scale / new_unit), *rescaled]

    current.get().recover = recover
    true_scale = where(variance == 0, 1 / sqrt(eps), scale * unit)
    true_scale = with_derivative(true_scale, [scale], lambda g, y: [g * unit])
    return [y, *(mean / unit for mean in means), true_scale, variance / unit / unit]


def _inverse_root(variance: Scalar, squares: Scalar, eps: Scalar, plain: bool) -> Scalar:
    scale = 1 / sqrt(variance + eps)
    return (
        alarming(scale, squares * count() > _largest_safe(eps) ** 2 / 8) if plain else kept(scale)
    )


def _standardised(affine: Affine, x: Scalar, eps: Scalar, plain: bool) -> list[Scalar]:
    """Centres twice, since the rounding error of a large mean dwarfs a deviation's last bit."""
    mean = _mean(x)
    mean = alarming(mean, abs(mean) > _largest_safe(x) / 2) if plain else mean
    mean = with_derivative(mean, [], lambda g, y: [])  # `rest` makes up for any change in it
    deviation = x - mean
    rest = with_derivative(_mean(deviation), [x], lambda g, y: [kept(g / count())])
    squares = with_derivative(
        _mean(deviation * deviation), [x], lambda g, y: [deviation * kept(2 * g / count())]
    )
    variance = maximum(squares - rest * rest, 0)

    def through_scale(g: Scalar, y: Scalar) -> list[Scalar]:
        g = alarming(g, _spread(y, mean)[1]) if plain else g
        return [g * y * y * y * -0.5, g * y * y * y * rest]

    scale = with_derivative(
        _inverse_root(variance, squares, eps, plain), [squares, rest], through_scale
    )
    # Through a channel's slope and offset, the gradient needs just two sums over its elements.
    centred, slope = deviation - rest, affine.scaled(scale)
    shifts = [rest] if affine.bias is None else [rest, affine.bias]
    offset = with_derivative(
        affine(-rest * scale), shifts, lambda g, y: [-g * slope, g][: len(shifts)]
    )
    result = with_derivative(
        affine(centred * scale), [x, slope, offset], lambda g, y: [g * slope, g * centred, g]
    )
    return [result, mean, rest, scale, variance]


def _by_root_mean_square(affine: Affine, x: Scalar, eps: Scalar, plain: bool) -> list[Scalar]:
    squares = _mean(x * x)
    scale = _inverse_root(squares, squares, eps, plain)

    def pullback(g: Scalar, y: Scalar) -> list[Scalar]:
        factor = alarming(scale, _spread(scale, x.like(0))[1]) if plain else scale
        return [(g - y * _mean(g * y)) * factor]

    # The gradient computes it again, so that a program may change the result in place.
    y = affine(with_derivative(x * scale, [x], pullback))
    return [with_derivative(y, [y], lambda g, _: [g]), scale, squares]


def _by_statistics(
    affine: Affine, x: Scalar, mean: Scalar, variance: Scalar, eps: Scalar
) -> list[Scalar]:
    scale = 1 / sqrt(variance + eps)
    if is_plain():
        return [affine((x - mean) * kept(alarming(scale, is_huge(mean))))]
    deviation, share = deviation_in_range(x, mean)
    return [affine(deviation * kept(scale / share))]


class _Norm(Formula):
    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        dtype = inputs[0].dtype
        check_floating(self.name, dtype)
        for other in inputs[1:]:
            mixes = self.name == "rms_norm" and other.is_floating_point()  # as torch's does
            if other.dtype != dtype and other.dtype != accumulator(dtype) and not mixes:
                raise RuntimeError(
                    f"{self.name}(): the input is {dtype}, but a weight, bias or statistic is "
                    f"{other.dtype}; they must match, or be float32 beside a 16-bit input"
                )
        return super().check(call, inputs, out)


def _formulas(
    name: str, normalise: Callable[..., list[Scalar]], results: int, key: str = "", **rules: Any
) -> dict[tuple[bool, bool], Formula]:
    """One for each choice of whether there is a weight and a bias. Those are the last inputs."""

    def formula(weighted: bool, biased: bool) -> Formula:
        def function(x: Scalar, *others: Scalar, eps: Scalar) -> list[Scalar]:
            rest = [other.to(x.dtype) for other in others]
            bias, weight = (rest.pop() if there else None for there in (biased, weighted))
            return normalise(Affine(weight, bias), x, *rest, eps.to(x.dtype))[:results]

        def dtypes(input: torch.dtype, *_: torch.dtype) -> list[torch.dtype]:
            return [input, *[accumulator(input)] * (results - 1)]

        full_key = (key or name) + ":weight" * weighted + ":bias" * biased
        return _Norm(name, function, full_key, ("eps",), result_dtype=dtypes, **rules)

    return {(w, b): formula(w, b) for w, b in itertools.product((False, True), repeat=2)}


_STANDARDISED = partial(_in_range, _standardised)
_LAYER = _formulas("layer_norm", _STANDARDISED, 4, contiguous=True)
_RMS = _formulas("rms_norm", partial(_in_range, _by_root_mean_square), 2)
_GROUP = _formulas("group_norm", _STANDARDISED, 4)
_BATCH = _formulas("batch_norm", _STANDARDISED, 5)
_FROZEN = _formulas("batch_norm", _by_statistics, 1, "batch_norm_frozen")


def _moved(old: Scalar, new: Scalar, momentum: Scalar) -> Scalar:
    return (1 - momentum) * old + momentum * new


_RUNNING = Formula(
    "batch_norm",
    lambda old_mean, old_variance, mean, rest, variance, momentum, n: (
        _moved(old_mean, mean + rest, momentum),
        _moved(old_variance, variance * (n / (n - 1)), momentum),
    ),
    "batch_norm_running",
    ("momentum", "n"),
    result_dtype=lambda *dtypes: dtypes[:2],
)


def _present(name: str, shape: tuple[int, ...], **tensors: Tensor | None) -> list[Tensor]:
    """Those that are not None, each of which must have this shape."""
    present = []
    for argument, tensor in tensors.items():
        if tensor is not None:
            check_tensor(name, argument, tensor)
            if tensor.shape != shape:
                raise RuntimeError(
                    f"{name}(): {argument} has shape {tuple(tensor.shape)}, but must have {shape}"
                )
            present.append(tensor)
    return present


def _over_last_dims(
    formulas: dict[tuple[bool, bool], Formula],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    backend: str | None,
) -> Tensors:
    formula = formulas[weight is not None, bias is not None]
    name, is_rms = formula.name, formula.name == "rms_norm"
    check_tensor(name, "input", input)
    if not isinstance(normalized_shape, (tuple, list)):
        raise TypeError(f"{name}(): normalized_shape must be a tuple, got {normalized_shape!r}")
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise (ValueError if is_rms and input.ndim < len(shape) else RuntimeError)(
            f"{name}(): the input's shape {tuple(input.shape)} must end in normalized_shape "
            f"{shape}, which has at least one size"
        )
    if eps is None and is_rms:
        eps = 2.0**-52 if input.dtype == torch.float64 else 2.0**-23
    inputs = (input, *_present(name, shape, weight=weight, bias=bias))
    if torch.jit.is_tracing():
        inputs = tuple([ending_in(x, shape) for x in inputs])
    dims = tuple(range(-len(shape), 0))
    return apply(formula, inputs, dims, True, None, (eps,), None, backend)


#: It gives the result, the mean in two parts, and the scale.
layer_norm_and_statistics = partial(_over_last_dims, _LAYER)


@takes_arrays
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    backend: str | None = None,
) -> Tensor:
    """Give the last dims a mean of 0 and a variance of 1, then scale and shift each element."""
    return _over_last_dims(_LAYER, input, normalized_shape, weight, bias, eps, backend)[0]


@takes_arrays
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Divide by the root mean square of the last dims. By default `eps` is the compute type's."""
    return _over_last_dims(_RMS, input, normalized_shape, weight, None, eps, backend)[0]


def _channels(name: str, input: Tensor) -> int:
    check_tensor(name, "input", input)
    if input.ndim < 2:
        raise RuntimeError(f"{name}(): input must be (batch, channels, ...), not {input.ndim}-d")
    return input.shape[1]


@takes_arrays
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    backend: str | None = None,
) -> Tensor:
    """Layer norm over each sample's groups of channels, with a scale and shift for each channel."""
    return group_norm_and_statistics(input, num_groups, weight, bias, eps, backend)[0]


def group_norm_and_statistics(
    input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float, backend: str | None
) -> Tensors:
    channels = _channels("group_norm", input)
    if num_groups <= 0 or channels % num_groups:
        raise RuntimeError(f"group_norm(): {channels} channels do not make {num_groups} groups")
    groups = (num_groups, channels // num_groups)
    affine = _present("group_norm", (channels,), weight=weight, bias=bias)
    inputs = [
        input.unflatten(1, groups),
        *[x.view(*groups, *[1] * (input.ndim - 2)) for x in affine],
    ]
    formula, dims = _GROUP[weight is not None, bias is not None], tuple(range(2, input.ndim + 1))
    y, *statistics = apply(formula, tuple(inputs), dims, True, None, (eps,), None, backend)
    return reshaped(y, input.shape), *statistics


@takes_arrays
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    backend: str | None = None,
) -> Tensor:
    """Normalise each channel by the running statistics, or by the batch's, which update those."""
    options = (weight, bias, training, momentum, eps, backend)
    if training and _channels("batch_norm", input) == input.numel() > 0:
        raise ValueError("batch_norm(): training needs more than one value in each channel")
    return batch_norm_and_statistics(input, running_mean, running_var, *options)[0]


def batch_norm_and_statistics(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    backend: str | None,
) -> Tensors:
    """Without `training` there are no statistics."""
    name, has = "batch_norm", (weight is not None, bias is not None)
    shape = (_channels(name, input),)
    if eps < 0:
        raise ValueError(f"{name}(): eps must not be negative, got {eps}")
    running = _present(name, shape, running_mean=running_mean, running_var=running_var)
    if len(running) == 1 or not (running or training):
        error = ValueError if running else RuntimeError
        raise error(f"{name}(): needs running_mean and running_var, or in training neither")
    if any(x.requires_grad for x in running) and torch.is_grad_enabled():
        raise RuntimeError(f"{name}(): the running statistics cannot have a gradient; detach them")
    column = (*shape, *[1] * (input.ndim - 2))
    affine = [x.view(column) for x in _present(name, shape, weight=weight, bias=bias)]
    if not training:
        # A later training pass may change them before this one's backward pass has read them.
        held = [(x.clone() if torch.is_grad_enabled() else x).view(column) for x in running]
        return apply(_FROZEN[has], (input, *held, *affine), (), True, None, (eps,), None, backend)

    dims = (0, *range(2, input.ndim))
    n = math.prod([input.shape[dim] for dim in dims])
    if running:
        _FROZEN[False, False].check(Call(None, (), True, None, (eps,)), [input, *running], None)
        if torch.jit.is_tracing():  # a trace holds n as a constant
            input = ending_in(input, [int(size) for size in input.shape])
    y, mean, rest, scale, variance = apply(
        _BATCH[has], (input, *affine), dims, True, None, (eps,), None, backend
    )
    if running and n:
        statistics = [x.detach().view(shape) for x in (mean, rest, variance)]
        apply(_RUNNING, (*running, *statistics), (), True, None, (momentum, n), running, backend)
    return y, mean, rest, scale
