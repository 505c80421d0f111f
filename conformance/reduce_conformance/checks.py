"""Judging one case: bits, error and invariance."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace

import torch

from reduce_conformance import bits, digests, exact
from reduce_conformance.case import Case
from reduce_conformance.report import Result
from reduce_conformance.trial import Fault, Target, Trial, Unsupported

_Window = tuple[slice, ...]


def variations(trial: Trial, target: Target) -> Iterator[tuple[str, Trial, _Window]]:
    """Calls that must repeat the trial's bits, each with the part of the outputs that it gives."""
    shape = trial.inputs[0].shape
    kept = [size for dim, size in enumerate(shape) if dim not in trial.dims]
    if 0 not in shape and max(kept, default=1) > 1:
        last = tuple(slice(None) if d in trial.dims else slice(-1, None) for d in range(len(shape)))
        alone = replace(trial, inputs=[x[last].clone() for x in trial.inputs])
        yield "batch", alone, (slice(-1, None),) * len(kept)
    other = (
        "contiguous" if trial.layout != "contiguous" else "transposed" if shape[1:] else "stepped"
    )
    yield "layout", replace(trial, layout=other, second_guard=not trial.second_guard), ()
    if torch.device(target.device).type == "cpu":
        for threads in (1, max(os.cpu_count() or 1, 4)):
            yield "threads", replace(trial, threads=threads), ()


def _how(name: str, other: Trial) -> str:
    if name == "batch":
        return "with the last output alone"
    return f"when {other.layout}" if name == "layout" else f"on {other.threads} thread(s)"


def trials(case: Case, target: Target) -> Iterator[Trial]:
    """Every call that `check` makes."""
    trial = Trial.of(case)
    yield trial
    if case.varied:
        yield from (other for _, other, _ in variations(trial, target))


def check(case: Case, target: Target) -> Result:
    trial = Trial.of(case)
    expected = trial.expected()
    failed: dict[str, str] = {}
    digest = error = None
    if digests.moved(case, bits.digest(expected)):
        failed["reference"] = "on this machine the reference itself misses its recorded digest"
    try:
        actual = trial.run(target, expected)
        digest, error = bits.digest(actual), exact.error(trial, actual)
        if why := trial.difference(expected, actual):
            failed["bits"] = why
        if error is not None and error > 1:
            failed["error"] = f"the error against exact arithmetic is {error:.3g} times its bound"
        if case.varied or target.backend is None:
            for name, other, window in variations(trial, target):
                same = [output[window] for output in actual]
                like = [output[window] for output in expected]
                if why := trial.difference(same, other.run(target, like)):
                    failed.setdefault(name, f"{_how(name, other)}, {why}")
    except Unsupported as why:
        if digest is None:
            return Result(case.id, "unsupported", reason=str(why))
        failed["exception"] = f"it took the call, then declined a variation of it: {why}"
    except Fault as fault:
        failed[fault.check] = fault.reason
    # JSON has no infinity.
    error = error and float(f"{min(error, 1e30):.3g}")
    return Result(case.id, "fail" if failed else "pass", digest, error, failed)
