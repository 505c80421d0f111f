"""What `conform` and `gpu-check` found, and the JSON files that carry it to another machine."""

from __future__ import annotations

import dataclasses
import datetime
import json
import os
import platform
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

import reduce_runtime as rr
from reduce_runtime._catalogue import DTYPES, dtype_name

FORMAT, VERSION = "reduce-runtime conformance report", 1
GPU_FORMAT, GPU_VERSION = "reduce-runtime gpu-check", 1
DTYPE_NAMES = tuple(map(dtype_name, DTYPES))
OUTCOMES = ("pass", "fail", "unsupported")


class ReportError(Exception):
    """A file is not a report that this release can read."""


@dataclass(frozen=True)
class Example:
    """A failure, shrunk."""

    elements: int
    reason: str
    snippet: str


@dataclass(frozen=True)
class Result:
    id: str
    outcome: str
    #: Of the outputs' bits, if there were outputs.
    digest: str | None = None
    #: Against exact arithmetic, as a share of the bound.
    error: float | None = None
    #: Each check that failed, and how.
    failed: dict[str, str] = field(default_factory=dict)
    #: Why it is unsupported.
    reason: str | None = None
    example: Example | None = None

    @property
    def cell(self) -> tuple[str, str]:
        """Its reduction and dtype."""
        operation, dtype = self.id.split("/")[:2]
        return operation.partition(".")[0], dtype


@dataclass(frozen=True)
class Run:
    """One backend on one device."""

    backend: str
    #: "hardware", "emulation", "reference", or "native" for torch's own operators.
    kind: str
    device: str
    #: The device's name and the versions of its driver and libraries.
    details: dict[str, str]
    results: list[Result]
    seconds: float = 0
    #: Why the backend could not run at all.
    absent: str | None = None

    @property
    def problem(self) -> str | None:
        """Why this is no pass, or None. torch promises nothing, so it need only run."""
        counts = tally(self.results)
        if self.absent:
            return f"not available: {self.absent}"
        if not self.results:
            return "no case was selected"
        by_backend = [r for r in self.results if r.cell[0] != "exact"] or self.results
        if all(result.outcome == "unsupported" for result in by_backend):
            return "every case is unsupported, so nothing was checked"
        if counts["fail"] and self.kind != "native":
            return f"{counts['fail']:,} of {len(self.results):,} cases failed"
        return None


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


def this_environment() -> dict[str, str]:
    return {
        "reduce-runtime": rr.__version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": str(os.cpu_count()),
    }


@dataclass(frozen=True, kw_only=True)
class Report:
    created: str = field(default_factory=now)
    #: "quick" or "full", then whatever added to it or filtered it.
    corpus: str
    environment: dict[str, str] = field(default_factory=this_environment)
    runs: list[Run]


@dataclass(frozen=True)
class Finding:
    """The outcome of one check of `gpu-check`."""

    name: str
    outcome: Literal["pass", "fail", "skipped"]
    detail: str
    #: For a target, the figure and its bound.
    measured: float | None = None
    target: float | None = None
    #: What the verdict rests on: a benchmark's rows, a conformance run's cases.
    data: Any = field(default=None, repr=False)

    @classmethod
    def judged(cls, name: str, passed: bool, detail: str, **evidence: Any) -> Finding:
        return cls(name, "pass" if passed else "fail", detail, **evidence)


def passed(findings: list[Finding]) -> bool:
    """Nothing failed, and not everything was skipped."""
    return {finding.outcome for finding in findings} - {"skipped"} == {"pass"}


def tally(results: Iterable[Result | Finding]) -> Counter[str]:
    return Counter(result.outcome for result in results)


def _filled(record: Report | Finding) -> dict[str, Any]:
    """As a dict, without the fields that do not apply."""

    def keep(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {k: v for k, v in items if v is not None and (k, v) != ("failed", {})}

    return dataclasses.asdict(record, dict_factory=keep)


def to_json(report: Report) -> str:
    content = {"format": FORMAT, "version": VERSION, **_filled(report)}
    return json.dumps(content, indent=1, allow_nan=False) + "\n"


def findings_to_json(header: dict[str, Any], findings: list[Finding], complete: bool) -> str:
    content = {"format": GPU_FORMAT, "version": GPU_VERSION, **header, "complete": complete}
    content |= {"passed": complete and passed(findings), "checks": list(map(_filled, findings))}
    return json.dumps(content, indent=1) + "\n"


def _field(record: Any, name: str, kind: Any, required: bool = True) -> Any:
    if not isinstance(record, dict):
        raise ValueError(f"expected an object with {name!r}")
    value = record.get(name)
    if not isinstance(value, kind) and (required or value is not None):
        raise ValueError(f"{name!r} is missing or of the wrong type")
    return value


def _result(record: Any) -> Result:
    id, outcome = _field(record, "id", str), _field(record, "outcome", str)
    if outcome not in OUTCOMES:
        raise ValueError(f"{id} has the unknown outcome {outcome!r}")
    digest = _field(record, "digest", str, required=outcome == "pass")
    if digest is not None and (len(digest) != 16 or digest.strip("0123456789abcdef")):
        raise ValueError(f"the digest of {id} is not 16 hex digits")
    return Result(id, outcome, digest, failed=_field(record, "failed", dict, required=False) or {})


def _run(record: Any) -> Run:
    backend, kind, device = (_field(record, name, str) for name in ("backend", "kind", "device"))
    results = list(map(_result, _field(record, "results", list)))
    if len({result.id for result in results}) < len(results):
        raise ValueError(f"backend {backend!r} lists a case twice")
    absent = _field(record, "absent", str, required=False)
    return Run(backend, kind, device, _field(record, "details", dict), results, absent=absent)


def load(path: Path) -> Report:
    """As much of a report as comparing needs."""
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ReportError(f"{path} is not a report written by `reduce-runtime conform --json`")
        if (version := _field(content, "version", int)) > VERSION:
            raise ReportError(
                f"{path} has format version {version}, but this release reads up to {VERSION}; "
                "upgrade reduce-runtime"
            )
        created, corpus = (_field(content, name, str) for name in ("created", "corpus"))
        runs = list(map(_run, _field(content, "runs", list)))
        environment = _field(content, "environment", dict)
        return Report(created=created, corpus=corpus, environment=environment, runs=runs)
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is damaged or is not a JSON report: {error}") from None
