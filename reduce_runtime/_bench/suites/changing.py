"""Calls under the override that each have a size or a number that no earlier call had."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._bench.case import Case
from reduce_runtime._bench.measure import Bench, WrongResult, alternate
from reduce_runtime._bench.suite import at_most, having, suite
from reduce_runtime._bench.suites.programs import classify, perceptron

#: Untimed calls, on sizes of the same range as the timed ones, that compile the kernels.
_WARM_UP = 48
_override = partial(rr.override, ops="all", strict=True)


def _time_sizes(
    resize: Callable[..., Sequence[Any]], bench: Bench, case: Case, least: int, calls: int
) -> dict[str, float]:
    """We and torch get the same sizes in each round, and no size is used in two rounds."""
    turn = calls + 1  # `alternate` begins each turn with a call that is not timed
    sizes = list(range(least, least + 1 + _WARM_UP + (bench.rounds + 1) * turn))
    random.Random(0).shuffle(sizes)
    inputs = map(partial(resize, *next(bench.inputs(case))), sizes)
    if not case.check(case, next(inputs)):
        raise WrongResult(str(case))
    with case.context():
        for arguments in itertools.islice(inputs, _WARM_UP):
            case.ours(*arguments)
    turns = (list(itertools.islice(inputs, turn)) for _ in range(bench.rounds + 1))
    twice = itertools.chain.from_iterable(batch * 2 for batch in turns)
    functions = {"ours": case.ours, **case.peers}
    return alternate(functions, twice, bench.wait, bench.rounds, calls, case.context)


def _resized(x: Tensor, dim: int, size: int) -> Tensor:
    return x.index_select(dim, torch.arange(size, device=x.device) % x.shape[dim])


def _rows(x: Tensor, length: int) -> tuple[Any, ...]:
    return _resized(x, 1, length), 1


def _cache(query: Tensor, key: Tensor, value: Tensor, length: int) -> tuple[Any, ...]:
    return query, _resized(key, 2, length), _resized(value, 2, length)


def _batch(
    model: Any, optimizer: Any, images: Tensor, labels: Tensor, size: int
) -> tuple[Any, ...]:
    return model, optimizer, _resized(images, 0, size), _resized(labels, 0, size)


def _with_numbers(*inputs: Tensor) -> Iterator[tuple[Any, ...]]:
    return ((1e-3 + step * 1e-7, *inputs) for step in itertools.count(1))


def _is_close_to_stock(case: Case, arguments: Sequence[Any]) -> bool:
    number, x, *others = arguments
    with _override():
        ours = case.ours(number, x.clone(), *others)
    return torch.allclose(ours, case.ours(number, x.clone(), *others), atol=1e-5)


def _time_numbers(bench: Bench, case: Case) -> dict[str, float]:
    inputs = bench.inputs(case)
    if not case.check(case, next(inputs)):
        raise WrongResult(str(case))
    with _override():  # which the peer needs too
        return alternate({"ours": case.ours, **case.peers}, inputs, bench.wait, bench.rounds, 100)


def _new_number(name: str, function: Callable[..., Tensor], inputs: int) -> Case:
    return Case(
        name,
        torch.float32,
        "64 x 64, a new number",
        lambda number, *tensors: function(number, *tensors),
        {"repeated": lambda number, *tensors: function(1e-3, *tensors)},
        [(64, 64)] * inputs,
        lambda *tensors: [x.abs() + 1 for x in tensors],
        vary=_with_numbers,
        check=_is_close_to_stock,
        timer=_time_numbers,
    )


def _new_size(name: str, layout: str, function: Any, *shapes: Any, **fields: Any) -> Case:
    peers = {"torch": function}
    return Case(name, torch.float32, layout, function, peers, shapes, context=_override, **fields)


@suite(
    "changing",
    "calls under the override, each with a new size or a new number",
    at_most("a small sum of a new length, times torch's", 10, having(operation=["sum"])),
    at_most("attention on a new length, times torch's", 4, having(operation=["attention"])),
    at_most("training on a new batch size, times torch's", 8, having(operation=["train"])),
    at_most("a new number, times a repeated one", 1.2, having(operation=["lerp", "addcdiv_"])),
)
def _cases(bench: Bench) -> Iterator[Case]:
    timer = partial(_time_sizes, _rows, least=600, calls=20)
    yield _new_size("sum", "6 rows of a new length", torch.Tensor.sum, (6, 768), timer=timer)

    layout = "12 heads of 64, 1 query, a cache of a new length"
    shapes = [(1, 12, tokens, 64) for tokens in (1, 384, 384)]
    timer = partial(_time_sizes, _cache, least=270, calls=10)
    yield _new_size("attention", layout, F.scaled_dot_product_attention, *shapes, timer=timer)

    layout, arrange = "perceptron of width 64, a new batch size", partial(perceptron, 64)
    timer = partial(_time_sizes, _batch, least=33, calls=2)
    yield _new_size("train", layout, classify, (64, 784), arrange=arrange, timer=timer)

    yield _new_number("lerp", lambda weight, x, y: torch.lerp(x, y, weight), 2)
    yield _new_number("addcdiv_", lambda value, x, y, z: x.addcdiv_(y, z, value=value), 3)
