"""A seed is enough: `reduce-runtime run` gives one digest on every processor and device."""

import functools
import importlib.util
import os
import subprocess
import sys

import pytest

import ordinary_programs
import reduce_runtime as rr
import seeded_programs as programs
import stand_ins
from helpers import assert_same_bits, needs_override

pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, needs_override]

VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
    "OMP_NUM_THREADS",
)
SSE, AVX2 = ("default", "SSE4_2", "SSE41", "3"), ("avx2", "AVX2", "AVX2", "1")


def run(device, *arguments, machine=(), script=programs):
    program = ["-m", "reduce_runtime", "run", script.__file__, device, *arguments]
    command = [sys.executable, *program] if device == "cpu" else stand_ins.command(device, *program)
    variables = os.environ | dict(zip(VARIABLES, machine, strict=False))
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert not done.returncode and "has the same bits on any machine with" in done.stderr, (
        done.stderr
    )
    return done.stdout


@pytest.fixture(scope="module")
def expected():
    return run("cpu", machine=AVX2)


@stand_ins.needs_stand_in
def test_a_run_may_stop_on_one_machine_and_go_on_on_another(expected, tmp_path):
    assert run("cuda", "--stop", tmp_path / "saved") not in expected
    assert run("cpu", "--resume", tmp_path / "saved", machine=SSE) == expected
    run("cpu", "--stop", tmp_path / "saved", machine=SSE)
    assert run("cuda", "--resume", tmp_path / "saved") == expected


@stand_ins.needs_stand_in
def test_ordinary_programs_pass_and_give_one_digest():
    for name in ("accelerate", "diffusers", "peft"):
        if not importlib.util.find_spec(name):
            pytest.skip(f"it needs {name}")
    digests = functools.partial(run, script=ordinary_programs)
    expected = digests("cpu", machine=SSE)
    assert len(expected.splitlines()) == len(ordinary_programs.PROGRAMS)
    assert digests("cuda") == expected


def test_a_run_with_no_seed_is_told_what_to_write(tmp_path):
    (script := tmp_path / "unseeded.py").write_text("import torch; torch.randn(3)")
    command = [sys.executable, "-m", "reduce_runtime", "run", script]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert "may not have the same bits" in said and "write torch.manual_seed(0)" in said


def test_seed_rows_gives_a_sample_the_same_result_in_any_batch():
    def sample(order):
        seeds = [100 + k for k in order]
        with rr.seed_rows(seeds):
            tokens = programs.generate(model, [prompts[k] for k in order])
        with rr.seed_rows(seeds):
            return tokens, programs.diffuse(denoiser, len(order), "cpu")

    prompts = [[1, 2, 3], [4], [1, 2, 3], [5, 6, 7, 8, 9]]
    with rr.override() as handle:
        model, denoiser = programs.language_model("cpu"), programs.denoiser("cpu")
        batch = sample([0, 1, 2, 3])
        for order in ([1], [3, 0], [2, 2, 1]):
            assert_same_bits(sample(order), [x[order] for x in batch])
    assert handle.reproducible and batch[0][0].tolist() != batch[0][2].tolist()
