"""`reduce-runtime run --probe`: which of torch's own calls move their bits, and what cures each.

The program's calls all run on torch's kernels. Before the first few of each operator and shape,
the probe rehearses the call on copies: as it is, on other thread counts, and on single rows.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from reduce_runtime import _private
from reduce_runtime._out_of_memory import suppress_unless_out_of_memory
from reduce_runtime._override.audit import auditor, exact
from reduce_runtime._override.audit.ledger import GROUPS, RANDOM, caller, thread, with_serving
from reduce_runtime._override.dispatch import install
from reduce_runtime._override.dispatch.miniature import describe
from reduce_runtime._override.dispatch.rehearsal import ERRORS, is_watched
from reduce_runtime._override.operators import (
    BELOW_AUTOGRAD,
    IMPLICIT,
    Kernel,
    Operator,
    device_of,
    tensors_in,
)
from reduce_runtime._override.probe import rows
from reduce_runtime._override.routes import BUILT_FROM_PARTS, Route, find, routes_of

#: How many calls of each operator and shape are rerun, and where their rows are taken from.
_CALLS, _PLACES = 3, (0.0, 0.3, 0.5, 0.7, 1.0)
#: These groups bring their own gradients, so torch's operators for them no longer run.
_GRADIENTS = {
    **dict.fromkeys(["convolution", "pooling", "matmul"], "matmul"),
    **{"attention": "attention", "fused norm": "norms", "distance": "matmul"},
}
#: The override turns off the path that calls these.
_FUSED_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")


@dataclass
class Finding:
    group: str | None
    causes: set[str] = field(default_factory=set)
    #: The largest difference, and that as a share of the call's largest result.
    difference: float = 0.0
    share: float = 0.0


class Probe:
    """Watches torch's operators from its creation until `remove()`."""

    def __init__(self) -> None:
        #: By operator and caller.
        self.findings: dict[tuple[str, str], Finding] = {}
        self.calls: Counter[Any] = Counter()
        #: By operator and caller: what no group serves, and what draws random numbers.
        self.unserved: set[tuple[str, str]] = set()
        self.random: set[tuple[str, str]] = set()
        self._routes = routes_of(GROUPS)
        self._above_autograd = [f"Autograd{device}" for device in install.device_keys()]
        with contextlib.ExitStack() as undo:
            install.intercept(undo, self._kernels)
            self.remove = undo.pop_all().close

    def _kernels(self, operator: Operator) -> Iterator[tuple[str, Kernel]]:
        from_parts = any(operator.family in names for names in BUILT_FROM_PARTS.values())
        from_parts = from_parts and auditor.kind_of(operator) != RANDOM  # named as it was called
        if auditor.is_always_exact(operator):
            return
        routes = dict(find(self._routes, operator))
        keys = [BELOW_AUTOGRAD]
        if operator.has_kernel(IMPLICIT) and any(r.above_autograd for r in routes.values()):
            keys += self._above_autograd
        elif auditor.only_calls_others(operator) or (from_parts and not routes):
            return
        elif operator.has_kernel(IMPLICIT):  # an extension's, which autograd would take apart
            keys += self._above_autograd
        for key in keys:
            yield key, self._watcher(operator, routes, operator.torch_kernel(key))

    def _watcher(
        self, operator: Operator, routes: dict[str, Route], torch_kernel: Kernel
    ) -> Kernel:
        is_exact = exact.SOMETIMES.get(operator.family)
        if operator.has_kernel(IMPLICIT):  # what its route leaves is judged by its parts
            is_exact = next((route.leaves for route in routes.values()), is_exact)
        #: Kinds of call that the operator's routes do not take, such as a convolution in 3 dims.
        declined: set[Any] = set()

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if thread.serving or thread.audited or (is_exact and is_exact(*args, **kwargs)):
                return torch_kernel(keyset, *args, **kwargs)
            thread.audited = True
            try:
                with _private.DisableTorchFunction():
                    group = watch(keyset, args, kwargs)
                result = torch_kernel(keyset, *args, **kwargs)
            finally:
                thread.audited = False
            with _private.DisableTorchFunction():
                if any(x.is_meta for x in tensors_in(result)):
                    return result
                if _draws(operator, args):
                    self.random.add((operator.label, _caller()))
                elif not group and auditor.may_round(operator, args, result):
                    self.unserved.add((operator.label, _caller()))
            return result

        def watch(keyset: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
            """Rerun the call if it is among the first of its kind, and tell the group for it."""
            kind = None
            with contextlib.suppress(RuntimeError):
                kind = tuple(describe((*args, *kwargs.items())))
            reruns = kind and self.calls[operator, kind] < _CALLS and _can_rerun(operator, args)
            if reruns and routes and not self.calls[operator, kind]:
                takes = functools.partial(_is_served, operator, routes.values())
                if not with_serving(True, _on_copies, operator, takes, args, kwargs):
                    declined.add(kind)
            group = None if kind in declined else next(iter(routes), self._group_of(operator))
            if reruns:
                self.calls[operator, kind] += 1
                rerun = functools.partial(
                    _on_copies, operator, functools.partial(torch_kernel, keyset)
                )
                # A wrong call raises later, as it would without the probe.
                with torch.no_grad(), contextlib.suppress(*ERRORS):
                    with_serving(True, self._examine, operator, group, rerun, args, kwargs)
            return group

        return kernel

    def _group_of(self, operator: Operator) -> str | None:
        """For one of torch's gradients, the group that serves the call that it belongs to."""
        if operator.name in _FUSED_LAYERS:
            return "attention"
        forward, backward, _ = operator.name.partition("_backward")
        if not backward or any(name.startswith(forward) for name, _ in list(self.unserved)):
            return None
        return _GRADIENTS.get(auditor.kind_of(operator))

    def _examine(
        self, operator: Operator, group: str | None, rerun: Any, args: Any, kwargs: dict[str, Any]
    ) -> None:
        def compare(cause: str, results: Any, others: Any) -> None:
            for x, y in zip(tensors_in(results), tensors_in(others), strict=False):
                if x.shape == y.shape and (moved := (x != y) & ((x == x) | (y == y))).any():
                    finding = self.findings.setdefault((operator.label, _caller()), Finding(group))
                    finding.causes.add(cause)
                    wide = torch.promote_types(x.dtype, torch.float32)
                    difference = (x[moved].to(wide) - y[moved].to(wide)).abs().max().item()
                    if not difference <= finding.difference:
                        largest = x.to(wide).abs().nan_to_num(0, 0).max().item()
                        finding.difference = difference
                        finding.share = difference / (largest or difference)

        results, threads = rerun(args, kwargs), torch.get_num_threads()
        try:
            for count in {1, threads + 1} - {threads}:
                torch.set_num_threads(count)
                compare("threads", results, rerun(args, kwargs))
        finally:
            torch.set_num_threads(threads)
        for first in tensors_in(results)[:1]:
            for place in _PLACES:
                if cut := rows.alone(operator, args, kwargs, first, place):
                    compare("batch", cut[1], rerun(cut[0], kwargs))

    def report(self) -> str:
        lines = self._moved()
        for title, calls in (
            ("No group serves these, so a strict run needs --allow for each:", self.unserved),
            (
                "These draw random numbers, which vary with the device without `random`:",
                self.random,
            ),
        ):
            lines += [title] * bool(calls)
            lines += [f"    {name}, called by {called_by}" for name, called_by in sorted(calls)]
        return "\n".join(lines)

    def _moved(self) -> list[str]:
        lines = [
            f"Reran {self.calls.total():,} of torch's calls on other thread counts and on single "
            "rows."
        ]
        if not self.findings:
            return [f"{lines[0]} No bits moved here; they still may on another device."]
        table = [("operator", "moved with", "by up to", "of its largest", "--ops", "called by")]
        for (name, called_by), finding in sorted(self.findings.items()):
            sizes = f"{finding.difference:.1e}", f"{finding.share:.1e}"
            table.append(
                (
                    name,
                    ", ".join(sorted(finding.causes)),
                    *sizes,
                    finding.group or "none",
                    called_by,
                )
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        needed = {finding.group for finding in self.findings.values()}
        if needed - {None}:
            lines.append(f"To hold these bits: --ops {','.join(g for g in GROUPS if g in needed)}")
        return [*lines, "Other operators may still move on another device."]


def _on_copies(operator: Operator, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function so that the program cannot tell: it writes to copies and records nothing."""
    named = operator.by_name(args, kwargs)
    with torch.no_grad():
        for name in operator.written.intersection(named):
            named[name] = _private.tree_map_only(torch.Tensor, torch.clone, named[name])
        return function(*list(named.values())[: len(args)], **{k: named[k] for k in kwargs})


def _is_served(operator: Operator, routes: Iterable[Route], /, *args: Any, **kwargs: Any) -> bool:
    kwargs = {name: x for name, x in kwargs.items() if name not in operator.outs}
    for route in routes:
        with suppress_unless_out_of_memory(*ERRORS):
            if route.leaves is not None and route.leaves(*args, **kwargs):
                return True
            serve = route.serve(*args, **kwargs) if route.prepares else route.serve
            if serve(*args, **kwargs) is not NotImplemented:
                return True
    return False


def _draws(operator: Operator, args: Any) -> bool:
    is_attention = operator.name == "scaled_dot_product_attention"
    return operator.may_draw(args) if is_attention else auditor.kind_of(operator) == RANDOM


def _can_rerun(operator: Operator, args: Any) -> bool:
    """Only aten's operators are rerun, since others may have effects that cannot be seen."""
    if operator.namespace != "aten" or is_watched(device_of(args, {})):
        return False
    return auditor.has_floats(args) and not (operator.may_draw(args) or _draws(operator, args))


def _caller() -> str:
    within, line = caller()
    return f"{within}, {os.path.basename(line)}".removeprefix(", ")
