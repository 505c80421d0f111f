"""Each fault is planted in real kernels, which the MUSA emulator then runs."""

import re

import pytest
import torch

from definitions import AMAX, SUM
from musa_helpers import Planted
from reduce_backends.common import self_test
from reduce_backends.musa.sim import EmulatorBackend
from reduce_conformance.reference import ReferenceBackend
from reduce_runtime.plugin import program_for

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.float64, torch.int32, torch.int64]

FAULTS = {
    "order": (
        "  state = reduce_lanes(t, state, quad, LOADS * VECTOR, LOADS, lanes);\n"
        "  return reduce_lanes(t, state, quad, gap, 1, LOADS);",
        "  state = reduce_lanes(t, state, quad, gap, 1, LOADS);\n"
        "  return reduce_lanes(t, state, quad, LOADS * VECTOR, LOADS, lanes);",
    ),
    "contraction": ("f32 v2 = multiply(v0, v1)", "f64 v2 = f64(v0) * v1"),
    "divide": ("__fdiv_rn(a, b)", "a * (1 / b)"),
    "square root": ("__fsqrt_rn(a)", "a > 1 && a < 4 ? a / __fsqrt_rn(a) : __fsqrt_rn(a)"),
    "subnormals": ("return __fmul_rn(a, b)", "return a > 0 && a < 1e-38f ? 0 : a * b"),
    "NaN": ("(a > b) | (a != a)", "a > b"),
    "conversion": ("= f32(v", "= 1.0000001f * f32(v"),
}


def failure(backend, dtype, reduction=AMAX):
    return self_test.failure(backend, CPU, program_for(reduction, dtype))


@pytest.mark.parametrize("backend", [ReferenceBackend, EmulatorBackend])
@pytest.mark.parametrize("flushing", [False, True])
def test_a_sound_device_passes(backend, flushing):
    torch.set_flush_denormal(flushing)
    try:
        card = backend()
        assert [failure(card, dtype) for dtype in DTYPES] == [None] * 4
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_alone(fault):
    backend = Planted(*FAULTS[fault])
    why = failure(backend, torch.float32)
    assert backend.planted
    assert re.fullmatch(rf"cpu fails the torch.float32 self-test of {fault} \([^;]*\)", why)


@pytest.mark.parametrize(
    ("dtype", "old", "new", "fault"),
    [
        (torch.float64, "{ return a / b; }", "{ return f32(a / b); }", "divide"),
        (torch.int64, "i64(u64(v0) * u64(v1))", "i32(u64(v0) * u64(v1))", "integers"),
    ],
)
def test_a_fault_in_one_type_leaves_the_others_served(dtype, old, new, fault):
    backend = Planted(old, new)
    assert f"the {dtype} self-test of {fault}" in failure(backend, dtype)
    assert failure(backend, torch.int32) is None


@pytest.mark.parametrize(("tie", "kept"), [("|", "a"), ("&", "b")])
def test_zeros_in_one_order_only_rule_out_extremes(tie, kept):
    backend = Planted(f"bit_cast<T>(bit_cast<Bits>(a) {tie} bit_cast<Bits>(b))", kept)
    assert "self-test of zeros" in failure(backend, torch.float32)
    assert failure(backend, torch.float32, SUM) is None
