"""Keeping dynamo out of kernels that are written in Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame


def untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, dynamo would otherwise try to compile the kernel's own frames."""
    if not hasattr(eval_frame, "set_code_exec_strategy"):
        return torch._disable_dynamo(kernel)  # older torch: imports dynamo at the first call
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel
