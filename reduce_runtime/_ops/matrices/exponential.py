"""The matrix exponential: halve the matrix n times, take Taylor's polynomial, square n times."""

from __future__ import annotations

import torch
from torch import Tensor

from reduce_runtime._ops import maps
from reduce_runtime._ops.nn.matmul import addmm, matmul
from reduce_runtime._ops.reductions.extremes import amax
from reduce_runtime._ops.reductions.linalg import vector_norm
from reduce_runtime._reduction import accumulator
from reduce_runtime.scalar import exp, maximum
from reduce_runtime.scalar._scaling import exponent_of, power_of_two


def exponential(a: Tensor) -> Tensor:
    if a.shape[-1] == 1 or not a.numel():
        return maps.map(exp, a)
    x = a.to(accumulator(a.dtype))
    # Up to degree 18, the series is accurate for a norm below 2 in float32, and below 1 in float64.
    norm = amax(vector_norm(x, 1, -2, True), -1, True)
    halvings = maps.map(lambda norm: maximum(exponent_of(norm) + x.itemsize // 8, 0), norm)
    x = maps.map(lambda x, n: x * power_of_two(-n, x.type), x, halvings)
    y = identity = torch.eye(a.shape[-1], dtype=x.dtype, device=a.device)
    for degree in range(18, 0, -1):
        y = addmm(identity, x, y, alpha=1 / degree)
    for done in range(int(amax(halvings))):
        y = matmul(y, y).where(done < halvings, y)
    return y.to(a.dtype)
