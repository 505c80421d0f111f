"""The first use of a card: does its float32 arithmetic keep the contract?

Vendors leave some of it undocumented, and a compiler may ignore a flag. Two small programs, run
through the backend's own `prepare`, settle it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from reduce_runtime.plugin import Backend, Launch, Reduction, program_for, scalar

_SUM = Reduction(name="self-test", identity=0, combine=lambda a, b: a + b)
_ARITHMETIC = Reduction(
    name="self-test",
    identity=(0, 0, 0, 0),
    lift=lambda a, b, c: (a * b + c, a / b, scalar.sqrt(a), scalar.maximum(a, b)),
    combine=lambda a, b: tuple(x + y for x, y in zip(a, b, strict=True)),
)

_ONE, _TWO, _HALF, _INF, _NAN = 0x3F800000, 0x40000000, 0x3F000000, 0x7F800000, 0x7FC00000
_SIGN = 0x80000000

# Rows of (a, b, c) and (a * b + c, a / b, sqrt(a), maximum(a, b)). They are bits, because this
# thread may itself flush subnormals. 8 is 2^-146, whose root is 2^-73.
_SPECIAL_CASES = {
    "subnormals": [
        ((8, _HALF, 1), (5, 16, (127 - 73) << 23, _HALF)),
        ((1 << 23, _TWO, 0), (2 << 23, 1 << 22, (127 - 63) << 23, _TWO)),
    ],
    "NaN": [
        ((_SIGN | _NAN | 5, _ONE, 0), (_NAN, _NAN, _NAN, _NAN)),
        ((_ONE, _NAN, 0), (_NAN, _NAN, _ONE, _NAN)),
        ((_INF, _INF, _SIGN | _INF), (_NAN, _NAN, _INF, _INF)),
        ((_SIGN | _ONE, _ONE, _ONE), (0, _SIGN | _ONE, _NAN, _ONE)),
    ],
}

_FAULTS = {
    "order": "a sum does not follow the contract's tree",
    "contraction": "a * b + c is not rounded twice",
    "divide": "a quotient is not correctly rounded",
    "square root": "a root is not correctly rounded",
    "subnormals": "they are flushed or rounded wrongly",
    "NaN": "it is lost or made wrongly",
}


@functools.cache
def failure(backend: Backend, device: torch.device) -> str | None:
    """Why this device cannot keep the contract, or None. Build and launch errors are raised."""
    checks = [*_check_sums(backend, device), *_check_arithmetic(backend, device)]
    failed = {name for name, got, expected in checks if not np.array_equal(got, expected)}
    faults = [f"{name} ({fault})" for name, fault in _FAULTS.items() if name in failed]
    return f"{device} fails the self-test of {'; '.join(faults)}" if faults else None


def _check_sums(backend: Backend, device: torch.device) -> Iterator[tuple[str, Any, Any]]:
    # Long enough to cross warps, tiles and blocks, with a ragged end.
    rows = np.random.default_rng(0).standard_normal((8, 40_008), dtype=np.float32)
    level = rows
    while (width := level.shape[1]) > 1:
        pairs = level[:, : width - 1 : 2] + level[:, 1::2]
        level = np.concatenate([pairs, level[:, width - width % 2 :]], axis=1)
    yield "order", _run(backend, device, _SUM, [rows], 1)[0], level[:, 0].view(np.uint32)
    tiny = np.ones(rows.shape, np.uint32)
    yield "subnormals", _run(backend, device, _SUM, [tiny], 1)[0], tiny.sum(1)


def _check_arithmetic(backend: Backend, device: torch.device) -> Iterator[tuple[str, Any, Any]]:
    a, b = 1 + 3 * np.random.default_rng(1).random((2, 1024), dtype=np.float32)
    c = -(a * b)  # a fused multiply-add leaves the product's rounding error instead of zero
    special = [(name, *case) for name, cases in _SPECIAL_CASES.items() for case in cases]
    operands = np.concatenate(
        [np.stack([a, b, c]).view(np.uint32), np.array([x for _, x, _ in special], np.uint32).T],
        axis=1,
    )
    results = _run(backend, device, _ARITHMETIC, [x[:, None] for x in operands], 4)
    rounded = {"contraction": np.zeros_like(a), "divide": a / b, "square root": np.sqrt(a)}
    for (name, expected), got in zip(rounded.items(), results[:3], strict=True):
        yield name, got[: len(a)], expected.view(np.uint32)
    for (name, _, bits), got in zip(special, results[:, len(a) :].T, strict=True):
        yield name, got, bits


def _run(
    backend: Backend, device: torch.device, reduction: Reduction, arrays: list[Any], results: int
) -> np.ndarray:
    """The bits of each result of reducing the arrays' rows."""
    inputs = [torch.from_numpy(x.copy().view(np.float32)).to(device) for x in arrays]
    outputs = [inputs[0].new_empty(len(arrays[0])) for _ in range(results)]
    program = program_for(reduction, *(x.dtype for x in inputs))
    backend.prepare(Launch.over(program, inputs, outputs, [1]))(inputs, outputs)
    return np.stack([output.cpu().numpy() for output in outputs]).view(np.uint32)
