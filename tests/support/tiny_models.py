"""Small models in plain torch, which stand for the usual architectures."""

import torch
import torch.nn.functional as F
from torch import nn


class Experts(nn.Module):
    """Each token goes to two of four perceptrons."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 4, bias=False)
        self.weights = nn.Parameter(torch.empty(4, width, width).uniform_(-0.2, 0.2))

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares, chosen = self.router(rows).softmax(-1).topk(2)
        mixed = torch.zeros_like(rows)
        for number, weight in enumerate(self.weights):
            token, place = torch.where(chosen == number)
            mixed.index_add_(0, token, F.silu(rows[token] @ weight) * shares[token, place, None])
        return mixed.view_as(x)


class Encoder(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.rand(10, width), freeze=False)
        self.layer = nn.TransformerEncoderLayer(width, 2, 48, 0.1, "gelu", batch_first=True)
        self.experts, self.head = Experts(width), nn.Linear(width, 10)

    def forward(self, tokens):
        return self.head(self.experts(self.layer(self.embed(tokens))).mean(1).tanh())


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 10),
    )
