"""Testing a device's own arithmetic and conversions at their first use, and serving what fails.

These kernels replace the device's, at its dispatch key. So a call on the CPU never meets them, and
the operators that our routes call are covered too.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._ops import maps
from reduce_runtime._out_of_memory import suppress_unless_out_of_memory
from reduce_runtime._override.audit import exact, ledger
from reduce_runtime._override.dispatch import calling, serving, subnormals
from reduce_runtime._override.operators import Kernel, Operator, device_of, tensors_in
from reduce_runtime._override.routes import elementwise, ranges
from reduce_runtime._runtime.capture import is_capturing
from reduce_runtime._runtime.registry import BackendError

_ROUTES = {
    **{name: elementwise.ROUTES[name] for name in ("add", "sub", "rsub", "mul", "div")},
    "reciprocal": elementwise.prepared_route(
        partial(elementwise.prepare, "reciprocal", lambda x: 1 / x, False)
    ),
}
_CONVERSION = "conversion"
_LENGTH = 4099  # vector loops leave a tail
_EDGES = (0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan)
#: Around the least and the greatest values of the floating dtypes.
_EXPONENTS = (*range(-1074, -1019, 6), *range(-150, -123, 2), *range(-25, -12), 16, 128, 1024)

#: Whether it passed, by operator, device, and the dtypes of the operands and of a conversion.
_passed: dict[tuple[Any, ...], bool] = {}


class _Thread(threading.local):
    #: A test or a rehearsal is running, which must reach the device's own kernels.
    bypassing = False


_thread = _Thread()


def kernels(operator: Operator, keys: list[str]) -> Iterator[tuple[str, Kernel]]:
    converts = operator.qualified in ("aten::copy_", "aten::_to_copy", "aten::_foreach_copy_")
    for key in keys if converts or operator.family in _ROUTES else ():
        # Other overloads only call these. `copy_` has one kernel, which branches on the device.
        if key != "CPU" and (operator.has_kernel(key) or operator.name == "copy_"):
            make = _conversion if converts else _arithmetic
            yield key, make(operator, operator.torch_kernel(key))


def _arithmetic(operator: Operator, torch_kernel: Kernel) -> Kernel:
    name, is_exact = operator.family, exact.SOMETIMES[operator.family]
    route = _ROUTES[name]._replace(leaves=None)
    server = serving.server(operator, route, False, torch_kernel, torch_kernel)

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x := args[0], Tensor) or x.is_cpu:
            x = max(tensors_in(args, kwargs), key=lambda x: not x.is_cpu)
        test = name, x.device, x.dtype
        if _passed.get(test) or not is_exact(*args, **kwargs) or _trusts(*test):
            return torch_kernel(keyset, *args, **kwargs)
        with _bypassing():
            return ledger.with_serving(False, server, keyset, *args, **kwargs)

    return kernel


def _conversion(operator: Operator, torch_kernel: Kernel) -> Kernel:
    """It hands torch's kernel a source that needs no conversion."""

    def source(x: Any, dtype: torch.dtype | None, target: Any) -> Any:
        if dtype is None or getattr(x, "dtype", dtype) is dtype:
            return x
        if exact.may_leave_range(x, dtype) and not (ledger.thread.serving or _thread.bypassing):
            return ledger.with_serving(True, ranges.rounded, x, dtype)
        device = device_of([x], {"device": target})
        if _trusts(_CONVERSION, device, x.dtype.to_real(), dtype.to_real()):
            return x
        return ledger.with_serving(True, _convert, operator.label, x, dtype)

    def copy(keyset: Any, out: Tensor, x: Any, *args: Any) -> Any:
        return torch_kernel(keyset, out, source(x, out.dtype, out.device), *args)

    def copy_each(keyset: Any, outs: list[Tensor], xs: list[Tensor], *args: Any) -> Any:
        if len(outs) == len(xs):
            xs = [source(x, out.dtype, out.device) for x, out in zip(xs, outs, strict=True)]
        return torch_kernel(keyset, outs, xs, *args)

    def to_copy(keyset: Any, x: Tensor, **kwargs: Any) -> Any:
        return torch_kernel(keyset, source(x, kwargs.get("dtype"), kwargs.get("device")), **kwargs)

    by_name: dict[str, Kernel] = {"copy_": copy, "_foreach_copy_": copy_each, "_to_copy": to_copy}
    return by_name[operator.name]


def _convert(label: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    try:
        with _bypassing(), torch.no_grad():
            result = calling.on_device(x.device.type, maps.map, lambda x: x, x, result_dtype=dtype)
    except (BackendError, NotImplementedError, TypeError) as error:
        ledger.count_passed_on(label, str(error).partition("\n")[0].split("(): ", 1)[-1])
        return x
    ledger.count_served(label)
    return result


@contextlib.contextmanager
def _bypassing() -> Iterator[None]:
    before, _thread.bypassing = _thread.bypassing, True
    try:
        with _private.DisableTorchFunction():
            yield
    finally:
        _thread.bypassing = before


def _trusts(name: str, device: torch.device, *dtypes: torch.dtype) -> bool:
    """Whether to leave a call to the device. The report lists each one that is not."""
    test: tuple[Any, ...] = name, device, *dtypes
    if _passed.get(test) or _thread.bypassing:
        return True
    if test not in _passed:
        floats = name == "reciprocal" or any(dtype.is_floating_point for dtype in dtypes)
        if not floats or dtypes[1:] == dtypes[:1]:
            _passed[test] = True
        elif is_capturing(device):
            ledger.doubt(f"{_in_words(*test)} was captured in a graph before it could be tested")
            return True
        else:
            _passed[test] = ledger.with_serving(True, _passes, *test)
    for counts in () if _passed[test] else ledger.active:
        counts.failed_on_device[_in_words(*test)] += 1
    return _passed[test]


def _in_words(name: str, device: torch.device, *dtypes: torch.dtype) -> str:
    return f"{name} of {' to '.join(map(str, dtypes))} on {device}".replace("torch.", "")


def failures(device: torch.device) -> list[str]:
    """For `gpu-check`: the tests that the device fails, of all those on the usual dtypes."""
    floats = torch.float16, torch.bfloat16, torch.float32, torch.float64
    pairs = itertools.permutations([*floats, torch.bool, torch.int32, torch.int64], 2)
    tests: list[Any] = [(name, device, dtype) for name in _ROUTES for dtype in floats]
    tests += [(_CONVERSION, device, *pair) for pair in pairs]
    return [_in_words(*test) for test in tests if not _trusts(*test)]


def _passes(name: str, device: torch.device, *dtypes: torch.dtype) -> bool:
    """Whether each form of the operator has the CPU's bits on the device. It waits for that."""
    subnormals.keep()
    with _bypassing(), _waiting_allowed(torch.get_device_module(device)):
        x = _operands(*dtypes)
        expected = _forms(name, x, dtypes[-1])
        with suppress_unless_out_of_memory(RuntimeError):
            # As bytes, since a device without float64 would narrow it on the way.
            actual = _forms(name, x.view(torch.uint8).to(device).view(x.dtype), dtypes[-1])
            actual = [y.view(torch.uint8).cpu().view(y.dtype) for y in actual]
            return list(map(_bits, actual)) == list(map(_bits, expected))
    return False


@contextlib.contextmanager
def _waiting_allowed(module: Any) -> Iterator[None]:
    """A program may have asked torch to raise at each wait for the device."""
    with contextlib.ExitStack() as undo:
        if mode := getattr(module, "get_sync_debug_mode", int)():
            undo.callback(module.set_sync_debug_mode, mode)
            module.set_sync_debug_mode(0)
        yield


def _operands(dtype: torch.dtype, to: torch.dtype | None = None) -> Tensor:
    """Two rows. Their values have any number of bits, so every dtype meets ties."""
    rng, shape = np.random.default_rng(0), (2, _LENGTH)  # it shares no state with the program's
    whole = rng.integers(-(2**62), 2**62, shape) >> rng.integers(0, 63, shape)
    if not dtype.is_floating_point:
        return torch.from_numpy(whole).to(dtype)
    exponents = rng.choice([*_EXPONENTS, *range(-2, 3)] + [0, 1, 8] * 30, shape)
    with np.errstate(all="ignore"):
        values = np.ldexp(np.frexp(whole)[0], exponents)
    values[:, : len(_EDGES) ** 2] = np.reshape(np.meshgrid(_EDGES, _EDGES), (2, -1))
    if to is not None and not to.is_floating_point and to is not torch.bool:
        most = min(torch.iinfo(to).max // 2, torch.finfo(dtype).max)  # beyond, it is undefined
        values = np.nan_to_num(values).clip(-most * to.is_signed, most)
    return torch.from_numpy(values).to(dtype)


def _forms(name: str, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """A vendor's library may have a kernel for each."""
    if name == _CONVERSION:
        if x.is_cpu and dtype is torch.float16:
            x = x.float()  # as torch does everywhere but on Arm
        outs = [torch.empty_like(x, dtype=dtype) for _ in range(2)]
        _private.foreach_copy(outs[:1], [x])
        return [x.to(dtype), outs[0], outs[1].copy_(x)]
    function, others = getattr(torch, name), [] if name == "reciprocal" else [x[1]]
    results = [function(x[0], *others)]
    if x.is_floating_point() and name != "rsub":
        results.append(getattr(x[0].clone(), f"{name}_")(*others))
    return results + [function(x[0], 0.1) for _ in others if name != "div" and x.itemsize > 2]


def _bits(x: Tensor) -> tuple[torch.dtype, bytes]:
    """All NaNs count as one. The dtype is included, since Ascend gives float32 for float64."""
    wide = x.double().masked_fill(x.double().isnan(), np.nan) if x.is_floating_point() else x
    return x.dtype, wide.numpy().tobytes()
