import copy
import itertools
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_conformance import reference
from reduce_runtime import _cache
from reduce_runtime._accumulator import chunks as chunks_module
from reduce_runtime._accumulator.progress import rows_at_risk
from reduce_runtime._runtime.planner import aligned_blocks
from streams import CASES, TANGLE, case_id, one_shot


@pytest.fixture(params=["stacked", "separate"])
def storage(request, monkeypatch):
    """Both ways of holding states, without the large outputs that the second is for."""
    if request.param == "separate":
        monkeypatch.setattr(chunks_module, "STACKED_BYTES", -1)
    _cache.clear()
    yield
    _cache.clear()


pytestmark = pytest.mark.usefixtures("on_the_reference")


def fed(reduction, chunks, dims=0, start=0, **arguments):
    accumulator = rr.Accumulator(reduction, dims, start, **arguments)
    for chunk in chunks:
        accumulator.update(chunk)
    return accumulator


@pytest.mark.usefixtures("storage")
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_every_reduction_has_the_one_shot_bits_after_each_chunk(case):
    reduction, dtype, arguments = case
    whole = values((2, 23, 2, 3), dtype)
    if dtype.is_floating_point:
        whole[0, 9, 0, 1], whole[0, 17, 1, 2] = math.nan, math.inf
    accumulator = rr.Accumulator(reduction, (-1, 1), **arguments)
    for chunk in whole.split([3, 0, 1, 12, 7], 1):
        result = accumulator.update(chunk).result()
        expected = one_shot(reduction, whole[:, : accumulator.stop], (1, 3), **arguments)
        assert type(result) is type(expected)
        assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("reduction", "dtype", "arguments", "shape", "dims"),
    [
        ("sum", torch.float32, {}, (300_001,), None),
        ("var", torch.float32, {}, (1003, 37), 0),
        (TANGLE, torch.int32, {"salt": 3}, (3, 5003), 1),
        ("argmax", torch.float32, {}, (7, 100_000), 0),
    ],
    ids=["sum", "var", "tangle", "large outputs"],
)
def test_the_cpu_backend(reduction, dtype, arguments, shape, dims):
    whole, axis = values(shape, dtype), dims or 0
    cuts = [shape[axis] // 7, shape[axis] // 2]
    chunks = whole.tensor_split(cuts, axis)
    accumulator = fed(reduction, chunks, dims, backend="cpu", **arguments)
    assert_same_bits(accumulator.result(), one_shot(reduction, whole, dims, **arguments))


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 20), max_size=3), min_size=1, max_size=4), st.randoms())
def test_any_chunks_merged_in_any_order(lengths, random):
    whole = values((sum(map(sum, lengths)), 2), torch.int32)
    parts, start = [], 0
    for own in lengths:
        chunks = whole[start : start + sum(own)].split(own) if own else []
        parts.append(fed(TANGLE, chunks, start=start, salt=5))
        start += sum(own)
    while len(parts) > 1:
        at = random.randrange(1, len(parts))
        parts[at - 1].merge(parts.pop(at))
    assert_same_bits(parts[0].update(whole[:0]).result(), rr.reduce(TANGLE, whole, 0, salt=5))


@pytest.mark.usefixtures("storage")
def test_both_sides_go_on_after_a_merge():
    whole = values((40, 3))
    left, right = fed("sum", [whole[:5]]), fed("sum", [whole[5:23]], start=5)
    left.merge(right)
    right.update(whole[23:] * 2)
    assert_same_bits(left.update(whole[23:]).result(), rr.sum(whole, 0))
    other = torch.cat([whole[:23], whole[23:] * 2])
    assert_same_bits(fed("sum", [whole[:5]]).merge(right).result(), rr.sum(other, 0))


@pytest.mark.usefixtures("storage")
def test_a_late_start_keeps_its_place_in_the_whole():
    start = 2**40 + 3
    assert fed("argmax", [torch.eye(3)[:, :2].flip(0)[:2]], None, start).result() == start * 2 + 3
    part = values((26, 50))
    padded = torch.cat([torch.zeros(3, 50), part])
    assert_same_bits(fed("sum", part.split(9), start=start).result(), rr.sum(padded, 0))
    torch.testing.assert_close(fed("var", part.split(9), start=start).result(), part.var(0))


@pytest.mark.usefixtures("storage")
def test_chunks_of_any_layout_and_lazy_flags():
    z = values((24, 3), torch.complex64)
    a, b, c, d = z.split(6)
    chunks = [a.conj_physical().conj(), b.T.contiguous().T, c, torch._neg_view(-d)]
    assert_same_bits(fed("prod", chunks).result(), rr.prod(z, 0))
    reals = [a.conj().imag, b.real, torch.tensor(0.1).expand(5, 3)]
    assert_same_bits(fed("sum", reals).result(), rr.sum(torch.cat(reals), 0))


def test_max_of_all_dims_is_amax_and_dim_is_an_alias():
    x = values((6, 4))
    assert_same_bits(fed("max", x.split(4), None).result(), rr.max(x))
    assert_same_bits(rr.Accumulator("sum", dim=1).update(x).result(), rr.sum(x, 1))


@pytest.mark.parametrize(("shape", "dims"), [((0, 3), 0), ((4, 0), 0), ((4, 0, 2), (0, 1))])
def test_no_elements(shape, dims):
    nothing = torch.empty(shape)
    for name in ("sum", "mean", "logsumexp"):
        accumulator = copy.deepcopy(fed(name, [nothing, nothing], dims))
        assert accumulator.stop == 2 * shape[0]
        assert_same_bits(accumulator.result(), one_shot(name, nothing, dims))


def test_a_result_needs_what_the_one_shot_call_needs():
    accumulator = rr.Accumulator("amax")
    with pytest.raises(RuntimeError, match="no chunk"):
        accumulator.result()
    with pytest.raises(IndexError, match="size 0"):
        accumulator.update(torch.empty(0)).result()
    assert accumulator.update(torch.tensor([2.0])).result() == 2


def test_it_holds_one_state_per_aligned_block_and_no_chunk():
    chunk = torch.ones(1, 300_000)
    accumulator, alive = fed("sum", [chunk] * 11), weakref.ref(chunk)
    del chunk
    assert alive() is None
    held = accumulator._progress
    assert not held.stack
    sizes = [field.untyped_storage().nbytes() for block in held.separate for field in block.state]
    assert sizes == [4 * 300_000] * 3  # 11 is 8 + 2 + 1
    small = fed("sum", [torch.ones(37)] * 30)
    assert small._progress.stack.fields[0].numel() <= 2 * (37 * 30).bit_length()


def test_chunks_of_ever_new_lengths_share_their_preparation():
    whole, lengths = values((sum(range(100, 250)), 3)), list(range(100, 250))
    accumulator, updates = rr.Accumulator("var"), set()
    for chunk in whole.split(lengths):
        updates.add(accumulator.update(chunk)._progress.last_update)
    assert_same_bits(accumulator.result(), rr.var(whole, 0))
    assert len(updates) == 2


def test_rows_that_are_not_at_risk_survive_a_push():
    for origin, position, stop in itertools.combinations_with_replacement(range(26), 3):
        before = aligned_blocks(origin, position)
        rows = rows_at_risk(origin, position, stop) or slice(len(before), len(before))
        assert rows.stop == len(before)
        assert before[: rows.start] == aligned_blocks(origin, stop)[: rows.start]


@pytest.mark.usefixtures("storage")
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_at_any_launch_of_an_update_changes_nothing(monkeypatch, error):
    whole = values((30, 2))
    accumulator = fed("var", [whole[:23]])
    reduce, left = reference._reduce, [math.inf]

    def failing(*arguments):
        left[0] -= 1
        if left[0] < 0:
            raise error
        return reduce(*arguments)

    monkeypatch.setattr(reference, "_reduce", failing)
    for launches in range(6):  # three pieces and three joins
        left[0] = launches
        with pytest.raises(error):
            accumulator.update(whole[23:])
        left[0] = math.inf
        assert_same_bits(accumulator.result(), rr.var(whole[:23], 0))
    assert_same_bits(accumulator.update(whole[23:]).result(), rr.var(whole, 0))


def freed():
    tensor = torch.ones(4, 3)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.ones(2, 4), RuntimeError, r"\(\*, 3\), got .* \(\*, 4\)"),
        (lambda: torch.ones(0, 4), RuntimeError, "does not fit"),
        (lambda: torch.ones(3), RuntimeError, "does not fit"),
        (lambda: torch.ones(4, 3)[:, :2], RuntimeError, "does not fit"),
        (lambda: torch.ones(4, 3).double(), RuntimeError, "float32.*float64"),
        (lambda: torch.tensor(1.0), RuntimeError, r"value\[None\]"),
        (lambda: torch.ones(4, 3, requires_grad=True), RuntimeError, "detach"),
        (lambda: torch.ones(4, 3, device="meta"), TypeError, "meta"),
        (lambda: torch.ones(4, 3).to_sparse(), NotImplementedError, "dense"),
        (lambda: [[1.0, 2.0, 3.0]], TypeError, "must be a Tensor"),
        (freed, RuntimeError, "freed"),
    ],
)
def test_a_chunk_that_does_not_fit_is_refused(make, error, message):
    whole = values((9, 3))
    accumulator = fed("sum", [whole[:1], whole[1:5]])
    with pytest.raises(error, match=message):
        accumulator.update(make())
    assert_same_bits(accumulator.update(whole[5:]).result(), rr.sum(whole, 0))


@pytest.mark.parametrize(
    ("name", "start", "width", "arguments", "message"),
    [
        ("var", 6, 3, {}, "stops at 5 .* starts at 6, which leaves a gap"),
        ("var", 4, 3, {}, "an overlap"),
        ("std", 5, 3, {}, "expected var.*got std"),
        ("var", 5, 3, {"correction": 0}, "correction=0"),
        ("var", 5, 2, {}, r"\(\*, 2\)"),
    ],
)
def test_an_accumulator_that_does_not_follow_is_refused(name, start, width, arguments, message):
    x = values((5, 3))
    accumulator = fed("var", [x])
    with pytest.raises(ValueError, match=message):
        accumulator.merge(fed(name, [x[:, :width]], start=start, **arguments))
    assert_same_bits(accumulator.result(), rr.var(x, 0))


@pytest.mark.parametrize(
    ("reduction", "arguments", "error", "message"),
    [
        ("median", {}, ValueError, "median"),
        (torch.sum, {}, TypeError, "a name"),
        ("sum", {"start": -1}, ValueError, "start"),
        ("sum", {"start": 1.0}, TypeError, "start"),
        ("sum", {"dims": (0.0,)}, TypeError, "dims"),
        ("sum", {"keepdim": 1}, TypeError, "keepdim"),
        ("sum", {"where": True}, TypeError, "where"),
        ("sum", {"backend": "abacus"}, ValueError, "abacus"),
        ("amax", {"dtype": torch.float64}, TypeError, "no dtype"),
        ("vector_norm", {"ord": "fro"}, TypeError, "ord"),
        (TANGLE, {}, TypeError, "salt"),
    ],
)
def test_bad_arguments_fail_before_the_first_chunk(reduction, arguments, error, message):
    with pytest.raises(error, match=message):
        rr.Accumulator(reduction, **arguments)


def test_autograd_modes_and_default_devices_do_not_matter():
    whole = values((12, 2))
    accumulator = rr.Accumulator("sum")
    with torch.inference_mode():
        accumulator.update(whole[:9].clone())
    with torch.no_grad():
        accumulator.update(torch.nn.Parameter(whole[9:10]))
    with torch.device("meta"):
        result = copy.copy(accumulator.update(whole[10:])).result()
    assert not result.requires_grad
    assert_same_bits(result, rr.sum(whole, 0))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))]
)
def test_a_copy_goes_its_own_way(clone):
    whole = values((16, 2))
    original = fed("var", [whole[:11]], correction=0, keepdim=True)
    assert_same_bits(
        clone(original).update(whole[11:]).result(), rr.var(whole, 0, correction=0, keepdim=True)
    )
    assert_same_bits(original.result(), rr.var(whole[:11], 0, correction=0, keepdim=True))


WEIGHTED_MEAN = rr.Reduction(
    identity=(0, 0),
    lift=lambda x, weight: (x * weight, weight),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    finish=lambda state: state[0] / state[1],
)
CUTS = [3, 0, 1, 9, 2, 8]


@pytest.mark.usefixtures("storage")
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_several_inputs_broadcast_and_survive_a_checkpoint_and_a_merge(backend):
    x, z = values((23, 3, 2)), values((23, 3, 2), torch.complex64)
    for reduction, inputs, dims, arguments in [
        (WEIGHTED_MEAN, (x, values((23, 1, 1), torch.float64)), 0, {}),
        (WEIGHTED_MEAN, (x[:, :1], x.flip(0)), (0, 2), {}),
        ("vecdot", (z.conj(), z.flip(0)), 0, {}),
        ("vecdot", (x.half(), x), (0, 1), {"dtype": torch.float64}),
    ]:
        left, right = (rr.Accumulator(reduction, dims, at, **arguments) for at in (0, 13))
        for k, chunk in enumerate(zip(*(each.split(CUTS) for each in inputs), strict=True)):
            with rr.use_backend(backend):
                left.update(*chunk) if k < 4 else right.update(chunk)
        if reduction == "vecdot":
            expected = rr.vecdot(*inputs, dim=dims, **arguments)
        else:
            expected = rr.reduce(reduction, inputs, dims)
        assert_same_bits(copy.copy(left).merge(right).result(), expected)
    with pytest.raises(TypeError, match="takes 2 input"):
        rr.Accumulator("vecdot").update(x)
    with pytest.raises(RuntimeError, match="one dtype"):
        rr.Accumulator("vecdot").update(x, x.half())


@pytest.mark.parametrize("case", CASES[1::2], ids=case_id)
def test_masked_chunks_give_the_bits_of_the_masked_whole(case):
    reduction, dtype, arguments = case
    whole, mask = values((23, 4, 2), dtype), values((23, 4, 2), torch.bool, seed=1)
    mask[:, 0], mask[:, 1] = False, True
    accumulator = rr.Accumulator(reduction, (0, 2), **arguments)
    for chunk, where in zip(whole.split(CUTS), mask.split(CUTS), strict=True):
        accumulator.update(chunk, where=where)
    expected = one_shot(reduction, whole, (0, 2), where=mask, **arguments)
    assert_same_bits(accumulator.result(), expected)


@pytest.mark.usefixtures("storage")
def test_masks_may_come_and_go_and_survive_a_checkpoint():
    x, weight, mask = values((3, 700)), values((700,), seed=2), values((3, 700), torch.bool)
    mask[:, :11] = mask[:, 600:] = True
    mask[:, 300:600] = mask[0, 300:600].clone()
    x[~mask] = math.nan
    accumulator = rr.Accumulator(WEIGHTED_MEAN, 1, backend="cpu")
    for cut, where in [
        (slice(11), None),
        (slice(11, 300), mask[:, 11:300]),
        (slice(300, 600), mask[0, 300:600]),
        (slice(600, 700), None),
    ]:
        accumulator = copy.copy(accumulator).update(x[:, cut], weight[cut], where=where)
    assert_same_bits(accumulator.result(), rr.reduce(WEIGHTED_MEAN, (x, weight), 1, where=mask))


def test_what_a_stream_with_masks_refuses():
    x, mask = values((5, 3)), values((5, 3), torch.bool)
    accumulator = rr.Accumulator("amax").update(x[:0], where=mask[:0])
    assert accumulator.result().tolist() == [-math.inf] * 3
    accumulator.update(x, where=mask)
    for call, error, message in [
        (lambda: accumulator.update(x, where=x), RuntimeError, "bool"),
        (lambda: accumulator.update(x[:1], where=mask), RuntimeError, "does not broadcast"),
        (lambda: accumulator.merge(fed("amax", [x], start=5)), ValueError, "cannot be merged"),
        (lambda: accumulator.scan(x), ValueError, "had a mask"),
        (lambda: rr.Accumulator("sum", 0, 5).update(x, where=mask), ValueError, "start at 0"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_same_bits(accumulator.result(), rr.amax(x, 0, where=mask))


@pytest.mark.usefixtures("storage")
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_chunks_scan_is_its_part_of_the_wholes(backend):
    for reduction, whole, arguments in [
        ("var", values((2, 23, 3)), {"correction": 0}),
        ("sum", values((2, 23), torch.complex64).conj(), {}),
        (TANGLE, values((2, 23), torch.int32), {"salt": 3}),
    ]:
        accumulator = rr.Accumulator(reduction, 1, backend=backend, **arguments)
        for chunk in whole.split(CUTS, 1):
            start, scanned = accumulator.stop, accumulator.scan(chunk)
            for k in range(chunk.shape[1]):
                expected = one_shot(reduction, whole[:, : start + k + 1], 1, **arguments)
                parts = [x[:, k] for x in scanned] if reduction is TANGLE else scanned[:, k]
                assert_same_bits(parts, expected)
        assert_same_bits(accumulator.result(), expected)
    for refusing, message in [
        (rr.Accumulator("sum", None), "one dim"),
        (fed("sum", [], start=1), "at 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            refusing.scan(torch.ones(2, 2))


@pytest.mark.filterwarnings("error")
def test_arrays_go_in_and_come_out():
    whole = values((23, 3))
    array, accumulator = whole.numpy().copy(), rr.Accumulator("var_mean", dtype=torch.float64)
    array.flags.writeable = False
    accumulator.update(array[:5]).update(array[5:9].astype(">f4"))
    assert isinstance(accumulator.scan(array[9:11])[0], np.ndarray)
    accumulator.update(array[::-1].copy()[::-1][11:], where=np.array(True))
    results = copy.copy(accumulator).result()
    assert_same_bits(map(torch.from_numpy, results), rr.var_mean(whole, 0, dtype=torch.float64))
