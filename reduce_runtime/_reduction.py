"""The definition of a reduction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch

from reduce_runtime.scalar._dtypes import PARTS

DtypeRule: TypeAlias = "torch.dtype | Callable[[torch.dtype], torch.dtype] | None"


#: Names that a reduction's functions, `rr.reduce` or `rr.Accumulator` give a meaning of their own.
_RESERVED = {"index", "na", "nb", "count", "reduction", "input", "dims", "dim", "axis", "keepdim"}
_RESERVED |= {"keepdims", "dtype", "out", "backend", "where", "start", "group"}


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype that the contract accumulates `dtype` in."""
    if dtype in PARTS:
        return dtype if dtype == torch.complex128 else torch.complex64
    if dtype.is_floating_point:
        return dtype if dtype == torch.float64 else torch.float32
    return torch.int64


def same(dtype: torch.dtype) -> torch.dtype:
    """The rule for a result that has its inputs' dtype."""
    return dtype


def _unchanged(value: Any) -> Any:
    return value


def _check_rule(argument: str, rule: Any) -> None:
    if isinstance(rule, type) or not (isinstance(rule, torch.dtype | None) or callable(rule)):
        raise TypeError(
            f"Reduction(): {argument} must be a torch.dtype or a function that returns one, "
            f"got {rule!r}"
        )


def _check_params(params: Any) -> None:
    if not isinstance(params, tuple) or not all(isinstance(name, str) for name in params):
        raise TypeError(
            f"Reduction(): params must be a tuple of names, as in ('p',), got {params!r}"
        )
    for name in params:
        if not name.isidentifier() or name in _RESERVED or params.count(name) > 1:
            raise ValueError(
                f"Reduction(): {name!r} cannot name a parameter; choose distinct identifiers "
                f"other than {', '.join(sorted(_RESERVED))}"
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction:
    """What is computed, as plain Python functions over traced scalars.

    A state is one value or a tuple of values, and keeps its types from lift to finish.

    Attributes:
        identity: The state of no elements, as Python numbers. It is finished when there is
            nothing to reduce, and never combined. In an integer field an infinity saturates.
            It may be a function of the inputs' dtype.
        lift: `lift(x, ...)` takes one element of each input and returns a state. A parameter
            named `index` receives the element's position.
        combine: `combine(a, b)` joins two neighbouring states, `a` the earlier. It need not
            commute. Parameters named `na` and `nb` receive their element counts.
        finish: `finish(state)` returns the result, or a tuple of results. A parameter named
            `count` receives the number of elements.
        params: Names of run-time numbers, which have the compute type. Each function receives
            those that it names.
        dtype: The dtype that inputs are converted to for lift, or a function from theirs to it.
            By default the contract's accumulator.
        result_dtype: The dtype of every result, a function from the inputs' dtype to it, or a
            tuple with one of these for each result. By default a float result of float inputs
            returns to their precision, and any other keeps its type.
        order_free: A promise that no order of combining can change the result, or a function
            from the compute dtype to that promise.
        name: What messages and checkpoints call it.
    """

    identity: Any
    combine: Callable[..., Any]
    lift: Callable[..., Any] = _unchanged
    finish: Callable[..., Any] = _unchanged
    params: tuple[str, ...] = ()
    dtype: DtypeRule = None
    result_dtype: DtypeRule | tuple[DtypeRule, ...] = None
    order_free: bool | Callable[[torch.dtype], bool] = False
    name: str = "custom"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"Reduction(): name must be a string, got {self.name!r}")
        for role in ("lift", "combine", "finish"):
            if not callable(function := getattr(self, role)):
                raise TypeError(f"Reduction(): {role} must be a function, got {function!r}")
        if not (isinstance(self.order_free, bool) or callable(self.order_free)):
            raise TypeError(
                f"Reduction(): order_free must be a bool or a function, got {self.order_free!r}"
            )
        _check_rule("dtype", self.dtype)
        results = self.result_dtype
        for rule in results if isinstance(results, tuple) else (results,):
            _check_rule("result_dtype", rule)
        _check_params(self.params)

    def __repr__(self) -> str:
        return f"Reduction({self.name!r})"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Ranged(Reduction):
    """A built-in definition that stays in range where the intermediates of `plain` would not.

    The two give the same bits unless an operation of `plain` overflows or underflows. So a backend
    that can tell runs the plain one first, and most often that alone.
    """

    plain: Reduction
    #: `widen(fields, **params)` takes a state of `plain` to one of this.
    widen: Callable[..., Any]
    #: If nothing had overflowed or underflowed, a widened state leads to the same results.
    widens_exactly: bool = True
    #: Whether inputs of a dtype can take `plain` out of range.
    needed: Callable[[torch.dtype], bool]
    #: From the parameters to a number. If the results of `plain` are finite, and the first is at
    #: least that large, then they are right whatever underflowed. None if results cannot tell.
    least_trusted: Callable[..., float] | None = None

    @cached_property
    def plain_form(self) -> Reduction:
        """`plain`, with the results' dtypes of this one."""
        return replace(self.plain, result_dtype=self.result_dtype)
