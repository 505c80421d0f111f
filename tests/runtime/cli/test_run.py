"""`reduce-runtime run`, in real processes."""

import os
import subprocess
import sys

import pytest

from helpers import needs_override
from reduce_runtime.cli import main

pytestmark = needs_override

#: It prints 4.0 in our order, and not in torch's.
WITNESS = """
import sys, torch
def show(*ignored):
    print(torch.tensor([1, 2.0**24, 1, 1, -(2.0**24), 1, 1]).sum().item(), flush=True)
"""


def python(folder, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_script_keeps_its_arguments_imports_children_and_status(tmp_path):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/witness.py").write_text(WITNESS)
    (tmp_path / "my code/train.py").write_text(
        "from witness import *\n"
        "if __name__ == '__main__':\n"
        "    print(sys.argv[1:])\n"
        "    show()\n"
        "    torch.multiprocessing.spawn(show)\n"
        "    sys.exit(7)\n"
    )
    arguments = ["--audit", "-m", "a b", "--", "-h"]
    done = python(
        tmp_path,
        "-Werror::UserWarning",
        "-m",
        "reduce_runtime",
        "run",
        "my code/train.py",
        *arguments,
    )
    assert (done.returncode, done.stdout) == (7, f"{arguments}\n4.0\n4.0\n"), done.stderr
    child, parent = (part.splitlines() for part in done.stderr.strip().split("\n\n"))
    assert child[0].startswith("reduce-runtime run, spawned process")
    assert child[1].startswith("This run has the same bits on any machine with torch 2.")
    assert parent[0] == "reduce-runtime run" and "ended early, with SystemExit" in parent[1]
    assert (
        child[3:5] == parent[3:5] == ["Served with reproducible bits: 1 call", "           1  sum"]
    )


@pytest.mark.slow
def test_a_folder_runs_and_what_its_children_do_counts(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/work.py").write_text(WITNESS + "def work(): torch.igamma(*torch.ones(2))\n")
    (tmp_path / "app/__main__.py").write_text(
        "import multiprocessing, work\n"
        "child = multiprocessing.get_context('spawn').Process(target=work.work)\n"
        "child.start(), child.join()\n"
        "work.show(), exit(child.exitcode)\n"
    )
    done = python(
        tmp_path, "-m", "reduce_runtime", "run", "--allow=igammac", "--allow=igamma", "app"
    )
    assert (done.returncode, done.stdout) == (0, "4.0\n"), done.stderr
    assert "another machine: it allowed igamma" in done.stderr
    assert "another machine: in a child process, igamma ran" in done.stderr


@pytest.mark.slow
def test_a_spawned_process_imports_the_script_under_the_override(tmp_path):
    (tmp_path / "train.py").write_text(
        WITNESS + "show()\n"
        "if __name__ == '__main__':\n"
        "    torch.multiprocessing.spawn(int)\n"
        "    torch.randperm(3), (x := torch.ones(1)).igamma(x), x.igamma(x)\n"
    )
    done = python(tmp_path, "-m", "reduce_runtime", "run", "--no-strict", "train.py")
    assert (done.returncode, done.stdout) == (0, "4.0\n4.0\n"), done.stderr
    assert done.stderr.count("UserWarning: igamma") == 1
    assert "random numbers before any seed was set" in done.stderr


@pytest.mark.slow
def test_a_module_that_fails_shows_its_traceback_and_then_the_report(tmp_path):
    (tmp_path / "job.py").write_text(WITNESS + "torch.igamma(*torch.ones(2).exp())\n")
    done = python(tmp_path, "-m", "reduce_runtime", "run", "-m", "job")
    assert done.returncode == 1
    assert "job.py" in done.stderr.splitlines()[1]
    assert done.stderr.index("strict override cannot serve igamma") < done.stderr.index("1  exp")


@pytest.mark.slow
def test_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "train.py").write_text(
        WITNESS + "import os, torch.distributed as dist\n"
        "store = dist.FileStore('store', 2)\n"
        "dist.init_process_group('gloo', store=store, rank=int(os.environ['RANK']), world_size=2)\n"
        "total = torch.ones(1)\n"
        "dist.all_reduce(total)\n"
        "assert total.item() == 2\n"
        "dist.destroy_process_group()\n"
        "show()\n"
    )
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    run = ["-m", "reduce_runtime", "run", "--ops=reductions", "--audit", "train.py"]
    done = python(tmp_path, *torchrun, *run)
    assert (done.returncode, done.stdout.count("4.0")) == (0, 2), done.stderr
    assert "run, rank 0" in done.stderr and "run, rank 1" in done.stderr
    assert done.stderr.count("1  collective: allreduce_") == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a script"),
        (["--ops", "sums", __file__], "ops must be 'all' or some of reductions"),
        (["--allow", "igama", __file__], "did you mean 'igamma'"),
        ([os.path.dirname(__file__)], "with no __main__.py"),
        (["absent.py"], "'absent.py': no such file"),
        (["-m", "absent.job"], "no module named 'absent.job'"),
    ],
)
def test_a_missing_program_is_named(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["run", *arguments]) == 2
    assert cause in capsys.readouterr().err
