"""Scans: the reduction of every prefix along a dim."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from reduce_runtime._ops.core.arguments import as_inputs, check_bool
from reduce_runtime._ops.core.dispatch import apply, run
from reduce_runtime._ops.core.reduction_interface import ordered
from reduce_runtime._ops.core.reduction_op import REDUCTIONS, Reduce, built_in
from reduce_runtime._ops.core.scheduled_op import broadcast_shape
from reduce_runtime._ops.reductions.custom import record_of
from reduce_runtime._ops.reductions.extremes import MAX, MIN, unsigned
from reduce_runtime._ops.reductions.log_sum_exp import LOGSUMEXPS
from reduce_runtime._ops.reductions.sums import PRODS, SUMS
from reduce_runtime._ops.sequences.scan_derivatives import Prefixes
from reduce_runtime._ops.sequences.sequence_op import SequenceOp, convert, launch_along, only_params
from reduce_runtime._reduction import Reduction, accumulator
from reduce_runtime._runtime import execute
from reduce_runtime._runtime.call import READERS, Call, Saved
from reduce_runtime._runtime.launch import Kernel, Tensors


class _Scan(SequenceOp):
    word = "@scan"
    reverse: ClassVar[bool] = False

    def allocate(self, call: Call, inputs: Tensors) -> tuple[Tensor, ...]:
        shape, dtypes = broadcast_shape(inputs), self.record.specialized(call, inputs).results
        return tuple([inputs[0].new_empty(shape, dtype=dtype) for dtype in dtypes])

    def prepare(self, call: Call, inputs: Tensors, results: Tensors) -> Kernel:
        launch = launch_along(call, self.record.specialized(call, inputs).program, inputs, results)
        scan = execute.prepare_scan(launch, self.reverse, call.backend)
        kernel = execute.on_numbers(
            lambda xs, ys, *params: scan(xs, ys, (), 0, *params), launch.program
        )
        return execute.on_operands(kernel, inputs, results)

    def saves(self, call: Call, inputs: Tensors, results: Tensors) -> Collection[int]:
        return () if self.record.name == "sum" else range(len(inputs))

    def _scan(self, call: Call, record: Reduce, *inputs: Tensor, back: bool = False) -> Tensors:
        """Another scan like the call's, or in the opposite direction."""
        operation = (_Reversed if self.reverse != back else _Scan).of_record(record, self.name)
        params = call.params if record.params else ()
        return run(Call(operation, call.dims, True, None, params, call.backend), inputs)

    def _prefixes(self, saved: Saved) -> Prefixes:
        scan = partial(self._scan, saved.call)
        return Prefixes(saved.call, self.in_compute_type(saved), scan, self.reverse)

    def gradients(
        self, saved: Saved, grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        if self.record.name != "sum" or not self.record.key:
            return self.fit_gradients(saved, self._prefixes(saved).gradients(grads), needed)
        (g,), dtype = grads, saved.outlines[0].dtype
        if g.dtype != dtype:  # so that it is rounded once
            g = convert(g, accumulator(g.dtype), saved.call)
        return self.fit_gradients(saved, self._scan(saved.call, SUMS, g, back=True), needed)

    def tangents(self, saved: Saved, tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        pushed = self._prefixes(saved).tangent(self.in_compute_type(saved, tangents))
        return self.fit_tangents(saved, [pushed])


class _Reversed(_Scan):
    word, reverse = "@reverse_scan", True


READERS.update({kind.word: kind.read for kind in (_Scan, _Reversed)})


def _last_extreme(name: str, search: Reduction) -> _Scan:
    """As `max` or `min`, but of ties and of NaNs the last is taken, as by torch's scans."""
    reduction = replace(search, name=name, combine=lambda a, b: search.combine(b, a))
    record = built_in(
        reduction,
        name,
        derivative=REDUCTIONS[search.name].derivative,
        named=name,
        check_dtype=ordered,
        variants={"uint64": unsigned(reduction)},
    )
    return _Scan.of_record(record, name)


_CUMSUM, _CUMPROD = _Scan.of_record(SUMS, "cumsum"), _Scan.of_record(PRODS, "cumprod")
_CUMMAX, _CUMMIN = _last_extreme("cummax", MAX), _last_extreme("cummin", MIN)
_LOGCUMSUMEXP = _Scan.of_record(LOGSUMEXPS, "logcumsumexp")


def _dim(name: str, dim: int | None, aliases: dict[str, Any]) -> Any:
    for key in aliases:
        if key != "axis" or dim is not None:
            raise TypeError(f"{name}() got an unexpected keyword argument {key!r}")
    return aliases["axis"]


def scan(
    reduction: str | Reduction,
    input: Tensor | Sequence[Tensor],
    dim: int,
    *,
    reverse: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    backend: str | None = None,
    **params: Any,
) -> Any:
    """Element i along `dim` has the bits of the reduction of the first i + 1 elements.

    With `reverse` it is the scan of the flipped input, flipped back. Indices count in the input.
    """
    check_bool("scan", "reverse", reverse)
    record = record_of(reduction)
    inputs, numbers = as_inputs("scan", input), only_params("scan", record, params)
    operation = (_Reversed if reverse else _Scan).of_record(record, "scan")
    return record.interface.wrap(apply(operation, inputs, dim, True, dtype, numbers, out, backend))


def cumsum(
    input: Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The `sum` of each prefix along `dim`."""
    dim = _dim("cumsum", dim, aliases) if aliases else dim
    return apply(_CUMSUM, (input,), dim, True, dtype, (), out, backend)[0]


def cumprod(
    input: Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The `prod` of each prefix along `dim`."""
    dim = _dim("cumprod", dim, aliases) if aliases else dim
    return apply(_CUMPROD, (input,), dim, True, dtype, (), out, backend)[0]


def logcumsumexp(
    input: Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> Tensor:
    """The `logsumexp` of each prefix along `dim`."""
    dim = _dim("logcumsumexp", dim, aliases) if aliases else dim
    return apply(_LOGCUMSUMEXP, (input,), dim, True, dtype, (), out, backend)[0]


def cummax(
    input: Tensor,
    dim: int | None = None,
    *,
    out: Sequence[Tensor] | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> torch.return_types.cummax:
    """The largest element of each prefix along `dim`, and its index. The last tie or NaN wins."""
    dim = _dim("cummax", dim, aliases) if aliases else dim
    return _CUMMAX.record.interface.wrap(
        apply(_CUMMAX, (input,), dim, True, None, (), out, backend)
    )


def cummin(
    input: Tensor,
    dim: int | None = None,
    *,
    out: Sequence[Tensor] | None = None,
    backend: str | None = None,
    **aliases: Any,
) -> torch.return_types.cummin:
    """The smallest element of each prefix along `dim`, and its index. The last tie or NaN wins."""
    dim = _dim("cummin", dim, aliases) if aliases else dim
    return _CUMMIN.record.interface.wrap(
        apply(_CUMMIN, (input,), dim, True, None, (), out, backend)
    )
