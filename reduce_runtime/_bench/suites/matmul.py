"""Matrix products, convolutions and attention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._bench.case import Case, from_catalogue
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import Target, at_most, beside_torch, having, share_of, suite
from reduce_runtime._catalogue import FLOAT32
from reduce_runtime._runtime import registry

#: Channels in and out, the input's side, the kernel's side and the stride.
_RESNET_18 = [(3, 64, 224, 7, 2), (64, 64, 56, 3, 1)] + [
    layer
    for channels, side in [(64, 56), (128, 28), (256, 14)]
    for layer in [
        (channels, 2 * channels, side, 3, 2),
        (channels, 2 * channels, side, 1, 2),
        (2 * channels, 2 * channels, side // 2, 3, 1),
    ]
]

#: Each target's least speed over torch's. For convolutions it is a geometric mean.
_TARGETS = {
    "linear of one row": 0.9,
    "linear of 2 to 64 rows": 0.5,
    "large matmul": 0.4,
    "ResNet-18's convolutions": 0.3,
    "causal attention": 0.35,
    "attention in a sliding window": 0.25,
    "attention of one query": 0.7,
}


def _case(target: str, name: str, layout: str, *shapes: tuple[int, ...], **options: Any) -> Case:
    details = {"target": target}
    return from_catalogue(name, torch.float32, layout, *shapes, options=options, details=details)


def _laid_out(transposed: tuple[bool, bool], *operands: Tensor) -> list[Tensor]:
    return [x.T if flag else x for x, flag in zip(operands, transposed, strict=True)]


def _products() -> Iterator[Case]:
    for rows in (1, 2, 8, 64):
        target = "linear of one row" if rows == 1 else "linear of 2 to 64 rows"
        for outputs, inputs in [(576, 576), (1536, 576), (4096, 4096)]:
            layout = f"{rows} x {inputs} to {outputs}"
            yield _case(target, "linear", layout, (rows, inputs), (outputs, inputs))
    for flags in [(False, False), (False, True), (True, False), (True, True)]:
        layout = " @ ".join(name + ".T" * flag for name, flag in zip("ab", flags, strict=True))
        case = _case("large matmul", "matmul", f"{layout}, 1024 cubed", (1024, 1024), (1024, 1024))
        yield replace(case, arrange=partial(_laid_out, flags))


def _convolutions() -> Iterator[Case]:
    for inputs, outputs, side, kernel, stride in _RESNET_18:
        layout = f"8 x {inputs} x {side} x {side} to {outputs}, {kernel} x {kernel} by {stride}"
        shapes = (8, inputs, side, side), (outputs, inputs, kernel, kernel)
        options = {"stride": stride, "padding": kernel // 2}
        yield _case("ResNet-18's convolutions", "conv2d", layout, *shapes, **options)


def _in_window(width: int, query: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    mask = query.new_ones(query.shape[-2], query.shape[-2], dtype=torch.bool)
    return query, *others, mask.tril().triu(1 - width)


def _attention() -> Iterator[Case]:
    name = "scaled_dot_product_attention"
    for tokens in (128, 512, 2048):
        shapes, layout = [(1, 8, tokens, 64)] * 3, f"8 heads of 64, {tokens} tokens"
        yield _case("causal attention", name, f"{layout}, causal", *shapes, is_causal=True)
        width = tokens // 4
        case = _case("attention in a sliding window", name, f"{layout}, window {width}", *shapes)
        yield replace(case, arrange=partial(_in_window, width))
    shapes = [(1, 8, tokens, 64) for tokens in (1, 1024, 1024)]
    yield _case("attention of one query", name, "8 heads of 64, 1 query, 1024 keys", *shapes)


@lru_cache(maxsize=1)
def _arguments(case: Case, device: torch.device) -> Sequence[Any]:
    return case.arrange(*(torch.rand(shape, device=device) for shape in case.shapes))


def _run(case: Case, like: Tensor, *others: Tensor) -> Tensor:
    return case.ours(*_arguments(case, like.device))


def _is_rounded_once(case: Case, arguments: Sequence[Tensor]) -> bool:
    wide = case.ours(*(x.float() if x.is_floating_point() else x for x in arguments))
    return torch.equal(case.ours(*arguments), wide.to(case.dtype))


def _peak(a: Tensor, b: Tensor) -> None:
    """As many separate multiplies and adds as `a @ b` has, with nothing to load or store."""
    registry.find("cpu")._multiply_and_add(len(a) * b.numel())  # type: ignore[attr-defined]


def _targets() -> Iterator[Target]:
    for name, least in _TARGETS.items():
        where = having(dtype=FLOAT32, details=[{"target": name}])
        yield beside_torch(name, where, **{"mean" if "conv" in name else "worst": least})
    half = having(dtype=(torch.bfloat16, torch.float16))
    yield at_most("16 bits, times our float32", 1.2, half, lambda r: 1 / r.ratio("float32"))
    yield share_of("peak", "matmul of 2,048 cubed", 0.7, lambda r: True)


@suite("matmul", "linear, matmul, convolutions and attention", *_targets())
def _cases(bench: Bench) -> Iterator[Case]:
    for case in (*_products(), *_convolutions(), *_attention()):
        yield case
        in_float32 = {"float32": partial(_run, case)}
        yield replace(case, dtype=torch.bfloat16, peers={**case.peers, **in_float32})
        # On many processors torch takes seconds for a product in float16.
        yield replace(case, dtype=torch.float16, peers=in_float32, check=_is_rounded_once)
    if bench.device.type == "cpu":
        case = _case("large matmul", "matmul", "a @ b, 2048 cubed", (2048, 2048), (2048, 2048))
        yield replace(case, peers={**case.peers, "peak": _peak})
        peers: dict[str, Any] = {"float32": partial(_run, case), "peak": _peak}
        yield replace(case, dtype=torch.bfloat16, peers=peers, check=_is_rounded_once)
