"""The built-in reductions, in many layouts and sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import reduce_runtime as rr
from reduce_runtime._bench.case import Case, Result
from reduce_runtime._bench.measure import FROM_MEMORY, Bench
from reduce_runtime._bench.suite import Verdict, beside_torch, having, share_of, suite
from reduce_runtime._catalogue import FLOAT32, MAIN, OURS, REDUCTIONS, TORCH, tensors

FAMILY = ("mean", "amax", "argmax", "var", "logsumexp", "vector_norm")
_STREAMING = ("long rows", "columns", "middle axis")

_NUMPY: dict[str, Callable[..., Any]] = {
    "var": lambda x, axis: np.var(x, axis=axis, ddof=1),
    "std": lambda x, axis: np.std(x, axis=axis, ddof=1),
    "vector_norm": np.linalg.norm,
}


@dataclass(frozen=True)
class Layout:
    """A contiguous tensor of `shape`, permuted by `order`, and then reduced over `dims`."""

    name: str
    shape: tuple[int, ...]
    dims: tuple[int, ...]
    order: tuple[int, ...] | None = None


def layouts(elements: int, *names: str) -> list[Layout]:
    """The standard layouts at about this size. Odd sides keep every row off its alignment."""
    side, cube = math.isqrt(elements) | 1, round(elements ** (1 / 3)) | 1
    standard = [
        Layout("long rows", (side, side + 2), (1,)),
        Layout("short rows", (elements // 10 | 1, 10), (1,)),
        Layout("columns", (side, side + 2), (0,)),
        Layout("middle axis", (max(cube // 4, 2), 2 * cube + 1, 2 * cube + 3), (1,)),
        Layout("everything", (side, side + 2), (0, 1)),
        Layout("NCHW", (max(elements // (96 * 55 * 55), 1), 96, 55, 55), (0, 2, 3)),
    ]
    return [layout for layout in standard if layout.name in names or not names]


def _has_the_references_bits(case: Case, inputs: Sequence[torch.Tensor]) -> bool:
    """In the first and last outputs, since the reference is too slow for them all."""
    actual, rank = tensors(case.ours(*inputs)), inputs[0].dim()
    kept = [dim for dim in range(rank) if dim not in case.details["dims"]]
    for end in (slice(0, 1), slice(-1, None))[: 2 if kept else 1]:
        window = tuple(end if dim in kept else slice(None) for dim in range(rank))
        with rr.use_backend("reference"):
            expected = tensors(case.ours(*(x[window] for x in inputs)))
        for got, want in zip(actual, expected, strict=True):
            pair = (x.flatten().clone().view(torch.uint8) for x in (got[(end,) * len(kept)], want))
            if not torch.equal(*pair):
                return False
    return True


def reduction(name: str, dtype: torch.dtype, layout: Layout) -> Case:
    dim = layout.dims[0] if len(layout.dims) == 1 else layout.dims
    ours, stock = getattr(OURS, name), getattr(TORCH, name)
    peers: dict[str, Callable[..., Any]] = {"torch": lambda *inputs: stock(*inputs, dim=dim)}
    numpy = _NUMPY.get(name) or getattr(np, name, None)
    if numpy and dtype != torch.bfloat16 and name != "vecdot":
        peers["numpy"] = lambda x: numpy(x.numpy(), axis=dim)
    return Case(
        name,
        dtype,
        layout.name,
        lambda *inputs: ours(*inputs, dim=dim),
        peers,
        [layout.shape] * (2 if name == "vecdot" else 1),
        lambda *inputs: [x.permute(layout.order) if layout.order else x for x in inputs],
        check=_has_the_references_bits,
        beside_read=True,
        details={"order": layout.order, "dims": layout.dims},
    )


def grid(
    names: Iterable[str], dtypes: Iterable[torch.dtype], shapes: Iterable[Layout]
) -> Iterator[Case]:
    for dtype, layout, name in itertools.product(dtypes, shapes, names):
        yield reduction(name, dtype, layout)


@suite(
    "sum",
    "sum in six layouts and three dtypes",
    beside_torch("sum", mean=2.5, worst=0.85),
    share_of("read", "sum", 0.8, having(layout=_STREAMING)),
)
def _sum(bench: Bench) -> Iterator[Case]:
    yield from grid(["sum"], (*MAIN, torch.int32), layouts(bench.elements))


_LIGHT = having(operation=("mean", "amax", "vector_norm", "any"), layout=_STREAMING)
_HEAVY = having(operation=("argmax", "var"), layout=_STREAMING, dtype=FLOAT32)


@suite(
    "family",
    f"{', '.join(FAMILY)} and any",
    beside_torch("family", having(operation=FAMILY), mean=5, worst=0.9),
    share_of("read", "light reductions", 0.8, _LIGHT),
    share_of("read", "argmax and var", 0.5, _HEAVY),
)
def _family(bench: Bench) -> Iterator[Case]:
    yield from grid(FAMILY, MAIN, layouts(bench.elements, *_STREAMING, "short rows"))
    yield from grid(["any"], MAIN, layouts(bench.elements, *_STREAMING))


@suite("rest", "every other reduction, and sum in four more dtypes")
def _rest(bench: Bench) -> Iterator[Case]:
    shapes = layouts(bench.elements, "long rows", "columns")
    yield from grid(sorted(REDUCTIONS.keys() - {"sum", "any", *FAMILY}), FLOAT32, shapes)
    yield from grid(["sum"], (torch.float16, torch.float64, torch.int64, torch.bool), shapes)


@suite(
    "transposed",
    "views whose logical order differs from their order in memory",
    beside_torch("transposed", mean=0.9, worst=0.4),
)
def _transposed(bench: Bench) -> Iterator[Case]:
    side = math.isqrt(bench.elements) | 1
    shapes = [
        Layout(f"{name}.T", shape, (0, 1), (1, 0))
        for name, shape in [
            ("square", (side, side + 2)),
            ("tall", (bench.elements // 24 | 1, 24)),
            ("wide", (24, bench.elements // 24 | 1)),
        ]
    ]
    images = (max(bench.elements // (96 * 55 * 55), 1), 55, 55, 96)
    shapes.append(Layout("channels-last images", images, (1, 2, 3), (0, 3, 1, 2)))
    yield from grid(["sum"], MAIN, shapes)


def _linear_growth(results: Sequence[Result]) -> Iterator[Verdict]:
    # Only inputs that come from memory compare: a step out of a cache costs more at any size.
    large = [r for r in results if r.case.bytes >= FROM_MEMORY]
    growths = [
        10 * small.gbps / big.gbps
        for small, big in itertools.product(large, large)
        if small.case.layout == big.case.layout and 9 < big.case.bytes / small.case.bytes < 11
    ]
    if growths:
        yield Verdict("time for ten times the input", max(growths), 11, max(growths) <= 11)


@suite("sizes", "sum from 1,000 elements to 1 GB", _linear_growth)
def _sizes(bench: Bench) -> Iterator[Case]:
    """From 1,000 elements to 16 times the usual size, which is 1 GB."""
    largest = 16 * bench.elements
    sizes = [10**power for power in range(3, 12) if 10**power < largest] + [largest]
    for size in sizes:
        yield from grid(["sum"], FLOAT32, layouts(size, "long rows", "columns"))


@suite(
    "lengths",
    "rows and columns of 1 to 300 elements, and around each power of two",
    beside_torch("lengths", worst=0.7),
)
def _lengths(bench: Bench) -> Iterator[Case]:
    around = (2**power + step for power in range(9, 21) for step in (-1, 0, 1))
    lengths = [n for n in (*range(1, 301), *around) if n <= bench.elements]
    rows = [Layout(f"rows of {n}", (bench.elements // n, n), (1,)) for n in lengths]
    columns = [Layout(f"columns of {n}", (n, bench.elements // n), (0,)) for n in lengths]
    yield from grid(["sum"], FLOAT32, rows + columns)


@suite(
    "inner", "sum over a dim that is followed by 2 to 40 elements", beside_torch("inner", worst=0.7)
)
def _inner(bench: Bench) -> Iterator[Case]:
    for n in range(2, 41):
        shapes = [
            Layout(f"inner {n}", (bench.elements // n, n), (0,)),
            Layout(f"inner {n}, 50 deep", (max(bench.elements // (50 * n), 1), 50, n), (1,)),
        ]
        yield from grid(["sum"], FLOAT32, shapes)


@suite(
    "models",
    "hidden sizes, a vocabulary and images",
    beside_torch("models", worst=0.7),
    share_of(
        "read",
        "sum and amax of small NCHW images",
        0.7,
        having(operation=("sum", "amax"), layout=("NCHW 256x14x14 norm", "NCHW 2048x7x7 norm")),
    ),
)
def _models(bench: Bench) -> Iterator[Case]:
    shapes = []
    for name, width in [("hidden", 768), ("hidden", 4096), ("vocabulary", 50257)]:
        shape = (max(bench.elements // width, 1), width)
        shapes += [Layout(f"{name} {width} over {dim}", shape, (dim,)) for dim in (1, 0)]
    for channels, side in [(64, 56), (256, 14), (2048, 7)]:
        n, name = max(bench.elements // (channels * side * side), 1), f"{channels}x{side}x{side}"
        for kind, dims in [("norm", (0, 2, 3)), ("pool", (2, 3))]:
            shapes += [
                Layout(f"NCHW {name} {kind}", (n, channels, side, side), dims),
                Layout(f"NHWC {name} {kind}", (n, side, side, channels), dims, (0, 3, 1, 2)),
            ]
    yield from grid(["sum", "amax", "var"], MAIN, shapes)
