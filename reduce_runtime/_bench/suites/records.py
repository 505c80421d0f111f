"""Digests beside SHA-256, and a recorded training step beside a plain one."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._bench.case import Case
from reduce_runtime._bench.measure import Bench, alternate
from reduce_runtime._bench.suite import at_least, at_most, having, suite
from reduce_runtime._bench.suites.programs import classify, fine_tune, perceptron, with_adamw


def _sha256(x: Tensor) -> str:
    return hashlib.sha256(x.cpu().view(torch.uint8).numpy().data).hexdigest()


def _agrees_with_the_cpu(case: Case, arguments: Any) -> bool:
    return rr.digest(arguments[0]) == rr.digest(arguments[0].cpu(), backend="reference")


@contextlib.contextmanager
def _recording(detail: str, step: Any) -> Iterator[None]:
    """The first step also pays for starting the record."""
    with tempfile.TemporaryDirectory() as folder, rr.record(Path(folder, "a.rec"), detail=detail):
        step()
        yield


def _time_steps(bench: Bench, case: Case) -> dict[str, float]:
    step, calls = partial(case.ours, *next(bench.inputs(case))), case.details["calls"]
    context = partial(_recording, case.details["detail"], step)
    with rr.override():
        functions, inputs = {"ours": step, "unrecorded": step}, itertools.repeat(())
        return alternate(functions, inputs, bench.wait, bench.rounds, calls, context)


def _step(model: str, detail: str, program: Any, calls: int, **inputs: Any) -> Case:
    layout, details = f"{model}, detail={detail}", {"detail": detail, "calls": calls}
    inputs |= {"details": details, "timer": _time_steps}
    return Case("record", torch.float32, layout, program, {"unrecorded": program}, **inputs)


@suite(
    "records",
    "digests, and training while it is recorded; the language model needs transformers",
    at_least("digest: worst, times SHA-256", 5, having(operation=["digest"])),
    at_most("step digests, times the step", 1.05, having(layout=["SmolLM2-135M, detail=none"])),
    at_most("detail, times the step", 2, having(layout=["SmolLM2-135M, detail=all"])),
)
def _cases(bench: Bench) -> Iterator[Case]:
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.int8):
        peers, shapes = {"sha256": _sha256}, [(bench.elements,)]
        yield Case("digest", dtype, "dense", rr.digest, peers, shapes, check=_agrees_with_the_cpu)
    for detail in ("none", "all"):
        arrange = partial(perceptron, 64)
        yield _step("perceptron", detail, classify, 20, shapes=[(32, 784)], arrange=arrange)
        yield _step("SmolLM2-135M", detail, fine_tune, 1, arrange=partial(with_adamw, bench.device))
