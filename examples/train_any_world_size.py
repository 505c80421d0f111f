"""Train one model to the same bits on any number of processes.

    torchrun --standalone --nproc-per-node 3 examples/train_any_world_size.py

It prints a digest of the final weights, for reduce-runtime and for the same loop on stock
all-reduce. The first is the same on 1, 2, 3 and 4 processes, and the second is not.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import nn

import reduce_runtime as rr

STEPS, MICRO_BATCHES = 10, 12


def train(accumulate: Callable[..., Iterator[int]], group: dist.ProcessGroup | None = None) -> str:
    torch.set_num_threads(1)  # torch's own matmuls and sums may round by the thread count
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(STEPS):
        for index in accumulate(model.parameters(), MICRO_BATCHES, group):
            torch.manual_seed(step * MICRO_BATCHES + index)  # data and dropout: never by rank
            x = torch.randn(16, 32)
            loss = nn.functional.mse_loss(model(x), x[:, :4].sum(1, keepdim=True).sin())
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


if __name__ == "__main__":
    dist.init_process_group("gloo")
    # Stock first: gloo's worker thread can abort a process that exits right after a collective.
    stock, ours = train(accumulate_stock), train(rr.distributed.accumulate_gradients)
    if dist.get_rank() == 0:
        print(f"processes {dist.get_world_size()}  reduce-runtime {ours}  stock {stock}")
    dist.destroy_process_group()
