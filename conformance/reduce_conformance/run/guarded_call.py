"""One call on concrete values, in guarded memory."""

from __future__ import annotations

import contextlib
import math
import random
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance import bits
from reduce_conformance.cases.case import Case
from reduce_conformance.cases.layouts import Guarded, place, representable
from reduce_conformance.cases.operations import OPERATIONS
from reduce_conformance.cases.operations.operation import Dims, Unsupported
from reduce_conformance.cases.values import values_like
from reduce_runtime._catalogue import TORCH
from reduce_runtime._runtime import registry

_UNWRITTEN = 0xA5
#: Each concurrent caller makes as many calls as would take this long at the pace of its quickest,
#: from two up to a limit. A deadline would leave a busy machine too few to lose a race.
_CONCURRENT_SECONDS, _CONCURRENT_CALLS = 0.05, 120

#: The last call's inputs and outputs. While they live, the next call cannot get their addresses,
#: which would hide a kernel that remembers those.
_last_memory: list[Any] = []
_chance = random.Random(0)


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


def _guard(dtype: torch.dtype, second: bool) -> int:
    """A byte that spoils a result if it is read. No reduction ignores both choices."""
    if dtype == torch.bool:
        return 0 if second else 1
    if dtype.is_floating_point or dtype.is_complex:
        return 0x7B if second else 0xFF  # huge; NaN
    return 0x80 if second else 0x7F


def _quiet_nan(dtype: torch.dtype) -> Tensor:
    return rr.amax(torch.tensor(math.nan, dtype=dtype), backend="reference")


@contextlib.contextmanager
def _errors_as_outcomes(backend: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        declined = f"backend {backend!r} cannot run "
        if isinstance(error, rr.BackendError) and str(error).startswith(declined):
            raise Unsupported(str(error).partition(": ")[2]) from None
        raise Fault("exception", f"{type(error).__name__}: {error}") from error


def _pause_at_random(*event: Any) -> None:
    """As a profiler, let other threads run in the middle of a call, to bring out short races."""
    if _chance.random() < 1 / 32:
        time.sleep(1e-4)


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
    #: Which of the two guard bytes surrounds the inputs.
    second_guard: bool = False
    #: Threads that make the call at once, each on values of its own.
    callers: int = 1
    #: Whether the inputs overwrite those of the last call, which had the same shapes and layout.
    same_memory: bool = False

    @classmethod
    def from_case(cls, case: Case) -> Trial:
        second = case.reduction.startswith("nan")  # these would skip a NaN
        inputs = case.inputs()
        return cls(case.operation, inputs, case.dims, case.layout, case.out, second_guard=second)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(np.broadcast_shapes(*(x.shape for x in self.inputs)))

    def expected(self) -> tuple[Tensor, ...]:
        return OPERATIONS[self.operation].expected(self.inputs, self.dims)

    def run(self, target: Target, like: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The target's outputs, on the CPU. They have the shapes and dtypes of `like`."""
        threads = torch.get_num_threads()
        use_threads(self.threads)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.simplefilter("error", rr.FallbackWarning)
                name, device = target.backend, torch.device(target.device)
                if name is None:
                    return self._run_native(device)
                for tensor in (*self.inputs, *like):  # its device may not even hold such a tensor
                    if (dtype := bits.as_real(tensor).dtype) not in registry.find(name).dtypes:
                        raise Unsupported(f"it has no {dtype}")
                if self.callers > 1:
                    return self._run_concurrently(name, device, like)
                return self._run_backend(name, device, like)
        finally:
            use_threads(threads)

    def _placed(self, device: torch.device) -> list[Any]:
        return [
            place(x, self.layout, _guard(x.dtype, self.second_guard), device) for x in self.inputs
        ]

    def _run_native(self, device: torch.device) -> tuple[Tensor, ...]:
        operation = OPERATIONS[self.operation]
        if not operation.native:
            raise Unsupported("torch has no such operator")
        try:
            results = operation.apply(TORCH, [x.tensor for x in self._placed(device)], self.dims)
        except (RuntimeError, TypeError) as error:
            raise Unsupported(str(error).partition("\n")[0]) from None
        outputs = tuple(result.to("cpu", copy=True) for result in results)
        # torch promises no particular NaN, and counting their payloads would overstate the case.
        for real in map(bits.as_real, outputs):
            if real.is_floating_point():
                real[real.isnan()] = _quiet_nan(real.dtype)
        return outputs

    def _run_backend(
        self, name: str, device: torch.device, like: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        inputs = self._placed(device)
        if self.same_memory:
            inputs = list(map(Guarded.refill, _last_memory, inputs))
        # No element starts out with the right bits, so one that is never written shows.
        blanks = [bits.from_raw(~bits.words(x), bits.as_real(x).dtype) for x in like]
        outputs = [
            place(torch.view_as_complex(b) if x.is_complex() else b, self.out, _UNWRITTEN, device)
            for b, x in zip(blanks, like, strict=True)
        ]
        out = outputs[0].tensor if len(outputs) == 1 else tuple(x.tensor for x in outputs)
        with _errors_as_outcomes(name):
            OPERATIONS[self.operation].call([x.tensor for x in inputs], self.dims, out, name)
            results = tuple(output.read() for output in outputs)
        _last_memory[:] = [x for x in (*inputs, *outputs) if isinstance(x, Guarded)]
        for role, group in (("input", inputs), ("output", outputs)):
            for number, placed in enumerate(group):
                if (at := placed.stray_write(writable=role == "output")) is not None:
                    raise Fault("guards", f"stray write at byte {at} from {role} {number}")
        return results

    def _for_caller(self, number: int) -> Trial:
        inputs = [values_like(x.shape, x, 8 * number + k) for k, x in enumerate(self.inputs)]
        return replace(self, inputs=[representable(x, self.layout) for x in inputs])

    def _run_concurrently(
        self, name: str, device: torch.device, like: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Hold every result of every caller to the reference, and return this trial's."""
        trials = [self, *map(self._for_caller, range(1, self.callers))]
        placed = [[x.tensor for x in trial._placed(device)] for trial in trials]
        call, start = OPERATIONS[self.operation].call, threading.Barrier(self.callers)

        def repeat(inputs: Sequence[Tensor]) -> list[Any]:
            results: list[Any] = []
            quickest = math.inf
            start.wait()
            while len(results) < max(min(_CONCURRENT_SECONDS / quickest, _CONCURRENT_CALLS), 2):
                # Races in native code need calls at full speed, so only every other one pauses.
                sys.setprofile(_pause_at_random if len(results) % 2 else None)
                began = time.perf_counter()
                results.append(call(inputs, self.dims, None, name))
                quickest = min(quickest, time.perf_counter() - began)
            sys.setprofile(None)
            return [[x.cpu() for x in result] for result in results]

        with _errors_as_outcomes(name), ThreadPoolExecutor(len(trials)) as pool:
            by_caller = list(pool.map(repeat, placed))
        for trial, results in zip(trials, by_caller, strict=True):
            expected = like if trial is self else trial.expected()
            if wrong := [why for got in results if (why := self.difference(expected, got))]:
                raise Fault(
                    "concurrency",
                    f"with {self.callers} threads calling at once, {len(wrong)} of one thread's "
                    f"{len(results)} calls were wrong: {wrong[0]}",
                )
        return tuple(by_caller[0][0])

    def difference(self, expected: Sequence[Tensor], actual: Sequence[Tensor]) -> str | None:
        return bits.difference(expected, actual, OPERATIONS[self.operation].labels)

    def call(self, backend: str, device: str = "cpu") -> None:
        """Make the call for what it leaves behind in the backend, whatever comes of it."""
        with contextlib.suppress(Fault, Unsupported):
            self.run(Target(backend, device), self.expected())

    def check(self, backend: str, device: str = "cpu") -> None:
        """Raise unless the backend gives the reference's bits and leaves the guards alone."""
        expected = self.expected()
        if why := self.difference(expected, self.run(Target(backend, device), expected)):
            raise Fault("bits", why)
