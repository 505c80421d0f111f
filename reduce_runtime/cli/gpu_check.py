"""`reduce-runtime gpu-check`: bits, streams, graphs and speed on a CUDA GPU, in one JSON result."""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path

import torch

from reduce_conformance.gpu.suite import PARTS, Suite
from reduce_conformance.report import render, results
from reduce_conformance.report.results import Finding
from reduce_conformance.run import runner
from reduce_runtime.cli import Parser, UsageError, usage_errors, write

#: For each backend under test, the one that runs the MUSA kernels beside it.
_MUSA = {"cuda": "musa-nvcc", "cuda-sim": "musa-sim"}
_STYLES = {"pass": "green", "fail": "bold red", "skipped": "yellow"}


def configure(parser: Parser) -> None:
    option, jobs = parser.option, max(1, min((os.cpu_count() or 1) - 2, 12))
    option("--json", "FILE", "where the result goes", type=Path, default="gpu-check.json")
    option("--device", None, "which GPU, such as cuda:1")
    parser.repeated("--only", None, "run only this part", PARTS)
    option("--minutes", None, "the time limit", type=float, default=9)
    option("--jobs", "N", "worker processes for each conformance run", type=int, default=jobs)
    option("--backend", None, "cuda-sim rehearses what needs no GPU", choices=_MUSA, default="cuda")


def _suite(arguments: argparse.Namespace) -> Suite:
    if arguments.jobs < 1 or not 0 < arguments.minutes <= 1440:
        raise UsageError("--jobs must be at least 1, and --minutes between 0 and 1440")
    deadline = time.monotonic() + 60 * arguments.minutes
    with usage_errors(ValueError):
        backend, target = runner.available_target(arguments.backend, arguments.device)
        musa = runner.find_backend(_MUSA[arguments.backend])
    return Suite(backend, musa, target.device, arguments.jobs, deadline)


def run(arguments: argparse.Namespace) -> int:
    started, suite = time.monotonic(), _suite(arguments)
    parts = [part for part in PARTS if part in (arguments.only or PARTS)]
    backend = suite.backend
    details = backend.describe(torch.device(suite.device))
    header: dict[str, object] = {
        "created": results.now(),
        "environment": results.this_environment(),
        "backend": backend.name,
        "kind": backend.kind,
        "device": suite.device,
        "details": details,
        "parts": parts,
    }
    findings: list[Finding] = []

    def save(complete: bool) -> None:
        """After every check, so that a run that is cut short leaves what it found."""
        header["seconds"] = round(time.monotonic() - started, 1)
        write(arguments.json, results.findings_to_json(header, findings, complete))

    save(complete=False)
    console = render.plain_console()
    console.print(f"{backend.name} ({backend.kind}) on {details['device']}", style="bold")
    for finding in suite.run(parts):
        findings.append(finding)
        save(complete=False)
        console.print(f"{finding.outcome:<8}", style=_STYLES[finding.outcome], end="")
        console.print(f"{finding.name}: {finding.detail}")
    save(complete=True)
    counts = results.tally(findings)
    console.print(
        f"{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped "
        f"in {header['seconds']} s; the result is in {arguments.json}"
    )
    return int(not results.passed(findings))
