"""The harness can fail: each faulty backend is caught, for its own fault."""

import fnmatch
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from helpers import slow_except
from reduce_conformance.cases import corpus
from reduce_conformance.cases.case import Case
from reduce_conformance.run import runner, shrink
from reduce_conformance.run.guarded_call import Fault, Target
from reduce_conformance.run.workers import Worker

pytestmark = pytest.mark.usefixtures("faulty")

#: A backend, a case that must catch it, by which check, and the most elements left by shrinking.
FAULTS = [
    ("left-to-right", "sum/float32/3xr7/cancelling/*", "bits", 4),
    ("float16-in-sequence", "sum/float16/*/cancelling/*", "bits", 301),
    ("bfloat16-in-sequence", "sum/bfloat16/*/cancelling/*", "bits", 301),
    ("folded-halves", "sum/float32/5xr301/*", "bits", 4),
    ("split-by-core", "sum/float32/2xr70001/*", "threads", 33_000),
    ("tiled-by-batch", "sum/float32/*", "batch", 4),
    ("fused-multiply-add", "scalar.float/float32/*", "bits", 1),
    ("flushed-subnormals", "sum/float32/*/special/*", "bits", 1),
    ("half-accumulator", "sum/float16/*", "error", 3),
    ("finite-identity", "amax/float32/*/special/*", "bits", 1),
    ("dropped-nan", "amax/float32/*/special/*", "error", 2),
    ("last-tie", "argmax/float32/*/ties/*", "error", 2),
    ("integers-through-float", "sum/int64/*", "error", 2),
    ("reciprocal-divide", "mean/float32/*", "bits", 3),
    ("ignored-out-strides", "sum/float32/*/out-stepped", "guards", 2),
    ("read-past-the-end", "sum/float32/3xr7/*", "bits", 1),
    ("discarded-read", "sum/float32/*/fenced", "crash", 1),
    ("write-past-the-end", "sum/float32/*", "guards", 1),
    ("scratch-in-the-input", "sum/float32/*", "guards", 1),
    ("zeros-unwritten", "sum/float32/3xr0/*", "bits", 0),
    ("true-as-255", "any/float32/*", "bits", 1),
    ("wrong-at-a-limit", "sum/float32/3xr778/*", "bits", 778),
]


@pytest.mark.parametrize(
    ("backend", "case", "check", "elements"), slow_except(FAULTS, FAULTS[0], FAULTS[-1])
)
def test_quick_catches(conform, monkeypatch, backend, case, check, elements):
    monkeypatch.setattr(runner, "_EXAMPLES", 1)
    cases = corpus.cases  # none of these faults needs the slow checks of state
    monkeypatch.setattr(corpus, "cases", lambda *a: [replace(c, stateful=False) for c in cases(*a)])
    run = conform(f"--quick --backend {backend} --reduction {re.split('[./]', case)[0]}")
    assert run.status == 1
    assert any(check in run.failures[id]["failed"] for id in fnmatch.filter(run.failures, case))

    (example,) = [result["example"] for result in run.failures.values() if "example" in result]
    assert example["elements"] <= elements
    assert example["snippet"] in run.out
    if check != "crash":
        with pytest.raises(Fault) as caught:
            exec(example["snippet"], {})
        assert str(caught.value) == example["reason"]
    exec(example["snippet"].replace(repr(backend), "'reference'"), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "case", "checks", "earlier_calls"),
    [
        ("shared-scratch", "sum/float32/7xr1001/*", "concurrency", 0),
        ("first-inputs", "sum/float32/7xr1001/*", "bits state", 1),
        ("first-outputs", "sum/float32/7xr1001/*", "bits state", 1),
        ("results-by-address", "sum/float32/7xr1001/*", "state", 1),
        ("baked-parameters", "custom.affine/*", "state", 1),
        ("upset-by-another-case", "sum/float32/3xr*/cancelling/*", "bits", 1),
    ],
)
def test_quick_catches_state_and_its_snippet_fails_in_a_fresh_process(
    conform, monkeypatch, backend, case, checks, earlier_calls
):
    monkeypatch.setattr(shrink, "_ATTEMPTS", 16)
    run = conform(f"--quick --backend {backend} --case {case}")
    (failure,) = run.failures.values()
    assert run.status == 1 and failure["failed"].keys() & checks.split(), run.out
    snippet, worker = failure["example"]["snippet"], Worker("cpu", runner.TIMEOUT)
    assert snippet.count("earlier.call(") == earlier_calls, snippet
    try:
        with pytest.raises(Fault, match="expected 0x"):
            worker.call(exec, snippet, {})
        worker.call(exec, snippet.replace(repr(backend), "'reference'"), {})
    finally:
        worker.stop()


@pytest.mark.slow
def test_a_snippet_is_a_program_that_shows_the_bits(conform):
    run = conform(
        "--backend left-to-right --case sum/complex64/5xr301/* --case sum/float64/5xr301/*"
    )
    (example,) = [result["example"] for result in run.failures.values() if "example" in result]
    ran = subprocess.run([sys.executable, "-c", example["snippet"]], capture_output=True, text=True)
    assert ran.returncode == 1
    assert fnmatch.fnmatch(ran.stderr, "*expected 0x* (*), actual 0x* (*), * ulp apart\n")


@pytest.mark.slow
def test_only_the_large_tier_catches_narrow_offsets(conform):
    assert conform("--quick --backend narrow-offsets --reduction sum").status == 0
    run = conform("--quick --large --backend narrow-offsets --dtype uint8 --case */far")
    assert run.status == 1
    assert run.failures.keys() == run.results.keys()


@pytest.mark.parametrize(
    ("backend", "check", "reason"),
    [
        ("crashing", "crash", "Segmentation fault"),
        pytest.param("hanging", "hang", "no result after 10 s", marks=pytest.mark.slow),
    ],
)
def test_a_lost_worker_fails_one_case_and_the_run_goes_on(
    conform, monkeypatch, backend, check, reason
):
    monkeypatch.setattr(runner, "_EXAMPLES", int(check == "crash"))
    run = conform(f"--quick --backend {backend} --timeout 10 --case sum/float32/*/cancelling/*")
    assert run.status == 1
    ((id, result),) = run.failures.items()
    assert id == "sum/float32/3xr7/cancelling/contiguous" != list(run.results)[-1]
    assert reason in result["failed"][check]
    if check == "crash":
        assert result["example"]["elements"] == 5


@pytest.mark.parametrize(
    ("backend", "reason"),
    [("raising", "the compiler said no"), ("falling-back", "FallbackWarning")],
)
def test_an_error_or_a_fallback_is_neither_a_pass_nor_unsupported(conform, backend, reason):
    run = conform(f"--backend {backend} --require nothing --case sum/float32/3xr1/wide/*")
    (result,) = run.results.values()
    assert (run.status, result["outcome"]) == (1, "fail")
    assert reason in result["failed"]["exception"]


@pytest.mark.slow
def test_a_worker_for_an_accelerator_starts_afresh_and_reports_a_crash():
    worker, required = Worker("cuda", runner.TIMEOUT), runner.Required.parse([])
    case = Case.parse("sum/float32/3xr7/wide/contiguous")
    try:
        assert runner.run_case(case, Target("reference", "cpu"), worker, required).outcome == "pass"
        assert "crash" in runner.run_case(case, Target("crashing", "cpu"), worker, required).failed
    finally:
        worker.stop()
