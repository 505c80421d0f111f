"""Whether torch must see a call, or its tensors can go straight to a kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from reduce_runtime import _private
from reduce_runtime._runtime.memory import PLAIN_TYPES, has_storage

#: A torch that cannot be asked sees every call, which is slower and gives the same bits.
CAN_TELL = _private.has("dispatch_modes", "transforms_active", "current_dual_level", "is_tracing")
#: How many dispatch modes are active. Without `CAN_TELL` no call is cached, so 0 will do.
dispatch_modes = _private.dispatch_modes if CAN_TELL else int


def is_unwatched(tensor: Any) -> bool:
    """Whether it is an ordinary tensor, and no mode, tracer or transform is active."""
    return (
        type(tensor) in PLAIN_TYPES
        and CAN_TELL
        and not (
            is_dynamo_compiling()
            or has_torch_function_unary(tensor)
            or dispatch_modes()
            or _private.transforms_active()
            or _private.in_dual_level()
            or _private.is_tracing()
            or tensor.is_meta
        )
        and has_storage(tensor)
    )


def is_plain(tensor: Any) -> bool:
    """Whether it is unwatched, and no gradient is to be recorded either."""
    return is_unwatched(tensor) and not (tensor.requires_grad and torch.is_grad_enabled())
