"""The speed targets, and the measurements that they are judged on."""

from __future__ import annotations

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import reduce_runtime as rr
from reduce_conformance.gpu.findings import Finding, verdict

#: The targets are for inputs of at least this size.
LARGE_BYTES = 256 * 10**6
_DTYPES = ("float32", "bfloat16")
_HOST_MICROSECONDS = 25


def benchmark(backend: str, device: str, timeout: float, *filters: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.json")
        command = [sys.executable, "-m", "reduce_runtime", "bench", "--suite", "gpu", *filters]
        command += ["--device", device, "--backend", backend, "--json", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
        if done.returncode:
            raise RuntimeError(f"bench exited with {done.returncode}: {done.stderr[-2000:]}")
        return dict(json.loads(path.read_text(encoding="utf-8")))


def _label(row: dict[str, Any]) -> str:
    return f"{row['reduction']} {row['dtype']} {row['layout']}"


def _large(report: dict[str, Any]) -> list[dict[str, Any]]:
    return [row for row in report["results"] if row["bytes"] >= LARGE_BYTES]


def judge_sums(
    name: str, report: dict[str, Any], layouts: tuple[str, ...], share: float
) -> Finding:
    """The slowest sum against the copy's bandwidth. A sum that was not measured is a failure."""
    wanted = {f"sum {dtype} {layout}" for dtype in _DTYPES for layout in layouts}
    rows = [row for row in _large(report) if _label(row) in wanted]
    if missing := wanted - set(map(_label, rows)):
        detail = f"the benchmark has no large {', '.join(sorted(missing))}"
        return Finding(name, "fail", detail, data=report)
    slowest = min(rows, key=lambda row: row["gbps"])
    reached = slowest["gbps"] / report["copy_gbps"]
    detail = (
        f"{_label(slowest)} is slowest, at {reached:.1%} of a copy's "
        f"{report['copy_gbps']:,.0f} GB/s (target {share:.0%})"
    )
    return verdict(name, reached >= share, detail, measured=reached, target=share, data=report)


def judge_against_torch(report: dict[str, Any]) -> list[Finding]:
    rows = [row for row in _large(report) if row["torch_seconds"]]
    if not rows:
        return [Finding("speed beside torch", "fail", "the benchmark has no large case")]
    ratios = {_label(row): row["torch_seconds"] / row["seconds"] for row in rows}
    worst, mean = min(ratios, key=ratios.__getitem__), statistics.geometric_mean(ratios.values())
    return [
        verdict(name, ratio >= target, f"{what} {ratio:.2f}x torch (target {target}x)",
                measured=ratio, target=target)
        for name, what, ratio, target in (
            ("worst case beside torch", f"{worst} runs at", ratios[worst], 0.9),
            ("mean beside torch", f"{len(rows)} cases have a geometric mean of", mean, 1.1),
        )
    ]  # fmt: skip


def _host_microseconds(call: Callable[..., Any], x: torch.Tensor, dims: Any) -> float:
    """Bursts short enough that the driver's queue never fills, and so never blocks."""
    calls, bursts = 50, []
    for _ in range(11):
        torch.cuda.synchronize(x.device)
        started = time.perf_counter()
        for _ in range(calls):
            call(x, dims)
        bursts.append((time.perf_counter() - started) / calls * 1e6)
    return statistics.median(bursts[1:])  # the first compiles


def host_time(backend: str, device: str, side: int = 8192) -> Finding:
    """For a worker process. One launch for rows; scratch and two launches for the others."""
    if torch.device(device).index is not None:
        torch.cuda.set_device(device)
    x = torch.randn(side, side, device=device)
    layouts = {"rows": 1, "columns": 0, "everything": (0, 1)}
    times: dict[str, dict[str, float]] = {layout: {} for layout in layouts}
    with rr.use_backend(backend):
        for layout, (name, module) in itertools.product(layouts, (("ours", rr), ("torch", torch))):
            times[layout][name] = _host_microseconds(module.sum, x, layouts[layout])
    worst = max(times, key=lambda layout: times[layout]["ours"])
    ours, theirs = times[worst]["ours"], times[worst]["torch"]
    detail = (
        f"a sum of {worst} takes {ours:.1f} µs (torch {theirs:.1f}, target {_HOST_MICROSECONDS})"
    )
    passed = ours <= _HOST_MICROSECONDS
    return verdict(
        "host time", passed, detail, measured=ours, target=_HOST_MICROSECONDS, data=times
    )
