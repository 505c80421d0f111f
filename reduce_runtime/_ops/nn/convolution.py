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
from reduce_runtime._ops.nn.matmul import (
    PRODUCT,
    broadcast,
    check_one_dtype,
    launch,
    stored_whole,
    sum_to,
)
from reduce_runtime._ops.nn.windows import Sweep, last_dims, new_images, slab_size, slabs, windows
from reduce_runtime._runtime.call import OPERATIONS, Call, Operation, Saved
from reduce_runtime._runtime.launch import Kernel, Tensors

Sizes: TypeAlias = int | Sequence[int]

#: The three tensors of a convolution. Any one is a sum of products of the other two.
INPUT, WEIGHT, OUTPUT = range(3)
#: The fewest channels whose weights' gradients are worth a launch.
_LEAST_CHANNELS = 8
#: The fewest elements of an axis that keep a CPU's vectors busy.
_LONG_AXIS = 32
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def _contract(call: Call, operands: Tensors, result: Tensor) -> None:
    """Sum the products over the last dims, which the result lacks."""
    dims = tuple(range(result.ndim, max([x.ndim for x in operands])))
    launch(Call(PRODUCT, dims, False, call.dtype, (), call.backend), operands, (result,))


def _widened(x: Tensor, dims: int, last: int) -> Tensor:
    """With more dims of size 1, before its `last` ones."""
    return x[last_dims(*[None] * dims, *[slice(None)] * last)]


def _convolve(
    call: Call, x: Tensor, weight: Tensor, bias: Tensors, sweeps: Sequence[Sweep], y: Tensor
) -> None:
    """The weight's dims end in (group, output, input, *taps)."""
    n = len(sweeps) + 1
    groups = (weight.shape[-n - 2], -1)
    if x.is_cpu and weight.shape[-n - 1 : 1 - n] == (1, 1):
        return _depthwise(call, x, weight.flatten(-n - 2, -n), bias, sweeps, y)
    # The launch's dims end in (image, group, output, *sides, input, *taps).
    weight = _widened(weight.unsqueeze(-n - 3), n - 1, n)
    bias = [_widened(b.unflatten(-n, groups), n, 0) for b in bias]
    for some, part in slabs(x, sweeps, y):
        some = some.unflatten(1 - 2 * n, groups).movedim(1 - 2 * n, -n).unsqueeze(-2 * n)
        _contract(call, (some, weight, *bias), part.unflatten(-n, groups))


def _depthwise(
    call: Call, x: Tensor, weight: Tensor, bias: Tensors, sweeps: Sequence[Sweep], y: Tensor
) -> None:
    """With one input and one output in each group, a CPU's vectors need a long and dense axis.

    That is the channels, or else the rows of a padded image end to end, whose results between the
    rows are thrown away. The weight's dims end in (channel, *taps).
    """
    rank, channel = len(sweeps), -len(sweeps) - 1
    dense = x.stride(-1) == sweeps[-2].stride == sweeps[-1].stride == 1
    long_rows = dense and math.prod(y.shape[-2:]) > 2 * _LONG_AXIS
    last = y.shape[channel] >= _LONG_AXIS and not long_rows
    if last:
        weight = new_images(weight, weight.shape[-rank:], last).copy_(weight)
    weight = _widened(weight.unsqueeze(channel - 1), rank, rank)
    bias = [_widened(b, rank, 0) for b in bias]
    for some, part in slabs(x, sweeps, y, last):
        *sides, height, width = part.shape[-rank:]
        pitch = some.stride(-rank - 2)
        if long_rows and height > 1 and width <= pitch <= 2 * width:
            whole, length = new_images(part, (*sides, height, pitch)), (height - 1) * pitch + width
            sums = whole.flatten(-2)[..., None, :length]
            some = some.as_strided((*sums.shape, *some.shape[-rank:]), some.stride())
        elif last and part.stride(channel) != 1:
            whole = sums = new_images(part, part.shape[-rank:], last)
        else:
            whole = sums = part
        _contract(call, (some, weight, *bias), sums)
        if whole is not part:
            part.copy_(whole[..., :width])


def _input_gradient(call: Call, weight: Tensor, g: Tensor, sweeps: list[Sweep], x: Tensor) -> None:
    """A convolution with the flipped weight for each set of elements that the same taps meet."""
    rank = len(sweeps)
    flipped = weight.flip(*range(-rank, 0)).transpose(-rank - 2, -rank - 1)
    if any(sweep.stride > 1 for sweep in sweeps):
        x.zero_()
    for phase in itertools.product(*map(Sweep.phases, sweeps, x.shape[-rank:])):
        elements, taps, moves = zip(*phase, strict=True)
        _convolve(call, g, flipped[last_dims(*taps)], (), moves, x[last_dims(*elements)])


def _weight_gradient(call: Call, x: Tensor, g: Tensor, sweeps: list[Sweep], weight: Tensor) -> None:
    """Each sum spans the whole batch, so the input is padded a few channels at a time."""
    n = len(sweeps) + 1
    groups, _, inputs = weight.shape[-n - 2 : 1 - n]
    channels = max(slab_size(x) * x.shape[-n] // max(x.numel(), 1), _LEAST_CHANNELS)
    step, sides = max(channels // inputs, 1), [slice(None)] * (n - 1)
    # The launch's dims end in (group, output, input, *taps, image, *sides).
    g = _widened(g.unflatten(-n, (groups, -1)).movedim(-n - 2, -n), n, n)
    x = x.unflatten(-n, (groups, inputs))
    for group, first in itertools.product(range(0, groups, step), range(0, inputs, channels)):
        these, within = slice(group, group + step), (slice(first, first + channels), *sides)
        seen = windows(x[last_dims(these, *within)], sweeps, g.shape[1 - n :])
        seen = seen.movedim((-2 * n - 1, *range(2 - 2 * n, 1 - n)), tuple(range(-n, 0)))
        part = weight[last_dims(these, slice(None), *within)]
        grads = g.narrow(-2 * n - 2, group, part.shape[-n - 2])
        _contract(call, (grads, seen.unsqueeze(-2 * n - 1)), part)


def is_channels_last(x: Tensor) -> bool:
    return x.shape[1] > 1 and x.stride(1) == 1 and not x.is_contiguous()


class _Convolution(Operation):
    """Computes one of the three tensors. All have `rank + 2` dims, after any that vmap adds.

    For OUTPUT its inputs are the input, the weight and perhaps a bias, and `dtype=` leaves the
    result unrounded. Otherwise they are all three, and the wanted one gives only its shape.
    """

    def __init__(self, rank: int, wanted: int, key: str) -> None:
        self.rank, self.wanted, self.key, self.name = rank, wanted, key, f"conv{rank}d"
        kinds = ("stride", "dilation", "zeros before", "zeros after")
        self.params = (*[f"{kind} {k}" for kind in kinds for k in range(rank)], "groups")
        OPERATIONS[key] = self

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        return call.but(params=tuple([float(number) for number in call.params]))

    def _sweeps(self, call: Call, inputs: Tensors) -> list[Sweep]:
        numbers, rank = [int(number) for number in call.params], self.rank
        taps = inputs[WEIGHT].shape[-rank:]
        return [Sweep(taps[k], *numbers[k : 3 * rank : rank]) for k in range(rank)]

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        (x, weight), rank, first = inputs[:2], self.rank, -self.rank - 2
        batch = broadcast(self.name, "batches of", *(tensor.shape[:first] for tensor in inputs))
        if self.wanted == OUTPUT:
            ends = call.params[3 * rank : -1]
            sides = zip(x.shape[-rank:], self._sweeps(call, inputs), ends, strict=True)
            counts = [(n + s.before + int(end) - s.reach(1)) // s.stride + 1 for n, s, end in sides]
            # A graph may meet other tensors than it was checked with.
            check_one_dtype(self.name, inputs)
            outputs, channels = weight.shape[first], int(call.params[-1]) * weight.shape[first + 1]
            unfit = [b.shape[first + 1] != outputs for b in inputs[2:]] + [n < 1 for n in counts]
            if x.shape[first + 1] != channels or any(unfit):
                shapes = [tuple(tensor.shape) for tensor in inputs]
                raise RuntimeError(f"{self.name}(): the input, weight and bias {shapes} do not fit")
            shape, models = [x.shape[first], outputs, *counts], inputs[:2]
        else:
            shape, models = list(inputs[self.wanted].shape[first:]), inputs[1:]
        last = not batch and any(map(is_channels_last, models))
        layout = CHANNELS_LAST[rank] if last else torch.contiguous_format
        dtype = call.dtype or weight.dtype
        return (torch.empty(batch + shape, dtype=dtype, device=x.device, memory_format=layout),)

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        sweeps, groups = self._sweeps(call, inputs), (int(call.params[-1]), -1)
        first = -self.rank - 2

        def kernel(inputs: Tensors, results: Tensors) -> None:
            (y,) = results
            if not all(tensor.numel() for tensor in (*inputs, y)):
                y.zero_()
                return
            if self.wanted != OUTPUT:
                inputs = (*inputs[:OUTPUT], stored_whole(inputs[OUTPUT]))
            x, weight, *rest = (t.expand(*y.shape[:first], *t.shape[first:]) for t in inputs)
            if self.wanted == OUTPUT:
                _convolve(call, x, weight.unflatten(first, groups), rest, sweeps, y)
            elif self.wanted == INPUT:
                _input_gradient(call, weight.unflatten(first, groups), rest[0], sweeps, y)
            else:
                _weight_gradient(call, x, rest[0], sweeps, y.unflatten(first, groups))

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
                derived = call.but(operation=CONVOLUTIONS[self.rank][k], dtype=None)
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


#: By rank, and then by the wanted tensor. A line is an image of one row.
CONVOLUTIONS = {
    rank: [
        _Convolution(rank, wanted, key + ending)
        for wanted, ending in enumerate(["_input_gradient", "_weight_gradient", ""])
    ]
    for rank, key in ((2, "convolution"), (3, "convolution3d"))
}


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
    for k, tensor in enumerate(tensors):  # torch 2.5 cannot compile a `zip` of unequal lengths
        check_tensor(name, ("input", "weight", "bias")[k], tensor)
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


def _params(groups: int, *sides: Sequence[int]) -> tuple[int, ...]:
    """From strides, dilations, and the zeros before and after. A line gets a row's neutral ones."""
    rows = [[neutral] * (2 - len(sides[0])) for neutral in (1, 1, 0, 0)]
    return (*[n for row, side in zip(rows, sides, strict=True) for n in (*row, *side)], groups)


def convolve(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    backend: str | None = None,
) -> Tensor:
    name = f"conv{rank}d"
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
    batched = x.ndim == weight.ndim
    inputs = [x if batched else x.unsqueeze(0), weight]
    inputs = [t.unsqueeze(2) for t in inputs] if rank == 1 else inputs
    inputs += [] if bias is None else [_widened(bias[None], max(rank, 2), 0)]
    params = _params(groups, strides, dilations, before, after)
    operation = CONVOLUTIONS[max(rank, 2)][OUTPUT]
    (y,) = apply(operation, tuple(inputs), (), True, None, params, None, backend)
    if batched and rank > 1:
        return y
    return reshaped(y, [*y.shape[0 if batched else 1 : 2], *y.shape[-rank:]])


def transpose(
    x: Tensor, weight: Tensor, size: Sequence[int], groups: int, *options: Sequence[int]
) -> Tensor:
    """A transposed convolution of this size, as the gradient of a convolution's input.

    The options are the dilation, padding, stride and output padding of each side.
    """
    (dilations, before, strides, extra), rank = options, len(size)
    after = list(map(operator.sub, before, extra))
    params = _params(groups, strides, dilations, before, after)
    images = x if x.ndim == weight.ndim else x[None]
    like = x.new_empty(()).expand(len(images), groups * weight.shape[1], *size)
    inputs = tuple([_widened(t, int(rank == 1), rank) for t in (like, weight, images)])
    (y,) = apply(CONVOLUTIONS[max(rank, 2)][INPUT], inputs, params=params)
    return y if y.ndim == x.ndim else reshaped(y, like.shape[-x.ndim :])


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
    return convolve(1, input, weight, bias, stride, padding, dilation, groups, backend)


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
    return convolve(2, input, weight, bias, stride, padding, dilation, groups, backend)
