"""Scans, grouped reductions and masks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import reduce_runtime as rr
from reduce_conformance.composed.define import FLOAT32, MAIN, define
from reduce_conformance.operations import FLOATS, Dims, Operation
from reduce_conformance.parts import TREE

_SHAPES = "5xr301 r67x19 3xr33x21"
#: Also one vector that threads share, and lengths around powers of two.
_MANY_SHAPES = f"{_SHAPES} r140001 r9001x5 67xr1 " + " ".join(
    f"3xr{2**power + step}" for power in (2, 4, 5, 8, 10, 12) for step in (-1, 0, 1)
)


def _reduction(name: str) -> Any:
    return TREE if name == "tree" else name


def _cumulative(name: str, library: Any, dims: Dims, x: Tensor, **out: Any) -> Any:
    return getattr(library, name)(x, dims[0], **out)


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
        function, sizes = partial(_cumulative, name), ["sizes"] * (name == "cumprod")
        yield from define(
            name, function, samples, dtypes=dtypes, gradients=(), takes_out=True, values=(values,)
        )
        yield from define(
            name, function, _SHAPES, dtypes=(), gradients=FLOAT32, values=(values, *sizes)
        )
    for name, reverse in (("tree", False), ("tree", True), ("var", False), ("argmax", True)):
        yield from define(
            f"scan.{name}{'-reversed' * reverse}",
            partial(_scan, name, reverse),
            _MANY_SHAPES if (name, reverse) == ("tree", False) else _SHAPES,
            dtypes=FLOAT32,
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
        yield from define(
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


def _masked(name: str, library: Any, dims: Dims, x: Tensor, mask: Tensor) -> Any:
    if name == "tree":
        return rr.reduce(TREE, x, dims, where=mask)
    return getattr(rr, name)(x, dim=dims[0], where=mask)


def _masks() -> Iterator[Operation]:
    """The "special" values have rows with nothing selected, and NaN under the mask."""
    masked: dict[str, Any] = {"further_inputs": (torch.bool,), "native": False, "dtypes": FLOAT32}
    for name, values in (
        ("tree", "wide"),
        ("prod", "near-one"),
        ("nansum", "wide"),
        ("std", "offset"),
        ("argmax", "ties"),
        ("max", "ties"),
        ("vector_norm", "wide"),
    ):
        yield from define(
            f"where.{name}",
            partial(_masked, name),
            _SHAPES + " r5x3xr21 r140001 r9001x5" * (name == "tree"),
            gradients=FLOAT32 if name == "std" else (),
            values=(values,),
            **masked,
        )
    shared = partial(_masked, "tree")
    yield from define(
        "where.broadcast",
        shared,
        "5xr301 3x4xr67",
        gradients=(),
        signature=",all,reduced",
        **masked,
    )


def operations() -> Iterator[Operation]:
    for group in (_scans, _groups, _masks):
        yield from group()
