"""A device's own arithmetic is tested at its first use, and served if it fails."""

import contextlib
import sys
from unittest import mock

import pytest
import torch

import reduce_runtime as rr
from helpers import HAS_OVERRIDE, assert_same_bits, values
from stand_ins import on_stand_in

if not HAS_OVERRIDE:
    pytest.skip("override() needs a newer torch", allow_module_level=True)

from reduce_runtime._override.dispatch import device_arithmetic
from reduce_runtime._runtime import registry

FAULTS = ("add", "sub", "mul", "div", "reciprocal", "conversion")


@contextlib.contextmanager
def new_card(*faults):
    import stand_in

    with stand_in.misrounding(*faults), mock.patch.dict(device_arithmetic._passed, clear=True):
        yield


def failed_tests(handle):
    section = handle.report().partition("The device's own kernel failed a test")[2]
    return {line.split(None, 1)[1] for line in section.splitlines()[1:-1]}


def every_form(device, x, y):
    x, y, dtype = x.to(device), y.to(device), x.dtype
    results = [1 - x, x * 0.1, x + 3, x.T * y.T, x * y[0], torch.rsub(x, y), x - y[0, 0].cpu()]
    for name in ("add", "sub", "mul", "div", "reciprocal"):
        others = [] if name == "reciprocal" else [y]
        results.append(getattr(torch, name)(x, *others))
        results.append(getattr(torch, name)(x, *others, out=x.new_empty(0)))
        results.append(getattr(x.clone(), f"{name}_")(*others))
        results += getattr(torch, f"_foreach_{name}")([x], *[[y] for y in others])
    other = torch.float16 if dtype is torch.float32 else torch.float32
    outs = [torch.empty_like(x, dtype=other) for _ in range(2)]
    torch._foreach_copy_(outs[:1], [x])
    integers = (x.clamp(-9, 9) * 1024).long()
    results += [x.to(other), outs[0], outs[1].copy_(x[0]), x.to("cpu", other)]
    results += [x.cpu().to(device, other), (integers * 4099).to(dtype), integers.reciprocal()]
    a, b = x.clone().requires_grad_(), y.clone().requires_grad_()
    (a * b / (a - b) + a.reciprocal()).to(other).backward(y.to(other))
    return [*results, a.grad, b.grad]


@on_stand_in()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_fails_is_served_in_every_form(device, dtype):
    x, y = (values((7, 5), dtype, seed) for seed in (1, 2))
    with new_card(*FAULTS):
        unserved = every_form(device, x, y)
        with rr.override() as handle:
            expected, actual = every_form("cpu", x, y), every_form(device, x, y)
    assert not torch.equal(unserved[7].cpu(), expected[7])
    assert_same_bits([x.cpu() for x in actual], expected)
    assert [x.stride() for x in actual] == [x.stride() for x in expected]
    assert handle.reproducible, handle.report()
    name = str(dtype).removeprefix("torch.")
    assert failed_tests(handle) >= {f"{fault} of {name} on {device}:0" for fault in FAULTS[:-1]}
    assert f"conversion of int64 to {name} on {device}:0" in failed_tests(handle)


@on_stand_in("cuda")
def test_a_device_never_converts_a_float_that_the_integer_cannot_hold(device):
    import stand_in

    x = torch.tensor([torch.nan, torch.inf, -3e9, 3e9, 1e19, -1.5, 300])
    expected = {
        torch.int32: [-(2**31)] * 5 + [-1, 300],
        torch.int64: [-(2**63), -(2**63), -3 * 10**9, 3 * 10**9, -(2**63), -1, 300],
        torch.int8: [0] * 5 + [-1, 44],
        torch.uint8: [0] * 5 + [255, 44],
    }
    with rr.override() as handle:
        for dtype, integers in expected.items():
            there = x.to(device)
            with stand_in.counting() as counts:
                converted = there.to(dtype)
            assert any("where" in name for name in counts.launched)
            copied = torch.empty_like(converted).copy_(there)
            assert x.to(dtype).tolist() == converted.tolist() == copied.tolist() == integers
    assert handle.reproducible


def test_a_nan_has_no_sign():
    with rr.override() as handle:
        nan = torch.zeros(2) / torch.zeros(2)
        x = torch.cat([nan[:1], -nan[1:], torch.tensor([-0.0, -torch.inf, 1])])
        assert x.signbit().tolist() == [False, False, True, True, False]
        assert torch.ones(5).copysign(x).tolist() == [1, 1, -1, -1, 1]
        assert torch.ones(1).copysign(-torch.nan).item() == 1
        assert x.to_sparse().signbit().to_dense().tolist() == [False, False, False, True, False]
    assert handle.reproducible


@on_stand_in("cuda")
def test_what_passes_is_left_to_the_device_and_tested_once(device):
    import stand_in

    x, module = values((9,)).to(device), torch.get_device_module(device)
    with new_card("div"), rr.override() as handle:
        states = torch.get_rng_state(), module.get_rng_state()
        with stand_in.counting() as unused:
            x.new_empty(1), torch.ones(3).half() * torch.ones(3).half()
        x * x, x / x, x.half()
        with stand_in.counting() as warm:
            x * x, x / x, x.half()
        assert_same_bits((torch.get_rng_state(), module.get_rng_state()), states)
    assert (unused.launches, unused.waits) == (0, 0)
    assert (warm.launched, warm.waits) == ({"aten::mul.Tensor": 1, "div": 1, "aten::copy_": 1}, 0)
    assert (handle.served, failed_tests(handle)) == ({"div": 2}, {f"div of float32 on {device}:0"})


@on_stand_in("cuda")
def test_operators_within_our_routes_are_covered(device):
    x = torch.complex(values((33,), seed=1), values((33,), seed=2))
    with new_card("mul", "sub"), rr.override():
        assert_same_bits((x.to(device) * x.to(device)).cpu(), x * x)


@on_stand_in("cuda")
def test_what_cannot_be_served_spoils_the_verdict(device):
    x, backend = values((9,), torch.float64).to(device), registry.find(device)
    lacking = mock.patch.object(backend, "unsupported", return_value="it has no float64")
    for call in (lambda: x / x, x.float, lambda: x.to(torch.float8_e5m2)):
        with new_card("div", "conversion"), lacking:
            device_arithmetic._passed["conversion", x.device, x.dtype, torch.float8_e5m2] = False
            with rr.override(), pytest.raises(rr.BackendError, match="strict override cannot"):
                call()
            with (
                rr.override(strict=False) as handle,
                pytest.warns(UserWarning, match="float64|float8"),
            ):
                call()
        assert not handle.reproducible
        assert not handle.served
        assert len(failed_tests(handle)) == 1


@on_stand_in("npu")
def test_a_conversion_that_gives_another_dtype_is_refused(device):
    x = torch.ones(3, device=device)
    with new_card(), rr.override(), pytest.raises(rr.BackendError, match="cannot serve _to_copy"):
        x.double()


@on_stand_in("cuda")
def test_a_capture_is_not_broken_and_is_clean_only_after_a_first_call(device):
    import stand_in

    host = values((9,))
    for faults, warmed in [((), False), ((), True), (("mul",), True)]:
        x = torch.zeros(9, device=device)
        with new_card(*faults), rr.override() as handle:
            if warmed:
                x * x
            with stand_in.capturing() as graph:
                y = x * x
        x.copy_(host)
        graph.replay()
        assert_same_bits(y.cpu(), host * host)
        assert handle.reproducible == warmed
        assert ("captured in a graph before it could be tested" in handle.report()) != warmed


@on_stand_in("cuda")
def test_neither_a_ban_on_waits_nor_lack_of_memory_fails_a_sound_device(device):
    import stand_in

    x = torch.ones(9, device=device)
    with new_card(), rr.override() as handle, contextlib.ExitStack() as undo:
        with stand_in.memory_limit(1000), pytest.raises(torch.OutOfMemoryError):
            x + x
        undo.callback(torch.cuda.set_sync_debug_mode, 0)
        torch.cuda.set_sync_debug_mode("error")
        x + x
        assert torch.cuda.get_sync_debug_mode() == 2
    assert not failed_tests(handle)


@on_stand_in("cuda")
def test_a_call_on_the_cpu_never_meets_it(device):
    def files_run_by(x):
        files = set()
        sys.setprofile(lambda frame, *event: files.add(frame.f_code.co_filename))
        x * x, x.half(), x.reciprocal()
        sys.setprofile(None)
        return files

    with rr.override():
        assert device_arithmetic.__file__ in files_run_by(torch.ones(3, device=device))
        assert device_arithmetic.__file__ not in files_run_by(torch.ones(3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_its_values_would_show_ties_flushed_subnormals_and_a_divide_by_reciprocal(dtype):
    x, y = device_arithmetic._operands(dtype)
    tiny = torch.finfo(dtype).tiny
    for z in (x, x + y, x * y, x / y):
        assert ((z != 0) & (z.abs() < tiny)).any()
    assert (x / y != x * y.reciprocal())[(x / y).isfinite()].any()
    wide = device_arithmetic._operands(torch.float64, dtype)
    for exact in (wide, x.double() + y.double(), x.double() * y.double()):
        rounded = exact.to(dtype)
        mirrored = 2 * exact - rounded.double()
        assert ((mirrored.to(dtype) == mirrored) & (rounded != exact) & rounded.isfinite()).any()
