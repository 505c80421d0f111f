"""The Fourier transform's tables of roots of unity. They are made on the host, in float64.

Angles are reduced in integers, and every later step is one IEEE operation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reduce_runtime._runtime.capture import table_on
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._trig import near_zero

_MOST_KEPT_BYTES, _MOST_KEPT = 64 << 20, 256
_kept: dict[tuple[Any, ...], Tensor] = {}


def table(like: Tensor, make: Callable[..., np.ndarray], *args: Any) -> Tensor:
    """`make(*args)` in a tensor's dtype and on its device, to be only read."""
    key = like.dtype, make, *args
    if (values := _kept.get(key)) is None:
        values = torch.from_numpy(make(*args)).to(like.dtype)
        if values.nbytes <= _MOST_KEPT_BYTES:
            sizes = [x.nbytes for x in (values, *_kept.values())]
            if sum(sizes) > _MOST_KEPT_BYTES or len(sizes) > _MOST_KEPT:
                _kept.clear()
            _kept[key] = values
    return table_on(like.device, values)


def _roots(powers: np.ndarray, n: int) -> np.ndarray:
    """The real and the imaginary parts of e^(2 pi i powers / n)."""
    quadrant = (8 * powers + n) // (2 * n)
    cos, sin = near_zero((4 * powers - quadrant * n) / n * (math.pi / 2), Type.F64)
    return np.where(quadrant & 1, [-sin, cos], [cos, sin]) * (1 - (quadrant & 2))


def twiddles(rows: int, columns: int, sign: int, n: int) -> np.ndarray:
    """Element (j, k) of each part is that of e^(2 pi i sign j k / n)."""
    return _roots(sign * np.outer(np.arange(rows, dtype=np.int64), np.arange(columns)), n)


def matrix(rows: int, columns: int, sign: int, n: int, scale: float) -> np.ndarray:
    """A transform as a real matrix, by the result's part and index, and then the input's."""
    cos, sin = twiddles(rows, columns, sign, n) * scale
    return np.stack([np.stack([cos, -sin], 1), np.stack([sin, cos], 1)])


def turned(n: int, sign: int) -> np.ndarray:
    """i sign e^(2 pi i sign k / n), for k up to n / 2."""
    return _roots(sign * (4 * np.arange(n // 2 + 1, dtype=np.int64) + n), 4 * n)


def chirp(n: int, sign: int) -> np.ndarray:
    """e^(pi i sign j^2 / n)."""
    return _roots(sign * (np.arange(n, dtype=np.int64) ** 2 % (2 * n)), 2 * n)
