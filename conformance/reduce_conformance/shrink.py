"""From a failing case to the smallest call found that still fails, written as a program."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reduce_conformance import bits, checks
from reduce_conformance.case import Case
from reduce_conformance.layouts import representable
from reduce_conformance.report import Example
from reduce_conformance.trial import Fault, Target, Trial
from reduce_conformance.workers import Worker

_ATTEMPTS, _SECONDS = 400, 30
#: Up to this many elements are written out, and so may be edited. More are a slice of the case's.
_LITERAL = 64
_DEFAULTS = {
    field.name: field.default
    for field in dataclasses.fields(Trial)
    if field.default is not dataclasses.MISSING
}


@dataclass(frozen=True)
class _Candidate:
    trial: Trial
    #: Where the inputs lie in the case's own; it means nothing once they are few.
    window: tuple[range, ...]

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> _Candidate:
        inputs = [bits.from_raw(change(bits.raw(x)), x.dtype) for x in self.trial.inputs]
        return replace(self, trial=replace(self.trial, inputs=inputs))

    def cut(self, dim: int, part: slice) -> _Candidate:
        window = tuple(w[part] if d == dim else w for d, w in enumerate(self.window))
        return replace(self.mapped(lambda x: x[(slice(None),) * dim + (part,)]), window=window)

    def without(self, dim: int, index: int) -> _Candidate:
        return self.mapped(lambda x: np.delete(x, index, dim))


def _cuts(size: int) -> Iterator[slice]:
    """Proper parts of an axis: the short ones first, then ever smaller trims."""
    for power in range((size - 1).bit_length()):
        for length in (2**power, 2**power + 1):
            if length < size:
                yield from (slice(length), slice(size - length, None))
    for power in reversed(range((size - 1).bit_length() - 1)):
        yield from (slice(size - 2**power), slice(2**power, None))


def _plainer_values(current: _Candidate) -> Iterator[_Candidate]:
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
                yield replace(current, trial=replace(trial, inputs=inputs))


def _smaller(current: _Candidate) -> Iterator[_Candidate]:
    trial = current.trial
    shape = trial.inputs[0].shape
    for name, default in _DEFAULTS.items():
        if getattr(trial, name) != default:
            yield replace(current, trial=replace(trial, **{name: default}))
    # Short rows first, while there are still many of them for one to fail.
    for dim in sorted(range(len(shape)), key=lambda dim: dim not in trial.dims):
        yield from (current.cut(dim, part) for part in _cuts(shape[dim]))
    if shape.numel() <= _LITERAL:
        for dim, size in enumerate(shape):
            yield from (current.without(dim, index) for index in range(1, size - 1))
        yield from _plainer_values(current)


def _holds(trial: Trial) -> bool:
    return not bits.difference(trial.inputs, [representable(x, trial.layout) for x in trial.inputs])


def _number(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_number, value))}]"
    if isinstance(value, complex):
        return f"complex({_number(value.real)}, {_number(value.imag)})"
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _literal(x: Tensor) -> str:
    if not x.numel():
        return f"torch.empty({list(x.shape)}, dtype={x.dtype})"
    real = bits.parts(x)
    if not real.is_floating_point() or not real.isnan().any():
        return f"torch.tensor({_number(x.tolist())}, dtype={x.dtype})"
    # Only bits can spell a NaN's sign and payload.
    words = np.array2string(bits.words(x), 1000, separator=", ", formatter={"int": hex})
    unsigned = f"torch.uint{8 * real.element_size()}"
    text = f"torch.tensor({' '.join(words.split())}, dtype={unsigned}).view({real.dtype})"
    return f"{text if real is x else f'torch.view_as_complex({text})'}  # {x.tolist()}"


def _snippet(case: Case, found: _Candidate, target: Target) -> str:
    trial = found.trial
    names = ", ".join("xy"[: len(trial.inputs)])
    if trial.inputs[0].numel() <= _LITERAL:
        imports = "import torch"
        values = [f"{name} = {_literal(x)}" for name, x in zip("xy", trial.inputs, strict=False)]
        inputs = f"[{names}]"
    else:
        imports = "from reduce_conformance.case import Case"
        values = [f"inputs = Case.parse({case.id!r}).inputs()"]
        inputs = f"[x[{', '.join(f'{w.start}:{w.stop}' for w in found.window)}] for x in inputs]"
    options = "".join(
        f", {name}={getattr(trial, name)!r}"
        for name, default in _DEFAULTS.items()
        if getattr(trial, name) != default
    )
    lines = [imports, "from reduce_conformance.trial import Trial", "", *values]
    lines.append(f"trial = Trial({trial.operation!r}, {inputs}, dims={trial.dims}{options})")
    lines.append(f"trial.check(backend={target.backend!r}, device={target.device!r})")
    return "\n".join(lines)


def _attempt(trial: Trial, target: Target) -> None:
    assert target.backend is not None
    trial.check(target.backend, target.device)


def shrink(case: Case, target: Target, worker: Worker) -> Example | None:
    """None if no call of the case fails now, as when only the reference is at fault."""

    def fault_of(trial: Trial) -> Fault | None:
        try:
            worker.call(_attempt, trial, target)
        except Fault as fault:
            return fault
        return None

    for trial in checks.trials(case, target):
        if fault := fault_of(trial):
            break
    else:
        return None
    sizes = zip(case.shape, trial.inputs[0].shape, strict=True)
    best = _Candidate(trial, tuple(range(whole - size, whole) for whole, size in sizes))
    deadline, tried = time.monotonic() + _SECONDS, set[Any]()
    pending = _smaller(best)
    while len(tried) < _ATTEMPTS and time.monotonic() < deadline:
        if (candidate := next(pending, None)) is None:
            break
        trial = candidate.trial
        key = (bits.digest(trial.inputs), *(getattr(trial, name) for name in _DEFAULTS))
        if key in tried or not _holds(trial):
            continue
        tried.add(key)
        if (found := fault_of(trial)) and found.check == fault.check:
            best, fault, pending = candidate, found, _smaller(candidate)
    return Example(best.trial.inputs[0].numel(), fault.reason, _snippet(case, best, target))
