"""Shrinking a call to a few elements, so that torch's kernel can judge it cheaply.

A miniature keeps the dtypes, devices, ranks and the order of strides, which strides are 0 or dense,
and the order of all sizes, of which 0 and 1 stay as they are. Calls with one miniature are of one
*kind*. It does not keep sums or products of sizes, as between a window and its image: `_FITS` makes
those right in every miniature, and the routes check them in every call.
"""

from __future__ import annotations

import contextlib
import math
from bisect import bisect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from reduce_runtime import _private
from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._override.operators import Operator, names
from reduce_runtime._override.routes.route import Fit

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
#: torch checks a number against 0, 1 and each dtype's range. So a kind holds only where a number
#: lies among these, and a learning rate that is new at each step makes no new kind.
_LIMITS = sorted(
    limit
    for size in (0.0, 1.0, *(torch.finfo(x).max for x in _FLOATS))
    for x in (-size, size)
    for limit in (x, math.nextafter(x, math.inf))
)
#: The arguments that are sizes, and shrink as the tensors' sizes do.
_SIZES = names("normalized_shape output_size input_size input_sizes size k num_weights")
#: The largest value that these have in a miniature. Negative values all become -1.
_AT_MOST = {
    **dict.fromkeys(names("padding output_padding correction ignore_index padding_idx"), 0),
    **dict.fromkeys(names("kernel_size stride dilation step num_groups group divisor_override"), 1),
    **dict.fromkeys(names("groups bins minlength"), 2),
}


class _Number(int):
    """An int that is an operand, as `alpha` is, and not a dim or a choice."""


class _Outline:
    """One of a call's tensors, and its shape in the miniature."""

    def __init__(self, real: Tensor, shape: list[int]) -> None:
        self.real, self.shape = real, shape

    def strides(self) -> tuple[int, ...]:
        """In the real strides' order, and dense, gapped or 0 where those are."""
        shape, strides = self.shape, [0] * len(self.shape)
        # The last stride, and where the dims so far end: in the real tensor, and in the small one.
        last, end, small_last, small_end = 0, 1, 0, 1
        # Dims are negated, since of two that are alike the later is the inner one.
        dims = zip(self.real.stride(), self.real.shape, range(0, -len(shape), -1), strict=True)
        for stride, size, dim in sorted(dims):
            if stride == end:
                small_last = small_end
            elif stride != last:
                small_last = 2 * max(small_last, small_end) if stride > end else small_last + 1
            last, strides[-dim] = stride, small_last
            if size > 1 and stride * size > end:
                end = stride * size
            if shape[-dim] > 1 and small_last * shape[-dim] > small_end:
                small_end = small_last * shape[-dim]
        return tuple(strides)

    def blank(self, full_size: bool, device: str | None, value: int, written: bool) -> Tensor:
        """At the full size, floats and a tensor that is written are never touched."""
        real = self.real
        layout = (real.shape, real.stride()) if full_size else (self.shape, self.strides())
        flags: Any = {"dtype": real.dtype, "requires_grad": real.requires_grad}
        x = torch.empty_strided(*layout, device=device or real.device, **flags)
        return x if full_size and (written or x.is_floating_point()) else x.fill_(value)


def describe(values: Iterable[Any], ints_are_numbers: bool = False) -> list[Any]:
    """Arguments as parts of a key. It raises `RuntimeError` for a tensor that is not plain."""
    key: list[Any] = []
    for x in values:
        what = type(x)
        if what is Tensor or what is Parameter:
            key += x.dtype, x.shape, x.stride(), x.is_cpu or x.device, x.requires_grad
        elif (what is int and not ints_are_numbers) or x is None or what is str:
            key.append(x)
        elif what is float or what is int or what is _Number:
            key += what, x == x and bisect(_LIMITS, x)
        elif what is bool or what is torch.dtype or what is torch.device:
            key += what, x
        elif what is list or what is tuple:
            key.append(tuple(describe(x, ints_are_numbers)))
        elif what is _Outline:
            real = x.real
            key += real.dtype, tuple(x.shape), x.strides(), real.device, real.requires_grad
        elif isinstance(x, Tensor):
            if is_wrapper(x):
                raise RuntimeError("a tensor subclass takes it apart")
            key += x.dtype, x.shape, x.stride(), x.device, x.requires_grad
        else:
            key.append(what)
    return key


def is_wrapper(x: Tensor) -> bool:
    return _private.dispatch_keys(x).has(torch.DispatchKey.Python)


class Miniature:
    """It raises `NotImplementedError` for a call whose tensors have no plain strides."""

    def __init__(self, operator: Operator, args: Any, kwargs: Any, fit: Fit | None) -> None:
        self.operator, self._positional = operator, len(args)
        self._real = operator.by_name(args, kwargs)
        self._small = small = dict(self._real)
        #: Lists of sizes, which are replaced in place once all are known.
        shapes: list[list[int]] = []

        def outline(x: Any) -> Any:
            if x is None:
                return x
            if x.layout is not torch.strided or x.is_nested or x.is_quantized:
                raise NotImplementedError("it has a sparse, nested or quantized tensor")
            shapes.append(list(x.shape))
            return _Outline(x, shapes[-1])

        for name, x in small.items():
            if isinstance(x, Tensor):  # torch resizes an empty `out` with no warning
                small[name] = outline(x.new_empty(0) if name in operator.outs else x)
            elif name in _SIZES and type(x) in (int, list):
                small[name] = list(x) if type(x) is list else [x]
                shapes.append(small[name])
            elif name in _AT_MOST:
                small[name] = _clamped(x, _AT_MOST[name])
            elif name.startswith("scales"):
                small[name] = None  # `interpolate` then takes them from the sizes
            elif type(x) is int and "int" not in operator.types[name].lower():
                small[name] = _Number(x)
            elif type(x) is list and "Tensor" in operator.types[name]:
                small[name] = list(map(outline, x))
        sizes = sorted({n for shape in shapes for n in shape if n > 1})
        shrunk = {n: rank for rank, n in enumerate(sizes, 2)}
        for shape in shapes:
            shape[:] = map(shrunk.get, shape, shape)
        for name in _SIZES.intersection(small):
            if type(self._real[name]) is int:
                (small[name],) = small[name]
        if fit := fit or _FITS.get(operator.family):
            with contextlib.suppress(LookupError):  # a wrong rank, which torch will refuse
                fit(small)

    def kind(self) -> list[Any]:
        return [self._positional, *self._small, *describe(self._small.values())]

    def run(self, function: Callable[..., Any], full_size: bool = False, device: Any = None) -> Any:
        """Call a function on blank tensors, so that the program cannot tell."""
        written = self._small.get("self") if self.operator.in_place else None
        value = int(self.operator.family == "div")  # 0 is a good index, but no good divisor

        def blank(x: Any) -> Any:
            if type(x) is list:
                return list(map(blank, x))
            return x.blank(full_size, device, value, x is written) if type(x) is _Outline else x

        def call() -> Any:
            named = [
                (name, self._real[name] if full_size and not _has_outlines(x) else blank(x))
                for name, x in self._small.items()
            ]
            args = [x for _, x in named[: self._positional]]
            with self.operator.keeping_random_state(args):
                return function(*args, **dict(named[self._positional :]))

        with torch.no_grad(), _private.DisableTorchFunction():
            return with_serving(True, call)


def _has_outlines(x: Any) -> bool:
    return any(map(_has_outlines, x)) if type(x) is list else type(x) is _Outline


def _clamped(x: Any, most: int) -> Any:
    if type(x) is list:
        return [_clamped(n, most) for n in x]
    return type(x)(max(min(x, most), -1)) if type(x) in (int, float) else x


# Each of these edits a miniature's arguments, which it gets by name.


def _fit_convolution(transposed: bool, call: dict[str, Any]) -> None:
    x, weight, groups = call["input"].shape, call["weight"].shape, max(call.get("groups", 1), 1)
    transposed = call.get("transposed", transposed)
    weight[0] *= groups
    channels = [weight[1] * groups, weight[0]]
    x[1 - len(weight)] = channels[transposed] or x[1 - len(weight)]
    if bias := call.get("bias"):
        bias.shape[0] = channels[not transposed]
    for dim in range(2 - len(weight), 0):
        x[dim] += weight[dim] * (x[dim] > 1)
    if not transposed and type(call.get("padding")) is list:  # so a side of 1 holds a window too
        call["padding"] = [n or max(weight) for n in call["padding"]]


def _fit_attention(call: dict[str, Any]) -> None:
    """A GPU's choice of kernel, and so of strides, depends on the features' alignment."""
    operands = [call["query"], call["key"], call["value"]]
    for x in operands:
        x.shape[-1] = _aligned(x, -1)
    if call.get("enable_gqa"):
        shapes = [x.shape for x in (*operands, call.get("attn_mask")) if x and len(x.shape) > 2]
        heads = sorted({1, *[shape[-3] or 1 for shape in shapes]})  # torch would divide by 0
        for shape in shapes:
            shape[-3] = 2 ** heads.index(shape[-3] or 1)  # the fewer divide the more


def _fit_int_mm(call: dict[str, Any]) -> None:
    for x in (call["self"], call["mat2"]):
        x.shape[:] = _aligned(x, 0), _aligned(x, 1)


def _aligned(x: _Outline, dim: int) -> int:
    """CUDA's kernels ask whether a size is above 16, and whether 8 divides it."""
    size = x.real.shape[dim]
    return size if size <= 16 else 8 * (x.shape[dim] + 1) + size % 8


def _fit_group_norm(call: dict[str, Any]) -> None:
    shape = call["input"].shape
    call.update(N=shape[0], C=shape[1], HxW=math.prod(shape[2:]))
    for name in {"mean", "rstd"}.intersection(call):
        call[name].shape[1] = 1


def _fit_gradient(call: dict[str, Any]) -> None:
    """With no padding and windows of one element, a result is as large as its input."""
    if "kernel_size" not in call:
        call["padding"] = [0] * len(call["padding"])
    for name in {"grad_output", "indices"}.intersection(call):
        for dim in range(len(call[name].shape)):
            call[name].shape[dim] = call["self"].shape[dim]


def _fit_unfold_backward(call: dict[str, Any]) -> None:
    sizes, dim = call["input_sizes"], call["dim"]
    call["grad_in"].shape[dim - (dim < 0)] = max(sizes[dim] - call["size"] + 1, 0)


def _fit_fold(call: dict[str, Any]) -> None:
    call["self"].shape[-1] = math.prod(call["output_size"])


def _fit_glu(call: dict[str, Any]) -> None:
    halves, dim = call.get("grad_output", call["self"]), call.get("dim", -1)
    call["self"].shape[dim] = 2 * halves.shape[dim]


def _fit_index_put(call: dict[str, Any]) -> None:
    """A blank mask selects nothing, so all that goes with it must broadcast."""
    indices = list(filter(None, call["indices"]))
    positions = [x for x in indices if x.real.dtype not in (torch.bool, torch.uint8)]
    for x in [*positions, call["values"]] if positions != indices else ():
        x.shape[:] = [1] * len(x.shape)


def _fit_put(call: dict[str, Any]) -> None:
    for x in (call["index"], call["source"]):
        x.shape[:] = [min(n, 1) for n in x.shape]


_FITS: dict[str, Callable[[dict[str, Any]], None]] = {
    **{f"conv{n}d": partial(_fit_convolution, False) for n in "123"},
    **{f"conv_transpose{n}d": partial(_fit_convolution, True) for n in "123"},
    **dict.fromkeys(["convolution", "_convolution"], partial(_fit_convolution, False)),
    **dict.fromkeys(["native_group_norm", "native_group_norm_backward"], _fit_group_norm),
    **{f"max_pool{n}d_with_indices_backward": _fit_gradient for n in "23"},
    **{f"reflection_pad{n}d_backward": _fit_gradient for n in "123"},
    **{f"replication_pad{n}d_backward": _fit_gradient for n in "123"},
    "scaled_dot_product_attention": _fit_attention,
    "_scaled_dot_product_attention_math": _fit_attention,
    "_int_mm": _fit_int_mm,
    "unfold_backward": _fit_unfold_backward,
    "col2im": _fit_fold,
    "glu": _fit_glu,
    "glu_backward": _fit_glu,
    "_index_put_impl": _fit_index_put,
    "put": _fit_put,
    # On a device our forward pass leaves the buffer empty, which not every kernel accepts.
    "log_sigmoid_backward": lambda call: call.update(buffer=call["self"]),
}
