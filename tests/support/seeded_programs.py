"""Programs that load nothing, and print a digest each. They know nothing of the override.

python seeded_programs.py DEVICE [--stop FILE | --resume FILE]
"""

import argparse
import hashlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

TOKENS, WIDTH = 50, 32


def digest(*tensors):
    flat = [x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy() for x in tensors]
    return hashlib.sha256(b"".join(map(bytes, flat))).hexdigest()[:16]


class Texts(Dataset):
    """A worker masks some tokens at random."""

    def __init__(self):
        self.texts = torch.randint(TOKENS, (12, 17))

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, k):
        return self.texts[k] * (torch.randn(17) < 1)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(TOKENS, WIDTH), nn.Embedding(16, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.1, "gelu", batch_first=True) for _ in "12"
        )
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens):
        length = tokens.shape[1]
        x = F.dropout(self.tokens(tokens) + self.places.weight[:length], 0.1, self.training)
        mask = nn.Transformer.generate_square_subsequent_mask(length, x.device)
        for layer in self.layers:
            x = checkpoint(layer, x, mask, is_causal=True, use_reentrant=False)
        return self.head(x)


def train(device, stop=None, resume=None):
    """Two epochs. It can stop after the first, and go on from there on another machine."""
    torch.manual_seed(0)
    loader = DataLoader(Texts(), 4, shuffle=True, num_workers=1, multiprocessing_context="fork")
    with torch.device(device):
        model = Gpt()
    optimizer = torch.optim.AdamW(model.parameters())
    if resume:
        weights, moments, random = torch.load(resume, "cpu")
        model.load_state_dict(weights), optimizer.load_state_dict(moments)
        torch.set_rng_state(random)
    for _ in range(1 if stop or resume else 2):
        for text in loader:
            text = text.to(device)
            optimizer.zero_grad()
            F.cross_entropy(model(text[:, :-1]).mT, text[:, 1:]).backward()
            optimizer.step()
    if stop:
        torch.save((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), stop)
    return digest(*model.parameters())


def denoiser(device):
    torch.manual_seed(1)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 3, 1)
    return nn.Sequential(*layers).to(device)


@torch.no_grad()
def diffuse(model, batch, device):
    betas = torch.linspace(1e-3, 0.2, 6, device=device)
    kept, x = (1 - betas).cumprod(0), torch.randn(batch, 3, 8, 8, device=device)
    for beta, signal in zip(betas.flip(0), kept.flip(0), strict=True):
        x = (x - beta / (1 - signal).sqrt() * model(x)) / (1 - beta).sqrt()
        x = x + beta.sqrt() * torch.randn_like(x)
    return x


def language_model(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(2)
    config = LlamaConfig(
        vocab_size=TOKENS,
        hidden_size=WIDTH,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config).eval().to(device)


def generate(model, prompts):
    """The new tokens for each prompt, after padding on the left."""
    rows = [torch.tensor(prompt) for prompt in prompts]
    tokens = nn.utils.rnn.pad_sequence(rows, True, padding_side="left").to(model.device)
    options = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9}
    return model.generate(tokens, attention_mask=tokens != 0, max_new_tokens=8, **options)[:, -8:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("device")
    parser.add_argument("--stop")
    parser.add_argument("--resume")
    arguments = parser.parse_args()
    device = arguments.device
    print("training", train(device, arguments.stop, arguments.resume))
    if not arguments.stop:
        print("diffusion", digest(diffuse(denoiser(device), 2, device)))
        print("generation", digest(generate(language_model(device), [[1, 2, 3], [4]])))
