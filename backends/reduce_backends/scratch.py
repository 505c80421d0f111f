"""Where the states of a split launch lie within one allocation."""

from __future__ import annotations

from reduce_runtime.plugin import Program, ceil_div

_ALIGNMENT = 16


class Scratch:
    """Hands out offsets, each aligned for the widest load. `size` is the bytes to allocate."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, program: Program, states: int) -> tuple[int, ...]:
        """Where each field of this many states starts."""
        offsets = []
        for field in program.state:
            offsets.append(self.size)
            self.size += ceil_div(states * field.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
        return tuple(offsets)
