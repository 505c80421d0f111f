"""Arithmetic on sparse tensors, in terms of their indices and values.

Values at one index add up by our tree, in the order in which they are stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime import _private
from reduce_runtime._ops.core.arguments import check_dim, check_dims
from reduce_runtime._ops.nn.windows import slab_size
from reduce_runtime._ops.sequences import scatter
from reduce_runtime._ops.sequences.groups import check_index, check_range
from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._override.routes.bags import weighted_sums
from reduce_runtime._override.routes.route import Check, Route, Serve, check_shape
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.out import check, fill
from reduce_runtime._runtime.registry import BackendError

served = partial(with_serving, False)


def _is_sparse(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is not torch.strided


def _values(x: Tensor) -> Tensor:
    return _private.sparse_values(x) if x.is_sparse else x.values()


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """The indices, with a row for each sparse dim, and the values."""
    x = x if x.is_sparse else served(x.to_sparse_coo)
    return _private.sparse_indices(x), _private.sparse_values(x)


def _made(indices: Tensor, values: Tensor, shape: Any, is_coalesced: bool) -> Tensor:
    options: Any = {"device": values.device, "check_invariants": False}
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, **options)


def _keys(indices: Tensor, shape: Any) -> Tensor:
    """Positions in row-major order."""
    keys = indices.new_zeros(indices.shape[1])
    for index, size in zip(indices, shape, strict=False):
        check_range("sparse tensor", index, 0, size)
        keys = keys * size + index
    return keys


def _merged(indices: Tensor, values: Tensor, shape: Any) -> Tensor:
    distinct, groups = _keys(indices, shape).unique(return_inverse=True)
    kept = indices.new_empty(len(indices), len(distinct))
    kept.scatter_(1, groups.expand_as(indices), indices)  # equal keys write equal values
    sums = rr.reduce_by("sum", values, groups, len(distinct), dtype=values.dtype)
    return _made(kept, sums, shape, True)


def _coalesce(x: Tensor) -> Tensor:
    return x if x.is_coalesced() else _merged(*_parts(x), x.shape)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if not torch.can_cast(result.dtype, out.dtype) or out.layout is not result.layout:
        raise RuntimeError(f"out cannot hold a {result.layout} result of {result.dtype}")
    if not _is_sparse(out):
        check("sparse tensor", [out], [out.dtype], result.device)
        return fill("sparse tensor", [out], [result])[0]
    return (out if out.is_sparse else out.resize_as_sparse_(result)).copy_(result)


def _in_layout_of(model: Tensor, x: Tensor) -> Tensor:
    return x if model.is_sparse else served(x.to_sparse, layout=model.layout)


def _add(sign: int, a: Tensor, b: Tensor, alpha: Any = 1, out: Any = None) -> Tensor:
    if not (_is_sparse(b) or a.is_sparse or out is a):  # torch takes CSR before a dense tensor
        return _into(out, _add(1, served(torch.mul, b, sign * alpha), a))
    if not _is_sparse(b) or a.shape != b.shape:
        raise RuntimeError("add(): the second operand must be sparse, and of the first one's shape")
    indices, values = _parts(b)
    dtype, alpha = torch.promote_types(a.dtype, b.dtype), sign * alpha
    if not torch.can_cast(torch.result_type(values, alpha), dtype):
        raise RuntimeError(f"add(): alpha is {alpha}, which {dtype} cannot hold")
    if _is_sparse(a):
        first, old = _parts(a)
        values = torch.cat([old.to(dtype), served(torch.mul, values.to(dtype), alpha)])
        return _into(
            out, _in_layout_of(a, _merged(torch.cat([first, indices], 1), values, a.shape))
        )
    keys, values = _keys(indices, a.shape), values.to(dtype)
    in_place = out is a and a.dtype is dtype and (len(indices) == 1 or a.is_contiguous())
    total = a if in_place else a.to(dtype).clone(memory_format=torch.contiguous_format)
    rows = total.view(math.prod(a.shape[: len(indices)]), *values.shape[1:])
    scatter.index_add(rows, 0, keys, values, alpha=alpha, out=rows)
    return total if in_place else _into(out, total)


def _of_values(function: Serve, x: Tensor, out: Any) -> Tensor:
    """In place, views of the values see the change."""
    values = _values(x)
    if out is x:
        served(function, values, out=values)
        return x
    changed = served(function, values)
    result = x.to(changed.dtype, copy=True)
    _values(result).copy_(changed)
    return _into(out, result)


def _each(name: str, x: Tensor, *numbers: Any, out: Any = None) -> Tensor:
    """A function that keeps 0."""
    if not _is_sparse(x) or not all(type(n) in (int, float) and n > 0 for n in numbers):
        raise BackendError("of a sparse tensor, only a positive number's power is served")
    if x.is_sparse and not x.is_coalesced():
        return _into(out, _each(name, _coalesce(x), *numbers))
    function = {"relu": partial(torch.clamp_min, min=0)}.get(name) or getattr(torch, name)
    return _of_values(lambda values, **out: function(values, *numbers, **out), x, out)


def _sum(
    x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None, out: Any = None
) -> Any:
    """Of the stored elements. It is sparse if a dim is left."""
    indices, values = _parts(_coalesce(x) if x.is_sparse else x)
    if x.dense_dim() and dims:
        raise BackendError("it has dense dims")
    dims = check_dims("sum", dims, x.ndim)
    kept = [dim for dim in range(x.ndim) if keepdim or dim not in dims]
    if not kept or x.dense_dim():
        return _into(out, rr.sum(values, dtype=dtype))
    shape = [1 if dim in dims else x.shape[dim] for dim in kept]
    indices = torch.stack([indices[dim] * (dim not in dims) for dim in kept])
    merged = _merged(indices, values.to(dtype or rr.sum(values[:0]).dtype), shape)
    return _into(out, _in_layout_of(x, merged) if keepdim else merged)


def _select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """torch's kernel stores its result in an order that moves with the thread count."""
    dim, (indices, values) = check_dim("index_select", dim, x.ndim), _parts(_coalesce(x))
    size, shape = x.shape[dim], (*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
    check_shape("index_select(): index", index, [index.numel()])
    check_index("index_select", index, IndexError)
    check_range("index_select", index, -size, size)
    index = index.long() % max(size, 1)
    if dim >= len(indices):
        return _made(
            indices.clone(), values.index_select(dim - len(indices) + 1, index), shape, True
        )
    wanted, places = index.sort(stable=True)
    starts, stops = (torch.searchsorted(wanted, indices[dim], right=r) for r in (False, True))
    sources = torch.repeat_interleave(stops - starts)
    ranks = (
        torch.arange(len(sources), device=x.device) + (stops - (stops - starts).cumsum(0))[sources]
    )
    indices = indices[:, sources]
    indices[dim] = places[ranks]
    return _merged(indices, values[sources], shape)


def _scale(function: Serve, a: Any, b: Any, rounding_mode: Any = None, out: Any = None) -> Tensor:
    """Times or over a number, or times a tensor of the same shape."""
    if out is a and not _is_sparse(a) and function is torch.mul:
        return _into(out, served(_scale(function, b, a).to_dense))
    a, b = (b, a) if function is torch.mul and not _is_sparse(a) else (a, b)
    has_dims = isinstance(b, Tensor) and b.ndim > 0
    if rounding_mode or not _is_sparse(a) or (has_dims and function is torch.div):
        raise BackendError("of a sparse tensor, only true division by a number is served")
    if _is_sparse(b):  # only the elements that both have
        pair = [_coalesce(served(x.to_sparse_coo)) for x in (a, b)]
        product = torch.mul(*[x.to(torch.result_type(a, b)) for x in pair])
        return _into(out, _in_layout_of(a, product))
    if has_dims:
        if torch.broadcast_shapes(a.shape, b.shape) != a.shape:
            raise BackendError("it would broadcast a sparse tensor")
        indices, values = _parts(a)
        product = served(function, values, b.expand(a.shape)[tuple(indices)])
        result = _made(indices.clone(), product, a.shape, not a.is_sparse or a.is_coalesced())
        return _into(out, _in_layout_of(a, result))
    return _of_values(lambda values, **out: function(values, b, **out), a, out)


def _rows_times(a: Tensor, b: Tensor) -> Tensor:
    if a.layout is torch.sparse_csr:
        return weighted_sums(b, a.col_indices(), a.crow_indices(), a.values())
    (rows, columns), values = _parts(_coalesce(served(a.to_sparse_coo)))
    check_range("sparse tensor", rows, 0, len(a))
    offsets = torch.searchsorted(rows.contiguous(), torch.arange(len(a) + 1, device=a.device))
    return weighted_sums(b, columns, offsets, values)


def _product(a: Tensor, b: Tensor, wide: bool = False) -> Tensor:
    """Each result is the sum over the stored elements, in the order of their indices."""
    sparse = [x for x in (a, b) if _is_sparse(x)]
    layouts = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
    if len(sparse) != 1 or sparse[0].layout not in layouts or a.is_complex():
        raise BackendError("of sparse products, only a real one with a dense matrix is served")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b) or sparse[0].dense_dim():
        raise RuntimeError(f"mm(): cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if a.dtype != b.dtype or a.device != b.device:
        raise RuntimeError(f"mm(): got {a.dtype} on {a.device}, and {b.dtype} on {b.device}")
    if wide:
        a, b = ((_coalesce(x) if x.is_sparse else x).to(accumulator(x.dtype)) for x in (a, b))
    return _rows_times(a, b) if _is_sparse(a) else _rows_times(b.t(), a.t()).t()


def _addmm(
    bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1, out: Any = None
) -> Any:
    if _is_sparse(bias):
        raise BackendError("its result is sparse")
    if bias.dtype != a.dtype:
        raise RuntimeError(f"addmm(): the bias is {bias.dtype}, but the matrices are {a.dtype}")
    y = _product(a, b, wide=True)
    bias = bias.expand_as(y)
    y = y if alpha == 1 else y * alpha
    return _into(out, (y + bias.to(y.dtype) * beta if beta else y).to(a.dtype))


def _of_vector(
    product: Callable[..., Tensor], *args: Any, out: Any = None, **scales: Any
) -> Tensor:
    *bias, a, b = args
    columns = [x[..., None] for x in bias]
    return _into(out, product(*columns, a, b[:, None], **scales)[:, 0].clone())


def _sampled(mask: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`addmm` at the stored elements alone, which is the gradient of a CSR factor."""
    if mask.layout is not torch.sparse_csr or _is_sparse(a) or _is_sparse(b) or a.ndim != 2:
        raise BackendError("it is served for one CSR matrix and two dense ones")
    if b.shape != (a.shape[1], mask.shape[1]) or len(a) != len(mask) or a.dtype != mask.dtype:
        raise RuntimeError("sampled_addmm(): the shapes or dtypes of its matrices do not match")
    (rows, columns), values = _parts(mask)
    b, step = b.t().contiguous(), slab_size(a) // max(a.shape[1], 1) + 1
    pairs = zip(rows.split(step), columns.split(step), strict=True)
    dots = torch.cat([rr.vecdot(a.index_select(0, i), b.index_select(0, j)) for i, j in pairs])
    dots = served(torch.mul, dots, alpha)
    result = mask.clone()
    result.values().copy_(served(torch.add, dots, values, alpha=beta) if beta else dots)
    return result


#: These stand in for the routes of the same names, in calls that have a sparse tensor.
VARIANTS: dict[str, Serve] = {
    "add": partial(_add, 1),
    "sub": partial(_add, -1),
    "mul": partial(_scale, torch.mul),
    "div": partial(_scale, torch.div),
    "mm": lambda a, b, out=None: _into(out, _product(a, b)),
    "addmm": _addmm,
    "sum": _sum,
    **{name: partial(_each, name) for name in ("pow", "sqrt", "relu", "tanh", "log1p", "expm1")},
    "mv": partial(_of_vector, _product),
    "addmv": partial(_of_vector, _addmm),
}
#: torch builds these from those above.
COMPOSITES = ("matmul", "linear")

#: It is registered for sparse tensors alone, so a dense `index_select` meets no kernel of ours.
SELECT = Route(_select, check=Check.OWN)

ROUTES = {
    "_coalesce": Route(_coalesce, check=Check.OWN),
    "sparse_sampled_addmm.default": Route(_sampled, check=Check.OWN),
}
