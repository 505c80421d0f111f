"""The derivatives of a scheduled operation. They are scheduled too, and so have their own."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from reduce_runtime._compiler import formula
from reduce_runtime._compiler.formula import Dims, Value, current, is_integral
from reduce_runtime._compiler.specialize import from_parts, parts_of, real_dtypes
from reduce_runtime._ops.core import dispatch
from reduce_runtime._ops.core.scheduled_op import Result, Scheduled, Typing, interned, with_dims
from reduce_runtime._runtime.call import READERS, Call, Plain, Saved, operation_of
from reduce_runtime._runtime.launch import Tensors
from reduce_runtime.scalar import Scalar
from reduce_runtime.scalar._derivative import Rule
from reduce_runtime.scalar._ir import Type


class Differentiable(Scheduled):
    """Its derivatives come from its trace."""

    #: The gradient reads a result that was rounded to 16 bits. Otherwise it computes it again.
    reuses_rounded: bool = False

    def saves(self, call: Call, inputs: Tensors, results: Tensors) -> Collection[int]:
        seeded = [k for k, y in enumerate(results) if not is_integral(y.dtype)]
        needed = [k for k, x in enumerate(inputs) if x.requires_grad]
        kept = [with_dims(call, y.detach()) for y in results]
        tensors = [*inputs, *kept, *(kept[k] for k in seeded)]
        gradient = Gradient.of_call(call, inputs, seeded, needed)
        try:
            steps = gradient.schedule(Call(gradient, call.dims), tensors).steps
        except NotImplementedError:  # it has no derivative, which matters only if one is asked for
            return ()
        owners = [k for k, x in enumerate(tensors) for _ in real_dtypes([x.dtype])]
        read = {slot for step in steps for slot in (*step.reads, step.mask)}
        return {k for slot, k in enumerate(owners) if slot in read and k < len(inputs) + len(kept)}

    def gradients(
        self, saved: Saved, grads: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        call, (inputs, results) = saved.call, saved.tensors()
        seeds = {k: g for k, g in enumerate(grads) if g is not None}
        wanted = [k for k, is_needed in enumerate(needed) if is_needed]
        rest = [*results, *seeds.values()]
        tensors = (*inputs, *(rest if call.keepdim else [with_dims(call, y) for y in rest]))
        gradient, options = Gradient.of_call(call, inputs, seeds, wanted), (call.dims, True, None)
        computed = dispatch.apply(gradient, tensors, *options, call.params, None, call.backend)
        gradients: list[Tensor | None] = [None] * len(inputs)
        for k, g in zip(wanted, computed, strict=True):
            gradients[k] = g if g.ndim == inputs[k].ndim else g.reshape(inputs[k].shape)
        return gradients

    def tangents(self, saved: Saved, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        call, (inputs, results) = saved.call, saved.tensors()
        seeds = {k: t for k, t in enumerate(tangents) if t is not None}
        tangent = Tangent.of_call(call, inputs, seeds, ())
        derived = Call(tangent, call.dims, True, None, call.params, call.backend)
        pushed = iter(dispatch.run(derived, [*inputs, *seeds.values()]))
        return [None if is_integral(y.dtype) else next(pushed).reshape(y.shape) for y in results]

    def push_forward(
        self,
        inputs: list[Value],
        tangents: dict[int, Value],
        params: list[Scalar],
        typing: Typing,
        spanned: Dims,
    ) -> list[Result]:
        """The results' tangents. A gradient is linear in its seed, so this is its gradient."""
        trace = current.get()
        results = self.evaluate(inputs, params, typing)
        if trace.recover:  # the first results stand in for stored ones
            stored, results = [y.value for y in results], self.evaluate(inputs, params, typing)
            for value, other in trace.recovered(stored):
                trace.replace(value, other)
        results = [y for y in results if not is_integral(y.dtype)]
        # The seeds drop out of the second gradient, so no tensor holds them.
        parts = [(y.constant, x.type) for y in results for x in parts_of([y.value])]
        leaves = [trace.leaf(formula.Operand(-1, constant), type) for constant, type in parts]
        seeds = from_parts(leaves, [y.dtype.is_complex for y in results])
        moved = [inputs[number] for number in tangents]
        forward = [(y.value, seed, y.constant) for y, seed in zip(results, seeds, strict=True)]
        grads = formula.gradients(forward, moved, spanned)
        triples = zip(grads, tangents.values(), map(trace.constant, moved), strict=True)
        pushed = formula.gradients([t for t in triples if t[0] is not None], seeds, spanned)
        return [
            y._replace(value=y.value.like(0) if t is None else t)
            for y, t in zip(results, pushed, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class _Derivative(Differentiable):
    """Its inputs start with those of `primal`, for a call of this rank, `dtype=` and mask."""

    word: ClassVar[str]

    primal: Differentiable
    inputs: int
    rank: int
    taken_as: torch.dtype | None
    masked: bool
    #: The numbers of the results whose gradients it gets, or of the inputs whose tangents it gets.
    seeded: tuple[int, ...]
    #: The numbers of the inputs whose gradients it gives.
    needed: tuple[int, ...]

    def __post_init__(self) -> None:
        vars(self).update(name=self.primal.name, params=self.primal.params)

    @classmethod
    def of_call(
        cls, call: Call, inputs: Tensors, seeded: Collection[int], needed: Sequence[int]
    ) -> _Derivative:
        primal = (call.operation, len(inputs), max([x.ndim for x in inputs]), call.dtype)
        return interned(cls, *primal, call.masked, tuple(seeded), tuple(needed))

    @classmethod
    def read(cls, text: str, _: torch.dtype | None, dtypes: Sequence[torch.dtype]) -> _Derivative:
        fields, key = text.split(" ", 1)
        inputs, rank, dtype, masked, seeded, needed = json.loads(fields)
        taken_as = dtype and getattr(torch, dtype)
        primal = operation_of(key, taken_as, dtypes[: inputs - masked])
        return interned(cls, primal, inputs, rank, taken_as, masked, tuple(seeded), tuple(needed))

    def key_for(self, taken_as: torch.dtype | None, *dtypes: torch.dtype) -> str:
        dtype = self.taken_as and str(self.taken_as).removeprefix("torch.")
        fields = [self.inputs, self.rank, dtype, self.masked, self.seeded, self.needed]
        key = self.primal.key_for(self.taken_as, *dtypes[: self.inputs - self.masked])
        return f"{self.word} {json.dumps(fields, separators=(',', ':'))} {key}"

    def plain(self, call: Call, inputs: Tensors) -> Plain | None:
        """Only the first input's first gradient is written to underflow on every extreme row."""
        first = 0 in self.needed and not isinstance(self.primal, _Derivative)
        return super().plain(call, inputs) if first else None

    def _typing(self, typing: Typing) -> Typing:
        return Typing(typing.dtypes[: self.inputs], self.taken_as, self.masked)

    def number_types(self, typing: Typing) -> tuple[Type, Sequence[Type]]:
        return self.primal.number_types(self._typing(typing))

    def _spanned(self, inputs: list[Value]) -> Dims:
        """The dims of the primal call along which some input varies."""
        return frozenset(range(-self.rank, 0)) - current.get().constant(*inputs[: self.inputs])

    def _with_batch(self, inputs: list[Value], constant: Dims) -> Dims:
        """A derivative has the dims that vmap has put in front of the call's own."""
        return constant.intersection(range(-self.rank, 0)) | current.get().constant(*inputs)


class Gradient(_Derivative):
    """Takes the inputs, the results, and the gradients of some results."""

    word = "@gradient"

    def evaluate(self, inputs: list[Value], params: list[Scalar], typing: Typing) -> list[Result]:
        trace, primals, spanned = current.get(), inputs[: self.inputs], self._spanned(inputs)
        results = self.primal.evaluate(primals, params, self._typing(typing))
        grads, taken = inputs[self.inputs + len(results) :], {id(x) for x in parts_of(primals)}
        # What the forward pass stored is read, and not computed again.
        reused = []
        for y, saved in zip(results, inputs[self.inputs :], strict=False):
            usable = y.dtype == y.value.dtype or self.primal.reuses_rounded
            alike = trace.constant(y.value) & spanned == y.constant & spanned
            if usable and alike and y.value.dtype == saved.dtype:
                for value, stored in zip(parts_of([y.value]), parts_of([saved]), strict=True):
                    if id(value) not in taken and value.type is stored.type:
                        taken.add(id(value))
                        reused.append((value, stored))
        reused += trace.recovered(inputs[self.inputs :])
        for value, stored in reused:
            trace.replace(value, stored)
        seeded, wanted = [results[k] for k in self.seeded], [primals[k] for k in self.needed]
        seeds = [(y.value, g, y.constant) for y, g in zip(seeded, grads, strict=True)]
        gradients = formula.gradients(seeds, wanted, spanned)
        for value, stored in reused:  # a second derivative flows on through the forward call
            value.rule = Rule((stored,), lambda g, y: [g])
        places = [self._with_batch(inputs, trace.constant(x)) for x in wanted]
        return [
            Result(x.like(0) if g is None else g, typing.dtypes[k], constant)
            for k, x, g, constant in zip(self.needed, wanted, gradients, places, strict=True)
        ]


class Tangent(_Derivative):
    """Takes the inputs, and the tangents of some. It gives those of the floating results."""

    word = "@tangent"

    def evaluate(self, inputs: list[Value], params: list[Scalar], typing: Typing) -> list[Result]:
        tangents = dict(zip(self.seeded, inputs[self.inputs :], strict=True))
        pushed = self.primal.push_forward(
            inputs[: self.inputs], tangents, params, self._typing(typing), self._spanned(inputs)
        )
        return [y._replace(constant=self._with_batch(inputs, y.constant)) for y in pushed]


READERS.update({kind.word: kind.read for kind in (Gradient, Tangent)})
