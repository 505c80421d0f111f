"""`reduce-runtime bench`."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch

import reduce_runtime as rr
from reduce_runtime._bench import cases, latency, targets
from reduce_runtime._bench.measure import POOL_BYTES, Bench, Result, WrongResult
from reduce_runtime.cli import UsageError

FORMAT_VERSION = 1
DEFAULT_SUITES = ["sum", "family", "rest", "transposed", "sizes", "latency"]
_ROW = "{:<14}{:<9}{:<26}{:>9}{:>8}{:>9}{:>9}{:>9}{:>11}"


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--suite",
        action="append",
        choices=[*cases.SUITES, "latency"],
        help=f"may be repeated (default: {', '.join(DEFAULT_SUITES)})",
    )
    add("--reduction", action="append", metavar="NAME", help="only this one; may be repeated")
    add("--layout", action="append", metavar="NAME", help="only this one; may be repeated")
    add("--device", default="cpu", help="where the tensors lie (default: cpu)")
    add("--backend", help="the backend to time (default: the device's)")
    add(
        "--peer",
        action="append",
        choices=["torch", "numpy", "compile"],
        help="beside torch; may be repeated (default: numpy)",
    )
    add("--threads", type=_positive, help="for both torch and us (default: torch's)")
    add(
        "--elements",
        type=_positive,
        default=cases.ELEMENTS,
        help="the size of a usual input (default: %(default)s)",
    )
    add("--rounds", type=_positive, default=15, help="timed runs of each (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write every figure here")
    add("--chart", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf; needs matplotlib")


def _check(arguments: argparse.Namespace) -> tuple[torch.device, Any]:
    for path in filter(None, (arguments.json, arguments.chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: name a file in a folder that exists")
    if arguments.chart and arguments.chart.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--chart must end in .png, .svg or .pdf, got {arguments.chart}")
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--chart needs matplotlib; install the `chart` extra")
    if arguments.elements < 100:
        raise UsageError(f"--elements must be at least 100, got {arguments.elements}")
    try:
        probe = torch.ones(1, device=arguments.device)
        name = rr.plan(probe, backend=arguments.backend).backend
    except (AssertionError, ImportError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"cannot run on {arguments.device}: {str(error).splitlines()[0]}"
        ) from None
    return probe.device, next(backend for backend in rr.backends() if backend.name == name)


def _row(result: Result) -> str:
    case = result.case
    share = f"{result.ratio('read'):.0%}" if "read" in result.seconds else "-"
    ratios = [
        f"{result.ratio(peer):.2f}" if peer in result.seconds else "-"
        for peer in ("torch", "numpy", "compile")
    ]
    size, rate = f"{case.bytes / 1e6:.4g}", f"{result.gbps:.1f}"
    return _ROW.format(
        case.reduction, case.dtype_name, case.layout.name, size, rate, share, *ratios
    )


def _record(suite: str, result: Result) -> dict[str, Any]:
    case = result.case
    return {
        "suite": suite,
        "reduction": case.reduction,
        "dtype": case.dtype_name,
        "layout": case.layout.name,
        "shape": case.layout.shape,
        "order": case.layout.order,
        "dims": case.layout.dims,
        "bytes": case.bytes,
        "gbps": result.gbps,
        "seconds": result.seconds["ours"],
        **{f"{peer}_seconds": time for peer, time in result.seconds.items() if peer != "ours"},
        "ratio": result.ratio(),
    }


def run(arguments: argparse.Namespace) -> int:
    device, backend = _check(arguments)
    names = arguments.suite or DEFAULT_SUITES
    chosen = {
        name: [
            case
            for case in cases.SUITES[name](arguments.elements)
            if case.reduction in (arguments.reduction or [case.reduction])
            and case.layout.name in (arguments.layout or [case.layout.name])
        ]
        for name in names
        if name != "latency"
    }
    if not any(chosen.values()) and (chosen or arguments.chart):
        raise UsageError("no case of these suites has that --reduction and --layout")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)

    bench = Bench(device, backend.name, arguments.peer or ["numpy"], arguments.rounds)
    machine = {"backend": backend.name, "kind": backend.kind, "torch": torch.__version__}
    machine |= backend.describe(device)
    read, copy = bench.bandwidth(min(POOL_BYTES, 32 * arguments.elements))
    print(", ".join(f"{key}: {value}" for key, value in machine.items()))
    print(f"read {read:.1f} GB/s, copy {copy:.1f} GB/s")
    suites: dict[str, list[Result]] = {}
    for name, listed in chosen.items():
        if listed:
            print(
                "\n"
                + _ROW.format(
                    f"[{name}]", "", "", "MB", "GB/s", "of read", "x torch", "x NumPy", "x compile"
                )
            )
        for case in listed:
            try:
                suites.setdefault(name, []).append(bench.run(case))
            except WrongResult as error:
                print(f"wrong result: {error}")
                return 1
            print(_row(suites[name][-1]), flush=True)

    on_cpu = backend.name == "cpu"
    latencies = latency.measure(arguments.rounds) if "latency" in names and on_cpu else {}
    verdicts = list(targets.judge(suites, latencies)) if on_cpu else []
    print("".join(f"\n{name}: {value:.3g}" for name, value in latencies.items()))
    for verdict in verdicts:
        outcome = "met" if verdict.met else "MISSED"
        figures = f"{verdict.measured:.3g} (target {verdict.target:g})"
        print(f"{outcome:<7}{verdict.name}: {figures}  {verdict.case}".rstrip())

    if arguments.json:
        report = {
            "version": FORMAT_VERSION,
            "machine": machine,
            "read_gbps": read,
            "copy_gbps": copy,
            "results": [_record(name, r) for name, results in suites.items() for r in results],
            "latency": latencies,
            "targets": list(map(dataclasses.asdict, verdicts)),
        }
        arguments.json.write_text(json.dumps(report, indent=1))
    if arguments.chart:
        from reduce_runtime._bench.chart import draw

        name, threads = machine.get("device", str(device)), torch.get_num_threads()
        title = f"{name}, {threads} threads, torch {torch.__version__}"
        draw([r for results in suites.values() for r in results], title, arguments.chart)
    return 0
