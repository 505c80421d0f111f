"""The groups `softmax`, `matmul` and `attention`.

Lower down, torch picks a path by shapes and strides and rounds between its steps, so these are
caught as the program wrote them. The lower operators are served too, for what calls them directly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._ops.matmul import addmm
from reduce_runtime._ops.pooling import adaptive_avg_pool2d, avg_pool2d
from reduce_runtime._override import exact
from reduce_runtime._override.ledger import RANDOM, active, count_outside, thread
from reduce_runtime._override.operators import Operator
from reduce_runtime._override.routes.route import Check, Route, decomposed, from_parts
from reduce_runtime._reduction import accumulator

_on_top = partial(Route, above_autograd=True, above_vmap=True)
_REDUCTIONS = ("none", "mean", "sum")


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if x.ndim > 2 and dim in (-1, x.ndim - 1):
        thread.softmax_size = (x.numel(), *x.shape[-2:])
    return rr.softmax(x, dim, dtype=dtype)


def _widening(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim, half_to_float: function(x, dim, torch.float32 if half_to_float else None)


def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    if x.itemsize < 4 and torch.is_autocast_enabled(x.device.type):
        # CUDA's autocast widens the parts of this operator, and not the operator itself.
        x, weight = x.float(), None if weight is None else weight.float()
    return rr.functional.cross_entropy(
        x,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=_REDUCTIONS[reduction],
        label_smoothing=label_smoothing,
    )


def _product(a: Tensor, b: Tensor, out: Any = None) -> Tensor:
    """It notes attention that is written by hand: the last softmax's result times a batch."""
    if thread.softmax_size and b.ndim > 2:
        if thread.softmax_size == (a.numel(), *a.shape[-2:]):
            for counts in active:
                counts.attention_by_hand += 1
        thread.softmax_size = ()
    return rr.matmul(a, b, out=out)


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    if any(args[4:5]):
        count_outside(RANDOM, "dropout in scaled_dot_product_attention")
    return rr.functional.scaled_dot_product_attention(*args, **kwargs)


def _recurrent(name: str) -> Route:
    """As torch builds it from linear layers and activations, without oneDNN's fused kernel."""
    operator = Operator(f"aten::{name}")
    onednn: Any = torch.backends.mkldnn

    def serve(*args: Any) -> Any:
        before, onednn.enabled = onednn.enabled, False
        try:
            return operator.run_generic(*args)
        finally:
            onednn.enabled = before

    return from_parts(serve, above_autograd=True, check=Check.NONE)


SOFTMAX = {
    "softmax.int": _on_top(_softmax),
    "log_softmax.int": _on_top(rr.log_softmax),
    "cross_entropy_loss": _on_top(_cross_entropy),
    "_softmax": Route(_widening(_softmax), above_autograd=True),
    "_log_softmax": Route(_widening(rr.log_softmax), above_autograd=True),
    **{name: decomposed(name) for name in ("_softmax_backward_data", "_log_softmax_backward_data")},
}


def _convolution(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Any:
    transposed, _, groups = rest[:3]
    if transposed or x.ndim not in (3, 4):
        return NotImplemented
    convolve = rr.functional.conv1d if x.ndim == 3 else rr.functional.conv2d
    return convolve(x, weight, bias, stride, padding, dilation, groups)


def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    extra: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Tensor:
    """A matmul gives each element's window, and `fold` adds the windows that overlap."""
    dims, wide, kernel = weight.ndim - 2, accumulator(x.dtype), weight.shape[2:]
    options = [[*one] * (dims // len(one)) for one in (dilation, padding, stride, extra)]
    sizes = zip(x.shape[-dims:], kernel, *options, strict=True)
    size = [(n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, d, p, s, e in sizes]
    by_group = weight.flatten(1).unflatten(0, (groups, -1)).mT.to(wide)
    windows = by_group @ x.flatten(-dims).unflatten(-2, (groups, -1)).to(wide)
    # To `fold`, a line is an image of one row.
    shapes = zip((1, 1, 1, 0, 1), (size, kernel, *options), strict=False)
    y = torch.ops.aten.col2im(
        windows.flatten(-3, -2), *[[row] * (2 - dims) + [*rest] for row, rest in shapes]
    )
    y = y if bias is None else y + bias.to(wide)[:, None, None]
    return y.reshape(*y.shape[:-2], *size).to(x.dtype)


def _addr(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return addmm(bias, a[:, None], b[None], **scales)


def _addbmm(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


_of_floats = partial(_on_top, leaves=exact.integers)

MATMUL = {
    "linear": _of_floats(rr.functional.linear),
    **dict.fromkeys(["matmul", "mm.default", "mm.out", "mv"], _of_floats(_product)),
    **dict.fromkeys(["bmm.default", "bmm.out"], _of_floats(_product)),
    **{
        f"{name}.{overload}": _of_floats(addmm)
        for name in ("addmm", "baddbmm", "addmv")
        for overload in ("default", "out")
    },
    "addr": _of_floats(_addr),
    "addbmm": _of_floats(_addbmm),
    "conv1d": _of_floats(rr.functional.conv1d),
    "conv2d": _of_floats(rr.functional.conv2d),
    **{
        f"conv_transpose{n}d": from_parts(_transposed_convolution, above_autograd=True)
        for n in "12"
    },
    "convolution": _of_floats(_convolution),
    "avg_pool2d": _of_floats(avg_pool2d),
    **dict.fromkeys(["adaptive_avg_pool2d", "_adaptive_avg_pool2d"], _on_top(adaptive_avg_pool2d)),
    **{name: _recurrent(name) for name in ("lstm.input", "lstm.data")},
}

ATTENTION = {"scaled_dot_product_attention": _on_top(_attention)}
