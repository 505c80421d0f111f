"""The project's elementary functions, against mpmath."""

import hashlib
import math

import mpmath
import numpy as np
import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits
from reduce_conformance import reference
from reduce_runtime import scalar
from reduce_runtime._compiler.specialize import setting
from reduce_runtime._stored import trace_as_released
from reduce_runtime.scalar._derivative import outlining
from reduce_runtime.scalar._exponentials import erfc, gelu, gelu_tanh, silu, softplus
from reduce_runtime.scalar._ir import Type
from reduce_runtime.scalar._math import signed_pow
from reduce_runtime.scalar._trace import trace
from reduce_runtime.scalar._trig import angle, cos_sin

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])
inf, nan = math.inf, math.nan
F = torch.nn.functional
TYPES = {np.float32: Type.F32, np.float64: Type.F64}
NAMES = "exp log expm1 log1p exp2 log2 rsqrt sin cos tanh sigmoid erf"
TORCH = {getattr(scalar, name): getattr(torch, name) for name in NAMES.split()} | {
    erfc: torch.erfc,
    gelu: lambda x: x * torch.erfc(x * -math.sqrt(0.5)) / 2,
    gelu_tanh: lambda x: F.gelu(x, approximate="tanh"),
    silu: F.silu,
    softplus: lambda x: F.softplus(x, threshold=50),
}


def evaluate(function, *arrays, backend="reference"):
    elementwise = rr.Reduction(identity=0, lift=function, combine=lambda a, b: a)
    columns = [torch.from_numpy(array)[:, None] for array in arrays]
    return rr.reduce(elementwise, columns, 1, backend=backend).numpy()


def any_positive(dtype, count, seed=0):
    """Uniform over the bit patterns, subnormals included."""
    integer = f"i{np.dtype(dtype).itemsize}"
    top = np.array(inf, dtype).view(integer)
    return np.random.default_rng(seed).integers(1, top, count, dtype=integer).view(dtype)


def between(dtype, low, high, count, seed=0):
    return np.random.default_rng(seed).uniform(low, high, count).astype(dtype)


def with_neighbours(x):
    return np.concatenate([x, np.nextafter(x, x.dtype.type(inf)), np.nextafter(x, x.dtype.type(0))])


def worst_error(function, truth, *arrays, floor=0.0):
    """In ulp of the true value, or of `floor` where that is smaller."""
    results, info, worst = evaluate(function, *arrays), np.finfo(arrays[0].dtype), 0
    with mpmath.workprec(90):
        for result, *arguments in zip(*(a.tolist() for a in (results, *arrays)), strict=True):
            true = truth(*arguments)
            if abs(true) > float(info.max):
                assert result >= float(info.max), arguments
                continue
            _, exponent = math.frexp(max(abs(float(true)), float(info.tiny), floor))
            assert not math.isnan(result), arguments
            worst = max(worst, mpmath.ldexp(abs(result - true), info.nmant + 1 - exponent))
    return worst


def test_exp(dtype):
    top = math.log(np.finfo(dtype).max)
    seams = (np.arange(-1.17 * top, top, math.log(2)) // math.log(2) + 0.5) * math.log(2)
    x = [between(dtype, -1.2 * top, 1.01 * top, 20_000), between(dtype, -1, 1, 10_000)]
    x += [with_neighbours(seams.astype(dtype)), 0.5 ** np.arange(60, dtype=dtype)]
    assert worst_error(scalar.exp, mpmath.exp, np.concatenate(x)) <= 2


def test_log(dtype):
    info = np.finfo(dtype)
    seams = np.ldexp([[1], [math.sqrt(2)]], np.arange(info.minexp, info.maxexp, 3)).astype(dtype)
    x = [any_positive(dtype, 15_000), between(dtype, 0.5, 2, 15_000)]
    x += [with_neighbours(seams.ravel()), 1 + info.eps * np.arange(-200, 200, dtype=dtype) / 2]
    assert worst_error(scalar.log, mpmath.log, np.concatenate(x)) <= 2


def logistic(x):
    return 1 / (1 + mpmath.exp(-x))


@pytest.mark.parametrize(
    ("function", "truth", "least", "most", "bound"),
    [
        (scalar.expm1, mpmath.expm1, -800, 800, 3),
        (scalar.exp2, lambda x: mpmath.power(2, x), -1100, 1100, 2),
        (scalar.log1p, mpmath.log1p, -1, inf, 3),
        (scalar.log2, lambda x: mpmath.log(x, 2), 0, inf, 3),
        (scalar.rsqrt, lambda x: 1 / mpmath.sqrt(x), 0, inf, 2),
        (scalar.sin, mpmath.sin, -inf, inf, 3),
        (scalar.cos, mpmath.cos, -inf, inf, 3),
        (scalar.tanh, mpmath.tanh, -1e6, 1e6, 3),
        (scalar.sigmoid, logistic, -1e6, 1e6, 3),
        (scalar.erf, mpmath.erf, -1e6, 1e6, 3),
        (erfc, mpmath.erfc, -30, 30, 12),
        (silu, lambda x: x * logistic(x), -80, 1e6, 4),
        (softplus, lambda x: mpmath.log1p(mpmath.exp(x)), -1e6, 1e6, 4),
    ],
)
def test_accuracy_over_the_whole_range(dtype, function, truth, least, most, bound):
    top = 1.5 * math.log(np.finfo(dtype).max)
    x = [any_positive(dtype, 500), -any_positive(dtype, 500, 1)]
    x = np.concatenate(x + [between(dtype, -end, end, 500) for end in (0.5, 1, 4, 20, top)])
    assert worst_error(function, truth, x[(least < x) & (x < most)]) <= bound


def test_sin_and_cos_next_to_their_zeros(dtype):
    # The float of each format that is known to lie nearest to a multiple of pi/2.
    hardest = 16367173 * 2.0**72 if dtype is np.float32 else 6381956970095103 * 2.0**797
    quarters = np.concatenate([np.arange(1, 200), 3.0 ** np.arange(5, 30)])
    x = with_neighbours(np.array([hardest, 2 * hardest, *(quarters * math.pi / 2)], dtype))
    assert abs(evaluate(scalar.cos, x[:1])[0]) < np.finfo(dtype).eps / 32
    assert worst_error(scalar.sin, mpmath.sin, x) <= 3
    assert worst_error(scalar.cos, mpmath.cos, x) <= 3


@pytest.mark.parametrize("size", [0.5, 1, 2, 4, 9])
def test_gelu_keeps_its_digits_in_the_negative_tail(dtype, size):
    def cubic(x):
        return mpmath.sqrt(8 / mpmath.pi) * (x + mpmath.mpf("0.044715") * mpmath.power(x, 3))

    x = between(dtype, -size, size, 300)
    assert worst_error(gelu, lambda x: x * mpmath.ncdf(x), x) <= 7 + 2 * size**2
    assert worst_error(gelu_tanh, lambda x: x * logistic(cubic(x)), x) <= 4 + 4 * cubic(size)


def test_powers_of_two_are_exact(dtype):
    info = np.finfo(dtype)
    whole = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(dtype(1), whole)
    assert (evaluate(scalar.exp2, whole.astype(dtype)) == powers).all()
    assert (evaluate(scalar.log2, powers) == whole).all()


@pytest.mark.parametrize("function", TORCH)
def test_special_values_are_torchs(dtype, function):
    # In torch 2.5, log1p is infinite for the largest float64 values.
    big = np.finfo(dtype).max / (4 if torch.__version__ >= "2.11" else 256)
    x = np.array([0, -0.0, inf, -inf, nan, -nan, -1, -2, big, -big], dtype)
    ours, theirs = torch.from_numpy(evaluate(function, x)), TORCH[function](torch.from_numpy(x))
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert_same_bits(ours[theirs == 0], theirs[theirs == 0])


def test_signed_pow_follows_c(dtype):
    edge = 2.0 ** np.finfo(dtype).nmant
    sizes = np.array([0, 0.5, 1, 2, 3, 2.5, edge - 0.5, edge + 1, 2 * edge + 2, inf, nan], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2))
    with np.errstate(all="ignore"):
        expected = np.power(x, y)
    ours = evaluate(signed_pow, x, y)
    np.testing.assert_allclose(ours, expected, rtol=8 * np.finfo(dtype).eps)
    assert (np.signbit(ours) == np.signbit(expected))[expected == expected].all()


@pytest.mark.parametrize(
    ("function", "theirs", "arity"),
    [(function, theirs, 1) for function, theirs in TORCH.items()]
    + [(scalar.pow, torch.pow, 2), (signed_pow, torch.pow, 2), (scalar.hypot, torch.hypot, 2)],
)
def test_derivatives(dtype, function, theirs, arity):
    def gradient(position, *arguments):
        value = function(*arguments)
        return value.rule.pullback(value.like(2), value)[position]

    least = 0 if function is scalar.pow else -5
    arrays = [between(dtype, least, 5, 200, seed) for seed in range(arity)]
    leaves = [torch.from_numpy(array).double().requires_grad_() for array in arrays]
    for position, expected in enumerate(torch.autograd.grad(2 * theirs(*leaves).sum(), leaves)):
        ours = evaluate(lambda *x, at=position: gradient(at, *x), *arrays)
        tolerance = 40 * np.finfo(dtype).eps
        np.testing.assert_allclose(ours, expected, rtol=tolerance, atol=tolerance)


def test_the_derivative_of_hypot_is_zero_at_the_origin(dtype):
    def gradient(x):
        length = scalar.hypot(x, x)
        return length.rule.pullback(x.like(1), length)[0]

    assert evaluate(gradient, np.zeros(1, dtype)) == 0


@pytest.mark.parametrize(
    "function", [scalar.exp, scalar.exp2, scalar.tanh, scalar.sigmoid, scalar.erf, gelu, gelu_tanh]
)
def test_masked_and_saturated_inputs_never_underflow(dtype, function):
    x = np.array([-inf, -1e9, -1e4, 0, 20, 100, 1e4, inf, *np.linspace(-9, 9, 99)], dtype)
    with np.errstate(all="ignore", under="raise"):
        reference.evaluate(trace([TYPES[dtype]], lambda x: [function(x)]), x)


def test_the_released_functions_can_be_traced_node_for_node(dtype):
    def released(x, y):
        return [scalar.exp(x), scalar.log(x), scalar.pow(x, y), scalar.hypot(x, y), *cos_sin(x)]

    with setting(outlining, trace_as_released):
        code = repr(trace([TYPES[dtype]] * 2, released))
    assert hashlib.sha256(code.encode()).hexdigest()[:16] in (
        "5b9fc9bdca068208",
        "1ca4ac25f4ee6bd8",
    )


def test_exp_has_the_bits_of_the_released_code(dtype):
    top = 1.2 * math.log(np.finfo(dtype).max)
    x = np.concatenate([any_positive(dtype, 20_000), between(dtype, 0, top, 200_000)])
    x = np.concatenate([x, -x])
    lean = trace([TYPES[dtype]], lambda x: [scalar.exp(x)])
    with setting(outlining, trace_as_released):
        released = trace([TYPES[dtype]], lambda x: [scalar.exp(x)])
    assert lean != released
    with np.errstate(all="ignore"):
        assert_same_bits(*(torch.from_numpy(*reference.evaluate(f, x)) for f in (lean, released)))


def test_hypot(dtype):
    x = any_positive(dtype, 4000)
    y = np.concatenate([x[:3000] * between(dtype, -1, 1, 3000), any_positive(dtype, 1000, 1)])
    assert worst_error(scalar.hypot, mpmath.hypot, x, y) <= 2


@pytest.mark.parametrize("power", [1 / 3, -1, 3, -2.7, 10.1])
def test_pow(dtype, power):
    x = np.concatenate([any_positive(dtype, 1000), between(dtype, 0.25, 4, 1000)])
    assert worst_error(scalar.pow, mpmath.power, x, np.full_like(x, power)) <= 2 + abs(power)


def test_trigonometry_of_every_magnitude(dtype):
    eighths = with_neighbours((np.arange(-40, 40) * math.pi / 4).astype(dtype))
    x = np.concatenate([any_positive(dtype, 3000), between(dtype, -9, 9, 1000), eighths])
    assert worst_error(lambda x: cos_sin(x)[0], mpmath.cos, x, floor=1) <= 1
    assert worst_error(lambda x: cos_sin(x)[1], mpmath.sin, x, floor=1) <= 1
    x, y = between(dtype, -1, 1, 3000), between(dtype, -1, 1, 3000, seed=1)
    assert worst_error(angle, lambda x, y: mpmath.atan2(y, x), x, y, floor=1) <= 2


@pytest.mark.parametrize(
    ("function", "table"),
    [
        (scalar.exp, [(-inf, 0), (inf, inf), (nan, nan), (-0.0, 1), (1e30, inf), (-1e30, 0)]),
        (scalar.log, [(0, -inf), (-0.0, -inf), (-1, nan), (1, 0), (inf, inf), (-inf, nan)]),
        (scalar.hypot, [(inf, nan, inf), (nan, -inf, inf), (nan, 1, nan), (-0.0, 0, 0), (3, 4, 5)]),
        (scalar.pow, [(0, 3, 0), (0, -1, inf), (inf, -1, 0), (inf, 2, inf), (-1, 2, nan)]),
        (scalar.pow, [(nan, 0, 1), (1, nan, 1), (2, nan, nan), (0.5, inf, 0), (2, 1e30, inf)]),
        (scalar.pow, [(2, 100, 2.0**100), (4, -0.5, 0.5), (nan, 2, nan)]),
    ],
)
def test_special_values(dtype, function, table):
    *arguments, expected = np.array(table, dtype).T.copy()
    assert_same_bits(torch.from_numpy(evaluate(function, *arguments)), torch.from_numpy(expected))


def test_the_cpu_backend_computes_the_same_bits(dtype):
    def mixture(x, y):
        others = scalar.sin(x) + scalar.tanh(y) + gelu(y) + silu(y)
        return scalar.pow(x, y) + scalar.hypot(scalar.log(x), scalar.exp(y)) * others

    x, y = any_positive(dtype, 5000), between(dtype, -3, 3, 5000)
    results = [torch.from_numpy(evaluate(mixture, x, y, backend=b)) for b in ("cpu", "reference")]
    assert_same_bits(*results)
