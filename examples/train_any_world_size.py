"""Train one model to the same bits on any number of processes, and on any processor.

    torchrun --standalone --nproc-per-node 3 examples/train_any_world_size.py

Each rank has a thread count of its own, and makes torch take its code for another instruction set.
The model is trained on one rank, then on two, and so on. The digest of its final weights is the
same each time with reduce-runtime, and is not with the same loop on stock torch.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import nn

import reduce_runtime as rr

STEPS, MICRO_BATCHES = 3, 7
VARIABLES = ("ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA")
#: For the ranks in turn: all that the processor has, AVX2, and SSE.
INSTRUCTIONS = [(), ("avx2", "AVX2", "AVX2"), ("default", "SSE4_2", "SSE41")]


def train(accumulate: Callable[..., Iterator[int]], group: dist.ProcessGroup | None = None) -> str:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(STEPS):
        for index in accumulate(model.parameters(), MICRO_BATCHES, group):
            torch.manual_seed(step * MICRO_BATCHES + index)  # data and dropout: never by rank
            x = torch.rand(16, 32)
            loss = nn.functional.mse_loss(model(x), x[:, :4].sum(1, keepdim=True))
            (loss / MICRO_BATCHES).backward()
        optimizer.step()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]


def accumulate_stock(
    parameters: Iterable[torch.Tensor], micro_batches: int, group: dist.ProcessGroup | None
) -> Iterator[int]:
    """The usual way: add up this rank's gradients, then all-reduce them."""
    parameters = list(parameters)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    yield from rr.distributed.shard_range(micro_batches, group)
    for parameter in parameters:
        dist.all_reduce(parameter.grad, group=group)


def main() -> None:
    rank = int(os.environ["RANK"])
    # torch reads these at its first computation.
    os.environ.update(zip(VARIABLES, INSTRUCTIONS[rank % len(INSTRUCTIONS)], strict=False))
    torch.set_num_threads(1 + rank)
    dist.init_process_group("gloo")
    capability = torch.backends.cpu.get_cpu_capability()
    for size in range(1, dist.get_world_size() + 1):
        group = dist.new_group(list(range(size)))
        if rank < size:
            # Stock first: gloo's worker thread can abort a process that exits right after its work.
            stock = train(accumulate_stock, group)
            with rr.override():
                ours = train(rr.distributed.accumulate_gradients, group)
            line = f"rank {rank} of {size}  {capability:8} reduce-runtime {ours}  stock {stock}\n"
            print(line, end="", flush=True)  # in one write, so that the ranks' lines do not mix
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
