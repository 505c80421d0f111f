"""The language model example, on a tiny Llama-style model that needs no download."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytestmark = pytest.mark.skipif(
    not hasattr(torch.library, "get_kernel"), reason="this torch is too old for the override"
)


class TinyLlama(nn.Module):
    def __init__(self, vocabulary=300, width=64):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.gains = nn.Parameter(torch.ones(3, width))
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)
        self.head = nn.Linear(width, vocabulary)

    def norm(self, x, layer):
        return self.gains[layer] * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    def forward(self, tokens):
        x = self.embed(tokens)
        heads = self.attend(self.norm(x, 0)).unflatten(-1, (12, -1)).transpose(1, 2).chunk(3, 1)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norm(x, 1)).chunk(2, -1)
        return self.head(self.norm(x + self.down(F.silu(gate) * value), 2))


def test_a_model_agrees_with_stock_torch_and_its_loss_and_norm_keep_their_bits(capsys):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/language_model.py"))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, tokens = TinyLlama(), torch.randint(300, (2, 1000))
    assert example["compare"](model, tokens)
    printed = capsys.readouterr().out
    assert all(f"  {name}\n" in printed for name in ("mean", "sum", "nll_loss_forward"))
    assert printed.count(": 1 from stock torch") < 2  # or the comparison would show nothing
