"""What a suite is made of: cases to time, and what their timing gives."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from reduce_runtime._catalogue import OURS, TORCH, dtype_name, tensors

if TYPE_CHECKING:
    from reduce_runtime._bench.measure import Bench

_SHORT_NAMES = {
    "scaled_dot_product_attention": "attention",
    "embedding_dense_backward": "embedding gradient",
}


def close_to_peer(case: Case, arguments: Sequence[Any]) -> bool:
    """The results agree to a third of their digits, measured against the largest finite one."""
    for ours, theirs in zip(*case.results(arguments), strict=True):
        share = torch.finfo(ours.dtype).eps ** (1 / 3) if ours.is_floating_point() else 0
        largest = theirs.nan_to_num(0, 0, 0).abs().max().item() if share else 0
        if ours.shape != theirs.shape or not ours.allclose(theirs, 0, share * largest, True):
            return False
    return True


def equal_to_peer(case: Case, arguments: Sequence[Any]) -> bool:
    return all(torch.equal(*pair) for pair in zip(*case.results(arguments), strict=True))


def distributed_alike(case: Case, arguments: Sequence[Any]) -> bool:
    """The numbers are not torch's, so only their means, and those of their squares, can agree."""
    for ours, theirs in zip(*case.results(arguments), strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        for power in (1, 2):
            gaps = ours.float() ** power - theirs.float() ** power
            # In 16 bits, torch's own means are off by up to a rounding.
            rounding = torch.finfo(case.dtype).eps * (theirs.float().abs() ** power).mean()
            if not gaps.mean().abs() <= 6 * gaps.std() / gaps.numel() ** 0.5 + 2 * rounding:
                return False
    return True


@dataclass(frozen=True, eq=False)
class Case:
    """One call, as we and our peers make it. Listing a case allocates nothing."""

    operation: str
    dtype: torch.dtype
    #: The inputs in words, such as "rows of 768".
    layout: str
    ours: Callable[..., Any]
    #: Functions of the same arguments. Ratios and checks use the first, which is usually "torch".
    peers: Mapping[str, Callable[..., Any]]
    #: One tensor of normal values is made for each shape, in `dtype` and on the device.
    shapes: Sequence[tuple[int, ...]] = ()
    #: Turns those tensors into the arguments, untimed. It may transpose them, or add a mask.
    arrange: Callable[..., Sequence[Any]] = lambda *inputs: inputs
    #: Given the arguments, yields each call's own, for calls that must all differ.
    vary: Callable[..., Iterator[Sequence[Any]]] | None = None
    #: Also compute the gradient of every floating tensor among the arguments.
    backward: bool = False
    #: Entered around our calls, untimed, such as `rr.override`.
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    #: Share each entry of `context` with the next such cases, if entering takes longer than a call.
    together: bool = False
    #: Whether our result is right. It runs before the timing.
    check: Callable[[Case, Sequence[Any]], bool] = close_to_peer
    #: The least that a call must read and write, in bytes. By default, its inputs' size.
    traffic: int | None = None
    #: Also time a bare read of the arguments, if they come from memory.
    beside_read: bool = False
    #: Replaces `Bench.time`, for a case that needs other processes or another clock.
    timer: Callable[[Bench, Case], dict[str, float]] | None = None
    #: More fields for the JSON report, and for the suite's targets to read.
    details: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.operation}, {self.dtype_name}, {self.label}"

    @property
    def label(self) -> str:
        return self.layout + ", with backward" * self.backward

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.dtype)

    @property
    def input_bytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * self.dtype.itemsize

    @property
    def bytes(self) -> int:
        return self.traffic or self.input_bytes

    def results(self, arguments: Sequence[Any]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Ours, and the first peer's."""
        with self.context():
            ours = tensors(self.ours(*arguments))
        return ours, tensors(next(iter(self.peers.values()))(*arguments))


def from_catalogue(
    name: str,
    dtype: torch.dtype,
    layout: str,
    *shapes: tuple[int, ...],
    options: Mapping[str, Any] | None = None,
    **fields: Any,
) -> Case:
    """An operation of the catalogue beside torch's. Both get `options` as keywords."""
    ours, stock = getattr(OURS, name), getattr(TORCH, name)
    if options:
        ours, stock = partial(ours, **options), partial(stock, **options)
    return Case(
        _SHORT_NAMES.get(name, name), dtype, layout, ours, {"torch": stock}, shapes, **fields
    )


@dataclass(frozen=True)
class Result:
    case: Case
    #: A call's time for "ours" and each peer. A bare "read" and, off the CPU, a "copy" are peers.
    seconds: dict[str, float]

    @property
    def gbps(self) -> float:
        return self.case.bytes / self.seconds["ours"] / 1e9

    def ratio(self, peer: str | None = None) -> float:
        """Our speed over a peer's, by default the first."""
        return self.seconds[peer or next(iter(self.case.peers))] / self.seconds["ours"]

    def cost(self) -> float:
        """Our time over the first peer's."""
        return 1 / self.ratio()

    def microseconds(self) -> float:
        return 1e6 * self.seconds["ours"]
