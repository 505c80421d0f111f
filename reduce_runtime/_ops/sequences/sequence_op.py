"""What scans and groups share: each runs a reduction along one dim, and keeps that dim."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from reduce_runtime._compiler.program import Program
from reduce_runtime._compiler.specialize import promote
from reduce_runtime._ops import maps
from reduce_runtime._ops.core.arguments import check_dim
from reduce_runtime._ops.core.reduction_interface import take_params
from reduce_runtime._ops.core.reduction_op import Reduce
from reduce_runtime._ops.core.scheduled_op import broadcast_shape, interned
from reduce_runtime._ops.reductions import sums
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime import execute
from reduce_runtime._runtime.call import Call, Operation, Plain, Saved, operation_of
from reduce_runtime._runtime.launch import Launch, Tensors
from reduce_runtime._runtime.memory import operands
from reduce_runtime._runtime.steps import broadcast_strides
from reduce_runtime.scalar._dtypes import cast

A = TypeVar("A", bound="SequenceOp")


@dataclass(frozen=True, eq=False)
class SequenceOp(Operation):
    """Its inputs are those of the reduction, and then `extra` more."""

    #: Its keys are this word, and then the key of the reduction.
    word: ClassVar[str]
    extra: ClassVar[int] = 0

    record: Reduce
    name: str
    takes_params = True

    @classmethod
    def of_record(cls: type[A], record: Reduce, name: str) -> A:
        return cls(record, name) if is_compiling() else interned(cls, record, name)

    @classmethod
    def read(cls, key: str, taken_as: torch.dtype | None, dtypes: Sequence[torch.dtype]) -> Any:
        record = operation_of(key, taken_as, dtypes[: len(dtypes) - cls.extra])
        return cls.of_record(record, cls.word.removeprefix("@"))

    @property
    def params(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.record.params

    @property
    def checks_once(self) -> bool:  # type: ignore[override]
        return self.record.checks_once

    def key_for(self, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
        return f"{self.word} {self.record.key_for(taken_as, *dtypes[: len(dtypes) - self.extra])}"

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        values = inputs[: len(inputs) - self.extra]
        if self.record.key and len(values) != (wanted := self.record.interface.inputs):
            raise TypeError(
                f"{self.name}(): {self.record.name} takes {wanted} input(s), got {len(values)}"
            )
        check_dim(self.name, call.dims, max([x.ndim for x in values]))
        # As under a mask, there need not be any element.
        bound = self.record.check(call.but(masked=True), (*values, values[0]), out)
        if not bound.dims:  # one element is its own prefix
            return bound.but(masked=False)
        return bound.but(operation=self.of_record(bound.operation, self.name), masked=False)

    def plain(self, call: Call, inputs: Tensors) -> Plain | None:
        plain = self.record.plain(call, inputs)
        return plain and plain._replace(operation=self.of_record(self.record.plain_form, self.name))

    def in_compute_type(self, saved: Saved, tangents: Sequence[Any] = ()) -> list[Tensor]:
        """The inputs as lift receives them, broadcast. Given their tangents, those instead."""
        if not self.record.key:
            raise NotImplementedError(
                f"{self.name}(): a custom reduction has no derivative here; detach its inputs, or "
                "call it in a torch.autograd.Function that has one"
            )
        call, values = saved.call, saved.tensors()[0][: saved.inputs - self.extra]
        taken = call.dtype or functools.reduce(promote, [x.dtype for x in values])
        if tangents:
            pairs = zip(values, tangents, strict=False)
            values = [torch.zeros_like(x) if t is None else t for x, t in pairs]
        converted = [convert(convert(x, taken, call), accumulator(taken), call) for x in values]
        return list(torch.broadcast_tensors(*converted))

    def fit_gradients(
        self, saved: Saved, gradients: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """Gradients of the broadcast inputs, summed and rounded to each one's shape and dtype."""
        fitted: list[Tensor | None] = [None] * len(needed)
        for k, g in enumerate(gradients):
            shape, dtype, _ = saved.outlines[k]
            if needed[k]:
                sizes = [1] * (g.ndim - len(shape)) + list(shape)
                dims = [dim for dim, size in enumerate(sizes) if size != g.shape[dim]]
                g = sums.sum(g, dims, True, backend=saved.call.backend) if dims else g
                fitted[k] = convert(g.reshape(shape), dtype, saved.call)
        return fitted

    def fit_tangents(self, saved: Saved, tangents: Sequence[Tensor]) -> list[Tensor | None]:
        """Tangents of the first results, rounded to their dtypes."""
        dtypes = [outline.dtype for outline in saved.outlines[saved.inputs :]]
        rounded = [convert(t, d, saved.call) for t, d in zip(tangents, dtypes, strict=False)]
        return [*rounded, *[None] * (len(dtypes) - len(rounded))]


def only_params(name: str, record: Reduce, keywords: dict[str, Any]) -> tuple[float, ...]:
    """The record's parameters, from keywords that must hold nothing else."""
    values = take_params(record, keywords)
    for key in keywords:
        raise TypeError(f"{name}() got an unexpected keyword argument {key!r}")
    return values


def launch_along(call: Call, program: Program, values: Tensors, results: Tensors) -> Launch:
    """The launch over the broadcast values, whose outputs keep their strides along the dim."""
    shape = tuple(broadcast_shape(values))
    sources = tuple([broadcast_strides(x.shape, x.stride(), len(shape)) for x in operands(values)])
    targets = tuple([y.stride() for y in operands(results)])
    return execute.launch_of(call, program, values[0].device, shape, sources, targets)


def convert(x: Tensor, dtype: torch.dtype, call: Call) -> Tensor:
    """`x.to(dtype)`, with the contract's NaN, and no warning that an imaginary part is dropped."""
    if x.dtype == dtype:
        return x

    def converted(v: Any) -> Any:
        if x.is_complex() == dtype.is_complex:
            return v
        return v.real if x.is_complex() else cast(v, v.dtype, accumulator(dtype))

    return maps.map(converted, x, result_dtype=dtype, backend=call.backend)
