"""Cutting a traced formula into programs, one for each launch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from reduce_runtime._compiler import formula
from reduce_runtime._compiler.formula import EVERY_DIM, Count, Dims, Kept, Param, Reduced, Tree
from reduce_runtime._compiler.program import Program, trace_functions
from reduce_runtime.scalar._dtypes import stored
from reduce_runtime.scalar._ir import Op
from reduce_runtime.scalar._trace import flatten, inline
from reduce_runtime.scalar._value import Scalar, raw_bitcast


class Slot(NamedTuple):
    """A real tensor that launches read or write."""

    dtype: torch.dtype
    constant: Dims
    #: If it is to hold each element's place along some dims, those dims.
    positions: Dims | None = None


class Step(NamedTuple):
    """One launch, but for its sizes and strides."""

    program: Program
    dims: Dims
    #: The dims along which its operands all have size 1.
    constant: Dims
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    #: The slot of the mask that selects what it reduces.
    mask: int | None
    #: Where each of the program's parameters comes from.
    params: tuple[Param | Count, ...]


class Schedule(NamedTuple):
    #: The call's real operands, then its real results, then all that lies between.
    slots: tuple[Slot, ...]
    steps: tuple[Step, ...]


@dataclass(eq=False)
class _Draft:
    """A step that is still collecting the values that later steps want from it."""

    depth: int
    dims: Dims
    constant: Dims
    #: Without any it is a map.
    trees: list[Tree] = field(default_factory=list)
    mask: int | None = None
    #: Pairs of a node and the slot that it is written to.
    outputs: list[tuple[int, int]] = field(default_factory=list)


#: The source of a node that is computed from an operand, or from several launches' results.
_MIXED = "mixed"


class Cutter:
    """Finds the launches that compute each result into its slot.

    Trees that do not depend on each other share a launch, whose finish computes all that depends
    on them alone. Every other value is computed anew by each launch that needs it.
    """

    def __init__(
        self,
        name: str,
        traced: formula.Trace,
        operands: Sequence[Slot],
        results: Sequence[tuple[Scalar, Slot]],
    ) -> None:
        self.name, self.leaves = name, traced.leaves
        self.slots = [*operands, *(slot for _, slot in results)]
        # Leaves were made after their inputs, so in this order each node follows all that it needs.
        roots = [
            x
            for leaf, argument in zip(traced.leaves, traced.arguments, strict=True)
            for x in (*formula.inputs_of(leaf), argument)
        ]
        roots += [value for value, _ in results]
        self.nodes, places = flatten(roots, traced.arguments)
        #: By the id of a root, its node.
        self.at = {id(root): place for root, place in zip(roots, places, strict=True)}
        self.drafts: dict[Any, _Draft] = {}
        #: By node, how many launches must run before it is known.
        self.depth: list[int] = []
        #: By node, the draft that computes it, None if it is the same everywhere, or `_MIXED`.
        self.source: list[Any] = []
        #: By node, the slot that holds it.
        self.stored: dict[int, int] = {}
        for node in self.nodes:
            if node.op is Op.ARG:
                depth, source = self._place(traced, node.value)
            else:
                depth = max((self.depth[arg] for arg in node.args), default=0)
                source, *others = {self.source[arg] for arg in node.args} - {None} or [None]
                if others or (isinstance(source, _Draft) and not source.trees):
                    source = _MIXED
            self.depth.append(depth)
            self.source.append(source)
        for number, (value, slot) in enumerate(results, len(operands)):
            self._write(self.at[id(value)], slot, number)

    def _place(self, traced: formula.Trace, number: int) -> tuple[int, Any]:
        """The depth and the source of a leaf."""
        leaf = self.leaves[number]
        if not isinstance(leaf, (Reduced, Kept)):
            return 0, None if isinstance(leaf, (Param, Count)) else _MIXED
        depth = 1 + max(self.depth[self.at[id(x)]] for x in formula.inputs_of(leaf))
        if isinstance(leaf, Kept):
            return depth, self._map(depth, traced.constant(leaf.value))
        tree = leaf.tree
        mask = None if tree.mask is None else self.at[id(tree.mask)]
        # A masked tree runs alone, and may wait for its mask to be stored.
        constant = traced.constant(traced.arguments[number])
        key = (depth, tree.dims, constant, mask is None or tree)
        depth += mask is not None
        draft = self.drafts.setdefault(key, _Draft(depth, tree.dims, constant, mask=mask))
        if tree not in draft.trees:
            draft.trees.append(tree)
        return depth, draft

    def _map(self, depth: int, constant: Dims) -> _Draft:
        return self.drafts.setdefault((depth, constant), _Draft(depth, frozenset(), constant))

    def _write(self, node: int, slot: Slot, number: int) -> None:
        draft = self.source[node]
        if not (isinstance(draft, _Draft) and draft.trees and draft.constant == slot.constant):
            draft = self._map(len(self.nodes), slot.constant)
        elif slot.dtype == self.nodes[node].type.dtype:
            self.stored[node] = number
        draft.outputs.append((node, number))

    def _slot_of(self, node: int) -> int:
        """The slot from which a later launch reads this node."""
        if node not in self.stored:
            draft, kind = self.source[node], self.nodes[node]
            leaf = self.leaves[kind.value] if kind.op is Op.ARG else None
            if isinstance(leaf, formula.Operand):
                return leaf.number
            self.stored[node] = len(self.slots)
            if isinstance(leaf, formula.Position):
                self.slots.append(Slot(kind.type.dtype, EVERY_DIM - leaf.dims, leaf.dims))
            else:
                self.slots.append(Slot(kind.type.dtype, draft.constant))
                value = self.at[id(leaf.value)] if isinstance(leaf, Kept) else node
                draft.outputs.append((value, self.stored[node]))
        return self.stored[node]

    def _needed(self, roots: Sequence[int], within: _Draft | None) -> dict[int, bool]:
        """The nodes that the roots are computed from, in order, and whether each is an input."""
        is_input, pending = {}, list(roots)
        while pending:
            if (node := pending.pop()) not in is_input:
                elsewhere = isinstance(source := self.source[node], _Draft) and source is not within
                is_input[node] = elsewhere or self.nodes[node].op is Op.ARG
                pending += () if is_input[node] else self.nodes[node].args
        return dict(sorted(is_input.items()))

    def _replay(self, needed: dict[int, bool], inputs: dict[int, Scalar]) -> dict[int, Scalar]:
        """A value for each of the needed nodes, from those of their inputs."""
        values = dict(inputs)
        for place, node in ((place, self.nodes[place]) for place in needed if not needed[place]):
            args = tuple(values[arg] for arg in node.args)
            values[place] = Scalar(node.op, node.type, args, node.value)
        return values

    def schedule(self) -> Schedule:
        steps: list[Step] = []
        done: set[_Draft] = set()
        # Backwards, so that a launch knows what is wanted of it.
        while waiting := [d for d in self.drafts.values() if d.outputs and d not in done]:
            draft = max(reversed(waiting), key=lambda draft: draft.depth)
            done.add(draft)
            steps.insert(0, self._step(draft))
        return Schedule(tuple(self.slots), tuple(steps))

    def _mask_slot(self, draft: _Draft) -> int | None:
        if draft.mask is None or self.nodes[draft.mask].op is Op.ARG:
            return None if draft.mask is None else self._slot_of(draft.mask)
        self.slots.append(Slot(torch.bool, draft.constant - draft.dims))
        before = self._map(draft.depth - 1, self.slots[-1].constant)
        before.outputs.append((draft.mask, len(self.slots) - 1))
        return len(self.slots) - 1

    def _step(self, draft: _Draft) -> Step:
        at, outputs = self.at, [node for node, _ in draft.outputs]
        writes = tuple(slot for _, slot in draft.outputs)
        dtypes = tuple(self.slots[slot].dtype for slot in writes)
        # The nodes that finish computes, that lift computes, and that give the trees' parameters.
        after = self._needed(outputs, draft) if draft.trees else {}
        leaves = {n: self.leaves[self.nodes[n].value] for n, is_input in after.items() if is_input}
        reduced = {node: leaf for node, leaf in leaves.items() if isinstance(leaf, Reduced)}
        trees = [tree for tree in draft.trees if any(x.tree is tree for x in reduced.values())]
        before = self._needed([at[id(x)] for t in trees for x in t.operands] or outputs, None)
        numbers = self._needed([at[id(p)] for tree in trees for p in tree.params], None)
        arriving = [node for node, is_input in (before | after | numbers).items() if is_input]
        params = [node for node in arriving if self.source[node] is None]
        loads = [node for node in arriving if node in before and node not in params]
        reads = tuple(map(self._slot_of, loads)) or (0,)  # a launch needs an input, if unread
        # A map's state is its outputs, which combine and finish pass on.
        identity = tuple(x for tree in trees for x in tree.program.identity) or (0,) * len(outputs)
        width = len(identity)

        def with_params(arguments: Sequence[Scalar]) -> dict[int, Scalar]:
            last = arguments[len(arguments) - len(params) :]
            return self._replay(numbers, dict(zip(params, last, strict=True)))

        def call(tree: Tree, role: str, values: dict[int, Scalar], *first: Scalar) -> list[Scalar]:
            tree_params = [values[at[id(p)]] for p in tree.params]
            return inline(getattr(tree.program, role), *first, *tree_params)

        def states(fields: Sequence[Scalar]) -> Iterator[list[Scalar]]:
            rest = iter(fields)
            return (list(itertools.islice(rest, len(tree.program.state))) for tree in trees)

        def lift(*arguments: Scalar) -> list[Scalar]:
            loaded, state = dict(zip(loads, arguments, strict=False)), []
            values = self._replay(before, with_params(arguments) | loaded)
            for tree in trees:
                elements = [values[at[id(x)]] for x in tree.operands]
                state += call(tree, "lift", values, *elements, arguments[len(reads)])
            return state or [values[node] for node in outputs]

        def combine(*arguments: Scalar) -> list[Scalar]:
            values, counts = with_params(arguments), arguments[2 * width : 2 * width + 2]
            sides = zip(trees, states(arguments), states(arguments[width:]), strict=True)
            joined = [x for t, a, b in sides for x in call(t, "combine", values, *a, *b, *counts)]
            return joined or list(arguments[:width])

        def finish(*arguments: Scalar) -> list[Scalar]:
            values = with_params(arguments)
            bits = {
                tree: call(tree, "finish", values, *fields, arguments[width])
                for tree, fields in zip(trees, states(arguments), strict=True)
            }
            for node, leaf in reduced.items():
                x = bits[leaf.tree][leaf.number]
                values[node] = raw_bitcast(x) if self.nodes[node].type.is_float else x
            values = self._replay(after, values)
            return list(map(stored, [values[n] for n in outputs] if trees else arguments, dtypes))

        inputs = tuple(self.slots[slot].dtype for slot in reads)
        types = tuple(self.nodes[node].type for node in params)
        functions = trace_functions(inputs, types, lift, combine, finish)
        order_free = bool(trees) and all(tree.program.order_free for tree in trees)
        program = Program(self.name, inputs, dtypes, types, *functions, identity, order_free)
        constant, mask = draft.constant - draft.dims, self._mask_slot(draft)
        origins = tuple(self.leaves[self.nodes[node].value] for node in params)
        return Step(program, draft.dims, constant, reads, writes, mask, origins)
