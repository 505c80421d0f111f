"""A Moore Threads card, after torch_musa's musa_functions.yaml and its patches of torch.

Those patches make attention, RMS norm and cross entropy call operators that stock torch lacks.
Here attention takes torch's own hook for vendors, and the other two stay as they are.
"""

import torch

from stand_in import operators, vendor

CARD = {"name": "Stand-in MTT S4000", "major": 2, "minor": 2, "multi_processor_count": 64}
_ATTENTION = "_scaled_dot_product_fused_attention_overrideable"
#: Composites on the CPU and CUDA, to which it gives kernels.
_OWN = """
    abs abs_ argsort.stable clone less.Tensor logsumexp mean mish_backward mv not_equal.Tensor
    one_hot silu_backward sort sum
"""


def install():
    own = [*_OWN.split(), _ATTENTION, f"{_ATTENTION}_backward"]
    vendor.install("musa", CARD, own)
    operators.add_autocast("convolution_overrideable", "LOWER_PRECISION_FP")
    vendor.choose_attention(fused_if=lambda query: query.ndim == 4 and query.dtype != torch.float64)
