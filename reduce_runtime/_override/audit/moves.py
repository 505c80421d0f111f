"""`x.to(device)` is a step of the backward pass on a card, and `x` itself on a CPU.

If `x` has other uses too, that step groups the terms of its gradient, and so changes their sum.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.utils.weak import WeakIdKeyDictionary

from reduce_runtime._override.audit import ledger
from reduce_runtime._override.operators import tensors_in

_REGROUPED = "a tensor's gradient came partly from its copy on another device; move it only once"
_COPY = "ToCopyBackward0"
_MARK = "reduce_runtime.moved"

_moved_leaves = WeakIdKeyDictionary()
_any_moved = False


def note(x: Tensor) -> None:
    """It needs a gradient, and is being copied to another device."""
    global _any_moved
    if not is_grad_enabled():
        return
    _any_moved = True
    node: Any = x.grad_fn
    if node is None:
        _moved_leaves[x] = None
    else:
        node.metadata[_MARK] = True


def _was_moved(node: Any) -> bool:
    return node.variable in _moved_leaves if hasattr(node, "variable") else _MARK in node.metadata


def origin(x: Tensor) -> Tensor:
    """The leaf on another device of which it is a copy, or else itself."""
    if _any_moved and x.grad_fn is not None and x.grad_fn.name() == _COPY:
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
    """Before a backward pass. Two terms have one sum in any order, so it takes three."""
    nodes = nodes_behind(roots) if _any_moved else []
    edges = [(node, edge) for node in nodes for edge in node.next_functions if edge[0] is not None]
    uses = Counter(edge for _, edge in edges)
    copies = [(node, edge) for node, edge in edges if node.name() == _COPY]
    for node, edge in copies:
        if uses[edge] > 1 and uses[edge] + uses[node, 0] > 3 and _was_moved(edge[0]):
            ledger.doubt(_REGROUPED)
