"""The `conform` command."""

import re
from collections import Counter

import pytest
import torch

from reduce_conformance.cases import corpus
from reduce_conformance.cases.operations import COMPOSED
from reduce_conformance.run import runner


def outcomes(run):
    return Counter(result["outcome"] for result in run.results.values())


@pytest.mark.slow
def test_cpu_passes_the_reductions_in_full_and_the_rest_quickly(conform):
    composed = {operation.name.partition(".")[0] for operation in COMPOSED}
    rows = [row for row in corpus.ROWS if row not in composed]
    run = conform(
        "--backend cpu --require everything --jobs 2", *(f"--reduction={r}" for r in rows)
    )
    assert run.status == 0, run.out
    assert outcomes(run).keys() == {"pass"}
    assert run.results.keys() >= {case.id for case in corpus.select(corpus.cases(), rows)}
    run = conform("--backend cpu --require everything --quick")
    assert run.status == 0, run.out


def test_cpu_reaches_past_32_bit_offsets(conform):
    run = conform("--backend cpu --quick --large --dtype uint8 --case *far")
    assert run.status == 0, run.out


def test_with_no_backend_named_it_checks_the_hardware_that_is_here(conform, faulty):
    run = conform("--quick --reduction amax")
    assert run.status == 0
    assert {each["kind"] for each in run.report["runs"]} == {"hardware"}
    assert "absent is not checked: no such chip" in run.out

    report, cpu = run.report, run.report["runs"][0]
    assert (report["version"], report["corpus"]) == (1, "quick --reduction amax")
    assert report["environment"]["torch"] == torch.__version__
    assert (cpu["backend"], cpu["device"]) == ("cpu", "cpu")
    assert cpu["details"]["device"]
    assert all(re.fullmatch("[0-9a-f]{16}", result["digest"]) for result in cpu["results"])
    assert re.search(r"reduction +f32\n.*\namax +ok\n", run.out)


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        ("no-float64", 0, {"pass": 4, "unsupported": 2}),
        ("no-float64 --require float64", 1, {"pass": 4, "fail": 2}),
        ("no-float64 --require sum", 1, {"pass": 4, "fail": 2}),
        ("no-float64 --require mean:float64", 0, {"pass": 4, "unsupported": 2}),
        ("no-divide", 1, {"pass": 4, "fail": 2}),
        ("no-divide --require nothing", 0, {"pass": 4, "unsupported": 2}),
        ("declining --require nothing", 1, {"unsupported": 6}),
    ],
)
def test_unsupported_fails_only_where_it_is_required(conform, faulty, words, status, expected):
    cases = "--case sum/float32/?9xr77/* --case sum/float32/5xr301/* --case sum/float64/*"
    run = conform(
        f"--quick {cases} --reduction sum --reduction mean --case mean/* --backend {words}"
    )
    assert (run.status, outcomes(run)) == (status, expected)


def test_an_absent_backend_fails_and_the_others_still_run(conform, faulty):
    run = conform("--quick --backend absent --backend reference --reduction any")
    assert run.status == 1
    assert "absent: not available: no such chip" in run.out
    assert "reference: 2 passed" in run.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--backend tpu", "unknown backend 'tpu'"),
        ("--backend cpu --case nothing/like/this", "no case matches"),
        ("--backend cpu --reduction var --dtype int8", "no case matches"),
        ("--backend cpu --device gpu", "cannot use device 'gpu'"),
        ("--device meta", "cannot use device 'meta'"),
        ("--native cuda:99", "cannot use device 'cuda:99'"),
        ("--native cpu --backend cpu", "--native runs no backend"),
        ("--require sum:float128", "cannot require 'sum:float128'"),
        ("--cases 5", "needs --seed"),
        ("--seed 1 --reduction var --dtype int8", "no case matches"),
        ("--case sum/float32/r99999x99999/wide/contiguous", "at most"),
        ("--case sum/float32/r5/wide/channels-last", "channels-last needs 2 or more dims, not 1"),
        ("--list --case sum/float32/3xr5/wide/sliced/out-channels-last", "needs 2 or more dims"),
        ("--case sum/float32/r5/wide/sliced/out-far", "far needs 1 or more dims"),
        ("--case sum/float32/3xr5/wide/sliced/out-expanded", "the layout of out must be one of"),
        ("--case sum/float32/3x5/wide/sliced", "no dim is reduced"),
        ("--case amax/float32/r0/wide/sliced", "at least one element"),
        ("--case matmul/float32/3x1x8xr1x3/wide/sliced", "cannot multiply"),
        ("--case any/* --case mean/int8/r5/wide/sliced", "the dtype of mean must be one of"),
        ("--case sum/float32/r5/narrow/sliced", "the values must be one of"),
        ("--case total/float32/r5/wide/sliced", "no operation 'total'"),
        ("--jobs 0", "--jobs must be at least 1"),
        ("--timeout nan", "--timeout"),
        ("--html no/such/folder.html", "cannot write"),
    ],
)
def test_a_mistake_is_one_line_and_runs_nothing(conform, words, message):
    run = conform(words)
    assert (run.status, run.out, run.path.exists()) == (2, "", False)
    assert message in run.err
    assert run.err.count("\n") == 1


def test_list_prints_ids_that_select_their_case(conform):
    ids = conform("--backend reference --list --reduction var --dtype float16").out.split()
    assert ids
    assert list(conform("--backend reference --case", ids[-1]).results) == ids[-1:]


@pytest.mark.slow
def test_drawn_cases_are_new_and_each_runs_again_by_its_name(conform):
    run = conform("--backend reference --seed 1 --cases 8")
    assert (run.status, len(run.results)) == (0, 8), run.out
    assert run.report["corpus"] == "drawn --seed 1 --cases 8"
    assert not run.results.keys() & {case.id for case in corpus.cases()}
    assert set(conform("--list --seed 1 --cases 8").out.split()) == run.results.keys()
    assert set(conform("--list --seed 2 --cases 8").out.split()) != run.results.keys()
    id = list(run.results)[-1]
    assert conform("--backend reference --case", id).results == {id: run.results[id]}


def test_drawn_cases_catch_a_fault(conform, faulty, monkeypatch):
    monkeypatch.setattr(runner, "_EXAMPLES", 0)
    run = conform("--backend left-to-right --seed 0 --cases 8 --reduction sum --dtype float32")
    assert (run.status, len(run.results)) == (1, 8)


def test_native_reports_where_torchs_bits_move(conform, tmp_path):
    page = tmp_path / "native.html"
    run = conform("--native cpu --quick --reduction sum --reduction argmax --html", page)
    assert run.status == 0
    assert run.report["runs"][0]["kind"] == "native"
    floats = [result for id, result in run.results.items() if id.startswith("sum/float32")]
    assert any("layout" in result.get("failed", ()) for result in floats)
    assert any(result.get("error", 0) > 0 for result in floats)
    assert not [id for id in run.failures if id.startswith(("argmax", "sum/int"))]
    assert "change with the batch, layout or threads" in run.out
    assert "Where the bits move" in page.read_text(encoding="utf-8")


def test_the_page_is_self_contained_and_shows_messages_as_text(conform, faulty, tmp_path):
    path = tmp_path / "report.html"
    backends = "--backend raising --backend no-float64 --backend absent"
    run = conform(f"--quick {backends} --case sum/float??/5xr301/* --html", path)
    page = path.read_text(encoding="utf-8")
    assert "<script>[bold]the compiler said no" in run.out
    assert "&lt;script&gt;[bold]the compiler said no" in page
    assert not re.search(r"<script|<link|src=|url\(|href=\"[^#]", page)
    assert set(re.findall('href="#(.*?)"', page)) <= set(re.findall('id="(.*?)"', page))
    for text in (
        '<td class="fail">',
        '<td class="pass">',
        '<td class="unsupported">',
        "trial.check(",
    ):
        assert text in page
