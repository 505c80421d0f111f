"""What a stream reduces: the caller's arguments, and those bound to its chunks' shape and dtype."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from reduce_runtime._arguments import NORMS, SIGNATURES, WHOLE, Signature, check_number
from reduce_runtime._call import Call
from reduce_runtime._execute import encode_params
from reduce_runtime._program import Program
from reduce_runtime._reduction import Reduction
from reduce_runtime._specialize import Source, specialize

_NAMES = sorted(set(SIGNATURES) - {"vecdot"})
_TAKE_DTYPE = ("sum", "mean", "prod", "nansum", "nanmean", "vector_norm")
_NAMED_RESULTS = ("aminmax", "max", "min")
_DEFAULTS = {"correction": 1, "ord": 2}


@dataclass(frozen=True, eq=False)
class Request:
    """A reduction and its arguments. Equal requests are one object, which is quick to hash."""

    reduction: str | Reduction
    signature: Signature
    dims: tuple[int, ...] | None
    keepdim: bool
    dtype: torch.dtype | None
    options: tuple[tuple[str, float], ...]

    def __str__(self) -> str:
        arguments = [("dims", self.dims), *self.options, ("dtype", self.dtype)]
        listed = ", ".join(f"{k}={v}" for k, v in arguments if v is not None or k == "dims")
        return f"{self.name}({listed})"

    @property
    def name(self) -> str:
        return self.reduction if isinstance(self.reduction, str) else self.reduction.name

    def call(self, shape: tuple[int, ...], dtype: torch.dtype) -> Call:
        """The one-shot call on a tensor of this shape and dtype, or its error."""
        params = tuple(dict(self.options)[name] for name in self.signature.reduction.params)
        return self.signature.check(shape, dtype, self.dims, self.keepdim, self.dtype, params, None)

    def wrap(self, results: tuple[torch.Tensor, ...]) -> Any:
        """The results as the one-shot function returns them."""
        if len(results) == 1:
            return results[0]
        if self.reduction in _NAMED_RESULTS:
            return getattr(torch.return_types, self.name)(results)
        return results


def parse(reduction: Any, dims: Any, keepdim: Any, dtype: Any, options: dict[str, Any]) -> Request:
    """Check all that can be checked before the first chunk."""
    if not isinstance(reduction, (str, Reduction)):
        raise TypeError(f"reduction must be a name such as 'sum' or a Reduction, got {reduction!r}")
    built_in = isinstance(reduction, str)
    if built_in and reduction not in _NAMES:
        raise ValueError(
            f"{reduction!r} is not a reduction of one input; choose from {', '.join(_NAMES)}"
        )
    definition = reduction if isinstance(reduction, Reduction) else SIGNATURES[reduction].reduction
    name, options = definition.name, dict(options)
    if not isinstance(keepdim, bool):
        raise TypeError(f"{name}(): keepdim must be True or False, got {keepdim!r}")
    if dtype is not None and built_in and name not in _TAKE_DTYPE:
        raise TypeError(f"{name}() takes no dtype; only {', '.join(_TAKE_DTYPE)} do")
    if dtype is not None and not isinstance(dtype, (torch.dtype, type)):
        raise TypeError(f"{name}(): dtype must be a torch.dtype, got {dtype!r}")
    if "dim" in options and "dim" not in definition.params:
        if dims != 0:
            raise TypeError(f"{name}(): give only one of dims and dim")
        dims = options.pop("dim")
    if built_in and "correction" in definition.params and set(options) == {"unbiased"}:
        options = {"correction": bool(options["unbiased"])}
    for unknown in options.keys() - set(definition.params):
        raise TypeError(f"{name}() of a stream takes no argument {unknown!r}")
    values = []
    for param in definition.params:
        value = options.get(param)
        if value is None and not built_in:
            raise TypeError(f"{name}(): its parameter {param!r} is missing; pass {param}=<number>")
        values.append(
            (param, check_number(name, param, _DEFAULTS[param] if value is None else value))
        )
    return _intern(reduction, _parse_dims(name, dims), keepdim, dtype, tuple(values))


def _parse_dims(name: str, dims: Any) -> tuple[int, ...] | None:
    if dims is None:
        return None
    listed = dims if isinstance(dims, (tuple, list)) else [dims]
    if any(isinstance(dim, bool) or not hasattr(dim, "__index__") for dim in listed):
        raise TypeError(f"{name}(): dims must be an int or a tuple of ints, got {dims!r}")
    return tuple(map(operator.index, listed))


@functools.lru_cache(maxsize=256)
def _intern(
    reduction: str | Reduction,
    dims: tuple[int, ...] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
    options: tuple[tuple[str, float], ...],
) -> Request:
    if isinstance(reduction, Reduction):
        signature = Signature(reduction)
    elif reduction in WHOLE and dims is None:
        signature = WHOLE[reduction]
    elif reduction == "vector_norm" and dict(options)["ord"] in NORMS:
        signature = NORMS[dict(options)["ord"]]
    else:
        signature = SIGNATURES[reduction]
    return Request(reduction, signature, dims, keepdim, dtype, options)


@dataclass(frozen=True, eq=False)
class Form:
    """A request bound to chunks of one dtype, whose shapes differ only along `axis`."""

    request: Request
    call: Call
    dtype: torch.dtype
    #: That of a chunk of length 0.
    shape: tuple[int, ...]
    program: Program
    results: tuple[torch.dtype, ...]

    def __str__(self) -> str:
        sizes = ("*" if dim == self.axis else str(size) for dim, size in enumerate(self.shape))
        return f"{self.request} of {self.dtype} ({', '.join(sizes)})"

    @property
    def axis(self) -> int:
        return self.call.dims[0]

    def chunk(self, length: int) -> tuple[int, ...]:
        """The shape of a chunk of this length."""
        return _resized(self.shape, self.axis, length)

    @cached_property
    def step(self) -> int:
        """How many elements of each output one position along `axis` holds."""
        return math.prod(self.shape[dim] for dim in self.call.dims[1:])

    @cached_property
    def kept(self) -> tuple[int, ...]:
        return replace(self.call, keepdim=False).result_shape(self.shape)

    @cached_property
    def outputs(self) -> int:
        return math.prod(self.kept)

    @cached_property
    def params(self) -> tuple[int, ...]:
        return encode_params(self.program, self.call.params)

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal, in every process of one release, for forms whose states can be merged."""
        code = (self.program.digest, self.program.identity, self.params, self.results)
        return (*code, self.dtype, self.shape, self.call.dims)


def bind(request: Request, shape: tuple[int, ...], dtype: torch.dtype) -> Form:
    """The form of a stream that has a chunk of this shape and dtype."""
    axis = _axis(request, len(shape), dtype)
    return _bind(request, _resized(shape, axis, 0), dtype, axis)


@functools.lru_cache(maxsize=256)
def _axis(request: Request, rank: int, dtype: torch.dtype) -> int:
    dims = request.call((1,) * rank, dtype).dims
    if not dims:
        raise RuntimeError(
            f"{request} has no dim to stream along in a {rank}-d chunk; reduce at least one dim, "
            "and pass a single value as value[None]"
        )
    return dims[0]


@functools.lru_cache(maxsize=256)
def _bind(request: Request, shape: tuple[int, ...], dtype: torch.dtype, axis: int) -> Form:
    call = request.call(_resized(shape, axis, 1), dtype)
    typed = specialize(call.reduction, (Source(dtype, taken_as=call.dtype),))
    return Form(request, call, dtype, shape, typed.program, typed.results)


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def difference(mine: Form, theirs: Form) -> str:
    """Names two forms whose keys differ."""
    if str(mine) == str(theirs):
        return f"both are {mine}, but their definitions differ"
    return f"expected {mine}, got {theirs}"
