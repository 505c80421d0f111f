"""The demo's verdicts. `.ci/check-wheel` runs all of it, from the installed wheel."""

import pytest
import torch

from helpers import needs_override
from reduce_runtime.cli import demo, main


@pytest.fixture(autouse=True)
def without_the_slow_parts(monkeypatch):
    monkeypatch.setattr(demo, "_show_speed", lambda: None)
    monkeypatch.setattr(demo, "_show_model", lambda: True)


@needs_override
@pytest.mark.parametrize(
    ("moving", "status", "verdicts"),
    [("python", 0, "different the same"), ("run", 1, "the same different")],
)
def test_only_our_digests_decide_the_status(monkeypatch, capsys, moving, status, verdicts):
    def train(launcher, threads, variables):
        return f"digest {threads}" if ["python", *launcher][-1] == moving else "digest"

    monkeypatch.setattr(demo, "_train", train)
    assert main(["demo"]) == status
    assert capsys.readouterr().out.splitlines()[-1].split() == verdicts.split()


def test_a_training_run_that_fails_ends_the_demo():
    with pytest.raises(SystemExit, match="out of luck"):
        demo._train(["-c", "raise SystemExit('out of luck')"], 1, {})


def test_a_torch_without_the_override_is_named(monkeypatch, capsys):
    monkeypatch.delattr(torch.library, "get_kernel", raising=False)
    assert main(["demo"]) == 0
    assert capsys.readouterr().out.endswith(f"need torch 2.9. This is {torch.__version__}.\n")
