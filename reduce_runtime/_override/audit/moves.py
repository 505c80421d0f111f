"""`x.to(device)` and `x.contiguous()` may be steps of the backward pass on only one machine.

torch's strides depend on the device and the thread count. If `x` has other uses too, such a step
groups the terms of its gradient, and so changes their sum.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from reduce_runtime._override.audit import ledger
from reduce_runtime._override.operators import Kernel, tensors_in
from reduce_runtime._private import node_number

#: `contiguous` calls `clone`, also under the transforms of torch.func.
OPERATORS = ("aten::_to_copy", "aten::clone")
_COPIES = ("ToCopyBackward0", "CloneBackward0")
_MOVED = "a tensor's gradient came partly from its copy on another device; move it only once"
_LAID_OUT = "a tensor's gradient came partly from its copy in another layout; use only the copy"
#: In a step's metadata, what to say if it groups terms.
_MARK = "reduce_runtime.moved"

_any_moved = False


def noting(torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    def kernel(keyset: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        global _any_moved
        y = otherwise(keyset, x, *args, **kwargs)
        if y.requires_grad and y.dtype is x.dtype and y.grad_fn is not None:
            if y.device != x.device:
                _any_moved, y.grad_fn.metadata[_MARK] = True, _MOVED
            elif kwargs.get("memory_format") not in (None, torch.preserve_format):
                _any_moved, y.grad_fn.metadata[_MARK] = True, _LAID_OUT
        return y

    return kernel


def origin(x: Tensor) -> Tensor:
    """The leaf on another device of which it is a copy, or else itself."""
    if x.grad_fn is not None and x.grad_fn.name() == "ToCopyBackward0":
        leaf = getattr(x.grad_fn.next_functions[0][0], "variable", x)
        return leaf if leaf.device != x.device and leaf.dtype is x.dtype else x
    return x


def _edges(roots: Any) -> list[Any]:
    edges = [x[:2] for x in roots if isinstance(x, GradientEdge)] if type(roots) is tuple else []
    return edges + [(x.grad_fn, x.output_nr) for x in tensors_in(roots) if x.grad_fn is not None]


def nodes_behind(roots: Any) -> list[Any]:
    """The steps of a backward pass from these tensors, or from edges of their graph."""
    nodes = list(dict.fromkeys(node for node, _ in _edges(roots)))
    seen = set(nodes)
    for node in nodes:  # which grows
        new = {after for after, _ in node.next_functions if after is not None} - seen
        nodes += new
        seen |= new
    return nodes


def doubt_if_regrouped(roots: Any) -> None:
    """Before a backward pass. It takes the latest step first, and adds terms as they arrive."""
    nodes = nodes_behind(roots) if _any_moved else []
    copies = {x for x in nodes if x.name() in _COPIES and _MARK in x.metadata}
    if not copies:
        return
    users = defaultdict[Any, list[Any]](list)
    for node in nodes:
        for edge in node.next_functions:
            users[edge].append(node)
    for edge in _edges(roots):
        users[edge].append(None)

    def time(user: Any) -> float:
        return math.inf if user is None else node_number(user)

    def terms(user: Any) -> list[float]:
        """When they would arrive with no copies."""
        return [t for x in users[user, 0] for t in terms(x)] if user in copies else [time(user)]

    for copy in copies:
        own, others = terms(copy), [x for x in users[copy.next_functions[0]] if x is not copy]
        first = [time(x) for x in others if time(x) > time(copy)]
        # Two terms have one sum in any order. A lone one need only keep its place.
        count = len(own) + sum(len(terms(x)) for x in others)
        if first and count > 2 and (own[1:] or min(first) <= own[0]):
            ledger.doubt(copy.metadata[_MARK])
