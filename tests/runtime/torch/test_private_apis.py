"""A torch that lacks a private API loses only what needs it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import reduce_runtime as rr
from reduce_runtime import _private

#: Each forked child imports us anew, with one API out of reach.
WITHOUT_EACH = """
import os, pkgutil, sys, traceback
import numpy, torch
resolve = pkgutil.resolve_name
torch.vmap(torch.func.grad(torch.sum))(torch.ones(1))  # so that no child pays for its imports

def check(name, path):
    pkgutil.resolve_name = lambda asked: resolve("torch:gone" if asked == path else asked)
    import reduce_runtime as rr
    x = torch.tensor([[1, 2.0**24, 1, 1, -(2.0**24), 1, 1]])
    with rr.use_backend("reference"):
        for _ in range(2):
            assert rr.sum(x, 1).tolist() == [4] and rr.sum(-x, 1).tolist() == [-4]
        x = x.clone()
        x.untyped_storage().resize_(8)
        try:
            rr.sum(x, 1)
            raise AssertionError("it read freed storage")
        except RuntimeError as error:
            assert "storage" in str(error)
        y = torch.ones(2, 3, requires_grad=True)
        try:
            assert torch.vmap(torch.func.grad(rr.sum))(y).tolist() == [[1] * 3] * 2
        except NotImplementedError as error:
            assert path.replace(":", ".") in str(error) and torch.__version__ in str(error)
            print(name, flush=True)

for name, path in eval(sys.argv[1]).items():
    if not (child := os.fork()):
        try:
            check(name, path)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, name
"""


@pytest.mark.slow
def test_a_missing_api_breaks_neither_the_import_nor_a_plain_call():
    names = list(_private.PATHS)
    core = {name: _private.PATHS[name] for name in names[: names.index("extension_file") + 1]}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EACH, repr(core)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert {"unwrap_batched", "single_level"} <= set(done.stdout.split())
    assert not {"TensorGuards", "empty_strided_cpu"} & set(done.stdout.split())


def test_the_guards_in_python_let_nothing_through(monkeypatch):
    monkeypatch.setattr(
        _private, "has", lambda name, *_: name not in ("TensorGuards", "empty_strided_cpu")
    )
    x = torch.arange(35.0).view(5, 7)
    others = [
        torch._neg_view(x),
        x.T.contiguous().T,
        x.double(),
        x.view(7, 5),
        torch._efficientzerotensor(5, 7),
    ]
    for _ in range(2):
        for other in (x, *others):
            assert rr.sum(other, -2, True).tolist() == other.clone().sum(-2, True).tolist()
        assert rr.sum(x.clone().requires_grad_(), -2, True).requires_grad
        assert torch.vmap(lambda row: rr.sum(row, -2, True))(x.expand(2, 5, 7)).shape == (2, 1, 7)


def private_uses(path):
    """Private modules of torch and Triton that it imports, and their private attributes."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            names = [
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
            ]
        for name in names:
            first, *rest = name.split(".")
            hidden = any(part.startswith("_") and not part.endswith("__") for part in rest)
            if hidden and first in (
                "torch",
                "Tensor",
                "dist",
                "forward_ad",
                "triton",
                "tl",
                "interpreter",
            ):
                yield f"{path}:{node.lineno} {name}"


def test_no_other_module_names_a_private_api():
    root = Path(__file__).parents[3]
    files = [
        p
        for top in ("reduce_runtime", "backends", "kernels", "conformance")
        for p in (root / top).rglob("*.py")
    ]
    assert list(private_uses(root / "reduce_runtime/_private.py"))
    assert not [
        use for path in files if path.stem.strip("_") != "private" for use in private_uses(path)
    ]
