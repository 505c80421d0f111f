"""The gradients of gamma and Dirichlet values, which `rsample` needs."""

import math

import mpmath
import pytest
import torch
from torch import distributions

import reduce_runtime as rr
from helpers import assert_same_bits, by_stock_torch, needs_override

pytestmark = [needs_override, pytest.mark.usefixtures("overridden", "on_the_reference")]

#: The largest relative error.
BOUNDS = {torch.float32: 1e-5, torch.float64: 1e-11}
SHAPES = [1e-3, 0.03, 0.5, 1, 2.5, 9, 60, 1500]


@pytest.fixture(scope="module")
def overridden():
    with torch.random.fork_rng(devices=[]), rr.override():
        yield


def implicit(lower, upper, log_density, is_low, a):
    """Minus the derivative of the distribution function over the density, from the smaller tail."""
    tail, step = (lambda a: -lower(a)) if is_low else upper, a * mpmath.mpf(10) ** -15
    return float((tail(a + step) - tail(a - step)) / (2 * step) / mpmath.exp(log_density))


def exact_gamma(a, x):
    return implicit(
        lambda a: mpmath.gammainc(a, 0, x, regularized=True),
        lambda a: mpmath.gammainc(a, x, mpmath.inf, regularized=True),
        (a - 1) * mpmath.log(x) - x - mpmath.loggamma(a),
        x < a,
        a,
    )


def exact_dirichlet(x, a, total):
    b = total - a
    return implicit(
        lambda a: mpmath.betainc(a, b, 0, x, regularized=True),
        lambda a: mpmath.betainc(b, a, 0, 1 - x, regularized=True),
        (a - 1) * mpmath.log(x) + b * mpmath.log1p(-x) - mpmath.log(mpmath.beta(a, b)),
        x < a / total,
        a,
    )


def gamma_points():
    for a in SHAPES:
        yield from ((a, a * math.exp(z / math.sqrt(1 + a))) for z in (-8, -2, -0.1, 0, 1, 4))
        yield from ((a, x) for x in (1e-30, 0.4, a + 1, a + 30))


def dirichlet_points():
    for a in SHAPES:
        for b in SHAPES[1:]:
            odds = [a / b * math.exp(z / math.sqrt(1 + min(a, b))) for z in (-4, 0, 2)]
            yield from ((x, a, a + b) for x in (*[k / (1 + k) for k in odds], 1e-20, 0.5))


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize(
    ("operator", "exact", "points"),
    [
        (torch._standard_gamma_grad, exact_gamma, gamma_points),
        (torch._dirichlet_grad, exact_dirichlet, dirichlet_points),
    ],
    ids=["gamma", "dirichlet"],
)
def test_accuracy(operator, exact, points, dtype):
    rows = torch.tensor(list(points()), dtype=dtype)
    with mpmath.workdps(50):
        wanted = [exact(*map(mpmath.mpf, row)) for row in rows.tolist()]

    def error(y):
        return max(abs(got / want - 1) for got, want in zip(y.tolist(), wanted, strict=True))

    torchs = error(by_stock_torch(operator)(*rows.T))
    assert error(operator(*rows.T)) < min(BOUNDS[dtype], torchs)


def test_extreme_samples_have_their_limits():
    nan = math.nan
    a, x, wanted = torch.tensor(
        [(1, 0, 0), (3e38, 3e38, 1), (1e-4, 1.2e-38, 1.0409e-32), (nan, 1, nan), (1, nan, nan)]
    ).T
    close = {"rtol": 1e-4, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(torch._standard_gamma_grad(a, x), wanted, **close)
    # In the last, rounding has left nothing of the other concentration in the total.
    *given, wanted = torch.tensor(
        [(0, 1, 2, 0), (1, 1, 2, 1), (0.5, 1e20, 2e20, 5e-21), (1 - 2**-24, 1e8, 1e8, 1e-8)]
    ).T
    torch.testing.assert_close(torch._dirichlet_grad(*given), wanted, **close)


@pytest.mark.parametrize(
    ("operator", "values"),
    [(torch._standard_gamma_grad, (2, 0.75)), (torch._dirichlet_grad, (0.75, 2, 5))],
    ids=["gamma", "dirichlet"],
)
def test_dtypes_shapes_and_errors(operator, values):
    def given(shape, dtype=torch.float32):
        return [torch.full(shape, value, dtype=dtype) for value in values]

    one = operator(*given(()))
    for dtype in (torch.float16, torch.bfloat16):
        assert_same_bits(operator(*given((), dtype)), one.to(dtype))
    for shape in [(0, 3), (2, 1, 3)]:
        first, *others = [x.transpose(0, -1) for x in given(shape)]
        y = operator(first, *others[:-1], given(())[-1])
        assert y.is_contiguous()
        assert_same_bits(y, one.expand(first.shape))
    for wrong, message in [
        (given((2,), torch.int64), "not implemented for 'Long'"),
        ([*given((2,))[:-1], given((2,), torch.float64)[-1]], "Found dtype Double"),
        ([*given((2,))[:-1], given((3,))[-1]], "must match the size"),
    ]:
        for function in (operator, by_stock_torch(operator)):
            with pytest.raises(RuntimeError, match=message):
                function(*wrong)


@pytest.mark.parametrize(
    ("sample", "slope"),
    [
        (lambda a: distributions.Gamma(a, 2.0).rsample(), 1 / 2),
        (lambda a: distributions.Chi2(a).rsample(), 1),
        (lambda a: distributions.Beta(a, 2.0).rsample(), 2 / 14**2),
        (
            lambda a: distributions.Dirichlet(torch.stack([a, a, a * 0 + 4], 1)).rsample()[:, 0],
            4 / 28**2,
        ),
        (lambda a: distributions.StudentT(a).rsample() ** 2, -2 / 10**2),
    ],
    ids=["Gamma", "Chi2", "Beta", "Dirichlet", "StudentT"],
)
def test_the_gradient_of_rsample_is_that_of_the_mean(sample, slope):
    torch.manual_seed(0)
    a = torch.full((4096,), 12.0, requires_grad=True)
    with rr.override() as handle:
        sample(a).sum().backward()
    assert handle.reproducible
    assert abs(a.grad.mean() - slope) < 4 * a.grad.std() / 64 < abs(slope) / 2
