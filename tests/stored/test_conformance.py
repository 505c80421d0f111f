"""What was written against a release, or by one, still works. The stored files never change."""

import functools
import json
import runpy
from pathlib import Path

import pytest
import torch

from reduce_conformance import digests
from reduce_conformance.cases import corpus
from reduce_conformance.report.results import Finding, findings_to_json
from reduce_conformance.run import checks
from reduce_conformance.run.guarded_call import Target
from reduce_runtime._runtime import registry
from reduce_runtime.cli import main
from reduce_runtime.plugin import Backend

FILES = Path(__file__).with_name("files")


@pytest.mark.slow
def test_the_released_plugin_passes_every_quick_case_but_for_float64(monkeypatch):
    plugin = runpy.run_path(FILES / "plugin" / "reduce_example.py")
    installed = (*registry.backends(), *plugin["reduce_runtime_backends"]())
    monkeypatch.setattr(registry, "_installed", functools.cache(lambda: installed))
    for case in corpus.cases(quick=True):
        result = checks.check(case, Target("example", "cpu"))
        assert result.outcome == ("unsupported" if "float64" in case.id else "pass"), result


@pytest.mark.parametrize("path", sorted(FILES.glob("digests-*.txt")), ids=lambda path: path.name)
def test_released_digests_are_among_todays(path):
    """But for the cases in moved.txt, which held a wrong result. The changelog names each kind."""
    released, today = digests.read(path), digests.read(digests.PATH)
    ids = set(FILES.with_name("moved.txt").read_text().split())
    mended = {digests._key(case) for case in corpus.cases(large=True) if case.id in ids}
    assert released and released.keys() <= today.keys()
    assert {key for key in released if released[key] != today[key]} == mended & released.keys()


@pytest.mark.parametrize("path", sorted(FILES.glob("conformance-*")), ids=lambda path: path.name)
def test_a_released_report_agrees_with_todays(path, tmp_path, capsys):
    """But for a case that held a wrong result."""
    today = tmp_path / "today.json"
    for reduction, status in (("argmax", 0), ("var", 1)):
        options = ["--backend=reference", f"--reduction={reduction}", "--jobs=1", f"--json={today}"]
        assert main(["conform", "--quick", *options]) == 0
        assert main(["compare", str(path), str(today)]) == status
    assert "1 differ:\n  var/float32/19xr77/special/contiguous " in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(FILES.glob("gpu-check-*")), ids=lambda path: path.name)
def test_a_released_gpu_check_result_is_still_what_its_findings_write(path):
    result = json.loads(path.read_text())
    written = ("format", "version", "complete", "passed", "checks")
    header = {key: value for key, value in result.items() if key not in written}
    findings = [Finding(**check) for check in result["checks"]]
    assert json.loads(findings_to_json(header, findings, result["complete"])) == result


def test_a_plugin_of_version_1_is_handed_nothing_that_version_1_lacked():
    """A backend serves the whole algebra by default, so adding to it needs a new API_VERSION."""
    dtypes = (
        "bool uint8 int8 uint16 int16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
    )
    operations = (
        "arg const add sub mul div sqrt neg abs min max eq lt le and or xor not shl shr select "
        "convert bitcast"
    )
    assert Backend.dtypes == {getattr(torch, name) for name in dtypes.split()}
    assert {type.value for type in Backend.types} == {"bool", "i32", "i64", "f32", "f64", "index"}
    assert {op.value for op in Backend.ops} == set(operations.split())
