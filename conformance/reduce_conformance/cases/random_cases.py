"""Cases beyond the fixed corpus, drawn from a seed."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from reduce_conformance.cases import corpus
from reduce_conformance.cases.case import Case
from reduce_conformance.cases.layouts import LAYOUTS
from reduce_conformance.cases.operations import LONG, OPERATIONS
from reduce_conformance.cases.operations.reductions import ONE_DIM
from reduce_conformance.cases.values import RECIPES
from reduce_runtime._catalogue import dtype_name

_Kind = tuple[str, torch.dtype]

_MOST_ELEMENTS = 2**17
_LAYOUTS = [name for name in LAYOUTS if name != "far"]
_OUTS = ("contiguous", "contiguous", "stepped", "transposed", "unaligned")


def with_every_check(case: Case, stateful: bool = True) -> Case:
    stateful = stateful and not OPERATIONS[case.operation].overrides
    return replace(case, varied=True, stateful=stateful, fixed=False)


def kinds(reductions: Sequence[str], dtypes: Sequence[str], native: bool) -> list[_Kind]:
    """The operations and dtypes that pass each filter that is given."""
    return [
        (name, dtype)
        for name, operation in OPERATIONS.items()
        if operation not in LONG and (operation.native or not native)
        if name.partition(".")[0] not in ("training", "program", "exact")
        if not reductions or name.partition(".")[0] in reductions
        for dtype in operation.dtypes
        if not dtypes or dtype_name(dtype) in dtypes
    ]


def _sizes(rng: random.Random, rank: int, elements: int) -> list[int]:
    """Of any magnitude, and half of them at or beside a power of two."""
    sizes = []
    for _ in range(rank):
        size = int(2 ** rng.uniform(0, math.log2(elements)))
        if rng.random() < 0.5:
            size = max(2 ** (size.bit_length() - 1) + rng.choice((-1, 0, 1)), 1)
        sizes.append(size)
        elements = max(elements // size, 2)
    return rng.sample(sizes, rank)


def _near(rng: random.Random, size: int) -> int:
    return rng.randint(min(size, 2), size + size // 2)


def _axes(rng: random.Random, name: str) -> str:
    if name.startswith(("scalar.", "convert.")):
        return f"{rng.randint(1, 3000)}xr1"
    if samples := OPERATIONS[name].samples.split():  # it may take no other kind of shape
        return re.sub(r"\d+", lambda size: str(_near(rng, int(size[0]))), rng.choice(samples))
    rank = rng.randint(1, 4)
    one = name.partition(".")[0] in ONE_DIM
    dims = rng.sample(range(rank), 1 if one else rng.randint(1, rank))
    sizes = _sizes(rng, rank, _MOST_ELEMENTS)
    return "x".join("r" * (dim in dims) + str(size) for dim, size in enumerate(sizes))


def draw(seed: int, count: int, among: Sequence[_Kind]) -> list[Case]:
    """Different cases, none of them in the corpus. A larger count only adds to them."""
    rng, fixed, drawn = random.Random(seed), set(corpus.cases()), dict[Case, None]()
    while among and len(drawn) < count:
        name, dtype = rng.choice(among)
        axes, ordinary = _axes(rng, name), corpus.ordinary_values(name, dtype)
        values = rng.choice((ordinary, rng.choice(list(RECIPES))))
        layouts = [layout for layout in _LAYOUTS if "x" in axes or layout != "channels-last"]
        case = Case(name, dtype, axes, values, rng.choice(layouts), rng.choice(_OUTS))
        if case not in fixed:
            drawn[with_every_check(case, stateful=len(drawn) % 4 == 0)] = None
    return sorted(drawn, key=lambda case: corpus.ROWS.index(case.reduction))
