"""Calls that version 0.1 could make. Run on that version, this writes their fixtures.

python tests/support/released_calls.py tests/stored/files
"""

import math
import sys
from pathlib import Path

import torch

import reduce_runtime as rr
from helpers import values

SOFT_COUNT = rr.Reduction(
    name="soft count", identity=0, lift=lambda x: rr.scalar.exp(-x * x), combine=lambda a, b: a + b
)
MASK = torch.arange(37) % 3 != 1

#: Their gradients were made of single IEEE operations, so their bits are promised.
CALLS = {
    **{
        name: lambda x, name=name: getattr(rr, name)(x, 1)
        for name in (
            "sum",
            "mean",
            "prod",
            "nansum",
            "nanmean",
            "amax",
            "aminmax",
            "var",
            "std_mean",
        )
    },
    **{f"norm {p}": lambda x, p=p: rr.vector_norm(x, p, 0) for p in (1, 2, math.inf)},
    "max": rr.max,
    "min of rows": lambda x: rr.min(x, 1).values,
    "masked mean": lambda x: rr.mean(x, 1, where=MASK),
    "masked amin": lambda x: rr.amin(x, where=MASK),
    "widened mean": lambda x: rr.mean(x, dtype=torch.float64),
    "vecdot": lambda x: rr.vecdot(x[:3], x[4]),
}


def derivatives():
    found = {}
    for dtype in (torch.float32, torch.bfloat16):
        for name, call in CALLS.items():
            x = (values((5, 37), torch.int8) / 64).to(dtype).requires_grad_()
            results = call(x)
            results = [results] if isinstance(results, torch.Tensor) else list(results)
            seeds = [(values(y.shape, torch.int8, 1) / 7).to(y.dtype) for y in results]
            _, tangents = torch.func.jvp(call, (x.detach(),), (x.detach().flip(1) / 3,))
            tangents = [tangents] if isinstance(tangents, torch.Tensor) else list(tangents)
            found[f"{name} {dtype}"] = [*torch.autograd.grad(results, x, seeds), *tangents]
    return found


class Model(torch.nn.Module):
    def forward(self, x):
        narrow = (x * 9).to(torch.int8)
        return (
            rr.std(x, 1),
            rr.sum(x, dtype=torch.float64),
            rr.vector_norm(x, math.inf),
            rr.max(x),
            rr.amax(narrow, 1, where=narrow > 100),
            rr.reduce(SOFT_COUNT, x, 0),
        )


def sample():
    return values((5, 37), torch.int8) / 64


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    program = torch.export.export(Model(), (sample(),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program-v1.pt2")
    torch.save({"program": Model()(sample()), **derivatives()}, folder / "results-v1.pt")
