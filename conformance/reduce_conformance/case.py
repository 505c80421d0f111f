"""A case: one call, described wholly by its id."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from reduce_conformance.bits import dtype_name
from reduce_conformance.layouts import representable
from reduce_conformance.operations import Dims, public_operations
from reduce_conformance.parts import part_operations
from reduce_conformance.values import generate

OPERATIONS = {operation.name: operation for operation in (*public_operations(), *part_operations())}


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

    @classmethod
    def parse(cls, id: str) -> Case:
        operation, dtype, axes, values, layout, *out = id.split("/")
        outs = [name.removeprefix("out-") for name in out]
        return cls(operation, getattr(torch, dtype), axes, values, layout, *outs[:1])  # type: ignore[arg-type]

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

    def inputs(self) -> tuple[torch.Tensor, ...]:
        """The logical values, as contiguous CPU tensors."""
        shape, dims = self.shape, self.dims
        order = [*(dim for dim in range(len(shape)) if dim not in dims), *dims]
        sizes, kept = [shape[dim] for dim in order], len(shape) - len(dims)
        rows, length = math.prod(sizes[:kept]), math.prod(sizes[kept:])
        inputs = []
        for number, dtype in enumerate((None, *OPERATIONS[self.operation].further_inputs)):
            values = generate(self.values, dtype or self.dtype, rows, length, number)
            logical = values.reshape(sizes).movedim(tuple(range(len(shape))), order)
            inputs.append(representable(logical.contiguous(), self.layout))
        return tuple(inputs)
