import pytest
import torch

import definitions
from ascend_helpers import ATLAS_A2
from definitions import SUM
from reduce_backends.ascend.sim import SMALL_CHIP, ModelBackend
from reduce_backends.ascend.tiling import tile
from reduce_kernels.ascendc.lowering import lower
from reduce_runtime.plugin import LOAD_TYPES, Launch, Reduction, program_for

FAMILY = {name: x for name, x in vars(definitions).items() if isinstance(x, Reduction)}
OF_INTEGERS = ["SUM", "PROD", "AMAX", "AMIN", "AMINMAX", "MAX", "MIN", "ANY", "ALL"]


def launch_of(shape, dims, dtype=torch.float32):
    x = torch.empty(shape, dtype=dtype, device="meta")
    return Launch.over(program_for(SUM, dtype), [x], [x.sum(dims)], dims)


@pytest.mark.parametrize("chip", [ATLAS_A2, SMALL_CHIP])
def test_every_built_in_reduction_fits_the_buffer(chip):
    pairs = [(name, torch.float16) for name in FAMILY]
    pairs += [(name, torch.complex64) for name in ("PROD", "STD_MEAN", "NORM_P")]
    pairs += [(n, d) for n in OF_INTEGERS for d in LOAD_TYPES if not d.is_floating_point]
    for name, dtype in pairs:
        program = program_for(FAMILY[name], *[dtype] * (2 if name == "VECDOT" else 1))
        assert ModelBackend(chip).unsupported(program, torch.device("cpu")) is None, name


@pytest.mark.parametrize("name", OF_INTEGERS)
def test_integers_meet_no_float_arithmetic(name):
    code = lower(program_for(FAMILY[name], torch.int32))
    assert not [x for x in code.lift.lines + code.combine.lines + code.finish.lines if "float" in x]


@pytest.mark.parametrize(
    ("shape", "dims", "columns"),
    [((10**4, 10**4), [1], False), ((10**4, 10**4), [0], True), ((50, 10**4, 200), [1], True)],
)
def test_contiguous_tiles_land_in_lane_order(shape, dims, columns):
    tiling = tile(launch_of(shape, dims), ATLAS_A2)
    assert tiling.shape.columns == columns
    assert tiling.inputs[0].direct
    assert tiling.shape.lanes >= 4096


@pytest.mark.parametrize("shape", [(3**25,), (3**20, 3), (3**15, 300)])
def test_splits_are_aligned_powers_of_two_that_fill_the_chip(shape):
    tiling = tile(launch_of(shape, [0]), ATLAS_A2)
    block, depth = tiling.split.block, tiling.shape.depth
    assert block.bit_count() == depth.bit_count() == 1
    assert depth <= block
    assert ATLAS_A2.cores <= tiling.tasks < 10 * ATLAS_A2.cores


@pytest.mark.parametrize(("shape", "dims"), [((200, 4096), [0]), ((50, 2000), [1])])
def test_tiles_narrow_so_that_every_core_has_one(shape, dims):
    assert tile(launch_of(shape, dims), ATLAS_A2).tasks >= ATLAS_A2.cores


def test_a_small_input_takes_one_launch():
    assert tile(launch_of((2, 1000), [1]), ATLAS_A2).split.blocks == 1


@pytest.mark.parametrize(("shape", "dims"), [((10**6, 3), [1]), ((10**6, 3), [0])])
def test_short_rows_are_copied_in_one_burst(shape, dims):
    (input,) = tile(launch_of(shape, dims), ATLAS_A2).inputs
    assert input.kept_in_burst
    assert input.step_in_burst
