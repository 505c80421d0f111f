"""The example backend, installed as an author would, under the command and under pytest."""

import subprocess
import sys
from pathlib import Path

import pytest

from reduce_conformance.cases import corpus

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
PLUGIN = "-p reduce_conformance.pytest_plugin"


@pytest.fixture(scope="module")
def example_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("example")
    flags = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", f"--target={site}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, EXAMPLE], check=True)
    return site


def run_pytest(folder, words, *more):
    command = [sys.executable, "-m", "pytest", "-q", "-rs", *words.split(), *more]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_the_example_passes(install, example_site, conform):
    install(example_site)
    run = conform("--quick --backend example")
    assert run.status == 0, run.out
    declined = {id.split("/")[1] for id, r in run.results.items() if r["outcome"] != "pass"}
    assert declined == {"float64"}
    assert conform("--backend example --reduction stream --reduction states").status == 0


@pytest.mark.slow
def test_the_cases_run_under_pytest_beside_an_authors_own(install, example_site, tmp_path):
    install(example_site)
    (tmp_path / "test_own.py").write_text("def test_sum():\n    assert sum([1, 2]) == 3\n")
    ran = run_pytest(
        tmp_path, f"{PLUGIN} --conform example --conform-quick -k", "test_sum or 5xr301"
    )
    assert ran.returncode == 0, ran.stdout
    cases = corpus.select(corpus.cases(quick=True), ids=["*5xr301*"])
    assert f"{len(cases)} passed, 1 skipped" in ran.stdout  # less float64's, plus the author's own
    assert "unsupported: it has no torch.float64" in ran.stdout


@pytest.mark.slow
def test_under_pytest_a_failure_is_shrunk_and_a_crash_is_survived(faulty, tmp_path):
    backends = "--conform last-tie --conform crashing --conform-quick"
    ran = run_pytest(tmp_path, f"{PLUGIN} {backends} -k", "argmax or 3xr7/cancelling")
    assert "3 failed, 3 passed" in ran.stdout
    assert "trial.check(backend='last-tie', device='cpu')" in ran.stdout
    assert "the process died" in ran.stdout


@pytest.mark.slow
def test_under_pytest_an_absent_backend_is_an_error(faulty, tmp_path):
    ran = run_pytest(tmp_path, f"{PLUGIN} --conform absent")
    assert ran.returncode == pytest.ExitCode.USAGE_ERROR
    assert "no such chip" in ran.stderr


def test_the_plugin_is_not_loaded_unless_it_is_named(pytestconfig):
    assert not hasattr(pytestconfig.option, "conform")
