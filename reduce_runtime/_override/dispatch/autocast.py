"""Autocast with one table for every device, in place of the lists that torch has for each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._override.audit import moves
from reduce_runtime._override.audit.ledger import doubt, thread
from reduce_runtime._override.audit.watch import wrap
from reduce_runtime._override.operators import Kernel, Operator, device_of, names, tensors_in

# These are CUDA's lists in torch 2.13. The last line of the first has other devices' own kernels.
_LOWER = names("""
    linear matmul mm bmm mv addmm addmv addr addbmm baddbmm einsum chain_matmul linalg_multi_dot
    linalg_vecdot conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc
    convolution _convolution cudnn_convolution cudnn_convolution_transpose prelu lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
    scaled_dot_product_attention _scaled_dot_product_flash_attention
    mkldnn_rnn_layer _addmm_activation _native_multi_head_attention
""")
_FLOAT32 = names("""
    acos asin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt pow softplus
    layer_norm native_layer_norm rms_norm group_norm norm frobenius_norm nuclear_norm renorm dist
    pdist cdist cosine_similarity logsumexp nll_loss nll_loss2d poisson_nll_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss cosine_embedding_loss hinge_embedding_loss soft_margin_loss
    margin_ranking_loss multi_margin_loss multilabel_margin_loss triplet_margin_loss
    binary_cross_entropy_with_logits upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa
""")
_FLOAT32_RESULT = names(
    "sum prod cumsum cumprod softmax log_softmax linalg_vector_norm linalg_matrix_norm"
)
_WIDEST = names(
    "addcdiv addcmul atan2 bilinear cross dot vdot tensordot grid_sampler index_put scatter_add"
)
# From the CPU's lists. CUDA widens only a part of the first loss, and refuses the second. The
# others have no 16-bit kernel on a CPU.
_FLOAT32 |= names("""
    cross_entropy_loss binary_cross_entropy
    ctc_loss multilabel_margin_loss_forward avg_pool3d _grid_sampler_2d_cpu_fallback polar
    view_as_complex quantile nanquantile stft fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn
    fft_rfft fft_rfft2 fft_rfftn fft_irfft fft_irfft2 fft_irfftn fft_hfft fft_ihfft cholesky
    cholesky_inverse cholesky_solve inverse pinverse lu_solve _lu_with_info triangular_solve geqrf
    orgqr ormqr qr svd linalg_cholesky linalg_cholesky_ex linalg_cond linalg_eig linalg_eigh
    linalg_eigvals linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq
    linalg_matrix_rank linalg_qr linalg_solve linalg_svd linalg_svdvals linalg_tensorinv
    linalg_tensorsolve
""")
_WIDEST |= {"index_copy"}  # which would otherwise refuse mixed dtypes
_LISTED = _LOWER | _FLOAT32 | _FLOAT32_RESULT | _WIDEST

#: By a weight's id and a dtype: the weight, which keeps that id taken, and its cast. The gradients
#: of a shared cast add up in 16 bits, so this follows torch's cache, which all threads share.
_casts: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}


def begin(undo: contextlib.ExitStack) -> None:
    def clear_both(clear: Callable[[], None]) -> None:
        _casts.clear()
        clear()

    wrap(undo, torch, "clear_autocast_cache", clear_both)
    undo.callback(_casts.clear)


def kernel_for(operator: Operator, device: str, key: str) -> Kernel | None:
    """What to register at a device's autocast key, if anything."""
    if operator.name in _LISTED and not operator.outs and "dtype" not in operator.overload:
        return _casting(operator, device, _private.DispatchKeySet(getattr(torch.DispatchKey, key)))
    # cuDNN's and MIOpen's recurrent kernels need their own casts, which lay the weights out anew.
    if operator.namespace == "aten" and operator.has_kernel(key) and "_rnn" not in operator.name:
        return torch.library.fallthrough_kernel
    return None


def above_vmap(
    operator: Operator, keys: dict[str, str], torch_kernel: Kernel, otherwise: Kernel
) -> Kernel:
    """Under torch.func, a route takes a call before that has reached autocast's key."""
    casting = {device: kernel_for(operator, device, key) for device, key in keys.items()}

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        for device, casts in casting.items():
            if casts and torch.is_autocast_enabled(device) and device_of(args, {}).type == device:
                return casts(keyset, *args, **kwargs)
        return otherwise(keyset, *args, **kwargs)

    return kernel if operator.name in _LISTED else otherwise


def changes_dtypes(operator: Operator) -> bool:
    return operator.name in _LISTED and operator.name not in _WIDEST and not operator.outs


def on_the_host(
    operator: Operator, devices: list[str], torch_kernel: Kernel, otherwise: Kernel
) -> Kernel:
    """A device's autocast leaves CPU tensors alone. The same program on a CPU would cast them."""
    size = 4 if operator.name in _LOWER else 2  # of the floats that it would change
    why = f"{operator.label} got CPU tensors under a device's autocast, which only a CPU would cast"

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        on_device = any(map(torch.is_autocast_enabled, devices))
        if on_device and not (thread.serving or torch.is_autocast_enabled("cpu")):
            floats = [x for x in tensors_in(args) if x.is_floating_point()]
            if all(x.is_cpu for x in floats) and any(x.itemsize == size for x in floats):
                doubt(why)
        return otherwise(keyset, *args, **kwargs)

    return kernel


def _casting(operator: Operator, device: str, keys: Any) -> Kernel:
    name = operator.name

    def is_eligible(x: Any) -> bool:
        floating = isinstance(x, Tensor) and x.is_floating_point() and x.itemsize < 8
        return floating and (x.is_cpu if device == "cpu" else x.device.type == device)

    def cast(x: Any, dtype: torch.dtype) -> Any:
        if type(x) is list:
            return [cast(y, dtype) for y in x]
        return _cast(x, dtype) if getattr(x, "dtype", dtype) is not dtype and is_eligible(x) else x

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        with _private.ExcludeDispatchKeyGuard(keys), _private.DisableTorchFunction():
            if thread.serving:  # a route chooses its own dtypes
                return operator.call(*args, **kwargs)
            if name in _FLOAT32_RESULT:
                if operator.by_name(args, kwargs).get("dtype") is None:
                    kwargs["dtype"] = torch.float32 if is_eligible(args[0]) else None
                return operator.call(*args, **kwargs)
            dtype = torch.get_autocast_dtype(device) if name in _LOWER else torch.float32
            if name in _WIDEST and len({x.dtype for x in tensors_in(args) if is_eligible(x)}) < 2:
                return operator.call(*args, **kwargs)
            # Last to first, as torch does on x86. A shared input's gradients add up in that order.
            return operator.call(*[cast(x, dtype) for x in args[::-1]][::-1], **kwargs)

    return kernel


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    leaf = moves.origin(x)  # on a CPU, `leaf.to(device)` is the leaf
    is_weight = x.requires_grad and leaf.is_leaf and x.dtype is torch.float32
    caches = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    if not (is_weight and caches) or _private.is_view(leaf) or _private.transforms_active():
        return x.to(dtype)
    if (known := _casts.get((id(x), dtype))) is None:
        with torch.enable_grad():  # a later call may need the gradient
            known = _casts[id(x), dtype] = x, x.to(dtype)
    return known[1]
