"""Cutting one row out of a call whose rows are independent, as a batch of one would have it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._override.operators import Operator, names

_BY_SAMPLE = names(
    """
    conv1d conv2d conv3d convolution group_norm avg_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d
    """
)
_ALONG_A_DIM = names("softmax log_softmax _softmax _log_softmax cumsum cumprod logcumsumexp")
_REDUCTIONS = names("sum mean prod nansum nanmean logsumexp var std var_mean std_mean")


def row_of(x: Any, dims: Iterable[int], place: float) -> Any:
    """The row at `place`, from 0 to 1, of each of some dims, which are counted from the end."""
    if isinstance(x, Tensor):
        for dim in dims:
            if -dim <= x.ndim:
                x = x.narrow(dim, _index(x.shape[dim], place), 1)
    return x


def _index(size: int, place: float) -> int:
    return min(math.floor(size * place), size - 1)


def alone(
    operator: Operator, args: Any, kwargs: dict[str, Any], result: Tensor, place: float
) -> tuple[list[Any], Tensor] | None:
    """The arguments for one row, and the part of the result that they should give."""
    family, args, x = operator.family, list(args), args[0]
    leading = range(-result.ndim, -1)
    #: The dims to cut, by the argument's position.
    cuts: dict[int, Iterable[int]]
    if operator.outs:
        return None
    if torch.Tag.pointwise in operator.tags:
        dims: Iterable[int] = leading or range(-result.ndim, 0)
        cuts = dict.fromkeys(range(len(args)), dims)
    elif family == "linear":
        dims, cuts = leading, {0: leading}
    elif family in ("matmul", "mm", "bmm") and min(x.ndim, args[1].ndim) > 1:
        dims, cuts = leading, {0: leading, 1: leading[:-1]}
    elif family in ("addmm", "baddbmm"):
        dims, cuts = leading, {0: leading, 1: leading, 2: leading[:-1]}
    elif family in _BY_SAMPLE and x.ndim > 2 + ("2d" in family) + 2 * ("3d" in family):
        dims, cuts = [-x.ndim], {0: [-x.ndim]}
    elif family in ("layer_norm", "rms_norm"):
        dims = range(-x.ndim, -len(args[1]))
        cuts = {0: dims}
    elif family in _ALONG_A_DIM:
        dims = [dim for dim in range(-x.ndim, 0) if (dim - args[1]) % x.ndim]
        cuts = {0: dims}
    elif family in _REDUCTIONS or family == "linalg_vector_norm":
        over = next((arg for arg in args[1:] if isinstance(arg, list)), None)
        if not over:
            return None
        dims = range(-result.ndim, 0)
        cuts = {0: [d for d in range(-x.ndim, 0) if all((d - other) % x.ndim for other in over)]}
    elif family == "scaled_dot_product_attention":
        batch = range(-x.ndim, -3)
        dims = [*batch, -2]
        cuts = {0: dims, 1: batch, 2: batch, 3: dims}
        if any(args[5:6]):  # causal: the query alone has the keys up to itself, as in a KV cache
            seen = _index(x.shape[-2], place) + 1
            args[1], args[2], args[5] = args[1][..., :seen, :], args[2][..., :seen, :], False
    else:
        return None
    row = row_of(result, dims, place)
    if row.shape == result.shape:
        return None
    return [row_of(arg, cuts.get(at, ()), place) for at, arg in enumerate(args)], row
