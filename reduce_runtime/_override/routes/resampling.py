"""`interpolate`, in the groups `elementwise` and `scatter`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._override.routes.indexing import sent_back
from reduce_runtime._override.routes.route import Route, decomposed

aten = torch.ops.aten


def _nearest_backward(name: str, grad: Tensor, size: Any, shape: Any, *scales: Any) -> Tensor:
    return sent_back(grad, shape, len(size), lambda y: getattr(aten, name)(y, size, *scales))


# Above autograd, so that their gradients are the scatters of their indexing.
ELEMENTWISE = {
    f"upsample_{mode}.default": decomposed(f"upsample_{mode}", above_autograd=True)
    for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
}

SCATTER = {
    f"{name}{dims}d_backward": Route(partial(_nearest_backward, f"{name}{dims}d"))
    for name in ("upsample_nearest", "_upsample_nearest_exact")
    for dims in (1, 2, 3)
}
