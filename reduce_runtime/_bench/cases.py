"""The benchmark's inputs, in named suites."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from reduce_runtime._arguments import SIGNATURES

ELEMENTS = 16_000_000
MAIN = (torch.float32, torch.bfloat16)
FAMILY = ("mean", "amax", "argmax", "var", "logsumexp", "vector_norm")
STREAMING = ("long rows", "columns", "middle axis")


@dataclass(frozen=True)
class Layout:
    """A contiguous tensor of `shape`, permuted by `order`, and then reduced over `dims`."""

    name: str
    shape: tuple[int, ...]
    dims: tuple[int, ...]
    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Case:
    reduction: str
    dtype: torch.dtype
    layout: Layout

    def __str__(self) -> str:
        return f"{self.reduction}, {self.dtype_name}, {self.layout.name}"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def bytes(self) -> int:
        inputs = 2 if self.reduction == "vecdot" else 1
        return inputs * math.prod(self.layout.shape) * self.dtype.itemsize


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


def _grid(
    reductions: Iterable[str], dtypes: Iterable[torch.dtype], shapes: Iterable[Layout]
) -> Iterator[Case]:
    for dtype, layout, reduction in itertools.product(dtypes, shapes, reductions):
        yield Case(reduction, dtype, layout)


def _sum(elements: int) -> Iterator[Case]:
    yield from _grid(["sum"], (*MAIN, torch.int32), layouts(elements))


def _family(elements: int) -> Iterator[Case]:
    yield from _grid(FAMILY, MAIN, layouts(elements, *STREAMING, "short rows"))
    yield from _grid(["any"], MAIN, layouts(elements, *STREAMING))


def _rest(elements: int) -> Iterator[Case]:
    shapes = layouts(elements, "long rows", "columns")
    yield from _grid(sorted(SIGNATURES.keys() - {"sum", "any", *FAMILY}), [torch.float32], shapes)
    yield from _grid(["sum"], (torch.float16, torch.float64, torch.int64, torch.bool), shapes)


def _transposed(elements: int) -> Iterator[Case]:
    side = math.isqrt(elements) | 1
    shapes = [
        Layout(f"{name}.T", shape, (0, 1), (1, 0))
        for name, shape in [
            ("square", (side, side + 2)),
            ("tall", (elements // 24 | 1, 24)),
            ("wide", (24, elements // 24 | 1)),
        ]
    ]
    images = (max(elements // (96 * 55 * 55), 1), 55, 55, 96)
    shapes.append(Layout("channels-last images", images, (1, 2, 3), (0, 3, 1, 2)))
    yield from _grid(["sum"], MAIN, shapes)


def _sizes(elements: int) -> Iterator[Case]:
    """From 1,000 elements to 16 times the usual size, which is 1 GB."""
    sizes = [10**power for power in range(3, 12) if 10**power < 16 * elements] + [16 * elements]
    for size in sizes:
        yield from _grid(["sum"], [torch.float32], layouts(size, "long rows", "columns"))


def _lengths(elements: int) -> Iterator[Case]:
    around = (2**power + step for power in range(9, 21) for step in (-1, 0, 1))
    lengths = [n for n in (*range(1, 301), *around) if n <= elements]
    rows = [Layout(f"rows of {n}", (elements // n, n), (1,)) for n in lengths]
    columns = [Layout(f"columns of {n}", (n, elements // n), (0,)) for n in lengths]
    yield from _grid(["sum"], [torch.float32], rows + columns)


def _inner(elements: int) -> Iterator[Case]:
    for n in range(2, 41):
        shapes = [
            Layout(f"inner {n}", (elements // n, n), (0,)),
            Layout(f"inner {n}, 50 deep", (max(elements // (50 * n), 1), 50, n), (1,)),
        ]
        yield from _grid(["sum"], [torch.float32], shapes)


def _models(elements: int) -> Iterator[Case]:
    shapes = []
    for name, width in [("hidden", 768), ("hidden", 4096), ("vocabulary", 50257)]:
        shape = (max(elements // width, 1), width)
        shapes += [Layout(f"{name} {width} over {dim}", shape, (dim,)) for dim in (1, 0)]
    for channels, side in [(64, 56), (256, 14), (2048, 7)]:
        n, name = max(elements // (channels * side * side), 1), f"{channels}x{side}x{side}"
        for kind, dims in [("norm", (0, 2, 3)), ("pool", (2, 3))]:
            shapes += [
                Layout(f"NCHW {name} {kind}", (n, channels, side, side), dims),
                Layout(f"NHWC {name} {kind}", (n, side, side, channels), dims, (0, 3, 1, 2)),
            ]
    yield from _grid(["sum", "amax", "var"], MAIN, shapes)


def _gpu(elements: int) -> Iterator[Case]:
    """Nine times the usual size, so that even bfloat16 inputs pass 256 MB."""
    yield from _grid(["sum"], MAIN, layouts(9 * elements))
    yield from _grid(FAMILY, MAIN, layouts(9 * elements, "long rows", "columns"))


SUITES: dict[str, Callable[[int], Iterator[Case]]] = {
    "sum": _sum,
    "family": _family,
    "rest": _rest,
    "transposed": _transposed,
    "sizes": _sizes,
    "lengths": _lengths,
    "inner": _inner,
    "models": _models,
    "gpu": _gpu,
}
