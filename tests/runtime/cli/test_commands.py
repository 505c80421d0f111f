import json
import re

import pytest
import torch

import reduce_runtime as rr
from reduce_runtime._bench import cases, peers, targets
from reduce_runtime._bench.measure import Result
from reduce_runtime.cli import main

TINY = ["--elements", "3000", "--rounds", "1"]


def test_devices_gives_each_backend_and_its_reason(capsys):
    assert main(["devices"]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    for backend in rr.backends():
        assert (backend.reason or " available") in rows[backend.name]


def test_plan(capsys):
    assert main(["plan", "(32, 64, 7, 7)", "--dims", "0,2,3", "--dtype", "bfloat16"]) == 0
    rows = dict(re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines())
    assert [rows[key] for key in ("pattern", "outer", "reduce", "inner")] == [
        "RAR",
        "1",
        "1568",
        "64",
    ]
    assert int(rows["scratch bytes"]) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "2,3", "--dims", "2"], "dim 2 is out of range"),
        (["plan", "2,-3"], "negative"),
        (["plan", "2,3", "--reduction", "median"], "unknown reduction"),
        (["bench", "--device", "nowhere"], "cannot run on nowhere"),
        (["bench", "--reduction", "median"], "no case"),
        (["bench", "--json", "no/such/folder.json"], "cannot write"),
        (["bench", "--chart", "chart.doc"], "must end in"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_bench_writes_figures_and_a_chart(tmp_path):
    report, chart = tmp_path / "bench.json", tmp_path / "bench.png"
    files = ["--json", str(report), "--chart", str(chart)]
    assert main(["bench", "--suite", "sum", "--suite", "latency", *TINY, *files]) == 0
    figures = json.loads(report.read_text())
    assert (figures["version"], len(figures["results"])) == (1, 18)
    for result in figures["results"]:
        assert result["ratio"] == result["torch_seconds"] / result["seconds"]
        assert ("numpy_seconds" in result) == (result["dtype"] != "bfloat16")
    assert "import, ms" in figures["latency"]
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_bench_stops_at_a_wrong_result(monkeypatch, capsys):
    right = peers.ours
    monkeypatch.setattr(
        peers,
        "ours",
        lambda case, name: right(case, name) if name == "reference" else peers.stock(case),
    )
    assert main(["bench", "--suite", "sum", *TINY]) == 1
    assert "differs from the reference" in capsys.readouterr().out


def test_every_reduction_is_benchmarked_against_the_same_function():
    suites = [cases.SUITES[name](3000) for name in ("sum", "family", "rest")]
    one_each = {c.reduction: c for suite in suites for c in suite if c.dtype == torch.float32}
    assert len(one_each) == 22
    for case in one_each.values():
        inputs = [torch.rand(case.layout.shape) + 0.5] * (2 if case.reduction == "vecdot" else 1)
        ours = peers.ours(case, "reference")(*inputs)
        torch.testing.assert_close(ours, peers.stock(case)(*inputs), rtol=1e-4, atol=1e-4)


def test_a_slow_case_misses_its_target():
    fast, slow = list(cases.SUITES["sum"](3000))[:2]
    results = [Result(fast, {"ours": 1, "torch": 18}), Result(slow, {"ours": 2, "torch": 1})]
    mean, worst = targets.judge({"sum": results}, {})
    assert (mean.met, mean.measured) == (True, pytest.approx(3))
    assert (worst.met, worst.measured, worst.case) == (False, 0.5, str(slow))
