"""What files name and do not hold: custom reductions, public functions and operators.

Run on a version, this writes that version's fixtures.

python tests/support/stored_names.py tests/stored/files
"""

import pickle
import sys
from pathlib import Path

import torch

import reduce_runtime as rr
from reduce_runtime import scalar

X = torch.arange(1.0, 36.0).view(5, 7) / 16


def summing(name, lift):
    return rr.Reduction(name=f"stored {name}", identity=0, lift=lift, combine=lambda a, b: a + b)


#: Each with the dtype of its input. A graph names it by a digest of its traced code.
REDUCTIONS = [
    (summing("exp", lambda x: scalar.exp(-x)), torch.float32),
    (summing("wide exp", lambda x: scalar.log(1 + scalar.exp(x))), torch.float64),
    (summing("pow", lambda x: scalar.pow(x, 0.3) + scalar.hypot(x, x * x)), torch.float16),
    (summing("abs", abs), torch.complex64),
]
if rr.__version__ != "0.1.0":
    REDUCTIONS += [
        (summing("activations", lambda x: scalar.tanh(x) * scalar.erf(x)), torch.bfloat16),
        (summing("waves", lambda x: scalar.sin(x) * scalar.exp(scalar.cos(x))), torch.float64),
        (summing("logs", lambda x: scalar.log1p(scalar.expm1(x)) + scalar.log2(x)), torch.float32),
    ]


class Model(torch.nn.Module):
    def forward(self, x):
        return [rr.reduce(reduction, x.to(dtype), 1) for reduction, dtype in REDUCTIONS]


class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(X.flip(1))

    def forward(self, x):
        return rr.std(x * self.weight)


def public_functions():
    """By their public names, such as `functional.linear`."""
    packages = [rr, scalar, rr.distributed, *([rr.functional] if "functional" in dir(rr) else [])]
    return {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in packages
        for name in package.__all__
        if callable(getattr(package, name))
    }


def save(program, path):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


if __name__ == "__main__":
    folder, version = Path(sys.argv[1]), rr.__version__
    save(torch.export.export(Model(), (X,)), folder / f"reductions-{version}.pt2")
    (folder / f"functions-{version}.pickle").write_bytes(pickle.dumps(public_functions()))
    if version == "0.1.0":
        from torch.export.experimental import _export_forward_backward

        joint = _export_forward_backward(torch.export.export(Loss(), (X,)))
        save(joint, folder / f"backward-{version}.pt2")
