"""The layers of torch.nn.functional, with the same bits everywhere."""

from reduce_runtime._ops.nn.attention import scaled_dot_product_attention
from reduce_runtime._ops.nn.convolution import conv1d, conv2d
from reduce_runtime._ops.nn.losses import cross_entropy
from reduce_runtime._ops.nn.matmul import linear
from reduce_runtime._ops.nn.norms import batch_norm, group_norm, layer_norm, rms_norm

__all__ = [
    "batch_norm",
    "conv1d",
    "conv2d",
    "cross_entropy",
    "group_norm",
    "layer_norm",
    "linear",
    "rms_norm",
    "scaled_dot_product_attention",
]
