"""Our collectives beside gloo's own, between processes on this machine."""

from __future__ import annotations

import functools
import itertools
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import reduce_runtime as rr
from reduce_runtime._bench.case import Case
from reduce_runtime._bench.measure import Bench, WrongResult, alternate
from reduce_runtime._bench.suite import Target, at_most, having, suite

_LARGE = 64 << 20
#: A fresh output would time page faults, which gloo's call in place does not have.
_output = functools.cache(torch.empty)


def _all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    rr.distributed.all_reduce(tensor)
    return tensor


def _reduce_scatter(tensor: torch.Tensor) -> torch.Tensor:
    part = _output(len(tensor) // dist.get_world_size())
    rr.distributed.reduce_scatter(part, tensor)
    return part


def _gloo(tensor: torch.Tensor) -> None:
    dist.all_reduce(tensor)


def _rank(
    rank: int,
    size: int,
    folder: Path,
    functions: dict[str, Callable[..., Any]],
    count: int,
    rounds: int,
) -> None:
    torch.set_num_threads(1)  # as torchrun does
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=size, rank=rank)
    right = bool(functions["ours"](torch.ones(count)).eq(size).all())
    inputs = itertools.repeat([torch.zeros(count)])
    # A barrier costs about as much as a small collective, so those are timed in batches.
    seconds = alternate(functions, inputs, dist.barrier, rounds, calls=1 if count > 2**20 else 10)
    torch.save((right, seconds), folder / str(rank))
    dist.destroy_process_group()


def _time_on_ranks(bench: Bench, case: Case) -> dict[str, float]:
    size, functions = case.details["ranks"], {"ours": case.ours, **case.peers}
    with tempfile.TemporaryDirectory() as name:
        folder, (count,) = Path(name), case.shapes[0]
        torch.multiprocessing.spawn(_rank, (size, folder, functions, count, bench.rounds), size)
        right, seconds = zip(*(torch.load(folder / str(rank)) for rank in range(size)), strict=True)
    if not all(right):
        raise WrongResult(str(case))
    return seconds[0]


def _when_large(name: str, most: float) -> Target:
    large = having(operation=[name], bytes=[_LARGE])
    return at_most(f"{name} of 64 MiB, times gloo's all_reduce", most, large)


@suite(
    "collectives",
    "collectives on 2 and 4 ranks, beside gloo",
    _when_large("all_reduce", 1.5),
    _when_large("reduce_scatter", 1.0),
)
def _cases(bench: Bench) -> Iterator[Case]:
    calls = [(_all_reduce, size) for size in (4 << 10, 1 << 20, _LARGE)]
    for (ours, size), ranks in itertools.product([*calls, (_reduce_scatter, _LARGE)], (2, 4)):
        yield Case(
            ours.__name__.removeprefix("_"),
            torch.float32,
            f"{size >> 10} KiB on {ranks} ranks",
            ours,
            {"gloo": _gloo},
            [(size // 4,)],
            timer=_time_on_ranks,
            details={"ranks": ranks},
        )
