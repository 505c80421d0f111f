"""The overrides in force, what they have counted, and where each thread is within them."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from reduce_runtime import _private
from reduce_runtime._runtime.registry import BackendError
from reduce_runtime._warn import warn

GROUPS = (
    *("reductions", "elementwise", "softmax", "norms", "scans", "scatter"),
    *("matmul", "attention", "random", "collectives"),
)
#: Without this group, a strict override lists torch's random operators, but allows them.
RANDOM = "random"
#: It is counted and allowed as if it were an operator.
COMPILE = "torch.compile"
_CHILD_BYTES, _STREAMS = 256, 4096
LIBRARIES = tuple(
    os.path.dirname(sys.modules[name].__file__ or "") + os.sep
    for name in ("torch", "reduce_runtime")
)
#: torch starts with 64 bits from the system. A shorter seed was set before this import.
SYSTEM_SEED = torch.initial_seed() if torch.initial_seed() >> 32 else None
#: By the seed that a generator starts with, what the verdict says of a draw from it.
_UNSEEDED = {
    SYSTEM_SEED: "it drew random numbers before any seed was set; write torch.manual_seed(0)",
    torch.Generator().initial_seed(): (
        "it drew from a torch.Generator that has no seed; write torch.Generator().manual_seed(0)"
    ),
}


class Refused(BackendError):
    """A strict override met a call that is outside the promise."""


def covers_arithmetic(groups: frozenset[str]) -> bool:
    """Whether these are all groups, but perhaps for `random`."""
    return groups | {RANDOM} == set(GROUPS)


def _tally() -> defaultdict[Any, int]:
    return defaultdict(int)


@dataclass(eq=False)
class Ledger:
    """One override's settings and counts."""

    groups: frozenset[str]
    strict: bool
    audit: bool
    #: The operators that `allow` names, each as `stem` gives it.
    allow: frozenset[str] = frozenset()
    served: defaultdict[str, int] = field(default_factory=_tally)
    passed_on: defaultdict[tuple[str, str], int] = field(default_factory=_tally)
    outside: defaultdict[tuple[str, str], int] = field(default_factory=_tally)
    refused: defaultdict[tuple[str, str], int] = field(default_factory=_tally)
    #: Calls that were not left to a device, by the test that it failed.
    failed_on_device: defaultdict[str, int] = field(default_factory=_tally)
    attention_by_hand: int = 0
    #: By a generator's address and seed, the thread that drew from it. The latest come last.
    drawers: dict[tuple[int, int], threading.Thread] = field(default_factory=dict)
    #: Operators that an `allow` let through, that were warned of, and whose random numbers vary.
    allowed: set[str] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)
    varying_draws: set[str] = field(default_factory=set)
    #: Reasons for the report's two verdicts, in the order that they were first noted.
    doubts: dict[str, None] = field(default_factory=dict)
    batch_dependent: dict[str, None] = field(default_factory=dict)
    #: Shared memory, where a child process leaves one reason against the verdict of process `pid`.
    from_child: Any = field(default_factory=lambda: multiprocessing.RawArray("c", _CHILD_BYTES))
    pid: int = field(default_factory=os.getpid)
    #: Whether spawned processes get an override too, and the `from_child` of those that spawned us.
    follows_spawn: bool = False
    parents: list[Any] = field(default_factory=list)

    @property
    def covers_arithmetic(self) -> bool:
        return covers_arithmetic(self.groups)

    def tell_parent(self, reason: str) -> None:
        for memory in self.parents + [self.from_child] * (self.pid != os.getpid()):
            memory.value = memory.value or reason.encode()[:_CHILD_BYTES]

    def doubt(self, reason: str) -> None:
        self.doubts[reason] = None
        self.tell_parent(reason)


class _Thread(threading.local):
    def __init__(self) -> None:
        #: Our code is running, so torch's operators go to torch's kernels.
        self.serving = False
        #: The audit has counted the running operator, so its parts are not counted again.
        self.audited = False
        #: While DTensor runs a call, the operators served on its shards, which may not count.
        self.on_shards: list[str] | None = None
        #: The elements, rows and columns of the last softmax over a batch of matrices.
        self.softmax_size: tuple[int, ...] = ()
        #: While a record notes a call: what decided each of its draws, and that generator's seed.
        self.keys: list[tuple[Any, int | None]] | None = None


thread = _Thread()
active: list[Ledger] = []
#: The records being made or checked. One may list a backward pass, and not its forward pass.
recordings: list[Any] = []


def stem(name: str) -> str:
    """What an operator's overloads, its in-place form and its private `_` form have in common."""
    namespace, _, name = name.rpartition("::")
    name = name if name == COMPILE else name.partition(".")[0]
    if namespace in ("", "aten", "c10d"):
        return name.strip("_")
    return f"{namespace}::{name.removesuffix('_')}"


def _is_allowed(name: str) -> bool:
    return any(ledger.allow and stem(name) in ledger.allow for ledger in active)


def refuses(name: str, outside: bool = False) -> bool:
    """An outside call is an error only if all groups were chosen. Any override may allow it."""
    strict = any(one.strict and (one.covers_arithmetic or not outside) for one in active)
    return strict and not _is_allowed(name)


def caller() -> tuple[str, str]:
    """The running autograd node or the innermost module, and the innermost line outside torch."""
    node = _private.autograd_node()
    within, stacks = node.name() if node else "", [sys._getframe()]
    if node:  # A device's backward pass has a thread of its own, while the program's thread waits.
        waiting = _private.run_backward.__code__
        for top in sys._current_frames().values():
            stacks += [frame for frame, _ in traceback.walk_stack(top) if frame.f_code is waiting]
    for stack in stacks:
        for frame, number in traceback.walk_stack(stack):
            if not within and frame.f_code.co_name == "forward" and "self" in frame.f_locals:
                within = type(frame.f_locals["self"]).__name__
            if not frame.f_code.co_filename.startswith(LIBRARIES):
                return within, f"{frame.f_code.co_filename}:{number}"
    return within, "a thread of torch's"


def refuse(name: str, why: str) -> NoReturn:
    for ledger in active:
        ledger.refused[name, why] += 1
        ledger.tell_parent(f"the override refused {name}")
    within, line = caller()
    raise Refused(
        f"a strict override cannot serve {name}: {why}. It was called at {line}"
        f"{within and f', in {within}'}. To run it on torch's kernel, outside the promise, pass "
        f'allow=["{stem(name)}"] (--allow {stem(name)}). To run all such calls, pass strict=False '
        f"(--no-strict){' to each override in force' * (len(active) > 1)}."
    )


def _let_through(name: str, why: str, watching: list[Ledger], outside: bool) -> None:
    """Warn once of each operator that a strict override would have refused."""
    allowed, is_new = _is_allowed(name), False
    for ledger in watching:
        ledger.tell_parent(f"{name} ran on torch's kernels")
        if allowed:
            ledger.allowed.add(name)
        elif (ledger.covers_arithmetic or not outside) and stem(name) not in ledger.warned:
            ledger.warned.add(stem(name))
            is_new = True
    if is_new:
        warn(f"{name} runs on torch's kernel, so its bits may differ on another machine: {why}")


def count_served(*names: str) -> None:
    for ledger in active:
        for name in names:
            ledger.served[name] += 1


def count_passed_on(name: str, why: str) -> None:
    if refuses(name):
        refuse(name, why)
    for ledger in active:
        ledger.passed_on[name, why] += 1
    _let_through(name, why, active, outside=False)


def count_outside(kind: str, name: str, why: str = "", varies: bool = True) -> None:
    """torch's random numbers always run, and spoil the verdict if they vary between CPUs."""
    if kind != RANDOM and refuses(name, outside=True):
        refuse(name, why)
    auditing = [ledger for ledger in active if ledger.audit]
    for ledger in auditing:
        ledger.outside[kind, name] += 1
        if kind == RANDOM and varies:
            ledger.varying_draws.add(name)
            ledger.tell_parent(f"the random numbers of {name} vary with the machine")
    if kind != RANDOM:
        _let_through(name, why, auditing, outside=True)


def serves_random() -> bool:
    return any(RANDOM in ledger.groups for ledger in active)


def count_draw(generator: torch.Generator) -> None:
    seed, current = generator.initial_seed(), threading.current_thread()
    stream = _private.generator_pointer.__get__(generator), seed
    for ledger in active:
        if ledger.drawers.pop(stream, current) is not current:
            ledger.doubt("two threads drew from one generator; give each thread its own")
        ledger.drawers[stream] = current
        if len(ledger.drawers) > _STREAMS:
            del ledger.drawers[next(iter(ledger.drawers))]
    if seed in _UNSEEDED:
        doubt(_UNSEEDED[seed])


def doubt(reason: str) -> None:
    """Spoil the verdict for something that is not one operator's fault."""
    for ledger in active:
        ledger.doubt(reason)


def depends_on_batch(reason: str) -> None:
    for ledger in active:
        ledger.batch_dependent[reason] = None


def with_serving(serving: bool, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function whose torch operators are torch's own (True), or are intercepted (False)."""
    before, thread.serving = thread.serving, serving
    try:
        return function(*args, **kwargs)
    finally:
        thread.serving = before
