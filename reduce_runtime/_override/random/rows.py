"""`rr.seed_rows`, and the stream of a draw with or without it."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from reduce_runtime import _private
from reduce_runtime._ops.random import distributions
from reduce_runtime._ops.random.streams import Counters, Stream, counters, draw
from reduce_runtime._ops.random.threefry import signed
from reduce_runtime._override.audit import ledger
from reduce_runtime._override.random import shards
from reduce_runtime._override.random.generators import NoStream, check_not_captured, next_key


@dataclass
class _Rows:
    seeds: Tensor
    #: How deep in activation checkpointing it was entered. It is then entered anew for the rerun.
    checkpoints: int
    draws: int = 0


_rows: ContextVar[_Rows | None] = ContextVar("reduce_runtime.seed_rows", default=None)
os.register_at_fork(after_in_child=lambda: _rows.set(None))  # as in a DataLoader's worker


def _checkpoints() -> int:
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    return modules.count("torch.utils.checkpoint") + bool(_private.autograd_node())


@contextlib.contextmanager
def seed_rows(seeds: Iterable[int]) -> Iterator[None]:
    """Give each row of a batch random numbers of its own, in this thread and under the override.

    Row i of each draw of floats then depends only on `seeds[i]` and on the number of such draws
    since entering. Draws with `generator=`, integers and 0-dim values keep their ordinary stream.
    A draw with another number of rows, dropout, and a draw within activation checkpointing raise.
    """
    try:
        numbers = [operator.index(seed) for seed in seeds]
    except TypeError:
        raise TypeError(f"seed_rows(): takes an integer for each row, got {seeds!r}") from None
    if not numbers or not all(-(2**63) <= seed < 2**64 for seed in numbers):
        raise ValueError("seed_rows(): takes one or more seeds, each from -2^63 to 2^64 - 1")
    if not ledger.serves_random():
        raise RuntimeError(
            "seed_rows(): needs `reduce-runtime run` or rr.override(), with `random`"
        )
    held = torch.tensor(list(map(signed, numbers)), dtype=torch.int64, device="cpu")
    token = _rows.set(_Rows(held, _checkpoints()))
    try:
        yield
    finally:
        _rows.reset(token)


def are_seeded() -> bool:
    return _rows.get() is not None


def refuse_by_row(what: str, generator: Generator | None = None) -> None:
    if generator is None and _rows.get():
        raise NoStream(f"seed_rows(): {what}")


def stream_for(shape: Sequence[int], device: torch.device, generator: Generator | None) -> Stream:
    """That of the next draw of floats. Call it once the arguments are known to be good."""
    check_not_captured(device)
    if generator is not None or not shape or (rows := _rows.get()) is None:
        key, part = next_key(device, generator), shards.current.get()
        return _noted(part.counters(key, shape, device)) if part else key
    if shape[0] != len(rows.seeds):
        refuse_by_row(f"it has {len(rows.seeds)} seeds, but a draw has the shape {tuple(shape)}")
    if _checkpoints() > rows.checkpoints:
        refuse_by_row("activation checkpointing would not draw the same numbers again")
    seeds = rows.seeds.to(device, non_blocking=True).view(-1, *[1] * (len(shape) - 1))
    count = Counters(seeds, seeds.new_full((), rows.draws), seeds.new_zeros(()))
    (keys,) = draw(distributions.integer, count, (seeds,), torch.int64)
    rows.draws += 1
    return _noted(counters(0, shape[1:], device)._replace(keys=keys))


def _noted(stream: Counters) -> Counters:
    if ledger.thread.keys is not None:
        ledger.thread.keys += [(x, None) for x in stream]
    return stream
