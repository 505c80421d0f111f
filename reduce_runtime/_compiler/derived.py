"""Programs made from another's functions, with which plain launches do scans, masks and groups."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from reduce_runtime._cache import memoized
from reduce_runtime._compiler.program import Program, constants, trace_functions
from reduce_runtime.scalar._dtypes import stored
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._trace import inline, trace
from reduce_runtime.scalar._value import Scalar, constant, convert, where


def choose(condition: Scalar, a: Sequence[Scalar], b: Sequence[Scalar]) -> list[Scalar]:
    """`where` for two states."""
    return [where(condition, x, y) for x, y in zip(a, b, strict=True)]


def mapping(
    program: Program,
    inputs: Sequence[torch.dtype],
    outputs: Sequence[torch.dtype],
    body: Callable[..., Sequence[Scalar]],
) -> Program:
    """For a launch that reduces nothing: `body(*inputs, *program.params)` gives the stored bits."""
    count, params = len(inputs), program.params

    def lift(*args: Scalar) -> Sequence[Scalar]:
        return body(*args[:count], *args[count + 1 :])

    functions = trace_functions(inputs, params, lift, *[lambda *args: args[: len(outputs)]] * 2)
    return Program(program.name, (*inputs,), (*outputs,), params, *functions, (0,) * len(outputs))


def state_mapping(
    program: Program, inputs: Sequence[torch.dtype], body: Callable[..., Sequence[Scalar]]
) -> Program:
    """A `mapping` whose body gives a state of the program."""
    state = [type.dtype for type in program.state]
    return mapping(program, inputs, state, lambda *args: [stored(x, x.dtype) for x in body(*args)])


class Maps(NamedTuple):
    """A program's functions as maps, whose last inputs are the index or the counts, in int64."""

    lift: Program
    #: Either state may be of no elements.
    combine: Program
    finish: Program


@memoized
def as_maps(program: Program) -> Maps:
    n, state, number = len(program.state), [type.dtype for type in program.state], torch.int64

    def combine(*args: Scalar) -> list[Scalar]:
        joined = choose(args[2 * n + 1] != 0, inline(program.combine, *args), args[:n])
        return choose(args[2 * n] != 0, joined, args[n : 2 * n])

    def finish(*args: Scalar) -> list[Scalar]:
        nothing = constants(unselected(program), program.state)
        return inline(program.finish, *choose(args[n] != 0, args[:n], nothing), *args[n:])

    return Maps(
        state_mapping(program, [*program.inputs, number], functools.partial(inline, program.lift)),
        state_mapping(program, [*state, *state, number, number], combine),
        mapping(program, [*state, number], program.outputs, finish),
    )


def unselected(program: Program) -> tuple[int, ...]:
    """The state that is finished when nothing is selected: the identity, with -1 for an index."""
    pairs = zip(program.identity, program.state, strict=True)
    return tuple(-1 if type is Type.INDEX else value for value, type in pairs)


@memoized
def selecting(program: Program, moved: bool = False) -> Program:
    """The program with one more input, a bool that says whether the element is there.

    A subtree with no element is skipped, and counts are of the elements that are there. So the
    result is that of those elements alone if they come first, or if the program is order free.
    If `moved`, a last, int64 input stands in for the index.
    """
    inputs, fields, params = len(program.inputs), len(program.state), program.params
    counted = program.uses_counts or program.finish.uses(fields)
    # The last field of the state is the count, or only whether it is above 0.
    tally = Type.I64 if counted else Type.BOOL

    def lift(*args: Scalar) -> list[Scalar]:
        there, index = args[inputs], convert(args[inputs + 1], Type.I64)
        lifted = inline(program.lift, *args[:inputs], index, *args[len(args) - len(params) :])
        if program.padding is not None:
            lifted = choose(there, lifted, constants(program.padding, program.state))
        return [*lifted, convert(there, tally)]

    def combine(*args: Scalar) -> list[Scalar]:
        (*a, na), (*b, nb) = args[: fields + 1], args[fields + 1 : 2 * fields + 2]
        joined = inline(program.combine, *a, *b, na, nb, *args[2 * fields + 4 :])
        if program.padding is None:
            left, right = convert(na, Type.BOOL), convert(nb, Type.BOOL)
            joined = choose(right, choose(left, joined, b), a)
        return [*joined, na + nb if counted else na | nb]

    def finish(*args: Scalar) -> list[Scalar]:
        nothing = constants(unselected(program), program.state)
        chosen = choose(convert(args[fields], Type.BOOL), args[:fields], nothing)
        count = args[fields] if counted else constant(0, Type.I64)
        return inline(program.finish, *chosen, count, *args[fields + 2 :])

    dtypes = (*program.inputs, torch.bool, *[torch.int64] * moved)
    functions = trace_functions(dtypes, params, lift, combine, finish)
    traits = ((*program.identity, 0), program.order_free, program.consumes)
    return Program(program.name, dtypes, program.outputs, params, *functions, *traits)


@memoized
def padded(program: Program) -> Program:
    """`selecting`, for a program that uses no count and rows whose first element is there."""
    if program.padding is None:
        return selecting(program)
    inputs, padding = len(program.inputs), constants(program.padding, program.state)

    def lift(*args: Scalar) -> list[Scalar]:
        return choose(
            args[inputs], inline(program.lift, *args[:inputs], *args[inputs + 1 :]), padding
        )

    types = [*program.lift.params[:inputs], Type.BOOL, *program.lift.params[inputs:]]
    return replace(program, inputs=(*program.inputs, torch.bool), lift=trace(types, lift))
