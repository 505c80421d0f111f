"""The first use of a scalar type on a card: does its arithmetic keep the contract?

Vendors leave some of it undocumented, and a compiler may ignore a flag. Small programs, run
through the backend's own `prepare`, settle it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from reduce_runtime.plugin import Backend, Launch, Op, Program, Reduction, Type, program_for, scalar

#: The name of a fault, the bits that the card gave, and the right ones.
_Check = tuple[str, Any, Any]

_FAULTS = {
    "order": "a sum does not follow the contract's tree",
    "contraction": "a * b + c is not rounded twice",
    "divide": "a quotient is not correctly rounded",
    "square root": "a root is not correctly rounded",
    "conversion": "an int64 is not correctly rounded",
    "subnormals": "they are flushed or rounded wrongly",
    "NaN": "it is lost or made wrongly",
    "signs": "arithmetic on -0.0 is wrong",
    "zeros": "-0.0 is not below +0.0 in a minimum or maximum",
    "integers": "they are not exact, or do not wrap",
}
_NUMPY: dict[Type, Any] = {
    Type.F32: np.float32,
    Type.F64: np.float64,
    Type.I32: np.int32,
    Type.I64: np.int64,
}


def _fieldwise_sum(lift: Any, fields: int) -> Reduction:
    return Reduction(
        name="self-test",
        identity=(0,) * fields,
        lift=lift,
        combine=lambda a, b: tuple(x + y for x, y in zip(a, b, strict=True)),
        dtype=lambda dtype: dtype,
    )


def _float_arithmetic(a: scalar.Scalar, b: scalar.Scalar, c: scalar.Scalar) -> Any:
    whole = (a.bitcast().to(torch.int64) * 1001).to(a.dtype)
    return a * b + c, a / b, scalar.sqrt(a), scalar.maximum(a, b), scalar.minimum(a, b), whole


def _integer_arithmetic(a: Any, b: Any, c: Any, library: Any = scalar) -> Any:
    """With `library=np`, the same on arrays."""
    chosen = library.where(a < b, library.minimum(a, c), library.maximum(b, ~c))
    return a * b - c, (a << 7) ^ ((b >> 9) & (a | c)), chosen


_SUM = Reduction(name="self-test", identity=0, combine=lambda a, b: a + b)
_FLOATS = _fieldwise_sum(_float_arithmetic, 6)
_INTEGERS = _fieldwise_sum(lambda a, b, c: _integer_arithmetic(a, b, c), 3)


@functools.lru_cache(maxsize=1024)
def failure(backend: Backend, device: torch.device, program: Program) -> str | None:
    """Why this device cannot keep the contract in a type that the program uses, or None."""
    for type in _NUMPY:
        if ops := {op for op, result in program.operations if result is type}:
            failed = _faults(backend, device, type)
            if not ops & {Op.MIN, Op.MAX}:
                failed -= {"zeros"}
            if faults := [f"{name} ({fault})" for name, fault in _FAULTS.items() if name in failed]:
                return f"{device} fails the {type.dtype} self-test of {'; '.join(faults)}"
    return None


@functools.cache
def _faults(backend: Backend, device: torch.device, type: Type) -> frozenset[str]:
    run = functools.partial(_run, backend, device)
    checks = (_check_sums, _check_floats) if type.is_float else (_check_integers,)
    results = [result for check in checks for result in check(run, _NUMPY[type])]
    return frozenset(name for name, got, expected in results if not np.array_equal(got, expected))


def _bits(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _check_sums(run: Any, dtype: Any) -> Iterator[_Check]:
    # Long enough to cross warps, tiles and blocks, with a ragged end.
    rows = np.random.default_rng(0).standard_normal((8, 40_008), dtype=dtype)
    level = rows
    while (width := level.shape[1]) > 1:
        pairs = level[:, : width - 1 : 2] + level[:, 1::2]
        level = np.concatenate([pairs, level[:, width - width % 2 :]], axis=1)
    yield "order", run(_SUM, [rows])[0], _bits(level[:, 0])
    tiny = np.ones_like(_bits(rows))
    yield "subnormals", run(_SUM, [tiny.view(dtype)])[0], tiny.sum(1)


def _special_cases(dtype: Any) -> list[tuple[str, tuple[int, ...], tuple[int, ...]]]:
    """Each has (a, b, c) and (a * b + c, a / b, sqrt(a), maximum(a, b), minimum(a, b)).

    They are bits, because this thread may itself flush subnormals.
    """
    info = np.finfo(dtype)
    point, bias, sign = int(info.nmant), int(info.maxexp) - 1, 1 << int(info.bits) - 1
    half, one, two, inf = ((bias + k) << point for k in (-1, 0, 1, bias + 1))
    nan, normal = inf | 1 << point - 1, 1 << point
    tiny = 4 << point % 2  # a subnormal that is an even power of two
    root = (bias + 1 + (1 - bias - point + point % 2) // 2) << point
    return [
        ("subnormals", (tiny, half, 1), (tiny // 2 + 1, 2 * tiny, root, half, tiny)),
        (
            "subnormals",
            (normal, two, 0),
            (2 * normal, normal // 2, (bias + 1) << point - 1, two, normal),
        ),
        ("NaN", (sign | nan | 5, one, 0), (nan, nan, nan, nan, nan)),
        ("NaN", (one, nan, 0), (nan, nan, one, nan, nan)),
        ("NaN", (inf, inf, sign | inf), (nan, nan, inf, inf, inf)),
        ("NaN", (sign | one, one, one), (0, sign | one, nan, one, sign | one)),
        ("zeros", (0, sign, 0), (0, nan, 0, 0, sign)),
        ("zeros", (sign, 0, sign), (sign, nan, sign, 0, sign)),
    ]


def _check_floats(run: Any, dtype: Any) -> Iterator[_Check]:
    a, b = 1 + 3 * np.random.default_rng(1).random((2, 1024), dtype=dtype)
    c = -(a * b)  # a fused multiply-add leaves the product's rounding error instead of zero
    special = _special_cases(dtype)
    tails = np.array([operands for _, operands, _ in special], _bits(a).dtype).T.view(dtype)
    results = run(_FLOATS, list(np.concatenate([np.stack([a, b, c]), tails], axis=1)[..., None]))
    ordinary = results[:, : len(a)]
    yield "contraction", ordinary[0], np.zeros_like(_bits(a))
    yield "divide", ordinary[1], _bits(a / b)
    yield "square root", ordinary[2], _bits(np.sqrt(a))
    yield "conversion", ordinary[5], _bits((_bits(a).astype(np.int64) * 1001).astype(dtype))
    for (name, _, bits), got in zip(special, results[:5, len(a) :].T, strict=True):
        expected = np.array(bits, got.dtype)
        yield "signs" if name == "zeros" else name, got[:3], expected[:3]
        yield name, got[3:], expected[3:]


def _check_integers(run: Any, dtype: Any) -> Iterator[_Check]:
    info, rng = np.iinfo(dtype), np.random.default_rng(2)
    a, b, c = rng.integers(info.min, info.max, (3, 8, 300), dtype=dtype)
    b[:, ::2] = a[:, ::2] + 1  # neighbours, which a comparison through floats would confuse
    expected = np.sum(_integer_arithmetic(a, b, c, np), axis=2, dtype=dtype)
    yield "integers", run(_INTEGERS, [a, b, c]), _bits(expected)


def _run(
    backend: Backend, device: torch.device, reduction: Reduction, arrays: list[Any]
) -> np.ndarray:
    """The bits of each result of reducing the arrays' rows."""
    inputs = [torch.from_numpy(x.copy()).to(device) for x in arrays]
    program = program_for(reduction, *(x.dtype for x in inputs))
    outputs = [inputs[0].new_empty(len(arrays[0]), dtype=dtype) for dtype in program.outputs]
    backend.prepare(Launch.over(program, inputs, outputs, [1]))(inputs, outputs)
    return _bits(np.stack([output.cpu().numpy() for output in outputs]))
