import pytest
import torch

from helpers import HAS_OVERRIDE
from reduce_conformance import digests
from reduce_conformance.cases import corpus
from reduce_conformance.cases.case import Case
from reduce_conformance.cases.operations import OPERATIONS
from reduce_conformance.run import checks
from reduce_conformance.run.guarded_call import Target

FIRST, SECOND = Case("sum", torch.float32, "3xr7"), Case("var", torch.float16, "r5x2")


@pytest.mark.slow
def test_no_result_has_moved_since_it_was_recorded():
    cases = corpus.cases(large=True)
    newer = [c for c in cases if OPERATIONS[c.operation].overrides or c.reduction == "exact"]
    runnable = cases if HAS_OVERRIDE else [case for case in cases if case not in newer]
    _, new, broken = digests.changes(runnable, digests.PATH)
    if not HAS_OVERRIDE:  # the cases that were left out count as gone
        gone = [line for line in broken if line.startswith("gone")]
        assert len(gone) == len(cases) - len(runnable)
        broken = [line for line in broken if line not in gone]
    assert not broken, "users' results would change"
    assert not new, "record these with `python -m reduce_conformance.digests`"


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "PATH", tmp_path / "digests.txt")
    digests.PATH.touch()

    def run(cases, *flags):
        monkeypatch.setattr(corpus, "cases", lambda large: cases)
        digests.read.cache_clear()
        return digests.main(flags)

    return run


def test_recording_adds_freely_and_drops_only_when_told(record):
    assert record([FIRST]) == record([FIRST, SECOND]) == 0
    both = digests.PATH.read_text()
    assert record([SECOND]) == 1
    assert digests.PATH.read_text() == both
    assert record([SECOND], "--allow-changes") == 0
    assert "sum/" not in digests.PATH.read_text()


def test_a_moved_digest_is_refused_and_fails_its_case(record, capsys):
    record([FIRST])
    right = digests.PATH.read_text()
    digests.PATH.write_text(right[:-9] + "00000000\n")
    assert record([FIRST]) == 1
    assert f"moved: {FIRST.id}" in capsys.readouterr().err
    assert checks.check(FIRST, Target("reference", "cpu")).failed.keys() == {"reference"}
    assert record([FIRST], "--allow-changes") == 0
    assert digests.PATH.read_text() == right
