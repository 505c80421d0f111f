"""Judging one case: bits, error, invariance and state."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace

import torch

from reduce_conformance import bits, digests
from reduce_conformance.cases.case import Case
from reduce_conformance.cases.operations import OPERATIONS
from reduce_conformance.cases.operations.operation import Unsupported
from reduce_conformance.report.results import Result
from reduce_conformance.run import accuracy
from reduce_conformance.run.guarded_call import Fault, Target, Trial

_Window = tuple[slice, ...]
_CALLERS = 4


def variations(trial: Trial, target: Target) -> Iterator[tuple[str, Trial, _Window]]:
    """Calls that must repeat the trial's bits, each with the part of the outputs that it gives."""
    shape, outputs = trial.shape, OPERATIONS[trial.operation].outputs
    axes = {"kept": range(len(shape)), "batched": [0], "any": []}[outputs]
    kept = [dim for dim in axes if dim not in trial.dims]
    if 0 not in shape and any(shape[dim] > 1 for dim in kept):
        last = tuple(slice(-1, None) if dim in kept else slice(None) for dim in range(len(shape)))
        alone = replace(trial, inputs=[x[last].clone() for x in trial.inputs])
        yield "batch", alone, (slice(-1, None),) * len(kept)
    other = (
        "contiguous" if trial.layout != "contiguous" else "transposed" if shape[1:] else "stepped"
    )
    yield "layout", replace(trial, layout=other, second_guard=not trial.second_guard), ()
    if torch.device(target.device).type == "cpu":
        for threads in (1, max(os.cpu_count() or 1, 4)):
            yield "threads", replace(trial, threads=threads), ()


def _describe(name: str, other: Trial) -> str:
    if name == "batch":
        return "with the last output alone"
    return f"when {other.layout}" if name == "layout" else f"on {other.threads} thread(s)"


def _later_calls(case: Case) -> Iterator[tuple[Case, Trial]]:
    """Calls that a backend gets wrong if it remembers addresses, values or parameters."""
    other = replace(case, values="wide" if case.values == "moderate" else "moderate")
    yield other, Trial.from_case(other)
    if "far" not in (case.layout, case.out):
        yield case, replace(Trial.from_case(case), same_memory=True)
    if sibling := OPERATIONS[case.operation].sibling:
        other = replace(case, operation=sibling)
        yield other, Trial.from_case(other)


def trials(case: Case, target: Target) -> Iterator[tuple[Case, Trial]]:
    """Every call that `check` makes, in order, each with the case that its values come from."""
    trial = Trial.from_case(case)
    if case.stateful:
        yield case, replace(trial, callers=_CALLERS)
    yield case, trial
    if case.stateful:
        yield from _later_calls(case)
    if case.varied:
        yield from ((case, other) for _, other, _ in variations(trial, target))


def check(case: Case, target: Target) -> Result:
    trial = Trial.from_case(case)
    try:
        expected = trial.expected()
    except Unsupported as declined:
        return Result(case.id, "unsupported", reason=str(declined))
    failed: dict[str, str] = {}
    digest = error = None
    stateful = case.stateful and target.backend is not None
    if case.fixed and digests.moved(case, bits.digest(expected)):
        failed["reference"] = "on this machine the reference itself misses its recorded digest"
    try:
        if stateful:  # first, so that the threads also prepare the kernel at once
            try:
                replace(trial, callers=_CALLERS).run(target, expected)
            except Fault as fault:
                failed["concurrency"] = fault.reason
        actual = trial.run(target, expected)
        digest, error = bits.digest(actual), accuracy.error(trial, actual)
        if why := trial.difference(expected, actual):
            failed["bits"] = why
        if error is not None and error > 1:
            failed["error"] = f"the error against exact arithmetic is {error:.3g} times its bound"
        for _, later in _later_calls(case) if stateful and "bits" not in failed else ():
            wanted = later.expected()
            if why := later.difference(wanted, later.run(target, wanted)):
                failed.setdefault("state", f"in a later call, {why}")
        if case.varied or target.backend is None:
            for name, other, window in variations(trial, target):
                same = [output[window] for output in actual]
                like = [output[window] for output in expected]
                if why := trial.difference(same, other.run(target, like)):
                    failed.setdefault(name, f"{_describe(name, other)}, {why}")
    except Unsupported as declined:
        if digest is None:
            return Result(case.id, "unsupported", reason=str(declined))
        failed["exception"] = f"it took the call, then declined a variation of it: {declined}"
    except Fault as fault:
        failed[fault.check] = fault.reason
    if failed.keys() & {"bits", "state"}:
        failed.pop("concurrency", None)  # it is wrong on one thread too
    # JSON has no infinity.
    error = error and float(f"{min(error, 1e30):.3g}")
    return Result(case.id, "fail" if failed else "pass", digest, error, failed)
