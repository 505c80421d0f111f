"""all_reduce beside gloo's own, in one run. On 64 MB the target is 2x on 2 ranks and 1.5x on 4.

torchrun --standalone --nproc-per-node 4 benchmarks/all_reduce.py
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import reduce_runtime as rr

TARGETS, ROUNDS = {2: 2.0, 4: 1.5}, 15


def seconds(all_reduce: Callable[[torch.Tensor], object], tensor: torch.Tensor) -> float:
    """The time that the slowest rank takes."""
    tensor.fill_(1)
    dist.barrier()
    start = time.perf_counter()
    all_reduce(tensor)
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    if not tensor.eq(dist.get_world_size()).all():
        sys.exit("the sum is wrong")
    return elapsed.item()


def main() -> int:
    size = dist.get_world_size()
    for message in (4 << 10, 1 << 20, 64 << 20):
        tensor = torch.empty(message // 4)
        ways = dist.all_reduce, rr.distributed.all_reduce
        times = [[seconds(way, tensor) for way in ways] for _ in range(2 + ROUNDS)][2:]
        stock, ours = (statistics.median(side) * 1e3 for side in zip(*times, strict=True))
        if dist.get_rank() == 0:
            print(
                f"{size} ranks, {message >> 10:6} KiB of float32: gloo {stock:7.2f} ms, "
                f"reduce-runtime {ours:7.2f} ms, {ours / stock:.2f}x"
            )
    return int(size in TARGETS and ours / stock > TARGETS[size])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    status = main()
    dist.destroy_process_group()
    sys.exit(status)
