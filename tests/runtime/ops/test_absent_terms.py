"""A term with no weight is 0, even beside an infinity."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values

pytestmark = pytest.mark.usefixtures("on_the_reference")
INF = math.inf
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16]
)


@pytest.fixture
def override():
    with rr.override(ops="all", strict=True):
        yield


def derivatives(function, *inputs):
    """The result, its gradients, and the gradients of their sum."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    first = torch.autograd.grad(y.sum(), inputs, create_graph=True)
    total = sum(g.sum() for g in first) + 0 * y.sum()
    return y, *first, *torch.autograd.grad(total, inputs)


@every_dtype
def test_cross_entropy_leaves_out_a_class_that_has_no_probability(dtype):
    x, target = torch.tensor([[[-INF, 0, 1]], [[0, 0.25, 0.75]]], dtype=dtype)
    masked = derivatives(lambda x: rr.functional.cross_entropy(x, target), x)
    alone = derivatives(lambda x: rr.functional.cross_entropy(x, target[:, 1:]), x[:, 1:])
    assert_close(masked, (alone[0], *(F.pad(g, (1, 0)) for g in alone[1:])))
    assert rr.functional.cross_entropy(x, target.flip(1)) == INF
    assert rr.functional.cross_entropy(x.where(x > -INF, math.nan), target * 0).isnan()


@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("target", [[0, 2], [[0.5, 0.25, 0.25], [0.0, 0.0, 1.0]]])
def test_cross_entropy_leaves_out_a_class_that_has_no_weight(target, smoothing):
    x, weight = torch.tensor([[-INF, 0, 1], [-INF, 2, 1]]), torch.tensor([0.0, 1, 2])
    inputs = [torch.tensor(target)] if isinstance(target[0], list) else []

    def loss(function):
        return lambda x, y=None: function(
            x, torch.tensor(target) if y is None else y, weight, label_smoothing=smoothing
        )

    expected = derivatives(loss(F.cross_entropy), x.clamp(min=-200), *inputs)
    assert_close(derivatives(loss(rr.functional.cross_entropy), x, *inputs), expected)


def test_the_gradient_of_a_class_weight_leaves_out_rows_without_that_class():
    x, weight = torch.tensor([[-INF, 0], [0, 0]]), torch.ones(2, requires_grad=True)
    rr.functional.cross_entropy(x, torch.eye(2).flip(0), weight, reduction="sum").backward()
    assert_close(weight.grad, torch.tensor([math.log(2), 0]))


@needs_override
@every_dtype
def test_torchs_losses_leave_out_absent_terms(dtype, override):
    def tensor(*numbers):
        return torch.tensor(numbers, dtype=dtype)

    x, target, classes = tensor([-INF, 0]), tensor([0, 1]), torch.tensor([0])
    losses = [
        lambda x: F.cross_entropy(x, target),
        lambda x: F.cross_entropy(x, classes, target[0], reduction="sum"),
        lambda x: F.nll_loss(x, classes, target[0], reduction="none"),
        lambda x: F.kl_div(x.log_softmax(1), target, reduction="batchmean"),
        lambda x: F.kl_div(x.log_softmax(1), x.log_softmax(1), reduction="sum", log_target=True),
        lambda x: torch.vmap(F.kl_div)(x.log_softmax(1), target, reduction="sum"),
        lambda x: F.binary_cross_entropy_with_logits(x[:, 0], tensor(0), pos_weight=tensor(2)),
        lambda x: F.binary_cross_entropy_with_logits(-x[:, 0], tensor(1)),
        lambda x: F.binary_cross_entropy_with_logits(x[:, 0], tensor(1), tensor(0)),
    ]
    for k, loss in enumerate(losses):
        assert not any(y.any() for y in derivatives(loss, x)), k
    assert F.binary_cross_entropy_with_logits(x[0], tensor(1, 1)) == INF
    certain = tensor(INF), tensor(1)
    assert F.binary_cross_entropy_with_logits(*certain, pos_weight=tensor(math.nan)).isnan()
    assert F.kl_div(x, target.flip(1), reduction="sum") == INF
    for log_target in (False, True):
        absent = tensor(-INF if log_target else 0)
        assert F.kl_div(tensor(math.nan), absent, reduction="sum", log_target=log_target).isnan()


@needs_override
@every_dtype
@pytest.mark.parametrize("function", [torch.logaddexp, torch.logaddexp2])
def test_logaddexp_is_flat_far_from_its_bend(function, dtype, override):
    a, b = torch.tensor([[-1200, -INF, 0], [0, 0, -1200]], dtype=dtype)
    y, by_a, by_b, *second = derivatives(function, a, b)
    assert (by_a.tolist(), by_b.tolist()) == ([0, 0, 1], [1, 1, 0])
    hessian = torch.func.hessian(lambda a: function(a, b).sum())(a)
    assert not any(x.any() for x in (y, *second, hessian))


@needs_override
@pytest.mark.parametrize(("function", "pole"), [(torch.xlogy, 0), (torch.special.xlog1py, -1)])
def test_xlogy_of_zero_does_not_depend_on_y(function, pole, override):
    y = torch.full((2,), pole, dtype=torch.float32)
    for x in (torch.zeros(2), torch.zeros(2).long(), 0):
        for some in (y, y[0]):
            assert not any(z.any() for z in derivatives(lambda y, x=x: function(x, y), some))
    assert derivatives(function, torch.ones(2), y)[2].tolist() == [INF, INF]


@needs_override
@pytest.mark.parametrize(
    "function", [torch.logaddexp, torch.logaddexp2, torch.xlogy, torch.special.xlog1py]
)
def test_other_derivatives_are_torchs(function):
    a, b = values((5, 3), torch.float64), values((3,), torch.float64, seed=1).abs()

    def run():
        return derivatives(function, a, b), torch.func.jvp(function, (a, b), (a, -b))

    expected = run()
    with rr.override(ops="all", strict=True):
        assert_close(run(), expected)


@needs_override
@every_dtype
def test_first_derivatives_round_as_torchs_formulas_do(dtype, override):
    a, b = values((50,), dtype), values((50,), dtype, seed=1).abs()
    g, leaves = values((50,), dtype, seed=2), (a.requires_grad_(), b.requires_grad_())
    expected = g / (1 + (b - a).exp()), g / (1 + (a - b).exp())
    assert_same_bits(torch.autograd.grad(a.logaddexp(b), leaves, g), expected)
    assert_same_bits(torch.autograd.grad(a.xlogy(b), leaves, g), (g.xlogy(b), g * a / b))
