"""Calls that torch must see: gradients, tracing, transforms and subclasses."""

from __future__ import annotations

import torch

from reduce_runtime._backend import Tensors
from reduce_runtime._call import Call


def run(call: Call, inputs: Tensors, out: Tensors | None) -> tuple[torch.Tensor, ...]:
    raise RuntimeError(f"{call.reduction.name}(): only plain eager tensors without grad are served")
