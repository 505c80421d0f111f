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

from reduce_runtime._override.audit import ledger
from reduce_runtime._override.operators import Kernel, Operator, tensors_in
from reduce_runtime._private import node_number

OPERATORS = ("aten::_to_copy", "aten::contiguous")
_COPIES = ("ToCopyBackward0", "CloneBackward0")
_MOVED = "a tensor's gradient came partly from its copy on another device; move it only once"
_LAID_OUT = "a tensor's gradient came partly from its copy in another layout; use only the copy"
#: In a step's metadata, what to say if it groups terms.
_MARK = "reduce_runtime.moved"

_any_moved = False


def noting(operator: Operator, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    default = torch.contiguous_format if operator.name == "contiguous" else None

    def kernel(keyset: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        global _any_moved
        y = otherwise(keyset, x, *args, **kwargs)
        if y.requires_grad and y is not x and y.dtype is x.dtype and y.grad_fn is not None:
            if y.device != x.device:
                _any_moved, y.grad_fn.metadata[_MARK] = True, _MOVED
            elif kwargs.get("memory_format", default) not in (None, torch.preserve_format):
                _any_moved, y.grad_fn.metadata[_MARK] = True, _LAID_OUT
        return y

    return kernel


def origin(x: Tensor) -> Tensor:
    """The leaf on another device of which it is a copy, or else itself."""
    if x.grad_fn is not None and x.grad_fn.name() == "ToCopyBackward0":
        leaf = getattr(x.grad_fn.next_functions[0][0], "variable", x)
        return leaf if leaf.device != x.device and leaf.dtype is x.dtype else x
    return x


def nodes_behind(roots: Any) -> list[Any]:
    """The steps of a backward pass from these tensors."""
    nodes: list[Any] = [x.grad_fn for x in tensors_in(roots) if x.grad_fn is not None]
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
    users = defaultdict[Any, list[Any]](list)
    for node in nodes if copies else ():
        for edge in node.next_functions:
            users[edge].append(node)
    for root in tensors_in(roots) if copies else ():
        users[root.grad_fn, root.output_nr].append(None)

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
