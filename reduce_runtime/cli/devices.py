"""`reduce-runtime devices`."""

from __future__ import annotations

import argparse

import torch

import reduce_runtime as rr

_ROW = "{:<13}{:<9}{:<11}{}"


def run(arguments: argparse.Namespace) -> int:
    print(_ROW.format("backend", "tensors", "kind", "status"))
    for backend in rr.backends():
        status = f"unavailable: {backend.reason}"
        if backend.available:
            facts = backend.describe(torch.device(backend.device_type or "cpu"))
            status = ", ".join(["available", *(f"{key}: {value}" for key, value in facts.items())])
        print(_ROW.format(backend.name, backend.device_type or "any", backend.kind, status))
    return 0
