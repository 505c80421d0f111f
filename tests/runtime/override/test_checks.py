"""torch checks only the first call of each kind for us, so a kind must hold all that it checks."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import reduce_runtime as rr
from helpers import needs_override
from reduce_runtime import _cache

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]
aten = torch.ops.aten
NUMBERS = (0.5, 2.0, 1.0, 0.0, -0.5, -1.0, 7e4, -7e4, 3.4e38, 1e39, math.inf, -math.inf, math.nan)
CLASSES = torch.tensor([0, 2])

CALLS = {
    "huber": lambda x, n: F.huber_loss(x, -x, reduction="none", delta=n),
    "huber, reduced": lambda x, n: F.huber_loss(x, -x, delta=n),
    "smooth_l1": lambda x, n: aten.smooth_l1_loss(x, -x, 0, n),
    "softshrink": lambda x, n: F.softshrink(x, n),
    "softplus": lambda x, n: F.softplus(x, n),
    "elu": lambda x, n: F.elu(x, n),
    "elu_backward": lambda x, n: aten.elu_backward(x, n, 1, 1, True, x),
    "leaky_relu": lambda x, n: F.leaky_relu(x, n),
    "leaky_relu_backward": lambda x, n: aten.leaky_relu_backward(x, x, n, True),
    "hardtanh": lambda x, n: aten.hardtanh(x, n, 0.75),
    "clamp": lambda x, n: x.clamp(max=n),
    "add": lambda x, n: x.add(x, alpha=n),
    "addcdiv_": lambda x, n: x.clone().addcdiv_(x, x, value=n),
    "lerp": lambda x, n: x.lerp(-x, n),
    "pow": lambda x, n: x**n,
    "logit": lambda x, n: x.logit(n),
    "addmm": lambda x, n: torch.addmm(x[0, 0], x, x.T, beta=n),
    "index_add": lambda x, n: x.index_add(1, CLASSES, x[:, :2], alpha=n),
    "scatter": lambda x, n: x.scatter(1, CLASSES[None], n, reduce="add"),
    "smoothing": lambda x, n: F.cross_entropy(x, CLASSES, label_smoothing=n),
    "dropout": lambda x, n: F.scaled_dot_product_attention(x, x, x, dropout_p=n),
    "uniform_": lambda x, n: x.clone().uniform_(0.25, n),
    "norm": lambda x, n: torch.linalg.vector_norm(x[:, : 3 * (n == 0.5)], n, 1),
    "histc": lambda x, n: x.histc(4, n, 0.75),
    "histc, in order": lambda x, n: x.histc(4, n + 3, 4.5),
    "histc, with an integer": lambda x, n: x.histc(4, n + 3, 4),
}


def raises(call, *args):
    try:
        call(*args)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_float_that_torch_refuses_is_refused_after_one_that_it_takes(dtype):
    x = torch.tensor([[0.25, 0.5, 0.75]] * 2, dtype=dtype)
    cases = list(itertools.product(CALLS, NUMBERS))
    with torch.random.fork_rng(devices=[]):
        stock = {(name, n): raises(CALLS[name], x, n) for name, n in cases}
        with rr.override():
            ours = {(name, n): raises(CALLS[name], x, n) for name, n in cases}
    refused = {case: error for case, error in stock.items() if error}
    assert ("huber", -1.0) in refused and not any(ours[name, 0.5] for name in CALLS)
    assert {case: ours[case] for case in refused} == refused


@pytest.mark.parametrize("watcher", ["mode", "vmap", "grad"])
def test_the_check_is_made_under_a_mode_or_a_transform(watcher):
    def loss(x):
        return F.softshrink(x, -1.0).sum()

    mode = FlopCounterMode(display=False) if watcher == "mode" else contextlib.nullcontext()
    call = {"mode": loss, "vmap": torch.vmap(loss), "grad": torch.func.grad(loss)}[watcher]
    with rr.override(), mode, pytest.raises(RuntimeError, match="lambda must be"):
        call(torch.ones(2, 3))


def test_a_rehearsal_of_attention_does_not_rewind_the_generator(monkeypatch):
    """That would take back what another thread drew meanwhile."""
    restored, x = [], torch.ones(1, 2, 3)
    _cache.clear()
    monkeypatch.setattr(torch, "set_rng_state", restored.append)
    with rr.override():
        F.scaled_dot_product_attention(x, x, x)
        assert not restored
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        assert len(restored) == 1


def test_a_new_learning_rate_is_not_rehearsed(monkeypatch):
    from reduce_runtime._override.dispatch import rehearsal

    x = torch.ones(3)
    with rr.override():
        x.add_(x, alpha=-0.1).addcdiv_(x, x, value=-0.1)
        monkeypatch.delattr(rehearsal, "shrink")
        for step in range(1, 20):
            x.add_(x, alpha=-(0.1**step)).addcdiv_(x, x, value=-(0.1**step))
    assert 0 < x[0] < 1
