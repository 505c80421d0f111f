"""The `norms` group."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._override.routes.route import Route, decomposed, from_parts

_on_top = partial(Route, above_autograd=True, above_vmap=True)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Tensor:
    if x.numel() == 0:  # torch then computes nothing, and checks no shapes
        return NotImplemented
    return rr.functional.batch_norm(x, mean, variance, weight, bias, *rest[:3])


ROUTES = {
    # The last argument of torch's operators chooses cuDNN.
    "layer_norm": _on_top(lambda *args: rr.functional.layer_norm(*args[:5])),
    "group_norm": _on_top(lambda *args: rr.functional.group_norm(*args[:5])),
    "batch_norm": _on_top(_batch_norm),
    "rms_norm": _on_top(rr.functional.rms_norm),
    **{
        name: decomposed(name)
        for norm in ("native_layer_norm", "native_group_norm", "native_batch_norm")
        for name in (norm, f"{norm}_backward")
    },
    "_weight_norm": from_parts(
        lambda v, g, dim=0: v * (g / torch.norm_except_dim(v, 2, dim)), above_autograd=True
    ),
}
