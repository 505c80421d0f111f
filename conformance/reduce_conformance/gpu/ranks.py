"""Collectives between two processes: over NCCL on two GPUs, or as a rehearsal over gloo."""

from __future__ import annotations

import os
import socket
import tempfile
import warnings
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import reduce_runtime as rr
from reduce_conformance import bits
from reduce_conformance.cases import values
from reduce_conformance.cases.operations.operation import Unsupported
from reduce_conformance.run.guarded_call import Fault
from reduce_conformance.run.workers import Worker
from reduce_runtime import _private

_RANKS = 2
#: The large tensors take all-to-all and all-gather, and do not divide evenly among the ranks.
_ROWS, _COLUMNS, _CUT = 37, 3001, 12
_BUSY_CYCLES = 10**8


def _compute(rank: int, x: Tensor) -> dict[str, Tensor]:
    total, small, part = x[rank].clone(), x[rank, 0].to("cpu", copy=True), torch.empty_like(x[0, 0])
    shard, module = x[0].split([_CUT, _ROWS - _CUT])[rank], torch.get_device_module(x.device.type)
    rr.distributed.all_reduce(small)
    rr.distributed.reduce_scatter(part, x[rank, :2])
    actual = {
        "a small all_reduce of a CPU tensor": small,
        "reduce_scatter": part,
        "reduce_shards": rr.distributed.reduce_shards("var", shard),
        "matmul_shards": rr.distributed.matmul_shards(shard[:, :5].T, shard[:, :70]),
    }

    if x.is_cuda:
        torch.cuda.set_device(x.device)
        _private.cuda_sleep(_BUSY_CYCLES)  # a stream that does not wait then reads the old values
    work = rr.distributed.all_reduce(total, async_op=True)
    assert work is not None
    with module.stream(module.Stream()):
        work.wait()
        actual["all_reduce"] = total.cpu()

    model = torch.nn.Linear(_COLUMNS, _ROWS, bias=False, device=x.device)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped.register_comm_hook(None, fp16_compress_wrapper(rr.distributed.ddp_hook))
    model.weight.register_hook(lambda _: x[rank].clamp(-9, 9))
    wrapped(x[rank]).sum().backward()
    assert model.weight.grad is not None
    actual["ddp_hook"] = model.weight.grad

    sharded = distribute_tensor(x[0], init_device_mesh(x.device.type, (2,)), [Shard(0)])
    actual["DTensor"] = rr.sum(sharded).full_tensor()  # type: ignore[attr-defined]
    return actual


def _rank(rank: int, store: str, device_type: str) -> None:
    loopback = socket.if_indextoname(1)
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    warnings.simplefilter("error", rr.FallbackWarning)
    # The current device stays 0 on both ranks at first, so a call must follow the group's.
    bound = torch.device("cuda", rank) if device_type == "cuda" else None
    transport, device = ("nccl", bound) if bound else ("gloo", torch.device("cpu"))
    dist.init_process_group(transport, store, world_size=_RANKS, rank=rank, device_id=bound)
    source = values.generate("wide", torch.float32, 2 * _ROWS, _COLUMNS, 0).view(2, _ROWS, -1)
    actual = _compute(rank, source.to(device, copy=True))
    with rr.use_backend("reference"):
        total, whole = rr.sum(source, 0), source[0]
        expected = {
            "all_reduce": total,
            "a small all_reduce of a CPU tensor": total[0],
            "reduce_scatter": total[rank],
            "reduce_shards": rr.var(whole, 0),
            "matmul_shards": rr.matmul(whole[:, :5].T, whole[:, :70]),
            "ddp_hook": rr.mean(source.clamp(-9, 9).half(), 0).float(),
            "DTensor": rr.sum(whole),
        }
    for name, wanted in expected.items():
        if why := bits.difference([wanted], [actual[name].cpu()], [f"{name} on rank {rank}"]):
            raise Fault("bits", why)
    dist.destroy_process_group()


def check(device: str, timeout: float) -> str:
    """What it showed, with the device's default backend. It raises Unsupported or Fault."""
    device_type = torch.device(device).type
    if device_type == "cuda" and not (torch.cuda.device_count() > 1 and dist.is_nccl_available()):
        raise Unsupported("it needs two GPUs and NCCL")
    workers = [Worker(device, timeout) for _ in range(_RANKS)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(_RANKS) as pool:
        store = Path(folder, "store").as_uri()
        calls = [
            pool.submit(worker.call, _rank, rank, store, device_type)
            for rank, worker in enumerate(workers)
        ]
        first, _ = wait(calls, return_when=FIRST_EXCEPTION)
        for worker in workers:
            worker.interrupt()  # if one has failed, the other may be waiting for it
    for worker in workers:
        worker.stop()
    for call in first:
        call.result()
    where = "two GPUs, over NCCL" if device_type == "cuda" else "two CPU processes, over gloo"
    return f"collectives, shards, DDP and DTensor have the reference's bits on {where}"
