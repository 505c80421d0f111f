"""Seeded inputs, and a function's result together with its gradients."""

import torch

from helpers import by_stock_torch


@by_stock_torch
def normal(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]


def with_gradients(function, inputs, *arguments, **options):
    y = function(*inputs, *arguments, **options)
    (seed,) = normal(y.shape, dtype=y.dtype)
    return [y, *torch.autograd.grad(y, inputs, seed)]
