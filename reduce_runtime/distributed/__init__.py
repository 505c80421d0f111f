"""Reductions across the ranks of a torch.distributed process group."""

from reduce_runtime.distributed._collectives import all_reduce, reduce_scatter
from reduce_runtime.distributed._data_parallel import ddp_hook, use_in_fsdp
from reduce_runtime.distributed._gradients import accumulate_gradients
from reduce_runtime.distributed._matmul import matmul_shards
from reduce_runtime.distributed._shards import merge, reduce_shards, shard_range

__all__ = [
    "accumulate_gradients",
    "all_reduce",
    "ddp_hook",
    "matmul_shards",
    "merge",
    "reduce_scatter",
    "reduce_shards",
    "shard_range",
    "use_in_fsdp",
]
