"""An Accumulator beside the one-shot call on the same tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._bench.case import Case, equal_to_peer
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import at_least, suite

#: The reduction, the shape of one position along dim 0, a chunk's length, and how much longer each
#: chunk is than the one before. Where they grow, no length occurs twice in the whole run.
_STREAMS: list[tuple[str, tuple[int, ...], int, int]] = [
    ("sum", (), 1 << 20, 0),
    ("sum", (), 1_000_003, 0),
    ("sum", (), 1_000_003, 101),
    ("sum", (), 4_000_037, 0),
    ("sum", (), 4_000_037, 101),
    ("sum", (64,), 15_625, 0),
    ("sum", (1024,), 1001, 0),
    ("sum", (16_384,), 64, 0),
    ("sum", (1 << 20,), 1, 0),
    ("argmax", (), 1_000_003, 0),
    ("var", (), 1_000_003, 0),
    ("var", (1024,), 1001, 0),
    ("logsumexp", (), 1_000_003, 0),
]


def _stream(name: str, whole: Tensor, chunks: Sequence[Tensor]) -> Tensor:
    accumulator = rr.Accumulator(name)
    for chunk in chunks:
        accumulator.update(chunk)
    return accumulator.result()


def _once(name: str, whole: Tensor, chunks: Sequence[Tensor]) -> Tensor:
    return getattr(rr, name)(whole, 0)


def _cuts(length: int, growth: int, whole: Tensor) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    lengths = itertools.count(length, growth)
    while True:
        stops = itertools.takewhile(lambda stop: stop < len(whole), itertools.accumulate(lengths))
        yield whole, whole.tensor_split(list(stops))


@suite(
    "streams",
    "an Accumulator over 1 GB, beside the one-shot call",
    at_least("streams: worst share of the one-shot call", 0.8),
)
def _cases(bench: Bench) -> Iterator[Case]:
    for name, row, length, growth in _STREAMS:
        yield Case(
            name,
            torch.float32,
            "chunks of " + " x ".join(map(str, [length, *row])) + " and up" * bool(growth),
            partial(_stream, name),
            {"one-shot": partial(_once, name)},
            [(max(16 * bench.elements // math.prod(row), 1), *row)],
            vary=partial(_cuts, length, growth),
            check=equal_to_peer,
        )
