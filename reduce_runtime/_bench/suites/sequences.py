"""Scans, groups and masks, beside torch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._bench.case import Case, Result
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.reductions import MAIN
from reduce_runtime._bench.suites import Suite
from reduce_runtime._bench.targets import Verdict, at_least, beside_torch
from reduce_runtime._ops.sequences import scatter

_BINS = 1000


def _near_float64(case: Case, arguments: Sequence[Any]) -> bool:
    """torch's own 16-bit running sums are too rough to check against."""
    floats = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    exact = next(iter(case.peers.values()))(*floats)
    error = (case.ours(*arguments) - exact).abs().max()
    return bool(error <= torch.finfo(case.dtype).eps ** 0.75 * exact.abs().max())


def _case(operation: str, dtype: torch.dtype, layout: str, *calls: Any, **rest: Any) -> Case:
    return Case(
        operation, dtype, layout, calls[0], {"torch": calls[1]}, check=_near_float64, **rest
    )


def _layouts(elements: int) -> Iterator[tuple[str, tuple[int, ...], int]]:
    for n in (64, 4096):
        yield f"rows of {n}", (max(elements // n, 1), n), 1
        yield f"{n} columns", (max(elements // n, 1), n), 0
    yield "one vector", (elements,), 0


def _scans(bench: Bench) -> Iterator[Case]:
    for dtype in MAIN:
        for layout, shape, dim in _layouts(bench.elements // 4):
            calls = (partial(module.cumsum, dim=dim) for module in (rr, torch))
            traffic = bench.elements // 2 * dtype.itemsize
            yield _case("cumsum", dtype, layout, *calls, shapes=[shape], traffic=traffic)


def _keys(size: int, source: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(size, source.shape[:1], generator=generator).to(source.device)


def _into_zeros(size: int, source: Tensor) -> tuple[Any, ...]:
    return source.new_zeros(size, *source.shape[1:]), 0, _keys(size, source), source


def _tokens(size: int, grad: Tensor) -> tuple[Any, ...]:
    return grad, _keys(size, grad), size, -1, False


def _groups(bench: Bench) -> Iterator[Case]:
    elements = bench.elements // 4
    for dtype in MAIN:
        for width, size in ((64, _BINS), (768, _BINS), (768, 32_000)):
            layout, shapes = f"rows of {width} into {size}", [(max(elements // width, 1), width)]
            calls: Any = scatter.index_add, torch.index_add
            yield _case(
                "index_add",
                dtype,
                layout,
                *calls,
                shapes=shapes,
                arrange=partial(_into_zeros, size),
            )
            calls = scatter.embedding_dense_backward, torch.ops.aten.embedding_dense_backward
            yield _case(
                "embedding gradient",
                dtype,
                layout,
                *calls,
                shapes=shapes,
                arrange=partial(_tokens, size),
            )
        for n in (elements // 40, elements // 4, elements):
            layout, calls = f"{n} elements into {_BINS}", (scatter.scatter_add, torch.scatter_add)
            yield _case(
                "scatter_add",
                dtype,
                layout,
                *calls,
                shapes=[(n,)],
                arrange=partial(_into_zeros, _BINS),
            )


def _judge_groups(results: Sequence[Result]) -> Iterator[Verdict]:
    single = [result for result in results if result.case.operation == "scatter_add"]
    yield from beside_torch("groups of rows", [r for r in results if r not in single], worst=0.6)
    yield from beside_torch("scatter_add of elements", single, worst=0.25)


def _growth(bench: Bench) -> Iterator[Case]:
    """cumsum writes to `out`, since a new result costs page faults only if it is large."""
    cumsums = [lambda x, y, m=module: m.cumsum(x, 0, out=y) for module in (rr, torch)]
    bins = partial(_into_zeros, _BINS)
    for operation, row, calls, arrange in [
        ("cumsum", (), cumsums, lambda x: (x, torch.zeros_like(x))),
        ("index_add", (64,), (scatter.index_add, torch.index_add), bins),
        ("scatter_add", (), (scatter.scatter_add, torch.scatter_add), bins),
    ]:
        for times in (1, 10):
            shape = (max(bench.elements // 4 // math.prod(row), 1) * times, *row)
            layout = " x ".join(map(str, shape))
            yield _case(operation, torch.float32, layout, *calls, shapes=[shape], arrange=arrange)


def _judge_growth(results: Sequence[Result]) -> Iterator[Verdict]:
    for small, large in itertools.pairwise(results):
        if small.case.operation == large.case.operation:
            growth = large.seconds["ours"] / small.seconds["ours"]
            name = f"{small.case.operation}: time for ten times the input"
            yield Verdict(name, growth, 13, growth <= 13)


def _with_mask(dim: int, x: Tensor) -> tuple[Any, ...]:
    mask = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    return x, mask.to(x.device), dim


def _masks(bench: Bench) -> Iterator[Case]:
    calls = (
        lambda x, mask, dim: rr.sum(x, dim, where=mask),
        lambda x, mask, dim: (x * mask).sum(dim),
    )
    for layout, shape, dim in _layouts(bench.elements // 4):
        arrange, traffic = partial(_with_mask, dim), bench.elements // 4 * 5
        yield _case(
            "sum(where=)",
            torch.float32,
            layout,
            *calls,
            shapes=[shape],
            arrange=arrange,
            traffic=traffic,
        )


SUITES = [
    Suite(
        "scans",
        "cumsum of rows, of columns and of one vector",
        _scans,
        {"cpu": partial(beside_torch, "cumsum", mean=1.5, worst=0.8)},
    ),
    Suite(
        "groups",
        "index_add, scatter_add and the embedding gradient",
        _groups,
        {"cpu": _judge_groups},
    ),
    Suite("growth", "scans and groups of 4M and of 40M elements", _growth, {"cpu": _judge_growth}),
    Suite(
        "masks",
        "a sum under a random mask, beside torch's (x * mask).sum()",
        _masks,
        {"cpu": partial(at_least, "masks: worst, times torch", least=1)},
    ),
]
