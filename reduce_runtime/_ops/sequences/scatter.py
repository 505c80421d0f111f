"""aten's operators that combine elements into a tensor at given indices, for the override.

Each touched element is its old value (on the left, if included) combined with the tree of what
lands on it, in row-major order of the source. Every other element keeps its bits. They run below
autograd, and each waits for the device to check its index. `out` may be the input itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._cache import memoized
from reduce_runtime._compiler.formula import is_integral
from reduce_runtime._compiler.program import Program, stored_types
from reduce_runtime._compiler.specialize import Source, specialize
from reduce_runtime._ops import maps
from reduce_runtime._ops.core.arguments import check_dim
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.reduction_interface import ordered
from reduce_runtime._ops.core.reduction_op import REDUCTIONS, Reduce
from reduce_runtime._ops.core.scheduled_op import interned
from reduce_runtime._ops.sequences.groups import (
    along_dim,
    check_index,
    check_range,
    groups_kernel,
    range_check,
    reduce_by,
)
from reduce_runtime._ops.sequences.sequence_op import launch_along
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime import execute
from reduce_runtime._runtime import out as rules_of_out
from reduce_runtime._runtime.call import OPERATIONS, Call, Operation, Outline, Plain
from reduce_runtime._runtime.launch import Kernel, Tensors
from reduce_runtime._runtime.memory import as_bits
from reduce_runtime._runtime.registry import chosen
from reduce_runtime.scalar import Complex, Scalar
from reduce_runtime.scalar._ir import LOAD_TYPES, Function, Type
from reduce_runtime.scalar._trace import inline, trace

#: Setting up this many groups takes as long as finding the touched ones does.
_FEW_GROUPS = 1 << 15


@dataclass(frozen=True, eq=False)
class _Scatter(Operation):
    """The inputs are the tensor, a source of its rank, and keys that broadcast to the source."""

    record: Reduce
    include_self: bool
    name = "scatter"

    @property
    def key(self) -> str:  # type: ignore[override]
        return f"scatter:{self.record.key}:{'onto' if self.include_self else 'over'}"

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        if self.record.interface.check_dtype is ordered:
            ordered(self.record.name, inputs[0].dtype, None)
        return call

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        return (torch.empty_like(inputs[0]),)

    def outlines(self, call: Call, inputs: Tensors) -> list[Outline]:
        return [Outline(inputs[0].shape, inputs[0].dtype, inputs[0].device)]

    def plain(self, call: Call, inputs: Tensors) -> Plain | None:
        plain, record = self.record.plain(call, inputs), self.record.plain_form
        return plain and plain._replace(operation=interned(_Scatter, record, self.include_self))

    def in_place(self, call: Call, inputs: Tensors) -> bool:
        return not (inputs[0].is_conj() or inputs[0].is_neg())

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        x, source, keys = inputs
        read = Source(source.dtype, source.is_conj(), source.is_neg())
        program, update = _programs(self, x.dtype, read)
        size, launch = x.shape[call.dims[0]], launch_along(call, program, [source], results)
        combine = groups_kernel(call, launch, keys, size, update)
        combine = execute.on_operands(combine, inputs, results)
        check = range_check(self.name, keys, size, call.backend)

        def kernel(inputs: Tensors, results: Tensors) -> None:
            (x, source, keys), address = inputs, results[0].data_ptr()
            check(keys)
            if address in (source.data_ptr(), keys.data_ptr()) and source.numel():
                raise RuntimeError(f"{self.name}(): out is also the source or the index; clone it")
            if x.data_ptr() != address:
                results[0].copy_(x)
            combine((source, keys), results)

        return kernel


@memoized
def _programs(scatter: _Scatter, dtype: torch.dtype, source: Source) -> tuple[Program, Function]:
    """The program of the source, and the function that updates an old value from its state."""
    definition = scatter.record.variants.get("uint64") if dtype == torch.uint64 else None
    reduction = replace(definition or scatter.record.reduction, result_dtype=dtype)
    program, old = (specialize(reduction, (s,)).program for s in (source, Source(dtype)))
    parts = len(old.inputs)

    def update(*values: Scalar) -> list[Scalar]:
        *state, count = values[parts:]
        if scatter.include_self:
            first = inline(old.lift, *values[:parts], count.like(0))
            state, count = inline(program.combine, *first, *state, count.like(1), count), count + 1
        return inline(program.finish, *state, count)

    loaded = [LOAD_TYPES[part] for part in old.inputs]
    return program, trace([*loaded, *stored_types(program.state), Type.I64], update)


_SCATTERS = {
    (kind, include_self): _Scatter(REDUCTIONS[kind], include_self)
    for kind in ("sum", "prod", "mean", "amax", "amin")
    for include_self in (False, True)
}
OPERATIONS.update({scatter.key: scatter for scatter in _SCATTERS.values()})


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    rules_of_out.check(_Scatter.name, [out], [result.dtype], result.device)
    return rules_of_out.fill(_Scatter.name, [out], [result])[0]


def _combined(
    x: Tensor, dim: int, keys: Tensor, source: Tensor, kind: str, include_self: bool, out: Any
) -> Tensor:
    if x.ndim == 0:
        lone = _combined(x.view(1), 0, keys.view(-1), source.view(-1), kind, include_self, None)
        return _into(out, lone.view(()))
    if kind == "mean" and is_integral(x.dtype):  # as torch does: the sum in that dtype, floored
        ones = x.new_ones((), dtype=torch.int64)
        counts = _combined(
            ones.expand(x.shape), dim, keys, ones.expand(source.shape), "sum", include_self, None
        )
        totals = _combined(x, dim, keys, source, "sum", include_self, None)
        return _into(out, totals.div(counts, rounding_mode="floor").to(x.dtype))
    scatter = _SCATTERS[kind, include_self]
    groups = x.shape[dim] * keys.numel() // max(keys.shape[dim], 1)
    if groups > 4 * source.numel() + _FEW_GROUPS and (out is None or out is x):
        if out is x:
            rules_of_out.check(scatter.name, [x], [x.dtype], x.device)
        return _where_touched(scatter, x if out is x else x.clone(), dim, keys, source)
    return apply(scatter, (x, source, keys), (dim,), out=out)[0]


def _where_touched(scatter: _Scatter, x: Tensor, dim: int, keys: Tensor, source: Tensor) -> Tensor:
    """In place, at a cost that does not grow with the elements that nothing lands on."""
    range_check(scatter.name, keys, x.shape[dim], chosen.get())(keys)
    rows = keys.long().movedim(dim, -1).contiguous()
    ascending = rows.sort().values
    keys, ascending, ranks = (
        t.movedim(-1, dim).expand(source.shape)
        for t in (rows, ascending, torch.searchsorted(ascending, rows))
    )
    bits = as_bits(x) if x.dtype is torch.bfloat16 else x  # torch would change a NaN
    old = bits.gather(dim, ascending).view(x.dtype)
    (new,) = apply(scatter, (old, source, ranks), (dim,))
    bits.scatter_(dim, keys, new.view(bits.dtype).gather(dim, ranks))  # equal keys, equal values
    return x


def _check(name: str, x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str) -> int:
    check_index(name, index, RuntimeError)
    if (kind, True) not in _SCATTERS:
        raise RuntimeError(f"{name}(): reduce must be sum, prod, mean, amax or amin, got {kind!r}")
    if source.dtype != x.dtype:
        raise RuntimeError(f"{name}(): the source is {source.dtype}, but the input is {x.dtype}")
    return check_dim(name, dim, x.ndim)


def scatter_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    name = "scatter_reduce"
    dim = _check(name, x, dim, index, src, reduce)
    if not index.numel():
        return x if out is x else _into(out, x.clone())
    sizes, target, offered = index.shape or (1,), x.shape or (1,), src.shape or (1,)
    if not len(sizes) == len(target) == len(offered) or any(
        n > offered[d] or (d != dim and n > target[d]) for d, n in enumerate(sizes)
    ):
        raise RuntimeError(
            f"{name}(): index has shape {tuple(sizes)}, which must fit in the source's "
            f"{tuple(offered)}, and but for dim {dim} in the input's {tuple(target)}"
        )
    if src.shape != sizes:
        src = src.view(offered)[tuple(map(slice, sizes))]
    return _combined(x, dim, index if index.ndim else index.view(1), src, reduce, include_self, out)


def index_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    alpha: complex = 1,
    out: Tensor | None = None,
) -> Tensor:
    name = "index_add" if reduce == "sum" else "index_reduce"
    dim = _check(name, x, dim, index, source, reduce)
    wanted = (*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
    if index.ndim > 1 or (tuple(source.shape) or (1,)) != wanted:
        raise RuntimeError(
            f"{name}(): index must be a vector, and the source of shape {wanted}; they have "
            f"shapes {tuple(index.shape)} and {tuple(source.shape)}"
        )
    source = source if source.ndim else source.view(1)
    source = source if alpha == 1 else _scaled(source, alpha)
    return _combined(x, dim, along_dim(index, dim, source.ndim), source, reduce, include_self, out)


def _scaled(source: Tensor, alpha: Any) -> Tensor:
    """The products are not rounded to 16 bits."""
    wide = accumulator(source.dtype)
    if isinstance(alpha, complex):
        parts: dict[str, Any] = {"a": alpha.real, "b": alpha.imag}
        return maps.map(lambda x, a, b: x * Complex(a, b), source, result_dtype=wide, **parts)
    if is_integral(wide):
        return source.long() * int(alpha)
    return maps.map(lambda x, alpha: x * alpha, source, result_dtype=wide, alpha=alpha)


scatter_add, index_add = partial(scatter_reduce, reduce="sum"), partial(index_reduce, reduce="sum")


def _indices_by_dim(x: Tensor, indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """A mask becomes the positions where it is true, along each dim that it covers."""
    by_dim, dim = dict[int, Tensor](), 0
    for index in indices:
        covered = (
            index.ndim if index is not None and index.dtype in (torch.bool, torch.uint8) else None
        )
        if dim + (covered or 1) > x.ndim:
            raise IndexError(f"index_put(): too many indices for a {x.ndim}-d tensor")
        if index is not None and covered is not None:
            if index.shape != x.shape[dim : dim + covered] or not covered:
                raise IndexError(
                    f"index_put(): a mask of shape {tuple(index.shape)} does not match the "
                    f"input's {tuple(x.shape)} at dim {dim}"
                )
            by_dim.update(enumerate(index.to(x.device).nonzero(as_tuple=True), dim))
        elif index is not None:
            check_index("index_put", index, IndexError)
            by_dim[dim] = index.to(x.device)
        dim += covered or 1
    return by_dim


def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """With `accumulate=True`. The indexed dims become one, and the indices one key along it."""
    by_dim = _indices_by_dim(x, indices)
    if not by_dim:
        raise IndexError("index_put(): needs at least one index")
    dims, keys = list(by_dim), x.new_zeros((), dtype=torch.int64)
    for dim, index in by_dim.items():
        size = x.shape[dim]
        check_range("index_put", index, -size, size)
        keys = keys * size + index.long().remainder(max(size, 1))
    # As in NumPy, indexed dims that are not neighbours go first.
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    together = list(range(at, at + len(dims)))
    moved = x.movedim(dims, together)
    before, after = moved.shape[:at], moved.shape[at + len(dims) :]
    shape = (*before, *keys.shape, *after)
    source = values.to(x.device).expand(shape).reshape(*before, keys.numel(), *after)
    if len(dims) == 1:
        return index_add(x, at, keys.flatten(), source, out=out)
    untouched = math.prod([x.shape[dim] for dim in dims]) - 4 * keys.numel()
    if out is x and untouched * math.prod([*before, *after]) > _FEW_GROUPS:
        rules_of_out.check("index_put", [x], [x.dtype], x.device)
        # Only the touched elements are taken out, since flattening a large table may copy it.
        ascending, order = keys.flatten().sort()
        places = [index.expand(keys.shape).flatten() for index in by_dim.values()]
        whole: list[Any] = [slice(None)] * at
        ranks = torch.searchsorted(ascending, keys.flatten())
        added = index_add(moved[(*whole, *[y[order] for y in places])], at, ranks, source)
        moved[(*whole, *places)] = added.index_select(at, ranks)  # equal keys write equal values
        return x
    added = index_add(moved.flatten(at, together[-1]), at, keys.flatten(), source)
    result = added.view(moved.shape).movedim(together, dims)
    return torch.empty_like(x).copy_(result) if out is None else _into(out, result)


def embedding_dense_backward(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    """Each row is the sum of its tokens' gradients, or scaled by frequency their mean."""
    rows, tokens = grad.reshape(indices.numel(), grad.shape[-1]), indices.flatten()
    if scale_grad_by_freq:
        weights = grad.new_zeros(num_weights, rows.shape[1])
        index_reduce(weights, 0, tokens, rows, "mean", include_self=False, out=weights)
    else:
        weights = reduce_by("sum", rows, tokens, num_weights)
    if 0 <= padding_idx < num_weights:
        weights[padding_idx] = 0
    return weights
