"""Fused optimizers and `GradScaler`."""

import math
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.overrides import BaseTorchFunctionMode

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values
from reduce_runtime._override.routes import training

pytestmark = needs_override
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@pytest.fixture(scope="module")
def handle():
    with rr.use_backend("reference"), rr.override() as handle:
        yield handle


def train(kind, dtypes=DTYPES, scaler=None, **options):
    """The weights and the optimizer's state. With a scaler, the first and third steps overflow."""
    weights = [values((3, 5), dtype).T.requires_grad_() for dtype in dtypes * 2]
    weights += [torch.ones((), requires_grad=True), torch.ones(0, requires_grad=True)]
    optimizer = kind(weights, **{"lr": 0.03} | options)
    for step in range(5):
        optimizer.zero_grad()
        used = weights[: None if step else 1]  # so the others' steps lag
        terms = [x * values(x.shape, x.dtype, step + k) for k, x in enumerate(used)]
        loss = sum(x.sum().float() for x in terms)
        if scaler:
            scaler.scale(loss * (math.inf if step in (0, 2) else 1)).backward()
            scaler.step(optimizer), scaler.update()
        else:
            loss.backward(), optimizer.step()
    state = [x for one in optimizer.state.values() for x in one.values()]
    return [x.detach() for x in (*weights, *state) if x.ndim]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Adam, {}),
        (Adam, {"weight_decay": 0.1, "maximize": True, "betas": (0.3, 0.9)}),
        (AdamW, {"amsgrad": True, "eps": 1e-3}),
        (AdamW, {"capturable": True}),
        (AdamW, {"lr": torch.tensor(0.01)}),
        (SGD, {}),
        (SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
        (Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.2}),
    ],
)
def test_a_fused_optimizer_has_the_bits_of_the_loop(kind, options, handle):
    def run(**form):
        before = Counter(handle.served)
        return train(kind, **options, **form), Counter(handle.served) - before

    # A mode must see the operators, so the loop itself runs.
    with BaseTorchFunctionMode(), mock.patch.object(training, "adam", None):
        loop, served = run(foreach=False)
    (fused, _), (default, counts) = run(fused=True), run()
    assert_same_bits(fused, loop)
    assert_same_bits(default, loop)
    assert counts == served


def test_adam_takes_and_refuses_the_options_that_its_loop_does(handle):
    assert_same_bits(train(AdamW, amsgrad=0.0), train(AdamW))
    x = torch.ones(3)
    x.grad = torch.ones(3)
    with pytest.raises(RuntimeError, match="overflow"):
        AdamW([x], lr=1e39).step()


def test_adam_is_fused_unasked_unless_weights_share_memory(handle):
    for x, y, calls in [(torch.ones(3), torch.ones(2), 1), (whole := torch.ones(3), whole[1:], 0)]:
        x.grad, y.grad = torch.ones(3), torch.ones(2)
        with mock.patch.object(training, "adam", wraps=training.adam) as fused:
            AdamW([x, y]).step()
        assert fused.call_count == calls and x[0] < 1


@pytest.mark.parametrize(("kind", "options"), [(AdamW, {}), (SGD, {"momentum": 0.9})])
def test_a_scaler_skips_and_unscales_alike_for_both(kind, options, handle):
    def scaled(**form):
        scaler = torch.amp.GradScaler("cpu", init_scale=3000, growth_interval=2)
        return train(kind, DTYPES[:2], scaler, **options, **form), scaler.get_scale()

    (fused, scale), (loop, same) = scaled(fused=True), scaled(foreach=False)
    assert_same_bits(fused, loop)
    assert scale == same == 1500 and all(x.isfinite().all() for x in fused)
    assert handle.served[f"_fused_{'sgd' if kind is SGD else 'adam'}"] >= 3


def test_the_scale_stops_growing_before_it_overflows(handle):
    scale, streak = torch.tensor(3e38), torch.zeros((), dtype=torch.int32)
    torch._amp_update_scale_(scale, streak, torch.zeros(()), 2, 0.5, 1)
    assert scale == 3e38 and streak == 0
