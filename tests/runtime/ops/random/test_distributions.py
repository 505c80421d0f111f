"""What torch's random operators draw under the override: each law, and independence."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import goodness_of_fit as laws
import reduce_runtime as rr
from goodness_of_fit import LEVEL, chi_square, fit, independence, ranks
from helpers import by_stock_torch, needs_override, slow_except

pytestmark = [needs_override, pytest.mark.usefixtures("seeded", "on_the_reference")]

N = 2**15
f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.fixture(scope="module")
def _overridden():
    with torch.random.fork_rng(devices=[]), rr.override():
        yield


@pytest.fixture
def seeded(_overridden):
    torch.manual_seed(0)


def sample(name, numbers, dtype, count=N):
    """The values, their law, and the ends to which they are clamped."""
    limits, x = torch.finfo(dtype), torch.empty(count, dtype=dtype)
    if name == "bernoulli":
        return x.bernoulli_(*numbers), laws.binomial(1, *numbers), {}
    if hasattr(x, f"{name}_"):
        getattr(x, f"{name}_")(*numbers)
        last = torch.tensor(numbers[-1], dtype=dtype).nextafter(x.new_tensor(-math.inf)).item()
        ends = {"uniform": {"most": last}, "exponential": {"least": limits.tiny * limits.eps}}
        return x, getattr(laws, name)(*numbers), ends.get(name, {})
    given = torch.tensor(numbers, dtype=dtype)
    numbers, given = given.tolist(), given.expand(count, -1)
    if name == "dirichlet":
        law, ends = laws.beta(numbers[0], sum(numbers[1:])), {"most": 1 - limits.eps / 2}
        return torch._sample_dirichlet(given)[:, 0], law, {"least": limits.tiny, **ends}
    if name == "gamma":
        return torch._standard_gamma(given[:, 0]), laws.gamma(*numbers), {"least": limits.tiny}
    return getattr(torch, name)(*given.T), getattr(laws, name)(*numbers), {}


USUAL = [
    ("uniform", (-3, 5)),
    ("normal", (0.5, 2)),
    ("log_normal", (0.5, 0.4)),
    ("cauchy", (1, 2)),
    ("exponential", (3,)),
    ("geometric", (0.3,)),
    ("bernoulli", (0.3,)),
    ("gamma", (2.5,)),
    ("dirichlet", (2.5, 0.25, 0.75)),
    ("poisson", (37,)),
    ("binomial", (100, 0.3)),
]
#: With both sides of each change of method: a shape of 1, a mean of 10, and a chance of a half.
EXTREME = {
    "uniform": [(-1e37, 1e37), (0, 1e-36)],
    "normal": [(0, 1e-35), (0, 1e36), (1000, 0.1)],
    "log_normal": [(0, 15)],
    "cauchy": [(0, 1e-30), (0, 1e30)],
    "exponential": [(1e-30,), (1e36,)],
    "geometric": [(1e-5,), (0.999,)],
    "bernoulli": [(1e-3,), (0.999,)],
    "gamma": [(1e-4,), (0.02,), (0.999,), (1,), (1e6,)],
    "dirichlet": [(1e-4, 1), (0.05, 0.5, 0.5), (1, 2**-10), (1, 4e5, 6e5)],
    "poisson": [(1e-3,), (9.99,), (10,), (14.3,), (1e7,)],
    "binomial": [
        *((1, 0.3), (19, 0.5), (20, 0.5), (21, 0.52), (1000, 0.99)),
        *((1e7, 0.4), (1e7, 1 - 1e-6), (1e12, 5e-12), (1e12, 1e-7)),
    ],
}
CASES = [
    *((*usual, dtype) for usual in USUAL for dtype in (f32, f64, bf16, f16)),
    *((name, numbers, f32) for name, some in EXTREME.items() for numbers in some),
    *[("gamma", (1e-4,), f64), ("gamma", (1e12,), f64), ("geometric", (1e-12,), f64)],
    *[("poisson", (9.99,), f64), ("poisson", (1e10,), f64), ("binomial", (1e10, 0.3), f64)],
]
CASES.remove(("cauchy", (1, 2), f16))  # it overflows


@pytest.mark.parametrize(
    ("name", "numbers", "dtype"), slow_except(CASES, *((*usual, f32) for usual in USUAL)), ids=str
)
def test_a_sample_fits_its_law(name, numbers, dtype):
    x, law, ends = sample(name, numbers, dtype)
    assert fit(x, law, **ends) > LEVEL


@pytest.mark.slow
@pytest.mark.parametrize(("name", "numbers"), USUAL, ids=str)
def test_a_million_values_fit_closely_and_in_the_tails(name, numbers):
    with rr.use_backend("cpu"):
        x, law, ends = sample(name, numbers, f32, 2**20)
    assert fit(x, law, **ends) > LEVEL


@by_stock_torch
def test_the_checks_reject_what_is_slightly_wrong():
    x, u, v, w = torch.randn(N), *torch.rand(3, N)
    unit, counts = laws.normal(0, 1), laws.poisson(37)
    rounded = (x * math.sqrt(37) + 37).round()
    for right, law, wrongs in [
        (
            x,
            unit,
            [x * 1.03, x + 0.035, x.clamp(-3.2, 3.2), x.round(decimals=1)],
        ),
        (torch.poisson(torch.full((N,), 37.0)), counts, [rounded]),
        ((u < 0.3).float(), laws.binomial(1, 0.3), [(u < 0.315).float()]),
        (u, laws.uniform(0, 1), [u * 0.998, u**1.04]),
    ]:
        assert fit(right, law) > LEVEL > max(fit(wrong, law) for wrong in wrongs)
    assert laws.moments(x, 0, 1) > LEVEL > laws.moments(x * 1.03, 0, 1)
    copied, folded = (v.where(w > 0.07, part) for part in (u, (2 * u - 1).abs() * 0.999))
    assert independence(u, v) > LEVEL > max(independence(u, copied), independence(u, folded))


def test_parameters_at_the_ends_give_their_limits():
    def each(*numbers):
        return torch.tensor(numbers).expand(50, -1)

    def same(found, *expected):
        torch.testing.assert_close(found, each(*expected), rtol=0, atol=0, equal_nan=True)

    tiny, inf, nan = torch.finfo(f32).tiny, math.inf, math.nan
    same(torch._standard_gamma(each(0, 1e-30, 3e38, inf, -1, nan)), tiny, tiny, 3e38, inf, nan, nan)
    same(torch.poisson(each(0, 1e-30, 3e38, inf)), 0, 0, 3e38, inf)
    trials, chances = each(0, 30, 30, inf, inf, nan, 30), each(0.3, 0, 1, 0, 0.3, 0.3, nan)
    same(torch.binomial(trials, chances), 0, 0, 30, 0, inf, nan, nan)
    assert (torch.empty(50, dtype=torch.int8).geometric_(1e-30) == 127).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [f32, f64, bf16, f16])
def test_a_dirichlet_of_tiny_concentrations_picks_one_corner(dtype):
    x = torch._sample_dirichlet(torch.tensor([1, 2, 5], dtype=dtype).expand(N // 8, 3) * 2.0**-14)
    assert ((x > 0) & (x < 1)).all()
    assert (x.double().sum(1) - 1).abs().max() <= 2 * torch.finfo(dtype).eps
    assert chi_square(x.argmax(1), [1 / 8, 2 / 8, 5 / 8]) > LEVEL


def test_dropout_and_rrelu_draw_their_shares():
    kept = F.dropout(torch.ones(N), 0.2)
    assert set(kept.tolist()) == {0, 1.25}
    assert chi_square((kept != 0).long(), [0.2, 0.8]) > LEVEL
    assert fit(-F.rrelu(-torch.ones(N), 0.125, 0.5, True), laws.uniform(0.125, 0.5)) > LEVEL


WEIGHTS = (0, 1, 2, 0, 5, 8, 0)


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    slow_except(
        [(f32, 1), (f32, 2.0**-149), (f32, 2.0**124), (f64, 2.0**-1074), (bf16, 1), (f16, 2.0**12)],
        (f32, 1),
    ),
)
def test_multinomial_gives_each_pair_of_categories_its_chance(dtype, scale, replacement):
    weights = torch.tensor([weight * scale for weight in WEIGHTS], dtype=dtype).expand(N // 8, -1)
    chances = [
        a / 16 * (b / 16 if replacement else (i != j) * b / (16 - a))
        for (i, a), (j, b) in itertools.product(enumerate(WEIGHTS), repeat=2)
    ]
    first, second = weights.multinomial(2, replacement).T
    assert chi_square(first * len(WEIGHTS) + second, chances) > LEVEL
    assert chi_square(weights.multinomial(1, replacement), [w / 16 for w in WEIGHTS]) > LEVEL


def test_multinomial_takes_the_least_weights_in_their_order_and_before_any_zero():
    picks = torch.tensor([0, 1e30, 1e-30, 0, 3e-30]).expand(2000, -1).multinomial(3)
    assert (picks.sort().values == torch.tensor([1, 2, 4])).all()
    assert chi_square(picks[:, 1], [0, 0, 1 / 4, 0, 3 / 4]) > LEVEL


@pytest.mark.slow
def test_multinomial_gives_the_rare_words_of_a_vocabulary_their_share():
    weights = 1 / torch.arange(1, 4097, dtype=f64)
    octaves = torch.tensor([word.bit_length() for word in range(4096)])
    chances = torch.zeros(13, dtype=f64).index_add(0, octaves, weights / weights.sum())
    with rr.use_backend("cpu"):
        singly = weights.float().expand(4096, -1).multinomial(1)
    assert chi_square(octaves[singly], chances) > LEVEL
    assert chi_square(octaves[weights.float().multinomial(N, True)], chances) > LEVEL


def by_elements(draw):
    return draw(64, N // 64)


def by_neighbours(draw):
    return draw(N // 64, 64).T


def by_calls(draw):
    return torch.cat([draw(1, N // 16) for _ in range(16)])


def by_seeds(draw):
    return torch.cat([torch.manual_seed(seed) and draw(1, N // 16) for seed in range(16)])


def by_row_seeds(draw):
    with rr.seed_rows(range(N // 4)):
        return draw(N // 4, 4)


def by_calls_with_row_seeds(draw):
    with rr.seed_rows(range(N // 16)):
        return torch.cat([draw(N // 16, 1).T for _ in range(16)])


#: Each gives a table, whose neighbouring rows differ in just that.
WAYS = (by_elements, by_neighbours, by_calls, by_seeds, by_row_seeds, by_calls_with_row_seeds)
DRAWS = {
    "rand": (lambda *shape: torch.rand(shape, dtype=f64), laws.uniform(0, 1)),
    "randn": (torch.randn, laws.normal(0, 1)),
    "gamma": (lambda *shape: torch._standard_gamma(torch.full(shape, 0.5)), laws.gamma(0.5)),
}


@pytest.mark.parametrize(
    ("name", "way"), slow_except(itertools.product(DRAWS, WAYS), *(("rand", way) for way in WAYS))
)
def test_draws_are_independent(name, way):
    draw, law = DRAWS[name]
    table = way(draw)
    u = ranks(table, law)
    assert independence(u[::2], u[1::2]) > LEVEL
    assert independence(u[1:-1:2], u[2::2]) > LEVEL
    assert independence(u[::2, 1:], u[1::2, :-1]) > LEVEL
    if name == "rand":  # streams that overlapped at any distance would repeat values
        assert len(set(table.flatten().tolist())) == N
