"""Counting what the device is asked to do."""

import contextlib
import ctypes
from collections import Counter
from dataclasses import dataclass, field

from stand_in import operators, shim

#: Our launches so far, by their programs' names.
launched = Counter()
#: The name of each kernel of ours that a card would have compiled so far.
compiled = []


@dataclass
class Counts:
    """It is filled when the block ends."""

    #: Ours, and one for each of torch's kernels and copies.
    launches: int = 0
    #: How often the host waited for the device.
    waits: int = 0
    #: Our kernels that were compiled anew.
    kernels: int = 0
    #: The most memory that was held of what the block allocated, less what is left of that.
    scratch_bytes: int = 0
    #: The first three by name. torch's operators start with "aten::".
    launched: Counter = field(default_factory=Counter)
    waited: Counter = field(default_factory=Counter)
    compiled: list = field(default_factory=list)


def _totals():
    launches, waits = launched.copy(), Counter(synchronize=shim.state.synchronizations)
    for name, operator in operators.table.items():
        if operator.launches or operator.waits:
            name = name if "::" in name else f"aten::{name}"
            launches[name], waits[name] = operator.launches, operator.waits
    return launches, waits


@contextlib.contextmanager
def setting(name, value):
    before = getattr(shim.state, name)
    setattr(shim.state, name, value)
    try:
        yield
    finally:
        setattr(shim.state, name, before)


@contextlib.contextmanager
def watching():
    watch = shim.Watch(since=shim.state.allocations)
    shim.library.set_watching(ctypes.byref(watch), True)
    try:
        yield watch
    finally:
        shim.library.set_watching(ctypes.byref(watch), False)


@contextlib.contextmanager
def counting(compute=True):
    """Without `compute`, results that are floats have no meaningful values.

    Our kernels that write floats are then only planned. So are torch's, beyond 65,536 elements.
    Time a call within the block: entering and leaving it takes a millisecond.
    """
    counts, (launches, waits), kernels = Counts(), _totals(), len(compiled)
    with setting("computes", compute and shim.state.computes), watching() as watch:
        try:
            yield counts
        finally:
            after = _totals()
            counts.launched, counts.waited = after[0] - launches, after[1] - waits
            counts.launches, counts.waits = counts.launched.total(), counts.waited.total()
            counts.compiled = compiled[kernels:]
            counts.kernels, counts.scratch_bytes = len(counts.compiled), watch.peak - watch.alive


def memory_limit(free_bytes):
    """Within it, the device has only so much memory beyond what is allocated now."""
    return setting("memory_limit", shim.state.allocated + free_bytes)
