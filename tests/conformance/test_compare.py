import json

import pytest

from reduce_conformance.report.results import Report, Result, Run, to_json
from reduce_runtime.cli import main

A, B = "a" * 16, "b" * 16


def text(*results, backend="chip"):
    return to_json(
        Report(corpus="quick", runs=[Run(backend, "hardware", "cpu", {}, list(results))])
    )


def passed(id, digest=A):
    return Result(id, "pass", digest)


@pytest.fixture
def compare(tmp_path, capsys):
    def run(*contents, flags=()):
        paths = [tmp_path / f"machine {number}.json" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            if content is not None:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main(["compare", *flags, *map(str, paths)]), *capsys.readouterr()

    return run


@pytest.mark.slow
def test_real_reports_differ_in_exactly_the_failed_cases(conform, faulty, compare):
    runs = [
        conform(f"--quick --reduction amax --backend {b}") for b in ("reference", "dropped-nan")
    ]
    status, out, _ = compare(*(run.path.read_text() for run in runs))
    (failed,) = runs[1].failures
    assert status == 1
    assert f"1 differ:\n  {failed}  [1] " in out
    assert "1 of 2 shared cases differ" in out


def test_cases_that_one_report_lacks_are_named_but_are_no_difference(compare):
    declined = Result("second", "unsupported")
    required = Result("third", "fail", failed={"required": "it has no divide"})
    first = text(passed("both"), passed("first"), declined, required)
    status, out, _ = compare(first, text(passed("both"), passed("second"), passed("third")))
    assert status == 0
    assert "1 only in [1]:\n  first\n" in out
    assert "2 only in [2]:\n  second\n  third\n" in out


def test_three_reports_show_who_agrees(compare):
    status, out, _ = compare(text(passed("x")), text(passed("x", B)), text(passed("x")))
    assert status == 1
    assert f"x  [1] [3] {A}, [2] {B}" in out


def test_two_crashes_are_not_the_same_bits(compare):
    crashed = text(Result("x", "fail", failed={"crash": "died"}))
    assert compare(crashed, crashed)[0] == 1


def test_a_report_that_shares_nothing_is_no_agreement(compare):
    status, out, _ = compare(text(passed("x")), text(passed("x")), text(passed("y")))
    assert status == 1
    assert "[3] has no case in common" in out
    assert compare(text(passed("x")))[0] == 2


def test_long_lists_are_cut_unless_all_are_asked_for(compare):
    reports = [text(*(passed(f"case{n}", digest) for n in range(30))) for digest in (A, B)]
    assert "and 10 more" in compare(*reports)[1]
    assert "case29" in compare(*reports, flags=["--all"])[1]


def test_a_reports_text_cannot_drive_the_terminal(compare):
    report = text(passed("x"), backend="\x1b[2Jchip\ud800")
    assert r"\x1b[2Jchip\ud800" in compare(report, report)[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_on_windows_is_the_same(compare, encoding):
    clean = text(passed("x"))
    assert compare(clean, clean.replace("\n", "\r\n").encode(encoding))[0] == 0


GOOD = text(passed("x"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("", "damaged"),
        (GOOD[:-40], "damaged"),
        (b"\x89PNG\xff", "damaged"),
        ("[" * 100_000, "damaged"),
        ("[]", "not a report"),
        (json.dumps(json.loads(GOOD) | {"version": 2, "runs": 0}), "version 2, but this release"),
        (json.dumps(json.loads(GOOD) | {"runs": [3]}), "damaged"),
        (GOOD.replace(A, A[:9]), "the digest of x"),
        (GOOD.replace('"digest"', '"digets"'), "'digest' is missing"),
        (GOOD.replace('"pass"', '"passed"'), "unknown outcome"),
        (text(passed("x"), passed("x", B)), "lists a case twice"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_file_gets_one_plain_line(compare, content, message):
    status, out, err = compare(GOOD, content)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "machine 1.json" in err
    assert message in err


def test_the_page_shows_reports_too(conform, tmp_path):
    report = conform("--backend reference --reduction digest --dtype bool").path
    assert main(["compare", str(report), str(report), "--html", str(tmp_path / "a.html")]) == 0
    assert "All 3 shared cases have the same bits." in (tmp_path / "a.html").read_text()
