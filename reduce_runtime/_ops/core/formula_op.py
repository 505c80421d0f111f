"""Operations that are given as a Python function of traced values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from reduce_runtime._compiler.formula import Value, current, float_type, is_integral
from reduce_runtime._compiler.specialize import as_list, promote, traced
from reduce_runtime._ops.core.arguments import check_dims, check_dtype, check_number
from reduce_runtime._ops.core.derivatives import Differentiable
from reduce_runtime._ops.core.scheduled_op import Result, Typing
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.call import OPERATIONS, Call
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime.scalar import Complex, Scalar, TraceError
from reduce_runtime.scalar._dtypes import cast
from reduce_runtime.scalar._ir import Type


@dataclass(frozen=True, eq=False)
class Formula(Differentiable):
    """`function(*inputs, **params)` gets each input in its own load type, and returns the results.

    It may use the reductions of `_compiler.formula`, and the `over` of a built-in's record, which
    run along the call's dims. A result has size 1 along the dims that it does not vary along.
    """

    name: str
    function: Callable[..., Any]
    #: By default its name. Each formula needs a key of its own.
    key: str = ""
    params: tuple[str, ...] = ()
    #: The params that are int64. The others are float64 beside a float64 input, else float32.
    integers: tuple[str, ...] = ()
    #: From the inputs' dtypes to a dtype for all results, or one for each. Where it gives None, a
    #: result in the compute type of the floating inputs returns to their dtype, and any other
    #: keeps its type.
    result_dtype: Callable[..., Any] = lambda *dtypes: None
    #: Every result has the whole shape of the call.
    whole: bool = False
    contiguous: bool = False
    slices: int = 0
    reuses_rounded: bool = False
    #: It can be found by its key.
    listed: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", self.key or self.name)
        if self.listed and OPERATIONS.setdefault(self.key, self) is not self:
            raise ValueError(f"the key {self.key!r} is taken")

    def check(self, call: Call, inputs: Tensors, out: Tensors | None) -> Call:
        name, rank = self.name, max([x.ndim for x in inputs])
        dims = check_dims(name, call.dims, rank, empty_means_all=False)
        params = tuple(
            [check_number(name, n, x) for n, x in zip(self.params, call.params, strict=True)]
        )
        dtype = check_dtype(name, call.dtype)
        return Call(self, dims, call.keepdim, dtype, params, call.backend, call.masked)

    def number_types(self, typing: Typing) -> tuple[Type, Sequence[Type]]:
        floats = float_type([typing.taken_as] if typing.taken_as else typing.dtypes)
        return floats, [Type.I64 if name in self.integers else floats for name in self.params]

    def evaluate(self, inputs: list[Value], params: list[Scalar], typing: Typing) -> list[Result]:
        trace, values = current.get(), len(inputs) - typing.masked
        dtypes = [d if k == values else typing.taken_as or d for k, d in enumerate(typing.dtypes)]
        converted = map(cast, inputs[: len(inputs) - self.slices], typing.dtypes, dtypes)
        returned = self.function(*converted, **dict(zip(self.params, params, strict=True)))
        results = [traced(f"{self.name}(): the function", y) for y in as_list(returned)]
        wanted = self.result_dtype(*dtypes)
        wanted = wanted if isinstance(wanted, (tuple, list)) else [wanted] * len(results)
        if not results or len(wanted) != len(results):
            raise TraceError(
                f"{self.name}(): the function returned {len(results)} results; it must return at "
                "least one, and as many as a tuple in result_dtype has entries"
            )
        stored = []
        for y, dtype in zip(results, wanted, strict=True):
            if dtype and isinstance(y, Complex) != dtype.is_complex:
                raise TraceError(
                    f"{self.name}(): a result of {y.dtype} cannot be stored as {dtype}"
                )
            constant = trace.constant(*inputs if self.whole else [y])
            stored.append(Result(y, dtype or _natural_dtype(y, dtypes), constant))
        return stored


def _natural_dtype(value: Value, dtypes: Sequence[torch.dtype]) -> torch.dtype:
    if floating := [dtype for dtype in dtypes if not is_integral(dtype)]:
        common = functools.reduce(promote, floating)
        if value.dtype == accumulator(common):
            return common
    return value.dtype
