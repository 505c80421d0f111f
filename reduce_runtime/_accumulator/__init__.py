"""Reducing a tensor chunk by chunk, with the bits of one call on the whole."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from reduce_runtime import _execute
from reduce_runtime._accumulator import blocks, checkpoint
from reduce_runtime._accumulator.request import Form, bind, difference, parse
from reduce_runtime._accumulator.stack import Stack, rows_at_risk
from reduce_runtime._accumulator.stretch import Stretch, home, step_for
from reduce_runtime._arguments import check_tensor
from reduce_runtime._reduction import Reduction
from reduce_runtime._registry import chosen, find


class Accumulator:
    """Takes consecutive chunks along the first reduced dim, and holds O(log R) states.

    A method that raises leaves it as it was. One thread at a time may use it.

    Args:
        reduction: The name of a reduction of one input, such as "sum", or a `Reduction`.
        dims: The dims to reduce, or None for all.
        start: The position of its first chunk in the whole, along the first reduced dim.
        keepdim, dtype, backend: As in the one-shot call.
        options: The reduction's own numbers: `correction`, `ord`, or a `Reduction`'s params.
    """

    def __init__(
        self,
        reduction: str | Reduction,
        dims: int | tuple[int, ...] | list[int] | None = 0,
        start: int = 0,
        *,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
        backend: str | None = None,
        **options: Any,
    ) -> None:
        self._request = parse(reduction, dims, keepdim, dtype, options)
        start = check_count("start", start)
        if backend is not None:
            find(backend)
        self._backend = backend
        self._held = Stretch(start, start)

    @property
    def start(self) -> int:
        """The position of its first chunk."""
        return self._held.start

    @property
    def stop(self) -> int:
        """The position of its next chunk."""
        return self._held.stop

    def update(self, chunk: Tensor) -> Accumulator:
        """Take in the next chunk, which may be on any device and is not kept."""
        if is_dynamo_compiling():
            return torch.compiler.disable(self.update)(chunk)
        held, backend = self._held, self._backend or chosen.get()
        step, device = held.step, held.device
        # A large chunk has just emptied the caches, so each line that a like chunk skips counts.
        if not (step and (length := step.measure(chunk, backend))):
            chunk = plain("update", chunk)
            form, device = bind(self._request, tuple(chunk.shape), chunk.dtype), chunk.device
            self._check_fits("the chunk", form, RuntimeError)
            if not _execute.has_memory(chunk):
                raise RuntimeError("update(): the storage is smaller than the chunk; was it freed?")
            if (step := step_for(form, chunk, backend)).through_cpu:
                chunk = chunk.cpu()
                step = step_for(form, chunk, backend)
            length = chunk.shape[form.axis]
        form, stop = step.form, held.stop + length
        origin, position, end = held.start * form.step, held.stop * form.step, stop * form.step
        if end >> 63:
            raise OverflowError(f"update(): a stream holds under 2^63 elements, not {end}")
        if end == position or not form.outputs:
            self._held = held._replace(stop=stop, form=form, device=device, step=None)
            return self
        if not step.stacked:
            self._held = Stretch(held.start, stop, form, device, step.loosely(held, chunk))
            return self

        stack = held.stack
        if stack is None or end - origin >= stack.room or stack.device != step.device:
            stack = Stack(form, held.blocks(step.device), end - origin, step.device)
        rows = rows_at_risk(origin, position, end)
        saved = stack.save(rows) if rows else []
        try:
            inputs = (chunk,) if step.as_is else _execute.operands([chunk])
            step.push(inputs, stack.fields, origin, position, end - position)
            again = step if device == step.device else None
            self._held = Stretch(held.start, stop, form, device, (), stack, again)
        except BaseException:  # out of memory, say, or an interrupt
            self._held = held
            if rows:
                stack.restore(rows, saved)
            raise
        return self

    def merge(self, following: Accumulator) -> Accumulator:
        """Take in the accumulator that starts where this one stops. That one is not changed."""
        if not isinstance(following, Accumulator):
            raise TypeError(f"merge(): expected an Accumulator, got {type(following).__name__}")
        mine, theirs = self._held, following._held
        check_adjacent("this accumulator", mine.stop, "the other", theirs.start)
        known = mine.form or theirs.form
        if known is None:
            return self
        form = mine.form or bind(self._request, known.shape, known.dtype)
        other = theirs.form or bind(following._request, known.shape, known.dtype)
        if form.key != other.key:
            raise ValueError(f"the other accumulator does not fit: {difference(form, other)}")
        device = mine.device if mine.form else theirs.device
        backend = self._backend or chosen.get()
        place = home(form, device, backend)
        sides = [side.blocks(place, copy=bool(side.stack)) for side in (mine, theirs)]
        joined = blocks.extend(form, sides[0], sides[1], backend)
        self._held = Stretch(mine.start, theirs.stop, form, device, joined)
        return self

    def result(self) -> Any:
        """What the one-shot call returns for the chunks so far, on the last one's device.

        With `start` > 0 they keep their places in the whole: indices count from its beginning,
        and floats are rounded as its tree rounds them.
        """
        held, backend = self._held, self._backend or chosen.get()
        if (form := held.form) is None:
            raise RuntimeError(
                "result(): there has been no chunk to give a shape and dtype; an empty one will do"
            )
        if not (held.loose or held.stack):
            return result_of_nothing(form, held.stop - held.start, held.device, backend)
        place = home(form, held.device, backend)
        results = [torch.empty(form.outputs, dtype=d, device=place) for d in form.results]
        blocks.finish(form, held.blocks(place), results, backend)
        return shaped(form, results, held.device)

    def state_dict(self) -> dict[str, Any]:
        """A copy of its state on the CPU, which `torch.load(weights_only=True)` can read."""
        return checkpoint.save(self._request, self._held)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a checkpoint of the same reduction, whose `start` replaces its own."""
        loaded = checkpoint.load(self._request, state_dict)
        if loaded.form:
            self._check_fits("the checkpoint", loaded.form, ValueError)
        self._held = loaded

    def _check_fits(self, what: str, form: Form, error: type[Exception]) -> None:
        if (mine := self._held.form) and mine.key != form.key:
            raise error(f"{what} does not fit the chunks so far: {difference(mine, form)}")

    def __reduce__(self) -> tuple[Any, ...]:
        request = self._request
        arguments = {"keepdim": request.keepdim, "dtype": request.dtype, "backend": self._backend}
        build: Any = type(self)
        fresh = functools.partial(build, **arguments, **dict(request.options))
        return fresh, (request.reduction, request.dims), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"<Accumulator {self._held.form or self._request}, {self.start} to {self.stop}>"


def _is_dense(tensor: Tensor) -> bool:
    """Whether it has strided memory of its own."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and torch._C._has_storage(tensor)
    )


def plain(name: str, tensor: Any) -> Tensor:
    """The tensor as data that a kernel can read, with nothing for autograd to follow."""
    check_tensor(name, "the input", tensor)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not _is_dense(tensor):
        raise TypeError(
            f"{name}(): needs a tensor with data of its own, not a meta, fake, batched or wrapped "
            f"one (got {type(tensor).__name__} on {tensor.device}); of a DTensor, pass .to_local()"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name}(): the input requires grad, but no gradient flows through a stream or between "
            "ranks; pass tensor.detach(), or call it under torch.no_grad()"
        )
    return tensor.detach().as_subclass(Tensor)


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not 0 <= (count := operator.index(value)) < 2**63:
        raise ValueError(f"{name} must be from 0 to 2^63 - 1, got {count}")
    return count


def check_adjacent(left: str, stop: int, right: str, start: int) -> None:
    if stop != start:
        raise ValueError(
            f"merge(): {left} stops at {stop} and {right} starts at {start}, which leaves "
            f"{'a gap' if start > stop else 'an overlap'}; it must start at {stop}"
        )


def result_of_nothing(form: Form, length: int, device: torch.device, backend: str | None) -> Any:
    """The result, or the error, of the one-shot call on a whole that has no elements."""
    shape = form.chunk(length)
    call = replace(form.request.call(shape, form.dtype), backend=backend)
    nothing = torch.empty(shape, dtype=form.dtype, device=device)
    return form.request.wrap(_execute.execute(call, [nothing]))


def shaped(form: Form, results: list[Tensor], device: torch.device) -> Any:
    """Flat results as the one-shot call returns them."""
    shape = form.call.result_shape(form.shape)
    return form.request.wrap(tuple(result.view(shape).to(device) for result in results))
