"""Checkpoints and pickled accumulators that a release wrote still load."""

import pickle
from pathlib import Path

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits
from streams import CASES, ENERGY, case_id, one_shot, resumed

#: Written by release 0.1.0: for each of CASES, `{"whole": ..., "checkpoint": ...}` of rows 3 to
#: 14. Every later release must load it, so it is never written again.
VERSION_1 = Path(__file__).with_name("files") / "accumulators-v1.pt"
#: Written by the first release with version 2, for the streams in the test that reads it.
VERSION_2 = VERSION_1.with_name("accumulators-v2.pt")
#: Written by release 0.1.0: `{"whole": ..., "var": ..., "energy": ..., "fresh": ...}`.
PICKLED = VERSION_1.with_name("accumulators-v1.pickle")

pytestmark = pytest.mark.usefixtures("on_the_reference")


def test_checkpoints_of_version_1_still_load():
    cases = {case_id(case): case for case in CASES}
    stored = torch.load(VERSION_1, weights_only=True)
    assert len(stored) == 38
    for name, entry in stored.items():
        reduction, _, arguments = case = cases[name]
        expected = one_shot(reduction, entry["whole"], 0, **arguments)
        assert_same_bits(resumed(case, entry["whole"], entry["checkpoint"]), expected, name)


def test_checkpoints_of_version_2_still_load():
    stored = torch.load(VERSION_2, weights_only=True)
    x, y, mask = stored["x"], stored["y"], stored["mask"]
    for name, arguments, inputs, selected, expected in [
        ("var", {"correction": 0}, [x], None, rr.var(x, 0, correction=0)),
        ("argmax", {}, [x], mask[11:], rr.argmax(x, 0, where=mask)),
        ("vecdot", {"dtype": torch.float64}, [x, y], None, rr.vecdot(x, y, dim=0, dtype=float)),
    ]:
        assert stored[name]["version"] == 2
        accumulator = rr.Accumulator(name, **arguments)
        accumulator.load_state_dict(stored[name])
        accumulator.update([each[11:] for each in inputs], where=selected)
        assert_same_bits(accumulator.result(), expected, name)


def test_released_pickles_still_load():
    stored = pickle.loads(PICKLED.read_bytes())
    whole = stored["whole"]
    for name, expected in [
        ("var", rr.var(whole, 0, correction=0, keepdim=True)),
        ("energy", rr.reduce(ENERGY, whole, 0, scale=0.5)),
        ("fresh", rr.argmax(whole, 0)),
    ]:
        assert_same_bits(stored[name].update(whole[stored[name].stop :]).result(), expected, name)
