"""`reduce-runtime conform`: hold backends to the reference's bits."""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import time
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

import reduce_runtime as rr
from reduce_conformance.cases import corpus, random_cases
from reduce_conformance.cases.case import Case
from reduce_conformance.cases.operations import OPERATIONS
from reduce_conformance.report import render, results
from reduce_conformance.report.results import Report, Run
from reduce_conformance.run import runner
from reduce_conformance.run.guarded_call import Target
from reduce_runtime.cli import Parser, UsageError, check_writable, usage_errors, write
from reduce_runtime.plugin import Backend, Limits

_DRAWN = 100


def configure(parser: Parser) -> None:
    option, repeated, flag = parser.option, parser.repeated, parser.flag
    repeated("--backend", "NAME", "a backend to check (default: all available hardware)")
    option("--device", None, "where the tensors lie, such as cuda:1 (default: the backend's own)")
    option("--native", "DEVICE", "run torch's own operators on this device instead")
    flag("--quick", "run the short corpus")
    flag("--large", "add cases past 32-bit offsets; needs 9 GiB")
    option("--seed", "N", "draw new cases, instead of the full corpus", type=int)
    option("--cases", "K", f"how many to draw (default: {_DRAWN})", type=int)
    repeated("--reduction", "NAME", "only this reduction", corpus.ROWS)
    repeated("--dtype", "NAME", "only this input dtype", results.DTYPE_NAMES)
    repeated("--case", "ID", "only this case, or the corpus's that match this glob")
    repeated(
        "--require",
        "WHAT",
        "what may not be unsupported: DTYPE, REDUCTION, REDUCTION:DTYPE, everything or nothing "
        "(default: float32)",
    )
    flag("--list", "print the case ids and run nothing")
    option("--json", "FILE", "write a report for `compare`", type=Path)
    option("--html", "FILE", "write a report for a browser", type=Path)
    option("--jobs", "N", "worker processes", type=int, default=min(os.cpu_count() or 1, 4))
    hung = "when a case counts as hung, compiling included"
    option("--timeout", "SECONDS", hung, type=float, default=runner.TIMEOUT)


def _check(arguments: argparse.Namespace) -> None:
    if arguments.native and (arguments.backend or arguments.device or arguments.require):
        raise UsageError("--native runs no backend; leave out --backend, --device and --require")
    if arguments.jobs < 1 or not 0 < arguments.timeout <= 86400:
        raise UsageError("--jobs must be at least 1, and --timeout between 0 and 86400 seconds")
    if arguments.cases is not None and (arguments.seed is None or arguments.cases < 1):
        raise UsageError("--cases must be at least 1, and needs --seed")
    check_writable(arguments.json, arguments.html)
    if arguments.json and arguments.json == arguments.html:
        raise UsageError(f"--json and --html both name {arguments.json}")


def _backends(arguments: argparse.Namespace) -> list[Backend]:
    if arguments.backend:
        return [runner.find_backend(name) for name in dict.fromkeys(arguments.backend)]
    real = [b for b in rr.backends() if b.kind == "hardware" and b.available]
    if arguments.device:
        type = runner.usable_device(arguments.device).type
        real = [backend for backend in real if backend.device_type == type]
    if not real:
        where = arguments.device or "this machine"
        raise UsageError(f"no backend is available for {where}; `reduce-runtime devices` says why")
    return real


def _cases(arguments: argparse.Namespace, limits: Limits | None) -> list[Case]:
    among = corpus.cases(arguments.quick, arguments.large, limits)
    if arguments.seed is not None:
        fixed = among if arguments.quick or arguments.large else []
        kinds = random_cases.kinds(
            arguments.reduction, arguments.dtype, native=bool(arguments.native)
        )
        among = fixed + random_cases.draw(arguments.seed, arguments.cases or _DRAWN, kinds)
    among = list(dict.fromkeys(among + runner.named_cases(arguments.case)))
    if arguments.native:
        among = [case for case in among if OPERATIONS[case.operation].native]
    cases = corpus.select(among, arguments.reduction, arguments.dtype, arguments.case)
    if not cases:
        raise UsageError(f"no case matches {_selection(arguments)}; --list prints the ids")
    return cases


def _selection(arguments: argparse.Namespace) -> str:
    drawing = arguments.seed is not None
    tier = "quick" if arguments.quick else "drawn" if drawing and not arguments.large else "full"
    words = [tier, *["--large"] * arguments.large]
    words += [f"--seed {arguments.seed} --cases {arguments.cases or _DRAWN}"] * drawing
    for name in ("reduction", "dtype", "case", "require"):
        words += [f"--{name} {shlex.quote(value)}" for value in getattr(arguments, name)]
    return " ".join(words)


def _plan(arguments: argparse.Namespace) -> list[tuple[Run, Target, list[Case]]]:
    """Each run still without results, so that every mistake shows before the first kernel."""
    if arguments.native:
        device = runner.usable_device(arguments.native)
        # The backend for this device, if there is one, knows its name and driver.
        knows = [b for b in rr.backends() if b.kind == "hardware" and b.device_type == device.type]
        known = next((b.describe(device) for b in knows if b.available), {})
        details = {name: str(known[name]) for name in known if name in ("device", "driver")}
        blank = Run("torch", "native", str(device), details, [])
        return [(blank, Target(None, str(device)), _cases(arguments, None))]
    planned = []
    for backend in _backends(arguments):
        blank = Run(
            backend.name, backend.kind, backend.device_type or "any", {}, [], 0, backend.reason
        )
        if not backend.available:
            planned.append((blank, Target(backend.name, blank.device), list[Case]()))
            continue
        target = runner.target_for(backend, arguments.device)
        device = torch.device(target.device)
        details = {name: str(value) for name, value in backend.describe(device).items()}
        blank = replace(blank, device=target.device, details=details)
        planned.append((blank, target, _cases(arguments, backend.limits(device))))
    return planned


def _execute(blank: Run, target: Target, cases: list[Case], arguments: argparse.Namespace) -> Run:
    required = runner.Required.parse(["nothing"] if arguments.native else arguments.require)
    console, started = Console(stderr=True), time.monotonic()
    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
    with Progress(
        *columns,
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task(blank.backend, total=len(cases))
        jobs, timeout = arguments.jobs, arguments.timeout
        done = runner.run_cases(
            cases, target, required, jobs, timeout, lambda result: progress.advance(task)
        )
    return replace(blank, results=done, seconds=round(time.monotonic() - started, 1))


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    with usage_errors(ValueError):
        runner.Required.parse(arguments.require)
        planned = _plan(arguments)
    if arguments.list:
        for blank, _, _ in planned:
            if blank.absent:
                raise UsageError(f"backend {blank.backend!r} is {blank.problem}")
        print(*dict.fromkeys(case.id for _, _, cases in planned for case in cases), sep="\n")
        return 0
    console, runs = render.plain_console(), []
    if not (arguments.backend or arguments.device or arguments.native):
        for backend in rr.backends():
            if backend.kind == "hardware" and not backend.available:
                console.print(f"{backend.name} is not checked: {backend.reason}", style="dim")
    for blank, target, cases in planned:
        try:
            runs.append(_execute(blank, target, cases, arguments))
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        render.show(runs[-1], console)
    report = Report(corpus=_selection(arguments), runs=runs)
    for path, to_text in ((arguments.json, results.to_json), (arguments.html, render.to_html)):
        if path:
            write(path, to_text(report))
    return int(any(run.problem for run in runs))
