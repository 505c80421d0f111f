"""An H100."""

import types

import torch
import torch.backends.cudnn.rnn
from torch.nn.attention import SDPBackend

from stand_in import device_module, fused, operators, shim

H100 = {
    "name": "Stand-in H100",
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
    "memory_clock_rate": 2_619_000,
    "memory_bus_width": 5120,
}


def install():
    operators.install("CUDA", without=["_to_sparse.*"])
    operators.add_sparse_tensors()
    device_module.fill(torch.cuda, "cuda", H100)
    torch.version.cuda = "13.0"
    torch._C._cuda_getDevice = lambda: 0
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._cuda_get_sync_debug_mode = lambda: shim.state.sync_debug_mode
    torch._C._cuda_set_sync_debug_mode = lambda mode: setattr(shim.state, "sync_debug_mode", mode)
    _allocate_storages()
    _use_cudnn()
    operators.library.impl("_fused_sdp_choice", _choose_attention, "CUDA")


def _choose_attention(query, key, value, mask=None, *args, enable_gqa=False, **kwargs):
    """A few of torch's rules, which are enough to reach each kernel."""
    cuda, features = torch.backends.cuda, query.shape[-1]
    fits = query.ndim == 4 and all(x.numel() and x.stride(-1) == 1 for x in (query, key, value))
    fits = fits and query.dtype != torch.float64 and len(query) == len(key) == len(value)
    same_heads = fits and query.shape[1] == key.shape[1] == value.shape[1]
    short = fits and query.itemsize == 2 and features <= 256 and (same_heads or enable_gqa)
    learns = mask is not None and mask.requires_grad
    if short and features % 8 == 0 and not learns and cuda.cudnn_sdp_enabled():
        return int(SDPBackend.CUDNN_ATTENTION)
    if short and mask is None and features == value.shape[-1] and cuda.flash_sdp_enabled():
        return int(SDPBackend.FLASH_ATTENTION)
    if same_heads and features * query.itemsize % 16 == 0 and cuda.mem_efficient_sdp_enabled():
        return int(SDPBackend.EFFICIENT_ATTENTION)
    return int(SDPBackend.MATH)


def _use_cudnn():
    cudnn = torch.backends.cudnn.m
    cudnn.is_available, cudnn.version = lambda: True, lambda: 91000
    cudnn.is_acceptable = torch.cudnn_is_acceptable
    modes = types.SimpleNamespace(**{name: k for k, name in enumerate(fused.RNN_MODES)})
    torch.backends.cudnn.rnn.m._cudnn = types.SimpleNamespace(RNNMode=modes)
    operators.add_autocast("_cudnn_rnn", "LOWER_PRECISION_FP")
    operators.library.impl("_cudnn_rnn_flatten_weight", _flatten_weights, "CUDA")
    for name in ("_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor"):
        operators.library.impl(name, lambda *args: False, "CUDA")


def _flatten_weights(weights, *sizes):
    flat = torch.cat([x.flatten() for x in weights])
    for x, part in zip(weights, flat.split([x.numel() for x in weights]), strict=True):
        x.set_(part.view_as(x))
    return flat


def _allocate_storages():
    """`deepcopy` and `torch.load` make storages, which a CPU build refuses to do for CUDA."""

    def new(cls, *args, device=None, **kwargs):
        if device is not None and torch.device(device).type == "cuda":
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
        kwargs |= {} if device is None else {"device": device}
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)

    torch.UntypedStorage.__new__ = new
