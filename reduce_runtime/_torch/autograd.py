"""Recording a call for reverse and forward differentiation.

torch.library.register_autograd has no forward mode and does not work under torch.func. The
operator's kernel here records one level of derivative and dispatches on, as torch's own do.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._runtime.call import Call, Outline, Saved
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime._runtime.prepared import Prepared
from reduce_runtime._torch.operators import LIBRARY, REDUCE, parse, untraced


class _Recording(NamedTuple):
    """What a node remembers beside tensors. Numbers count the inputs and then the results."""

    call: Call
    inputs: int
    outlines: list[Outline]
    kept: Collection[int]
    #: Stand-ins for the rest, if many nodes will share them.
    blanks: dict[int, Tensor]


class Runner(NamedTuple):
    """A call that is not prepared, such as one on shards. `run` takes its inputs."""

    call: Call
    run: Callable[[Any], tuple[Tensor, ...]]
    forward_mode: bool = False


def _recording(runner: Prepared | Runner, inputs: Tensors, results: Tensors) -> _Recording:
    def saves() -> Collection[int]:
        flows = any(map(_differentiable, results)) and any(x.requires_grad for x in inputs)
        return sorted(runner.call.operation.saves(runner.call, inputs, results)) if flows else []

    outlines = [Outline(x.shape, x.dtype, x.device) for x in (*inputs, *results)]
    if isinstance(runner, Runner):
        return _Recording(runner.call, len(inputs), outlines, saves(), {})
    if (kept := runner.checked.saves) is None:
        kept = runner.checked.saves = saves()
    blanks = {k: outline.blank() for k, outline in enumerate(outlines) if k not in kept}
    runner.recording = _Recording(runner.call, len(inputs), outlines, kept, blanks)
    return runner.recording


#: A Function's own `apply` would start again from the outermost transform, and takes longer than
#: a small reduction. It does for plain tensors, which are under no transform.
_Node: Any = _private.OneLevel if _private.has("OneLevel") else torch.autograd.Function


class Reduce(_Node):
    @staticmethod
    def forward(
        ctx: Any, runner: Prepared | Runner, params: tuple[float, ...], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        results = runner.run(inputs, *params)
        recording = getattr(runner, "recording", None) or _recording(runner, inputs, results)
        ctx.recording = (
            recording._replace(call=runner.call.but(params=params)) if params else recording
        )
        ctx.set_materialize_grads(False)
        # As in torch, a tensor that the derivative does not read may be freed or changed in place.
        if recording.kept:
            tensors = inputs + results
            ctx.save_for_backward(*[tensors[k] for k in recording.kept])
        if type(runner) is Runner and runner.forward_mode:
            ctx.save_for_forward(*inputs, *results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, inputs, outlines, kept, blanks = ctx.recording
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * (2 + inputs)
        tensors = blanks | dict(zip(kept, ctx.saved_tensors, strict=True)) if kept else blanks
        saved = Saved(call, inputs, outlines, tensors)
        return None, None, *call.operation.gradients(saved, grads, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, inputs, outlines, *_ = ctx.recording
        # With forward mode left off, the jvp of a jvp would silently be zero.
        with _private.set_forward_grad_enabled(True):
            tensors = [_primal(x) for x in ctx.saved_tensors]
            if not any(map(_differentiable, tensors[inputs:])):
                return (None,) * (len(tensors) - inputs)
            saved = Saved(call, inputs, outlines, dict(enumerate(tensors)))
            return tuple(call.operation.tangents(saved, tangents[2:]))


#: `record(runner, params, *inputs)`
record: Callable[..., tuple[Tensor, ...]] = Reduce.apply


def _differentiable(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _primal(x: Tensor) -> Tensor:
    return _private.unpack_dual(x, 0).primal if _differentiable(x) else x


@untraced
def _record(inputs: list[Tensor], mask: Tensor | None, *options: Any) -> list[Tensor]:
    reverse = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    forward = any(
        _differentiable(x) and _private.unpack_dual(x, 0).tangent is not None for x in inputs
    )
    if not (reverse or forward):
        with _private.BelowAutograd():
            return REDUCE(inputs, mask, *options)
    call, tensors = parse(inputs, mask, *options)
    grad_enabled = torch.is_grad_enabled()

    def run(tensors: Tensors) -> tuple[Tensor, ...]:
        values, mask = (tensors[:-1], tensors[-1]) if call.masked else (tensors, None)
        # A Function turns both modes off, but the enclosing transforms of torch.func need them.
        with (
            torch.set_grad_enabled(grad_enabled),
            _private.set_forward_grad_enabled(True),
            _private.BelowAutograd(),
        ):
            return tuple(REDUCE(values, mask, *options))

    _private.require("OneLevel")
    with _private.single_level():
        return list(record(Runner(call, run, forward), (), *tensors))


def register() -> None:
    LIBRARY.impl("reduce", _record, "Autograd")
