"""all_reduce in the canonical tree over the ranks."""

# DistributedDataParallel compares a hook's annotations with classes, so they cannot be postponed.

import concurrent.futures
import dataclasses
import functools
import operator
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from reduce_runtime import _execute, _out
from reduce_runtime._accumulator import plain
from reduce_runtime._accumulator.request import bind, parse
from reduce_runtime._call import Call
from reduce_runtime._definitions import same
from reduce_runtime._planner import ceil_div
from reduce_runtime._reduction import Reduction
from reduce_runtime._registry import chosen
from reduce_runtime.distributed._link import VALUES_TAG, Link

#: The tensor goes through a buffer of this size, so that what arrives is still in the cache when
#: it is reduced, and no call pays for fresh pages in proportion to its message.
BUFFER_BYTES = 8 << 20
#: In a large world the buffer grows instead, so that messages are not smaller than this.
PART_BYTES = 256 << 10
#: While all ranks' tensors together are no larger, one round trip saved outweighs the traffic.
GATHERED_BYTES = 256 << 10


def _bitwise(name: str, identity: int, join: Callable[[Any, Any], Any]) -> Reduction:
    return Reduction(
        name=name,
        identity=identity,
        combine=lambda a, b: join(a, b),
        result_dtype=same,
        order_free=True,
    )


_OPS: dict[str, str | Reduction] = {
    "SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "amin",
    "MAX": "amax",
    "BAND": _bitwise("BAND", -1, operator.and_),
    "BOR": _bitwise("BOR", 0, operator.or_),
    "BXOR": _bitwise("BXOR", 0, operator.xor),
}


def all_reduce(
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """`torch.distributed.all_reduce`, with the bits of reducing the ranks' tensors stacked.

    An element's bits depend on the world size, but not on the tensor that it travels in.
    """
    if dist.get_rank(group) < 0:
        warnings.warn("all_reduce(): this rank is not a member of the group", stacklevel=2)
        return None
    with torch.no_grad():
        data = plain("all_reduce", tensor)
    link, call = Link(group), _call(op, data.dtype, chosen.get())
    if not _execute.has_memory(data):
        raise RuntimeError("all_reduce(): the storage is smaller than the tensor; was it freed?")
    with torch.inference_mode():
        _out.check("all_reduce", [data], [data.dtype], data.device)
    run = functools.partial(_run, link, call, data)

    if async_op and data.is_cpu:
        if link.group not in _queues:
            _queues[link.group] = _Queue()
        return _Work(_queues[link.group].submit(run), tensor)
    # On an accelerator, running it here only enqueues it, in the same order on every rank.
    if queue := _queues.get(link.group):
        queue.drain()
    run()
    return _Work(None, tensor) if async_op else None


def ddp_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """For `model.register_comm_hook(group, ddp_hook)`: averages, whatever the buckets.

    The bits hold at one world size only. For any world size, use `accumulate_gradients`.
    """
    work = all_reduce(bucket.buffer(), dist.ReduceOp.AVG, group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: done.value()[0])


def _call(op: Any, dtype: torch.dtype, backend: str | None) -> Call:
    name = getattr(getattr(op, "op", op), "name", None)
    if not isinstance(op, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
        raise TypeError(f"all_reduce(): op must be a torch.distributed.ReduceOp, got {op!r}")
    if name not in _OPS:
        raise ValueError(f"all_reduce(): op {name} is not supported; use {', '.join(_OPS)}")
    return _call_by_name(name, dtype, backend)


@functools.lru_cache(maxsize=256)
def _call_by_name(name: str, dtype: torch.dtype, backend: str | None) -> Call:
    inexact = dtype.is_floating_point or dtype.is_complex
    if inexact and isinstance(_OPS[name], Reduction):
        raise RuntimeError(f"all_reduce(): op {name} needs a bool or integer tensor, got {dtype}")
    narrowed = dtype if name in ("SUM", "PRODUCT") and not inexact else None
    call = bind(parse(_OPS[name], 0, False, narrowed, {}), (1, 1), dtype).call
    return dataclasses.replace(call, backend=backend)


@torch.inference_mode()
def _run(link: Link, call: Call, tensor: torch.Tensor) -> None:
    flat = tensor.resolve_conj().resolve_neg().to(link.wire(tensor.device)).contiguous().view(-1)
    # A named backend may need the tensor's own device, even where the group sends from the host.
    place = tensor.device if call.backend else flat.device

    def reduce(rows: torch.Tensor, into: torch.Tensor) -> None:
        rows[link.rank] = into
        if place == into.device:
            _execute.execute(call, [rows], [into])
        else:
            into.copy_(_execute.execute(call, [rows.to(place)])[0])

    if flat.nbytes * link.size <= GATHERED_BYTES:
        rows = flat.new_empty((link.size, len(flat)))
        link.swap(dict.fromkeys(range(link.size), flat), dict(enumerate(rows)), VALUES_TAG)
        reduce(rows, flat)
    else:
        # Each rank reduces one part of each segment, and sends it back to where it came from.
        part_bytes = max(BUFFER_BYTES // link.size, PART_BYTES)
        width = min(part_bytes // flat.itemsize, ceil_div(len(flat), link.size))
        buffer = flat.new_empty((link.size, width))
        for segment in flat.split(width * link.size):
            parts = dict(enumerate(segment.tensor_split(link.size)))
            mine = parts[link.rank]
            rows = buffer[:, : len(mine)]
            link.swap(parts, dict(enumerate(rows)), VALUES_TAG)
            reduce(rows, mine)
            link.swap(dict.fromkeys(parts, mine), parts, VALUES_TAG)
    if flat.data_ptr() != tensor.data_ptr():
        tensor.copy_(flat.view(tensor.shape))


class _Queue:
    """Runs one group's asynchronous calls on a thread, in the order in which they were made."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "reduce-runtime-all-reduce")
        self._last: concurrent.futures.Future[None] | None = None

    def submit(self, run: Callable[[], None]) -> concurrent.futures.Future[None]:
        self._last = self._thread.submit(run)
        return self._last

    def drain(self) -> None:
        if self._last:
            concurrent.futures.wait([self._last])
        self._last = None


_queues: weakref.WeakKeyDictionary[dist.ProcessGroup, _Queue] = weakref.WeakKeyDictionary()


class _Work(dist.Work):
    """The handle of a call that runs in the background, or of one that has already run."""

    def __init__(self, job: concurrent.futures.Future[None] | None, tensor: torch.Tensor) -> None:
        super().__init__()
        if job is None:
            job = concurrent.futures.Future()
            job.set_result(None)
        self._job, self._tensor = job, tensor

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            self._job.result(timeout.total_seconds() if timeout else None)
        except concurrent.futures.TimeoutError:
            raise RuntimeError(f"all_reduce() did not finish within {timeout}") from None
        return True

    def is_completed(self) -> bool:
        return self._job.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._job.exception() if self._job.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return [self._tensor]

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        devices: Any = None if self._tensor.is_cpu else [self._tensor.device]
        done: torch.futures.Future[None] = torch.futures.Future(devices=devices)
        # An error set on a future shows only in Python. One raised in a callback reaches C++ too.
        future = done.then(lambda _: self.result())
        self._job.add_done_callback(lambda _: done.set_result(None))
        return future
