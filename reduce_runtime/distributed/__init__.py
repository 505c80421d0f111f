"""Reductions across the ranks of a torch.distributed process group."""

from reduce_runtime.distributed._all_reduce import all_reduce, ddp_hook
from reduce_runtime.distributed._gradients import accumulate_gradients
from reduce_runtime.distributed._shards import merge, reduce_shards, shard_range

__all__ = [
    "accumulate_gradients",
    "all_reduce",
    "ddp_hook",
    "merge",
    "reduce_shards",
    "shard_range",
]
