"""The groups `softmax`, `matmul` and `attention`.

Lower down, torch picks a path by shapes and strides and rounds between its steps, so these are
caught as the program wrote them. The lower operators are served too, for what calls them directly.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import reduce_runtime as rr
from reduce_runtime import _private, functional
from reduce_runtime._ops.core.dispatch import reshaped
from reduce_runtime._ops.nn.convolution import convolve, transpose
from reduce_runtime._ops.nn.matmul import addmm, broadcast
from reduce_runtime._ops.nn.pooling import adaptive_avg_pool, avg_pool
from reduce_runtime._ops.nn.softmax import softmax_gradient
from reduce_runtime._override.audit import exact
from reduce_runtime._override.audit.ledger import (
    RANDOM,
    active,
    count_outside,
    serves_random,
    thread,
    with_serving,
)
from reduce_runtime._override.operators import Operator
from reduce_runtime._override.routes import composites, recurrent
from reduce_runtime._override.routes.route import Route, check_shape, from_parts, on_top
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.modes import is_unwatched

_REDUCTIONS = ("none", "mean", "sum")
_ATTENTION_BY_PARTS = Operator("aten::_scaled_dot_product_attention_math")
_MATH = SDPBackend.MATH.value


def _records(*tensors: Tensor | None) -> bool:
    """Whether a call on these saves tensors for a backward pass.

    Where torch would save a copy of an argument, a program may go on to edit the argument in place.
    There we compute on a copy, which takes the memory that torch's would.
    """
    for x in tensors:
        if x is not None and x.requires_grad:
            return torch.is_grad_enabled()
    return False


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
    records = _records(x, target, weight)
    if records:
        x = x.clone()  # torch saves the log-probabilities, and our gradient reads the logits
    if records and label_smoothing and target.is_floating_point():
        target = target.clone()  # torch saves the smoothed probabilities
    return functional.cross_entropy(
        x,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=_REDUCTIONS[reduction],
        label_smoothing=label_smoothing,
    )


def _as_torch_saves(a: Tensor, b: Tensor) -> list[Tensor]:
    """torch copies an operand whose leading dims it cannot merge, and may fold a whole batch."""
    batch = broadcast("matmul", "batches of", a.shape[:-2], b.shape[:-2])

    def is_copied(x: Tensor, other: Tensor) -> bool:
        if x.ndim <= 2 or not other.requires_grad:
            return False
        if other.ndim <= 2:
            return not (x.mT if x is b else x).is_contiguous()
        strides = x.expand(*batch, -1, -1).stride()
        dims = [(n, stride) for n, stride in zip(batch, strides, strict=False) if n != 1]
        return any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(dims))

    return [x.clone() if is_copied(x, other) else x for x, other in ((a, b), (b, a))]


def _product(a: Tensor, b: Tensor, out: Any = None) -> Tensor:
    """It notes attention that is written by hand: the last softmax's result times a batch."""
    if thread.softmax_size and b.ndim > 2:
        if thread.softmax_size == (a.numel(), *a.shape[-2:]):
            for counts in active:
                counts.attention_by_hand += 1
        thread.softmax_size = ()
    if (a.ndim > 2 or b.ndim > 2) and _records(a, b):
        a, b = _as_torch_saves(a, b)
    return rr.matmul(a, b, out=out)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.ndim > 2 and not x.is_contiguous() and _records(weight):
        x = x.clone()
    return functional.linear(x, weight, bias)


def _attention_kernels() -> tuple[bool, ...]:
    """Those that `sdpa_kernel` allows. Each gives its result other strides."""
    cuda = torch.backends.cuda
    fused = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return *fused, cuda.math_sdp_enabled()


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    mask, *options = args or [None]
    if any(options[:1]) and not serves_random():
        count_outside(RANDOM, "dropout in scaled_dot_product_attention")
    if kwargs.get("enable_gqa") and key.shape[-3] == 0:  # torch's choice would divide by that
        return functional.scaled_dot_product_attention(query, key, value, mask, *options)
    if _records(query, key, value, mask):
        # torch's fused kernels save all but a bool mask. Without them it saves copies, or nothing.
        can_ask = is_unwatched(query) and (query.is_cpu or query.is_cuda)
        fused = can_ask and _private.attention_choice(query, key, value, *args, **kwargs) != _MATH
        # Either way each input gets a node, so every device adds a gradient's terms in one order.
        # Autograd runs later calls first.
        passed = torch.ops.aten.alias if fused else Tensor.clone
        if mask is not None:
            mask = mask.clone() if mask.dtype == torch.bool else passed(mask)
        value, key, query = map(passed, (value, key, query))
    return functional.scaled_dot_product_attention(query, key, value, mask, *options, **kwargs)


def _attention_with_weights(*args: Any, **kwargs: Any) -> Any:
    """This spelling adds even a bool mask, and its dropout must match the weights that it gives."""
    defaults: tuple[Any, ...] = (None, 0.0, False)
    mask, dropout, causal = args[3:6] + defaults[len(args) - 3 :]
    if dropout or (mask is not None and mask.dtype == torch.bool):
        return NotImplemented
    _, weights = with_serving(False, _ATTENTION_BY_PARTS.run_generic, *args, **kwargs)
    return _attention(*args[:3], mask, 0.0, causal, **kwargs), weights


SOFTMAX = {
    "softmax.int": on_top(_softmax),
    "log_softmax.int": on_top(rr.log_softmax),
    "cross_entropy_loss": on_top(_cross_entropy),
    "_softmax": Route(_widening(_softmax), above_autograd=True),
    "_log_softmax": Route(_widening(rr.log_softmax), above_autograd=True),
    "_softmax_backward_data": Route(partial(softmax_gradient, False)),
    "_log_softmax_backward_data": Route(partial(softmax_gradient, True)),
}


def _convolution(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Any:
    transposed, extra, groups = rest[:3]
    if x.ndim not in (3, 4, 5):
        return NotImplemented
    if transposed:
        options = (stride, padding, extra, groups, dilation)
        return with_serving(False, _transposed_convolution, x, weight, bias, *options)
    return convolve(x.ndim - 2, x, weight, bias, stride, padding, dilation, groups)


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
    """A matmul gives each element's window, and `fold` adds the windows that overlap.

    What `fold` cannot do is the gradient of a convolution's input.
    """
    dims, wide, kernel = weight.ndim - 2, accumulator(x.dtype), weight.shape[2:]
    options = [[*one] * (dims // len(one)) for one in (dilation, padding, stride, extra)]
    gaps, _, steps, mores = options
    if any(map(operator.ge, mores, map(max, gaps, steps))):
        raise RuntimeError(f"output_padding must be less than the stride or dilation, got {extra}")
    check_shape("conv_transpose(): the weight", weight, [x.shape[-dims - 1], *weight.shape[1:]])
    if bias is not None:
        check_shape("conv_transpose(): the bias", bias, [weight.shape[1] * groups])
    sizes = zip(x.shape[-dims:], kernel, *options, strict=True)
    size = [(n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, d, p, s, e in sizes]
    if min(size) < 0:
        raise RuntimeError(
            f"conv_transpose(): the padding is too large, and leaves a size of {size}"
        )
    if 0 in size:
        raise NotImplementedError("its result is empty")
    if dims == 3 or any(map(operator.ge, mores, steps)):
        y = transpose(x.to(wide), weight.to(wide), size, groups, *options)
        return (y if bias is None else y + bias.to(wide).view(-1, *[1] * dims)).to(x.dtype)
    by_group = weight.flatten(1).unflatten(0, (groups, -1)).mT.to(wide)
    windows = by_group @ x.flatten(-dims).unflatten(-2, (groups, -1)).to(wide)
    # To `fold`, a line is an image of one row.
    shapes = zip((1, 1, 1, 0, 1), (size, kernel, *options), strict=False)
    y = torch.ops.aten.col2im(
        windows.flatten(-3, -2), *[[row] * (2 - dims) + [*rest] for row, rest in shapes]
    )
    y = y if bias is None else y + bias.to(wide)[:, None, None]
    return reshaped(y, [*y.shape[:-2], *size]).to(x.dtype)


def _padded_by_name(rank: int, x: Tensor, weight: Tensor, *args: Any) -> Tensor:
    """For an even window, torch pads a copy of the input to keep its size."""
    copies = "same" in args[2:3] and any(n % 2 == 0 for n in weight.shape[2:]) and _records(weight)
    return convolve(rank, x.clone() if copies else x, weight, *args)


def _addr(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return addmm(bias, a[:, None], b[None], **scales)


def _addbmm(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


_of_floats = partial(on_top, leaves=exact.integers)

MATMUL = {
    "linear": _of_floats(_linear),
    **dict.fromkeys(["matmul", "mm.default", "mm.out", "mv"], _of_floats(_product)),
    **dict.fromkeys(["bmm.default", "bmm.out"], _of_floats(_product)),
    **{
        f"{name}.{overload}": _of_floats(addmm)
        for name in ("addmm", "baddbmm", "addmv")
        for overload in ("default", "out")
    },
    "_int_mm": Route(lambda a, b: rr.matmul(a.int(), b.int())),  # oneDNN's may saturate
    "addr": _of_floats(_addr),
    "addbmm": _of_floats(_addbmm),
    **{f"conv{n}d": _of_floats(partial(convolve, n)) for n in (1, 2, 3)},
    **{f"conv{n}d.padding": _of_floats(partial(_padded_by_name, n)) for n in (1, 2, 3)},
    **{
        f"conv_transpose{n}d": from_parts(_transposed_convolution, above_autograd=True)
        for n in "123"
    },
    **dict.fromkeys(["convolution", "_convolution"], _of_floats(_convolution)),
    **{f"avg_pool{n}d": _of_floats(partial(avg_pool, n)) for n in (2, 3)},
    **{
        f"{prefix}adaptive_avg_pool{n}d": on_top(partial(adaptive_avg_pool, n))
        for prefix in ("", "_")
        for n in (2, 3)
    },
    **composites.ROUTES,
    **recurrent.ROUTES,
}

ATTENTION = {
    "scaled_dot_product_attention": on_top(_attention, switches=_attention_kernels),
    "_scaled_dot_product_attention_math": on_top(_attention_with_weights),
}
