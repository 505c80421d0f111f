"""`reduce-runtime gpu-check` without a GPU: on the simulator, and on stand-ins for torch.cuda."""

import contextlib
import json
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch

from reduce_backends.cuda.worker import interpreter
from reduce_conformance import corpus, runner
from reduce_conformance.gpu import behaviour, races, speed
from reduce_conformance.gpu.findings import Finding, passed
from reduce_conformance.gpu.suite import PARTS, Suite
from reduce_conformance.trial import Fault
from reduce_runtime.cli import main

pytest.importorskip("triton", minversion="3.6")


def suite(seconds=600):
    cpu = runner.find_backend("cpu")
    return Suite(cpu, cpu, "cpu", jobs=1, deadline=time.monotonic() + seconds)


@pytest.fixture
def few_cases(monkeypatch):
    few = corpus.select(corpus.cases(quick=True), ["sum"], ["float32"], ["*/3xr[237]/*"])
    monkeypatch.setattr(corpus, "cases", lambda quick=False, large=False, limits=None: few)
    return few


def test_a_rehearsal_runs_what_needs_no_gpu_and_skips_the_rest(tmp_path, few_cases, capsys):
    path = tmp_path / "result.json"
    assert main(["gpu-check", "--backend", "cuda-sim", "--jobs", "1", "--json", str(path)]) == 0
    result = json.loads(path.read_text())
    assert (result["version"], result["kind"], result["passed"]) == (1, "emulation", True)
    assert result["parts"] == list(PARTS)
    checks = {check["name"]: check for check in result["checks"]}
    for name in ("cuda-sim conformance", "new thread", "gradients", "override", "accumulator"):
        assert checks[name]["outcome"] == "pass"
    for name in ("graph", "host time", "cuda-sim sums", "musa-sim racecheck"):
        assert checks[name]["outcome"] == "skipped"
    assert list(checks["cuda-sim conformance"]["data"]["digests"]) == [c.id for c in few_cases]
    assert "0 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--minutes", "nan"], "--minutes"),
        (["--backend", "cuda-sim", "--json", "."], "cannot write"),
        (["--backend", "cuda-sim", "--device", "gpu"], "cannot use device"),
    ],
)
def test_mistakes_are_named_before_anything_runs(arguments, message, capsys):
    assert main(["gpu-check", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_no_gpu_is_no_pass(capsys):
    assert main(["gpu-check"]) == 2
    assert "backend 'cuda' is not available" in capsys.readouterr().err


def test_skipping_everything_is_no_pass():
    skipped, good, bad = (Finding("", outcome, "") for outcome in ("skipped", "pass", "fail"))
    assert passed([skipped, good])
    assert not any(map(passed, ([], [skipped], [good, bad])))


def test_running_out_of_time_fails_the_required_cases(few_cases):
    findings = list(suite(seconds=0).run(["bits"]))
    assert [finding.outcome for finding in findings] == ["fail", "fail"]
    assert "time ran out before 3 more" in findings[0].detail


class Cuda:
    """As much of torch.cuda as the checks call. A graph records the simulator's launches."""

    def __init__(self, patch):
        self.busy, self.records, self.current, self.recording = True, True, 0, None
        launch = interpreter.run

        def run(*arguments):
            if self.recording is not None and self.records:
                self.recording.append(lambda: launch(*arguments))
            else:
                launch(*arguments)

        stream = SimpleNamespace(synchronize=lambda: None, query=lambda: not self.busy)
        patch.setattr(interpreter, "run", run)
        for name, value in {
            "Stream": lambda device: stream,
            "stream": contextlib.nullcontext,
            "device": contextlib.nullcontext,
            "synchronize": lambda device: None,
            "_sleep": lambda cycles: None,
            "CUDAGraph": SimpleNamespace,
            "graph": self.graph,
            "device_count": lambda: 2,
            "current_device": lambda: self.current,
        }.items():
            patch.setattr(torch.cuda, name, value)

    @contextlib.contextmanager
    def graph(self, graph):
        self.recording = launches = []
        yield
        self.recording, graph.replay = None, lambda: [launch() for launch in launches]


@pytest.fixture
def cuda(monkeypatch):
    return Cuda(monkeypatch)


@pytest.mark.parametrize("check", behaviour.ON_CUDA[1:], ids=lambda check: check.__name__)
def test_stream_and_graph_checks_pass_on_a_sound_device(cuda, check):
    assert isinstance(behaviour.run(check, "cuda-sim", "cpu"), str)


def test_a_call_that_waits_or_escapes_capture_is_caught(cuda):
    cuda.busy = cuda.records = False
    with pytest.raises(Fault, match="waited"):
        behaviour.run(behaviour.current_stream, "cuda-sim", "cpu")
    with pytest.raises(Fault, match="expected 0x"):
        behaviour.run(behaviour.graph, "cuda-sim", "cpu")


def test_the_backend_must_be_the_default_for_its_device():
    assert behaviour.run(behaviour.default_choice, "cpu", "cpu").endswith("runs on cpu")
    with pytest.raises(Fault, match="runs on cpu"):
        behaviour.run(behaviour.default_choice, "cuda-sim", "cpu")


def test_host_time_is_judged_by_its_slowest_layout(cuda):
    finding = speed.host_time("cpu", "cpu", side=4)
    assert finding.measured == max(times["ours"] for times in finding.data.values()) > 0
    assert (finding.outcome == "pass") == (finding.measured <= 25)


def report(*rows):
    """Each row is (dtype, layout, GB/s, speed over torch's)."""
    results = [
        {"reduction": "sum", "dtype": dtype, "layout": layout, "bytes": 2**28, "gbps": gbps}
        | {"seconds": 1.0, "torch_seconds": ratio}
        for dtype, layout, gbps, ratio in rows
    ]
    small = results[0] | {"bytes": 2**20, "gbps": 1, "torch_seconds": 0.1}
    return {"copy_gbps": 3000, "results": [*results, small]}


@pytest.mark.parametrize(("gbps", "outcome"), [(2700, "pass"), (2690, "fail")])
def test_the_slowest_large_sum_is_held_to_the_copy(gbps, outcome):
    both = report(("float32", "columns", 2900, 1), ("bfloat16", "columns", gbps, 1))
    finding = speed.judge_sums("", both, ("columns",), 0.9)
    assert (finding.outcome, finding.measured) == (outcome, gbps / 3000)
    assert speed.judge_sums("", both, ("columns", "everything"), 0.5).outcome == "fail"


@pytest.mark.parametrize(
    ("ratios", "outcomes"),
    [((0.9, 1.4), ["pass", "pass"]), ((0.89, 2), ["fail", "pass"]), ((1, 1.2), ["pass", "fail"])],
)
def test_speed_beside_torch(ratios, outcomes):
    rows = [("float32", layout, 1, ratio) for layout, ratio in zip("ab", ratios, strict=True)]
    assert [finding.outcome for finding in speed.judge_against_torch(report(*rows))] == outcomes


@pytest.mark.parametrize(
    ("finishes", "summary", "outcome"),
    [
        (True, "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", "pass"),
        (True, "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", "fail"),
        (False, "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", "fail"),
        (False, "Error: Device not supported", "skipped"),
    ],
)
def test_racecheck_passes_only_finished_work_without_hazards(
    finishes, summary, outcome, monkeypatch, capsys
):
    def sanitize(command, **options):
        assert command[-4:-2] == ["-m", races.__name__]
        if finishes:
            races._work(*command[-2:])
        return subprocess.CompletedProcess(command, 0, f"{capsys.readouterr().out}===== {summary}")

    monkeypatch.setattr(races, "_sanitizer", lambda: "compute-sanitizer")
    monkeypatch.setattr(
        races, "subprocess", SimpleNamespace(**vars(subprocess) | {"run": sanitize})
    )
    (finding,) = suite()._attempt(("", lambda name: [races.racecheck(name, "cpu", "cpu", 60)]))
    assert finding.outcome == outcome, finding.detail


def test_the_sanitizer_is_found_in_the_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/compute-sanitizer").touch(mode=0o755)
    assert races._sanitizer() == str(tmp_path / "bin/compute-sanitizer")
