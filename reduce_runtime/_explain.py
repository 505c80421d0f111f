"""`rr.plan`: what a call would do, without running it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from reduce_runtime import _execute, _registry
from reduce_runtime._arguments import SIGNATURES, check_tensor
from reduce_runtime._planner import Axis, Split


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


def plan(
    input: torch.Tensor,
    dims: int | Sequence[int] | None = None,
    *,
    reduction: str = "sum",
    backend: str | None = None,
) -> CallPlan:
    """Plan a built-in reduction of one input. A meta tensor is planned for the CPU."""
    check_tensor("plan", "input", input)
    names = sorted(SIGNATURES.keys() - {"vecdot"})
    if reduction not in names:
        raise ValueError(f"plan(): unknown reduction {reduction!r}; choose from {', '.join(names)}")
    signature = SIGNATURES[reduction]
    params = (1,) * len(signature.reduction.params)
    call = signature.check(input.shape, input.dtype, dims, False, None, params, backend)
    program = _execute.specialized(call, [input]).program
    device = torch.device("cpu") if input.is_meta else input.device
    strides = tuple(operand.stride() for operand in _execute.operands([input]))
    launch = _execute.fresh_launch(call, program, device, tuple(input.shape), strides)
    runner, _ = _registry.choose(backend or _registry.chosen.get(), device, program)
    split = runner.split(launch) if input.numel() else Split(1, 0, 0)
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
    )
