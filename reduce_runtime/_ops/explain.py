"""`rr.plan`: what a call would do, without running it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from reduce_runtime._ops.core.arguments import check_tensors
from reduce_runtime._ops.core.arrays import takes_arrays
from reduce_runtime._ops.core.reduction_op import REDUCTIONS
from reduce_runtime._runtime import execute, registry
from reduce_runtime._runtime.call import Call
from reduce_runtime._runtime.memory import operands
from reduce_runtime._runtime.planner import Axis, Contraction, Split


@dataclass(frozen=True)
class CallPlan:
    """The planner's view of a call, and the backend's split of it into `blocks` of `block`."""

    pattern: str
    outer: int
    reduce: int
    inner: int
    #: Each axis's size and its strides, the input's first.
    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    backend: str
    block: int
    blocks: int
    scratch_bytes: int
    #: If each input is constant along a kept axis of the other, as in a matmul, those axes.
    contraction: Contraction | None = None


@takes_arrays
def plan(
    input: torch.Tensor,
    dims: int | Sequence[int] | None = None,
    *,
    other: torch.Tensor | None = None,
    reduction: str | None = None,
    backend: str | None = None,
) -> CallPlan:
    """Plan a built-in reduction: by default `sum`, or with `other`, `vecdot`.

    A meta tensor is planned for the CPU.
    """
    inputs = [input] if other is None else [input, other]
    check_tensors("plan", inputs, None, masked=False)
    names = sorted(
        name for name, record in REDUCTIONS.items() if record.interface.inputs == len(inputs)
    )
    if reduction is None:
        reduction = "sum" if other is None else "vecdot"
    if reduction not in names:
        raise ValueError(f"plan(): unknown reduction {reduction!r}; choose from {', '.join(names)}")
    record, inputs = REDUCTIONS[reduction], torch.broadcast_tensors(*inputs)
    params = tuple(record.interface.defaults.values())
    unchecked = Call(record, dims, False, None, params, backend)  # type: ignore[arg-type]
    call = record.check(unchecked, inputs, None)
    program = call.operation.specialized(call, inputs).program
    device = torch.device("cpu") if input.is_meta else input.device
    strides = tuple(operand.stride() for operand in operands(inputs))
    launch = execute.launch_of(call, program, device, tuple(inputs[0].shape), strides)
    runner, _ = registry.choose(backend or registry.chosen.get(), device, program)
    split = runner.split(launch) if inputs[0].numel() else Split(1, 0, 0)
    walk = launch.plan
    return CallPlan(
        pattern=walk.pattern,
        outer=walk.outer,
        reduce=walk.reduce,
        inner=walk.inner,
        kept=walk.kept,
        reduced=walk.reduced,
        backend=runner.name,
        block=split.block,
        blocks=split.blocks,
        scratch_bytes=split.scratch_bytes,
        contraction=walk.contraction,
    )
