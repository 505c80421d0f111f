"""`reduce-runtime bench`."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import reduce_runtime as rr
from reduce_runtime._bench import suites
from reduce_runtime._bench.case import Case, Result
from reduce_runtime._bench.measure import ELEMENTS, Bench, WrongResult
from reduce_runtime._bench.suite import Verdict
from reduce_runtime.cli import Parser, UsageError, check_writable, usage_errors, write

FORMAT_VERSION = 1
DEFAULT_SUITES = ["sum", "family", "rest", "transposed", "sizes", "latency"]


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def configure(parser: Parser) -> None:
    option, repeated = parser.option, parser.repeated
    repeated("--suite", None, f"(default: {', '.join(DEFAULT_SUITES)})", list(suites.find()))
    repeated("--reduction", "NAME", "only this one")
    repeated("--layout", "NAME", "only this one")
    repeated("--match", "TEXT", "only cases whose name holds each such text")
    parser.flag("--list", "name the suites, or the cases of those chosen")
    option("--device", None, "where the tensors lie", default="cpu")
    option("--backend", None, "the backend to time (default: the device's)")
    repeated("--peer", None, "beside torch (default: numpy)", ["torch", "numpy", "compile"])
    option("--threads", None, "for both torch and us (default: torch's)", type=_positive)
    option("--elements", None, "the size of a usual input", type=_positive, default=ELEMENTS)
    option("--rounds", None, "timed runs of each", type=_positive, default=15)
    option("--json", "FILE", "write every figure here", type=Path)
    option("--chart", "FILE", "draw a .png, .svg or .pdf; needs matplotlib", type=Path)


def _check(arguments: argparse.Namespace) -> tuple[torch.device, Any]:
    check_writable(arguments.json, arguments.chart)
    if arguments.chart and arguments.chart.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--chart must end in .png, .svg or .pdf, got {arguments.chart}")
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--chart needs matplotlib; install the `chart` extra")
    if arguments.elements < 100:
        raise UsageError(f"--elements must be at least 100, got {arguments.elements}")
    errors = AssertionError, ImportError, RuntimeError, ValueError
    with usage_errors(*errors, prefix=f"cannot run on {arguments.device}: "):
        probe = torch.ones(1, device=arguments.device)
        name = rr.plan(probe, backend=arguments.backend).backend
    return probe.device, next(backend for backend in rr.backends() if backend.name == name)


def _wanted(case: Case, arguments: argparse.Namespace) -> bool:
    return (
        case.operation in (arguments.reduction or [case.operation])
        and case.layout in (arguments.layout or [case.layout])
        and all(text in str(case) for text in arguments.match)
    )


def _time(bench: Bench, suite: str, cases: Sequence[Case]) -> list[Result]:
    """Print each case's row as soon as it is timed."""
    names = [(case.operation, case.dtype_name, case.label) for case in cases]
    widths = [max(map(len, column)) + 2 for column in zip(*names, strict=True)]
    print(f"\n{f'[{suite}]':<{sum(widths)}}{'MB':>9}{'us':>12}{'GB/s':>8}   speed beside")
    results = []
    for case, name, result in zip(cases, names, bench.run_all(cases), strict=True):
        results.append(result)
        shares = (
            f"{peer} {result.ratio(peer):{'4.0%' if peer in ('read', 'copy', 'peak') else '5.2f'}}"
            for peer in list(result.seconds)[1:]
        )
        size, rate = (f"{case.bytes / 1e6:.4g}", f"{result.gbps:.1f}") if case.bytes else "--"
        figures = f"{size:>9}{result.microseconds():>12,.1f}{rate:>8}"
        print("".join(map(str.ljust, name, widths)) + figures, *shares, sep="   ", flush=True)
    return results


def _record(suite: str, result: Result) -> dict[str, Any]:
    case = result.case
    return {
        "suite": suite,
        "reduction": case.operation,
        "dtype": case.dtype_name,
        "layout": case.label,
        "shape": case.shapes[0] if case.shapes else [],
        "order": None,
        "dims": [],
        **case.details,
        "bytes": case.bytes,
        "gbps": result.gbps,
        "seconds": result.seconds["ours"],
        **{f"{peer}_seconds": time for peer, time in result.seconds.items() if peer != "ours"},
        "ratio": result.ratio(),
    }


def run(arguments: argparse.Namespace) -> int:
    device, backend = _check(arguments)
    known, peers = suites.find(), arguments.peer or ["numpy"]
    if arguments.list and not arguments.suite:
        print("\n".join(f"{suite.name:<14}{suite.summary}" for suite in known.values()))
        return 0
    bench = Bench(device, arguments.backend, peers, arguments.rounds, arguments.elements)
    chosen = [known[name] for name in dict.fromkeys(arguments.suite or DEFAULT_SUITES)]
    cases = {s.name: [c for c in s.cases(bench) if _wanted(c, arguments)] for s in chosen}
    listed = [case for some in cases.values() for case in some]
    if not listed and (arguments.chart or not all(suite.figures for suite in chosen)):
        raise UsageError("no case of these suites has that --reduction, --layout and --match")
    if arguments.list:
        print("\n".join(map(str, listed)))
        return 0
    if arguments.threads:
        torch.set_num_threads(arguments.threads)

    machine = {"backend": backend.name, "kind": backend.kind, "torch": torch.__version__}
    machine |= backend.describe(device)
    print(", ".join(f"{key}: {value}" for key, value in machine.items()))
    if arguments.json or device.type != "cpu" or any(map(bench.reads, listed)):
        print("read {:.1f} GB/s, copy {:.1f} GB/s".format(*bench.bandwidth()))
    results: dict[str, list[Result]] = {}
    latencies: dict[str, float] = {}
    verdicts: list[Verdict] = []
    for suite in chosen:
        try:
            if cases[suite.name]:
                results[suite.name] = _time(bench, suite.name, cases[suite.name])
            figures = suite.figures(bench) if suite.figures else {}
        except WrongResult as error:
            print(f"wrong result: {error} differs from the reference or from its peer")
            return 1
        except ModuleNotFoundError as error:
            raise UsageError(f"--suite {suite.name} needs the package {error.name}") from None
        latencies |= figures
        verdicts += suite.judge(backend.name, results.get(suite.name, []), figures)

    print("".join(f"\n{name}: {value:.3g}" for name, value in latencies.items()))
    for verdict in verdicts:
        print(f"{'met' if verdict.met else 'MISSED':<7}{verdict.name}: {verdict.detail}")

    if arguments.json:
        read, copy = bench.bandwidth()
        report = {
            "version": FORMAT_VERSION,
            "machine": machine,
            "read_gbps": read,
            "copy_gbps": copy,
            "results": [_record(name, r) for name, some in results.items() for r in some],
            "latency": latencies,
            "targets": list(map(dataclasses.asdict, verdicts)),
        }
        write(arguments.json, json.dumps(report, indent=1))
    if arguments.chart:
        from reduce_runtime._bench.chart import draw

        name, threads = machine.get("device", str(device)), torch.get_num_threads()
        title = f"{name}, {threads} threads, torch {torch.__version__}"
        draw([r for some in results.values() for r in some], title, arguments.chart)
    return 0
