"""What a run found, and the JSON file that carries it to another machine."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT, VERSION = "reduce-runtime conformance report", 1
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
        if counts["unsupported"] == len(self.results):
            return "every case is unsupported, so nothing was checked"
        if counts["fail"] and self.kind != "native":
            return f"{counts['fail']:,} of {len(self.results):,} cases failed"
        return None


@dataclass(frozen=True)
class Report:
    created: str
    #: "quick" or "full", then whatever added to it or filtered it.
    corpus: str
    #: The host, and the versions of Python and the libraries.
    environment: dict[str, str]
    runs: list[Run]


def tally(results: Iterable[Result]) -> Counter[str]:
    return Counter(result.outcome for result in results)


def to_json(report: Report) -> str:
    def filled(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {k: v for k, v in items if v is not None and (k, v) != ("failed", {})}

    content = {
        "format": FORMAT,
        "version": VERSION,
        **dataclasses.asdict(report, dict_factory=filled),
    }
    return json.dumps(content, indent=1, allow_nan=False) + "\n"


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
        return Report(created, corpus, _field(content, "environment", dict), runs)
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is damaged or is not a JSON report: {error}") from None
