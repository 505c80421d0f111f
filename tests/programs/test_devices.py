"""Whole programs give the CPU's bits on each stand-in device, under a strict override."""

import functools
import hashlib
import importlib.util
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import reduce_runtime as rr
import stand_ins
from helpers import bits
from reduce_runtime.cli._demo_model import VOCABULARY, Transformer, log_probs
from tiny_models import Encoder, convolutional

pytestmark = [pytest.mark.slow, stand_ins.needs_stand_in]
on_each_device = pytest.mark.parametrize("device", stand_ins.DEVICES)


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / f"examples/{name}.py"))


def digest(*tensors):
    return hashlib.sha256(b"".join(bits(x).numpy().tobytes() for x in tensors)).hexdigest()[:16]


def trained(model, x, forward=lambda model, x: model(x)):
    model, optimizer = model.to(x.device), torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(forward(model, x), torch.arange(len(x), device=x.device) % 10).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return digest(*model.state_dict().values())


def encoder(device):
    return trained(Encoder(), torch.randint(10, (16, 40)).to(device))


def checkpointed_under_autocast(device):
    def forward(model, x):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False).float()

    model = Encoder()
    model.experts = nn.Identity()  # its index_add_ takes no mixed dtypes
    return trained(model, torch.randint(10, (16, 40)).to(device), forward)


def cnn(device):
    return trained(convolutional(), torch.rand(16, 3, 20, 20).to(device))


def demo(device, dtype):
    model, text = Transformer().to(device, dtype), torch.randint(1, VOCABULARY, (19,))
    with torch.inference_mode():
        return {way: digest(x) for way, x in log_probs(model, text.to(device)).items()}


def hugging_face(device, kind, dtype="float32"):
    """The examples' three steps of training, and then their left-padded generation."""
    training = example("train_any_processor")
    model, batch = training["load"](f"tiny:{kind}", dtype)
    batch = {name: x.to(device) for name, x in batch.items()}
    digests = [training["train"](model.to(device), batch)]
    if model.can_generate():
        mask = (torch.arange(12) >= torch.tensor([[3], [0]])).to(device, torch.int64)
        generate = example("language_model")["generate"]
        digests.append(digest(*generate(model.eval(), batch["input_ids"], mask)))
    return digests


#: Ascend or MUSA have kernels or derivatives for these, where the CPU and CUDA use torch's own.
COMPOSITES = {
    "gather": lambda x, y: x.gather(1, (y > 0.5).long()),
    "repeat_interleave": lambda x, y: x.repeat_interleave(5, 0),
    "silu": lambda x, y: F.silu(x),
    "mish": lambda x, y: F.mish(x),
    "celu": lambda x, y: F.celu(x - y),
    "with_logits": F.binary_cross_entropy_with_logits,
    "kl_div": lambda x, y: F.kl_div(x, y, reduction="sum"),
    "l1_loss": F.l1_loss,
    "logsumexp": lambda x, y: x.logsumexp(1),
    "matmul": lambda x, y: x[None] @ y.T @ x[:, 0],
    "norm": lambda x, y: x.norm() + x.mean() + (1 - x).sum(),
    "argsort": lambda x, y: x[(y[:, 0] > 0.5).float().argsort()],
    "one_hot": lambda x, y: x[..., None] * F.one_hot((y * 3).long(), 3),
    "index_put": lambda x, y: x.index_put([(y[:, 0] > 0.5).long()], x, accumulate=True),
    "embedding": lambda x, y: F.embedding((y * 4).long(), x),
    "moves": lambda x, y: F.pad(torch.stack([x, y]).repeat(2, 1, 1), (1, 1)).abs().sort()[0],
    "isclose": lambda x, y: x.nan_to_num() * x.isfinite() * x.isclose(y, 0.3),
}


def composites(device):
    x, y, digests = torch.rand(9, 20).to(device).requires_grad_(), torch.rand(9, 20).to(device), {}
    for name, function in COMPOSITES.items():
        result = function(x, y)
        seed = torch.rand(result.shape).to(device)
        digests[name] = digest(result, *torch.autograd.grad(result, x, seed))
    return digests


PROGRAMS = {
    "composites": composites,
    "encoder": encoder,
    "autocast": checkpointed_under_autocast,
    "cnn": cnn,
    "demo": functools.partial(demo, dtype=torch.float32),
    "demo in bfloat16": functools.partial(demo, dtype=torch.bfloat16),
}
if importlib.util.find_spec("transformers"):
    for kind in ("llama", "gpt2", "bert", "mixtral"):
        PROGRAMS[kind] = functools.partial(hugging_face, kind=kind)
    PROGRAMS["llama in bfloat16"] = functools.partial(hugging_face, kind="llama", dtype="bfloat16")


def run(name, device, overridden=True):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if not overridden:
            return PROGRAMS[name](device)
        with rr.override(ops="all", strict=True):
            return PROGRAMS[name](device)


on_the_cpu = functools.cache(functools.partial(run, device="cpu"))


@pytest.mark.parametrize("name", PROGRAMS)
@on_each_device
def test_a_program_has_the_cpus_bits(name, device):
    assert stand_ins.call(device, run, name, device) == on_the_cpu(name)


@on_each_device
def test_without_the_override_a_device_trains_to_other_bits(device):
    for name in ("encoder", "cnn"):
        assert stand_ins.call(device, run, name, device, False) != run(name, "cpu", False)


def test_the_command_runs_a_script_on_a_device(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import runpy, torch\n"
        "torch.manual_seed(0)\n"
        f"print(runpy.run_path({__file__!r})['cnn']('cuda'))\n"
    )
    command = stand_ins.command("cuda", "-m", "reduce_runtime", "run", "--strict", script)
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, on_the_cpu("cnn")), done.stderr
