"""Matrix products: a sum of products over views of two operands that broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from marshal import dumps
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from reduce_runtime._cache import entry
from reduce_runtime._compiler.formula import total
from reduce_runtime._ops.core.arguments import check_tensor
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.dispatch import apply, run
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.reductions.linalg import EUCLIDEAN
from reduce_runtime._runtime.call import Call, Saved
from reduce_runtime._runtime.launch import Kernel, Tensors


def broadcast(name: str, what: str, *shapes: Sequence[int]) -> list[int]:
    """The shape that these broadcast to. Unlike torch's function, it takes a microsecond."""
    if not is_compiling() and shapes.count(shapes[0]) == len(shapes):
        return list(shapes[0])
    result: list[int] = []
    for dim in range(-max([len(shape) for shape in shapes]), 0):
        size, *others = [s[dim] for s in shapes if len(s) >= -dim and s[dim] != 1] or [1]
        if any(other != size for other in others):
            listed = " and ".join([str(tuple(shape)) for shape in shapes])
            raise RuntimeError(f"{name}(): {what} {listed} do not broadcast")
        result.append(size)
    return result


def check_one_dtype(name: str, tensors: Tensors) -> None:
    for x in tensors[1:]:
        if x.dtype != tensors[0].dtype:
            raise RuntimeError(
                f"{name}(): the operands must have one dtype, got {tensors[0].dtype} and {x.dtype}"
            )


def stored_whole(gradient: Tensor) -> Tensor:
    """The gradient of a sum is one number, expanded. Kernels would not tile that as a matrix."""
    return gradient.contiguous() if 0 in gradient.stride() else gradient


class _Product(Formula):
    """Takes views of two operands that share the summed dim, and perhaps of a bias.

    Callers give that dim as a negative int, which `apply` looks up faster than a tuple.
    """

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        name, dim, (a, b, *bias) = self.name, cast(int, call.dims), inputs
        check_one_dtype(name, inputs)
        if a.dtype == torch.bool:
            raise NotImplementedError(f"{name}(): bool is unsupported; convert it to a number")
        self._check_lengths(a.shape[dim], b.shape[dim])
        shape = broadcast(name, "batches of", a.shape[:-3], b.shape[:-3])
        shape += broadcast(name, "operands of", a.shape[-3:], b.shape[-3:])
        shape.pop(dim)
        if bias:
            own = [n for d, n in enumerate(bias[0].shape) if d != bias[0].ndim + dim]
            if broadcast(name, "product and bias of", shape, own) != shape:
                raise RuntimeError(f"{name}(): a bias of {own} is larger than the product, {shape}")
        return super().check(call, inputs, out)

    def _check_lengths(self, row: int, column: int) -> None:
        if row != column:
            raise RuntimeError(
                f"{self.name}(): cannot multiply rows of {row} elements by columns of {column}"
            )

    def shape_of(self, call: Call, inputs: Tensors) -> Sequence[int]:
        """A graph may meet other tensors than it was checked with, and a 1 would broadcast."""
        dim = call.dims[0] - max([x.ndim for x in inputs])
        self._check_lengths(inputs[0].shape[dim], inputs[1].shape[dim])
        return super().shape_of(call, inputs)

    def gradients(
        self, saved: Saved, grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        return super().gradients(saved, [stored_whole(grads[0])], needed)


def _product(name: str, key: str, function: Any, *params: str) -> Formula:
    return _Product(name, function, key, params, result_dtype=lambda *d: d[1], contiguous=True)


def sum_of_products(a: Any, b: Any, bias: Any = None) -> Any:
    return total(a * b) if bias is None else total(a * b) + bias


def _scaled(a: Any, b: Any, bias: Any = None, *, alpha: Any, beta: Any) -> Any:
    return alpha * total(a * b) if bias is None else alpha * total(a * b) + beta * bias


#: The result has the second operand's dtype.
PRODUCT = _product("matmul", "matmul", sum_of_products)
_LINEAR = _product("linear", "linear", sum_of_products)
_SCALED = _product("addmm", "addmm", _scaled, "alpha", "beta")
_DISTANCE = _product("cdist", "cdist", lambda a, b: EUCLIDEAN.over(a - b))
_SUM = Formula("sum", lambda x, like: total(x), "sum_to", result_dtype=lambda x, like: like)


def product_views(name: str, a: Tensor, b: Tensor) -> tuple[tuple[Tensor, Tensor], int]:
    """Views whose dims end in (row, summed, column), and the summed dim. A vector lacks one."""
    check_tensor(name, "input", a)
    check_tensor(name, "other", b)
    if not (a.ndim and b.ndim):
        raise RuntimeError(f"{name}(): both operands need a dim, got {a.ndim}-d and {b.ndim}-d")
    if b.ndim == 1:
        return (a, b), -1
    return (a.unsqueeze(-1), b.unsqueeze(-3) if a.ndim > 1 and b.ndim > 2 else b), -2


@takes_arrays
def matmul(
    input: Tensor, other: Tensor, *, out: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """`torch.matmul`, in which each result has the bits of `sum` of its products."""
    views, dim = product_views("matmul", input, other)
    return apply(PRODUCT, views, dim, False, None, (), out, backend)[0]


def addmm(
    bias: Tensor,
    input: Tensor,
    other: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`alpha * matmul(input, other) + beta * bias`, rounded once: also `baddbmm` and `addmv`."""
    views, dim = product_views("addmm", input, other)
    check_tensor("addmm", "bias", bias)
    inputs = (
        views if beta == 0 else (*views, bias.unsqueeze(dim) if bias.ndim >= -1 - dim else bias)
    )
    if alpha == 1 and (beta == 0 or beta == 1):
        return apply(PRODUCT, inputs, dim, False, None, (), out, backend)[0]
    if not input.is_floating_point():
        raise NotImplementedError(f"addmm(): alpha and beta must be 1 for {input.dtype}")
    return apply(_SCALED, inputs, dim, False, None, (alpha, beta), out, backend)[0]


@takes_arrays
def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """`matmul(input, weight.T) + bias`, rounded once."""
    if not (type(input) is Tensor and isinstance(weight, Tensor)):
        check_tensor("linear", "input", input)
        check_tensor("linear", "weight", weight)
    dims, rank = input.ndim, weight.ndim
    if not (dims and 0 < rank < 3):
        raise RuntimeError(
            f"linear(): input needs a dim and weight one or two, got {dims}-d and {rank}-d"
        )
    inputs: tuple[Tensor, ...] = (input.unsqueeze(-2) if rank == 2 <= dims else input, weight)
    if bias is not None:
        check_tensor("linear", "bias", bias)
        inputs += (bias.unsqueeze(-1),)
    return apply(_LINEAR, inputs, -1, False, None, (), None, backend)[0]


def distances(a: Tensor, b: Tensor) -> Tensor:
    """`torch.cdist` for p = 2."""
    return apply(_DISTANCE, (a.unsqueeze(-2), b.unsqueeze(-3)), -1, False)[0]


def sum_to(gradient: Tensor, like: Tensor, backend: str | None) -> Tensor:
    """The gradient of `like` from that of a broadcast of it, in its dtype."""
    extra = gradient.ndim - like.ndim
    if not extra and gradient.shape == like.shape and gradient.dtype == like.dtype:
        return gradient
    dims = [d for d, n in enumerate(gradient.shape) if d < extra or n != like.shape[d - extra]]
    call = Call(_SUM, tuple(dims), True, None, (), backend)
    return run(call, (gradient, like.new_empty(())))[0].reshape(like.shape)


def kernel_of(call: Call, inputs: Tensors, results: Tensors) -> Kernel:
    """A formula's kernel for views that are known to be sound. It reads only their addresses."""
    layouts = [(x.shape, x.stride(), x.dtype, x.is_neg()) for x in (*inputs, *results)]
    arguments, params = (call.dims, call.keepdim, call.dtype, call.backend), call.params
    if not (kept := entry(call.operation, arguments, inputs[0].device, *layouts)):
        kept.append((call.operation.prepare(call, inputs, results), dumps(params, 2)))
    kernel, spelled = kept[0]
    return kernel if dumps(params, 2) == spelled else lambda xs, ys: kernel(xs, ys, *params)


def launch(call: Call, inputs: Tensors, results: Tensors) -> None:
    kernel_of(call, inputs, results)(inputs, results)
