"""A call of one of torch's operators, made from its schema and some arguments given by name."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._catalogue import tensors
from reduce_runtime._override.operators import Operator

#: By the "1d", "2d" or "3d" in an operator's name, the shape of its input.
USUAL_SHAPES = {0: (512, 1024), 1: (16, 32, 1024), 2: (4, 32, 64, 64), 3: (2, 16, 24, 24, 24)}


@dataclass(frozen=True)
class Input:
    """An argument that is made from normal values. Without a shape, it has the call's."""

    make: Callable[[Tensor], Any] = lambda x: x
    shape: tuple[int, ...] | None = None

    def then(self, change: Callable[[Tensor], Any]) -> Input:
        return Input(lambda x: change(self.make(x)), self.shape)


@functools.cache
def _overloads() -> Mapping[str, list[Operator]]:
    found: dict[str, list[Operator]] = {}
    for operator in map(Operator, sorted(_private.operator_names())):
        found.setdefault(operator.family, []).append(operator)
    return found


def overloads(name: str) -> list[Operator]:
    """Those that `name` stands for, as a key of the routes does."""
    family, _, overload = name.partition(".")
    return [
        x
        for x in _overloads().get(family.removesuffix("_"), ())
        if overload in ("", x.overload or "default") and not x.outs
    ]


def function_of(operator: Operator) -> Callable[..., Any]:
    return getattr(getattr(torch.ops.aten, operator.name), operator.overload or "default")


class Call:
    """It takes the overload that uses most of `given`, and then the one with most tensors.

    A tuple stands for normal values of that shape, and one integer for a list of equal ones. A
    required argument that is not given is taken from `usual`, or is a tensor of the shape `like`.
    """

    def __init__(self, name: str, given: Mapping[str, Any], usual: Mapping[str, Any]) -> None:
        def suits(x: Operator) -> tuple[Any, ...]:
            single = {key: kind in ("Tensor", "Optional[Tensor]") for key, kind in x.types.items()}
            used = sum(single.get(k) == isinstance(v, (Input, tuple)) for k, v in given.items())
            return x.name == name.partition(".")[0], used, sum(single.values()), -len(single)

        self.operator = max(overloads(name), key=suits)
        dims = int(found[1]) if (found := re.search(r"(\d)d", name)) else 0
        self._like = given.get("like", USUAL_SHAPES[dims])
        self.shapes: list[tuple[int, ...]] = []
        self.values: dict[str, Any] = {}
        for argument in self.operator.arguments:
            key, kind = argument.name, str(argument.type)
            if key in given or not argument.has_default_value():
                if key in given:
                    value = given[key]
                elif kind == "Tensor":
                    value = given.get("each", Input())
                else:
                    value = None if kind.startswith("Optional") else usual[key]
                if "List[int]" in kind and isinstance(value, int):
                    value = [value] * (dims or 1)
                self.values[key] = self._with_shapes(value)

    def _with_shapes(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._with_shapes, value))
        value = Input(shape=value) if isinstance(value, tuple) else value
        if isinstance(value, Input):
            self.shapes.append(self._like if value.shape is None else value.shape)
        return value

    def arguments(self, *normal: Tensor) -> list[Any]:
        """Given a tensor for each of `shapes`, a value for each name in `values`."""

        def made(value: Any, sources: Iterator[Tensor]) -> Any:
            if isinstance(value, list):
                return [made(x, sources) for x in value]
            return value.make(next(sources)) if isinstance(value, Input) else value

        return made(list(self.values.values()), iter(normal))

    def __call__(self, *arguments: Any) -> Any:
        return self._function(**dict(zip(self.values, arguments, strict=True)))

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return function_of(self.operator)

    def backward_call(self, name: str, *normal: Tensor) -> Sequence[Any]:
        """The call of the operator `name` that torch's own backward pass makes, as a function."""
        calls = []

        class Recorder(_private.DispatchMode):
            def __torch_dispatch__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
                if function.__name__.partition(".")[0] == name:
                    calls.append(functools.partial(function, *args, **kwargs))
                return function(*args, **kwargs)

        arguments = self.arguments(*(x.clone() for x in normal))
        for key, x in zip(self.values, arguments, strict=True):
            if isinstance(x, Tensor) and x.is_floating_point() and not _CONSTANT.match(key):
                x.requires_grad_()
        y = tensors(self(*arguments))[0]
        with Recorder():
            y.backward(y.detach().cos())
        return [torch.no_grad()(calls[0])]


_CONSTANT = re.compile("target|running_|random_samples")
