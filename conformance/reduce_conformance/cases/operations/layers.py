"""Maps, softmax, the norms, and the gradients of the built-in reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance.cases.operations.operation import (
    Dims,
    Function,
    Operation,
    along_dims,
    composed,
    composed_float32,
)
from reduce_conformance.cases.operations.reductions import RANGED
from reduce_conformance.cases.values import values_like
from reduce_runtime import scalar
from reduce_runtime._catalogue import BFLOAT16, FLOAT32, MAIN, OURS
from reduce_runtime.scalar import Scalar

#: Short, odd, aligned and long rows, columns, and a middle axis.
_ROWS = "5xr301 r67x19 37xr7 9xr64 3xr4099 2xr50257 3xr33x21 r5000x3"
_TRAILING = "5xr301 37xr7 9xr64 3xr4099 2xr50257 300xr40 2x3xr5xr13"
_ELEMENTARY = {
    "exponentials": ("exp", "expm1", "exp2"),
    "logarithms": ("log", "log1p", "log2", "rsqrt"),
    "sigmoids": ("tanh", "sigmoid", "erf"),
    "trigonometry": ("sin", "cos"),
}
_DIFFERENTIABLE = (
    "sum mean prod nansum nanmean amax amin max min var std var_mean std_mean logsumexp vector_norm"
)
_TELLING_VALUES = {"prod": "near-one", "amax": "ties", "amin": "ties"}


def _affine(x: Scalar, weight: Scalar, bias: Scalar, scale: Scalar) -> Scalar:
    return (x * weight + bias) * scale


def _mixed(x: Scalar, count: Scalar, small: Scalar, flag: Scalar) -> tuple[Scalar, ...]:
    """Each input keeps its dtype, so the 64-bit integer arrives with all its bits."""
    return scalar.where(flag, x * small, x), count ^ (count >> 7), x < small


def _map(
    function: Callable[..., Any], library: Any, dims: Dims, *inputs: Tensor, **more: Any
) -> Any:
    """The last input is a column."""
    return rr.map(function, *inputs[:-1], inputs[-1][:, None], **more)


def _maps() -> Iterator[Operation]:
    samples = "5xr301 67xr16 1xr70001 1031xr3 33xr64"
    planes = partial(composed, takes_out=True, native=False, signature="AB,AB,B,A")
    once, again = (partial(_map, _affine, scale=scale) for scale in (0.3, -7.0))
    yield planes("map.broadcast", once, samples, sibling="map.scaled")
    yield planes("map.scaled", again, "5xr301", gradients=(), sibling="map.broadcast")
    yield planes(
        "map.mixed",
        partial(_map, _mixed),
        samples,
        gradients=FLOAT32,
        signature="AB,AB,AB,B,A",
        further_inputs=(torch.int64, torch.bfloat16, torch.bool),
    )
    for group, names in _ELEMENTARY.items():
        yield composed(
            f"map.{group}",
            _each(names),
            "5xr301",
            gradients=FLOAT32,
            labels=names,
            values=("moderate", "wide", "edges"),
        )


def _each(names: tuple[str, ...]) -> Function:
    def traced(x: Scalar) -> tuple[Scalar, ...]:
        return tuple(getattr(scalar, name)(x) for name in names)

    def function(library: Any, dims: Dims, x: Tensor) -> Any:
        return rr.map(traced, x) if library is OURS else [getattr(x, name)() for name in names]

    return function


def _cross_entropy(library: Any, dims: Dims, x: Tensor, noise: Tensor, **options: Any) -> Tensor:
    """Some rows are ignored."""
    classes = x.shape[1]
    targets = torch.where(noise % 7 == 0, -100, (noise >> 8) % classes)
    if options.pop("weighted", False):
        options["weight"] = values_like([classes], x, 5).abs()
    return library.cross_entropy(x, targets, **options)


def _softmaxes() -> Iterator[Operation]:
    masked = partial(composed_float32, dtypes=MAIN, native=False, further_inputs=(torch.bool,))
    for name in ("softmax", "log_softmax"):
        yield composed(name, along_dims(name), _ROWS, takes_out=True)
        yield masked(f"{name}.where", along_dims(name, masked=True), _ROWS)
    widened = along_dims("softmax", dtype=torch.float32)
    yield composed("softmax.widened", widened, "5xr301", dtypes=BFLOAT16, gradients=BFLOAT16)
    targets: dict[str, Any] = {"signature": "NC,NC,N", "further_inputs": (torch.int64,)}
    samples = "19xr301 37xr7 3xr50257"
    yield composed("cross_entropy", _cross_entropy, samples, outputs="any", **targets)
    smoothed = partial(_cross_entropy, weighted=True, label_smoothing=0.1, reduction="none")
    yield composed_float32("cross_entropy.smoothed", smoothed, samples, **targets)


def _last_dims(name: str, library: Any, dims: Dims, x: Tensor, *affine: Tensor) -> Tensor:
    return getattr(library, name)(x, x.shape[dims[0] :], *affine, eps=1e-5)


def _group_norm(library: Any, dims: Dims, x: Tensor, *affine: Tensor) -> Tensor:
    return library.group_norm(x, math.gcd(x.shape[1], 4), *affine)


def _batch_norm(training: bool, library: Any, dims: Dims, x: Tensor, *affine: Tensor) -> Any:
    mean, variance = (values_like(x.shape[1:2], affine[0], number).abs() for number in (5, 6))
    return library.batch_norm(x, mean, variance, *affine, training), mean, variance


def _norms() -> Iterator[Operation]:
    norm = partial(composed, values=("moderate", "offset", "sizes"), signature="NCHW,NCHW,C,C")
    for name, affine in (("layer_norm", "reduced,reduced"), ("rms_norm", "reduced")):
        yield norm(name, partial(_last_dims, name), _TRAILING, signature=f",all,{affine}")
    yield norm("group_norm", _group_norm, "3xr8xr5xr7 2xr6xr33xr35 9xr64xr2xr2")
    batch = partial(norm, samples="r3x8xr5xr7 r5x3xr33xr35 r67x20xr1xr1", outputs="any")
    train, evaluate, wider = partial(_batch_norm, True), partial(_batch_norm, False), FLOAT32 * 2
    yield batch("batch_norm", train)
    yield batch("batch_norm.eval", evaluate, dtypes=FLOAT32, gradients=FLOAT32)
    yield batch(
        "batch_norm.mixed", train, dtypes=BFLOAT16, gradients=BFLOAT16, further_inputs=wider
    )


_WEIGHTED = rr.Reduction(
    name="weighted",
    identity=(0, 0),
    lift=lambda x, w: (scalar.tanh(x) * abs(w), abs(w)),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    finish=lambda state: state[0] / state[1],
)


def _gradients() -> Iterator[Operation]:
    for name in _DIFFERENTIABLE.split():
        yield composed(
            f"gradient.{name}",
            along_dims(name),
            "5xr301 r67x19",
            dtypes=(),
            gradients=MAIN if name in ("mean", "var", "logsumexp") else FLOAT32,
            values=(_TELLING_VALUES.get(name, "moderate"), *["sizes"] * (name in RANGED)),
        )
    with_a_row = partial(composed, samples="5xr301 67xr19", dtypes=(), signature="AB,AB,B")
    yield with_a_row("gradient.vecdot", along_dims("vecdot"))
    yield with_a_row("gradient.custom", along_dims(_WEIGHTED), native=False)


def operations() -> Iterator[Operation]:
    for group in (_maps, _softmaxes, _norms, _gradients):
        yield from group()
