"""Scans, groups and masks, beside torch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._bench.case import Case, Result, from_catalogue
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import Verdict, at_least, beside_torch, having, suite
from reduce_runtime._catalogue import MAIN

_BINS = 1000


def _near_float64(case: Case, arguments: Sequence[Any]) -> bool:
    """torch's own 16-bit running sums are too rough to check against."""
    floats = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    wide = next(iter(case.peers.values()))(*floats)
    error = (case.ours(*arguments) - wide).abs().max()
    return bool(error <= torch.finfo(case.dtype).eps ** 0.75 * wide.abs().max())


_case = partial(from_catalogue, check=_near_float64)


def _layouts(elements: int) -> Iterator[tuple[str, tuple[int, ...], int]]:
    for n in (64, 4096):
        yield f"rows of {n}", (max(elements // n, 1), n), 1
        yield f"{n} columns", (max(elements // n, 1), n), 0
    yield "one vector", (elements,), 0


@suite(
    "scans",
    "cumsum of rows, of columns and of one vector",
    beside_torch("cumsum", mean=1.5, worst=0.8),
)
def _scans(bench: Bench) -> Iterator[Case]:
    for dtype in MAIN:
        for layout, shape, dim in _layouts(bench.elements // 4):
            traffic = bench.elements // 2 * dtype.itemsize
            yield _case("cumsum", dtype, layout, shape, options={"dim": dim}, traffic=traffic)


def _keys(size: int, source: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(size, source.shape[:1], generator=generator).to(source.device)


def _into_zeros(size: int, source: Tensor) -> tuple[Any, ...]:
    return source.new_zeros(size, *source.shape[1:]), 0, _keys(size, source), source


def _tokens(size: int, grad: Tensor) -> tuple[Any, ...]:
    return grad, _keys(size, grad), size, -1, False


@suite(
    "groups",
    "index_add, scatter_add and the embedding gradient",
    beside_torch("groups of rows", lambda r: r.case.operation != "scatter_add", worst=0.6),
    beside_torch("scatter_add of elements", having(operation=["scatter_add"]), worst=0.25),
)
def _groups(bench: Bench) -> Iterator[Case]:
    elements = bench.elements // 4
    for dtype in MAIN:
        for width, size in ((64, _BINS), (768, _BINS), (768, 32_000)):
            layout, shape = f"rows of {width} into {size}", (max(elements // width, 1), width)
            for name, arrange in [
                ("index_add", _into_zeros),
                ("embedding_dense_backward", _tokens),
            ]:
                yield _case(name, dtype, layout, shape, arrange=partial(arrange, size))
        for n in (elements // 40, elements // 4, elements):
            layout = f"{n} elements into {_BINS}"
            yield _case("scatter_add", dtype, layout, (n,), arrange=partial(_into_zeros, _BINS))


def _linear_growth(results: Sequence[Result]) -> Iterator[Verdict]:
    for small, large in itertools.pairwise(results):
        if small.case.operation == large.case.operation:
            growth = large.seconds["ours"] / small.seconds["ours"]
            name = f"{small.case.operation}: time for ten times the input"
            yield Verdict(name, growth, 13, growth <= 13)


@suite("growth", "scans and groups of 4M and of 40M elements", _linear_growth)
def _growth(bench: Bench) -> Iterator[Case]:
    # cumsum writes to `out`, since a new result costs page faults only if it is large.
    ours, stock = (lambda x, y, m=module: m.cumsum(x, 0, out=y) for module in (rr, torch))
    to_out: dict[str, Any] = {"ours": ours, "peers": {"torch": stock}}
    to_out["arrange"] = lambda x: (x, torch.zeros_like(x))
    for name, row in [("cumsum", ()), ("index_add", (64,)), ("scatter_add", ())]:
        for times in (1, 10):
            shape = (max(bench.elements // 4 // math.prod(row), 1) * times, *row)
            layout = " x ".join(map(str, shape))
            case = _case(name, torch.float32, layout, shape, arrange=partial(_into_zeros, _BINS))
            yield replace(case, **to_out) if name == "cumsum" else case


def _with_mask(dim: int, x: Tensor) -> tuple[Any, ...]:
    mask = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    return x, mask.to(x.device), dim


@suite(
    "masks",
    "a sum under a random mask, beside torch's (x * mask).sum()",
    at_least("masks: worst, times torch", 1),
)
def _masks(bench: Bench) -> Iterator[Case]:
    for layout, shape, dim in _layouts(bench.elements // 4):
        yield Case(
            "sum(where=)",
            torch.float32,
            layout,
            lambda x, mask, dim: rr.sum(x, dim, where=mask),
            {"torch": lambda x, mask, dim: (x * mask).sum(dim)},
            [shape],
            partial(_with_mask, dim),
            check=_near_float64,
            traffic=bench.elements // 4 * 5,
        )
