"""`GradScaler`'s operators, and the steps of the fused optimizers.

A fused step is torch's loop as one map: each line is one of the loop's operators, and rounds to the
weight's dtype as that does. So it has the loop's bits, and passes over memory once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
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
from reduce_runtime.scalar import Scalar, maximum, sqrt
from reduce_runtime.scalar._dtypes import cast

Rounding = Callable[[Scalar], Scalar]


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

    return Formula(rule.__name__, step, f"optim::{rule.__name__}{dtype}{maximize}{names}", names)


def _step(rule: Any, grad: Tensor, written: list[Any], maximize: bool, **numbers: Any) -> None:
    """A number that is None stands for an operator that the loop skips."""
    numbers = {name: float(x) for name, x in numbers.items() if x is not None}
    formula = _formula(rule, grad.dtype, maximize, tuple(numbers))
    apply(formula, (grad, *written), params=tuple(numbers.values()), out=tuple(written))


def _counted(steps: list[Tensor]) -> list[float]:
    """Add one to each, and read them all with one wait."""
    return torch.stack([step.add_(1).to(steps[0].device) for step in steps]).tolist()


def adam(
    weights: Any, grads: Any, means: Any, squares: Any, tops: Any, steps: Any, **o: Any
) -> None:
    lr, beta1, beta2, decay = o["lr"], o["beta1"], o["beta2"], o["weight_decay"]
    fixed = {"share1": 1 - beta1, "beta2": beta2, "share2": 1 - beta2, "eps": o["eps"]}
    if decay:
        fixed |= {"kept": 1 - lr * decay} if o["decoupled_weight_decay"] else {"decay": decay}
    for k, step in enumerate(_counted(steps)):
        written = [weights[k], means[k], squares[k], *tops[k : k + o["amsgrad"]]]
        rate, root = -lr / (1 - beta1**step), (1 - beta2**step) ** 0.5
        _step(_adam, grads[k], written, o["maximize"], rate=rate, root=root, **fixed)


def sgd(weights: Any, grads: Any, speeds: Any, **o: Any) -> None:
    fixed = {"rate": -o["lr"], "decay": o["weight_decay"] or None, "momentum": o["momentum"]}
    fixed["ahead"] = o["momentum"] if o["nesterov"] else None
    for k, grad in enumerate(grads):
        share, written = 1 - o["dampening"], [weights[k]]
        if o["momentum"]:
            if speeds[k] is None:
                share, speeds[k] = None, torch.empty_like(grad)
            written.append(speeds[k])
        _step(_sgd, grad, written, o["maximize"], share=share, **fixed)


def adagrad(weights: Any, grads: Any, totals: Any, steps: Any, **o: Any) -> None:
    fixed = {"eps": o["eps"], "decay": o["weight_decay"] or None}
    for k, step in enumerate(_counted(steps)):
        rate = -o["lr"] / (1 + (step - 1) * o["lr_decay"])
        _step(_adagrad, grads[k], [weights[k], totals[k]], o["maximize"], rate=rate, **fixed)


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
