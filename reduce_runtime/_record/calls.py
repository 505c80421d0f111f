"""A step's detail: each operator's call, with the digests of its inputs and results.

Only outermost calls are noted, since devices take a call apart differently. A call that the
override can catch above autograd is noted there, and so is its whole backward pass.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._ops.core import dispatch
from reduce_runtime._override.audit.ledger import GROUPS, serves_random, thread
from reduce_runtime._override.dispatch import install
from reduce_runtime._override.dispatch.dtensors import is_dtensor
from reduce_runtime._override.operators import BELOW_AUTOGRAD, IMPLICIT, Kernel, Operator, device_of
from reduce_runtime._override.random.generators import peek
from reduce_runtime._override.routes import find, routes_of
from reduce_runtime._record import kinds
from reduce_runtime._record.file import DEFAULT_DTYPE, RANDOM_KEY, place_in_words
from reduce_runtime._record.kinds import Kind
from reduce_runtime._record.places import Places, here
from reduce_runtime._record.values import (
    Noted,
    Origin,
    Taken,
    call_unwatched,
    fills_storage,
    named,
    take,
    tensors,
)
from reduce_runtime._runtime.memory import PLAIN_TYPES, has_storage, runs_own_operators
from reduce_runtime._runtime.registry import chosen

_AS_TEXT = (int, float, complex, str, list, tuple, torch.dtype)


class Repeat(NamedTuple):
    """What it takes to make a call again."""

    #: The operator's name within `torch.ops`.
    path: str
    #: There are none if they were not kept.
    inputs: dict[str, Any]
    #: The one that `use_backend` has chosen.
    backend: str | None
    #: For a backward pass: the gradients, by the names of the results.
    gradients: dict[str, Any]


class Watcher:
    """It gives each call to `add`, and with it a `Repeat` if the run is being checked."""

    def __init__(self, add: Callable[[Noted, Repeat | None], Origin], repeats: bool) -> None:
        self._add, self._repeats, self.is_on, self.places = add, repeats, False, Places()

    def set_enabled(self, on: bool) -> None:
        """Steps without detail meet none of its kernels."""
        if on != (dispatch.watcher is self):
            self.is_on, dispatch.watcher, self.places = on, self if on else None, Places()
            self._routes = routes_of(set(GROUPS) - {"collectives"})
            self._above = [f"Autograd{key}" for key in install.device_keys()]
            call_unwatched(install.put_on_top, *[self._kernels] * on)

    def is_idle(self) -> bool:
        return self.is_on and not (here.busy or thread.serving or self.places.in_noted_node())

    def _kernels(self, operator: Operator) -> Iterator[tuple[str, Kernel]]:
        whole = any(x.above_autograd and x.counted for _, x in find(self._routes, operator))
        computes = kinds.computes(operator)
        keys = [BELOW_AUTOGRAD] * (whole or computes)
        if (whole and not operator.writes) or (computes and operator.has_kernel(IMPLICIT)):
            keys += self._above
        for key in keys:
            yield key, self._kernel(operator, key)

    def _kernel(self, operator: Operator, key: str) -> Kernel:
        below = install.serving_kernels.get((operator.qualified, key)) or operator.torch_kernel(key)
        known: list[Kind] = []

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            # With no frame above it, this is one of torch's workers, within another call.
            if not (self.is_idle() and (sys._getframe().f_back or _private.autograd_node())):
                return below(keyset, *args, **kwargs)
            known[:] = known or [kinds.kind_of(operator)]
            given = operator.by_name(args, kwargs)
            run = functools.partial(below, keyset, *args, **kwargs)
            draws = known[0].draws and operator.may_draw(args) and not serves_random()
            return self._note(known[0], given, run, key != BELOW_AUTOGRAD, draws)

        return kernel

    def launch(self, call: Any, inputs: Any, out: Any) -> Any:
        """One of our own functions, as a call of the torch operator that can stand for it."""
        values, mask = (inputs[:-1], inputs[-1]) if call.masked else (inputs, None)
        key = call.operation.key_for(call.dtype, *[x.dtype for x in values])
        given = {"inputs": list(values), "mask": mask, "key": key, "dims": call.dims}
        given |= {"keepdim": call.keepdim, "dtype": call.dtype, "params": call.params}
        kind = Kind(call.operation.name, "reduce_runtime.reduce.default")
        run = functools.partial(dispatch.run, call, inputs, out)
        return self._note(kind, given | {"backend": None}, run, True, copies=out is not None)

    def _note(
        self,
        kind: Kind,
        given: dict[str, Any],
        run: Callable[[], Any],
        whole: bool,
        draws: bool = False,
        copies: bool = False,
    ) -> Any:
        """`draws` is for torch's own random numbers. Ours tell their keys as they are drawn."""
        noted = Noted(kind.label, *self.places.module_and_line(), kind.judged, [], [])
        here.busy, thread.keys = True, []
        try:
            if (origin := call_unwatched(self._passed_on, kind, given, noted)) is not None:
                result = run()
                self.places.claim_nodes(_private.next_node_number(), *noted[1:3], False)
                call_unwatched(self._overwrote, tensors("", result), origin)
                return result
            if (noted := call_unwatched(self._before, kind, given, noted, draws)) is None:
                here.busy, here.known, thread.keys = False, None, None
                return run()
            repeat = None
            if self._repeats:
                kept = {k: _kept(x, copies or k in kind.writes) for k, x in given.items()}
                repeat = Repeat(kind.path, kept, chosen.get(), {})
            first = _private.next_node_number()
            result = run()
            self.places.claim_nodes(first, noted.module, noted.line, whole)
            call_unwatched(self._after, kind, given, result, noted, repeat)
            if whole and here.node > first:
                if repeat and _private.saved_tensors_hooks(False):
                    repeat = repeat._replace(inputs={})  # checkpointing means to free them
                call_unwatched(self._follow_gradients, noted, given, result, first, repeat)
            return result
        finally:
            here.busy, thread.keys = False, None

    def _passed_on(self, kind: Kind, given: dict[str, Any], noted: Noted) -> Origin | None:
        """For a call that computes no values, and so is not noted: the origin of its result."""
        source = kinds.moved(kind, given)
        if kind.family == "_to_copy" and self.places.is_blank(given["self"]):
            source = given["self"] if self.places.origin_of(given["self"])[1] < 0 else source  # type: ignore[index]
        if source is None and kind.family != kinds.FROM_OUTSIDE and kind.family not in kinds.EMPTY:
            return None
        what = "Python's or NumPy's data" if kind.family == kinds.FROM_OUTSIDE else kind.label
        made = Origin(None, -1, place_in_words(what, *noted[1:3]), kind.family in kinds.EMPTY)
        return self.places.origin_of(source) or made

    def _overwrote(self, results: list[tuple[str, Tensor]], origin: Origin) -> None:
        for pair in results:
            self.places.take_anew(*pair, False)
        self.places.wrote([x for _, x in results], origin)

    def _before(self, kind: Kind, given: dict[str, Any], noted: Noted, draws: bool) -> Noted | None:
        """None if its tensors hold no values, or are a transform's, whose own calls come next."""
        judged, partly = kind.judged, kind.label in kinds.PARTLY_WRITING
        for argument, value in given.items():
            unwritten = partly and argument in kind.writes and self.places.is_blank(value)
            reads = not (argument in kind.ignores or unwritten)
            for name, x in () if argument in kinds.PLACEMENT else named(argument, value):
                if isinstance(x, Tensor):
                    taken = self.places.take(name, x, reads)
                    if (reads and not taken.sums) or _is_wrapper(x):
                        return None
                    if not (reads or partly or kind.collective) and fills_storage(x):
                        taken.origin = None
                    noted.inputs.append(taken)
                    judged = judged and not is_dtensor(x)
                elif x is not None:
                    is_text = isinstance(x, _AS_TEXT)
                    noted.inputs.append(Taken(name, str(x) if is_text else type(x).__name__))
                    judged = judged and is_text
        if (default := torch.get_default_dtype()) is not torch.float32:
            noted.inputs.append(Taken(DEFAULT_DTYPE, str(default)))
        if draws and device_of(given.values(), given).type == "cpu":
            thread.keys = [peek(given.get("generator") or torch.default_generator)]
        elif draws:
            judged = False
        return noted._replace(judged=judged)

    def _after(
        self, kind: Kind, given: dict[str, Any], result: Any, noted: Noted, repeat: Repeat | None
    ) -> None:
        written = [pair for k, x in given.items() if k in kind.writes for pair in tensors(k, x)]
        returned = tensors("result", result)[: kind.results]
        results = written + [pair for pair in returned if all(pair[1] is not x for _, x in written)]
        if not results or any(x.is_meta for _, x in results):
            return
        for key, seed in thread.keys or ():
            as_text = None if seed is None else Taken(RANDOM_KEY, str(key), label=f"seed {seed}")
            noted.inputs.append(as_text or take(RANDOM_KEY, key))
        partly = kind.label in kinds.PARTLY_WRITING
        blanks = [
            x for _, x in written if self.places.is_blank(x) and (partly or not fills_storage(x))
        ]
        in_flight = kind.collective or (given.get("non_blocking") and results[0][1].is_cpu)
        reads = not (in_flight or (partly and blanks))
        noted.results.extend([self.places.take_anew(*pair, reads) for pair in results])
        origin = self._add(noted, repeat)
        self.places.wrote([x for _, x in results], origin)
        self.places.wrote(blanks, origin._replace(blank=True))

    def _follow_gradients(
        self, forward: Noted, given: dict[str, Any], result: Any, first: int, repeat: Repeat | None
    ) -> None:
        """Each node of the call that gives an input its gradient is noted as a call."""
        arrived, left = dict[str, Taken](), 0

        def arrive(name: str, number: int, gradients: Any) -> None:
            if self.is_on and not here.busy and (x := gradients[number]) is not None:
                arrived[name] = self.places.take(f"gradient of {name}", x)
                if repeat and repeat.inputs:
                    repeat.gradients[name] = x

        def leave(names: dict[int, str], gradients: Any, _: Any) -> None:
            nonlocal repeat, left
            results = [(name, x) for k, name in names.items() if (x := gradients[k]) is not None]
            if self.is_on and results and arrived and not here.busy:
                wanted = Taken("wanted", ", ".join(name for name, _ in results))
                inputs = [*forward.inputs, *arrived.values(), wanted]
                taken = [take(*pair) for pair in results]
                noted = Noted(f"{forward.operator} backward", *forward[1:4], inputs, taken)
                self.places.wrote([x for _, x in results], self._add(noted, repeat))
            left -= 1
            if repeat and left <= 0:  # the program may keep the graph
                repeat = repeat._replace(inputs={}, gradients={})

        def is_own(node: Any) -> bool:
            return node is not None and first <= _private.node_number(node) < here.node

        inputs = [pair for item in given.items() for pair in tensors(*item)]
        edges = {(x.grad_fn or id(x), x.output_nr): name for name, x in inputs}
        nodes, leaving = list[Any](), list[tuple[Any, int, str]]()
        for name, y in tensors("result", result):
            if is_own(node := y.grad_fn):
                node.register_prehook(functools.partial(call_unwatched, arrive, name, y.output_nr))  # type: ignore[union-attr]
                nodes += [node] * (node not in nodes)
        for node in nodes:  # which grows
            for k, (after, number) in enumerate(node.next_functions):
                edge = id(after.variable) if hasattr(after, "variable") else after, number
                if edge in edges:
                    leaving.append((node, k, f"gradient of {edges[edge]}"))
                elif is_own(after) and after not in nodes:
                    nodes.append(after)
        terms, exits = Counter(name for *_, name in leaving), dict[Any, dict[int, str]]()
        for term, (node, k, name) in enumerate(leaving):
            exits.setdefault(node, {})[k] = f"{name}, term {term}" if terms[name] > 1 else name
        left = len(exits)
        for node, names in exits.items():
            node.register_hook(functools.partial(call_unwatched, leave, names))


def _is_wrapper(x: Tensor) -> bool:
    """A DTensor's calls on its shard may be hidden within our own, so it stands for that."""
    if type(x) in PLAIN_TYPES:
        return x.layout is torch.strided and not has_storage(x)
    return runs_own_operators(x) and not is_dtensor(x)


def _kept(value: Any, changes: bool) -> Any:
    if isinstance(value, (list, tuple)):
        return [_kept(x, changes) for x in value]
    if not isinstance(value, Tensor):
        return value
    return call_unwatched(torch.clone if changes else torch.detach, value)
