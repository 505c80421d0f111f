"""All talk between ranks: all_gather and batched sends, which gloo, nccl, hccl and mccl share."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

#: On gloo, messages match by tag. These keep ours apart from the caller's, and the background
#: all_reduce apart from a merge. The other backends match by order, and everything is in order.
STATES_TAG, VALUES_TAG = 0x7272_0001, 0x7272_0002


class Claim(NamedTuple):
    """What one rank brings to a collective call."""

    #: Must have the same repr on every rank. None stands for a rank that takes the others' word.
    key: Any
    #: What messages call it.
    text: str
    #: For every rank to see.
    numbers: tuple[int, int, int] = (0, 0, 0)


class Link:
    """This rank's end of a process group."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
        self.group: Any = group or dist.group.WORLD
        pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._backends = {device_type: backend for device_type, backend in pairs}  # noqa: C416

    def wire(self, device: torch.device | None = None) -> torch.device:
        """The device from which data on `device` is sent: itself, if the group can."""
        # gloo lists cuda, but sends only from the host.
        if device is not None and self._backends.get(device.type, "gloo") != "gloo":
            return device
        if "cpu" in self._backends or "gloo" in self._backends.values():
            return torch.device("cpu")
        device_type = next(iter(self._backends))
        return torch.device(device_type, torch.get_device_module(device_type).current_device())

    def swap(
        self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor], tag: int
    ) -> None:
        """Send and receive contiguous tensors, as bytes, at most one each way for each peer."""
        operations = [
            dist.P2POp(
                operation,
                tensor.as_strided((tensor.numel(),), (1,)).view(torch.int8),
                dist.get_global_rank(self.group, peer),
                self.group,
                tag,
            )
            for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in messages.items()
            if peer != self.rank and tensor.numel()
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    def share(self, value: Any) -> list[Any]:
        """Every rank's value. It is pickled, so this is for the rare paths."""
        values = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def agree(self, name: str, prepare: Callable[[], Claim]) -> list[Sequence[int]]:
        """Run each rank's `prepare`, and return the numbers that they claim.

        If it raises on any rank, or two keys differ, every rank raises, and the group stays usable.
        """
        failure = None
        try:
            claim = prepare()
        except Exception as error:
            failure, claim = error, Claim(None, f"{type(error).__name__}: {error}")
        digest = hashlib.sha256(repr((name, claim.key)).encode()).digest()
        key = 0 if claim.key is None else 1 + int.from_bytes(digest[:7], "little")
        mine = torch.tensor([-1 if failure else key, *claim.numbers], device=self.wire())
        rows = mine.new_empty((self.size, len(mine)))
        dist.all_gather(list(rows), mine, self.group)
        keys = rows[:, 0].tolist()
        if -1 not in keys and len(set(keys) - {0}) <= 1:
            return rows[:, 1:].tolist()

        texts = self.share(claim.text)
        if failure:
            raise failure
        if -1 in keys:
            culprit = keys.index(-1)
            raise RuntimeError(f"{name}() failed on rank {culprit}: {texts[culprit]}")
        one = next(rank for rank, key in enumerate(keys) if key)
        other = next(rank for rank, key in enumerate(keys) if key not in (0, keys[one]))
        theirs = "another definition of it" if texts[one] == texts[other] else texts[other]
        raise RuntimeError(
            f"{name}(): the ranks disagree: rank {one} has {texts[one]}, but rank {other} has "
            f"{theirs}"
        )


def deal(items: range, parts: int, part: int) -> range:
    """One of `parts` consecutive slices, whose lengths differ by at most one, the longer first."""
    each, extra = divmod(len(items), parts)
    return items[part * each + min(part, extra) : (part + 1) * each + min(part + 1, extra)]
