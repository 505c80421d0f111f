"""A replay gives what its function gives, for any numbers."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from reduce_runtime._runtime.replay import MOST_REPLAYS, replayed
from reduce_runtime.plugin import ceil_div, ceil_pow2


class Pair(NamedTuple):
    name: str
    value: int


@dataclass(frozen=True)
class Tiles:
    pairs: list
    rest: tuple


def tiling(lanes, numbers):
    shape, strides = numbers
    order = sorted(range(len(shape)), key=lambda dim: strides[dim] or math.inf)
    run = shape[order[0]]
    tile = min(ceil_pow2(run), 4 * lanes) if run % lanes else lanes
    waste = ceil_div(run, lanes) / run - 1 / lanes
    pairs = [Pair("tile", tile), Pair("tasks", math.prod(shape) // tile), Pair("fixed", 7)]
    return Tiles(pairs, (~run, -run >> 1, abs(3 - run) & 5 | 8, waste < 0.01, tuple(order)))


def by_value(lanes, numbers):
    """All of these need a number's very value."""
    (a, b, *_), _ = numbers
    return [len(range(a)), {2: "two"}.get(b), "xy"[a % 2], [0] * b, math.sqrt(a), a.bit_count()]


def random_numbers(rng):
    rank = rng.choice([2, 3])
    sizes = [1, 2, 16, rng.randint(1, 40), rng.randint(1, 5000)]
    return tuple(rng.choices(sizes, k=rank)), tuple(rng.choices([0, *sizes], k=rank))


@pytest.mark.parametrize("function", [tiling, by_value])
def test_any_numbers_give_the_functions_result(function):
    rng = random.Random(0)
    for lanes in range(2, 20):
        for _ in range(300):
            numbers = random_numbers(rng)
            assert replayed(function, lanes)(numbers) == function(lanes, numbers), numbers


def test_changing_numbers_stop_running_the_function():
    runs = []

    def counted(numbers):
        runs.append(numbers)
        return tiling(16, numbers)

    for length in range(100, 2000):
        numbers = (8, length), (length, 1)
        assert replayed(counted)(numbers) == tiling(16, numbers)
    assert len(runs) < 25


def test_a_function_that_cannot_be_generalised_is_not_recorded_for_ever():
    recordings = []

    def hashed(numbers):
        recordings.extend(number for number in numbers if type(number) is not int)
        return len({*numbers})

    assert {replayed(hashed)((number,)) for number in range(2, 1000)} == {1}
    assert len(recordings) == MOST_REPLAYS
