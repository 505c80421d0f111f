"""Each fault is planted in real kernels, which the MUSA emulator then runs."""

import re

import pytest
import torch

from musa_helpers import Planted
from reduce_backends import self_test
from reduce_backends.musa.emulator import EmulatorBackend
from reduce_conformance.reference import ReferenceBackend

CPU = torch.device("cpu")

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
}


@pytest.mark.parametrize("backend", [ReferenceBackend, EmulatorBackend])
@pytest.mark.parametrize("flushing", [False, True])
def test_a_sound_device_passes(backend, flushing):
    torch.set_flush_denormal(flushing)
    try:
        assert self_test.failure(backend(), CPU) is None
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_alone(fault):
    backend = Planted(*FAULTS[fault])
    why = self_test.failure(backend, CPU)
    assert backend.planted
    assert re.fullmatch(rf"cpu fails the self-test of {fault} \([^;]*\)", why)
