"""Reductions that ask only whether elements are zero."""

from __future__ import annotations

from dataclasses import replace

import torch

from reduce_runtime._compiler.formula import SUM
from reduce_runtime._ops.core.reduction_interface import function_of
from reduce_runtime._ops.core.reduction_op import Reduce, built_in
from reduce_runtime._reduction import Reduction

ANY = Reduction(
    name="any",
    identity=False,
    combine=lambda a, b: a | b,
    dtype=torch.bool,
    result_dtype=lambda dtype: dtype if dtype == torch.uint8 else torch.bool,
    order_free=True,
)
ALL = replace(ANY, name="all", identity=True, combine=lambda a, b: a & b)
COUNT_NONZERO = Reduction(
    name="count_nonzero",
    identity=0,
    lift=lambda x: x.to(torch.int64),
    combine=SUM.combine,
    dtype=torch.bool,
    order_free=True,
)


def _boolean_record(reduction: Reduction) -> Reduce:
    by_out = {f"out={d}": replace(reduction, result_dtype=d) for d in (torch.bool, torch.uint8)}
    return built_in(reduction, empty_dims_mean_all=False, variants=by_out)


_ANYS, _ALLS, _COUNTS = _boolean_record(ANY), _boolean_record(ALL), built_in(COUNT_NONZERO)


any = function_of(_ANYS, "Whether any element is nonzero.")
all = function_of(_ALLS, "Whether every element is nonzero.")
count_nonzero = function_of(_COUNTS, "How many elements are nonzero.")
