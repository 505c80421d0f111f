"""Convolutions: matrix products of a weight and windows."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from reduce_runtime._ops.core.arguments import check_floating, check_tensor
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply, ending_in, reshaped, run
from reduce_runtime._ops.nn.matmul import PRODUCT, broadcast, check_one_dtype, launch, sum_to
from reduce_runtime._ops.nn.windows import Sweep, slab_size, slabs, windows
from reduce_runtime._runtime.call import OPERATIONS, Call, Operation, Saved
from reduce_runtime._runtime.launch import Kernel, Tensors

Sizes: TypeAlias = int | Sequence[int]

#: The three tensors of a convolution. Any one is a sum of products of the other two.
INPUT, WEIGHT, OUTPUT = range(3)
#: The fewest channels whose weights' gradients are worth a launch.
_LEAST_CHANNELS = 8


def _contract(call: Call, operands: Tensors, result: Tensor) -> None:
    """Sum the products over the last three dims."""
    dims = tuple(range(result.ndim, result.ndim + 3))
    launch(Call(PRODUCT, dims, False, call.dtype, (), call.backend), operands, (result,))


def _convolve(
    call: Call, x: Tensor, weight: Tensor, bias: Tensors, sweeps: Sequence[Sweep], y: Tensor
) -> None:
    """The weight's dims end in (group, output, input, tap's row, tap's column)."""
    groups = weight.shape[-5]
    # The launch's dims end in (image, group, output, row, column, input, tap's row, tap's column).
    weight = weight[..., None, :, :, None, None, :, :, :]
    bias = [b.unflatten(-3, (groups, -1))[..., None, None, None] for b in bias]
    for some, part in slabs(x, sweeps, y):
        some = some.unflatten(-5, (groups, -1)).movedim(-5, -3).unsqueeze(-6)
        _contract(call, (some, weight, *bias), part.unflatten(-3, (groups, -1)))


def _input_gradient(call: Call, weight: Tensor, g: Tensor, sweeps: list[Sweep], x: Tensor) -> None:
    """A convolution with the flipped weight for each set of elements that the same taps meet."""
    flipped = weight.flip(-2, -1).transpose(-4, -3)
    phases = [list(sweep.phases(size)) for sweep, size in zip(sweeps, x.shape[-2:], strict=True)]
    if any(sweep.stride > 1 for sweep in sweeps):
        x.zero_()
    for (rows, high, down), (columns, wide, across) in itertools.product(*phases):
        _convolve(call, g, flipped[..., high, wide], (), (down, across), x[..., rows, columns])


def _weight_gradient(call: Call, x: Tensor, g: Tensor, sweeps: list[Sweep], weight: Tensor) -> None:
    """Each sum spans the whole batch, so the input is padded a few channels at a time."""
    groups, _, inputs = weight.shape[-5:-2]
    channels = max(slab_size(x) * x.shape[-3] // max(x.numel(), 1), _LEAST_CHANNELS)
    step = max(channels // inputs, 1)
    # The launch's dims end in (group, output, input, tap's row, tap's column, image, row, column).
    g = g.unflatten(-3, (groups, -1)).movedim(-5, -3)[..., None, None, None, :, :, :]
    x = x.unflatten(-3, (groups, inputs))
    for group, first in itertools.product(range(0, groups, step), range(0, inputs, channels)):
        some = x.narrow(-4, group, min(step, groups - group))[..., first : first + channels, :, :]
        seen = windows(some, sweeps, g.shape[-2:]).movedim((-7, -4, -3), (-3, -2, -1))
        part = weight[..., group : group + step, :, first : first + channels, :, :]
        grads = g.narrow(-8, group, part.shape[-5])
        _contract(call, (grads, seen.unsqueeze(-7)), part)


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[1] > 1 and x.stride(1) == 1 and not x.is_contiguous()


class _Convolution(Operation):
    """Computes one of the three tensors. All have 4 dims, after any that vmap adds.

    For OUTPUT its inputs are the input, the weight and perhaps a bias, and `dtype=` leaves the
    result unrounded. Otherwise they are all three, and the wanted one gives only its shape.
    """

    name = "conv2d"
    params = (
        *("row stride", "column stride", "row dilation", "column dilation"),
        *("top", "left", "bottom", "right", "groups"),
    )

    def __init__(self, wanted: int, key: str) -> None:
        self.wanted, self.key = wanted, key
        OPERATIONS[key] = self

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        return call.but(params=tuple([float(number) for number in call.params]))

    def _sweeps(self, call: Call, inputs: Tensors) -> list[Sweep]:
        numbers = [int(number) for number in call.params]
        return [Sweep(inputs[WEIGHT].shape[k - 2], *numbers[k:6:2]) for k in (0, 1)]

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        x, weight = inputs[:2]
        batch = broadcast(self.name, "batches of", *(tensor.shape[:-4] for tensor in inputs))
        if self.wanted == OUTPUT:
            sides = zip(x.shape[-2:], self._sweeps(call, inputs), call.params[6:8], strict=True)
            counts = [(n + s.before + int(end) - s.reach(1)) // s.stride + 1 for n, s, end in sides]
            # A graph may meet other tensors than it was checked with.
            check_one_dtype(self.name, inputs)
            channels, biases = int(call.params[-1]) * weight.shape[-3], inputs[2:]
            unfit = [b.shape[-3] != weight.shape[-4] for b in biases] + [n < 1 for n in counts]
            if x.shape[-3] != channels or any(unfit):
                shapes = [tuple(tensor.shape) for tensor in inputs]
                raise RuntimeError(f"{self.name}(): the input, weight and bias {shapes} do not fit")
            shape, models = [x.shape[-4], weight.shape[-4], *counts], inputs[:2]
        else:
            shape, models = list(inputs[self.wanted].shape[-4:]), inputs[1:]
        last = not batch and any(map(_is_channels_last, models))
        layout = torch.channels_last if last else torch.contiguous_format
        dtype = call.dtype or weight.dtype
        return (torch.empty(batch + shape, dtype=dtype, device=x.device, memory_format=layout),)

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        sweeps, groups = self._sweeps(call, inputs), (int(call.params[-1]), -1)

        def kernel(inputs: Tensors, results: Tensors) -> None:
            (y,) = results
            if not all(tensor.numel() for tensor in (*inputs, y)):
                y.zero_()
                return
            x, weight, *rest = (t.expand(*y.shape[:-4], *t.shape[-4:]) for t in inputs)
            if self.wanted == OUTPUT:
                _convolve(call, x, weight.unflatten(-4, groups), rest, sweeps, y)
            elif self.wanted == INPUT:
                _input_gradient(call, weight.unflatten(-4, groups), rest[0], sweeps, y)
            else:
                _weight_gradient(call, x, rest[0], sweeps, y.unflatten(-4, groups))

        return kernel

    def _factors(self) -> list[int]:
        return [k for k in (INPUT, WEIGHT, OUTPUT) if k != self.wanted]

    def saves(self, call: Call, inputs: Tensors, results: Tensors) -> Collection[int]:
        a, b = self._factors()
        return [k for k, other in ((a, b), (b, a)) if inputs[other].requires_grad]

    def gradients(
        self, saved: Saved, grads: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        call, (inputs, _), (g,) = saved.call, saved.tensors(), grads
        assert g is not None
        three = [g if k == self.wanted else inputs[k] for k in range(3)]
        gradients: list[Tensor | None] = [None] * len(inputs)
        for k in self._factors():
            if needed[k]:
                derived = call.but(operation=_OPERATIONS[k], dtype=None)
                (whole,) = run(derived, three[:2] if k == OUTPUT else three)
                gradients[k] = sum_to(whole, inputs[k], call.backend)
        if self.wanted == OUTPUT and inputs[2:] and needed[2]:
            gradients[2] = sum_to(g, inputs[2], call.backend)
        return gradients

    def tangents(self, saved: Saved, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        inputs, (y,) = saved.tensors()
        factors = inputs[:2] if self.wanted == OUTPUT else inputs
        terms = [
            run(saved.call, [*factors[:k], tangent, *factors[k + 1 :]])[0]
            for k in self._factors()
            if (tangent := tangents[k]) is not None
        ]
        if self.wanted == OUTPUT and inputs[2:] and tangents[2] is not None:
            terms.append(tangents[2].expand(y.shape).contiguous())
        return [sum(terms[1:], terms[0]) if terms else None]


_OPERATIONS = [
    _Convolution(INPUT, "convolution_input_gradient"),
    _Convolution(WEIGHT, "convolution_weight_gradient"),
    _Convolution(OUTPUT, "convolution"),
]
CONVOLUTION = _OPERATIONS[OUTPUT]


def check_sizes(name: str, argument: str, value: Any, rank: int, least: int) -> list[int]:
    """A number for each dim of an image."""
    listed = list(value) if isinstance(value, (tuple, list)) else [value]
    if any(isinstance(n, bool) or not hasattr(n, "__index__") for n in listed):
        raise TypeError(f"{name}(): {argument} must be an int or a tuple of ints, got {value!r}")
    if len(listed) not in (1, rank) or any(n < least for n in listed):
        raise RuntimeError(
            f"{name}(): {argument} must be 1 or {rank} ints of at least {least}, got {value!r}"
        )
    return [operator.index(n) for n in listed] * (rank // len(listed))


def _padding(
    name: str, padding: Any, reaches: Sequence[int], strides: Sequence[int]
) -> tuple[list[int], list[int]]:
    """The zeros before and after each dim."""
    if not isinstance(padding, str) or padding == "valid":
        sizes = check_sizes(name, "padding", 0 if padding == "valid" else padding, len(strides), 0)
        return sizes, sizes
    if padding != "same":
        raise RuntimeError(f"{name}(): padding must be 'valid', 'same' or ints, got {padding!r}")
    if math.prod(strides) != 1:
        raise RuntimeError(f"{name}(): padding='same' needs a stride of 1")
    return [(n - 1) // 2 for n in reaches], [n // 2 for n in reaches]


def _check_tensors(name: str, rank: int, tensors: Sequence[Tensor], groups: Any) -> None:
    for argument, tensor in zip(("input", "weight", "bias"), tensors, strict=False):
        check_tensor(name, argument, tensor)
    x, weight, *bias = tensors
    check_one_dtype(name, tensors)
    check_floating(name, x.dtype)
    if x.ndim - rank not in (1, 2) or weight.ndim != rank + 2 or 0 in weight.shape[1:]:
        raise RuntimeError(
            f"{name}(): needs a {rank + 1}-d or {rank + 2}-d input and a {rank + 2}-d weight that "
            f"is not empty, got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    outputs, channels = weight.shape[0], x.shape[-rank - 1]
    if outputs % groups or channels != groups * weight.shape[1]:
        raise RuntimeError(
            f"{name}(): a weight of {tuple(weight.shape)} in {groups} groups does not fit an input "
            f"of {channels} channels"
        )
    if bias and bias[0].shape != (outputs,):
        raise RuntimeError(f"{name}(): bias must have shape {(outputs,)}, got {bias[0].shape}")


def _conv(
    rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any, backend: str | None
) -> Tensor:
    name, (stride, padding, dilation, groups) = f"conv{rank}d", options
    (groups,) = check_sizes(name, "groups", groups, 1, 1)
    _check_tensors(name, rank, [x, weight] if bias is None else [x, weight, bias], groups)
    strides = check_sizes(name, "stride", stride, rank, 1)
    dilations = check_sizes(name, "dilation", dilation, rank, 1)
    reaches = [(weight.shape[2 + k] - 1) * dilations[k] + 1 for k in range(rank)]
    before, after = _padding(name, padding, reaches, strides)
    padded = [x.shape[k - rank] + before[k] + after[k] for k in range(rank)]
    if any(padded[k] < reaches[k] or not x.shape[k - rank] for k in range(rank)):
        raise RuntimeError(
            f"{name}(): a window of {reaches} does not fit an input of {tuple(x.shape)}, padded "
            f"to {padded}"
        )
    if padding == "same":  # a trace holds the padding for these sizes
        weight = ending_in(weight, [int(n) for n in weight.shape[2:]])
    batched, one, zero = x.ndim == weight.ndim, [1] * (2 - rank), [0] * (2 - rank)
    inputs = [x if batched else x.unsqueeze(0), weight]
    inputs = [t.unsqueeze(2) for t in inputs] if rank == 1 else inputs
    inputs += [] if bias is None else [bias[None, :, None, None]]
    params = (*one, *strides, *one, *dilations, *zero, *before, *zero, *after, groups)
    (y,) = apply(CONVOLUTION, tuple(inputs), (), True, None, params, None, backend)
    if batched and rank == 2:
        return y
    return reshaped(y, [*y.shape[0 if batched else 1 : 2], *y.shape[-rank:]])


@takes_arrays
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.conv1d`. Each result is the tree over a window's (channel, position), plus the bias."""
    return _conv(1, input, weight, bias, stride, padding, dilation, groups, backend=backend)


@takes_arrays
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.conv2d`. Each result is the tree over a window's (channel, row, column), plus the bias."""
    return _conv(2, input, weight, bias, stride, padding, dilation, groups, backend=backend)
