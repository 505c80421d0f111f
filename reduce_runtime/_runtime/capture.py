"""While a device captures a graph, the host cannot wait, and the graph keeps only addresses."""

from __future__ import annotations

import torch
from torch import Tensor

from reduce_runtime._cache import entry
from reduce_runtime._runtime.memory import as_bits

#: A larger table is copied for each call, and so cannot be captured.
_MOST_KEPT_BYTES = 1 << 20
#: By their ids, the tables that some graph reads.
_captured: dict[int, Tensor] = {}


def is_capturing(device: torch.device) -> bool:
    return getattr(getattr(torch, device.type, None), "is_current_stream_capturing", bool)()


def table_on(device: torch.device, table: Tensor) -> Tensor:
    """A table that the host has computed, to be only read. Just its first use waits for a copy."""
    if device.type == "cpu" or table.nbytes > _MOST_KEPT_BYTES:
        return table.to(device)
    contents = table.dtype, table.shape, as_bits(table).numpy().tobytes()
    if not (kept := entry(table_on, device, *contents)):
        with torch.inference_mode(False):
            kept.append(table.to(device))
    if is_capturing(device):
        _captured[id(kept[0])] = kept[0]
    return kept[0]
