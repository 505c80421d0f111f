"""Reverse and forward differentiation of the operator.

torch.library.register_autograd has no forward mode and does not work under torch.func. This
kernel records one level of derivative and dispatches on, as those of torch's own operators do.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from reduce_runtime._torch import derivatives
from reduce_runtime._torch.derivatives import Site
from reduce_runtime._torch.frames import untraced
from reduce_runtime._torch.operators import LIBRARY, OPTIONS, REDUCE, Options


def _below_autograd(inputs: Sequence[Tensor], mask: Tensor | None, options: Options) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return REDUCE(inputs, mask, *options)


class Reduce(_SingleLevelFunction):
    """Not a Function, whose `apply` would start again from the outermost transform."""

    @staticmethod
    def forward(
        ctx: Any, options: Options, grad_enabled: bool, mask: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        # A Function turns both modes off, but the enclosing transforms of torch.func need them.
        with torch.set_grad_enabled(grad_enabled), forward_ad._set_fwd_grad_enabled(True):
            results = _below_autograd(inputs, mask, options)
        ctx.options, ctx.inputs = options, len(inputs)
        ctx.set_materialize_grads(False)
        saved = [*inputs, *results]
        # As in torch, a sum keeps no tensor alive, and its tensors may be changed in place.
        ctx.outlines = None
        if derivatives.is_linear(options.key):
            ctx.outlines, saved = [(x.shape, x.dtype, x.device) for x in saved], []
        ctx.save_for_backward(mask, *saved)
        ctx.save_for_forward(mask, *saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        site = _site(ctx, ctx.saved_tensors)
        flows = any(grad is not None for grad in grads)
        gradients = [
            _gradient(site, number, grads) if flows and needed else None
            for number, needed in enumerate(ctx.needs_input_grad[3:])
        ]
        return None, None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # With forward mode left off, the jvp of a jvp would silently be zero.
        with forward_ad._set_fwd_grad_enabled(True):
            site = _site(ctx, [_primal(x) for x in ctx.saved_tensors])
            exact = not any(map(_differentiable, site.results))
            outgoing = [] if exact else derivatives.tangents(site, tangents[3:])
        return *outgoing, *[None] * (len(site.results) - len(outgoing))


def _differentiable(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _primal(x: Tensor | None) -> Tensor | None:
    return x if x is None or not _differentiable(x) else torch._unpack_dual(x, 0).primal


def _site(ctx: Any, saved: Sequence[Any]) -> Site:
    mask, *tensors = saved
    for shape, dtype, device in ctx.outlines or ():
        tensors.append(torch.empty((), dtype=dtype, device=device).expand(shape))
    return Site(tensors[: ctx.inputs], mask, tensors[ctx.inputs :], ctx.options)


def _gradient(site: Site, number: int, grads: Sequence[Tensor | None]) -> Tensor:
    """A traced backward pass holds one opaque operator: fused, a rule would round otherwise.

    A plain sum's does no arithmetic, and stays a view.
    """
    traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None
    if traced and not torch.is_grad_enabled() and site.options.key != "sum":
        gradient = torch.ops.reduce_runtime.reduce_backward.default
        return gradient(grads, number, site.inputs, site.mask, site.results, *site.options)
    return derivatives.gradient(site, number, grads)


@untraced
def _real_backward(
    grads: list[Tensor | None],
    number: int,
    inputs: list[Tensor],
    mask: Tensor | None,
    results: list[Tensor],
    *options: Any,
) -> Tensor:
    with torch.no_grad():
        gradient = derivatives.gradient(
            Site(inputs, mask, results, Options(*options)), number, grads
        )
        return gradient.resolve_conj().resolve_neg().contiguous()


def _fake_backward(grads: Any, number: int, inputs: list[Tensor], *rest: Any) -> Tensor:
    return inputs[number].new_empty(inputs[number].shape)


@untraced
def _record(inputs: list[Tensor], mask: Tensor | None, *arguments: Any) -> list[Tensor]:
    options, grad_enabled = Options(*arguments), torch.is_grad_enabled()
    reverse = grad_enabled and any(x.requires_grad for x in inputs)
    forward = any(
        _differentiable(x) and torch._unpack_dual(x, 0).tangent is not None for x in inputs
    )
    if not (reverse or forward):
        return _below_autograd(inputs, mask, options)
    node: Any = Reduce
    with enable_single_level_autograd_function():
        return list(node.apply(options, grad_enabled, mask, *inputs))


def register() -> None:
    LIBRARY.impl("reduce", _record, "Autograd")
    LIBRARY.define(
        "reduce_backward(Tensor?[] grads, int number, Tensor[] inputs, Tensor? mask, "
        f"Tensor[] results, {OPTIONS}) -> Tensor"
    )
    LIBRARY.impl("reduce_backward", _real_backward, "CompositeExplicitAutograd")
    torch.library.register_fake("reduce_runtime::reduce_backward", _fake_backward, lib=LIBRARY)
