"""`GradScaler`'s operators, and the steps of the fused optimizers.

A fused step is torch's loop as one map: each line is one of the loop's operators, and rounds to the
weight's dtype as that does. So it has the loop's bits, and passes over memory once.
"""

from __future__ import annotations

import collections
import functools
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._override.routes.functions import CLOSED
from reduce_runtime._override.routes.route import Route
from reduce_runtime._reduction import accumulator
from reduce_runtime._runtime.call import READERS
from reduce_runtime.scalar import Scalar, maximum, sqrt
from reduce_runtime.scalar._dtypes import cast

aten = torch.ops.aten

Rounding = Callable[[Scalar], Scalar]
#: The most elements of a weight that is stacked, and of a stack.
_SMALL, _STACKED = 1 << 15, 1 << 17


def _adam(r: Rounding, g: Scalar, w: Scalar, m: Scalar, v: Scalar, *top: Scalar, **n: Any) -> Any:
    m = r(CLOSED["lerp"](m, g, n["share1"]))
    v = r(r(v * n["beta2"]) + n["share2"] * g * g)
    top = tuple(maximum(x, v) for x in top)
    size = r(r(r(sqrt((*top, v)[0])) / n["root"]) + n["eps"])
    return (r(w * n["kept"]) if "kept" in n else w) + n["rate"] * m / size, m, v, *top


def _sgd(r: Rounding, g: Scalar, w: Scalar, *speed: Scalar, **n: Any) -> Any:
    if speed:
        speed = (r(r(speed[0] * n["momentum"]) + n["share"] * g) if "share" in n else g,)
        g = r(g + n["ahead"] * speed[0]) if "ahead" in n else speed[0]
    return w + n["rate"] * g, *speed


def _adagrad(r: Rounding, g: Scalar, w: Scalar, total: Scalar, **n: Any) -> Any:
    total = r(total + g * g)
    return w + n["rate"] * g / r(r(sqrt(total)) + n["eps"]), total


@functools.cache
def _formula(rule: Any, dtype: torch.dtype, maximize: bool, names: tuple[str, ...]) -> Formula:
    def step(g: Scalar, w: Scalar, *state: Scalar, **n: Scalar) -> Any:
        r: Any = functools.partial(cast, source=accumulator(dtype), target=dtype)
        g = -g if maximize else g
        return rule(r, r(g + n["decay"] * w) if "decay" in n else g, w, *state, **n)

    key = json.dumps([rule.__name__, str(dtype).removeprefix("torch."), maximize, names])
    return Formula(f"_fused{rule.__name__}", step, f"optimizer {key}", names)


def _read(key: str, *_dtypes: Any) -> Formula:
    name, dtype, maximize, names = json.loads(key)
    rule = {rule.__name__: rule for rule in (_adam, _sgd, _adagrad)}[name]
    return _formula(rule, getattr(torch, dtype), maximize, tuple(names))


READERS["optimizer"] = _read


def _steps(rule: Any, maximize: bool, jobs: Iterable[tuple[Any, dict[str, Any]]]) -> None:
    """Each job is a gradient, its weight and its state, and the numbers of their step.

    A number that is None stands for an operator that the loop skips. Small weights that are alike
    are stacked, since a launch takes longer than their arithmetic.
    """
    alike: dict[Any, list[Any]] = collections.defaultdict(list)
    for tensors, numbers in jobs:
        x = tensors[0]
        alike[(x.shape, x.dtype, x.device, *numbers.items())].append(tensors)
    for (shape, dtype, _, *pairs), group in alike.items():
        names, params = zip(*[(name, float(n)) for name, n in pairs if n is not None], strict=True)
        run = functools.partial(apply, _formula(rule, dtype, maximize, names), params=params)
        apart = len({tensors[1].untyped_storage().data_ptr() for tensors in group}) == len(group)
        count = _STACKED // max(shape.numel(), 1) if apart and shape.numel() <= _SMALL else 1
        for some in (group[k : k + count] for k in range(0, len(group), count)):
            lists = list(zip(*some, strict=True))
            inputs = tuple(map(torch.stack, lists) if some[1:] else some[0])
            run(inputs, out=inputs[1:])
            for written, stack in zip(lists[1:], inputs[1:], strict=True) if some[1:] else ():
                aten._foreach_copy_(written, stack.unbind())


def _counted(steps: list[Tensor]) -> list[float]:
    """Add one to each, and read them all with one wait."""
    counts = torch.stack([step.to(steps[0].device) for step in steps]) + 1
    aten._foreach_copy_(steps, counts.unbind())
    return counts.tolist()


def adam(
    weights: Any, grads: Any, means: Any, squares: Any, tops: Any, steps: Any, **o: Any
) -> None:
    lr, beta1, beta2, decay = o["lr"], o["beta1"], o["beta2"], o["weight_decay"]
    fixed = {"share1": 1 - beta1, "beta2": beta2, "share2": 1 - beta2, "eps": o["eps"]}
    if decay:
        fixed |= {"kept": 1 - lr * decay} if o["decoupled_weight_decay"] else {"decay": decay}
    numbers = [
        fixed | {"rate": -(lr / (1 - beta1**step)), "root": (1 - beta2**step) ** 0.5}
        for step in _counted(steps)
    ]
    tensors = zip(grads, weights, means, squares, *[tops] * bool(o["amsgrad"]), strict=True)
    _steps(_adam, o["maximize"], zip(tensors, numbers, strict=True))


def sgd(weights: Any, grads: Any, speeds: Any, **o: Any) -> None:
    fixed = {"rate": -o["lr"], "decay": o["weight_decay"] or None, "momentum": o["momentum"]}
    fixed["ahead"] = o["momentum"] if o["nesterov"] else None
    numbers = [fixed | {"share": 1 - o["dampening"]} for _ in grads]
    for k, speed in enumerate(speeds if o["momentum"] else ()):
        if speed is None:
            numbers[k]["share"], speeds[k] = None, torch.empty_like(grads[k])
    tensors = zip(grads, weights, *[speeds] * bool(o["momentum"]), strict=True)
    _steps(_sgd, o["maximize"], zip(tensors, numbers, strict=True))


def adagrad(weights: Any, grads: Any, totals: Any, steps: Any, **o: Any) -> None:
    fixed = {"eps": o["eps"], "decay": o["weight_decay"] or None}
    numbers = [
        fixed | {"rate": -(o["lr"] / (1 + (n - 1) * o["lr_decay"]))} for n in _counted(steps)
    ]
    tensors = zip(grads, weights, totals, strict=True)
    _steps(_adagrad, o["maximize"], zip(tensors, numbers, strict=True))


def _unscale(grads: list[Tensor], found: Tensor, factor: Tensor, out: Any = None) -> None:
    """With `out` among its arguments, it is left to write its tensors itself."""
    if sizes := [rr.vector_norm(x, math.inf) for x in grads if x.numel()]:
        found.masked_fill_(~torch.stack(sizes).isfinite().all(), 1)
    for x in grads:
        with_serving(False, x.mul_, factor.view(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found: Tensor, up: float, down: float, wait: int, out: Any = None
) -> Tensor:
    failed = found.view(scale.shape) != 0
    grows = (streak.view(scale.shape) + 1 == wait) & ~failed
    grown = (scale * up).where(grows & (scale * up).isfinite(), scale)
    streak.add_(1).masked_fill_((failed | grows).view(streak.shape), 0)
    return scale.copy_((scale * down).where(failed, grown))


ROUTES = {
    "_amp_foreach_non_finite_check_and_unscale_": Route(_unscale, by_shard=True),
    "_amp_update_scale_": Route(_update_scale),
}
