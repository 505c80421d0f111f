"""Small states, in the rows of one tensor per field, which a backend's push overwrites."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from reduce_runtime._accumulator.blocks import Block
from reduce_runtime._accumulator.request import Form


class Stack:
    """Starts with the states of `blocks`, and has rows for fewer elements than `capacity`.

    The form is the stream's, or its plain one for as long as nothing has left the range.
    """

    def __init__(
        self, form: Form, blocks: Sequence[Block], elements: int, device: torch.device
    ) -> None:
        self.device, self.capacity = device, 1 << elements.bit_length()
        rows = 2 * elements.bit_length()
        with torch.inference_mode(False):  # later updates write it, in either mode
            self.fields = [
                torch.empty((rows, *form.kept), dtype=field.dtype, device=device)
                for field in form.program.state
            ]
            self._flat = [field.view(rows, form.outputs) for field in self.fields]
        states = zip(*(block.state for block in blocks), strict=True)
        for field, old in zip(self._flat, states, strict=False):
            field[: len(old)] = torch.stack(old)
        # Reading a large chunk evicts torch's dispatcher from the CPU cache. NumPy copies with less
        # code, and so sooner.
        self._on_host = device.type == "cpu"
        self._arrays: list[Any] = [f.numpy() if self._on_host else f for f in self._flat]

    def states(self, count: int) -> list[tuple[torch.Tensor, ...]]:
        return list(zip(*(field[:count].unbind() for field in self._flat), strict=True))

    def save(self, rows: slice) -> list[Any]:
        if self._on_host:
            return [array[rows].copy() for array in self._arrays]
        return [field[rows].clone() for field in self._arrays]

    def restore(self, rows: slice, saved: list[Any]) -> None:
        for array, copy in zip(self._arrays, saved, strict=True):
            array[rows] = copy


def rows_at_risk(origin: int, position: int, stop: int) -> slice | None:
    """The rows in use that a push from `position` to `stop` may overwrite."""
    low = (position ^ stop).bit_length()
    settled = position >> low << low  # no block that ends by `stop` reaches across this
    if settled == position:
        return None
    return slice(_count_blocks(origin, settled), _count_blocks(origin, position))


def _count_blocks(start: int, stop: int) -> int:
    """`len(aligned_blocks(start, stop))`: blocks grow up to the roundest position, then shrink."""
    if stop <= start:
        return 0
    low = (start ^ stop).bit_length() - 1
    peak = stop >> low << low
    return (peak - start).bit_count() + (stop - peak).bit_count()
