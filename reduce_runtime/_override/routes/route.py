"""How one family of torch's operators is served."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._runtime.out import fill

Serve = Callable[..., Any]
Fit = Callable[[dict[str, Any]], None]

#: The values of a loss's `reduction` argument.
NONE, MEAN, SUM = range(3)


class Check(enum.Enum):
    """Which calls are rehearsed on torch's kernel, in miniature: the first for each of these."""

    NONE = enum.auto()
    #: None either. The route's errors are the program's, and it declines with a `BackendError`.
    OWN = enum.auto()
    #: The dtype and rank of the only tensor. Results keep our strides.
    DTYPE = enum.auto()
    LAYOUT = enum.auto()


class Route(NamedTuple):
    #: It takes the arguments of every overload. The in-place and `out=` forms are made from it,
    #: through its own `out` if it has one. To raise is to decline, so that torch's kernel runs and
    #: is counted. NotImplemented means that the call is not this route's business.
    serve: Serve
    #: Also catch the call above autograd, so that it has our derivative and is not taken apart.
    above_autograd: bool = False
    #: Catch it above vmap, which would rewrite it into other operators.
    above_vmap: bool = False
    #: Given the arguments, whether the call is exact as torch runs it. Above autograd, whether
    #: it can go on down.
    leaves: Callable[..., bool] | None = None
    check: Check = Check.LAYOUT
    #: False if it only calls other operators, which are counted.
    counted: bool = True
    #: `serve` is given the first call of each kind, and returns the function for that kind. It
    #: may look at types, dtypes, devices and ranks, but at no size and no number.
    prepares: bool = False
    #: Each element of a result depends on one of each input, so DTensor may run it on its shards.
    by_shard: bool = False
    #: It takes the call above autograd, after a function that sends one on to torch's derivative.
    around: Callable[..., Any] | None = None
    #: The values of torch's global switches that its checks or strides depend on.
    switches: Callable[[], Hashable] | None = None
    #: It writes at indices, so what it writes shares no memory with any argument but the first.
    indexed: bool = False
    #: It edits a miniature's arguments, which it gets by name, so that their sizes go together.
    fit: Fit | None = None


#: A route that catches a call as the program wrote it.
on_top = partial(Route, above_autograd=True, above_vmap=True)


def check_shape(name: str, x: Tensor, shape: Sequence[int]) -> None:
    if x.shape != tuple(shape):
        raise RuntimeError(f"{name} has shape {tuple(x.shape)}, but must have {tuple(shape)}")


def edited(x: Tensor, out: Tensor | None, edit: Serve, *args: Any) -> Tensor:
    """Apply an in-place operator to `x` if that is `out`, and otherwise to a copy."""
    result = edit(x if out is x else x.clone(), *args)
    return result if out is None or out is x else fill(edit.__name__, [out], [result])[0]


def from_parts(function: Callable[..., Any], **options: Any) -> Route:
    """Run a function of torch's other operators, which are served and counted in their turn."""
    return Route(partial(with_serving, False, function), counted=False, **options)
