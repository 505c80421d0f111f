"""Derivatives: torch's values and conventions, in every mode, with only our reductions."""

import math
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import reduce_runtime as rr
from helpers import assert_same_bits, values

NAN, INF = math.nan, math.inf
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in rr.__all__ if name in vars(torch)},
    vector_norm=torch.linalg.vector_norm,
    vecdot=torch.linalg.vecdot,
)


def over(name, dim, **options):
    return lambda lib, x: getattr(lib, name)(x, dim=dim, **options)


ANY_DTYPE = {
    **{name: over(name, (0, 2)) for name in ("sum", "mean", "var", "std", "var_mean")},
    "std_mean": over("std_mean", 1, keepdim=True, correction=0.5),
    "prod": over("prod", 1),
    "logsumexp": over("logsumexp", (0, 2)),
    "vecdot": lambda lib, x: lib.vecdot(x[:, :1], x[1], dim=-2),
    **{f"norm{p}": over("vector_norm", 1, ord=p) for p in (1, 2, 3, 0.5, -1, INF, -INF)},
}
REAL = {
    **ANY_DTYPE,
    **{name: over(name, (1, 2), keepdim=True) for name in ("nansum", "nanmean", "amax", "amin")},
    "max_dim": lambda lib, x: lib.max(x, 1).values,
    "min_dim": lambda lib, x: lib.min(x, 1, keepdim=True).values,
    "max": lambda lib, x: lib.max(x),
    "min": lambda lib, x: lib.min(x),
}
MASK = torch.tensor([[True, False], [True, True], [False, True]])
BEYOND_TORCH = {
    **{f"{n}_where": over(n, (0, 1), where=MASK) for n in ("sum", "mean", "amax", "logsumexp")},
    "prod_dims": over("prod", (0, 2)),
    "max_dims": lambda lib, x: lib.max(x, (0, 2)).values,
    "aminmax": lambda lib, x: tuple(lib.aminmax(x, dim=1)),
}
EVERY = {**REAL, **BEYOND_TORCH}

pytestmark = pytest.mark.usefixtures("on_the_reference")


def sample(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, 3, 2, dtype=dtype, generator=generator).requires_grad_()


def gradient(function, x):
    x = x.detach().requires_grad_()
    results = function(x)
    results = [results] if isinstance(results, torch.Tensor) else results
    return torch.autograd.grad(results, x, [values(r.shape, r.dtype) for r in results])[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float64) for name in EVERY] + [(name, torch.complex128) for name in ANY_DTYPE],
)
def test_first_and_second_derivatives_match_finite_differences(name, dtype):
    function, x = partial(EVERY[name], rr), sample(dtype)
    assert gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, x, check_fwd_over_rev=True, fast_mode=True)


AWKWARD = {
    "ties": [[[2, 2], [2, -2], [1, -2]], [[2, 1], [-2, 1], [-2, 1]]],
    "zeros": [[[0, 0], [2, 0], [3, 5]], [[0, 1], [0, 2], [0, 3]]],
    "all zero": [[[0, 0]] * 3] * 2,
    "constant": [[[3, 3]] * 3] * 2,
    "nan": [[[1, NAN], [2, 3], [4, NAN]], [[1, 2], [3, 4], [5, 6]]],
}


@pytest.mark.parametrize("name", REAL)
def test_gradients_follow_torchs_conventions(name):
    for kind, rows in AWKWARD.items():
        x = torch.tensor(rows, dtype=torch.float64)
        ours, theirs = (gradient(partial(REAL[name], lib), x) for lib in (rr, TORCH))
        assert_close(ours, theirs, equal_nan=True, msg=f"{kind}\n{ours}\n{theirs}")


@pytest.mark.parametrize("row", [[0, 2, 3], [0, 0, 3], [0, 0, 0]])
def test_second_derivatives_of_prod_at_zeros(row):
    a, b, c = row
    expected = torch.tensor([[0, c, b], [c, 0, a], [b, a, 0]], dtype=torch.float64)
    assert_close(hessian(rr.prod)(torch.tensor(row, dtype=torch.float64)), expected)


@pytest.mark.parametrize("row", [[0, 0, 0, 2], [0, 0, 3, 2], [0, 0, 0, 0]])
def test_third_derivatives_of_prod_at_zeros(row):
    x = torch.tensor(row, dtype=torch.float64, requires_grad=True)
    y = rr.prod(x)
    for k in range(3):
        y = torch.autograd.grad(y, x, create_graph=True)[0][k]
    assert y == row[3]


@pytest.mark.parametrize("name", ["sum", "mean", "var", "prod", "logsumexp", "amax", "vector_norm"])
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_gradients_of_scalars_and_empty_tensors(name):
    for shape in [(), (0, 3)]:
        function = over(name, -1)
        ours, theirs = (gradient(partial(function, lib), values(shape)) for lib in (rr, TORCH))
        assert_close(ours, theirs, equal_nan=True)


def test_the_zero_norm_has_a_zero_gradient():
    assert not gradient(partial(rr.vector_norm, ord=0), sample()).any()


@pytest.mark.parametrize("name", ["sum", "mean", "amin", "logsumexp"])
def test_values_that_a_mask_leaves_out_cannot_reach_the_gradient(name):
    x = torch.tensor([[NAN, 1, 1, INF], [NAN, 1, 2, 3]], requires_grad=True)
    mask = torch.tensor([[False, True, True, False], [False] * 4])
    (actual,) = torch.autograd.grad(getattr(rr, name)(x, 1, where=mask), x, torch.ones(2))
    assert_close(actual, mask * (1.0 if name == "sum" else 0.5))


@pytest.mark.parametrize("name", ["mean", "std", "logsumexp", "norm2", "amax", "vecdot"])
def test_narrow_gradients_are_computed_in_float32(name):
    x = (sample(torch.float32) + 40).bfloat16()
    if name == "vecdot":  # one leaf for each input, so that autograd adds nothing in bfloat16
        function = lambda x: rr.vecdot(x, torch.ones(5, 1, 1, 2, dtype=x.dtype))  # noqa: E731
    else:
        function = partial(REAL[name], rr)
    wide = gradient(lambda x: function(x.float()).bfloat16(), x)
    assert_same_bits(gradient(function, x), wide)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_the_gradient_returns_from_dtype_to_the_inputs(dtype):
    x = sample(torch.float32)
    actual = gradient(lambda x: rr.mean(x, 1, dtype=dtype), x)
    assert_close(actual, gradient(lambda x: x.to(dtype).mean(1), x))


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.backends = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operators.add(function.name().partition(".")[0])
        if function.namespace == "reduce_runtime":
            self.backends.add(args[-1])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", EVERY)
def test_no_reduction_of_torchs_runs_in_a_first_or_second_backward_pass(name):
    x = sample()
    results = EVERY[name](rr, x)
    results = [results] if isinstance(results, torch.Tensor) else results
    grads = [torch.ones_like(result, requires_grad=True) for result in results]
    with rr.use_backend("cpu"), Spy() as spy:
        (first,) = torch.autograd.grad(results, x, grads, create_graph=True)
        torch.autograd.grad(first, [x, *grads], torch.ones_like(x), allow_unused=True)
    theirs = {f"aten::{n}" for n in [*vars(TORCH), "cumsum", "cumprod", "scatter_add", "dot"]}
    assert not spy.operators & theirs
    assert spy.backends == {"reference"}  # that of the forward call


def test_a_broadcast_input_gets_our_sum():
    x, y = values((300, 5)), values((5,), seed=1).requires_grad_()
    g = values((300,), seed=2)
    rr.vecdot(x, y).backward(g)
    assert_same_bits(y.grad, rr.sum(g[:, None] * x, 0))


@pytest.mark.parametrize("name", ["var", "logsumexp", "norm3", "prod", "vecdot"])
def test_every_nesting_of_transforms_gives_torchs_hessian(name):
    x = sample().detach()
    expected = jacrev(jacrev(partial(REAL[name], TORCH)))(x)
    for outer in (jacfwd, jacrev):
        for inner in (jacfwd, jacrev):
            assert_close(outer(inner(partial(REAL[name], rr)))(x), expected)


def test_gradients_per_sample():
    x = sample().detach()
    assert_same_bits(vmap(grad(rr.std))(x), torch.stack([grad(rr.std)(row) for row in x]))


def test_a_sum_does_not_hold_its_input():
    x = sample()
    hidden = x * 2
    total, alive = rr.mean(hidden), weakref.ref(hidden)
    hidden += 1
    total *= 6
    del hidden
    assert alive() is None
    total.backward()
    assert_close(x.grad, torch.ones_like(x))


def test_a_saved_input_that_was_changed_is_noticed():
    hidden = sample() * 2
    spread = rr.var(hidden)
    hidden += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spread.backward()


def test_exact_results_need_no_gradient():
    x = sample()
    exact = [rr.argmax(x), rr.any(x), rr.count_nonzero(x), rr.max(x, 0).indices]
    assert not any(result.requires_grad for result in exact)
    with forward_ad.dual_level():
        index = rr.argmax(forward_ad.make_dual(x, torch.ones_like(x)))
    assert index == x.argmax()


def test_a_custom_reduction_that_is_no_sum_says_that_it_has_no_derivative():
    # Named as a built-in is, which must not lend it that one's derivative.
    squares = rr.Reduction(name="sum", identity=1, lift=lambda x: x * x, combine=lambda a, b: a * b)
    function, x = partial(rr.reduce, squares), sample()
    assert_same_bits(function(x), function(x.detach()))
    for differentiate in (partial(gradient, function), grad(function), jacfwd(function)):
        with pytest.raises(NotImplementedError, match="a custom reduction has no derivative"):
            differentiate(x)


def test_out_refuses_gradients_as_torch_does():
    x, out = sample(), torch.zeros(3, 2, dtype=torch.float64)
    for input, target in [(x, out), (x.detach(), out.clone().requires_grad_())]:
        with pytest.raises(RuntimeError, match="automatic differentiation"):
            rr.sum(input, 0, out=target)
        assert not target.any()
    with torch.no_grad():
        assert rr.sum(x, 0, out=out) is out
    assert_same_bits(out, rr.sum(x, 0))
