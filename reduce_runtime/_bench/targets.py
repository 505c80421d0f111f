"""The CPU's speed targets, judged on whichever suites were run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import torch

from reduce_runtime._bench.cases import FAMILY, STREAMING
from reduce_runtime._bench.measure import FROM_MEMORY, Result

_LATENCIES = {
    "small call, times torch's": 2.0,
    "import, ms": 100.0,
    "first call of a process, compiling, ms": 300.0,
    "first call of a process, from the disk cache, ms": 30.0,
}


@dataclass(frozen=True)
class Verdict:
    name: str
    measured: float
    target: float
    met: bool
    #: The case that gave a worst figure.
    case: str = ""


def _worst(
    name: str, results: Sequence[Result], figure: Callable[[Result], float], least: float
) -> Iterator[Verdict]:
    if results:
        worst = min(results, key=figure)
        yield Verdict(name, figure(worst), least, figure(worst) >= least, str(worst.case))


def _against_torch(
    name: str, results: Sequence[Result], mean: float, least: float
) -> Iterator[Verdict]:
    if results:
        measured = geometric_mean(result.ratio() for result in results)
        yield Verdict(f"{name}: geometric mean, times torch", measured, mean, measured >= mean)
    yield from _worst(f"{name}: worst, times torch", results, Result.ratio, least)


def judge(
    suites: Mapping[str, Sequence[Result]], latency: Mapping[str, float]
) -> Iterator[Verdict]:
    sums, family = suites.get("sum", ()), suites.get("family", ())
    yield from _against_torch("sum", sums, 2.5, 0.85)
    yield from _against_torch("family", [r for r in family if r.case.reduction in FAMILY], 5, 0.9)

    streaming = [
        r for r in (*sums, *family) if r.case.layout.name in STREAMING and "read" in r.seconds
    ]
    light = [
        r for r in streaming if r.case.reduction in ("sum", "mean", "amax", "vector_norm", "any")
    ]
    heavy = [
        r
        for r in streaming
        if r.case.reduction in ("argmax", "var") and r.case.dtype == torch.float32
    ]
    for name, results, least in [("light reductions", light, 0.8), ("argmax and var", heavy, 0.5)]:
        yield from _worst(f"{name}: worst share of read", results, lambda r: r.ratio("read"), least)

    for name, least in [("transposed", 0.4), ("lengths", 0.7), ("inner", 0.7), ("models", 0.7)]:
        yield from _worst(f"{name}: worst, times torch", suites.get(name, ()), Result.ratio, least)

    # Only inputs that come from memory compare: a step out of a cache costs more at any size.
    large = [r for r in suites.get("sizes", ()) if r.case.bytes >= FROM_MEMORY]
    growths = [
        10 * small.gbps / big.gbps
        for small in large
        for big in large
        if small.case.layout.name == big.case.layout.name
        and 9 < big.case.bytes / small.case.bytes < 11
    ]
    if growths:
        yield Verdict("time for ten times the input", max(growths), 11, max(growths) <= 11)
    for name, most in _LATENCIES.items():
        if name in latency:
            yield Verdict(name, latency[name], most, latency[name] <= most)
