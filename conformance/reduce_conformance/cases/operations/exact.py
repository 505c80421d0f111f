"""The operators that the override leaves to torch, run by torch's own kernels on the device.

No backend takes part. The expected results are those of torch's kernels on the CPU.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reduce_conformance.cases.operations.operation import Dims, Operation, Unsupported
from reduce_runtime._catalogue import FLOATS, dtype_name, tensors

#: By label: an operator's name, then perhaps a space and its form. Each takes `_operands`.
Calls = dict[str, Callable[[Any], Any]]

aten = torch.ops.aten


def _operands(x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Made on the CPU, so that a device's fault shows only in the operator that has it."""
    x, y = x.cpu(), y.cpu()
    n, finite = len(x), x.double().nan_to_num(0, 0, 0)
    order = torch.arange(n).flip(0).roll(n // 3)
    pairs = torch.stack([x, y, x[order], y[order]], 1)
    return {
        "mask": order % 3 == 1,
        "index": order,
        "classes": order % 4,
        "integers": x.contiguous().view(getattr(torch, f"int{8 * x.itemsize}")).long(),
        # torch defines neither a NaN's sign nor an integer for a float that is out of its range.
        "signed": y.masked_fill(y.isnan(), -1),
        "small": finite.clamp(-127, 127).to(x.dtype),
        "sorted": finite.unique().to(x.dtype),
        # Devices disagree on rounding a number to 16 bits, so only wider tensors meet one.
        "wide": x.float() if x.itemsize == 2 else x,
        "single": x.float(),
        "m": pairs,
        "image": torch.cat([pairs] * 4).view(1, 4, n, 4),
        "volume": torch.cat([pairs] * 2).view(1, 1, 2, n, 4),
    }


def _each(names: str, operands: str, *arguments: Any) -> Calls:
    """Operators that take the same operands, and then the same further arguments."""

    def call(name: str, v: Any) -> Any:
        return getattr(aten, name)(*(getattr(v, x) for x in operands.split()), *arguments)

    return {label: partial(call, label.split()[0]) for label in names.split(", ")}


def _foreach_copy(v: Any) -> list[Tensor]:
    aten._foreach_copy_(outs := [torch.empty_like(v.x, dtype=torch.bfloat16)], [v.x])
    return outs


_ARITHMETIC: Calls = {
    **_each("add, sub, rsub, mul, div, nextafter, _prelu_kernel", "x y"),
    **_each("add number, sub number, rsub number, mul number", "wide", 0.1),
    **_each("neg, abs, sign, sgn, reciprocal, floor, ceil, trunc, round", "x"),
    **_each("copysign", "x signed"),
    **_each("addcmul integers", "integers integers index"),
    **{
        f"{name} in place": lambda v, name=name: getattr(v.x.clone(), f"{name}_")(v.y)
        for name in ("add", "sub", "mul", "div")
    },
    "frexp": lambda v: v.x.frexp()[0],
    "frexp exponent": lambda v: v.small.frexp()[1],
    "_prelu_kernel_backward": lambda v: torch.stack(aten._prelu_kernel_backward(v.y, v.x, v.small)),
    "nll_loss_forward": lambda v: F.nll_loss(v.m, v.classes, reduction="none"),
    "nll_loss_backward": lambda v: aten.nll_loss_backward(
        v.x, v.m, v.classes, None, 0, -100, v.x.new_zeros(())
    ),
    "nll_loss2d_forward": lambda v: F.nll_loss(
        v.image, v.classes.repeat(4).view(1, -1, 4), reduction="none"
    ),
    "nll_loss2d_backward": lambda v: aten.nll_loss2d_backward(
        v.m[None], v.image, v.classes.repeat(4).view(1, -1, 4), None, 0, -100, v.x.new_zeros(())
    ),
}
_CONVERT: Calls = {
    **{
        f"_to_copy to {dtype_name(dtype)}": lambda v, to=dtype, x=x: getattr(v, x).to(to)
        for x, dtypes in {
            "x": (torch.float32, torch.bfloat16, torch.bool),
            "single": (torch.float16,),  # from float64, Arm rounds once and the others twice
            "small": (torch.int8, torch.int32, torch.int64),
        }.items()
        for dtype in dtypes
    },
    "_to_copy from int64": lambda v: v.integers.to(v.x.dtype),
    "_to_copy from int32": lambda v: v.integers.int().to(v.x.dtype),
    "copy from float32": lambda v: torch.empty_like(v.x).copy_(v.single),
    "copy foreach": _foreach_copy,
    "_local_scalar_dense": lambda v: torch.tensor([x.item() for x in v.x[:30]], dtype=v.x.dtype),
    "fill": lambda v: v.x.clone().fill_(0.1),
    "full": lambda v: torch.full([67], -(2**-20), dtype=v.x.dtype, device=v.x.device),
    "scalar_tensor": lambda v: torch.scalar_tensor(-0.0, dtype=v.x.dtype, device=v.x.device),
    "eye": lambda v: torch.eye(5, dtype=v.x.dtype, device=v.x.device),
    "zero": lambda v: v.x.clone().zero_(),
}
_COMPARE: Calls = {
    **_each("eq, ne, lt, le, gt, ge, logical_and, logical_or, logical_xor", "x y"),
    **_each("eq number, lt number, ge number", "x", 0),
    **_each("isnan, isinf, isposinf, isneginf, logical_not, nonzero", "x"),
    **_each("any, all, count_nonzero, argmax, argmin", "m", 1),
    **_each("signbit", "signed"),
    **_each("isin, bucketize", "small sorted"),
    **_each("searchsorted", "sorted small"),
    "equal": lambda v: torch.tensor([v.x.equal(v.x.clone()), v.small.equal(v.small.clone())]),
    "nonzero_static": lambda v: v.x.nonzero_static(size=len(v.x)),
    "sort integers": lambda v: torch.stack(v.integers.sort(stable=True)),
}
_SELECT: Calls = {
    **_each("where", "mask x y"),
    **_each("heaviside", "x y"),
    **_each("nan_to_num, hardshrink", "x"),
    **_each("threshold", "x", 0, 2.5),
    **_each("threshold_backward", "y x", 0),
    **_each("hardtanh integers", "integers", -5, 2**30 + 1),
    **_each("masked_fill", "x mask", -0.0),
    **_each("masked_select", "x mask"),
    **_each("masked_scatter", "x mask y"),
    "masked_scatter_backward": lambda v: aten.masked_scatter_backward(v.x, v.mask, v.x.shape),
    **_each("max_pool2d_with_indices", "image", [1, 2]),
    **_each("max_pool3d_with_indices", "volume", [2, 1, 2]),
    **_each("adaptive_max_pool2d", "image", [7, 3]),
    **_each("adaptive_max_pool3d", "volume", [1, 7, 3]),
}
_MOVE: Calls = {
    **_each("clone, tril, triu, diag_embed, rot90", "m"),
    **_each("flip, roll", "x", [-1]),
    **_each("take, embedding", "m index"),
    **_each("constant_pad_nd, reflection_pad1d, replication_pad1d", "m", [2, 3]),
    **_each("reflection_pad2d, replication_pad2d", "image", [2, 3, 0, 0]),
    **_each("reflection_pad3d, replication_pad3d", "volume", [2, 3, 0, 0, 1, 1]),
    **_each("pixel_shuffle, channel_shuffle", "image", 2),
    **_each("im2col", "image", [1, 2], [1, 1], [1, 1], [1, 1]),
    **_each("select_scatter", "m y", 1, 2),
    **_each("slice_scatter", "x y"),
    "repeat": lambda v: v.x.repeat(2),
    "repeat_interleave": lambda v: v.x.repeat_interleave(v.classes),
    "pixel_unshuffle": lambda v: F.pixel_unshuffle(v.image.transpose(1, 2), 2),
    "cat": lambda v: torch.cat([v.x, v.y]),
    "stack": lambda v: torch.stack([v.x, v.y], 1),
    "_chunk_cat": lambda v: aten._chunk_cat([v.x, v.m], 0, 2),
    "block_diag": lambda v: torch.block_diag(v.m, v.m),
    "complex": lambda v: torch.view_as_real(torch.complex(v.single, v.single.flip(0))),
    "_conj_physical": lambda v: torch.complex(v.single, v.single).conj_physical().imag,
    "gather": lambda v: v.x.gather(0, v.index),
    "index": lambda v: v.m[v.index],
    "index_select": lambda v: v.m.index_select(0, v.index),
    "index_fill": lambda v: v.m.index_fill(0, v.index[::2], -0.0),
    "_index_put_impl": lambda v: aten._index_put_impl_(v.x.clone(), [v.mask], v.y[0]),
    "index_copy": lambda v: v.m.index_copy(0, v.index[:1], v.m[-1:]),
    "put": lambda v: v.x.put(v.index[:1], v.y[:1]),
    "scatter": lambda v: v.m.scatter(1, v.classes[:, None], v.y[:, None]),
    "diagonal_scatter": lambda v: v.m.diagonal_scatter(v.m.diagonal().flip(0)),
    "as_strided_scatter": lambda v: v.m.as_strided_scatter(v.y, v.y.shape, [4], 1),
    "select_backward": lambda v: aten.select_backward(v.x, v.m.shape, 1, 2),
    "slice_backward": lambda v: aten.slice_backward(v.m[:, :2], v.m.shape, 1, 0, 4, 2),
    "diagonal_backward": lambda v: aten.diagonal_backward(v.m.diagonal(), v.m.shape, 0, 0, 1),
}


def _sparse(call: Callable[[Tensor, Any], Tensor], v: Any) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        return call(v.m.to_sparse(), v).to_dense()


_SPARSE: Calls = {
    label: partial(_sparse, call)
    for label, call in {
        "_to_sparse": lambda x, v: x,
        "_to_dense": lambda x, v: x.t(),
        "_to_sparse_csr": lambda x, v: x.to_sparse_csr(),
        "_to_sparse_csc": lambda x, v: x.to_sparse_csc(),
        "sparse_mask": lambda x, v: v.m.flip(0).sparse_mask(x),
        "_sparse_sum_backward": lambda x, v: aten._sparse_sum_backward(v.y.to_sparse(), x, [1]),
    }.items()
}
TABLES = {
    "arithmetic": _ARITHMETIC,
    "convert": _CONVERT,
    "compare": _COMPARE,
    "select": _SELECT,
    "move": _MOVE,
    "sparse": _SPARSE,
}


def _on_cpu(results: Any) -> Tensor:
    """Pooling's values and indices become one tensor. Every NaN becomes the same."""
    first, *rest = (x.cpu() for x in tensors(results))
    first = torch.stack([first, rest[0].float()]) if rest else first
    return first.masked_fill(first.isnan(), math.nan) if first.is_floating_point() else first


def _run(calls: Calls, library: Any, dims: Dims, x: Tensor, y: Tensor) -> list[Tensor]:
    if not hasattr(torch.library, "get_kernel"):
        raise Unsupported(
            f"only override() relies on these, and torch {torch.__version__} has none"
        )
    given = {"x": x[:, 0], "y": y[:, 0]}
    operands, results = _operands(**given), []
    on_device = SimpleNamespace(**given, **{k: z.to(x.device) for k, z in operands.items()})
    on_cpu = SimpleNamespace(**{k: z.cpu() for k, z in given.items()}, **operands)
    for label, call in calls.items():
        try:
            results.append(_on_cpu(call(on_device)))
        except NotImplementedError:  # an operator that the device lacks gives no wrong bits
            results.append(_on_cpu(call(on_cpu)))
        except RuntimeError as error:
            raise RuntimeError(f"{label}: {error}") from error
    return results


def operations() -> Iterator[Operation]:
    for name, calls in TABLES.items():
        yield Operation(
            f"exact.{name}",
            partial(_run, calls),
            samples="1203xr1",
            dtypes=FLOATS,
            values=("edges", "halfway"),
            further_inputs=(None,),
            outputs="any",
            takes_out=False,
            native=False,
            labels=tuple(calls),
        )
