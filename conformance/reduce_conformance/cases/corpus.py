"""The fixed list of cases.

Every reduction meets every dtype along rows and along columns. Kernels know no reduction by name,
so a few representative programs stand for the rest at every length, pattern and view.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64, uint8

from reduce_conformance.cases.case import Case
from reduce_conformance.cases.operations import COMPOSED, LONG, OPERATIONS
from reduce_conformance.cases.operations.operation import Operation
from reduce_conformance.cases.operations.reductions import ONE_DIM, RANGED
from reduce_conformance.cases.values import SPECIAL_ROWS
from reduce_runtime._catalogue import REDUCTIONS, dtype_name
from reduce_runtime.plugin import Limits

#: The rows of a report's matrix.
ROWS = tuple(dict.fromkeys(name.partition(".")[0] for name in OPERATIONS))

_PATTERNS = ("r1031", "3xr67x5", "r5x7xr13", "2xr5x3xr9", "r3x2xr5x4xr7", "2x3xr11xr6", "r1x5xr1")
_VIEWS = (
    ("5xr131", "transposed"),
    ("r37xr29", "transposed"),
    ("3xr9xr14", "transposed"),
    ("5xr131", "stepped"),
    ("r131x5", "stepped"),
    ("3xr7xr33", "sliced"),
    ("r67x35", "sliced"),
    ("5xr131", "expanded"),
    ("r131x5", "expanded"),
    ("9xr67", "overlapping"),
    ("5xr131", "unaligned"),
    ("r67x36", "unaligned"),
    ("r3x10xr5xr7", "channels-last"),
    ("3x10xr5xr7", "channels-last"),
    ("3xr10x5x7", "channels-last"),
    ("3xr131", "fenced"),
    ("r67x13", "fenced"),
)
_EMPTY = ("r0", "3xr0", "r0x3", "0xr3")
_HAS_IDENTITY = ("sum", "mean", "prod", "nanmean", "any", "all", "logsumexp", "custom.tree")
#: One program for each kind of combine, and each width of load.
_REPRESENTATIVES = (
    ("sum", float32),
    ("custom.tree", float32),
    ("max", float32),
    ("var", float32),
    ("amax", float32),
    ("sum", bfloat16),
    ("sum", float64),
    ("sum", int8),
    ("sum", torch.complex64),
)
_SCALAR_AXES = "1200xr1"
#: The composed operations of the quick corpus. Each new program costs an emulator seconds.
_QUICK_COMPOSED = (
    "map.broadcast map.mixed map.sigmoids softmax layer_norm softmax.grad cumsum scan.tree "
    "reduce_by.tree where.tree matmul contraction.pairs conv2d attention.causal "
    "params.launch params.chain params.scan params.groups params.mask offsets.map offsets.chain "
    "random random.counters"
)
#: Of those, one for each optional method of a backend and for each walk that may keep scratch.
_STATEFUL = ("map.broadcast", "softmax", "cumsum", "reduce_by.tree", "matmul", "params.launch")
#: For an operation on rows, the axes that hold all of a recipe's values.
_WHOLE_RECIPE = {"edges": _SCALAR_AXES, "special": f"{SPECIAL_ROWS}xr77"}
_COMPOSED_LAYOUTS = ("transposed", "stepped", "sliced", "unaligned", "fenced", "expanded")


def _around(*lengths: int) -> list[int]:
    return sorted({n + step for n in lengths for step in (-1, 0, 1)} - {-1, 0})


def ordinary_values(operation: str, dtype: torch.dtype) -> str:
    """The values that show an operation's order best."""
    if OPERATIONS[operation].samples:
        return OPERATIONS[operation].values[0]
    if operation in ("prod", "custom.affine", "custom.shifted"):
        return "near-one"
    if dtype in (float16, bfloat16) and operation in ("sum", "mean", "nansum", "nanmean"):
        return "cancelling"
    return "ties" if operation in ("max", "min", "argmax", "argmin") else "wide"


def _pair(operation: str, dtype: torch.dtype, columns: bool = False) -> Iterator[Case]:
    """Ordinary values, then every special one, in one walk."""
    ordinary, special = ("r301x19", f"r77x{SPECIAL_ROWS}")
    if not columns:
        ordinary, special = ("5xr301", f"{SPECIAL_ROWS}xr77")
    yield Case(operation, dtype, ordinary, ordinary_values(operation, dtype))
    yield Case(operation, dtype, special, "special")


def _geometry(operation: str, dtype: torch.dtype) -> Iterator[Case]:
    """Every pattern and view."""
    base = Case(operation, dtype, "", ordinary_values(operation, dtype))
    for axes, layout in (*((axes, "contiguous") for axes in _PATTERNS), *_VIEWS):
        if axes.count("r") == 1 or operation not in ONE_DIM:
            yield replace(base, axes=axes, layout=layout)
    for axes, out in (("7xr33", "stepped"), ("r33x19", "stepped"), ("3xr9x5", "transposed")):
        yield replace(base, axes=axes, out=out)
    yield replace(base, axes="r33x36", out="unaligned")


def _quick() -> Iterator[Case]:
    for name in REDUCTIONS:
        yield from _pair(name, float32)
    for dtype in (float16, bfloat16, float64, int32, int64):
        yield from _pair("sum", dtype, columns=dtype == bfloat16)
    yield from _geometry("sum", float32)
    for length in (0, 1, 2, 3, 7, 31, 33, 127, 129, 1023, 1025, 4097):
        yield Case("sum", float32, f"3xr{length}", "cancelling")
    for axes in ("7xr1001", "r259x37", "2xr70001"):
        yield Case("sum", float32, axes, varied=True, stateful=True)
    yield Case("var", float32, "5xr301", stateful=True)
    yield Case("std", float32, "7xr77", "sizes", varied=True)
    yield Case("custom.affine", float32, "5xr301", "near-one", stateful=True)
    yield from _pair("max", float32, columns=True)
    for axes in ("3xr1", "3xr7", "3xr1025", "r131x9", "r3x2xr11", "r40001"):
        yield Case("custom.tree", float32, axes)
    yield Case("states.tree", float32, "3xr107")
    for group, dtype in (
        ("float", float32),
        ("compare", float32),
        ("integer", int64),
        ("bitwise", int32),
    ):
        yield Case(f"scalar.{group}", dtype, _SCALAR_AXES, "edges")
    for dtype in (float32, int64):
        yield Case("convert.narrow", dtype, _SCALAR_AXES, "edges")
    yield Case("stream.tree", float32, "3xr64")
    for name in _QUICK_COMPOSED.split():
        operation = OPERATIONS[name]
        first, second = (*operation.samples.split(), "")[:2]
        usual = Case(name, operation.dtypes[0], first, operation.values[0])
        yield replace(usual, stateful=name in _STATEFUL)
        if name in _STATEFUL:
            yield replace(usual, axes=second)


def _composed(operation: Operation) -> Iterator[Case]:
    """Every dtype on the first two shapes; then the first dtype on every shape and in each view."""
    name, shapes, recipes = operation.name, operation.samples.split(), operation.values
    usual = Case(name, operation.dtypes[0], shapes[0], recipes[0])
    if operation.overrides:  # the kernels under these have cases of their own
        yield from (replace(usual, dtype=d, axes=a) for d in operation.dtypes for a in shapes)
        return
    if usual.reduction == "exact":  # a second layout reaches the loops that have no vectors
        for values in recipes:
            yield from (
                replace(usual, dtype=d, values=values, varied=True) for d in operation.dtypes
            )
        return
    forward = not name.endswith("grad")
    for dtype in operation.dtypes:
        yield from (replace(usual, dtype=dtype, axes=axes) for axes in shapes[:2])
        for values in (*recipes[1:], *["special"] * forward):
            axes = _WHOLE_RECIPE.get(values, shapes[0]) if shapes[0] == "5xr301" else shapes[0]
            yield replace(usual, dtype=dtype, axes=axes, values=values)
    yield from (replace(usual, axes=axes, varied=True) for axes in shapes)
    if "." not in name or "tree" in name:
        yield from (replace(usual, layout=layout) for layout in _COMPOSED_LAYOUTS)
        yield from (replace(usual, out=out) for out in ("stepped", "transposed"))
        yield replace(usual, stateful=True)


def _every_operation() -> Iterator[Case]:
    for name, operation in OPERATIONS.items():
        for dtype in () if operation in LONG or operation.samples else operation.dtypes:
            if name.startswith(("scalar.", "convert.")):
                yield Case(name, dtype, _SCALAR_AXES, "edges")
            else:
                for ordinary, special in (_pair(name, dtype), _pair(name, dtype, columns=True)):
                    yield from (replace(ordinary, varied=True), special)


def _full() -> Iterator[Case]:
    yield from _every_operation()
    for operation in COMPOSED:
        yield from _composed(operation)
    for name in REDUCTIONS:
        for values in ("cancelling", "offset", "subnormal", "zeros"):
            yield Case(name, float32, "3xr1031", values)
        for length in (1, 2, 3):
            yield Case(name, float32, f"{SPECIAL_ROWS}xr{length}", "special")
        yield Case(name, float32, "r200003", ordinary_values(name, float32), varied=True)
    for name in RANGED:
        for dtype in (float32, bfloat16, float64):
            yield Case(name, dtype, "7xr77", "sizes", varied=True)
    for name in _HAS_IDENTITY:
        yield from (Case(name, float32, axes) for axes in _EMPTY)
    for name, dtype in _REPRESENTATIVES:
        yield from (replace(case, varied=True) for case in _geometry(name, dtype))
        base = Case(name, dtype, "", ordinary_values(name, dtype))
        for length in _around(*(2**power for power in range(1, 17))):
            yield replace(base, axes=f"3xr{length}")
            if length < 10_000:
                yield replace(base, axes=f"r{length}x17")
        for outputs in _around(*(2**power for power in range(2, 11))):
            yield from (replace(base, axes=axes) for axes in (f"{outputs}xr11", f"r11x{outputs}"))
        for axes in ("r300007", "r40009x9", "33xr9001"):
            yield replace(base, axes=axes, varied=True)
    for name in ("sum", "custom.tree"):
        yield from (Case(name, float32, f"5xr{length}") for length in range(4, 70))
        for length in _around(2**17, 2**18, 2**20):
            yield Case(name, float32, f"r{length}")
        yield Case(name, float32, "r517xr1031", layout="transposed", varied=True)
    for name in ("states.tree", "stream.tree"):
        for axes in ("3xr1", "3xr64", "r5x3xr21", "2xr70001"):
            yield Case(name, float32, axes, varied=True)


def _large() -> Iterator[Case]:
    for dtype in (uint8, float16, float32):
        for axes in ("3xr67", "r3x67", "r3xr67"):
            yield Case("sum", dtype, axes, layout="far")
    yield Case("max", uint8, "r5x67", layout="far")
    yield Case("amax", uint8, "3xr1", out="far")
    yield Case("sum", float32, "3xr9x5", out="far")
    for operation in LONG:
        values = "last" if operation.name.startswith("argmax") else "wide"
        yield Case(operation.name, operation.dtypes[0], "r65537", values)


def _at_limits(limits: Limits, quick: bool) -> Iterator[Case]:
    edges = {*limits.boundaries, limits.alignment, limits.tile_bytes // float32.itemsize}
    for name in ("sum",) if quick else ("sum", "custom.tree"):
        for length in _around(*(edge for edge in edges if 1 < edge <= 2 ** (16 if quick else 24))):
            yield Case(name, float32, f"{3 if length < 5000 else 1}xr{length}")
            if not quick and length < 2**20:
                yield from (Case(name, float32, a) for a in (f"r{length}x5", f"r5x{length}"))
        if not quick:
            yield from (Case(name, float32, f"{n}xr33") for n in _around(limits.width))


def cases(quick: bool = False, large: bool = False, limits: Limits | None = None) -> list[Case]:
    """The quick cases, or all of them; with those past 32 bits, and those at a backend's limits."""
    by_id: dict[str, Case] = {}
    tiers = (_quick(), () if quick else _full(), _large() if large else ())
    for tier in (*tiers, _at_limits(limits, quick) if limits else ()):
        for case in tier:
            same = by_id.get(case.id, case)
            varied, stateful = case.varied or same.varied, case.stateful or same.stateful
            by_id[case.id] = replace(case, varied=varied, stateful=stateful)
    return sorted(by_id.values(), key=lambda case: ROWS.index(case.reduction))


def select(
    among: Iterable[Case],
    reductions: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    ids: Sequence[str] = (),
) -> list[Case]:
    """The cases that pass each filter that is given. An id may be a glob."""
    return [
        case
        for case in among
        if (not reductions or case.reduction in reductions)
        and (not dtypes or dtype_name(case.dtype) in dtypes)
        and (not ids or any(fnmatch.fnmatchcase(case.id, id) for id in ids))
    ]
