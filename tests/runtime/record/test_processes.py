"""`run --record` and `run --check` in real processes, on ranks and on the stand-in devices."""

import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import recorded_program
import reduce_runtime as rr
import stand_ins
from helpers import needs_override
from reduce_runtime._record.comparison import Comparison
from reduce_runtime._record.file import Reader
from reduce_runtime._record.recorder import Options, Recording
from reduce_runtime.cli import main

pytestmark = needs_override

STORED = Path(__file__).parents[2] / "stored/files/record-v1.rec"
SCRIPT = recorded_program.__file__
RANKS = """
import sys, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

def train(rank, store, fault):
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(2):
        model(torch.full((3,), 1.0 + rank * step * fault)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()

if __name__ == "__main__":
    arguments = (f"file://{sys.argv[1]}", int(sys.argv[2]))
    torch.multiprocessing.start_processes(train, arguments, 2, start_method=sys.argv[3])
"""
CHILD = """
import multiprocessing, os, sys, torch

def train():
    torch.optim.SGD([torch.full([2], float(sys.argv[1]))]).step()

child = multiprocessing.get_context("fork").Process(target=train)
child.start(), child.join(), os._exit(0)
"""


def python(folder, *arguments, **variables):
    command, variables = [sys.executable, *map(str, arguments)], os.environ | variables
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=300
    )


def run(folder, *arguments, **variables):
    return python(folder, "-m", "reduce_runtime", "run", *arguments, **variables)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--detail", "3"], "--detail goes with"),
        (["--overwrite"], "--overwrite goes with"),
        (["--record", "a.rec", "--detail", "0"], "counted from 1"),
        (["--record", "no/a.rec"], "cannot write no/a.rec"),
        (["--record", STORED], "exists already"),
        (["--check", "a.rec"], "cannot read"),
        (["--check", SCRIPT], "not a record"),
    ],
)
def test_bad_options_are_refused_before_the_program_runs(
    arguments, cause, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main(["run", "--ops=reductions", *map(str, arguments), SCRIPT]) == 2
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_record_checks_on_another_instruction_set_and_the_report_ends_with_its_digest(tmp_path):
    done = run(tmp_path, "--check", STORED, SCRIPT, ATEN_CPU_CAPABILITY="default")
    assert not done.returncode, done.stderr
    assert done.stderr.split()[-1] == Reader(STORED).ending["digest"]


@pytest.mark.slow
def test_a_check_stops_at_a_late_difference_and_its_command_finds_the_operator(tmp_path):
    done = run(tmp_path, "--check", STORED, SCRIPT, "flip=4")
    assert done.returncode == 1 and "finished" not in done.stdout and "step 4" in done.stderr
    first, second = (x.split() for x in re.findall(r": reduce-runtime run (.*)", done.stderr))
    done = run(tmp_path, *[SCRIPT if word.endswith(".py") else word for word in first])
    assert done.stderr.split()[-1] == Reader(STORED).ending["digest"]
    done = run(tmp_path, *second)
    assert done.returncode == 1 and "linear is the first" in done.stderr, done.stderr


@pytest.mark.slow
def test_a_check_fails_if_the_program_ends_too_soon(tmp_path):
    done = run(tmp_path, "--check", STORED, SCRIPT, "steps=2")
    assert done.returncode == 1 and "this run has ended" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("backend", "operator"),
    [
        ("gelu", "gelu"),
        ("linear-back", "linear backward"),
        ("_fused_adam", "_fused_adam"),
        ("normal", "normal_"),
    ],
)
def test_the_printed_lines_repeat_the_call_at_fault(
    backend, operator, override, record, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    check = Recording(Options(record(steps=1, fused=1), None, checks=True))
    with pytest.raises(SystemExit), check, rr.use_backend(backend):
        recorded_program.train(fused=1)
    assert f"\n{operator} is at fault" in check._summary and check.steps == 0
    exec(check._summary[check._summary.index("import torch") :], {})
    wrong, right = (line.split()[1] for line in capsys.readouterr().out.splitlines())
    assert wrong != right
    if operator != "normal_":
        assert f"this run: {wrong}" in check._summary and f".rec: {right}" in check._summary


@pytest.mark.slow
def test_each_rank_has_a_file_and_none_blames_a_collective(tmp_path, compare):
    (tmp_path / "ranks.py").write_text(RANKS)
    done = run(tmp_path, "--record", "a.rec", "ranks.py", tmp_path / "1", 1, "spawn")
    assert not done.returncode and done.stderr.count("The digest of its 2 steps") == 2, done.stderr
    assert not run(tmp_path, "--check", "a.rec", "ranks.py", tmp_path / "2", 1, "fork").returncode
    assert not run(tmp_path, "--record", "b.rec", "ranks.py", tmp_path / "3", 2, "fork").returncode
    status, said = compare(tmp_path / "a.rec", tmp_path / "b.rec")
    _, first, second = re.split(r"\[1\] \S*rank\d", said)
    assert status == 1 and "at fault" not in said, said
    assert "other ranks" in first and "full is the first" in second, said
    assert compare(tmp_path / "a.rec", tmp_path / "a.rec")[0] == 0
    (tmp_path / "a.rank1.rec").unlink()
    status, said = compare(tmp_path / "a.rec", tmp_path / "a.rec")
    assert status == 2 and "a.rank1.rec" in said


def test_a_check_keeps_no_activations_and_saves_no_whole_data_set(
    override, record, tmp_path, monkeypatch
):
    def run():
        x = torch.ones(3, requires_grad=True) * 2
        storage, loss = weakref.ref(x.untyped_storage()), x.softmax(0).sum()
        del x
        loss.backward()
        assert storage() is None
        torch.nn.functional.gelu(torch.ones(100_000, 2)[:2])

    monkeypatch.chdir(tmp_path)
    check = Recording(Options(record(run), None, checks=True))
    with pytest.raises(SystemExit), check, rr.use_backend("gelu"):
        run()
    assert next(tmp_path.glob("*.pt")).stat().st_size < 10_000


@pytest.mark.slow
def test_a_check_fails_with_its_child_however_the_program_ends(tmp_path, compare):
    (tmp_path / "child.py").write_text(CHILD)
    assert not run(tmp_path, "--record", "a.rec", "child.py", 1).returncode
    assert compare(tmp_path / "a.rec", tmp_path / "a.rec")[0] == 0
    done = run(tmp_path, "--check", "a.rec", "child.py", 2)
    assert done.returncode == 1 and "did not finish: process1" in done.stderr, done.stderr


@stand_ins.on_stand_in()
def test_a_device_agrees_with_the_cpu_and_is_waited_for_once_a_step(device, tmp_path):
    import stand_in

    with rr.override():
        with rr.record(path := tmp_path / "a.rec", detail=1):
            recorded_program.train(device)
        comparison = Comparison.from_readers([Reader(STORED), Reader(path)], "ab")
        assert comparison.agrees, comparison.lines
        with stand_in.counting() as plain:
            recorded_program.train(device)
        with rr.record(path, detail="none", overwrite=True), stand_in.counting() as recorded:
            recorded_program.train(device)
    assert recorded.waits == plain.waits + 5


@stand_ins.on_stand_in("cuda")
def test_a_devices_own_kernel_is_blamed(device, tmp_path):
    import stand_in

    def record(place):
        with rr.record(tmp_path / place):
            torch.nn.Identity()((torch.arange(99.0) / 7).to(place).mul(0.1).cpu())
        return Reader(tmp_path / place)

    with stand_in.misrounding("mul"):
        lines = Comparison.from_readers([record("cpu"), record(device)], "ab").lines
    assert lines[1].startswith("mul is at fault"), lines
