"""What a program may do with the inputs of `cross_entropy`."""

import pytest
import torch
import torch.nn.functional as F

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values

pytestmark = pytest.mark.usefixtures("on_the_reference")
CLASSES, SHARES = torch.tensor([3, 0, 1]), values((3, 4), seed=1).softmax(1)


@needs_override
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("target", [CLASSES, SHARES])
def test_under_the_override_the_logits_may_change_before_the_backward_pass(
    target, smoothing, dtype
):
    x = values((3, 4), dtype).requires_grad_()
    loss = rr.functional.cross_entropy(x, target, label_smoothing=smoothing)
    expected = loss, *torch.autograd.grad(loss, x)
    with rr.override(ops="all", strict=True):
        logits = x.clone()
        loss = F.cross_entropy(logits, target, label_smoothing=smoothing)
        logits.zero_()
        assert_same_bits((loss, *torch.autograd.grad(loss, x)), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("target", [CLASSES, SHARES])
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_refuses_a_target_or_weight_that_would_broadcast(target):
    def loss(x, target, weight):
        return rr.functional.cross_entropy(x, target, weight)

    x, weight = values((3, 4)), values((4,)).abs()
    traced = torch.jit.trace(loss, (x, target, weight))
    assert_same_bits(traced(x[:2], target[:2], weight), loss(x[:2], target[:2], weight))
    for wrong in [(target[:1], weight), (target[..., :1], weight), (target, weight[:1])]:
        with pytest.raises(RuntimeError, match="unflatten"):
            traced(x, *wrong)
