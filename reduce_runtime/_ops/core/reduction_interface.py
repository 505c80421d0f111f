"""How a reduction is called: torch's rules for its arguments, and its public function."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from reduce_runtime import _private
from reduce_runtime._compiler.formula import is_integral
from reduce_runtime._ops.core import arguments
from reduce_runtime._ops.core.arguments import Dims, check_number, resolve_aliases
from reduce_runtime._ops.core.dispatch import apply, apply_plain
from reduce_runtime._runtime.call import OPERATIONS, Call

if TYPE_CHECKING:
    from reduce_runtime._ops.core.reduction_op import Reduce

Returned = TypeVar("Returned", covariant=True)

# Before 2.7, dynamo builds torch's own named results with the wrong first field.
_OLD_DYNAMO = torch.__version__ < "2.7"
_Found, _Bounds = namedtuple("_Found", "values indices"), namedtuple("_Bounds", "min max")


@dataclass(frozen=True, eq=False)
class Interface:
    """What sets one reduction's arguments and results apart from another's."""

    #: The operators of aten that take the public function's arguments and mean the same.
    aten: tuple[str, ...] = ()
    #: How many inputs the public function has.
    inputs: int = 1
    #: The public function has `dtype=`.
    takes_dtype: bool = False
    #: Its parameters' values, where the caller may leave them out.
    defaults: Mapping[str, float] = field(default_factory=dict)
    #: The class of its results in `torch.return_types`, if they have names.
    named: str | None = None
    #: The record to use in its place: `choose(dims, params)`, for the dims as they were given.
    choose: Callable[[Any, Sequence[float]], Reduce | None] | None = None
    #: `check_dtype(name, input, dtype)` raises, or returns the `dtype=` to use.
    check_dtype: Callable[[str, torch.dtype, Any], torch.dtype | None] | None = None
    #: From the dtypes of the input and of `out` to the `dtype=` that they imply, if any.
    out_dtype: Callable[[torch.dtype, torch.dtype], torch.dtype | None] | None = None
    #: torch refuses to reduce no elements, since it has no identity: a function of the params.
    needs_elements: Callable[..., bool] | None = None
    #: What it raises then: over all dims, and over named ones.
    empty_errors: tuple[type[Exception], type[Exception]] = (RuntimeError, IndexError)
    empty_dims_mean_all: bool = True

    def wrap(self, results: tuple[Tensor, ...]) -> Any:
        """The results as the public function returns them."""
        if len(results) == 1:
            return results[0]
        if self.named is None:
            return results
        if _OLD_DYNAMO and is_dynamo_compiling():
            return (_Bounds if self.named == "aminmax" else _Found)(*results)
        return getattr(torch.return_types, self.named)(results)


def floating(name: str, input: torch.dtype, dtype: torch.dtype | None) -> torch.dtype | None:
    if is_integral(taken := dtype or input):
        raise RuntimeError(
            f"{name}(): needs a floating or complex dtype, got {taken}; pass one as dtype="
        )
    return dtype


def floating_input(name: str, input: torch.dtype, dtype: torch.dtype | None) -> torch.dtype | None:
    """Here `dtype=` does not excuse an integer input."""
    if is_integral(input):
        raise RuntimeError(
            f"{name}(): input must be floating or complex, got {input}; use .float()"
        )
    return floating(name, input, dtype)


def ordered(name: str, input: torch.dtype, dtype: torch.dtype | None) -> torch.dtype | None:
    if (taken := dtype or input).is_complex:
        raise NotImplementedError(f"{name}(): {taken} has no order; pass a real tensor")
    return dtype


def wider(dtype: torch.dtype, other: torch.dtype) -> bool:
    return dtype.is_complex == other.is_complex and dtype.itemsize > other.itemsize


def take_params(record: Reduce, keywords: dict[str, Any]) -> tuple[float, ...]:
    """Its parameters' values, which are removed from the keywords."""
    name, defaults, values = record.name, record.interface.defaults, []
    if "correction" in defaults and "ddof" in keywords and "correction" not in keywords:
        keywords["correction"] = keywords.pop("ddof")
    for param in record.params:
        value = keywords.pop(param, None)
        if value is None and param not in defaults:
            raise TypeError(f"{name}(): its parameter {param!r} is missing; pass {param}=<number>")
        values.append(check_number(name, param, defaults[param] if value is None else value))
    return tuple(values)


def check_call(
    record: Reduce, call: Call, shape: Sequence[int], input: torch.dtype, out: Any = None
) -> Call:
    """The call's normal form, for inputs of this shape and dtype, and an `out` of that dtype."""
    name, dims, dtype, choose = record.name, call.dims, call.dtype, record.interface.choose
    arguments.check_bool(name, "keepdim", call.keepdim)
    params = tuple([check_number(name, "a parameter", value) for value in call.params])
    record = (choose and choose(dims, params)) or record
    rules = record.interface
    if dtype is None and out is not None and rules.out_dtype is not None:
        dtype = rules.out_dtype(input, out)
    dtype = arguments.check_dtype(name, dtype)
    if rules.check_dtype is not None:
        dtype = rules.check_dtype(name, input, dtype)
    reduced = arguments.check_dims(name, dims, len(shape), rules.empty_dims_mean_all)
    if rules.needs_elements and rules.needs_elements(*params) and not call.masked:
        named = dims is not None and not (isinstance(dims, (tuple, list)) and not dims)
        for dim in reduced:
            if is_compiling():  # a size that depends on data is checked later
                _private.check(shape[dim] != 0)
            elif shape[dim] == 0:
                error = rules.empty_errors[1 if named else 0]
                raise error(f"{name}(): dim {dim} has size 0; it needs at least one element")
    if record.variants:
        unsigned = (dtype or input) == torch.uint64
        for variant in (
            "" if dtype is None else "dtype",
            "uint64" if unsigned else "",
            f"out={out}",
        ):
            if variant in record.variants:
                record = OPERATIONS[f"{record.key}:{variant}"]  # type: ignore[assignment]
                break
    params = params if record.params else ()
    return Call(record, reduced, call.keepdim, dtype, params, call.backend, call.masked)


class Reducer(Protocol):
    __name__: str

    def __call__(
        self, input: Tensor, dims: Dims = None, keepdim: bool = False, **keywords: Any
    ) -> Tensor: ...


def function_of(record: Reduce, doc: str) -> Reducer:
    """The public function of a reduction with one input, one result and no parameter.

    `dim` is spelled out, since finding it among the aliases would add a tenth to a small call.
    """
    name = record.name

    def with_dtype(
        input: Tensor,
        dims: Dims = None,
        keepdim: bool = False,
        *,
        dim: Dims = None,
        dtype: torch.dtype | None = None,
        where: Tensor | None = None,
        out: Tensor | None = None,
        backend: str | None = None,
        **aliases: Any,
    ) -> Tensor:
        if dims is None and not aliases:
            dims = dim
        elif aliases or dim is not None:
            dims, keepdim = resolve_aliases(name, dims, keepdim, aliases, dim)
        if dtype is None and where is None and out is None and backend is None:
            return apply_plain(record, input, dims, keepdim)
        return apply(record, (input,), dims, keepdim, dtype, (), out, backend, where)[0]

    def without_dtype(
        input: Tensor,
        dims: Dims = None,
        keepdim: bool = False,
        *,
        dim: Dims = None,
        where: Tensor | None = None,
        out: Tensor | None = None,
        backend: str | None = None,
        **aliases: Any,
    ) -> Tensor:
        if dims is None and not aliases:
            dims = dim
        elif aliases or dim is not None:
            dims, keepdim = resolve_aliases(name, dims, keepdim, aliases, dim)
        if where is None and out is None and backend is None:
            return apply_plain(record, input, dims, keepdim)
        return apply(record, (input,), dims, keepdim, None, (), out, backend, where)[0]

    return published(with_dtype if record.interface.takes_dtype else without_dtype, name, doc)


def published(function: Any, name: str, doc: str) -> Any:
    """A closure, as a public function of this name."""
    # Code of its own gives it its name in tracebacks, and its own cache in torch.compile.
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function
