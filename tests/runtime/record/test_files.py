"""A record's file: its size, its damage, and what must not be overwritten."""

import gc
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from torch import nn

import recorded_program
import reduce_runtime as rr
from helpers import needs_override
from reduce_runtime._record.file import Detail, Reader

pytestmark = [needs_override, pytest.mark.usefixtures("override")]

STORED = Path(__file__).parents[2] / "stored/files/record-v1.rec"


@pytest.fixture
def edited(tmp_path):
    def write(edit):
        (path := tmp_path / "edited.rec").write_bytes(edit(STORED.read_bytes()))
        return path

    return write


def test_a_stored_record_agrees_with_this_release(record, compare):
    status, said = compare(STORED, record(detail=1))
    assert status == 0 and "digest is" in said, said
    status, said = compare(STORED, record(detail=1, backend="layer_norm-back", steps=1))
    assert status == 1 and "layer_norm backward is at fault" in said, said


def test_a_killed_run_compares_as_far_as_it_goes_and_is_never_equal(edited, compare):
    text = STORED.read_bytes()
    for place, steps in [(b" call ", 0), (b" step 3 ", 2), (b" step 6 ", 5), (b" end ", 5)]:
        for more in (-8, 5):
            cut = edited(lambda x: x[: text.index(place) + more])  # noqa: B023
            for other in (cut, STORED):
                status, said = compare(other, cut)
                assert status == 1 and f"agree for {steps} steps" in said and "cut short" in said


def test_a_run_that_raises_is_never_equal(tmp_path, compare):
    with pytest.raises(KeyError), rr.record(path := tmp_path / "a.rec", detail=()) as recording:
        recorded_program.train(steps=1)
        raise KeyError
    status, said = compare(path, path)
    assert status == 1 and "1 step," in said and "KeyError" in said and recording.digest is None


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda x: x.replace(b"step 4 optimizer ", b"step 4 optimizer 0"), "damaged: line"),
        (lambda x: b"\n".join(y for y in x.split(b"\n") if b" step 4 " not in y), "damaged: line"),
        (lambda x: x + x, "damaged: line"),
        (lambda x: x.replace(b"record 1", b"record 2", 1), "format version 2"),
        (lambda x: x[:40], "cut short"),
        (lambda x: b"", "not a record"),
        (lambda x: x.decode().encode("utf-16"), "not a record"),
    ],
)
def test_damage_is_named(edited, compare, edit, cause):
    status, said = compare(STORED, edited(edit))
    assert status == 2 and cause in said and "edited.rec" in said, said


def test_an_editors_line_ends_are_no_damage(edited, compare):
    saved = edited(lambda x: b"\xef\xbb\xbf" + x.replace(b"\n", b"\r\n").rstrip())
    assert compare(STORED, saved)[0] == 0


def test_nothing_is_overwritten_unasked(edited, compare, tmp_path):
    path = edited(bytes)
    with pytest.raises(FileExistsError, match="overwrite=True"), rr.record(path):
        pass
    assert compare(STORED, STORED, "--html", path)[0] == 2
    assert path.read_bytes() == STORED.read_bytes()
    rank = path.rename(tmp_path / "edited.rank3.rec")
    with pytest.raises(FileExistsError, match="rank3"), rr.record(path):
        pass
    with rr.record(path, overwrite=True), pytest.raises(RuntimeError, match="already"):
        rr.record(tmp_path / "inner.rec").__enter__()
    assert Reader(path).ending["steps"] == 1 and not rank.exists()


def test_detail_takes_numbers_ranges_and_text():
    for steps, chosen in [
        *[(None, [1, 2, 3]), (7, [7]), ([2, 9], [2, 9]), (range(8, 10**15), [8, 9])],
        *[("2-3, 8-", [2, 3, 8, 9]), ("none", []), ((), []), ("all", list(range(1, 10)))],
    ]:
        assert [step for step in range(1, 10) if step in Detail(steps)] == chosen
    for steps in (0, "0-3", "3-1", "", "first", 1.5, [None], range(3), "1,,2"):
        with pytest.raises(ValueError, match="counted from 1"):
            rr.record("unused.rec", detail=steps)


@pytest.mark.parametrize("detail", ["none", "all"])
def test_memory_stays_flat_and_a_step_is_small(tmp_path, detail):
    def held_after(steps):
        for _ in range(steps):
            model(torch.ones(2))
        gc.collect()
        sys._clear_type_cache()  # it keeps a varying number of the names that torch looks up
        return tracemalloc.get_traced_memory()[0]

    model = nn.ReLU()
    with rr.record(path := tmp_path / "a.rec", detail=detail):
        held_after(20)
        tracemalloc.start()
        try:
            growth = -held_after(100) + held_after(1000)
        finally:
            tracemalloc.stop()
    assert growth < 1000 * 24  # no object is as small
    assert detail == "all" or path.stat().st_size < 1120 * 100
