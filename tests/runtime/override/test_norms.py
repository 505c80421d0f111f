"""The norms under the override: every spelling, and what a program may do with a result."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]
W, B = values((700,), seed=1), values((700,), seed=2)
SPELLINGS = {
    "layer": (
        lambda x: torch.native_layer_norm(x, (700,), W, B, 1e-5),
        lambda x: F.layer_norm(x, (700,), W, B),
    ),
    "group": (
        lambda x: torch.native_group_norm(x, W, B, 8, 700, 1, 7, 1e-5),
        lambda x: F.group_norm(x, 7, W, B),
    ),
    "batch": (
        lambda x: torch.native_batch_norm(x, W, B, None, None, True, 0.1, 1e-5),
        lambda x: F.batch_norm(x, None, None, W, B, True),
    ),
    "frozen": (
        lambda x: torch.native_batch_norm(x, W, B, B, W.abs(), False, 0.1, 1e-5),
        lambda x: F.batch_norm(x, B, W.abs(), W, B),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_native_norm_has_the_bits_of_the_layer(name, dtype):
    (native, layer), x = SPELLINGS[name], values((8, 700), dtype).requires_grad_()
    with rr.override():
        (y, *statistics), expected = native(x), layer(x)
        grads = [torch.autograd.grad(result, x, x.detach())[0] for result in (y, expected)]
    assert_same_bits((y, grads[0]), (expected, grads[1]))
    torch.testing.assert_close(statistics, list(native(x)[1:]), rtol=1e-4, atol=1e-4)


def test_a_result_may_be_changed_in_place():
    def gradients():
        x = values((4, 8)).requires_grad_()
        y = F.rms_norm(x, (8,))
        y += 1
        z = checkpoint(torch.nn.GroupNorm(2, 8), x, use_reentrant=True)
        z += x
        (y * z).sum().backward()
        return x.grad

    with rr.override():
        found = gradients()
    torch.testing.assert_close(found, gradients(), rtol=1e-4, atol=1e-4)


def test_a_strided_weight_does_not_shape_the_losses():
    scores, shares, weight = values((67, 3)), values((67, 3)).abs(), values((6,)).abs()[::2]
    found = rr.functional.cross_entropy(scores, shares, weight, reduction="none")
    torch.testing.assert_close(found, F.cross_entropy(scores, shares, weight, reduction="none"))


def test_the_slope_of_a_huge_gelu_is_a_number():
    x = torch.tensor([-1e30, 1e30], requires_grad=True)
    with rr.override():
        F.gelu(x, approximate="tanh").sum().backward()
    assert x.grad.tolist() == [0, 1]
