"""Calls that version 0.2 could store. Run on that version, this writes their fixtures.

python tests/support/stored_layers.py tests/stored/files
"""

import sys
from pathlib import Path

import torch

import reduce_runtime as rr
from helpers import values

X = values((6, 24)) / 8
MASK = values((6, 24), torch.bool)
#: The streams whose states have since grown, with their options.
STREAMS = {
    **{name: (name, {}) for name in ("mean", "nanmean", "prod", "std_mean", "vector_norm")},
    "3-norm": ("vector_norm", {"ord": 3}),
}


class Model(torch.nn.Module):
    def forward(self, x):
        weight, layers = x[0], rr.functional
        return (
            rr.map(lambda x, gate: x * rr.scalar.sigmoid(gate), x, weight),
            rr.softmax(x, 1),
            layers.layer_norm(x, (24,), weight, weight),
            layers.rms_norm(x, (24,), weight),
            layers.group_norm(x, 2, weight),
            layers.batch_norm(x, None, None, weight, training=True),
            layers.batch_norm(x, weight.detach(), weight.detach().abs()),
            layers.linear(x, x),
            layers.scaled_dot_product_attention(x, x, x, is_causal=True),
            rr.cumprod(x, 1),
        )


def results(model):
    """Each result, and the gradient of each."""
    x = X.clone().requires_grad_()
    outputs = model(x)
    grads = [torch.autograd.grad(y, x, y.detach().flip(0), retain_graph=True)[0] for y in outputs]
    return [*(y.detach() for y in outputs), *grads]


def checkpoints():
    """Of the first 11 columns, with a mask and without."""
    return {
        (label, masked): rr.Accumulator(name, 1, **options)
        .update(X[:, :11], where=MASK[:, :11] if masked else None)
        .state_dict()
        for label, (name, options) in STREAMS.items()
        for masked in (False, True)
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    program = torch.export.export(Model(), (X,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program-v2.pt2")
    torch.save(
        {"results": results(Model()), "checkpoints": checkpoints()}, folder / "results-v2.pt"
    )
