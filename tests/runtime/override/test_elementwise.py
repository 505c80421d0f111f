"""The `elementwise` group: its rules, its forms, and the optimizers that are built on it."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values

pytestmark = needs_override
X, Y = values((9, 37)), values((9, 37), seed=1)


@pytest.fixture(scope="module", autouse=True)
def handle():
    with rr.use_backend("reference"), rr.override(ops="all", strict=True) as handle:
        yield handle


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "rsqrt", "sin", "tanh", "sigmoid", "erf"])
def test_results_and_gradients_are_those_of_map(name, dtype):
    def run(function):
        leaf = X.abs().to(dtype).T.requires_grad_()
        y = function(leaf)
        return y, *torch.autograd.grad(y, leaf, Y.to(dtype).T)

    assert_same_bits(run(getattr(torch, name)), run(lambda x: rr.map(getattr(rr.scalar, name), x)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["expm1", "sigmoid", "sqrt"])
def test_an_input_that_torch_does_not_save_may_still_be_changed(name, dtype):
    x = torch.ones(3, dtype=dtype, requires_grad=True) * 1
    y = getattr(x, name)()
    x.add_(1)
    assert torch.autograd.grad(y.sum(), x, allow_unused=True) == (None,)
    y.sum().backward()


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("tanh", (), {}),
        ("pow", (3,), {}),
        ("add", (Y,), {"alpha": 0.3}),
        ("div", (3.3,), {}),
        ("lerp", (Y, 0.1), {}),
        ("addcdiv", (Y, X), {"value": -0.7}),
    ],
)
def test_every_form_has_the_same_bits(name, args, kwargs):
    expected = getattr(torch, name)(X, *args, **kwargs)
    lists = [[x] if isinstance(x, torch.Tensor) else x for x in args]
    in_place, each, wide = X.T.contiguous().T, X.clone(), torch.empty(0, dtype=torch.float64)
    getattr(in_place, f"{name}_")(*args, **kwargs)
    getattr(torch, f"_foreach_{name}_")([each], *lists, **kwargs)
    out = getattr(torch, name)(X, *args, **kwargs, out=torch.empty(0))
    (listed,) = getattr(torch, f"_foreach_{name}")([X], *lists, **kwargs)
    assert_same_bits((in_place, each, out, listed), (expected,) * 4)
    if name != "lerp":  # which torch lets write only its own dtype
        assert_same_bits(getattr(torch, name)(X, *args, **kwargs, out=wide), expected.double())


def test_a_number_converts_to_the_compute_type_and_division_divides():
    half = X.bfloat16()
    assert_same_bits(half + 0.1, (half.float() + 0.1).bfloat16())
    assert_same_bits(half + torch.tensor(0.1), half + 0.1)
    assert_same_bits(X / 3, torch.from_numpy(X.numpy() / 3))
    assert_same_bits(torch.arange(5) / 3, torch.arange(5.0) / 3)
    assert (torch.arange(5) ** 2).tolist() == [0, 1, 4, 9, 16]


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 301), (torch.float16, 2051)])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_an_operand_of_another_dtype_is_not_rounded_to_16_bits(name, dtype, count):
    function, half, counts = getattr(torch, name), X.to(dtype), torch.full((9, 1), count)
    expected = function(half.float(), counts.float()).to(dtype)
    in_place, each = half.clone(), half.clone()
    getattr(in_place, f"{name}_")(counts)
    getattr(torch, f"_foreach_{name}_")([each], [counts])
    forms = [function(half, other) for other in (counts, counts[:1], counts[0, 0], count)]
    assert_same_bits((*forms, in_place, each), (expected,) * 6)
    assert_same_bits(function(half[3], counts[3]), expected[3])
    assert_same_bits(function(half, counts, out=torch.empty(0)), expected.float())
    assert_same_bits(function(counts, half), function(counts.float(), half.float()).to(dtype))


def test_a_masked_mean_is_the_same_alone_and_in_a_batch():
    def pooled(hidden, mask):
        return (hidden * mask).sum(1) / mask.sum(1)

    hidden, mask = values((2, 301, 64), torch.bfloat16), torch.ones(2, 301, 1, dtype=torch.long)
    assert_same_bits(pooled(hidden[:1], mask[:1]), pooled(hidden, mask)[:1])


def test_integers_divide_in_float32_whatever_the_default_dtype():
    whole, counts = torch.arange(64), torch.full((64,), 301)
    torch.set_default_dtype(torch.bfloat16)
    try:
        quotients = whole / counts, whole / counts[:1]
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(quotients, ((whole / 301).bfloat16(),) * 2)


def test_float64_rounds_to_float32_on_its_way_to_float16():
    """On Arm torch rounds once, and gives the next number up."""
    wide = torch.full((67,), 1 + 2**-11 + 2**-30, dtype=torch.float64)
    zeros = torch.zeros(67, dtype=torch.float16)
    results = wide.half(), zeros.clone().copy_(wide), zeros.clone().add_(wide)
    assert_same_bits(results, (zeros + 1,) * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [1, 64, 67])
@pytest.mark.parametrize("function", [F.relu, F.relu6, F.hardtanh, F.hardshrink, F.softshrink])
def test_a_nan_passes_the_gradient_on_at_every_position(function, length, dtype):
    x = torch.full((length,), math.nan, dtype=dtype, requires_grad=True)
    assert torch.autograd.grad(function(x).sum(), x)[0].tolist() == [1] * length


@pytest.mark.parametrize("bound", [0.0, 0.1])
def test_a_shrink_passes_its_gradient_on_beyond_the_rounded_bound(bound):
    x = torch.tensor([-0.0, 1e-45, 0.1, -0.1, 0.10000001, -3, math.inf] * 5)
    grad = torch.tensor([-1, -0.0, 1e-45, math.inf, 2] * 7)
    expected = torch.where(x.abs() <= bound, 0, grad)
    assert_same_bits(torch.ops.aten.hardshrink_backward(grad, x, bound), expected)


def test_the_bound_of_threshold_is_not_rounded_to_16_bits(handle):
    """CUDA's kernel rounds it, and so would replace these values, which lie just above it."""
    x = torch.full((67,), 0.1, dtype=torch.bfloat16, requires_grad=True)
    y = F.threshold(x, 0.1, 5)
    assert_same_bits((y, *torch.autograd.grad(y.sum(), x)), (x, torch.ones_like(x)))
    assert {"threshold", "threshold_backward"} <= handle.served.keys()


def test_integers_stay_whole_beside_numbers_that_do_not_promote():
    whole = torch.arange(-2, 3)
    assert_same_bits(F.hardtanh(whole, -1.5, 1.5), torch.tensor([-1, -1, 0, 1, 1]))
    assert_same_bits(torch.addcmul(whole, whole, whole, value=2.0), whole + 2 * whole * whole)


def test_a_sort_on_a_device_puts_every_nan_last(monkeypatch):
    from reduce_runtime._override.audit import exact
    from reduce_runtime._override.routes import indexing

    def by_bits(x, **options):
        """As a radix sort orders floats."""
        keys = x.view(torch.int32)
        indices = torch.sort(torch.where(keys < 0, keys ^ 0x7FFFFFFF, keys), **options).indices
        return x[indices], indices

    x = torch.tensor([math.nan, 0.0, -math.nan, -0.0, math.inf, math.nan, -1.0, 0.0])
    assert not exact.SOMETIMES["sort"](x.to("meta"), stable=True)
    monkeypatch.setitem(exact.SOMETIMES, "sort", lambda *args, **kwargs: False)
    monkeypatch.setattr(indexing, "aten", SimpleNamespace(sort=SimpleNamespace(stable=by_bits)))
    for descending, order in [(False, [6, 1, 3, 7, 4, 0, 2, 5]), (True, [0, 2, 5, 4, 1, 3, 7, 6])]:
        assert_same_bits(x.sort(descending=descending), (x[order], torch.tensor(order)))


def test_max_pooling_on_a_device_avoids_the_channels_last_kernel(monkeypatch):
    from reduce_runtime._override.routes import indexing

    def as_on_cuda(x, *window):
        y, indices = torch.ops.aten.max_pool2d_with_indices(x, *window)
        return y, indices if x.is_contiguous() else indices.masked_fill(y == -math.inf, 0)

    route = indexing.SCATTER["max_pool2d_with_indices"]
    x = torch.full((1, 2, 2, 4), -math.inf).to(memory_format=torch.channels_last)
    assert route.leaves(x.contiguous().to("meta"), [2]) and not route.leaves(x.to("meta"), [2])
    monkeypatch.setattr(indexing, "aten", SimpleNamespace(max_pool2d_with_indices=as_on_cuda))
    assert route.serve(x, [2])[1].flatten().tolist() == [0, 2, 0, 2]


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("name", ["max_pool", "adaptive_max_pool"])
def test_a_window_of_minus_infinity_gives_its_first_index_in_any_layout(name, dims):
    x = torch.full((2, 67, *[4] * dims), -math.inf)
    pool = getattr(F, f"{name}{dims}d")
    _, indices = pool(x.movedim(1, -1).contiguous().movedim(-1, 1), 2, return_indices=True)
    assert (indices.flatten(2) == torch.tensor([0, 2, 8, 10, 32, 34, 40, 42][: 2**dims])).all()


def test_huber_loss_has_the_dtype_of_its_input():
    half = X.bfloat16()
    expected = F.huber_loss(half.float(), Y, reduction="none").bfloat16()
    assert_same_bits(F.huber_loss(half, Y, reduction="none"), expected)


def test_binary_cross_entropy_checks_every_target():
    p = torch.full((3,), 0.5)
    F.binary_cross_entropy(p, p)
    with pytest.raises(RuntimeError, match="target should be between 0 and 1"):
        F.binary_cross_entropy(p, p + 1)


def test_pow():
    assert_same_bits((X**3.0, X**2, X**-1), (X * X * X, X * X, 1 / X))
    assert_same_bits((X**0.5, X**-0.5), (X.sqrt(), X.rsqrt()))
    result = torch.tensor(-2.0) ** torch.tensor([5.0, 6.0, 0.3])
    assert_close(result, torch.tensor([-32, 64, math.nan]), equal_nan=True)


def test_the_zeros_are_ordered_at_every_position():
    zeros = torch.zeros(37)
    for a, b in [(zeros, -zeros), (-zeros, zeros)]:
        assert not torch.maximum(a, b).signbit().any() and torch.minimum(a, b).signbit().all()
    assert not (-zeros).relu().signbit().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "log10"]
)
def test_composed_functions_are_accurate(name, dtype):
    import numpy as np

    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 301), np.linspace(0, 3, 301), [88.9, np.inf]])
    x = torch.from_numpy(np.concatenate([sizes, -sizes])).to(dtype)
    with np.errstate(all="ignore"):
        exact = getattr(np, name.replace("a", "arc", name[0] == "a"))(
            x.numpy().astype(np.longdouble)
        )
        expected = torch.from_numpy(exact.astype(x.numpy().dtype))
    tolerance = 4 * torch.finfo(dtype).eps
    assert_close(getattr(x, name)(), expected, rtol=tolerance, atol=0, equal_nan=True)


def test_erfinv_inverts_erf():
    y = torch.tensor([0, 1e-30, 1e-4, 0.04, 0.06, 0.3, 0.7, 0.999, 1 - 2**-24], dtype=torch.float64)
    assert_close(y.erfinv().erf(), y, rtol=1e-15, atol=0)
    assert_close(y.float().erfinv(), y.float().double().erfinv().float(), rtol=5e-7, atol=0)
    assert torch.tensor(-1.0).erfinv() == -math.inf and torch.tensor(1.5).erfinv().isnan()


def test_uniform_scales_rand_and_ranges_round_once():
    def drawn(draw):
        return draw(generator=torch.Generator().manual_seed(0))

    fractions = drawn(lambda **seed: torch.rand(99, **seed))
    actual = drawn(lambda **seed: torch.empty(99).uniform_(-0.25, 0.5, **seed))
    assert_same_bits(actual, fractions * 0.75 - 0.25)
    assert_same_bits(torch.arange(0.5, 9, 0.1), torch.tensor([0.5 + k * 0.1 for k in range(85)]))
    assert_same_bits(torch.linspace(0, 1, 11), torch.tensor([k / 10 for k in range(11)]))


def test_whole_steps_round_the_product_before_the_sum():
    """With a fused multiply-add, torch's own kernel gives other integers for some of these."""
    for end, steps in itertools.product(range(1, 60, 3), range(2, 70)):
        step = (end + 7) / (steps - 1)
        rising = [-7 + step * k for k in range(steps // 2)]
        falling = [end - step * k for k in range(steps - steps // 2)]
        expected = [*map(int, rising + falling[::-1])]
        assert torch.linspace(-7, end, steps, dtype=torch.long).tolist() == expected


def test_strict_refuses_what_it_does_not_know_and_leaves_the_tensor_alone():
    x = X.clone()
    with pytest.raises(rr.BackendError, match="cannot serve igamma_"):
        x.igamma_(X)
    assert_same_bits(x, X)
    with pytest.raises(RuntimeError, match="must be batches of square"):
        torch.linalg.eigh(X)


def steps(optimizer, **options):
    weights = [torch.nn.Parameter(X.clone()), torch.nn.Parameter(Y[0].bfloat16())]
    optimizer = optimizer(weights, lr=0.01, weight_decay=0.1, **options)
    for seed in range(2):
        for weight in weights:
            weight.grad = values(weight.shape, weight.dtype, seed=seed + 2)
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=options.get("foreach"))
        optimizer.step()
    return [weight.detach() for weight in weights]


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.AdamW, {}),
    ],
)
def test_an_optimizer_has_one_result_in_every_form(optimizer, options):
    expected = steps(optimizer, foreach=False, **options)
    with rr.use_backend("cpu"):
        assert_same_bits(steps(optimizer, foreach=True, **options), expected)
        assert_same_bits(steps(optimizer, fused=True, **options), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_remainders_are_exact_for_any_two_floats(dtype, handle):
    whole = {torch.float32: np.int32, torch.float64: np.int64}[dtype]
    limits, rng = np.iinfo(whole), np.random.default_rng(0)
    x, y = torch.from_numpy(rng.integers(limits.min, limits.max, (2, 4000), whole)).view(dtype)
    edges = torch.tensor([0, -0.0, 1, -1, 3, 1e-45, 5e-324, 3e38, math.inf, math.nan], dtype=dtype)
    for a, b in ((x, y), (x, x * 0.37), (edges[:, None], edges), (x[:99, None], edges)):
        with np.errstate(invalid="ignore"):
            rest, floored = (torch.from_numpy(f(a.numpy(), b.numpy())) for f in (np.fmod, np.mod))
        for found, expected in ((a.fmod(b), rest), (a % b, floored.where(rest != 0, rest))):
            assert_same_bits(found.nan_to_num(7), expected.nan_to_num(7))
    assert (torch.tensor([7, -7]) % torch.tensor(3)).tolist() == [1, 2]
