"""`reduce-runtime plan`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from functools import partial

import torch

import reduce_runtime as rr
from reduce_runtime._ops.explain import CallPlan
from reduce_runtime._runtime.planner import Axis
from reduce_runtime.cli import Parser, usage_errors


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


def configure(parser: Parser) -> None:
    parser.add_argument("shape", type=_integers, help="sizes, as in 32,64,7,7")
    integers = partial(parser.add_argument, type=_integers)
    integers("--dims", help="the dims to reduce, as in 0,2,3 or --dims=-2,-1 (default: all)")
    parser.option("--dtype", None, "of the input", type=_dtype, default="float32")
    integers("--strides", help="in elements (default: contiguous)")
    integers("--other", help="the sizes of a second input, which is broadcast")
    parser.option("--reduction", None, "(default: sum, or vecdot with --other)")
    parser.option("--backend", None, "one that takes CPU tensors (default: cpu)")


def run(arguments: argparse.Namespace) -> int:
    with usage_errors(IndexError, RuntimeError, TypeError, ValueError):
        tensor = torch.empty(arguments.shape, dtype=arguments.dtype, device="meta")
        if arguments.strides is not None:
            tensor = torch.empty_strided(
                tensor.shape, arguments.strides, dtype=tensor.dtype, device="meta"
            )
        other = None if arguments.other is None else tensor.new_empty(arguments.other)
        plan = rr.plan(
            tensor,
            arguments.dims,
            other=other,
            reduction=arguments.reduction,
            backend=arguments.backend,
        )
    rows = _rows(plan, 1 if other is None else 2)
    width = max(len(str(value)) for _, value, _ in rows) + 2
    for name, value, meaning in rows:
        print(f"{name:<15}{value!s:<{width}}{meaning}")
    return 0


def _axes(axes: Sequence[Axis], inputs: int) -> str:
    return ", ".join(
        f"{axis.size} (stride {' and '.join(map(str, axis.strides[:inputs]))})" for axis in axes
    )


def _rows(plan: CallPlan, inputs: int) -> list[tuple[str, object, str]]:
    """Each line's name, value and meaning."""
    split = f"{plan.blocks} blocks of {plan.block}" if plan.blocks > 1 else "none"
    rows: list[tuple[str, object, str]] = [
        ("pattern", plan.pattern, "kept (A) and reduced (R) axes, in the order of memory"),
        ("outer", plan.outer, "results that lie outside the first reduced axis"),
        ("reduce", plan.reduce, "elements that each result combines"),
        ("inner", plan.inner, "results that lie inside it; there are outer x inner in all"),
        ("kept axes", _axes(plan.kept, inputs), "loops over results; strides count elements"),
        ("reduced axes", _axes(plan.reduced, inputs), "loops over one result's elements"),
        ("backend", plan.backend, "what would run the call"),
        ("split", split, "pieces of one result that run in parallel; the bits are the same"),
        ("scratch bytes", plan.scratch_bytes, "memory needed beside the inputs and results"),
    ]
    if plan.contraction:
        sizes = (plan.kept[axis].size for axis in (plan.contraction.rows, plan.contraction.columns))
        meaning = "results tiled as in a matmul, so that each loaded value serves many"
        rows.append(("contraction", " x ".join(map(str, sizes)), meaning))
    return rows
