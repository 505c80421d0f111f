"""Whole models in plain torch, under `ops="all"`."""

import hashlib
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import reduce_runtime as rr
from helpers import assert_same_bits, bits, needs_override, values
from reduce_runtime.cli._demo_model import VOCABULARY, Transformer, log_probs
from tiny_models import Encoder, convolutional

pytestmark = needs_override


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize(
    ("dtype", "mode"), [(torch.float32, torch.no_grad), (torch.bfloat16, torch.inference_mode)]
)
def test_log_probs_hold_in_a_batch_with_padding_and_with_a_cache(dtype, mode):
    model, text = Transformer().to(dtype), torch.randint(1, VOCABULARY, (19,))
    with rr.override(ops="all", strict=True) as handle, mode():
        alone, *others = log_probs(model, text).values()
    assert_same_bits(others, [alone] * len(others))
    assert not handle.outside and not handle.attention_by_hand
    stock, *others = log_probs(model, text).values()
    torch.testing.assert_close(alone, stock, rtol=200 * torch.finfo(dtype).eps, atol=0)
    assert dtype != torch.float32 or not all(torch.equal(other, stock) for other in others)


def trained():
    """A digest of the weights and buffers of models that are built and trained for two steps."""
    torch.manual_seed(0)
    digest = hashlib.sha256()
    for model, x in [
        (Encoder(), torch.randint(10, (16, 40))),
        (convolutional(), torch.rand(16, 3, 20, 20)),
    ]:
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(model(x), torch.arange(16) % 10).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        for tensor in model.state_dict().values():
            digest.update(bits(tensor).contiguous().numpy())
    return digest.hexdigest()


@pytest.mark.slow
def test_training_ends_with_the_same_weights_on_another_processor_and_thread_count():
    with rr.override(ops="all", strict=True):
        expected = trained()
    older = {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path]),
    }
    program = (
        "from test_models import *\n"
        f"torch.set_num_threads({torch.get_num_threads() + 1})\n"
        "print(trained())\n"
        "rr.override(ops='all', strict=True)\n"
        "print(trained())\n"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | older)
    stock, ours = printed.decode().split()
    assert ours == expected and stock != trained()


def gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, values(y.shape, y.dtype))


LAYERS = {
    "linear": (lambda F, x, w: F.linear(x[:, -1:], w[0], w[1, :, 0]), (9, 40)),
    "layer_norm": (lambda F, x, w: F.layer_norm(x, (40,), w[0, 0], w[0, 1]), (9, 40)),
    "rms_norm": (lambda F, x, w: F.rms_norm(x, (40,), w[0, 0]), (9, 40)),
    "conv1d": (lambda F, x, w: F.conv1d(x, w[..., :3], padding=1), (9, 40)),
    "attention": (lambda F, x, w: F.scaled_dot_product_attention(x, w, w, is_causal=True), (9, 40)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_bits_of_its_function_for_any_strides(name):
    layer, shape = LAYERS[name]
    x, w = (values((2, *shape), torch.bfloat16, seed).tanh() for seed in range(2))
    with rr.use_backend("reference"):
        expected = gradients(lambda x, w: layer(rr.functional, x, w), x, w)
        with rr.override(ops="all", strict=True):
            for y in (x, x.mT.contiguous().mT):
                assert_same_bits(gradients(lambda x, w: layer(F, x, w), y, w), expected)
            with torch.inference_mode():
                assert_same_bits(layer(F, x, w), expected[0])
            assert_same_bits(torch.vmap(lambda x: layer(F, x, w))(x[None])[0], expected[0])


def test_autocast_and_checkpointing_work_as_they_do_without_us():
    model, tokens = Encoder().eval(), torch.randint(10, (2, 5))

    def run(call):
        with torch.autocast("cpu"):
            logits = call(tokens)
            loss = F.cross_entropy(logits, torch.arange(2))
        return logits, loss, *torch.autograd.grad(loss, model.head.weight)

    model.experts = torch.nn.Identity()  # its index_add_ takes no mixed dtypes
    stock = run(model)
    with rr.use_backend("reference"), rr.override(ops="all", strict=True):
        ours = run(model)
        assert_same_bits(run(lambda x: checkpoint(model, x, use_reentrant=False)), ours)
    torch.testing.assert_close(ours, stock, rtol=0.05, atol=0.05)


def test_the_fused_path_of_an_encoder_layer_is_not_taken():
    layer, x = Encoder().layer.eval(), values((2, 5, 32))
    with rr.use_backend("reference"), rr.override(ops="all", strict=True):
        expected = layer(x)
        with torch.no_grad():
            assert_same_bits(layer(x), expected)
    assert torch.backends.mha.get_fastpath_enabled()


def test_groups_can_be_chosen_singly():
    x = values((3, 40))
    with rr.override(ops="norms, softmax", strict=True, audit=True) as handle:
        F.linear(F.layer_norm(x, (40,)).softmax(1), x).sum()
    assert handle.served == {"layer_norm": 1, "softmax": 1}
    assert handle.outside == {("matmul", "mm"): 1, ("reduction", "sum"): 1}


def test_attention_written_by_hand_is_reported():
    x = values((2, 5, 8))
    with rr.override(ops="all", strict=True) as handle:
        F.dropout((x @ x.mT).softmax(-1)) @ x
    assert handle.attention_by_hand == 1 and "Left padding moves" in handle.report()


def test_equal_values_keep_their_order():
    x = (torch.arange(200) % 3).float()
    with rr.override(ops="scans"):
        assert x.topk(5).indices.tolist() == [2, 5, 8, 11, 14]


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_in_attention_follows_vmaps_randomness(randomness):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    torch.manual_seed(0)
    twice = torch.rand(1, 1, 2, 5, 8).expand(2, -1, -1, -1, -1)
    with rr.override(ops="all", strict=True):
        results = torch.vmap(attend, randomness=randomness)(twice)
    assert torch.equal(*results) == (randomness == "same")
