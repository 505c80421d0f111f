"""One call on concrete values, in guarded memory."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance import bits
from reduce_conformance.case import OPERATIONS, Case
from reduce_conformance.layouts import place
from reduce_conformance.operations import Dims
from reduce_runtime import _registry

_UNWRITTEN = 0xA5


class Unsupported(Exception):
    """The backend declines this call."""


class Fault(Exception):
    """A call did not end in a result that could be compared."""

    def __init__(self, check: str, reason: str) -> None:
        super().__init__(check, reason)
        self.check, self.reason = check, reason

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class Target:
    """A backend on a device. With no backend, torch's own operators there."""

    backend: str | None
    device: str


def use_threads(count: int) -> None:
    if torch.get_num_threads() != count:  # on torch 2.5, setting it rebuilds a pool: 10 ms
        torch.set_num_threads(count)


def _tensors(returned: Any) -> tuple[Tensor, ...]:
    return (returned,) if isinstance(returned, Tensor) else tuple(returned)


def _guard(dtype: torch.dtype, second: bool) -> int:
    """A byte that spoils a result if it is read. What one choice cannot move, the other can."""
    if dtype == torch.bool:
        return 0 if second else 1
    if dtype.is_floating_point or dtype.is_complex:
        return 0x7B if second else 0xFF  # huge; NaN
    return 0x80 if second else 0x7F


def _quiet_nan(dtype: torch.dtype) -> Tensor:
    return rr.amax(torch.tensor(math.nan, dtype=dtype), backend="reference")


@dataclass(frozen=True, eq=False)
class Trial:
    """A call with its inputs' logical values. A failure is printed as one of these."""

    operation: str
    inputs: Sequence[Tensor]
    dims: Dims
    layout: str = "contiguous"
    out: str = "contiguous"
    # The same on every machine, and no power of two, which would hide a split by thread.
    threads: int = 3
    second_guard: bool = False

    @classmethod
    def of(cls, case: Case) -> Trial:
        second = case.reduction.startswith("nan")  # these would skip a NaN
        inputs = case.inputs()
        return cls(case.operation, inputs, case.dims, case.layout, case.out, second_guard=second)

    def expected(self) -> tuple[Tensor, ...]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # as of a variance with no degrees of freedom
            call = OPERATIONS[self.operation].call
            return _tensors(call(self.inputs, self.dims, None, "reference"))

    def run(self, target: Target, like: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The target's outputs, on the CPU. They have the shapes and dtypes of `like`."""
        threads = torch.get_num_threads()
        use_threads(self.threads)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.simplefilter("error", rr.FallbackWarning)
                if target.backend is None:
                    return self._run_native(torch.device(target.device))
                return self._run_backend(target.backend, torch.device(target.device), like)
        finally:
            use_threads(threads)

    def _placed(self, device: torch.device) -> list[Any]:
        return [
            place(x, self.layout, _guard(x.dtype, self.second_guard), device) for x in self.inputs
        ]

    def _run_native(self, device: torch.device) -> tuple[Tensor, ...]:
        native = OPERATIONS[self.operation].native
        if native is None:
            raise Unsupported("torch has no such operator")
        try:
            results = native([x.tensor for x in self._placed(device)], self.dims)
        except (RuntimeError, TypeError) as error:
            raise Unsupported(str(error).partition("\n")[0]) from None
        outputs = tuple(result.to("cpu", copy=True) for result in _tensors(results))
        # torch promises no particular NaN, and counting their payloads would overstate the case.
        for real in map(bits.parts, outputs):
            if real.is_floating_point():
                real[real.isnan()] = _quiet_nan(real.dtype)
        return outputs

    def _run_backend(
        self, name: str, device: torch.device, like: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        for tensor in (*self.inputs, *like):  # its device may not even hold such a tensor
            if (dtype := bits.parts(tensor).dtype) not in _registry.find(name).dtypes:
                raise Unsupported(f"it has no {dtype}")
        inputs = self._placed(device)
        # No element starts out with the right bits, so one that is never written shows.
        blanks = [bits.from_raw(~bits.words(x), bits.parts(x).dtype) for x in like]
        outputs = [
            place(torch.view_as_complex(b) if x.is_complex() else b, self.out, _UNWRITTEN, device)
            for b, x in zip(blanks, like, strict=True)
        ]
        out = outputs[0].tensor if len(outputs) == 1 else tuple(x.tensor for x in outputs)
        try:
            OPERATIONS[self.operation].call([x.tensor for x in inputs], self.dims, out, name)
            results = tuple(output.read() for output in outputs)
        except Exception as error:
            declined = f"backend {name!r} cannot run "
            if isinstance(error, rr.BackendError) and str(error).startswith(declined):
                raise Unsupported(str(error).partition(": ")[2]) from None
            raise Fault("exception", f"{type(error).__name__}: {error}") from error
        for role, group in (("input", inputs), ("output", outputs)):
            for number, placed in enumerate(group):
                if (at := placed.stray_write(writable=role == "output")) is not None:
                    raise Fault("guards", f"stray write at byte {at} from {role} {number}")
        return results

    def difference(self, expected: Sequence[Tensor], actual: Sequence[Tensor]) -> str | None:
        return bits.difference(expected, actual, OPERATIONS[self.operation].labels)

    def check(self, backend: str, device: str = "cpu") -> None:
        """Raise unless the backend gives the reference's bits and leaves the guards alone."""
        expected = self.expected()
        if why := self.difference(expected, self.run(Target(backend, device), expected)):
            raise Fault("bits", why)
