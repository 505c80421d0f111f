import io
import math

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime._ops.core.reduction_op import REDUCTIONS
from reduce_runtime._ops.sequences.scan_derivatives import RULES
from sequences import CALLS, DIFFERENTIABLE, HASH, alone, as_tuple

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*degrees of freedom"),
    pytest.mark.usefixtures("on_the_reference"),
]

RECURRENCE = rr.Reduction(
    identity=(1, 0),
    lift=lambda a, b: (a, b),
    combine=lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]),
    finish=lambda state: state[1],
)


def prefixes(name, x, **params):
    each = [as_tuple(alone(name, x[..., : i + 1], **params)) for i in range(x.shape[-1])]
    return tuple(torch.stack(results, -1) for results in zip(*each, strict=True))


def scanned(name, x, dim=-1, **params):
    return as_tuple(rr.scan(name, (x, x) if name == "vecdot" else x, dim, **params))


@pytest.mark.parametrize(("name", "params"), CALLS, ids=str)
def test_each_element_has_the_bits_of_its_prefix(name, params):
    x = values((2, 11), torch.bfloat16)
    assert_same_bits(scanned(name, x, **params), prefixes(name, x, **params))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16, torch.cfloat], ids=str)
def test_other_dtypes(dtype):
    x = values((9, 3), dtype).conj()
    assert_same_bits(rr.cumsum(x, 0, backend="cpu").T, prefixes("sum", x.T)[0])
    assert_same_bits(rr.cumprod(x, axis=0).T, prefixes("prod", x.T)[0])
    assert rr.cumsum(x, 0).dtype == torch.cumsum(x, 0).dtype


def test_a_cumsum_ends_in_the_sum_and_never_falls():
    x = values((100_003,)).abs() * values((100_003,), seed=1).abs() ** 4
    with rr.use_backend("cpu"):
        y = rr.cumsum(x, 0)
        assert y[-1] == rr.sum(x)
    assert (y[1:] >= y[:-1]).all()


@pytest.mark.parametrize("name", ["cummax", "cummin"])
def test_ties_and_nans_go_as_in_torch(name):
    specials = torch.tensor([0.0, -0.0, 1, math.inf, -math.inf, math.nan])
    x = specials[values((40, 9), torch.uint8).long() % 6]
    for input in (x, values((3, 9), torch.int8) % 3, x > 0):
        got, want = getattr(rr, name)(input, 1), getattr(torch, name)(input, 1)
        assert_same_bits((got.values, got.indices), tuple(want))


def test_reverse_flips_twice_and_counts_in_the_input():
    x = values((3, 13))
    assert_same_bits(rr.scan("std", x, 1, reverse=True), rr.scan("std", x.flip(1), 1).flip(1))
    flipped = rr.scan("argmax", x.flip(1), 1).flip(1)
    assert torch.equal(rr.scan("argmax", x, 1, reverse=True), 12 - flipped)


def test_a_linear_recurrence_of_inputs_that_broadcast():
    a, b, h = torch.tensor([2, 3, 1, 2, 5]), values((2, 5), torch.int8).long(), 0
    want = torch.stack([h := a[i] * h + b[:, i] for i in range(5)], 1)
    assert torch.equal(rr.scan(RECURRENCE, (a, b), 1), want)
    with pytest.raises(NotImplementedError, match="custom reduction has no derivative"):
        rr.scan(RECURRENCE, (a.float().requires_grad_(), b), 1).sum().backward()


def test_empty_inputs_scalars_out_dtype_and_arrays():
    assert rr.cummax(torch.empty(2, 0), 1).indices.shape == (2, 0)
    assert tuple(map(float, rr.cummax(torch.tensor(3.0), 0))) == (3, 0)
    x = values((4, 5), torch.int8)
    assert_same_bits(rr.cumsum(x, 1, dtype=torch.int8), torch.cumsum(x, 1, dtype=torch.int8))
    assert_same_bits(rr.cumsum(x, 1, out=torch.empty(5, 4).T), x.float().cumsum(1))
    y = x.long()
    assert rr.cumsum(y, 0, out=y) is y
    assert torch.equal(y, x.cumsum(0))
    np.testing.assert_array_equal(rr.cumsum(x.numpy()[::-1], 0), x.numpy()[::-1].cumsum(0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: rr.cumsum(x), TypeError, "cumsum.*dim must be an int"),
        (lambda x: rr.cumsum(x, (0, 1)), TypeError, "dim must be an int"),
        (lambda x: rr.cummax(x, 2), IndexError, "cummax.*out of range"),
        (lambda x: rr.cummax(x.cfloat(), 0), NotImplementedError, "no order"),
        (lambda x: rr.scan("median", x, 0), ValueError, "unknown reduction"),
        (lambda x: rr.scan("vecdot", x, 0), TypeError, "takes 2 input"),
        (lambda x: rr.scan("sum", x, 0, ord=1), TypeError, "unexpected keyword argument 'ord'"),
        (lambda x: rr.scan("sum", x, 0, reverse=1), TypeError, "reverse must be"),
    ],
)
def test_a_wrong_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3))


def test_every_reduction_with_a_derivative_has_a_rule():
    assert {name for name, record in REDUCTIONS.items() if record.derivative} <= set(RULES)


@pytest.mark.parametrize(("name", "params", "dtype"), DIFFERENTIABLE, ids=str)
def test_the_gradient_is_the_sum_of_the_prefixes_gradients(name, params, dtype):
    x = torch.tensor([[0.5, 2, -1, 2, -1, 0.75], [1.5, 0, 3, 0, -0.5, 3]], dtype=dtype)
    x = (x * (0.6 + 0.8j) if dtype.is_complex else x).requires_grad_()

    def gradient(results):
        floats = [y for y in results if y.requires_grad]
        return torch.autograd.grad(floats, x, [values(y.shape, y.dtype) for y in floats])[0]

    torch.testing.assert_close(
        gradient(scanned(name, x, **params)), gradient(prefixes(name, x, **params))
    )
    backwards = [y.flip(1) for y in scanned(name, x.flip(1), reverse=True, **params)]
    torch.testing.assert_close(gradient(backwards), gradient(prefixes(name, x, **params)))


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "cummax"])
def test_second_and_forward_derivatives(name):
    def function(x):
        return as_tuple(getattr(rr, name)(x, 0))[0]

    x = torch.tensor([0.5, 0, 1.5, -1], dtype=torch.float64, requires_grad=True)
    assert gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, x)
    hessians = [
        torch.func.hessian(lambda x, f=f: (f(x) ** 2).sum())(x)
        for f in (function, lambda x: as_tuple(getattr(torch, name)(x, 0))[0])
    ]
    torch.testing.assert_close(*hessians)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp"])
def test_gradients_are_as_accurate_as_torch_s(name, dtype):
    x, g = (1 + values((3000,)).tanh() / 16).to(dtype), values((3000,), dtype, 1)

    def gradient(module, dtype):
        leaf = x.to(dtype).clone().requires_grad_()
        return torch.autograd.grad(getattr(module, name)(leaf, 0), leaf, g.to(dtype))[0]

    exact = gradient(torch, torch.float64)
    ours, theirs = ((gradient(module, dtype) - exact).abs().max() for module in (rr, torch))
    assert ours <= max(2 * theirs, 4 * torch.finfo(dtype).eps * exact.abs().max())


class Model(torch.nn.Module):
    def forward(self, x):
        hashed = rr.scan(HASH, x.int(), 1, reverse=True)[0]
        return rr.logcumsumexp(rr.cumsum(x, 0), 1) + rr.cummax(x, -1).values, hashed


@pytest.mark.slow
def test_compile_vmap_and_export_keep_the_bits():
    x, model = values((3, 7)).requires_grad_(), Model()
    want = model(x)
    got = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(x)
    assert_same_bits(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), x) for y in (got, want)))
    assert_same_bits([y[1] for y in torch.vmap(model)(torch.stack([-x, x]))], want)
    stored = io.BytesIO()
    torch.export.save(torch.export.export(model, (x.detach(),)), stored)
    assert_same_bits(torch.export.load(stored).module()(x.detach()), want)
