"""Where a call is made, what a tensor is called, and which call wrote it."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._override.audit.ledger import LIBRARIES
from reduce_runtime._record.values import Origin, Taken, storage_of, take, tensors

#: For at least so many of autograd's latest nodes, it remembers the call that made them.
_NODES = 1 << 16
_UNKNOWN = "", "", False


class _Thread(threading.local):
    def __init__(self) -> None:
        #: A call is being noted.
        self.busy = False
        self.modules: list[torch.nn.Module] = []
        #: By its address, the name of each argument of the outermost module.
        self.arguments: dict[int, str] = {}
        #: Autograd's nodes from this number on have no call yet.
        self.node = 0
        #: By storage, its last view and that view's sums. It is kept only within one of torch's
        #: optimizers, since a program may write to memory through NumPy.
        self.known: Any = None


here = _Thread()


@functools.lru_cache(maxsize=4096)
def _shortened(file: str) -> str | None:
    """None for torch's files and ours. Other paths start where their import does."""
    if file.startswith(LIBRARIES):
        return None
    roots = [root for root in sys.path if root and file.startswith(root + os.sep)]
    return file[len(max(roots, key=len)) + 1 :] if roots else os.path.basename(file)


def _view(x: Tensor) -> tuple[Any, ...]:
    return x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()


class Places:
    def __init__(self) -> None:
        #: By storage, and labels then by offset.
        self._origins: Any = weakref.WeakKeyDictionary()
        self._labels: Any = weakref.WeakKeyDictionary()
        self._paths: dict[int, str] = {}
        #: By a node's number: its call's module and line, and whether that notes its backward pass.
        self._nodes: dict[int, tuple[str, str, bool]] = {}

    def take(self, name: str, x: Tensor, reads: bool = True) -> Taken:
        """An input, with its name and origin."""
        if (storage := storage_of(x)) is None:
            return take(name, x, reads)
        view, sums = here.known.get(storage, (None, None)) if here.known else (None, None)
        if reads and view and view == _view(x):
            taken = take(name, x, False)
            taken.sums = sums
        else:
            taken = self.take_anew(name, x, reads)
        taken.origin = self._origins.get(storage)
        taken.label = self.label_of(x) or here.arguments.get(x.data_ptr(), "")
        return taken

    def take_anew(self, name: str, x: Tensor, reads: bool = True) -> Taken:
        taken = take(name, x, reads)
        if here.known is not None and (storage := storage_of(x)) is not None:
            here.known[storage] = reads and _view(x), taken.sums
        return taken

    def origin_of(self, x: Any) -> Origin | None:
        storage = storage_of(x) if isinstance(x, Tensor) else None
        return None if storage is None else self._origins.get(storage)

    def is_blank(self, x: Any) -> bool:
        return bool((origin := self.origin_of(x)) and origin.blank)

    def wrote(self, written: Iterable[Tensor], origin: Origin) -> None:
        for storage in map(storage_of, written):
            if storage is not None:
                self._origins[storage] = origin

    def label(self, pairs: Iterable[tuple[str, Tensor]]) -> None:
        for name, x in pairs:
            if (storage := storage_of(x)) is not None:
                self._labels.setdefault(storage, {})[x.storage_offset()] = name

    def label_of(self, x: Tensor) -> str:
        storage = storage_of(x)
        return "" if storage is None else self._labels.get(storage, {}).get(x.storage_offset(), "")

    def enter(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Learn the names within an outermost module."""
        self._paths = {id(inner): path for path, inner in module.named_modules()}
        self.label([*module.named_parameters(), *module.named_buffers()])
        given = [pair for item in [("args", args), *kwargs.items()] for pair in tensors(*item)]
        here.arguments = {
            x.data_ptr(): f"{name} of {type(module).__name__}"
            for name, x in given
            if storage_of(x) is not None
        }

    def _backward(self) -> tuple[Any, tuple[str, str, bool]]:
        """The running node, unless it computes a forward pass again or records its own graph."""
        if (node := _private.autograd_node()) is None or torch.is_grad_enabled():
            return None, _UNKNOWN
        return node, self._nodes.get(_private.node_number(node), _UNKNOWN)

    def in_noted_node(self) -> bool:
        return self._backward()[1][2]

    def module_and_line(self) -> tuple[str, str]:
        """Of the current call. In a backward pass, of the forward call that it belongs to."""
        node, (module, line, _) = self._backward()
        if node is not None:
            module = f"{node.name()}{module and f' of {module}'}"
        elif here.modules:
            path, kind = self._paths.get(id(here.modules[-1])), type(here.modules[-1]).__name__
            module = f"{path} ({kind})" if path else kind
        frame: Any = sys._getframe(1)
        known, here.known = here.known, None
        while frame and not line:
            if file := _shortened(frame.f_code.co_filename):
                line = f"{file}:{frame.f_lineno}"
            elif not module and frame.f_code.co_name == "step":
                optimizer = frame.f_locals.get("self")
                if isinstance(optimizer, torch.optim.Optimizer):
                    module = f"{type(optimizer).__name__}.step"
                    here.known = weakref.WeakKeyDictionary() if known is None else known
            frame = frame.f_back
        return module, line or "a thread of torch's"

    def claim_nodes(self, first: int, module: str, line: str, whole: bool) -> None:
        """Below autograd, a call's node was made before `first`, as were those of its views."""
        end = _private.next_node_number()
        for number in range(max(min(here.node, first), first - 16), end):
            self._nodes[number] = module, line, whole and number >= first
        here.node = end
        if len(self._nodes) > 2 * _NODES:
            self._nodes = dict(list(self._nodes.items())[-_NODES:])
