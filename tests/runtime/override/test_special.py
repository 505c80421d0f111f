"""The special functions, rounding and ranges under the override, beside mpmath and torch."""

import math
from functools import partial
from itertools import pairwise

import mpmath as mp
import numpy as np
import pytest
import torch
from torch import distributions, special

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override
from reduce_runtime._override.audit.ledger import with_serving

pytestmark = needs_override
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
stock = partial(with_serving, True)


@pytest.fixture(scope="module", autouse=True)
def handle():
    with rr.use_backend("reference"), rr.override() as handle:
        yield handle


def between(*edges, count=12):
    rng = np.random.default_rng(0)
    return np.concatenate([rng.uniform(a, b, count) for a, b in pairwise(edges)])


def exact_polygamma(n, x):
    steps = max(int(-x) + 1, 0)
    passed = mp.fsum((x + k) ** (-n - 1) for k in range(steps))
    return mp.psi(n, x + steps) - (-1) ** n * mp.factorial(n) * passed


def exact_ndtri(p):
    if p > 0.5:
        return -exact_ndtri(1 - p)
    return mp.findroot(lambda z: mp.log(mp.ncdf(z) / p), -mp.sqrt(-2 * mp.log(2 * p)))


SMALL, LARGE = 10 ** between(-30, -1), 10 ** between(1.5, 7)
POSITIVE = [*SMALL, *between(0, 1, 1.5, 2, 4, 12), *LARGE]
BESSEL = [*SMALL, *between(-9, 0, 9, 19, 88)]
#: Our function, the exact one, arguments, and the bound in ulp of the result.
RELATIVE = {
    "lgamma": (torch.lgamma, mp.loggamma, POSITIVE, 4),
    "trigamma": (partial(torch.polygamma, 1), partial(exact_polygamma, 1), POSITIVE, 4),
    "polygamma": (partial(torch.polygamma, 4), partial(exact_polygamma, 4), POSITIVE, 8),
    "high order": (partial(torch.polygamma, 40), partial(exact_polygamma, 40), between(2, 99), 45),
    "reflected": (partial(torch.polygamma, 3), partial(exact_polygamma, 3), between(-30, -1, 0), 6),
    "zeta": (partial(special.zeta, 2.5), partial(mp.zeta, 2.5), between(0, 1, 20), 4),
    "i0": (special.i0, partial(mp.besseli, 0), BESSEL, 6),
    "i1": (special.i1, partial(mp.besseli, 1), BESSEL, 6),
    "i0e": (special.i0e, lambda x: mp.besseli(0, x) / mp.exp(abs(x)), [*BESSEL, *LARGE], 6),
    "i1e": (special.i1e, lambda x: mp.besseli(1, x) / mp.exp(abs(x)), [*BESSEL, *LARGE], 6),
    "erfcx": (special.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x), [*between(-9, 0, 8, 30)], 7),
    "log_ndtr": (special.log_ndtr, lambda x: mp.log(mp.ncdf(x)), [*-LARGE, *between(-9, 0, 9)], 7),
    "ndtri": (special.ndtri, exact_ndtri, [1e-44, *SMALL, *between(0, 0.25, 0.75, 1)], 4),
    "sinc": (torch.sinc, mp.sincpi, [*SMALL, *between(-3, 3, 1000)], 4),
    "entr": (special.entr, lambda x: -x * mp.log(x), POSITIVE, 3),
}
#: These have zeros, so results below 2 count as 2.
ABSOLUTE = {
    "digamma": (torch.digamma, partial(exact_polygamma, 0), [*POSITIVE, *between(-9, 0)], 4),
    "negative lgamma": (torch.lgamma, lambda x: mp.loggamma(x).real, between(-30, -4, -1, 0), 4),
}


@both_dtypes
@pytest.mark.parametrize("name", RELATIVE | ABSOLUTE)
def test_accuracy(name, dtype):
    function, exact, arguments, ulps = (RELATIVE | ABSOLUTE)[name]
    x, info = torch.tensor(arguments, dtype=dtype), torch.finfo(dtype)
    with mp.workdps(40):
        for argument, ours in zip(x.tolist(), function(x).tolist(), strict=True):
            wanted = exact(mp.mpf(argument))
            size = max(abs(wanted), 2 * (name in ABSOLUTE))
            if info.tiny < size < info.max:
                assert abs(ours - wanted) <= ulps * info.eps * 2 ** mp.floor(mp.log(size, 2)), (
                    argument
                )


@both_dtypes
@pytest.mark.parametrize(
    "name",
    ["gammaln", "digamma", "i0", "i1", "i0e", "i1e", "erfcx", "log_ndtr", "ndtri", "entr", "sinc"],
)
def test_poles_and_ends_are_torchs(name, dtype):
    x = torch.tensor([0.0, -0.0, 1, 2, -1, -2, 1e30, -1e30, math.inf, -math.inf, math.nan]).to(
        dtype
    )
    function = getattr(special, name)
    torch.testing.assert_close(function(x), stock(function, x), equal_nan=True)


def test_polygamma_at_its_poles_and_orders():
    x = torch.tensor([0.0, -1, -5])
    assert x.polygamma(1).tolist() == [math.inf] * 3
    assert x.clone().polygamma_(2).tolist() == [-math.inf] * 3
    with pytest.raises(RuntimeError, match="negative n"):
        x.polygamma(-1)
    with pytest.raises(rr.BackendError, match="above 170"):
        x.polygamma(171)


FAMILIES = {
    "Beta": distributions.Beta,
    "Gamma": distributions.Gamma,
    "Dirichlet": lambda a, b: distributions.Dirichlet(a * b),
    "StudentT": lambda a, b: distributions.StudentT(a, b),
    "Poisson": lambda a, b: distributions.Poisson(a * b),
    "Binomial": lambda a, b: distributions.Binomial(7, logits=a - b),
    "VonMises": distributions.VonMises,
}


@pytest.mark.parametrize("name", FAMILIES)
def test_distributions_pass_forward_and_backward(name):
    def run(parameters):
        a, b = parameters.requires_grad_()
        p, q = FAMILIES[name](a, b), FAMILIES[name](b + 1, a)
        value = [1, 2, 5] if p.support.is_discrete else [0.125, 0.25, 0.625]
        total = p.log_prob(parameters.new_tensor(value)).sum()
        if name not in ("Poisson", "VonMises"):
            total = total + p.entropy().sum()
        if name not in ("StudentT", "VonMises"):
            total = total + distributions.kl_divergence(p, q).sum()
        return total.detach().float(), torch.autograd.grad(total, parameters)[0].float()

    parameters = torch.tensor([[0.3, 1.5, 6.0], [2.0, 0.7, 4.5]])
    exact = stock(run, parameters.double())
    assert all(map(partial(torch.allclose, rtol=1e-4, atol=1e-4), run(parameters), exact))


@both_dtypes
def test_rounding_has_the_bits_of_torchs_cpu_kernels(dtype):
    sizes = [0.0, 0.1, 0.5, 1, 2.5, 3, 1e-40, 1e7, 2.0**24, 3e9, 1e17, 1e30, math.inf]
    x = torch.tensor([sign * n for n in sizes for sign in (1, -1)], dtype=dtype)
    powers = torch.tensor([-2000, -150, -20, 0, 3, 140, 200, 2**30])
    for function in (
        lambda: x[:, None] // x,
        lambda: x[:, None].div(x, rounding_mode="floor"),
        lambda: x[:, None].div(x, rounding_mode="trunc"),
        lambda: x // 0.1,
        lambda: x.round(decimals=3),
        lambda: x.round(decimals=-2),
        lambda: x[:, None].expand(-1, len(powers)).ldexp(powers),
        x.frac,
    ):
        ours, theirs = (y.masked_fill(y.isnan(), math.nan) for y in (function(), stock(function)))
        assert_same_bits(ours, theirs)


def test_integers_are_divided_by_torch(handle):
    x, before = torch.tensor([2**62 + 1, -7]), dict(handle.served)
    assert (x // 2).tolist() == [2**61, -4]
    assert x.div(torch.tensor(2), rounding_mode="trunc").tolist() == [2**61, -3]
    assert dict(handle.served) == before
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        x // 0


def test_ranges_and_windows():
    assert torch.logspace(0, 18, 19, dtype=torch.int64).tolist() == [10**k for k in range(19)]
    assert torch.logspace(torch.tensor(-2.0), torch.tensor(1), 4, 2).tolist() == [0.25, 0.5, 1, 2]
    assert torch.kaiser_window(5, False, 900.0)[2] == 1
    for function in (
        *(
            partial(torch.kaiser_window, n, periodic)
            for n in (0, 1, 9)
            for periodic in (True, False)
        ),
        lambda: torch.logspace(-3, 3, 11, out=torch.empty(0, dtype=torch.float64)),
        lambda: torch.fft.fftfreq(7, 0.1),
        lambda: torch.fft.rfftfreq(8, out=torch.empty(0)),
    ):
        torch.testing.assert_close(function(), stock(function))
