"""Fixed costs: a small call, inputs that fit in a cache, the import and a first call."""

from __future__ import annotations

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import reduce_runtime as rr
from reduce_runtime._bench.case import Case, Result, from_catalogue
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import Suite, at_most, beside_torch, suite
from reduce_runtime._bench.suites.reductions import Layout, grid


def _longer_each_time(x: torch.Tensor, dim: int) -> Iterator[tuple[torch.Tensor, int]]:
    for length in itertools.count(x.shape[1] + 1):
        yield torch.rand(len(x), length, device=x.device), dim


_PLAIN = from_catalogue("sum", torch.float32, "8 x 768", (8, 768), arrange=lambda x: (x, 1))
_BACKWARD = replace(_PLAIN, backward=True)
_OVERRIDDEN = replace(
    _PLAIN,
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


@suite(
    "small",
    "the cost of one small call: plain, with backward, and under the override",
    at_most("small call, times torch's", 1.2, lambda r: r.case is _PLAIN),
    at_most("with backward, times torch's", 2.5, lambda r: r.case is _BACKWARD),
    at_most("under the override, times torch's", 2.5, lambda r: r.case is _OVERRIDDEN),
    at_most("a new length, us", 100, lambda r: r.case is _NEW_LENGTH, Result.microseconds),
)
def _calls(bench: Bench) -> Iterator[Case]:
    yield from (_PLAIN, _BACKWARD, _OVERRIDDEN, _NEW_LENGTH)


@suite(
    "cache",
    "sum, mean and amax of 1,000 to 1M elements",
    beside_torch("in cache", mean=1.3, worst=0.9),
)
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


# Importing torch leaves a full collection due, which would land in whichever step came next.
_FRESH_PROCESS = """
import gc, json, time, torch
x = torch.ones(8, 768)
x.sum(1)
gc.collect()
marks = [time.perf_counter()]
import reduce_runtime as rr
marks.append(time.perf_counter())
for function in (rr.sum, rr.mean):
    function(x, 1)
    marks.append(time.perf_counter())
print(json.dumps([1e3 * (b - a) for a, b in zip(marks, marks[1:])]))
"""


def _fresh_process(cache: str) -> list[float]:
    environment = {**os.environ, "REDUCE_RUNTIME_CACHE": cache}
    return json.loads(
        subprocess.check_output([sys.executable, "-c", _FRESH_PROCESS], env=environment)
    )


def _figures(bench: Bench) -> dict[str, float]:
    if bench.device.type != "cpu" or bench.backend not in (None, "cpu"):
        return {}
    small = bench.run(_PLAIN)
    cold, warm = [], []
    for _ in range(max(bench.rounds // 5, 1)):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(_fresh_process(cache))
            warm.append(_fresh_process(cache))
    compiling, cached = (
        list(map(statistics.median, zip(*runs, strict=True))) for runs in (cold, warm)
    )
    return {
        "small call, us": small.microseconds(),
        "small call, times torch's": small.cost(),
        "import, ms": cached[0],
        "first call of a process, compiling, ms": compiling[1],
        "first call of a process, from the disk cache, ms": cached[1],
        "first call of another reduction, compiling, ms": compiling[2],
        "first call of another reduction, from the disk cache, ms": cached[2],
    }


_CEILINGS = {
    "import, ms": 100.0,
    "first call of a process, compiling, ms": 300.0,
    "first call of a process, from the disk cache, ms": 30.0,
}
_LATENCY = Suite(
    "latency", "the import and first calls, on the CPU", figures=_figures, ceilings=_CEILINGS
)
