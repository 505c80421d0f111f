import io
from dataclasses import replace

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, bits, values
from reduce_runtime.scalar import where
from streams import CASES, case_id, one_shot, resumed

pytestmark = pytest.mark.usefixtures("on_the_reference")


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_a_stream_resumes_with_the_same_bits(case):
    reduction, dtype, arguments = case
    whole = values((21, 2), dtype)
    accumulator = rr.Accumulator(reduction, start=3, **arguments).update(whole[3:14])
    checkpoint = accumulator.state_dict()
    accumulator.update(whole[:2])
    result = resumed(case, whole, through_a_file(checkpoint))
    assert_same_bits(result, one_shot(reduction, whole, 0, **arguments))


def test_a_checkpoint_from_before_the_first_chunk():
    checkpoint = through_a_file(rr.Accumulator("argmax", start=7).state_dict())
    accumulator = rr.Accumulator("argmax")
    accumulator.load_state_dict(checkpoint)
    assert accumulator.update(torch.tensor([1, 2])).result() == 8
    with pytest.raises(ValueError, match="argmax does not fit sum"):
        rr.Accumulator("sum").load_state_dict(checkpoint)


def clipped(limit):
    return rr.Reduction(
        identity=0, lift=lambda x: where(x > limit, 0, x), combine=lambda a, b: a + b
    )


def test_a_custom_reduction_is_known_by_what_it_computes():
    x = values((9,))
    checkpoint = rr.Accumulator(clipped(1000.0)).update(x).state_dict()
    respelled = replace(clipped(1000.0), name="renamed", combine=lambda a, b: b + a * 1)
    accumulator = rr.Accumulator(respelled)
    accumulator.load_state_dict(checkpoint)
    assert_same_bits(accumulator.result(), rr.reduce(clipped(1000.0), x))
    for other in (
        clipped(1001.0),
        clipped(999.0),
        replace(clipped(1000.0), lift=lambda x: where(x >= 1000, 0, x)),
        replace(clipped(1000.0), combine=lambda a, b: a - b),
        replace(clipped(1000.0), finish=lambda total: abs(total)),
        replace(clipped(1000.0), identity=1),
    ):
        with pytest.raises(ValueError, match="compute different things"):
            rr.Accumulator(other).load_state_dict(checkpoint)


def saved(name="sum", shape=(7, 3), of=torch.float32, dims=0, **arguments):
    return rr.Accumulator(name, dims, **arguments).update(values(shape, of)).state_dict()


def without_checksum(**changes):
    checkpoint = {**saved(), "version": 1, **changes}
    del checkpoint["checksum"]
    return checkpoint


def with_a_flipped_bit():
    checkpoint = saved()
    bits(checkpoint["chunks"]["states"][1][0])[2] ^= 1
    return checkpoint


def with_chunks(**changes):
    checkpoint = without_checksum()
    return {**checkpoint, "chunks": {**checkpoint["chunks"], **changes}}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved(shape=(7, 4)), r"\(\*, 4\)"),
        (lambda: saved(of=torch.float64), "float64"),
        (lambda: saved(dims=1), r"over dims \(1,\)"),
        (lambda: saved("mean"), "mean does not fit sum"),
        (lambda: saved("nansum"), "nansum does not fit sum"),
        (lambda: saved("var"), "var, correction=1.0 does not fit"),
        (lambda: saved(dtype=torch.float64), "different things"),
        (lambda: {**saved(), "version": 4}, "version 4"),
        (lambda: without_checksum(stop=8), "damaged: its states"),
        (lambda: without_checksum(version=2), "damaged: its checksum"),
        (lambda: {**saved(shape=(700, 3)), "stop": 698}, "checksum"),
        (lambda: {**saved(), "start": 8, "stop": 15}, "checksum"),
        (lambda: {**rr.Accumulator("sum").state_dict(), "start": 1, "stop": 1}, "checksum"),
        (with_a_flipped_bit, "checksum"),
        (lambda: {**with_a_flipped_bit(), "version": 1}, "checksum"),
        (lambda: {**saved(), "start": "0"}, "damaged: its start"),
        (lambda: with_chunks(states=[[torch.ones(2)]] * 3), "damaged: its states"),
        (lambda: with_chunks(states=[[torch.ones(3).half()]] * 3), "damaged: its states"),
        (lambda: with_chunks(dtype="nn"), "damaged: its dtype"),
        (lambda: torch.nn.Linear(1, 1).state_dict(), "not a checkpoint"),
        (lambda: "stream.pt", "not a checkpoint"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(make, message):
    whole = values((9, 3), seed=1)
    accumulator = rr.Accumulator("sum").update(whole[:5])
    with pytest.raises(ValueError, match=message):
        accumulator.load_state_dict(make())
    assert_same_bits(accumulator.update(whole[5:]).result(), rr.sum(whole, 0))


def test_another_correction_is_another_reduction():
    with pytest.raises(ValueError, match=r"correction=100\.0 does not fit"):
        rr.Accumulator("var", correction=200).load_state_dict(saved("var", correction=100))
