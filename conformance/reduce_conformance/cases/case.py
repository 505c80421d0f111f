"""A case: one call, described wholly by its id."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from reduce_conformance.cases.layouts import LAYOUTS, SHARING, representable
from reduce_conformance.cases.operations import OPERATIONS
from reduce_conformance.cases.operations.operation import Dims, overriding
from reduce_conformance.cases.values import RECIPES, generate
from reduce_runtime._catalogue import dtype_name


@dataclass(frozen=True)
class Case:
    operation: str
    dtype: torch.dtype
    #: Sizes joined by "x", with an "r" before each reduced one: "3xr1025".
    axes: str
    values: str = "wide"
    layout: str = "contiguous"
    #: The layout of the outputs.
    out: str = "contiguous"
    #: Whether to run it again with another batch size, layout and thread count.
    varied: bool = field(default=False, compare=False)
    #: Whether to run it from several threads at once, and after a call with other values.
    stateful: bool = field(default=False, compare=False)
    #: Whether it is in the fixed corpus, and so may have a recorded digest.
    fixed: bool = field(default=True, compare=False)

    @classmethod
    def parse(cls, id: str) -> Case:
        """Raises ValueError, with the part at fault, if the id is not well formed."""
        match = re.fullmatch(r"(.+?)/(\w+)/(r?\d+(?:xr?\d+)*)/(.+?)/(.+?)(?:/out-(.+))?", id)
        if not match:
            raise ValueError("an id looks like sum/float32/3xr67/wide/contiguous")
        name, dtype, axes, values, layout, out = match.groups("contiguous")
        if name not in OPERATIONS:
            raise ValueError(f"there is no operation {name!r}")
        dtypes = {dtype_name(dtype): dtype for dtype in OPERATIONS[name].dtypes}
        for what, word, known in [
            (f"the dtype of {name}", dtype, dtypes.keys()),
            ("the values", values, RECIPES.keys()),
            ("the layout", layout, LAYOUTS.keys()),
            ("the layout of out", out, LAYOUTS.keys() - SHARING),
        ]:
            if word not in known:
                raise ValueError(f"{what} must be one of {', '.join(sorted(known))}, not {word!r}")
        return cls(name, dtypes[dtype], axes, values, layout, out)

    @property
    def id(self) -> str:
        out = [] if self.out == "contiguous" else [f"out-{self.out}"]
        parts = [self.operation, dtype_name(self.dtype), self.axes, self.values, self.layout]
        return "/".join(parts + out)

    @property
    def reduction(self) -> str:
        return self.operation.partition(".")[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(axis.removeprefix("r")) for axis in self.axes.split("x"))

    @property
    def dims(self) -> Dims:
        return tuple(dim for dim, axis in enumerate(self.axes.split("x")) if axis[0] == "r")

    def inputs(self, *window: tuple[int, int]) -> tuple[torch.Tensor, ...]:
        """The logical values, as contiguous CPU tensors; or a (start, stop) of each dim of them."""
        operation, dims, rank = OPERATIONS[self.operation], self.dims, len(self.shape)
        order, kept = [*(dim for dim in range(rank) if dim not in dims), *dims], rank - len(dims)
        inputs = []
        for number, dtype in enumerate((None, *operation.further_inputs)):
            missing = operation.missing_axes(number, rank, dims)
            sizes = [1 if dim in missing else self.shape[dim] for dim in order]
            rows, length = math.prod(sizes[:kept]), math.prod(sizes[kept:])
            values = generate(self.values, dtype or self.dtype, rows, length, number)
            logical = values.reshape(sizes).movedim(tuple(range(rank)), order)
            part = (slice(None) if d in missing else slice(*ends) for d, ends in enumerate(window))
            inputs.append(
                representable(logical.contiguous(), self.layout)[tuple(part)].contiguous()
            )
        return tuple(inputs)


def for_each(cases: Sequence[Case], function: Callable[[Case], Any]) -> dict[Case, Any]:
    """Its result for each case. Those that need an override share one, which is slow to begin."""
    results = {case: function(case) for case in cases if not OPERATIONS[case.operation].overrides}
    if rest := [case for case in cases if case not in results]:
        with overriding("all"):
            results |= {case: function(case) for case in rest}
    return results
