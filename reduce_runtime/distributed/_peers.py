"""All talk between ranks.

On gloo it is tagged sends and receives, which a background thread may make while the program runs
collectives of its own. Every other backend gets whole collectives, so that the number of calls does
not grow with the group: all-gather and all-to-all, which nccl, hccl and mccl share.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._out_of_memory import is_out_of_memory
from reduce_runtime._runtime.planner import ceil_div

#: Keeps our messages apart from the program's. Messages of one tag match in order.
TAG = 0x7272_0001
#: The digests of a rank that accepts whatever the others say, and of one that has failed.
_ANY, _FAILED = 0, -1
#: The int64 words of a call's first message: a digest and a summary's numbers.
_HEADER = 4
#: While all ranks' tensors together are no larger, the round trips saved outweigh the traffic.
GATHERED_BYTES = 4 << 20


class Summary(NamedTuple):
    """What one rank tells the others about its call, before any data moves."""

    #: Must have the same repr on every rank. None accepts the others' key.
    key: Any
    #: What error messages call it.
    text: str
    #: Such as the rank's length or positions. `Peers.agree` returns those of every rank.
    numbers: tuple[int, int, int] = (0, 0, 0)


class Peers:
    """A process group as this rank sees it, for a call whose data lies on `device`."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device | None = None) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
        self.group: Any = group or dist.group.WORLD
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._device = device

    def wire(self, device: torch.device | None = None) -> torch.device:
        """The device from which data on `device` is sent: itself, if the group can.

        The answer may be the thread's current device, so ask on the thread that made the call.
        """
        # gloo lists cuda, but sends only from the host.
        if device is None or self.is_gloo(device):
            if "cpu" in self._backends or "gloo" in self._backends.values():
                return torch.device("cpu")
            device = self._device
            if device is None or self.is_gloo(device):
                device = torch.device(next(iter(self._backends)))
        bound = getattr(self.group, "bound_device_id", None)
        if bound is not None and bound.type == device.type:
            return bound
        if device.index is None and device.type != "cpu":
            return torch.device(device.type, torch.get_device_module(device.type).current_device())
        return device

    def is_gloo(self, device: torch.device) -> bool:
        """False only if the group has another backend for the device."""
        return self._backends.get(device.type, "gloo") == "gloo"

    def post(self, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> Callable[[], None]:
        """On gloo, start one contiguous message each way for each other rank. Call it to wait."""
        others = [(self.rank + step) % self.size for step in range(1, self.size)]
        works = [
            start([_bytes(messages[peer])], peer, TAG)
            for start, messages in ((self.group.recv, receives), (self.group.send, sends))
            for peer in others
            if messages[peer].numel()
        ]

        def wait() -> None:
            for work in works:
                work.wait()

        return wait

    def all_gather(self, mine: Tensor, rows: Tensor | None = None) -> Tensor:
        """Every rank's contiguous tensor, stacked."""
        rows = mine.new_empty((self.size, *mine.shape)) if rows is None else rows
        if self.is_gloo(mine.device):
            rows[self.rank] = mine
            self.post([mine] * self.size, rows.unbind())()
        elif mine.numel():
            self._check_not_coalescing()
            # torch 2.13 renamed it, and warns if the older name is used.
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            gather(_bytes(rows), _bytes(mine), self.group)
        return rows

    def all_to_all(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send `sent[k]` consecutive elements to each rank k, and join `received[k]` from each."""
        arrived = flat.new_empty(sum(received))
        if self.is_gloo(flat.device):
            sends, receives = flat.split(list(sent)), arrived.split(list(received))
            receives[self.rank].copy_(sends[self.rank])
            self.post(sends, receives)()
        else:
            self._check_not_coalescing()
            received, sent = ([n * flat.itemsize for n in counts] for counts in (received, sent))
            dist.all_to_all_single(_bytes(arrived), _bytes(flat), [*received], [*sent], self.group)
        return arrived

    def _check_not_coalescing(self) -> None:
        if self.group in _private.world.pg_coalesce_state:
            raise RuntimeError(
                "this call reads what it receives at once, so it cannot be made inside "
                "torch.distributed's _coalescing_manager; move it out of that block"
            )

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, by way of JSON. This is for the rare paths."""
        text = list(json.dumps(value).encode())
        longest = max(self.all_gather(torch.tensor(len(text), device=self.wire())).tolist())
        padded = text + [ord(" ")] * (longest - len(text))
        rows = self.all_gather(torch.tensor(padded, dtype=torch.int8, device=self.wire()))
        return [json.loads(bytes(row)) for row in rows.tolist()]

    def agree(self, name: str, describe: Callable[[], Summary]) -> list[Sequence[int]]:
        """Run each rank's `describe`, and return all ranks' numbers.

        If it raises on any rank, or two keys differ, every rank raises, and the group stays usable.
        """
        failure = None
        try:
            summary = describe()
        except Exception as error:
            failure, summary = error, Summary(None, f"{type(error).__name__}: {error}")
        header = [_FAILED if failure else _digest(name, summary.key), *summary.numbers]
        rows = self._gather_headers(header, None)[:, : len(header)].tolist()
        self._compare(name, [row[0] for row in rows], summary.text, failure)
        return [row[1:] for row in rows]

    def compare_and_gather(self, name: str, text: str, flat: Tensor) -> Tensor | None:
        """Fail on every rank unless all give this text. If `flat` is small, return every rank's.

        On an accelerator the failure is a device-side assertion, so that the host never waits.
        """
        digest, small = _digest(name, text), flat.nbytes * self.size <= GATHERED_BYTES
        if self.is_gloo(flat.device):
            rows = self._gather_headers([digest, 0, 0, 0], flat if small else None)
            self._compare(name, rows[:, 0].tolist(), text, None)
            return rows[:, _HEADER:].view(flat.dtype)[:, : len(flat)] if small else None
        mine = torch.full((_HEADER,), digest, dtype=torch.int64, device=flat.device)
        _private.assert_async(
            self.all_gather(mine).eq(mine).all(),
            f"{name}(): the ranks disagree on the operation, dtype or shape",
        )
        return self.all_gather(flat) if small else None

    def _gather_headers(self, header: list[int], attached: Tensor | None) -> Tensor:
        """Every rank's header, as the start of a row.

        gloo aborts the process if a message outgrows its receive, but lets it be shorter. So each
        receive has space for the largest attachment, and small data takes no trip of its own.
        """
        mine = torch.tensor(header, device=self.wire())
        if not self.is_gloo(mine.device):
            return self.all_gather(mine)
        # An even number of words keeps every row aligned for complex128.
        rows = mine.new_empty((self.size, _HEADER + 2 * ceil_div(GATHERED_BYTES, 16 * self.size)))
        parts = [_bytes(part) for part in (mine, attached) if part is not None]
        message = torch.cat(parts, out=_bytes(rows[self.rank])[: sum(map(len, parts))])
        self.post([message] * self.size, rows.unbind())()
        return rows

    def _compare(self, name: str, digests: list[int], text: str, failure: Exception | None) -> None:
        if _FAILED not in digests and len(set(digests) - {_ANY}) <= 1:
            return
        names, texts = zip(*self.share((name, text)), strict=True)
        if failure:
            raise failure
        if _FAILED in digests:
            culprit = digests.index(_FAILED)
            raise RuntimeError(f"{names[culprit]}() failed on rank {culprit}: {texts[culprit]}")
        one = next(rank for rank, digest in enumerate(digests) if digest != _ANY)
        other = next(k for k, digest in enumerate(digests) if digest not in (_ANY, digests[one]))
        theirs = "another definition of it" if texts[one] == texts[other] else texts[other]
        if names[one] != names[other]:
            theirs = f"called {names[other]}() and not {names[one]}()"
        raise RuntimeError(
            f"{name}(): the ranks disagree: rank {one} has {texts[one]}, but rank {other} has "
            f"{theirs}"
        )

    def in_background(self, run: Callable[[], None]) -> concurrent.futures.Future[None]:
        """Run it on the group's thread, after the calls that are already there."""
        if self.group not in _threads:
            _threads[self.group] = concurrent.futures.ThreadPoolExecutor(1, "reduce-runtime-group")
        job = _threads[self.group].submit(run)
        _last_jobs[self.group] = weakref.ref(job)
        return job

    def drain(self) -> Peers:
        """Wait for the background calls, whose messages come before those of the next call."""
        if (last := _last_jobs.get(self.group)) and (job := last()):
            concurrent.futures.wait([job])
        return self


_threads: weakref.WeakKeyDictionary[dist.ProcessGroup, concurrent.futures.Executor] = (
    weakref.WeakKeyDictionary()
)
#: The executor keeps a job alive until it ends. After that, its error would keep the group alive.
_last_jobs: weakref.WeakKeyDictionary[
    dist.ProcessGroup, weakref.ref[concurrent.futures.Future[None]]
] = weakref.WeakKeyDictionary()


def _digest(name: str, key: Any) -> int:
    if key is None:
        return _ANY
    return 1 + int.from_bytes(hashlib.sha256(repr((name, key)).encode()).digest()[:7], "little")


def _bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory, as a dtype that every backend sends."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.int8)


@contextlib.contextmanager
def raising_dist_errors() -> Iterator[None]:
    """Turns a RuntimeError into a `DistError`, which the override does not retry with torch."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or is_out_of_memory(error):
            raise
        raise dist.DistError(str(error)) from error


def device_of(value: Any) -> torch.device | None:
    """The device of a tensor, or of the first in a sequence. The value may be anything."""
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    return first.device if isinstance(first, Tensor) and not first.is_meta else None
