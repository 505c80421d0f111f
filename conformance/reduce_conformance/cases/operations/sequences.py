"""Scans, grouped reductions and masks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance.cases.operations.operation import (
    Dims,
    Operation,
    along_dims,
    composed,
    composed_float32,
)
from reduce_conformance.cases.operations.primitives import TREE
from reduce_runtime._catalogue import FLOAT32, FLOATS, MAIN

_SHAPES = "5xr301 r67x19 3xr33x21"
#: Also one vector that threads share, and lengths around powers of two.
_MANY_SHAPES = f"{_SHAPES} r140001 r9001x5 67xr1 " + " ".join(
    f"3xr{2**power + step}" for power in (2, 4, 5, 8, 10, 12) for step in (-1, 0, 1)
)


def _reduction(name: str) -> Any:
    return TREE if name == "tree" else name


def _scan(name: str, reverse: bool, library: Any, dims: Dims, x: Tensor) -> Any:
    return rr.scan(_reduction(name), x, dims[0], reverse=reverse)


def _scans() -> Iterator[Operation]:
    for name, values, samples, dtypes in (
        ("cumsum", "wide", _MANY_SHAPES, (*FLOATS, torch.int32, torch.bool)),
        ("cumprod", "near-one", _SHAPES, MAIN),
        ("cummax", "ties", _SHAPES, (*MAIN, torch.int64)),
        ("cummin", "ties", _SHAPES, FLOAT32),
        ("logcumsumexp", "moderate", _SHAPES, MAIN),
    ):
        function, sizes = along_dims(name), ["sizes"] * (name == "cumprod")
        scan = partial(composed_float32, name, function)
        yield scan(samples, dtypes=dtypes, gradients=(), takes_out=True, values=(values,))
        yield scan(_SHAPES, dtypes=(), values=(values, *sizes))
    for name, reverse in (("tree", False), ("tree", True), ("var", False), ("argmax", True)):
        yield composed_float32(
            f"scan.{name}{'-reversed' * reverse}",
            partial(_scan, name, reverse),
            _MANY_SHAPES if (name, reverse) == ("tree", False) else _SHAPES,
            gradients=(),
            native=False,
            values=("ties" if name == "argmax" else "wide",),
        )


def keys(noise: Tensor, size: int) -> Tensor:
    """In no order. Half are 1, and no other is odd, so that some groups are empty."""
    return torch.where(noise % 2 == 0, 1, (noise >> 8) % size & -2)


def _reduce_by(name: str, dtype: torch.dtype, library: Any, dims: Dims, *inputs: Tensor) -> Any:
    x, noise = inputs
    size = len(noise) // 8 + 2
    return rr.reduce_by(_reduction(name), x, keys(noise, size).to(dtype), size, dims[0])


def _groups() -> Iterator[Operation]:
    for name, index, dtypes in (
        ("sum", torch.int64, FLOATS),
        ("tree", torch.int32, FLOAT32),
        ("mean", torch.int64, FLOAT32),
        ("var", torch.int64, FLOAT32),
        ("amax", torch.int64, FLOAT32),
        ("argmax", torch.int64, FLOAT32),
    ):
        yield composed(
            f"reduce_by.{name}",
            partial(_reduce_by, name, index),
            "r41x19 5xr41 r301x19 r5003 3xr67x5 r67x300",
            dtypes=dtypes,
            gradients=() if name in ("tree", "argmax") else FLOAT32,
            native=False,
            signature=",all,reduced",
            further_inputs=(torch.int64,),
            values=("ties" if "max" in name else "wide",),
        )


def _masks() -> Iterator[Operation]:
    """The "special" values have rows with nothing selected, and NaN under the mask."""
    masked = partial(composed_float32, further_inputs=(torch.bool,), native=False)
    for name, values in (
        ("tree", "wide"),
        ("prod", "near-one"),
        ("nansum", "wide"),
        ("std", "offset"),
        ("argmax", "ties"),
        ("max", "ties"),
        ("vector_norm", "wide"),
    ):
        yield masked(
            f"where.{name}",
            along_dims(_reduction(name), masked=True),
            _SHAPES + " r5x3xr21 r140001 r9001x5" * (name == "tree"),
            gradients=FLOAT32 if name == "std" else (),
            values=(values,),
        )
    tree, samples = along_dims(TREE, masked=True), "5xr301 3x4xr67"
    yield masked("where.broadcast", tree, samples, gradients=(), signature=",all,reduced")


def operations() -> Iterator[Operation]:
    for group in (_scans, _groups, _masks):
        yield from group()
