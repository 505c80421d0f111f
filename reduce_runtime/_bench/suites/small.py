"""Small tensors: the fixed cost of a call, and inputs that fit in a cache."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

import reduce_runtime as rr
from reduce_runtime._bench.case import Case, Result
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.reductions import Layout, grid
from reduce_runtime._bench.suites import Suite
from reduce_runtime._bench.targets import Verdict, at_most, beside_torch


def _longer_each_time(x: torch.Tensor, dim: int) -> Iterator[tuple[torch.Tensor, int]]:
    for length in itertools.count(x.shape[1] + 1):
        yield torch.rand(len(x), length, device=x.device), dim


PLAIN = Case(
    "sum", torch.float32, "8 x 768", rr.sum, {"torch": torch.sum}, [(8, 768)], lambda x: (x, 1)
)
_BACKWARD = replace(PLAIN, backward=True)
_OVERRIDDEN = replace(
    PLAIN,
    layout="8 x 768, under the override",
    ours=torch.Tensor.sum,
    peers={"torch": torch.Tensor.sum},
    context=partial(rr.override, ops="reductions", strict=True),
)
_NEW_LENGTH = replace(
    _OVERRIDDEN,
    layout="a new length each call, under the override",
    vary=_longer_each_time,
    timer=partial(Bench.time, calls=20),  # so that the rows stay short
)


def _judge_calls(results: Sequence[Result]) -> Iterator[Verdict]:
    for name, case, most, figure in [
        ("small call, times torch's", PLAIN, 1.2, Result.cost),
        ("with backward, times torch's", _BACKWARD, 2.5, Result.cost),
        ("under the override, times torch's", _OVERRIDDEN, 2.5, Result.cost),
        ("a new length, us", _NEW_LENGTH, 100, Result.microseconds),
    ]:
        yield from at_most(name, (r for r in results if r.case is case), most, figure)


def _in_cache(bench: Bench) -> Iterator[Case]:
    matrices: list[tuple[int, ...]]
    matrices = [(16, 64), (8, 768), (100, 100), (128, 768), (64, 4096), (1000, 1000)]
    images = [(2, 8, 8, 8), (4, 32, 7, 7), (8, 16, 28, 28), (32, 64, 14, 14), (5, 64, 56, 56)]
    shapes = [
        Layout(f"{name} {'x'.join(map(str, shape))}", shape, dims)
        for name, dims in {"rows": (1,), "columns": (0,), "NCHW": (0, 2, 3)}.items()
        for shape in (images if name == "NCHW" else matrices)
    ]
    return grid(["sum", "mean", "amax"], [torch.float32], shapes)


SUITES = [
    Suite(
        "small",
        "the cost of one small call: plain, with backward, and under the override",
        lambda bench: (PLAIN, _BACKWARD, _OVERRIDDEN, _NEW_LENGTH),
        {"cpu": _judge_calls},
    ),
    Suite(
        "cache",
        "sum, mean and amax of 1,000 to 1M elements",
        _in_cache,
        {"cpu": partial(beside_torch, "in cache", mean=1.1, worst=0.7)},
    ),
]
