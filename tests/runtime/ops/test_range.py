"""A result that is in range is right, and so is its gradient, whatever happens on the way."""

import math
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values
from reduce_runtime._ops.sequences import scatter

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")
T, HALVES = torch.tensor, torch.arange(100) / 2
#: Each row of `rows` has a size of its own, from subnormal to the largest.
EXPONENTS = [-140, -123, -100, -72, -64, -55, -30, 0, 30, 45, 62, 66, 100, 120, 127]


def rows(dtype=torch.float32, length=24, seed=0):
    x = torch.tanh(values((len(EXPONENTS), length), torch.float64, seed) * 8) * 1.99
    exponents = T(EXPONENTS)[:, None] * (8 if dtype == torch.float64 else 1)
    return torch.ldexp(x, exponents.clamp(min=-1060).double()).to(dtype)


def factors():
    """Products that leave the range and come back, some by way of a zero."""
    x = rows()[2:-1, :6]
    x = torch.cat([x, (1 / x.double()).flip(1).float()], 1)
    x[3, 4] = x[9, 7] = 0
    return x


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    y = torch.stack(y, 1) if isinstance(y, tuple) else y
    seed = (torch.arange(y.numel()) % 5 - 1.5).view(y.shape).to(y.dtype)
    return y.detach(), torch.autograd.grad(y, x, seed)[0]


def assert_close_by_row(actual, wide, units, context=""):
    """Within some roundings of each row's largest value, where that is zero or a normal number."""
    info = torch.finfo(actual.dtype)
    actual, wide = actual.double().reshape(len(wide), -1), wide.reshape(len(wide), -1)
    size = wide.abs().amax(1)
    normal = (size == 0) | ((size >= info.tiny) & (size < info.max))
    error = (actual - wide).abs().amax(1)
    assert normal.sum() >= len(wide) // 3, context
    assert (error <= units * info.eps * size)[normal].all(), (context, error / size / info.eps)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_known_values(backend):
    def close(actual, expected):
        assert actual.item() == pytest.approx(expected, rel=3e-7, abs=0)

    with rr.use_backend(backend):
        close(rr.std(T([3e19, -3e19, 1e19])), 3.0550505e19)
        close(rr.std(T([1e-23, 2e-23, 3e-23])), 1e-23)
        close(rr.mean(T([3e38, 3e38])), 3e38)
        close(rr.mean(T([3e38, 3e38, -3e38, -3e38, 5])), 1)
        close(rr.vector_norm(T([3e20, 4e20])), 5e20)
        close(rr.vector_norm(T([2.5]), 100), 2.5)
        close(rr.vector_norm(T([0.01, 0.005]), 1e6), 0.01)
        close(rr.vector_norm(T([1e20, 1e20]), -3), 1e20 / 2 ** (1 / 3))
        close(rr.vector_norm(torch.full((2**20,), 1.2e-22)), 1.2e-22 * 2**10)
        close(rr.prod(T([1.3e-22, 1.7e-22, 1e19, 1e19])), 2.21e-6)
        assert rr.prod(HALVES) == 0 and not rr.cumprod(HALVES, 0).any()
        assert not rr.functional.layer_norm(torch.full((64,), 3e37), (64,)).any()
        for name in ("var", "std"):
            assert getattr(rr, name)(torch.full((9,), 3e38)) == 0


def test_a_stray_infinity_stays():
    x = T([[math.inf, -3e38, -3e38, -3e38], [math.nan, 1e30, 1e-30, 1]])
    for function in (rr.mean, rr.prod, rr.vector_norm):
        result = function(x, dim=1, backend="reference")
        assert result[0].isinf() and result[1].isnan()


def test_logarithms_of_large_sums_share_their_gradient(on_the_reference):
    x = T([1e8, 1e8], requires_grad=True)
    assert torch.autograd.grad(rr.logsumexp(x), x)[0].tolist() == [0.5, 0.5]
    assert torch.autograd.grad(rr.logcumsumexp(x, 0).sum(), x)[0].tolist() == [1.5, 0.5]
    by_group = rr.reduce_by("logsumexp", x, T([0, 0]), 1)
    assert torch.autograd.grad(by_group, x)[0].tolist() == [0.5, 0.5]
    for function in (rr.logsumexp, lambda x: rr.logcumsumexp(x, 0)[1]):
        assert torch.func.jvp(function, (x.detach(),), (T([1.0, 3]),))[1] == 2
    y = values((4, 9)).requires_grad_()
    assert_same_bits(torch.autograd.grad(rr.logsumexp(y, 1).sum(), y)[0], rr.softmax(y, 1))


INDEX, MASK = torch.arange(24) % 3, torch.arange(24) % 5 != 1
WEIGHT = torch.arange(24.0) / 8 - 1
REDUCTIONS = {
    "mean": {},
    "nanmean": {},
    "var": {},
    "std": {},
    "std_mean": {},
    "vector_norm": {},
    "vector_norm 3": {"ord": 3},
    "vector_norm -2": {"ord": -2},
}
WAYS = {
    "whole": lambda name, x, **k: getattr(rr, name)(x, dim=1, **k),
    "masked": lambda name, x, **k: getattr(rr, name)(x, dim=1, where=MASK, **k),
    "groups": lambda name, x, **k: rr.reduce_by(name, x, INDEX, 3, 1, **k),
    "scan": lambda name, x, **k: torch.utils._pytree.tree_map(
        lambda y: y[:, 5:], rr.scan(name, x, 1, **k)
    ),
}
LAYERS = {
    "layer_norm": lambda f, x, eps: f.layer_norm(x, (24,), WEIGHT.to(x), WEIGHT.to(x), eps),
    "rms_norm": lambda f, x, eps: f.rms_norm(x, (24,), WEIGHT.to(x), eps),
    "group_norm": lambda f, x, eps: f.group_norm(x, 2, WEIGHT.to(x), None, eps),
    "batch_norm": lambda f, x, eps: f.batch_norm(x.T, None, None, training=True, eps=eps).T,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("label", REDUCTIONS)
def test_reductions_and_their_gradients(label, way, on_the_reference):
    def function(x):
        return WAYS[way](label.split()[0], x, **REDUCTIONS[label])

    x = rows()[1:-1] if "norm" in label else rows()[1:]
    actual, wide = with_gradient(function, x), with_gradient(function, x.double())
    if "mean" in label:  # its bound is relative to the elements
        actual, wide = ([torch.cat([y.view(len(x), -1), x], 1), g] for y, g in (actual, wide))
    for ours, theirs in zip(actual, wide, strict=True):
        assert_close_by_row(ours, theirs, 100 if "ord" in REDUCTIONS[label] else 16)


@pytest.mark.parametrize("label", ["mean", "var", "std", "vector_norm"])
def test_float64_has_the_digits_of_a_moderate_row(label, on_the_reference):
    x, degree = values((3, 24), torch.float64), 1 + (label == "var")
    result, gradient = with_gradient(lambda x: getattr(rr, label)(x, dim=1), x)
    for exponent in (-960 // degree, 1012 // degree - 4):
        scale = 2.0**exponent
        found = with_gradient(lambda x: getattr(rr, label)(x, dim=1), x * scale)
        assert_same_bits(found, (result * scale**degree, gradient * scale ** (degree - 1)))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("eps", [1e-5, 1e-12, 1e-36])
def test_layers_and_their_gradients(name, eps, on_the_reference):
    x = rows()
    actual = with_gradient(lambda x: LAYERS[name](rr.functional, x, eps), x)
    wide = with_gradient(lambda x: LAYERS[name](F, x, eps), x.double())
    for ours, theirs in zip(actual, wide, strict=True):
        assert_close_by_row(ours, theirs, 8)


@pytest.mark.parametrize("name", LAYERS)
def test_forward_derivatives_of_layers(name, on_the_reference):
    x = torch.cat([rows(), torch.full((1, 24), 2.0**100)])
    tangent = values(x.shape, seed=1)
    found, wide = (
        torch.func.jvp(lambda x, f=f: LAYERS[name](f, x, 1e-36), (x.to(d),), (tangent.to(d),))[1]
        for f, d in ((rr.functional, torch.float32), (F, torch.float64))
    )
    assert_close_by_row(found, wide, 8)


@pytest.mark.parametrize("name", ["std", "vector_norm"])
def test_a_scans_gradient_on_a_row_of_every_size(name, on_the_reference):
    x = rows()[1:-1, :3].T.contiguous()
    found, wide = (
        with_gradient(lambda x: rr.scan(name, x, 1)[:, 1:], x)[1] for x in (x, x.double())
    )
    assert_close_by_row(found, wide, 16)


@pytest.mark.parametrize("name", LAYERS)
def test_float64_layers_ignore_the_scale(name, on_the_reference):
    x = values((3, 24), torch.float64)
    result, gradient = with_gradient(lambda x: LAYERS[name](rr.functional, x, 0), x)
    for scale in (2.0**-900, 2.0**400, 2.0**900):
        found = with_gradient(lambda x: LAYERS[name](rr.functional, x, 0), x * scale)
        assert_same_bits(found, (result, gradient / scale))


def test_weights_gradients_and_running_statistics(on_the_reference):
    def run(f, x):
        weight = WEIGHT.to(x).requires_grad_()
        by_rows = torch.autograd.grad(f.layer_norm(x, (24,), weight).sum(), weight)[0]
        mean, variance = (torch.zeros(len(x), dtype=x.dtype) for _ in range(2))
        f.batch_norm(x.T, mean, variance, training=True, momentum=1.0)
        frozen = f.batch_norm(x.T, -x[:, 0], torch.full_like(mean, 1e30))
        return by_rows[None], variance[:, None], frozen.T

    for ours, theirs in zip(run(rr.functional, rows()), run(F, rows().double()), strict=True):
        assert_close_by_row(ours, theirs, 8)


@pytest.mark.parametrize("name", ["prod", "cumprod"])
def test_products_and_their_derivatives(name, on_the_reference):
    x = factors()
    tangent = torch.where(x == 0, 1, x)
    ours, theirs = (lambda x, m=m: getattr(m, name)(x, 1) for m in (rr, torch))
    actual = [*with_gradient(ours, x), torch.func.jvp(ours, (x,), (tangent,))[1]]
    wide = with_gradient(theirs, x.double())
    wide = [*wide, torch.func.jvp(theirs, (x.double(),), (tangent.double(),))[1]]
    for found, expected in zip(actual, wide, strict=True):
        normal = (expected == 0) | ((expected.abs() > 1e-37) & (expected.abs() < 1e38))
        assert normal.sum() >= len(x)
        torch.testing.assert_close(found[normal].double(), expected[normal], rtol=2e-5, atol=0)
    assert not with_gradient(ours, HALVES[None])[1][0, 1:].any()


def test_a_float64_product_comes_back_into_range(on_the_reference):
    x = [1.3e-200, 1.7e-200, 5e-324, 1.1e300, 1e300, 3e100]
    exact = float(math.prod(map(Fraction, x)))
    assert rr.prod(T(x, dtype=torch.float64)).item() == pytest.approx(exact, rel=1e-15, abs=0)


def stream(name, x, **options):
    """Ordinary chunks, then extreme ones, through a checkpoint and a merge."""
    first, second = (rr.Accumulator(name, 1, start, **options) for start in (0, 40))
    first.update(x[:, :7]).update(x[:, 7:19])
    first.load_state_dict(first.state_dict())
    for chunk in x[:, 19:40].split(5, 1):
        first.update(chunk)
    return first.merge(second.update(x[:, 40:45]).update(x[:, 45:])).result()


@pytest.mark.slow
@pytest.mark.parametrize("label", ["mean", "std_mean", "vector_norm", "vector_norm 3", "prod"])
def test_a_row_has_its_bits_alone_in_a_stream_and_on_the_reference(label):
    """Alone, a row takes the CPU's plain way unless it needs the other itself."""
    name, options = label.split()[0], REDUCTIONS.get(label, {})
    extreme = rows()
    x = torch.cat([values(extreme.shape) * (extreme.abs() > 1e-9), extreme], 1)
    x = torch.cat([x, x.sign() * x.abs().log2().round().exp2(), x[:, :1].expand(x.shape)])

    def function(x):
        return getattr(rr, name)(x, dim=1, **options)

    with rr.use_backend("reference"):
        expected, results = with_gradient(function, x), function(x)
        one_by_one = [with_gradient(function, row) for row in x.split(1)]
    assert_same_bits(with_gradient(function, x), expected)
    assert_same_bits(stream(name, x, **options), results)
    for row, own in zip(x.split(1), one_by_one, strict=True):
        assert_same_bits(with_gradient(function, row), own, row)
        assert_same_bits(stream(name, row, **options), function(row), row)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_row_of_a_layer_has_its_bits_alone(name):
    x = rows()
    for row in torch.cat([x, x[:, :1].expand(x.shape), x.sign() * x.abs().amax(1, True)]).split(1):
        with rr.use_backend("reference"):
            expected = with_gradient(lambda x: LAYERS[name](rr.functional, x, 1e-20), row)
        found = with_gradient(lambda x: LAYERS[name](rr.functional, x, 1e-20), row)
        assert_same_bits(found, expected, row)


def test_scans_groups_masks_and_scatters_on_the_cpu():
    x = rows()
    for way in WAYS.values():
        assert_same_bits(way("std", x), way("std", x, backend="reference"))
    assert_same_bits(rr.cumprod(factors(), 1), rr.cumprod(factors(), 1, backend="reference"))
    big, index = T([2.0**127] * 2), T([0, 0])
    assert scatter.scatter_reduce(big[:1], 0, index, big, "mean") == big[0]
    in_place = big[:1].clone()
    assert scatter.scatter_reduce(in_place, 0, index, big, "mean", out=in_place) == big[0]


@pytest.mark.slow
@needs_override
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.std(1),
        lambda x: torch.std_mean(x, -1, keepdim=True)[0],
        lambda x: x.var(1),
        lambda x: x.norm(2, 1),
        lambda x: torch.linalg.vector_norm(x, 5, 1),
        lambda x: F.pairwise_distance(x, x.detach() / 2, 3, eps=0),
        lambda x: torch.native_layer_norm(x, (24,), None, None, 1e-5)[0],
    ],
)
def test_torchs_spellings_and_their_gradients(function, on_the_reference):
    x = rows()[1:-1]
    with rr.override():
        actual = with_gradient(function, x)
        alone = [function(row.requires_grad_()).detach() for row in x.clone().split(1)]
    assert_same_bits(torch.cat(alone), actual[0])
    wide = with_gradient(function, x.double())
    for ours, theirs in zip(actual, wide, strict=True):
        assert_close_by_row(ours, theirs, 64)


@needs_override
def test_torchs_logsumexp_and_prod_have_our_gradients(on_the_reference):
    x = factors()
    with rr.override():
        assert with_gradient(lambda x: x.logsumexp(0), T([1e8, 1e8]))[1].tolist() == [-0.75] * 2
        found = with_gradient(lambda x: x.prod(1), x)
    assert_same_bits(found, with_gradient(lambda x: rr.prod(x, 1), x))


@needs_override
@pytest.mark.parametrize("function", [lambda x: x.std(1), lambda x: x.norm(3, 1)])
def test_an_extreme_row_moves_no_zero_of_anothers_gradient(function, on_the_reference):
    x = T([[1.0, 0, -1, 0], [1e35, 0, 0, 0]])
    with rr.override():
        alone, batched = (with_gradient(function, x[:n])[1][0] for n in (1, 2))
    assert_same_bits(batched, alone)


@needs_override
def test_torchs_norms_at_the_edges(on_the_reference):
    with rr.override():
        _, tangent = torch.func.jvp(torch.linalg.vector_norm, (T([3e38, 1e38]),), (T([2.0, 0]),))
        _, gradient = with_gradient(lambda x: x.norm(-2), T([0, 2e-20, 1.0]))
        distances = torch.cdist(T([[3e20, 4e20], [3e-25, 4e-25]]), torch.zeros(1, 2))
    assert tangent.item() == pytest.approx(6 / 10**0.5) and not gradient.any()
    assert distances.flatten().tolist() == pytest.approx([5e20, 5e-25], rel=2e-7, abs=0)
