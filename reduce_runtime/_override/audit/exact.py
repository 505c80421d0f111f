"""The operators that give the same bits on every device as torch runs them.

They move, select or compare values, or make one correctly rounded IEEE operation. The audit reports
every other operator that runs on floating tensors, so one that is missing here is a false alarm and
never a false all-clear. A name stands for its in-place, `out=`, `_copy` and `_foreach_` forms too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._compiler.formula import is_integral
from reduce_runtime._override.operators import names

_VIEWS = """
    alias as_strided detach diagonal expand expand_as narrow permute select slice slice_inverse
    split split_with_sizes unsafe_split unsafe_split_with_sizes squeeze unsqueeze t transpose unbind
    unfold view view_as view_as_complex view_as_real reshape reshape_as flatten unflatten chunk
    movedim contiguous to type_as _unsafe_view _reshape_alias _conj _neg_view _fw_primal _make_dual
    lift lift_fresh values _values indices _indices crow_indices col_indices ccol_indices
    row_indices resolve_conj resolve_neg set resize resize_as _resize_output
"""
_COPIES = """
    copy clone _to_copy _copy_from _copy_from_and_resize _reshape_copy _lazy_clone _pin_memory
    _local_scalar_dense item cat stack _stack _chunk_cat block_diag repeat repeat_interleave flip
    roll rot90 tril triu diag_embed constant_pad_nd reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle
    pixel_unshuffle channel_shuffle native_channel_shuffle im2col complex conj_physical
    _conj_physical embedding gather take index _unsafe_index _unsafe_masked_index index_select
    index_fill masked_fill masked_select masked_scatter masked_scatter_backward where
    select_scatter slice_scatter diagonal_scatter as_strided_scatter select_backward slice_backward
    diagonal_backward _pack_padded_sequence _cudnn_rnn_flatten_weight
    fsdp::all_gather_copy_in fsdp::split_with_sizes fsdp::chunk_cat fsdp::copy
"""
_SPARSE = """
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_coo_tensor
    sparse_compressed_tensor _sparse_compressed_tensor_with_dims _coalesced _to_sparse
    _to_sparse_csr _to_sparse_csc _to_dense copy_sparse_to_sparse resize_as_sparse sparse_resize
    sparse_resize_and_clear _sparse_broadcast_to _sparse_sum_backward
"""
_CONSTANTS = """
    empty empty_like empty_strided empty_permuted zeros zeros_like zero ones ones_like full
    full_like fill eye scalar_tensor new_empty new_empty_strided new_zeros new_ones new_full
    _efficientzerotensor _new_zeros_with_same_feature_meta
"""
_COMPARISONS = """
    eq ne lt le gt ge equal isnan isinf isposinf isneginf isin logical_and logical_or
    logical_xor logical_not any all count_nonzero nonzero nonzero_static argmax argmin searchsorted
    bucketize hardshrink heaviside nan_to_num adaptive_max_pool2d adaptive_max_pool3d
"""
_ONE_OPERATION = "neg sign floor ceil trunc nextafter frexp _prelu_kernel _prelu_kernel_backward"
_NO_VALUES = """
    is_same_size is_set_to is_pinned is_coalesced _nnz sparse_dim dense_dim record_stream
    _has_same_storage_numel _assert_async _assert_tensor_metadata _is_all_true _is_any_true
    _fused_sdp_choice
"""
_TRANSFERS = """
    c10d::broadcast c10d::allgather c10d::_allgather_base c10d::allgather_coalesced
    c10d::allgather_into_tensor_coalesced c10d::gather c10d::scatter c10d::alltoall
    c10d::alltoall_base c10d::send c10d::recv c10d::recv_any_source c10d::barrier
    c10d::monitored_barrier _dtensor::shard_dim_alltoall
"""
ALWAYS = names(
    _VIEWS, _COPIES, _SPARSE, _CONSTANTS, _COMPARISONS, _ONE_OPERATION, _NO_VALUES, _TRANSFERS
)
WITHOUT_NEW_VALUES = names(_VIEWS, _NO_VALUES, "_local_scalar_dense equal")
# x86 and CUDA round float64 to float32 on its way to float16, which makes this value a tie that
# goes down to 1. Arm rounds once, and also differs on floats that an integer cannot hold. Copies
# are too common to be watched where there is no need.
if (torch.full((67,), 1 + 2**-11 + 2**-30, dtype=torch.float64, device="cpu").half() > 1).any():
    ALWAYS -= {"copy"}
#: The thread's floating-point mode reaches these, since they compare, round or convert values.
READS_VALUES = names(
    _COMPARISONS, _ONE_OPERATION, "copy fill masked_fill index_fill _local_scalar_dense"
)

#: torch's kernels for these only call other operators, which are judged instead. So do those of
#: composites, of `_foreach_` operators, and of these namespaces.
WRAPPERS = names(
    """
    allclose dist index_put _unsafe_index_put soft_margin_loss soft_margin_loss_backward celu
    binary_cross_entropy_with_logits deg2rad rad2deg mv _safe_softmax _euclidean_dist _trilinear
    cummax cummin logcumsumexp softmax log_softmax linear hann_window hamming_window
    bartlett_window blackman_window affine_grid_generator _unsafe_masked_index_put_accumulate
    _sparse_addmm _sparse_sum
    """
)
WRAPPING_NAMESPACES = ("prims", "_c10d_functional", "_c10d_functional_autograd")

_ROUNDED_ALIKE = (torch.float32, torch.float64)
_SAME_DTYPE = frozenset([*_ROUNDED_ALIKE, torch.float16, torch.bfloat16, torch.int64, torch.int32])


def arithmetic(a: Any, b: Any, alpha: Any = 1, out: Any = None) -> bool:
    """Whether it is on integers, or is one operation on floats of one dtype.

    Kernels differ on fusing `alpha`, and on whether they round a number or an operand of another
    dtype to 16 bits first. On a CPU that even depends on whether the operand has one element.
    """
    if alpha != 1:
        return False
    dtype = getattr(a, "dtype", None)
    if out is None:
        if type(b) is float or type(b) is int:
            if dtype in _ROUNDED_ALIKE:
                return not a.is_sparse
        elif dtype is getattr(b, "dtype", 0) and dtype in _SAME_DTYPE:
            return b.layout is torch.strided or _keeps_indices(a, b)
    dtype = torch.result_type(a, b)
    if not dtype.is_floating_point:
        return not dtype.is_complex
    tensors = [x for x in (a, b, out) if isinstance(x, Tensor)]
    if dtype in _ROUNDED_ALIKE and any(x.layout != torch.strided or x.is_nested for x in tensors):
        return not isinstance(b, Tensor) or _keeps_indices(a, b)
    has_number = not (isinstance(a, Tensor) and isinstance(b, Tensor))
    return all(x.dtype is dtype for x in tensors) and (dtype in _ROUNDED_ALIKE or not has_number)


def _keeps_indices(a: Any, b: Tensor) -> bool:
    """COO's repeated indices may be added up, and MKL orders a sum of CSR matrices."""
    both_csr = b.layout is torch.sparse_csr and getattr(a, "layout", None) is b.layout
    return not (b.is_sparse or both_csr)


def division(a: Any, b: Any, rounding_mode: str | None = None, out: Any = None) -> bool:
    """CUDA multiplies by the reciprocal of a divisor that lies on the CPU."""
    return (
        rounding_mode is None
        and isinstance(b, Tensor)
        and b.is_floating_point()
        and (b.ndim > 0 or not b.is_cpu)
        and arithmetic(a, b, 1, out)
    )


#: x86 converts a float to each key by way of its value, and gives that dtype's least number for a
#: float that it cannot hold. Arm and GPUs saturate.
INTEGER_BY_WAY_OF = dict.fromkeys([torch.int8, torch.int16, torch.int32], torch.int32)
INTEGER_BY_WAY_OF |= dict.fromkeys([torch.uint8, torch.int64], torch.int64)


def may_leave_range(x: Any, dtype: torch.dtype) -> bool:
    """Whether this is a conversion of dense floats to one of those integers."""
    floats = dtype in INTEGER_BY_WAY_OF and isinstance(x, Tensor) and x.is_floating_point()
    return floats and x.layout is torch.strided


def _converts_alike(x: Tensor, source: Any, *args: Any, **outs: Any) -> bool:
    to_half = x.dtype is torch.float16 and getattr(source, "dtype", None) is torch.float64
    return not (to_half or may_leave_range(source, x.dtype))


def integers(x: Tensor, *args: Any, dtype: Any = None, out: Any = None, **kwargs: Any) -> bool:
    """Whether it computes in integers, whose sums and products have no order."""
    return is_integral(x.dtype) and is_integral(dtype or getattr(out, "dtype", x.dtype))


def _real(x: Tensor, **outs: Any) -> bool:
    return not x.is_complex()


def _no_floats(*args: Any, **kwargs: Any) -> bool:
    """These convert their numbers to the tensors' dtype, even 0.5 to an integer."""
    return all(integers(x) for x in args if isinstance(x, Tensor))


def _bound_holds(x: Tensor, bound: float, *value: Any, **outs: Any) -> bool:
    """CUDA rounds the bound to a 16-bit tensor's dtype, and a CPU does not. `relu` has 0."""
    return bound == 0 or x.itemsize > 2 or not x.is_floating_point()


def _keeps_order(x: Tensor, *args: Any, stable: Any = False, **others: Any) -> bool:
    """In long rows, CUDA puts a NaN whose sign bit is set before every number."""
    return bool(stable) and (x.is_cpu or not x.is_floating_point())


def _finds_its_window(dims: int, x: Tensor, *args: Any, **outs: Any) -> bool:
    """For a window of -inf, some channels-last kernels give an index that lies outside it.

    They are CUDA's in two dims and the CPU's in three.
    """
    return (dims == 2 and x.is_cpu) or x.ndim != dims + 2 or x.stride(1) > x.stride(-1)


def indices_by_dim(indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """A mask becomes the positions where it is true, along each dim that it covers."""
    flat = [k for x in indices for k in (x.nonzero(as_tuple=True) if _is_mask(x) else [x])]  # type: ignore[union-attr]
    return {dim: index for dim, index in enumerate(flat) if index is not None}


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _are_distinct(indices: list[Tensor], sizes: Sequence[int]) -> bool:
    """Whether no two name one element. A device is never waited for, so there they may."""
    if all(index.numel() < 2 for index in indices):
        return True
    if not all(index.is_cpu for index in indices):
        return False
    try:
        keys = np.ravel_multi_index([index.numpy() for index in indices], sizes, "wrap").ravel()
    except (RuntimeError, TypeError, ValueError):
        return True  # torch raises its own error
    keys.sort()
    return not np.count_nonzero(keys[1:] == keys[:-1])


def _index_put(
    x: Tensor, indices: Any, values: Tensor, adds: bool = False, *_: Any, **__: Any
) -> bool:
    if adds:
        return integers(x)
    if values.numel() == 1 or all(index is None or _is_mask(index) for index in indices):
        return True
    if not x.is_cpu and any(map(_is_mask, indices)):
        return False
    by_dim = indices_by_dim(indices)
    return _are_distinct([*by_dim.values()], [n for dim, n in enumerate(x.shape) if dim in by_dim])


def _put(x: Tensor, index: Tensor, source: Tensor, adds: bool = False, **outs: Any) -> bool:
    return integers(x) if adds else _are_distinct([index], [x.numel()])


def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: Any = None, **outs: Any
) -> bool:
    """A CPU walks along the dim in order, on one thread."""
    if reduce is not None:
        return integers(x)
    return x.is_cpu or not isinstance(source, Tensor) or index.shape[dim:][:1] in ((), (1,))


def _unreduced(at: int) -> Callable[..., bool]:
    return lambda *args, **outs: args[at] == 0


#: Whether a call is exact, from its arguments.
SOMETIMES: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(["add", "sub", "rsub", "mul"], arithmetic),
    "div": division,
    **dict.fromkeys(["abs", "sgn", "reciprocal"], _real),
    # Of two values for one element, either may stay.
    "_index_put_impl": _index_put,
    "put": _put,
    "index_copy": lambda x, dim, index, source, **outs: _are_distinct([index], x.shape[dim:][:1]),
    "scatter": _scatter,
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _unreduced(3)),
    **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], lambda *a, **outs: a[4] != 1),
    **dict.fromkeys(["hardtanh", "addcmul"], _no_floats),
    "threshold": _bound_holds,
    "threshold_backward": lambda grad, x, bound, **outs: _bound_holds(x, bound),
    "copy": _converts_alike,
    # The sign of a NaN that an operation makes depends on the processor.
    "signbit": integers,
    "copysign": lambda x, y, **outs: not y.is_floating_point() if isinstance(y, Tensor) else y == y,
    **{f"max_pool{n}d_with_indices": partial(_finds_its_window, n) for n in (2, 3)},
    "round": lambda x, decimals=0, **outs: decimals == 0,
    "sparse_mask": lambda x, mask, **outs: not x.is_sparse or x.is_coalesced(),
    "sort": _keeps_order,
}
