"""`reduce-runtime gpu-check` without a GPU: on the simulator, and on stand-ins for torch.cuda."""

import contextlib
import json
import subprocess
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import reduce_runtime as rr
from reduce_backends.cuda.sim import process as interpreter
from reduce_conformance.cases import corpus
from reduce_conformance.gpu import behaviour, races, ranks, speed
from reduce_conformance.gpu.suite import PARTS, Suite
from reduce_conformance.report.results import Finding, passed
from reduce_conformance.run import runner
from reduce_conformance.run.guarded_call import Fault
from reduce_conformance.run.workers import Worker
from reduce_runtime import _private
from reduce_runtime.cli import main
from stand_ins import on_stand_in

pytest.importorskip("triton", minversion="3.6")


def suite(seconds=600):
    cpu = runner.find_backend("cpu")
    return Suite(cpu, cpu, "cpu", jobs=1, deadline=time.monotonic() + seconds)


@pytest.fixture
def few_cases(monkeypatch):
    few = corpus.select(corpus.cases(quick=True), ["sum"], ["float32"], ["*/3xr[237]/*"])
    monkeypatch.setattr(corpus, "cases", lambda quick=False, large=False, limits=None: few)
    return few


@pytest.mark.slow
def test_a_rehearsal_runs_what_needs_no_gpu_and_skips_the_rest(tmp_path, few_cases, capsys):
    path = tmp_path / "result.json"
    below = ("exact", "training", "programs", "random")
    parts = [part for part in PARTS if part not in below]
    only = [f"--only={part}" for part in parts]
    assert main(["gpu-check", "--backend=cuda-sim", "--jobs=1", f"--json={path}", *only]) == 0
    result = json.loads(path.read_text())
    assert (result["version"], result["kind"], result["passed"]) == (1, "emulation", True)
    assert result["parts"] == parts
    checks = {check["name"]: check for check in result["checks"]}
    for name in (
        "cuda-sim conformance",
        "two ranks",
        "new thread",
        "gradients",
        "override",
        "accumulator",
    ):
        assert checks[name]["outcome"] == "pass"
    for name in ("graph", "cuda-sim speed, host", "musa-sim speed, gpu", "musa-sim racecheck"):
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


@pytest.mark.slow
def test_the_training_step_has_its_recorded_digest():
    (finding,) = suite().run(["training"])
    assert (finding.outcome, len(finding.data["digests"])) == ("pass", 1), finding.detail


def on_this_process(*parts):
    """A worker process would not have the stand-in."""
    backend = runner.find_backend("cuda")
    with mock.patch.object(Worker, "call", lambda self, function, *args: function(*args)):
        findings = Suite(backend, backend, "cuda", 1, time.monotonic() + 600).run(parts)
        return {finding.name: finding for finding in findings}


@on_stand_in("cuda")
def test_the_checks_of_the_override_pass_on_a_sound_device(device):
    with mock.patch.object(behaviour, "PROGRAMS", behaviour.PROGRAMS[:1]):
        findings = on_this_process("exact", "programs")
    assert {name: f.detail for name, f in findings.items() if f.outcome != "pass"} == {}
    assert len(findings) == 4
    assert len(findings["cuda programs"].data["digests"]) == 9


@pytest.mark.slow
@on_stand_in("cuda")
def test_a_device_draws_the_recorded_random_numbers(device):
    cases = corpus.select(corpus.cases(), ["random"], ["float32"], ["random.*"])
    # An override is slow to begin, unless another is in force.
    with mock.patch.object(corpus, "cases", lambda: cases), rr.override():
        (finding,) = on_this_process("random").values()
    assert (finding.outcome, len(finding.data["digests"])) == ("pass", len(cases)), finding.detail


@on_stand_in("cuda")
@pytest.mark.parametrize("name", [check.__name__ for check in behaviour.PROGRAMS[1:]])
def test_the_checks_of_attention_pass_on_a_sound_device(device, name):
    behaviour.run(getattr(behaviour, name), "cuda", device)


@on_stand_in("cuda")
def test_the_checks_of_the_override_find_planted_faults(device):
    import stand_in

    from reduce_runtime._override.dispatch import device_arithmetic, serving

    def fails(check, message, *faults):
        with contextlib.ExitStack() as undo, pytest.raises((Fault, RuntimeError), match=message):
            for fault in faults:
                undo.enter_context(fault)
            behaviour.run(check, "cuda", device)

    patch, untested = mock.patch.object, mock.patch.dict(device_arithmetic._passed, clear=True)
    wrong = stand_in.misrounding("div")
    fails(behaviour.own_arithmetic, r"fail: (div of \w+ on cuda(, |$)){4}", wrong, untested)
    mistaken = patch(serving, "is_out_of_memory", return_value=False)
    refusing = patch(serving, "pass_on", side_effect=RuntimeError("refused"))
    fails(behaviour.out_of_memory, "refused", mistaken, refusing)
    waiting = patch(behaviour, "_attend", lambda x: [x.cpu()])
    fails(behaviour.attention_without_waiting, "synchronizing", waiting)
    stale = patch(torch.cuda.CUDAGraph, "replay"), patch(behaviour, "_attend", lambda x: [-x])
    fails(behaviour.attention_in_a_graph, "expected 0x", *stale)


def test_a_rank_that_fails_is_reported_and_its_peer_is_ended(monkeypatch):
    class OneFails(Worker):
        def call(self, function, rank, *arguments):
            return super().call(*((int, "wrong") if rank else (time.sleep, 3600)))

    monkeypatch.setattr(ranks, "Worker", OneFails)
    with pytest.raises(Fault, match="wrong"):
        ranks.check("cpu", 60)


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
        patch.setattr(_private, "cuda_sleep", lambda cycles: None)
        for name, value in {
            "Stream": lambda device: stream,
            "stream": contextlib.nullcontext,
            "device": contextlib.nullcontext,
            "synchronize": lambda device: None,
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


@pytest.mark.slow
def test_each_target_of_a_suite_is_a_finding():
    report = speed.bench("sum", "cpu", "cpu", 120, "--elements=3000", "--layout=columns")
    found = speed.findings("sum", report)
    assert [(f.outcome == "pass", f.measured) for f in found] == [
        (target["met"], target["measured"]) for target in report["targets"]
    ]
    assert found[0].data is report
    assert not passed(speed.findings("sum", report | {"targets": []}))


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
