"""The generator against its published answers and a model, and the variates of extreme words."""

import itertools
import math
import random

import pytest
import torch

from goodness_of_fit import LEVEL, chi_square
from helpers import needs_override
from reduce_runtime._catalogue import FLOATS
from reduce_runtime._ops.random import categorical, distributions
from reduce_runtime._ops.random.streams import Counters, draw
from reduce_runtime._ops.random.threefry import key_step, signed

pytestmark = pytest.mark.usefixtures("on_the_reference")

MASK, TURNS = 2**32 - 1, (13, 15, 26, 6, 17, 29, 16, 24)
EDGES = (0, 1, 2, 3, 2**31 - 1, 2**31, MASK - 1, MASK)
KEY = 0x0123456789ABCDEF


def joined(low, high):
    return signed((high & MASK) << 32 | low & MASK)


def injections(key):
    """What is added to the two words at the start, and after every four rounds."""
    words = [key & MASK, key >> 32 & MASK, (key ^ key >> 32) & MASK ^ 0x1BD11BDA]
    return [(words[k % 3], words[(k + 1) % 3] + k) for k in range(6)]


def model(key, counter):
    a, b, turns = counter, counter >> 32, itertools.cycle(TURNS)
    for rounds, (x, y) in zip([4] * 5 + [0], injections(key), strict=True):
        a, b = a + x & MASK, b + y & MASK
        for turn in itertools.islice(turns, rounds):
            a = a + b & MASK
            b = (b << turn | b >> 32 - turn) & MASK ^ a
    return joined(a, b)


def counter_for(key, a, b):
    """The model, run backwards."""
    turns = reversed((TURNS * 3)[:20])
    for rounds, (x, y) in zip([4] * 5 + [0], reversed(injections(key)), strict=True):
        a, b = a - x & MASK, b - y & MASK
        for turn in itertools.islice(turns, rounds):
            b ^= a
            b = (b >> turn | b << 32 - turn) & MASK
            a = a - b & MASK
    return joined(a, b)


def stream(keys, counters):
    return Counters(torch.as_tensor(keys), torch.as_tensor(counters), torch.tensor(0))


def blocks(keys, counters):
    at = stream(keys, counters)
    return draw(distributions.integer, at, (at.keys + at.starts,), torch.int64)[0]


#: Its elements' first blocks are all pairs of edge words. Then come those whose second blocks are.
EXTREME = stream(
    KEY, [counter_for(KEY + key_step(k), a, b) for k in (0, 1) for a in EDGES for b in EDGES]
)


def extreme(function, dtype, *numbers):
    return draw(function, EXTREME, (torch.empty(128, dtype=dtype),), dtype, *numbers)[0]


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [  # the lines "threefry2x32 20" of Random123's kat_vectors
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((MASK, MASK), (MASK, MASK), (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_published_answers(counter, key, answer):
    counter, key, answer = joined(*counter), joined(*key), joined(*answer)
    assert blocks([key], [counter]).item() == model(key, counter) == answer


def test_any_key_and_counter_give_the_models_words():
    rng = random.Random(0)
    numbers = [joined(a, b) for a in EDGES for b in EDGES]
    numbers += [signed(rng.getrandbits(64)) for _ in range(200)]
    keys = rng.sample(numbers, len(numbers))
    assert blocks(keys, numbers).tolist() == list(map(model, keys, numbers))


def test_an_elements_counter_is_its_row_major_index():
    (found,) = draw(
        distributions.integer, KEY, (torch.empty(5, 4, 3).permute(2, 0, 1),), torch.int64
    )
    assert found.flatten().tolist() == [model(KEY, index) for index in range(60)]


@pytest.mark.parametrize("step", [1, 2**32, key_step(1)])
@pytest.mark.parametrize("part", ["key", "counter"])
def test_a_step_flips_each_bit_half_of_the_time(part, step):
    steps = torch.arange(2**13) * step
    words = blocks(steps, 0) if part == "key" else blocks(0, steps)
    flips = (words[::2] ^ words[1::2])[:, None] >> torch.arange(64) & 1
    assert min(chi_square(bit, [0.5, 0.5]) for bit in flips.T) > LEVEL / 64
    spread = [math.comb(64, k) / 2**64 for k in range(65)]
    spread = [sum(spread[:23]), *spread[23:42], sum(spread[42:])]
    assert chi_square(flips.sum(1).clamp(22, 42) - 22, spread) > LEVEL


def test_the_extreme_stream_has_extreme_words():
    assert extreme(distributions.integer, torch.int64)[:64].tolist() == [
        joined(a, b) for a in EDGES for b in EDGES
    ]


@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 6.6), (torch.float64, 7)])
def test_a_normal_reaches_far_on_both_sides_and_stays_finite(dtype, reach):
    """In float64 the radius and the angle have a block each, and only one is extreme here."""
    x = extreme(distributions.normal, dtype, 0, 1)
    assert -10 < x.min() < -reach and reach < x.max() < 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_other_tails_reach_as_far_as_62_bits_allow(dtype):
    waits = extreme(distributions.exponential, dtype, 1, 0)
    assert (waits.min(), waits.max()) == pytest.approx((2.0**-64, 64 * math.log(2)), 1e-6, 0)
    x = extreme(distributions.cauchy, dtype, 0, 1)
    far = 2.0**63 / (math.pi / 4)
    assert (x.min(), x.abs().min(), x.max()) == pytest.approx((-far, 1 / far, far), 1e-6, 0)
    assert extreme(distributions.bernoulli, dtype, 1e-18).any()


@needs_override
@pytest.mark.parametrize("dtype", FLOATS)
def test_extreme_words_stay_within_torchs_ranges(dtype, monkeypatch):
    from reduce_runtime._override.routes import random as routes

    def filled(name, *numbers):
        return routes._fill(name, torch.empty(128, dtype=dtype), *numbers)

    monkeypatch.setattr(routes, "stream_for", lambda *_: EXTREME)
    limits, unit = torch.finfo(dtype), filled("uniform")
    assert 0 <= unit.min().item() < 2**-60 and unit.max().item() == 1 - limits.eps / 2
    for low, high in [(-3, 5), (-2, -1), (-1, 0), (100, 101), (0, limits.max)]:
        x = filled("uniform", low, high)
        assert low <= x.min() < x.max() < high
    assert (filled("uniform", 2, 2) == 2).all()
    assert filled("exponential", 1000).min() > 0
    assert filled("geometric", 0.999).min() == 1
    assert filled("bernoulli", 1).all() and not filled("bernoulli", 0).any()


@pytest.mark.parametrize("dtype", FLOATS)
def test_extreme_words_give_no_category_of_weight_zero(dtype):
    limits = torch.finfo(dtype)
    for weight in (limits.tiny * limits.eps, 1, limits.max):
        paces = categorical.paces(EXTREME, torch.tensor([[0], [weight]], dtype=dtype))
        assert not paces[0].any() and (paces[1] > 0).all() and paces.isfinite().all()
        weights = torch.tensor([0, 0, weight, 0, weight, 0], dtype=dtype)
        picks = categorical.with_replacement(EXTREME, weights, weights.amax(0, True), 128)
        assert picks.unique().tolist() == [2, 4]
