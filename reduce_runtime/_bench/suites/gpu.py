"""Every kind of operation on a GPU. The targets are for an H100, and `gpu-check` judges them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from reduce_runtime._bench.case import Case, Result, from_catalogue
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import Target, at_most, beside_torch, having, share_of, suite
from reduce_runtime._bench.suites.reductions import FAMILY, Layout, grid, layouts
from reduce_runtime._catalogue import MAIN


def _is_large(result: Result) -> bool:
    return result.case.bytes >= 256 * 10**6


def _large_sums(least: float, *names: str) -> Target:
    sums = having(operation=["sum"], layout=names)
    return share_of("copy", "sums", least, lambda result: sums(result) and _is_large(result))


@suite(
    "gpu",
    "reductions of 256 MB or more",
    cuda=[
        _large_sums(0.9, "long rows", "columns", "everything"),
        beside_torch("large inputs", _is_large, mean=1.1, worst=0.9),
    ],
    musa_nvcc=[_large_sums(0.8, "long rows", "columns")],
)
def _large(bench: Bench) -> Iterator[Case]:
    """Nine times the usual size, so that even bfloat16 inputs pass 256 MB."""
    yield from grid(["sum"], MAIN, layouts(9 * bench.elements))
    if bench.backend != "musa-nvcc":  # which has a target for sums alone
        yield from grid(FAMILY, MAIN, layouts(9 * bench.elements, "long rows", "columns"))


@suite(
    "host",
    "the time that the host takes to queue a sum on a GPU",
    cuda=[at_most("host time, us", 25, figure=Result.microseconds)],
)
def _host(bench: Bench) -> Iterator[Case]:
    """One launch for rows; scratch and two launches for the others."""
    side = 2 * math.isqrt(bench.elements)
    dims = {"rows": (1,), "columns": (0,), "everything": (0, 1)}
    shapes = [Layout(name, (side, side), some) for name, some in dims.items()]
    # Bursts short enough that the driver's queue never fills, and so never blocks.
    timer = partial(Bench.time, calls=50, host_only=True)
    for case in grid(["sum"], [torch.float32], shapes):
        yield replace(case, timer=timer, beside_read=False)


@suite(
    "gpu-rows",
    "a map, softmax and norms of 256 MB or more",
    cuda=[
        share_of("copy", name, 0.85, having(operation=[name]))
        for name in ("map", "softmax", "layer_norm", "rms_norm")
    ],
)
def _rows(bench: Bench) -> Iterator[Case]:
    """A forward pass reads one tensor and writes one. A backward pass reads two and writes one."""
    for dtype, length, backward in itertools.product(MAIN, (64, 768, 4096, 50257), (False, True)):
        shape = (max(9 * bench.elements // length, 1), length)
        traffic = (5 if backward else 2) * math.prod(shape) * dtype.itemsize
        case = partial(from_catalogue, backward=backward, traffic=traffic)
        operands = dtype, f"rows of {length}", shape
        yield case("softmax", *operands, arrange=lambda x: (x, -1))
        yield case("layer_norm", *operands, arrange=partial(_affine, 2))
        yield case("rms_norm", *operands, arrange=partial(_affine, 1))
        if length == 4096:
            yield replace(case("tanh", *operands), operation="map")


def _affine(count: int, x: torch.Tensor) -> tuple[Any, ...]:
    return x, x.shape[1:], *(row.clone() for row in x[:count])


@suite("gpu-scans", "cumsum of 512 MB or more", cuda=[beside_torch("cumsum", worst=0.8)])
def _scans(bench: Bench) -> Iterator[Case]:
    count = 9 * bench.elements
    side = math.isqrt(count)
    shapes = {"rows": (count // 4096 + 1, 4096), "columns": (side, side), "one vector": (count,)}
    for layout, shape in shapes.items():
        options, traffic = {"dim": int(layout == "rows")}, 8 * math.prod(shape)
        yield from_catalogue(
            "cumsum", torch.float32, layout, shape, options=options, traffic=traffic
        )


@suite(
    "gpu-matmul",
    "large matmuls, and linear of one row",
    cuda=[
        beside_torch("matmul", having(operation=["matmul"]), worst=0.35),
        share_of("copy", "one row", 0.8, having(operation=["linear"])),
    ],
)
def _matmuls(bench: Bench) -> Iterator[Case]:
    """torch leaves TF32 off in matmuls unless it is asked."""
    side = math.isqrt(bench.elements)
    square = from_catalogue("matmul", torch.float32, "", (side, side), (side, side))
    for name, arrange in {
        "a b": lambda a, b: (a, b),
        "a b.T": lambda a, b: (a, b.T),
        "a.T b": lambda a, b: (a.T, b),
        "a.T b.T": lambda a, b: (a.T, b.T),
    }.items():
        yield replace(square, layout=f"{name}, {side} square", arrange=arrange)
    for dtype in MAIN:
        yield from_catalogue("linear", dtype, "one row", (1, side), (9 * side, side))
