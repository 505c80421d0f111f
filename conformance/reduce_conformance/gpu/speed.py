"""The verdicts of `reduce-runtime bench`, as findings."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from reduce_conformance.report.results import Finding
from reduce_runtime._bench import suites
from reduce_runtime._bench.suite import Verdict


def suites_for(backend: str) -> list[str]:
    return [suite.name for suite in suites.find().values() if backend in suite.targets]


def bench(suite: str, backend: str, device: str, timeout: float, *options: str) -> dict[str, Any]:
    """One suite's JSON report, from a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.json")
        command = [sys.executable, "-m", "reduce_runtime", "bench", "--suite", suite, *options]
        command += ["--device", device, "--backend", backend, "--json", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
        if done.returncode:
            said = (done.stdout + done.stderr)[-2000:]
            raise RuntimeError(f"bench exited with {done.returncode}: {said}")
        return dict(json.loads(path.read_text(encoding="utf-8")))


def findings(name: str, report: dict[str, Any]) -> list[Finding]:
    """One for each target. The first carries the whole report."""
    verdicts = (Verdict(**target) for target in report["targets"])
    return [
        Finding.judged(
            f"{name}, {verdict.name}",
            verdict.met,
            verdict.detail,
            measured=verdict.measured,
            target=verdict.target,
            data=None if place else report,
        )
        for place, verdict in enumerate(verdicts)
    ] or [Finding(name, "fail", "the benchmark judged no target", data=report)]
