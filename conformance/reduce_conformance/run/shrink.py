"""From a failing case to the smallest call found that still fails, written as a program."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reduce_conformance import bits
from reduce_conformance.cases.case import Case
from reduce_conformance.cases.layouts import representable
from reduce_conformance.cases.operations.operation import Unsupported
from reduce_conformance.report.results import Example
from reduce_conformance.run import checks
from reduce_conformance.run.guarded_call import Fault, Target, Trial
from reduce_conformance.run.workers import Worker

_ATTEMPTS, _SECONDS = 400, 30
#: Up to this many elements are written out, and so may be edited. More are a slice of the case's.
_LITERAL = 64
_DEFAULTS = {
    field.name: field.default
    for field in dataclasses.fields(Trial)
    if field.default is not dataclasses.MISSING
}


@dataclass(frozen=True, eq=False)
class _Call:
    #: The case that the values come from.
    case: Case
    trial: Trial
    #: Where the inputs lie in the case's own; it means nothing once they are few.
    window: tuple[range, ...]

    @classmethod
    def from_case(cls, case: Case, trial: Trial) -> _Call:
        sizes = zip(case.shape, trial.shape, strict=True)
        return cls(case, trial, tuple(range(whole - size, whole) for whole, size in sizes))

    def changed(self, **fields: Any) -> _Call:
        return replace(self, trial=replace(self.trial, **fields))

    def _along(self, dim: int, change: Callable[[np.ndarray], np.ndarray]) -> _Call:
        """Inputs that are broadcast along the dim stay as they are."""
        inputs = [
            bits.from_raw(change(bits.raw(x)), x.dtype) if x.shape[dim] > 1 else x
            for x in self.trial.inputs
        ]
        return self.changed(inputs=inputs)

    def cut(self, dim: int, part: slice) -> _Call:
        window = tuple(w[part] if d == dim else w for d, w in enumerate(self.window))
        return replace(self._along(dim, lambda x: x[(slice(None),) * dim + (part,)]), window=window)

    def without(self, dim: int, index: int) -> _Call:
        return self._along(dim, lambda x: np.delete(x, index, dim))


#: Calls in one process. The last fails, and the others are there for what they leave behind.
_Calls = Sequence[_Call]


def _cuts(size: int) -> Iterator[slice]:
    """Proper parts of an axis: the short ones first, then ever smaller trims."""
    for power in range((size - 1).bit_length()):
        for length in (2**power, 2**power + 1):
            if length < size:
                yield from (slice(length), slice(size - length, None))
    for power in reversed(range((size - 1).bit_length() - 1)):
        yield from (slice(size - 2**power), slice(2**power, None))


def _plainer_values(current: _Call) -> Iterator[_Call]:
    trial = current.trial
    for number, x in enumerate(trial.inputs):
        plain = bits.raw(torch.tensor([0, 1]).to(x.dtype))
        for index, element in enumerate(bits.raw(x).flat):
            for value in plain:
                if element == value:
                    break
                edited = bits.raw(x)
                edited.flat[index] = value
                inputs = [*trial.inputs]
                inputs[number] = bits.from_raw(edited, x.dtype)
                yield current.changed(inputs=inputs)


def _fewer(earlier: _Calls) -> Iterator[_Calls]:
    """None of them, then all but a half, all but a quarter, and so on."""
    size = len(earlier)
    while size:
        for start in range(0, len(earlier), size):
            yield [*earlier[:start], *earlier[start + size :]]
        size //= 2


def _smaller(calls: _Calls) -> Iterator[_Calls]:
    *earlier, last = calls
    trial, shape = last.trial, last.trial.shape

    def alike(change: Callable[..., _Call], *arguments: Any) -> _Calls:
        """A backend may remember by shape, so calls that have the same one keep the same."""
        return [change(call, *arguments) if call.trial.shape == shape else call for call in calls]

    yield from ([*some, last] for some in _fewer(earlier))
    for at, call in enumerate(calls):
        for name, default in _DEFAULTS.items():
            if getattr(call.trial, name) != default:
                yield [*calls[:at], call.changed(**{name: default}), *calls[at + 1 :]]
    if trial.callers > 1:  # a smaller race is lost less often
        return
    # Short rows first, while there are still many of them for one to fail.
    for dim in sorted(range(len(shape)), key=lambda dim: dim not in trial.dims):
        yield from (alike(_Call.cut, dim, part) for part in _cuts(shape[dim]))
    if shape.numel() <= _LITERAL:
        for dim, size in enumerate(shape):
            yield from (alike(_Call.without, dim, index) for index in range(1, size - 1))
        yield from ([*earlier, plainer] for plainer in _plainer_values(last))


def _possible(calls: _Calls) -> bool:
    """Each layout holds its values, and memory is reused only where it fits."""
    before = None
    for trial in (call.trial for call in calls):
        memory = trial.layout, [(x.shape, x.dtype) for x in trial.inputs]
        held = [representable(x, trial.layout) for x in trial.inputs]
        if bits.difference(trial.inputs, held) or (trial.same_memory and memory != before):
            return False
        before = memory
    return True


def _number(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_number, value))}]"
    if isinstance(value, complex):
        return f"complex({_number(value.real)}, {_number(value.imag)})"
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _literal(x: Tensor) -> str:
    if not x.numel():
        return f"torch.empty({list(x.shape)}, dtype={x.dtype})"
    real = bits.as_real(x)
    if not real.is_floating_point() or not real.isnan().any():
        return f"torch.tensor({_number(x.tolist())}, dtype={x.dtype})"
    # Only bits can spell a NaN's sign and payload.
    words = np.array2string(bits.words(x), 1000, separator=", ", formatter={"int": hex})
    unsigned = f"torch.uint{8 * real.element_size()}"
    text = f"torch.tensor({' '.join(words.split())}, dtype={unsigned}).view({real.dtype})"
    return f"{text if real is x else f'torch.view_as_complex({text})'}  # {x.tolist()}"


def _statements(call: _Call, name: str) -> Iterator[str]:
    trial = call.trial
    if trial.shape.numel() <= _LITERAL:
        names = "xyzuvw"[: len(trial.inputs)]
        yield from (
            f"{x} = {_literal(values)}" for x, values in zip(names, trial.inputs, strict=True)
        )
        inputs = f"[{', '.join(names)}]"
    else:
        window = ", ".join(f"({w.start}, {w.stop})" for w in call.window)
        yield f"inputs = Case.parse({call.case.id!r}).inputs({window})"
        inputs = "inputs"
    options = "".join(
        f", {field}={getattr(trial, field)!r}"
        for field, default in _DEFAULTS.items()
        if getattr(trial, field) != default
    )
    yield f"{name} = Trial({trial.operation!r}, {inputs}, dims={trial.dims}{options})"


def _snippet(calls: _Calls, target: Target) -> str:
    where, lines = f"(backend={target.backend!r}, device={target.device!r})", []
    for call in calls[:-1]:
        lines += [*_statements(call, "earlier"), f"earlier.call{where}", ""]
    body = "\n".join([*lines, *_statements(calls[-1], "trial"), f"trial.check{where}"])
    imports = [
        *["import torch"] * ("torch." in body),
        *["from reduce_conformance.case import Case"] * ("Case." in body),
        "from reduce_conformance.trial import Trial",
    ]
    return "\n".join([*imports, "", body])


def _attempt(trials: Sequence[Trial], backend: str, device: str) -> None:
    for trial in trials[:-1]:
        trial.call(backend, device)
    try:
        trials[-1].check(backend, device)
    except Fault:
        raise
    except (Unsupported, RuntimeError, ValueError, IndexError):
        pass  # shrinking has made a call that the backend or the reference refuses


def _execute(snippet: str) -> None:
    exec(snippet, {})


@dataclass(frozen=True)
class _Search:
    target: Target
    worker: Worker

    def _fault(self, function: Callable[..., None], *arguments: Any) -> Fault | None:
        try:
            self.worker.call(function, *arguments)
        except Fault as fault:
            return fault
        return None

    def fault(self, calls: _Calls, fresh: bool) -> Fault | None:
        if fresh:
            self.worker.stop()
        trials = [call.trial for call in calls]
        return self._fault(_attempt, trials, self.target.backend, self.target.device)

    def first_failure(self, before: _Calls, failing: _Calls) -> tuple[_Calls, Fault] | None:
        """In a fresh process, the calls up to the first of `failing` that fails."""
        if before:
            self.fault(before, fresh=True)
        for at, call in enumerate(failing):
            if fault := self.fault([call], fresh=not before and not at):
                return [*before, *failing[: at + 1]], fault
        return None

    def smallest(self, calls: _Calls, fault: Fault, fresh: bool) -> Example | None:
        deadline, tried = time.monotonic() + _SECONDS, set[Any]()
        pending = _smaller(calls)
        while len(tried) < _ATTEMPTS and time.monotonic() < deadline:
            if (candidate := next(pending, None)) is None:
                break
            key = tuple(
                (t.operation, bits.digest(t.inputs), *(getattr(t, name) for name in _DEFAULTS))
                for t in (call.trial for call in candidate)
            )
            if key in tried or not _possible(candidate):
                continue
            tried.add(key)
            again = self.fault(candidate, fresh)
            # What fails among threads may prove to fail on one, and then by another check.
            if again and fault.check in (again.check, "concurrency"):
                calls, fault, pending = candidate, again, _smaller(candidate)
        return self._example(calls, fault)

    def _example(self, calls: _Calls, expected: Fault) -> Example | None:
        """None unless the very text that would be printed fails likewise in a fresh process."""
        snippet = _snippet(calls, self.target)
        self.worker.stop()
        fault = self._fault(_execute, snippet)
        if fault is None or fault.check != expected.check:
            return None
        return Example(calls[-1].trial.shape.numel(), fault.reason, snippet)


def shrink(case: Case, earlier: Sequence[Case], target: Target, worker: Worker) -> Example | None:
    """None if the failure cannot be had again in a fresh process, even after the earlier cases."""

    def calls_of(cases: Sequence[Case]) -> _Calls:
        return [_Call.from_case(*pair) for case in cases for pair in checks.trials(case, target)]

    search, failing = _Search(target, worker), calls_of([case])
    related = [other for other in earlier if other.reduction == case.reduction]
    serial = [call for call in failing if call.trial.callers == 1]
    # The plainest explanation first.
    tries = [((), serial), ((), failing), (related, failing), (earlier, failing)]
    try:
        for before, calls in dict.fromkeys((tuple(a), tuple(b)) for a, b in tries):
            if failure := search.first_failure(calls_of(before), calls):
                # One process is far quicker, but what it remembers can mislead the search.
                quickly = None if before else search.smallest(*failure, fresh=False)
                return quickly or search.smallest(*failure, fresh=True)
        return None
    finally:
        worker.stop()
