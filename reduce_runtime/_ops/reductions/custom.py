"""A user's own reductions: running one, differentiating it, and naming it in a graph."""

from __future__ import annotations

import contextlib
import gc
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from reduce_runtime import _private
from reduce_runtime._compiler.formula import Value, count, position, selected, total
from reduce_runtime._compiler.specialize import Source, Specialized, Tracer, parts_of, specialize
from reduce_runtime._ops.core.arguments import Dims, as_inputs, resolve_aliases
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.reduction_interface import Interface, take_params
from reduce_runtime._ops.core.reduction_op import REDUCTIONS, Reduce
from reduce_runtime._ops.core.scheduled_op import interned
from reduce_runtime._reduction import Reduction
from reduce_runtime._runtime.call import OPERATIONS, READERS
from reduce_runtime.scalar import Scalar
from reduce_runtime.scalar._ir import Op

_INTERFACE = Interface()


class _Custom(Reduce):
    def key_for(self, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
        """The key holds a digest of its code, as graphs outlive a process."""
        if is_dynamo_compiling():
            return _key_by_id(id(self.reduction), taken_as, *dtypes)
        sources = tuple(Source(dtype, taken_as=taken_as) for dtype in dtypes)
        key = custom_key(self.name, specialize(self.reduction, sources))
        OPERATIONS.setdefault(key, self)
        return key

    def traced_results(
        self, tracer: Tracer, values: list[Value], params: list[Scalar], mask: Scalar | None
    ) -> list[Value]:
        if set(specialize(self.reduction, tracer.sources).program.simple or [None]) != {Op.ADD}:
            raise NotImplementedError(
                f"{self.name}(): a custom reduction has no derivative unless its combine adds each "
                "field; detach its inputs, or call it in a torch.autograd.Function that has one"
            )
        # So that a NaN which the mask leaves out cannot spoil a gradient.
        parts = [selected(mask, part) for part in parts_of(values)]
        sums = [total(field, mask) for field in tracer.lift(*parts, position(), *params)]
        return tracer.finished(*sums, count(mask), *params)


def record_of(reduction: Any) -> Reduce:
    """The record of a built-in's name, or of a `Reduction`."""
    if isinstance(reduction, Reduction):
        if is_compiling():
            return _Custom(reduction, _INTERFACE)
        return interned(_Custom, reduction, _INTERFACE)
    if not isinstance(reduction, str):
        raise TypeError(f"reduction must be a name such as 'sum' or a Reduction, got {reduction!r}")
    if reduction not in REDUCTIONS:
        raise ValueError(
            f"unknown reduction {reduction!r}; choose from {', '.join(sorted(REDUCTIONS))}"
        )
    return REDUCTIONS[reduction]


def custom_key(name: str, typed: Specialized) -> str:
    code = (typed.program.digest, typed.program.identity, typed.results)
    return f"{name}#{hashlib.sha256(repr(code).encode()).hexdigest()[:32]}"


def _definitions() -> Iterator[Reduction]:
    return (value for value in gc.get_objects() if issubclass(type(value), Reduction))


@_private.constant_while_compiling
def _key_by_id(number: int, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
    """Run once, while dynamo traces. Its older versions guard an id but cannot pass an object."""
    for reduction in _definitions():
        if id(reduction) == number:
            return interned(_Custom, reduction, _INTERFACE).key_for(taken_as, *dtypes)
    raise RuntimeError("reduce(): create the rr.Reduction outside the compiled function")


def namesakes(key: str) -> list[Reduction]:
    """The definitions in this process that have the name in a custom reduction's key."""
    return [reduction for reduction in _definitions() if reduction.name == key.rpartition("#")[0]]


def _read_custom(key: str, taken_as: torch.dtype | None, dtypes: Sequence[torch.dtype]) -> Any:
    """For a graph from another process."""
    for candidate in namesakes(key):
        with contextlib.suppress(TypeError, RuntimeError):  # it may take other inputs
            interned(_Custom, candidate, _INTERFACE).key_for(taken_as, *dtypes)
    if key not in OPERATIONS:
        raise RuntimeError(
            f"this program uses the reduction {key!r}, which is not defined here; create the "
            "rr.Reduction that it was exported with, unchanged, before running it"
        )
    return OPERATIONS[key]


READERS[""] = _read_custom


def reduce(
    reduction: Reduction,
    input: Tensor | Sequence[Tensor],
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    where: Tensor | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    backend: str | None = None,
    **params: Any,
) -> Any:
    """Run a custom reduction on a tensor, or on several that broadcast.

    Each of the reduction's parameters is a keyword argument. The result is a tensor, or a tuple
    of them if finish returns several values.
    """
    if not isinstance(reduction, Reduction):
        raise TypeError(
            f"reduce(): the first argument must be an rr.Reduction, not {type(reduction).__name__}"
        )
    name, record = reduction.name, record_of(reduction)
    values = take_params(record, params)
    if params:
        dims, keepdim = resolve_aliases(name, dims, keepdim, params)
    inputs = as_inputs(name, input)
    return record.interface.wrap(
        apply(record, inputs, dims, keepdim, dtype, values, out, backend, where)
    )
