"""What `rr.override` calls for torch's collectives, and for operators on DTensors.

If a function here returns `NotImplemented`, torch runs the call. If it raises, torch runs the call
and the override counts it as passed on. Only a `DistError` reaches the program.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._ops.core.reduction_op import REDUCTIONS
from reduce_runtime.distributed._collectives import Collective, op_name
from reduce_runtime.distributed._peers import raising_dist_errors
from reduce_runtime.distributed._work import Work

#: While a group coalesces, NCCL sends nothing, so our kernels would read what has not arrived. The
#: program may use the results only after that, and so its calls wait here.
_postponed: dict[dist.ProcessGroup, list[Collective]] = {}


def _serve(outputs: list[Tensor], inputs: Any, group: Any, op: Any) -> Any:
    """All-reduce the outputs, or reduce-scatter the inputs into them. Returns a boxed Work."""
    if not any(x.is_floating_point() and not x.is_meta for x in outputs):
        return NotImplemented  # integers are exact in any order
    group, op = dist.ProcessGroup.unbox(group), dist.ReduceOp.RedOpType(op.op())
    if op_name(op) == "PREMUL_SUM":
        raise NotImplementedError("torch does not show the factor of a PREMUL_SUM")
    calls = [
        Collective("reduce_scatter" if parts else "all_reduce", output, parts, op, group)
        for output, parts in zip(outputs, inputs or [None] * len(outputs), strict=True)
    ]
    if group in _postponed:
        _postponed[group] += calls
    else:
        _run(group, calls)
    return _private.work_from_future(Work("", None, outputs).get_future()).boxed()


def _run(group: dist.ProcessGroup, calls: list[Collective]) -> None:
    """Not in the background: torch's Work for a future would lose the future's error in wait()."""
    # Within a `_coalescing_manager`, torch would only put our all-gathers on its list.
    lists = _private.world.pg_coalesce_state
    hidden = {group: lists.pop(group)} if group in lists else {}
    try:
        with raising_dist_errors():
            for call in calls:
                call.start(async_op=False)
    finally:
        lists.update(hidden)


def start_coalescing(start: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    start(group, *args, **kwargs)
    _postponed[group] = []


def end_coalescing(end: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    calls, work = _postponed.pop(group, []), end(group, *args, **kwargs)
    _run(group, calls)
    return work


def _paired(result: Any, work: Any) -> Any:
    """Some of the operators return their outputs as well as the Work."""
    return work if work is NotImplemented else (result, work)


#: Each takes its operator's arguments, of which the last are `async_op` and a timeout.
COLLECTIVES: dict[str, Callable[..., Any]] = {
    "c10d::allreduce_": lambda xs, group, op, *_: _paired(xs, _serve(xs, None, group, op)),
    "c10d::allreduce_coalesced_": lambda xs, group, op, *_: _serve(xs, None, group, op),
    "c10d::reduce_scatter_": lambda ys, xs, group, op, *_: _paired(ys, _serve(ys, xs, group, op)),
    "c10d::_reduce_scatter_base_": lambda y, x, group, op, *_: _paired(
        y, _serve([y], [[x]], group, op)
    ),
    "c10d::reduce_scatter_tensor_coalesced_": lambda ys, xs, group, op, *_: _serve(
        ys, [[x] for x in xs], group, op
    ),
}


#: The operators that we compute on DTensors, beside those of the reductions' records.
_ON_DTENSORS = {
    *("linalg_vector_norm", "norm", "_foreach_norm", "_foreach_max", "dot", "vdot"),
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "addmv"),
    *("softmax", "_softmax", "log_softmax", "_log_softmax", "layer_norm", "rms_norm"),
    "cross_entropy_loss",
}
#: DTensor's gradient of their mean divides by the shard's length, so it must not count as ours.
_WITHOUT_GRADIENT = {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"}


def serve_dtensor(
    name: str,
    serve: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    as_the_program: Callable[..., Any],
) -> Any:
    """NotImplemented leaves the call to DTensor, which runs it shard by shard.

    `as_the_program(function, *args)` makes a call that the override sees as the program's own.
    """
    from reduce_runtime.distributed._dtensor import without_partials  # importing it takes a second

    ours = name in _ON_DTENSORS or any(name in r.interface.aten for r in REDUCTIONS.values())
    if name in _WITHOUT_GRADIENT:
        ours = not any(x.requires_grad for x in args[:2])
    if not ours:
        return NotImplemented
    # The all-reduce of a Partial is torch's, for the `collectives` group or the audit to see.
    with raising_dist_errors():
        args = as_the_program(without_partials, args)
    return serve(*args, **kwargs)
