"""Derivatives of traced values: one rule for each operation or elementary function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from reduce_runtime.scalar._ir import Op
from reduce_runtime.scalar._value import Scalar, TraceError, convert, where

F = TypeVar("F", bound=Callable[..., Scalar])

#: While this is set, a call of a differentiable function returns `stand_in(name, *arguments)`.
#: `rr.map` uses it to record `exp` and the like by name, without expanding them.
outlining: ContextVar[Callable[..., Scalar] | None] = ContextVar("outlining", default=None)
#: Every differentiable function, by its name. Stored graphs hold these names.
FUNCTIONS: dict[str, Callable[..., Scalar]] = {}


class Rule(NamedTuple):
    """A value as a function of `inputs`, whatever it is computed from."""

    inputs: tuple[Scalar, ...]
    #: `pullback(g, y)` takes the gradient `g` of the value `y` to one, or None, for each input.
    pullback: Callable[[Scalar, Scalar], Sequence[Scalar | None]]


def with_derivative(
    value: Scalar,
    inputs: Sequence[Scalar],
    pullback: Callable[[Scalar, Scalar], Sequence[Scalar | None]],
) -> Scalar:
    """The same value, differentiated by `pullback`. With no inputs it counts as a constant."""
    copy = Scalar(value.op, value.type, value.args, value.value)
    copy.rule = Rule(tuple(inputs), pullback)
    return copy


def differentiable(*rules: Callable[..., Scalar]) -> Callable[[F], F]:
    """Give a function one rule for each argument: `rule(g, y, *arguments)`, with `y` its value."""

    def decorate(function: F) -> F:
        name = function.__name__

        @functools.wraps(function)
        def traced(*arguments: Any, **named: Any) -> Scalar:
            if named:
                arguments = inspect.signature(function).bind(*arguments, **named).args
            if stand_in := outlining.get():
                return stand_in(name, *arguments)
            value = function(*arguments)
            pairs = [p for p in zip(arguments, rules, strict=False) if isinstance(p[0], Scalar)]
            return with_derivative(
                value, [x for x, _ in pairs], lambda g, y: [r(g, y, *arguments) for _, r in pairs]
            )

        if FUNCTIONS.setdefault(name, traced) is not traced:
            name = f"{function.__module__}.{name}.{len(FUNCTIONS)}"
            FUNCTIONS[name] = traced
        return cast(F, traced)

    return decorate


def index() -> Scalar:
    """Within `rr.map`: the element's int64 position in the inputs' broadcast shape, row-major."""
    if stand_in := outlining.get():
        return stand_in("index")
    raise TraceError(
        "index() is known only inside the function of rr.map; a reduction's lift gets its "
        "element's position by naming a parameter `index`"
    )


def sign(x: Scalar) -> Scalar:
    """1, -1, or else 0."""
    return where(x > 0, 1, where(x < 0, -1, x.like(0)))


def _share(g: Scalar, loses: Scalar, ties: Scalar) -> Scalar:
    """One operand's part of the gradient of a minimum or maximum."""
    return where(loses, 0, where(ties, g * 0.5, g))


#: `rule(g, y, *arguments)`. At a kink or a tie they do what torch's operators do.
_RULES: dict[Op, Callable[..., Sequence[Scalar | None]]] = {
    Op.ADD: lambda g, y, a, b: (g, g),
    Op.SUB: lambda g, y, a, b: (g, -g),
    Op.MUL: lambda g, y, a, b: (g * b, g * a),
    Op.DIV: lambda g, y, a, b: (g / b, -g * (a / b / b)),
    Op.SQRT: lambda g, y, a: (g / (2 * y),),
    Op.NEG: lambda g, y, a: (-g,),
    Op.ABS: lambda g, y, a: (g * sign(a),),
    Op.MIN: lambda g, y, a, b: (_share(g, a > b, a == b), _share(g, b > a, a == b)),
    Op.MAX: lambda g, y, a, b: (_share(g, a < b, a == b), _share(g, b < a, a == b)),
    Op.SELECT: lambda g, y, chosen, a, b: (None, where(chosen, g, 0), where(chosen, 0, g)),
    Op.CONVERT: lambda g, y, a: (g,),
}


def rule_of(y: Scalar) -> Rule:
    if y.rule is not None:
        return y.rule
    if y.op in _RULES and y.type.is_float:
        rule, args = _RULES[y.op], y.args
        return Rule(args, lambda g, y: rule(g, y, *args))
    return Rule((), lambda g, y: ())


def in_order(roots: Iterable[Scalar], inputs_of: Callable[[Scalar], Sequence[Scalar]]) -> list[Any]:
    """The roots and all that they depend on, each after its inputs."""
    order: dict[int, Scalar] = {}
    pending = list(roots)[::-1]
    while pending:
        if waiting := [x for x in inputs_of(pending[-1]) if id(x) not in order]:
            pending += reversed(waiting)
        else:
            order.setdefault(id(pending[-1]), pending[-1])
            pending.pop()
    return list(order.values())


def pull_back(
    seeds: Sequence[tuple[Scalar, Any, Any]],
    wanted: Sequence[Scalar],
    place_of: Callable[[Scalar], Any],
    gather: Callable[[Scalar, Any, Any], Any],
) -> list[Scalar | None]:
    """The gradient of each wanted value, or None where none flows.

    A *place* is the dims along which a value is constant. A seed is a value, its gradient, and that
    gradient's place. The gradients that reach a value are added up separately for each place, and
    `gather(value, gradient, place)` sums each over the dims along which the value was broadcast.
    """
    reached = {id(x) for x in wanted}
    ends, order = set(reached), []
    for y in in_order((y for y, _, _ in seeds), lambda y: rule_of(y).inputs):
        if id(y) in ends or any(id(x) in reached for x in rule_of(y).inputs):
            reached.add(id(y))
            order.append(y)
    arrived: dict[int, dict[Any, Any]] = {}

    def send(x: Scalar, g: Any, place: Any) -> None:
        if g is not None and id(x) in reached:
            g = convert(g, x.type) if isinstance(g, Scalar) else g
            sums = arrived.setdefault(id(x), {})
            sums[place] = sums[place] + g if place in sums else g

    for seed in seeds:
        send(*seed)
    gradients = {}
    for y in reversed(order):
        if parts := [gather(y, g, place) for place, g in arrived.pop(id(y), {}).items()]:
            g = gradients[id(y)] = sum(parts[1:], parts[0])
            if id(y) not in ends:
                rule = rule_of(y)
                for x, part in zip(rule.inputs, rule.pullback(g, y), strict=True):
                    send(x, part, place_of(y))
    return [gradients.get(id(x)) for x in wanted]
