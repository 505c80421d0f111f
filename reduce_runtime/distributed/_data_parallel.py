"""Putting our collectives into DistributedDataParallel and FSDP2."""

# DistributedDataParallel compares a hook's annotations with classes, so they cannot be postponed.

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from reduce_runtime.distributed._collectives import all_reduce, op_name, reduce_scatter


def ddp_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """For `model.register_comm_hook(group, ddp_hook)`: averages, whatever the buckets.

    The bits hold at one world size only. For any world size, use `accumulate_gradients`.
    """
    work = all_reduce(bucket.buffer(), dist.ReduceOp.AVG, group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: done.value()[0])


def use_in_fsdp(model: torch.nn.Module) -> torch.nn.Module:
    """Make each module that `fully_shard` has wrapped use our `reduce_scatter`; returns the model.

    The bits hold at one world size only, whichever modules were wrapped.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"use_in_fsdp(): expected a torch.nn.Module, got {type(model).__name__}")
    wrapped: list[Any] = [m for m in model.modules() if hasattr(m, "set_custom_reduce_scatter")]
    if not wrapped:
        raise ValueError(
            "use_in_fsdp(): no module of the model has set_custom_reduce_scatter; call fully_shard "
            f"first, with torch 2.9 or later (this is {torch.__version__})"
        )
    for module in wrapped:
        module.set_custom_reduce_scatter(_ReduceScatter())
    return model


class _ReduceScatter:
    """FSDP2's `ReduceScatter` interface."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> dist.Work | None:
        if op_name(op) == "PREMUL_SUM":  # from set_gradient_divide_factor
            input_tensor, op = input_tensor * op.__getstate__()[1], dist.ReduceOp.SUM
        return reduce_scatter(output_tensor, input_tensor, op, group, async_op)
