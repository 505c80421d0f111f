"""`reduce-runtime plan`."""

from __future__ import annotations

import argparse
import re

import torch

import reduce_runtime as rr
from reduce_runtime.cli import UsageError


def _integers(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"[^\s,x()\[\]]+", text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers such as 8,768, got {text!r}") from None


def _dtype(text: str) -> torch.dtype:
    dtype = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise argparse.ArgumentTypeError(f"expected a dtype such as float32, got {text!r}")
    return dtype


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shape", type=_integers, help="sizes, as in 32,64,7,7")
    add(
        "--dims",
        type=_integers,
        help="the dims to reduce, as in 0,2,3 or --dims=-2,-1 (default: all)",
    )
    add("--dtype", type=_dtype, default=torch.float32, help="(default: float32)")
    add("--strides", type=_integers, help="in elements (default: contiguous)")
    add("--reduction", default="sum", help="(default: sum)")
    add("--backend", help="one that takes CPU tensors (default: cpu)")


def run(arguments: argparse.Namespace) -> int:
    try:
        tensor = torch.empty(arguments.shape, dtype=arguments.dtype, device="meta")
        if arguments.strides is not None:
            tensor = torch.empty_strided(
                tensor.shape, arguments.strides, dtype=tensor.dtype, device="meta"
            )
        plan = rr.plan(
            tensor, arguments.dims, reduction=arguments.reduction, backend=arguments.backend
        )
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(str(error).splitlines()[0]) from None
    rows = {
        "pattern": plan.pattern,
        "outer": plan.outer,
        "reduce": plan.reduce,
        "inner": plan.inner,
        **{
            f"{name} axes": ", ".join(f"{axis.size} (stride {axis.strides[0]})" for axis in axes)
            for name, axes in (("kept", plan.kept), ("reduced", plan.reduced))
        },
        "backend": plan.backend,
        "split": f"{plan.blocks} blocks of {plan.block}" if plan.blocks > 1 else "none",
        "scratch bytes": plan.scratch_bytes,
    }
    for name, value in rows.items():
        print(f"{name:<15}{value}")
    return 0
