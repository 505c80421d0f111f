"""Maps, softmax, the norms, and the gradients of the built-in reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance.composed.define import (
    BFLOAT16,
    FLOAT32,
    MAIN,
    define,
    define_float32,
    values_like,
)
from reduce_conformance.operations import RANGED, Dims, Operation
from reduce_runtime import scalar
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
_SUITED = {"prod": "near-one", "amax": "ties", "amin": "ties"}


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
    planes = partial(define, takes_out=True, native=False, signature="AB,AB,B,A")
    once, again = (partial(_map, _affine, scale=scale) for scale in (0.3, -7.0))
    yield from planes("map.broadcast", once, samples, sibling="map.scaled")
    yield from planes("map.scaled", again, "5xr301", gradients=(), sibling="map.broadcast")
    yield from planes(
        "map.mixed",
        partial(_map, _mixed),
        samples,
        gradients=FLOAT32,
        signature="AB,AB,AB,B,A",
        further_inputs=(torch.int64, torch.bfloat16, torch.bool),
    )
    for group, names in _ELEMENTARY.items():
        yield from define(
            f"map.{group}",
            _each(names),
            "5xr301",
            gradients=FLOAT32,
            labels=names,
            values=("moderate", "wide", "edges"),
        )


def _each(names: tuple[str, ...]) -> Callable[..., Any]:
    def traced(x: Scalar) -> tuple[Scalar, ...]:
        return tuple(getattr(scalar, name)(x) for name in names)

    def function(library: Any, dims: Dims, x: Tensor) -> Any:
        return rr.map(traced, x) if library is rr else [getattr(x, name)() for name in names]

    return function


def _softmax(name: str, library: Any, dims: Dims, x: Tensor, *mask: Tensor, **options: Any) -> Any:
    where = {"where": mask[0]} if mask else {}
    return getattr(library, name)(x, dims[0], **where, **options)


def _cross_entropy(library: Any, dims: Dims, x: Tensor, noise: Tensor, **options: Any) -> Tensor:
    """Some rows are ignored."""
    classes = x.shape[1]
    targets = torch.where(noise % 7 == 0, -100, (noise >> 8) % classes)
    if options.pop("weighted", False):
        options["weight"] = values_like([classes], x, 5).abs()
    return library.functional.cross_entropy(x, targets, **options)


def _softmaxes() -> Iterator[Operation]:
    masked = partial(define_float32, dtypes=MAIN, native=False, further_inputs=(torch.bool,))
    for name in ("softmax", "log_softmax"):
        yield from define(name, partial(_softmax, name), _ROWS, takes_out=True)
        yield from masked(f"{name}.where", partial(_softmax, name), _ROWS)
    widened = partial(_softmax, "softmax", dtype=torch.float32)
    yield from define("softmax.widened", widened, "5xr301", dtypes=BFLOAT16, gradients=BFLOAT16)
    targets: dict[str, Any] = {"signature": "NC,NC,N", "further_inputs": (torch.int64,)}
    samples = "19xr301 37xr7 3xr50257"
    yield from define("cross_entropy", _cross_entropy, samples, batched=False, **targets)
    smoothed = partial(_cross_entropy, weighted=True, label_smoothing=0.1, reduction="none")
    yield from define_float32("cross_entropy.smoothed", smoothed, samples, **targets)


def _last_dims(name: str, library: Any, dims: Dims, x: Tensor, *affine: Tensor) -> Tensor:
    return getattr(library.functional, name)(x, x.shape[dims[0] :], *affine, eps=1e-5)


def _group_norm(library: Any, dims: Dims, x: Tensor, *affine: Tensor) -> Tensor:
    return library.functional.group_norm(x, math.gcd(x.shape[1], 4), *affine)


def _batch_norm(training: bool, library: Any, dims: Dims, x: Tensor, *affine: Tensor) -> Any:
    mean, variance = (values_like(x.shape[1:2], affine[0], number).abs() for number in (5, 6))
    return library.functional.batch_norm(x, mean, variance, *affine, training), mean, variance


def _norms() -> Iterator[Operation]:
    norm = partial(define, values=("moderate", "offset", "sizes"), signature="NCHW,NCHW,C,C")
    for name, affine in (("layer_norm", "reduced,reduced"), ("rms_norm", "reduced")):
        yield from norm(name, partial(_last_dims, name), _TRAILING, signature=f",all,{affine}")
    yield from norm("group_norm", _group_norm, "3xr8xr5xr7 2xr6xr33xr35 9xr64xr2xr2")
    batch = partial(norm, samples="r3x8xr5xr7 r5x3xr33xr35 r67x20xr1xr1", batched=False)
    train, evaluate, wider = partial(_batch_norm, True), partial(_batch_norm, False), FLOAT32 * 2
    yield from batch("batch_norm", train)
    yield from batch("batch_norm.eval", evaluate, dtypes=FLOAT32, gradients=FLOAT32)
    yield from batch(
        "batch_norm.mixed", train, dtypes=BFLOAT16, gradients=BFLOAT16, further_inputs=wider
    )


def _reduction(name: str, library: Any, dims: Dims, *inputs: Tensor) -> Any:
    home = library.linalg if library is not rr and name.startswith("vec") else library
    return getattr(home, name)(*inputs, dim=dims[0])


_WEIGHTED = rr.Reduction(
    name="weighted",
    identity=(0, 0),
    lift=lambda x, w: (scalar.tanh(x) * abs(w), abs(w)),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    finish=lambda state: state[0] / state[1],
)


def _gradients() -> Iterator[Operation]:
    for name in _DIFFERENTIABLE.split():
        yield from define(
            f"gradient.{name}",
            partial(_reduction, name),
            "5xr301 r67x19",
            dtypes=(),
            gradients=MAIN if name in ("mean", "var", "logsumexp") else FLOAT32,
            values=(_SUITED.get(name, "moderate"), *["sizes"] * (name in RANGED)),
        )
    with_a_row = partial(define, samples="5xr301 67xr19", dtypes=(), signature="AB,AB,B")
    yield from with_a_row("gradient.vecdot", partial(_reduction, "vecdot"))
    yield from with_a_row(
        "gradient.custom", lambda library, dims, *x: rr.reduce(_WEIGHTED, x, dims), native=False
    )


def operations() -> Iterator[Operation]:
    for group in (_maps, _softmaxes, _norms, _gradients):
        yield from group()
