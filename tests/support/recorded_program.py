"""A small training run into which a fault can be planted. It knows nothing of records.

python recorded_program.py [OPTION=VALUE ...]
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self, reorder):
        super().__init__()
        self.reorder, self.tokens, self.norm = reorder, nn.Embedding(20, 8), nn.LayerNorm(8)
        self.left, self.right, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 20)

    def forward(self, tokens):
        x = self.norm(self.tokens(tokens))
        if self.reorder:
            right, left = self.right(x), self.left(x)
        else:
            left, right = self.left(x), self.right(x)
        return self.head(F.dropout(F.gelu(left) * right, 0.1, self.training))


def train(device="cpu", steps=5, seed=0, lr=0.01, flip=0, swap=0, log=0, reorder=0, fused=0):
    """`flip` and `swap` name a step."""
    torch.manual_seed(seed)
    model = Net(reorder).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=bool(fused) or None)
    for step in range(1, steps + 1):
        text = torch.randint(20, (4, 6))
        if step == swap:
            text[[0, 1]] = text[[1, 0]]
        if step == flip:
            model.right.weight.data.view(torch.int32)[3, 4].bitwise_xor_(1)
        text = text.to(device)
        if log:
            with torch.no_grad():
                (model.eval()(text.flip(1)).softmax(-1).max() * 100).item()
        optimizer.zero_grad()
        F.cross_entropy(model.train()(text[:, :-1]).mT, text[:, 1:]).backward()
        optimizer.step()
    return [x.detach().cpu() for x in model.parameters()]


if __name__ == "__main__":
    pairs = [argument.split("=") for argument in sys.argv[1:]]
    train(**{name: int(value) if value.isdigit() else value for name, value in pairs})
    print("finished")
