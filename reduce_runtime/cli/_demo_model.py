"""The demo's transformer: a Llama-style model in plain torch, which knows nothing of us.

As a program, it trains on the given number of threads and prints a digest of its weights.
"""

from __future__ import annotations

import hashlib
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, _WIDTH, _HEADS = 500, 128, 4


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.rand(VOCABULARY, _WIDTH) - 0.5, False)
        self.norm = nn.RMSNorm(_WIDTH)
        self.attend, self.mix = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 6 * _WIDTH), nn.Linear(3 * _WIDTH, _WIDTH)
        self.head = nn.Linear(_WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, cache: list[Tensor] | None = None) -> Tensor:
        """Log-probs after each token. Token 0 is padding. A cache keeps earlier calls' keys."""
        x = self.embed(tokens)
        query, *new = self.attend(self.norm(x)).unflatten(-1, (3 * _HEADS, -1)).chunk(3, 2)
        seen = [tokens != 0, *new]
        if cache is not None:
            if cache:
                seen = [torch.cat(pair, 1) for pair in zip(cache, seen, strict=True)]
            cache[:] = seen
        real, key, value = seen
        places = torch.arange(real.shape[1], device=real.device)
        mask = real[:, None, None] & (places <= places[-tokens.shape[1] :, None])
        query, key, value = (y.transpose(1, 2) for y in (query, key, value))
        attended = F.scaled_dot_product_attention(query, key, value, mask)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return self.head(self.norm(x + self.down(F.silu(gate) * value))).log_softmax(-1)


@torch.no_grad()
def log_probs(model: Transformer, text: Tensor) -> dict[str, Tensor]:
    """The log-prob of each next token of one text, computed in several ways."""
    cache: list[Tensor] = []
    ways = {
        "scored alone": model(text[None])[0],
        "in a batch of 8": model(torch.stack([text.roll(shift) for shift in range(8)]))[0],
        "padded on the left": model(F.pad(text, (5, 0))[None])[0, 5:],
        "padded on the right": model(F.pad(text, (0, 45))[None])[0, :-45],
        "decoded with a KV cache": torch.cat([model(x.view(1, 1), cache)[0] for x in text]),
    }
    return {way: rows[:-1].gather(1, text[1:, None])[:, 0] for way, rows in ways.items()}


def train() -> str:
    torch.manual_seed(0)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters())
    for text in torch.randint(1, VOCABULARY, (5, 8, 41)):
        optimizer.zero_grad()
        F.nll_loss(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
        optimizer.step()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    print(train())
