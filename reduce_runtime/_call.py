"""A checked call: all but its tensors."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from reduce_runtime._reduction import Reduction


@dataclass(frozen=True)
class Call:
    reduction: Reduction
    #: Ascending and not negative. Empty means that nothing is reduced.
    dims: tuple[int, ...]
    keepdim: bool = False
    #: Inputs are converted to this inside the load.
    dtype: torch.dtype | None = None
    #: One number for each of `reduction.params`.
    params: tuple[float, ...] = ()
    backend: str | None = None
    #: The last input is a bool mask of the others' shape, and only what it selects is reduced.
    masked: bool = False

    def result_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.keepdim:
            return tuple([1 if dim in self.dims else size for dim, size in enumerate(shape)])
        return tuple([size for dim, size in enumerate(shape) if dim not in self.dims])
