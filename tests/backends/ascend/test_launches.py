"""Launches of every shape on the model, against the reference."""

import math
import random

import pytest
import torch

import reduce_runtime as rr
from ascend_helpers import ATLAS_A2, FINGERPRINT, check
from definitions import SUM
from helpers import assert_same_bits, values
from patterns import MATMUL, TANGLE, random_contraction, random_map
from reduce_backends.ascend.sim import SMALL_CHIP, ModelBackend
from reduce_backends.ascend.tiling import Chip
from reduce_runtime.plugin import program_for

CHIPS = [ATLAS_A2, SMALL_CHIP, Chip(1, 32 * 1024), Chip(7, 24 * 1024)]
SIZES = [1, 2, 3, 5, 7, 8, 9, 16, 31, 33, 64, 65, 127, 130, 257, 600, 1024, 2049, 9000, 20001]


def random_view(rng, shape, dtype):
    """Permuted, padded, stepped, expanded or overlapping, at any offset."""
    order, strides, reach = list(range(len(shape))), [0] * len(shape), 1
    if rng.random() < 0.4:
        rng.shuffle(order)
    for dim in reversed(order):
        awkward = [0, 1, reach + 1, reach + 8, 2 * reach, 9 * reach]
        strides[dim] = rng.choice(awkward) if rng.random() < 0.3 and reach < 9000 else reach
        reach = max(reach, strides[dim] * shape[dim])
    offset = rng.choice([0, 1, 3])
    size = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return values((size,), dtype, rng.randrange(1000)).as_strided(shape, strides, offset)


def check_random_launches(program, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        shape = [10**9]
        while math.prod(shape) > 50_000:
            shape = rng.choices(SIZES, k=rng.choice([1, 2, 2, 3, 3, 4]))
        dims = sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
        length = math.prod(shape[dim] for dim in dims)
        launch = {"index_base": rng.choice([0, 2**32 - 9, 2**50]), "spacing": rng.choice([1, 1, 3])}
        if rng.random() < 0.3:
            start, stop = sorted(rng.sample(range(length + 1), 2))
            launch |= {"start": start, "stop": stop}
            length = stop - start
        if program.consumes:
            unit = rng.choice([1, 4, 2**33])
            launch |= {"unit": unit, "count": length * unit - rng.randrange(unit)}
        inputs = [random_view(rng, shape, dtype) for dtype in program.inputs]
        check(ModelBackend(rng.choice(CHIPS)), program, inputs, dims, **launch)


PROGRAMS = {
    "sum of float32": program_for(SUM, torch.float32),
    "sum of bfloat16": program_for(SUM, torch.bfloat16),
    "bytes and halves": program_for(FINGERPRINT, torch.int8, torch.int16),
    "states": program_for(FINGERPRINT, torch.int8, torch.int16).consuming,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_random_views_ranges_and_chips(name):
    check_random_launches(PROGRAMS[name], range(150))


def test_random_maps():
    for rng in map(random.Random, range(50)):
        spacing = rng.choice([1, 1, 3])
        check(ModelBackend(rng.choice(CHIPS)), TANGLE, random_map(rng, TANGLE), [], spacing=spacing)


@pytest.mark.parametrize("program", [MATMUL, TANGLE], ids=["matmul", "any"])
def test_random_contractions(program):
    for rng in map(random.Random, range(25)):
        inputs, dims, launch = random_contraction(rng, program)
        check(ModelBackend(rng.choice(CHIPS)), program, inputs, dims, **launch)


def test_no_slice_starts_past_the_end_of_a_full_pool():
    x = values((2, 8192), torch.float16)
    check(ModelBackend(ATLAS_A2), program_for(SUM, torch.float16), [x], [1])


def test_more_axes_than_the_usual_build_has_room_for():
    x = values((2,) * 12).permute(list(range(12))[::-1])
    check(ModelBackend(), PROGRAMS["sum of float32"], [x], list(range(0, 12, 2)))


def test_strides_beyond_the_32_bit_gap_of_a_copy(tmp_path):
    far = 2**30 + 5
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(4 * (far + 40))
    memory = torch.from_file(str(tmp_path / "sparse"), shared=True, size=far + 40)
    x, out = memory.as_strided((2, 9), (far, 1)), memory.as_strided((2,), (far,), 20)
    x.copy_(values((2, 9)))
    with rr.use_backend("ascend-sim"):
        columns, rows = rr.sum(x, 0), rr.sum(x, 1, out=out)
    assert_same_bits((columns, rows), (rr.sum(x.clone(), 0), rr.sum(x.clone(), 1)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.bool])
def test_unsigned_integers_sum_exactly(dtype):
    x = values((3, 301), dtype)
    assert torch.equal(rr.sum(x, 1, backend="ascend-sim"), x.to(torch.int64).sum(1))


def test_integers_that_float32_cannot_tell_apart():
    x = torch.tensor([[2**31 - 2, 2**31 - 1, 2**31 - 1], [-(2**31), 2**24 + 1, 2**24]]).int()
    with rr.use_backend("ascend-sim"):
        assert rr.sum(x, 1).tolist() == [3 * 2**31 - 4, 2**25 + 1 - 2**31]
        assert [part.tolist() for part in rr.max(x, 1)] == [[2**31 - 1, 2**24 + 1], [1, 1]]


def test_a_thread_that_flushes_subnormals_changes_nothing():
    x = torch.ones(100, dtype=torch.int32).view(torch.float32)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        total = rr.sum(x, backend="ascend-sim")
    finally:
        torch.set_flush_denormal(False)
    assert total.view(torch.int32).item() == 100


def test_float64_is_declined():
    with pytest.raises(rr.BackendError, match=r"it has no torch\.float64"):
        rr.sum(torch.ones(3), dtype=torch.float64, backend="ascend-sim")
    inside = rr.Reduction(
        identity=0, combine=lambda a, b: a + b, dtype=torch.float64, result_dtype=torch.float32
    )
    with pytest.raises(rr.BackendError, match="float64 arithmetic"):
        rr.reduce(inside, torch.ones(3), backend="ascend-sim")


def test_a_state_too_large_for_the_buffer_is_declined():
    huge = rr.Reduction(
        identity=(0,) * 100,
        lift=lambda x: tuple(x + k for k in range(100)),
        combine=lambda a, b: tuple(map(rr.scalar.maximum, a, b)),
    )
    with pytest.raises(rr.BackendError, match=r"smallest tile takes \d+ bytes"):
        rr.reduce(huge, torch.ones(3), backend="ascend-sim")
